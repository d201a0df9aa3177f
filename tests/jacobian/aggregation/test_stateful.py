"""CR-MOGM, ExcessMTL, MoDo, PCD and SDMGrad over several steps, against TorchJD."""

import pytest
import torch
from torch import nn

from gradwright.jacobian import aggregate_backward, linearize
from gradwright.jacobian.aggregation import CRMOGM, PCD, ExcessMTL, MoDo, SDMGrad, UPGrad
from tests.jacobian.aggregation.cases import assert_near, conflicting, must_converge, randn

pytestmark = must_converge
theirs = pytest.importorskip("torchjd.aggregation")
SHARES = torch.tensor([0.1, 0.2, 0.3, 0.4], dtype=torch.float64)


def assert_same_run(ours, oracle, draw=lambda: conflicting(4, 9), tolerance=1e-7):
    for _ in range(2):
        for _ in range(8):
            matrix = draw()
            assert_near(ours(matrix), oracle(matrix), tolerance)
        for method in (ours, oracle):
            owner = getattr(method, "__self__", method)
            getattr(owner, "gramian_weighting", owner).reset()


@pytest.mark.parametrize("arguments", [(), (0.5, SHARES), (0.0,), (1.0,)])
def test_crmogm(arguments):
    oracle = theirs.CRMOGMWeighting(theirs.UPGradWeighting(), *arguments)
    assert_same_run(
        CRMOGM(UPGrad(reg_eps=1e-4), *arguments), theirs.GramianWeightedAggregator(oracle)
    )


@pytest.mark.parametrize("arguments", [(), (0.05,), (0.3, 1), (0.3, 3)])
def test_excess_mtl(arguments):
    assert_same_run(ExcessMTL(*arguments), theirs.ExcessMTL(*arguments))


@pytest.mark.parametrize("arguments", [(), (0.0,), (1.0, 0.5, 0.1), (SHARES[1:], 0.0, 0.0)])
@pytest.mark.parametrize("columns", [9, 3])
def test_pcd(arguments, columns):
    ours, oracle = PCD(*arguments), theirs.PCD(*arguments)
    assert_same_run(ours, oracle, lambda: conflicting(4, columns), 1e-5)


def test_pcd_drops_constraints_that_contradict_each_other(dtype):
    a, b = randn(2, 300).to(dtype)
    assert_near(PCD()(torch.stack([a, b, -3 * b])), a, 1e-6)
    assert not PCD(0.0)(torch.stack([a, -a])).any()
    assert not PCD()(torch.stack([0 * a, b])).any()


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [(MoDo, ()), (MoDo, (0.01, 0.0)), (SDMGrad, ()), (SDMGrad, (0.1, 0.9, 5, 2.0, SHARES))],
)
def test_double_sampling(kind, arguments):
    def draw():
        rows = conflicting(4, 9)
        return rows @ (rows + randn(4, 9)).T

    oracle = getattr(theirs, f"{kind.__name__}Weighting")(*arguments)
    assert_same_run(kind(*arguments).weights, oracle, draw)


def test_modo_from_two_batches_tends_to_mgda():
    x, method = nn.Parameter(torch.zeros(2)), MoDo(0.02, 0)
    rows = torch.tensor([[2.0, 0], [0, 1]])
    for _ in range(150):
        first, second = (linearize((rows + 0.1 * torch.randn(2, 2)) @ x) for _ in range(2))
        weights = method.weights(first.gramian(second))
    assert_near(weights, torch.tensor([0.2, 0.8]), 0.05)


STATEFUL = [
    lambda: CRMOGM(UPGrad()),
    lambda: ExcessMTL(0.1),
    lambda: MoDo(0.01),
    lambda: PCD(1),
    SDMGrad,
]


@pytest.mark.parametrize("build", STATEFUL)
def test_state_follows_the_names(build):
    def step(aggregator, names, rows):
        x = nn.Parameter(randn(9))
        aggregate_backward({name: rows["abc".index(name)] @ x for name in names}, aggregator)
        return x.grad

    steady, shuffled = build(), build()
    for order in ["abc", "acb", "ac", "acb", "ab", "abc"]:
        rows = conflicting(3, 9)
        assert_near(step(shuffled, order, rows), step(steady, sorted(order), rows), 1e-7)
    assert not torch.allclose(step(build(), "abc", rows), step(steady, "abc", rows))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: PCD(tau=[0.1, 2]), "`tau` must be"),
        (lambda: PCD(beta=1), "`beta` must be less than 1"),
        (lambda: PCD([0.1])(randn(3, 2)), "each of the 2 objectives after the first"),
        (lambda: CRMOGM(ExcessMTL()), "`aggregator` must be"),
        (lambda: MoDo().load_state_dict(PCD().state_dict()), "state of a MoDo"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_sdmgrad_with_short_steps_is_not_decided_by_rounding():
    matrix = randn(24, 3) @ randn(3, 5000)
    assert_near(SDMGrad(lr=0.01)(matrix.float()), SDMGrad(lr=0.01)(matrix), 1e-4)

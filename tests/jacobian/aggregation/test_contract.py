"""What holds for every aggregator."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

from gradwright.jacobian import aggregate_backward, aggregation
from tests.jacobian.aggregation.cases import (
    ARGUMENTS,
    BY_COLUMN,
    RANDOM,
    ROBUST,
    assert_near,
    conflicting,
    degenerate,
    every,
    make,
    must_converge,
    randn,
    seeded,
)

pytestmark = must_converge


def test_the_tests_know_every_aggregator():
    assert {name for name in aggregation.__all__ if "Aggregator" not in name} == set(ARGUMENTS)


@every()
def test_degenerate_rows_give_a_finite_update(name, device, dtype):
    for label, rows in degenerate().items():
        if name == "Krum" and len(rows) < 3:
            continue
        # Wide enough for the Gramian to be accumulated in `dtype`.
        for matrix in (rows, rows @ randn(rows.shape[1], 200)):
            matrix = matrix.to(device, dtype)
            before = matrix.clone()
            update = make(name, len(matrix))(matrix)
            assert update.isfinite().all(), label
            assert (update.shape, update.dtype) == (matrix.shape[1:], dtype)
            assert update.device == matrix.device
            assert torch.equal(matrix, before)


@every(but={"GradDrop", "GradVac", "SDMGrad"})
def test_float32_noise_does_not_decide_the_rank(name):
    for label, rows in degenerate().items():
        if name == "Krum" and len(rows) < 5:
            continue
        matrix = rows @ randn(rows.shape[1], 5000)
        expected = seeded(make(name, len(matrix)), matrix)
        update = seeded(make(name, len(matrix)), matrix.float())
        size = max(expected.norm(), matrix.norm(dim=1).min())
        assert (update - expected).norm() <= 5e-3 * size, label


@every(but={"ClippedMean", "ExcessMTL", "MoDo", "PCD", "SDMGrad"})
@pytest.mark.parametrize("scale", [1e-15, 1e-3, 1e19])
def test_scale(name, scale):
    matrix = conflicting(5, 200).float()
    degree = {"NashMTL": 0, "FairGrad": -1 / 3}.get(name, 1)
    expected = seeded(make(name, 5), matrix).double() * scale**degree
    assert_near(seeded(make(name, 5), matrix * scale), expected, 2e-5)


@every(but=RANDOM | {"Constant", "PCD"})
def test_the_order_of_the_rows_does_not_matter(name):
    matrix = conflicting(7, 12)
    assert_near(make(name, 7)(matrix[torch.randperm(7)]), make(name, 7)(matrix), 1e-8)


@every(but=BY_COLUMN | {"ExcessMTL"})
def test_weights_give_the_same_update(name, device, dtype):
    matrix = conflicting(5, 200).to(device, dtype)
    weights = seeded(make(name, 5).weights, matrix @ matrix.T)
    assert (weights.dtype, weights.device) == (dtype, matrix.device)
    assert_near(weights @ matrix, seeded(make(name, 5), matrix), 2e-5)


@every()
def test_aggregate_backward_adds_the_same_update(name):
    matrix, parameter = conflicting(5, 9), nn.Parameter(randn(9))
    seeded(aggregate_backward, matrix @ parameter, make(name, 5))
    assert_near(parameter.grad, seeded(make(name, 5), matrix), 1e-9)


@every()
def test_strided_bfloat16_rows_that_require_grad_under_autocast(name):
    matrix = conflicting(200, 5).bfloat16().requires_grad_().T
    with torch.autocast("cpu"):
        update = seeded(make(name, 5), matrix)
    assert (update.dtype, update.requires_grad) == (torch.bfloat16, False)
    assert_near(update, seeded(make(name, 5), matrix.float()), 2**-8)


@every()
def test_the_default_device_is_not_used(name):
    matrix, aggregator = conflicting(20, 30), make(name, 20)
    expected = seeded(make(name, 20), matrix)
    with torch.device("meta"):
        update = seeded(aggregator, matrix)
    assert torch.equal(update, expected)


@every(but=ROBUST)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_an_overflow_shows_in_the_update_and_spares_the_state(name, bad):
    matrix, aggregator = conflicting(4, 6), make(name, 4)
    aggregator(matrix)
    state = copy.deepcopy(aggregator.state_dict())
    for row in range(4):
        spoiled = matrix.clone()
        spoiled[row, 2] = bad
        assert not aggregator(spoiled).isfinite().all()
    torch.testing.assert_close(aggregator.state_dict(), state, rtol=0, atol=0)


def through_a_file(aggregator, fresh):
    file = io.BytesIO()
    torch.save(nn.Sequential(aggregator).state_dict(), file)
    file.seek(0)
    nn.Sequential(fresh).load_state_dict(torch.load(file, weights_only=True))
    return fresh


@pytest.mark.parametrize(
    "resume",
    [
        through_a_file,
        lambda aggregator, fresh: pickle.loads(pickle.dumps(aggregator)),
        lambda aggregator, fresh: nn.Sequential(copy.deepcopy(aggregator)).half().to("meta")[0],
    ],
    ids=["state_dict", "pickle", "cast"],
)
@pytest.mark.parametrize(
    "build",
    [
        aggregation.GradVac,
        lambda: aggregation.NashMTL(4, update_weights_every=3),
        lambda: aggregation.UPGrad([0.1, 0.2, 0.3, 0.4]),
        aggregation.GradDrop,
        lambda: aggregation.CRMOGM(aggregation.GradVac()),
        lambda: aggregation.ExcessMTL(0.1, 3),
        aggregation.MoDo,
        aggregation.PCD,
        aggregation.SDMGrad,
    ],
    ids=lambda build: type(build()).__name__,
)
@pytest.mark.parametrize("steps", [0, 2])
def test_a_resumed_run_continues_identically(build, resume, steps):
    matrices, aggregator = [conflicting(4, 6) for _ in range(6)], build()
    for matrix in matrices[:steps]:
        aggregator(matrix)
    resumed = resume(aggregator, build())
    for matrix in matrices[steps:]:
        assert torch.equal(seeded(resumed, matrix), seeded(aggregator, matrix))


@pytest.mark.parametrize(
    "aggregator", [aggregation.GradVac(), aggregation.NashMTL(4, update_weights_every=5)], ids=repr
)
def test_reset_forgets_the_past(aggregator):
    matrix = conflicting(4, 6)
    first = seeded(aggregator, matrix)
    aggregator.reset()
    aggregator(conflicting(4, 6))
    assert not torch.allclose(seeded(aggregator, matrix), first)
    aggregator.reset()
    assert torch.equal(seeded(aggregator, matrix), first)


def test_foreign_state_is_refused():
    with pytest.raises(ValueError, match="n_tasks=3"):
        aggregation.NashMTL(3).load_state_dict(aggregation.NashMTL(2).state_dict())
    with pytest.raises(ValueError, match="square matrix"):
        aggregation.GradVac().load_state_dict(aggregation.NashMTL(2).state_dict())


@pytest.mark.parametrize(
    "aggregator",
    [aggregation.GradDrop(), aggregation.GradDrop(leak=[0.3] * 5), aggregation.TrimmedMean(1)],
    ids=repr,
)
def test_columns_can_be_sharded_in_any_way(aggregator):
    matrix = randn(5, 40)
    bounds = [(0, 0), (0, 3), (3, 3), (3, 40), (40, 40)]
    parts = [seeded(aggregator.columns, matrix[:, a:b], a, 40) for a, b in bounds]
    assert_near(torch.cat(parts), seeded(aggregator, matrix), 1e-15)


@pytest.mark.parametrize("base", [aggregation.GramianAggregator, aggregation.Mean])
@pytest.mark.parametrize("n", [5, 200])
def test_a_subclass_may_define_only_weights(base, n):
    class Normalized(base):
        def weights(self, gramian):
            return gramian.diagonal().rsqrt()

    matrix, parameter = randn(3, n), nn.Parameter(randn(n))
    expected = nn.functional.normalize(matrix).sum(0)
    aggregate_backward(matrix @ parameter, Normalized())
    assert_near(parameter.grad, expected, 1e-12)
    assert_near(Normalized()(matrix), expected, 1e-12)


def test_weights_of_the_wrong_shape_are_refused():
    class Short(aggregation.GramianAggregator):
        def solve(self, gramian):
            return gramian[0, 1:]

    with pytest.raises(ValueError, match="Short must give a tensor of 3 weights"):
        Short()(randn(3, 4))


@every()
def test_the_repr_rebuilds_the_aggregator(name):
    matrix, aggregator = conflicting(5, 9), make(name, 5)
    rebuilt = eval(repr(aggregator), {**vars(aggregation), "identity": lambda purity: purity})
    assert torch.equal(seeded(rebuilt, matrix), seeded(aggregator, matrix))


@pytest.mark.parametrize(
    ("name", "options", "error"),
    [
        ("UPGrad", {"pref_vector": torch.ones(2, 2)}, ValueError),
        ("UPGrad", {"pref_vector": "mean"}, TypeError),
        ("DualProj", {"pref_vector": [1, torch.nan]}, ValueError),
        ("DualProj", {"reg_eps": -1}, ValueError),
        ("Constant", {"weights": []}, ValueError),
        ("Constant", {"weights": torch.ones(2) * 1j}, TypeError),
        ("ClippedMean", {"max_norm": 0}, ValueError),
        ("CAGrad", {"c": torch.nan}, ValueError),
        ("FairGrad", {"alpha": torch.inf}, ValueError),
        ("FairGrad", {"alpha": "2"}, TypeError),
        ("AlignedMTL", {"scale_mode": "max"}, ValueError),
        ("IMTLG", {"rank_rtol": 2}, ValueError),
        ("MGDA", {"max_iters": 0}, ValueError),
        ("NashMTL", {"n_tasks": 2.5}, TypeError),
        ("GradVac", {"beta": 1.5}, ValueError),
        ("GradDrop", {"f": 3}, TypeError),
        ("Krum", {"n_byzantine": -1}, ValueError),
        ("TrimmedMean", {"trim_number": True}, TypeError),
    ],
)
def test_a_bad_option_is_named(name, options, error):
    with pytest.raises(error, match=f"`{next(iter(options))}` must be"):
        getattr(aggregation, name)(**options)


def test_options_can_be_assigned_and_are_checked_then():
    aggregator, matrix = aggregation.UPGrad(), conflicting(2, 3)
    aggregator.pref_vector = nn.Parameter(torch.tensor([1.0, 3.0]))
    with pytest.raises(ValueError, match="`reg_eps`"):
        aggregator.reg_eps = -1
    assert torch.equal(aggregator(matrix), aggregation.UPGrad([1, 3])(matrix))


@pytest.mark.parametrize(
    ("aggregator", "culprit"),
    [
        (aggregation.UPGrad([1, 2]), "pref_vector"),
        (aggregation.ConFIG([1]), "pref_vector"),
        (aggregation.Constant([1, 2]), "weights"),
        (aggregation.GradDrop(leak=[1]), "leak"),
        (aggregation.NashMTL(2), "n_tasks"),
        (aggregation.Krum(1), "n_byzantine"),
        (aggregation.Krum(0, 4), "n_selected"),
        (aggregation.TrimmedMean(2), "trim_number"),
    ],
    ids=str,
)
def test_a_wrong_number_of_rows_is_named(aggregator, culprit):
    parameter = nn.Parameter(randn(4))
    with pytest.raises(ValueError, match=f"`{culprit}`"):
        aggregate_backward(randn(3, 4) @ parameter, aggregator)
    assert parameter.grad is None


@pytest.mark.parametrize("name", ["UPGrad", "GradDrop"])
@pytest.mark.parametrize("matrix", [torch.ones(3), torch.ones(0, 3), torch.ones(2, 2).long()])
def test_what_is_no_jacobian_is_refused(name, matrix):
    with pytest.raises(ValueError, match="`matrix` must be a real floating-point matrix"):
        make(name, 2)(matrix)

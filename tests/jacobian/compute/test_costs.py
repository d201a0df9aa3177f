"""What a step costs beside an SGD step on the same job, counted and not timed."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradwright import jacobian
from gradwright.jacobian.aggregation import ClippedMean, UPGrad
from tests import real_workloads, scale_workloads
from tests.costs import Meter, relative_costs, widening_products
from tests.jacobian.reference import as_matrix, assert_near, flat_grads, loop_rows

STEPS = scale_workloads.STEPS
SMALL = {"layers": 6, "width": 64, "length": 64}


@pytest.mark.parametrize(
    ("name", "step", "arithmetic", "peak"),
    [
        ("plain", "UPGrad", 1.15, 1.3),
        ("plain", "ClippedMean", 1.15, 1.3),
        ("plain", "row_norms", 1.15, 1.3),
        ("checkpointed", "UPGrad", 2, 1.5),
        ("checkpointed", "ClippedMean", 2, 1.5),
        ("checkpointed", "row_norms", 1.3, 1.3),
        ("lora", "UPGrad", 1.3, 1.5),
        ("rewards", "UPGrad", 1.3, 1.3),
        ("many_rewards", "UPGrad", 1.3, 1.3),
        ("bfloat16", "UPGrad", 2, 1.5),
        ("autocast", "UPGrad", 2, 1.5),
    ],
)
def test_a_language_model(name, step, arithmetic, peak, reader):
    costs = relative_costs(*scale_workloads.WORKLOADS[name](**SMALL), STEPS[step])
    assert costs.arithmetic <= arithmetic
    assert costs.peak <= peak


def test_routing_inside_checkpoints_is_proved_one_region_at_a_time():
    layers, x = nn.ModuleList(nn.Linear(64, 64) for _ in range(16)), torch.randn(8 * 64, 64)

    def block(layer, x):
        order = x[:, 0].argsort()
        return torch.zeros_like(x).index_add(0, order, layer(x[order]).tanh().sin().cos().exp())

    def losses():
        hidden = x
        for layer in layers:
            hidden = checkpoint(block, layer, hidden, use_reentrant=False)
        return hidden.view(8, -1).sum(1)

    assert all("proved" in route.reason for route in jacobian.explain(losses()))
    assert relative_costs(layers, losses, STEPS["UPGrad"]).peak <= 1.5


def test_max_memory_chooses_between_keeping_and_a_second_pass():
    job, found = scale_workloads.checkpointed(**SMALL), {}
    for limit in (0, None, 2**30):
        costs = relative_costs(
            *job, lambda y, most=limit: jacobian.aggregate_backward(y, UPGrad(), max_memory=most)
        )
        found[limit] = costs.arithmetic < 1.15, costs.peak < 1.5
    assert found == {0: (False, True), None: (False, True), 2**30: (True, False)}


@pytest.mark.parametrize("value", [-1, "1 GiB", True, torch.nan])
@pytest.mark.parametrize("call", [jacobian.aggregate_backward, jacobian.weighted_loss])
def test_max_memory_must_be_a_size(call, value):
    with pytest.raises(ValueError, match="number of bytes"):
        call(nn.Linear(2, 1)(torch.randn(3, 2)), UPGrad(), max_memory=value)


def test_many_tasks_take_about_the_calls_of_the_loop():
    job = real_workloads.many_tasks()
    params = list(job.model.parameters())

    def loop(losses):
        for loss in losses:
            torch.autograd.grad(loss, params, retain_graph=True, allow_unused=True)

    with pytest.warns(jacobian.SlowJacobianWarning):
        costs = relative_costs(*job, lambda y: jacobian.aggregate_backward(y, UPGrad()), loop)
    assert costs.launches <= 1.2  # This meter also counts the call that stores each row.


def test_an_objective_for_each_token_is_warned_of_and_takes_no_more_than_its_rows():
    model = scale_workloads.llama(layers=1, width=16)
    tokens = torch.randint(256, (2, 25))
    rows = 4 * 48 * sum(param.numel() for param in model.parameters())
    with (
        pytest.warns(jacobian.SlowJacobianWarning, match="24 backward passes.*attention"),
        Meter() as meter,
    ):
        gramian = jacobian.gramian(losses := scale_workloads.per_token(model, tokens))
    assert meter.peak <= 1.2 * rows  # The head's rows exist twice while they are joined.
    matrix = as_matrix(loop_rows(losses, list(model.parameters())))
    assert_near(gramian, matrix @ matrix.T, 1e-5)


def test_one_long_sequence_does_not_pad_the_others():
    layer = nn.Linear(256, 256, bias=False).double()
    owners = torch.arange(60).repeat_interleave(torch.tensor([100] + [1] * 59))
    x = torch.randn(len(owners), 256).double()

    def losses():
        return x.new_zeros(60).index_add(0, owners, layer(x).square().sum(1))

    for step in (jacobian.row_norms, lambda y: jacobian.aggregate_backward(y, UPGrad())):
        assert relative_costs(layer, losses, step).peak <= 5  # Padded, it would be 20.
    matrix = as_matrix(loop_rows(losses(), [layer.weight]))
    layer.zero_grad()
    weights = jacobian.aggregate_backward(losses(), ClippedMean(1.0), report=(seen := []).append)
    assert_near(seen[0].gramian, matrix @ matrix.T)
    assert_near(flat_grads([layer.weight]), weights @ matrix)
    linear = jacobian.linearize(losses())
    assert_near(linear.gramian(jacobian.linearize(losses()[5:9])), matrix @ matrix[5:9].T)
    assert_near(as_matrix(linear.dense()), matrix)


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("length", [1, 4, 64])
def test_products_in_half_precision_lose_no_digit_of_the_gramian(half, length):
    weight = nn.Parameter(torch.randn(32, 48).to(half))
    x, cotangent = torch.randn(6, length, 48).to(half), torch.randn(6, length, 32).to(half)
    rows = (cotangent.double().mT @ x.double()).flatten(1)
    losses = (F.linear(x, weight) * cotangent).float().sum((1, 2))
    with widening_products():
        assert_near(jacobian.gramian(losses), rows @ rows.T, 1e-6)
        assert_near(jacobian.row_norms(losses), rows.norm(dim=1), 1e-6)
        weights = jacobian.aggregate_backward(losses, UPGrad())
    assert_near(weight.grad.flatten(), weights.double() @ rows, 2 * torch.finfo(half).eps)

"""A few numbers that all objectives share cost a pass each, and not one for each objective."""

import pytest
import torch
from torch import nn

from gradwright import jacobian
from tests.jacobian.reference import (
    FAST,
    Opaque,
    as_matrix,
    assert_exact,
    assert_near,
    assert_proved,
    counting_passes,
    loop_rows,
    per_sample,
)

pytestmark = pytest.mark.usefixtures("in_float64")

B = 16


@pytest.fixture
def model(in_float64):
    return nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Linear(16, 3))


def decay(model):
    return sum(p.square().sum() for p in model.parameters())


def one_by_one(each, model):
    for p in model.parameters():
        each = each + 0.1 * p.square().sum()
    return each


def listed(each, model):
    penalty = decay(model)
    return [loss + 0.1 * penalty for loss in each]


CASES = {
    "weight decay": (lambda y, model: per_sample(y) + 0.1 * decay(model), 1),
    "a penalty for each weight": (lambda y, model: one_by_one(per_sample(y), model), 1),
    "a list of scalars": (lambda y, model: listed(per_sample(y), model), 1),
    "a normaliser": (lambda y, model: per_sample(y) / per_sample(y).sum(), 1),
    "a baseline": (lambda y, model: (per_sample(y) - per_sample(y).mean()).square(), 1),
    "a balancing loss": (lambda y, model: per_sample(y) + y.softmax(1).mean(0).square().sum(), 1),
    "a mean inside": (lambda y, model: per_sample(y - y.mean(0)), 3),
    "one within another": (lambda y, model: per_sample((c := y - y.mean()) / c.square().mean()), 2),
    "several for each sample": (lambda y, model: y.square() + decay(model), 5),
}


@pytest.mark.parametrize("name", CASES)
def test_shared_scalars(name, model):
    losses_of, more_passes = CASES[name]
    losses = losses_of(model(torch.randn(B, 5)), model)
    assert assert_proved(losses, model.parameters()) <= {"factors", "rows"}
    with counting_passes() as passes:
        jacobian.gramian(losses)
    assert len(passes) == 2 + more_passes  # One is short: it ends where the scalars are used.


def test_a_parameter_that_only_the_penalty_uses_and_one_that_is_dense(model):
    idle, floor = nn.Parameter(torch.randn(7)), nn.Parameter(torch.randn(4, 3))
    y = torch.cdist(model(torch.randn(B, 5)), floor)
    losses = per_sample(y) + idle.sin().sum() * floor.norm()
    assert assert_exact(losses, [idle, floor, *model.parameters()]) == {"dense", "factors", "rows"}


@pytest.mark.parametrize(
    "penalty",
    [decay, lambda model: nn.utils.parameters_to_vector(model.parameters()).norm()],
    ids=["sum", "vector"],
)
def test_a_penalty_as_an_objective_of_its_own_leaves_the_others_in_factors(penalty, model):
    losses = [per_sample(model(torch.randn(B, 5))), penalty(model)]
    assert assert_proved(losses, model.parameters()) == {"factors", "rows"}
    with counting_passes() as passes:
        jacobian.gramian(losses)
    assert len(passes) == 1


def test_an_opaque_trunk_is_measured_beside_the_penalty(model):
    y = model[2](Opaque.apply(model[:2](torch.randn(B, 5))))
    losses = per_sample(y) + y.mean().square() + decay(model)
    assert assert_exact(losses, model.parameters()) <= {"factors", "rows"}


class Clip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent.clamp(-2, 2)


@pytest.mark.parametrize("place", ["scalar", "below", "parameter", "function"])
def test_what_is_not_linear_below_a_shared_scalar_sees_each_row(place, model):
    squares = model[0].weight.square()
    penalty = (Clip.apply(squares) if place == "function" else squares).sum()
    hooked = {"scalar": penalty, "below": squares, "parameter": model[0].weight}
    if place in hooked:
        hooked[place].register_hook(lambda g: g.clamp(-2, 2))
    losses = per_sample(model(torch.randn(B, 5))) + torch.linspace(0, 3, B) * penalty
    assert_exact(losses, model.parameters())


NOT_ADDITIVE = {
    "clipped": lambda g: g.clamp(-0.05, 0.05),
    "sparsified": lambda g: g * (g.abs() >= g.abs().median()),
    "rounded": lambda g: g.bfloat16().double(),
}


@pytest.mark.parametrize("strength", [1e-5, 0.1])
@pytest.mark.parametrize("place", ["weight", "activation"])
@pytest.mark.parametrize("name", NOT_ADDITIVE)
def test_a_function_that_both_parts_of_a_row_go_through(name, place, strength):
    class Compress(Clip):
        @staticmethod
        def backward(ctx, cotangent):
            return NOT_ADDITIVE[name](cotangent)

    weight, x = nn.Parameter(torch.randn(3, 5)), torch.randn(B, 5)
    penalised = Compress.apply(weight if place == "weight" else x @ weight.T)
    y = x @ penalised.T if place == "weight" else penalised
    assert_exact(per_sample(y) + strength * penalised.square().sum(), [weight])


def test_rows_that_the_shared_part_all_but_cancels(model):
    model.float()
    x = torch.randn(1, 5).float() + 1e-2 * torch.randn(B, 5).float()
    each = per_sample(model(x))
    losses = each - each.mean()
    rows = as_matrix(loop_rows(losses, list(model.parameters())))
    assert {route.path for route in jacobian.explain(losses)} <= FAST
    assert_near(jacobian.gramian(losses), rows @ rows.T, 1e-4)
    assert_near(jacobian.row_norms(losses), rows.norm(dim=1), 1e-4)


def test_a_scalar_that_shows_as_shared_only_once_another_is_held_constant(model):
    critic = nn.Sequential(*(nn.Linear(5, 5) for _ in range(5)))
    scale = critic(torch.randn(B, 5)).square().mean()
    y = model(torch.randn(B, 5))
    level, two = (scaled := y * scale).mean(), torch.tensor(2.0)
    losses = [
        torch.cat([per_sample(scaled), (two * level)[None]]),
        torch.cat([per_sample(y) + level, (two * scale)[None]]),
    ]
    assert assert_exact(losses, [*model.parameters(), *critic.parameters()]) <= FAST

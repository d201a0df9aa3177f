"""Objectives that mix per-sample terms take one pass through the model."""

import pytest
import torch
from torch import nn

from gradwright import jacobian
from gradwright.jacobian.aggregation import UPGrad
from tests.jacobian.reference import (
    FAST,
    Opaque,
    as_matrix,
    assert_exact,
    assert_near,
    assert_proved,
    loop_rows,
)

pytestmark = pytest.mark.usefixtures("in_float64")

B, T = 6, 5


@pytest.fixture
def model(in_float64):
    return nn.Sequential(nn.Linear(3, 24), nn.LayerNorm(24), nn.Tanh(), nn.Linear(24, 24))


def by_token(model):
    return model(torch.randn(B, T, 3)).logsumexp(2)


def decay(model):
    return sum(param.square().sum() for param in model.parameters())


def masked_means(y, a):
    mask = torch.arange(T) <= torch.arange(B)[:, None]
    return ((a[:, :, None] * y * mask).sum(2) / mask.sum(1)).mean(1)


MIXES = {
    "weighted": lambda y, a, model: (a * y.mean(1)).mean(1),
    "matrix": lambda y, a, model: a @ y.mean(1),
    "a list": lambda y, a, model: [(row * y.sum(1)).sum() for row in a],
    "on each token": lambda y, a, model: masked_means(y, a),
    "a list on each token": lambda y, a, model: [(row[:, None] * y).sum() for row in a],
    "not linear": lambda y, a, model: (a * y.mean(1).softmax(0)).logsumexp(1),
    "two calls": lambda y, a, model: a @ y.mean(1) - a.square() @ by_token(model).mean(1),
    "beside a penalty": lambda y, a, model: a @ y.mean(1) + 0.1 * decay(model),
    "through a Function": lambda y, a, model: Opaque.apply(a @ y.mean(1)),
}


@pytest.mark.parametrize("m", [3, 20])
@pytest.mark.parametrize("name", MIXES)
def test_mixes_are_proved(name, m, model):
    losses = MIXES[name](by_token(model), torch.randn(m, B), model)
    assert_proved(losses, model.parameters())
    assert "terms that the objectives mix" in jacobian.explain(losses)[0].reason


@pytest.mark.parametrize("m", [3, 20])
def test_the_model_sees_one_pass(m, model):
    hidden, seen = model[0](torch.randn(B, T, 3)), []
    hidden.register_hook(seen.append)
    jacobian.aggregate_backward(torch.randn(m, B) @ model[1:](hidden).sum((1, 2)), UPGrad())
    assert len(seen) == 1


def test_objectives_that_weight_the_tokens_differently_are_no_mix(model):
    losses = (torch.randn(3, B, T) * by_token(model)).sum((1, 2))
    assert assert_exact(losses, model.parameters()) <= {"dense", "pushed"}


def test_learned_loss_weights(model):
    log_weights = nn.Parameter(torch.randn(3))
    losses = log_weights.exp() * (torch.randn(3, B) @ by_token(model).mean(1)) - log_weights
    assert_exact(losses, [log_weights, *model.parameters()])
    assert {route.path for route in jacobian.explain(losses, model)} <= FAST


def test_learned_loss_weights_above_two_stages_of_mixing(model):
    log_weights = nn.Parameter(torch.randn(3))
    terms = by_token(model).mean(1).softmax(0)
    losses = (log_weights.exp()[:, None] * terms).sum(1).cumsum(0)
    assert_exact(losses, [log_weights, *model.parameters()])
    assert {route.path for route in jacobian.explain(losses, model)} <= FAST


class Clip(Opaque):
    @staticmethod
    def backward(ctx, cotangent):
        return cotangent.clamp(-0.05, 0.05)


@pytest.mark.parametrize("place", ["function", "terms", "activation", "weight"])
def test_what_is_not_linear_below_the_terms_sees_each_row(place, model):
    hidden = model(torch.randn(B, T, 3))
    terms = (Clip.apply(hidden) if place == "function" else hidden).square().mean((1, 2))
    hooked = {"terms": terms, "activation": hidden, "weight": model[0].weight}
    if place in hooked:
        hooked[place].register_hook(lambda g: g.clamp(-0.05, 0.05))
    assert_exact(10 * torch.randn(3, B) @ terms, model.parameters())


@pytest.mark.parametrize("m", [3, 20])
def test_terms_that_all_but_cancel(m, model):
    x = torch.randn(1, 3).float() + 1e-2 * torch.randn(B, 3).float()
    advantages = torch.randn(m, B).float()
    losses = (advantages - advantages.mean(1, True)) @ model.float()(x).square().sum(1)
    rows = as_matrix(loop_rows(losses, list(model.parameters())))
    assert_near(jacobian.gramian(losses), rows @ rows.T, 1e-4)
    assert_near(jacobian.row_norms(losses), rows.norm(dim=1), 1e-4)


def test_a_linearization_of_mixes(model):
    losses, others = torch.randn(20, B) @ by_token(model).mean(1), by_token(model).mean(1)
    rows, theirs = (as_matrix(loop_rows(y, list(model.parameters()))) for y in (losses, others))
    linear = jacobian.linearize(losses, model)
    assert_near(linear.gramian(jacobian.linearize(others, model)), rows @ theirs.T)
    assert_near(linear.jvp(model), rows @ nn.utils.parameters_to_vector(model.parameters()))

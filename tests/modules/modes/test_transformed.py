"""Under `torch.func`, a rule that changes nothing gives what the plain layer does."""

import itertools

import pytest
import torch
from torch import nn
from torch.func import hessian, jacfwd, jacrev, vjp, vmap
from torch.testing import assert_close

from gradwright.modules import rules
from tests.modules.layers import Lambda, ruled


@pytest.mark.parametrize("outer", [jacfwd, jacrev])
@pytest.mark.parametrize("inner", [jacfwd, jacrev])
def test_second_derivatives_in_every_order_of_modes(outer, inner):
    layer = nn.Sequential(nn.Linear(3, 3), nn.Tanh()).double()
    x = torch.randn(3, dtype=torch.float64)
    expected = torch.autograd.functional.hessian(lambda x: layer(x).sin().sum(), x)
    ruled(layer, rules.ScaleGradient(1))
    assert_close(outer(inner(lambda x: layer(x).sin().sum()))(x), expected)


def mapped(f):
    return lambda x: vmap(f, in_dims=1)(torch.stack([x, x.cos(), x * x], 1))


@pytest.mark.parametrize(
    "transforms",
    [order for order in itertools.product([jacfwd, jacrev, mapped], repeat=3) if mapped in order],
    ids=lambda order: "-".join(transform.__name__ for transform in order),
)
def test_vmap_at_any_depth(transforms):
    layer = nn.Sequential(nn.Linear(2, 2), nn.Tanh()).double()
    outer, middle, inner = transforms
    f = outer(middle(inner(lambda x: layer(x.exp()).sin())))
    x = torch.randn(2, dtype=torch.float64)
    expected = f(x)
    ruled(layer, rules.ScaleGradient(1))
    assert_close(f(x), expected)


def test_forward_mode_differentiates_a_surrogate():
    x = torch.tensor(0.3, dtype=torch.float64)
    expected = hessian(lambda x: torch.sigmoid(2 * x))(x)
    assert_close(jacfwd(jacfwd(rules.Spike(rules.Sigmoid(2))))(x), expected)


def test_a_change_in_place_reaches_the_caller_under_vmap():
    layer = ruled(nn.ReLU(inplace=True), rules.ScaleGradient(1))

    def f(x):
        hidden = x * 1
        layer(hidden)
        return hidden

    assert vmap(f)(torch.tensor([[-1.0], [2.0]])).tolist() == [[0], [2]]


def test_a_layer_that_returns_its_parameter():
    layer = Lambda(lambda x: layer.weight)
    layer.weight = nn.Parameter(torch.full((1,), 3.0))
    ruled(layer, rules.ScaleGradient(1))
    assert hessian(lambda x: (layer(x) * x**2).sum())(torch.ones(1)).item() == 6


def test_a_forward_pass_that_cannot_be_repeated_raises():
    generator = torch.Generator().manual_seed(0)
    layer = Lambda(lambda x: x * torch.rand(x.shape, generator=generator))
    pull_back = vjp(ruled(layer, rules.ScaleGradient(1)), torch.ones(8))[1]
    with pytest.raises(RuntimeError, match="got another result"):
        pull_back(torch.ones(8))


def test_jacrev_through_a_random_layer():
    layer = ruled(nn.Dropout(), rules.ScaleGradient(3))
    jacobian, y = jacrev(lambda x: (layer(x),) * 2, has_aux=True)(torch.ones(16))
    assert_close(jacobian, 3 * y.diag())


def test_a_change_in_place_reaches_the_caller_when_compiled():
    layer = ruled(Lambda(lambda x: x.mul_(2)), rules.ScaleGradient(3))

    def f(x):
        hidden = x * 1
        layer(hidden)
        return hidden

    torch.compiler.reset()
    x = torch.ones(1, requires_grad=True)
    y = torch.compile(f, backend="aot_eager", fullgraph=True)(x)
    assert (y.item(), torch.autograd.grad(y, x)[0].item()) == (2, 6)

"""Under plain autograd, a later call of a layer behaves as the first does."""

import weakref

import pytest
import torch
from torch import nn
from torch.autograd import grad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from gradwright.modules import rules
from tests.modules.layers import Lambda, gradient, ruled

LAYERS = {
    **{kind.__name__: kind for kind in (nn.Identity, nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU)},
    **{kind.__name__: kind for kind in (nn.SiLU, nn.Tanh, nn.ReLU6, nn.Sigmoid, nn.Softplus)},
    "several operations": lambda: Lambda(lambda x: x.sin() * x),
    "a view": lambda: Lambda(lambda x: x[1:]),
    "a constant": lambda: Lambda(torch.ones_like),
}


def passes(layer, x):
    hidden = x * 1
    hidden.register_hook(lambda g: 2 * g)
    y = layer(hidden) + 0 * x.sum()
    rows = torch.eye(len(y), dtype=x.dtype, device=x.device)
    (jacobian,) = grad(y, x, rows, is_grads_batched=True, retain_graph=True)
    recomputed = checkpoint(layer, x, use_reentrant=False) + 0 * x.sum()
    return jacobian, grad(y.sum(), x)[0], grad(recomputed.sum(), x)[0]


@pytest.mark.parametrize("name", LAYERS)
def test_every_call_reverses_the_true_gradient(name, device, dtype):
    x = torch.randn(4, device=device, dtype=dtype, requires_grad=True)
    expected = [-3 * true for true in passes(LAYERS[name](), x)]
    layer = ruled(LAYERS[name](), rules.GradientReversal(3))
    for _ in range(3):
        assert_close(list(passes(layer, x)), expected)


@pytest.mark.parametrize("name", ["Identity", "Tanh", "SiLU", "several operations"])
def test_every_call_has_second_derivatives(name):
    x = torch.randn(4, dtype=torch.float64)
    layer = LAYERS[name]()
    expected = torch.autograd.functional.hessian(lambda x: layer(x).sin().sum(), x)
    ruled(layer, rules.ScaleGradient(1))
    for _ in range(3):
        assert_close(torch.autograd.functional.hessian(lambda x: layer(x).sin().sum(), x), expected)


@pytest.mark.parametrize("name", ["SiLU", "several operations"])
def test_backward_frees_what_every_call_kept(name):
    layer = ruled(LAYERS[name](), rules.ScaleGradient(2))
    for _ in range(3):
        hidden = torch.ones(2, requires_grad=True) * 1
        total, alive = layer(hidden).sum(), weakref.ref(hidden.untyped_storage())
        del hidden
        total.backward()
        assert alive() is None
        with pytest.raises(RuntimeError, match="a second time"):
            total.backward()


def test_a_layer_that_starts_storing_keeps_its_true_gradient():
    def forward(x):
        if len(x) > 1:
            layer.kept = x.detach()
        return 5 * x

    layer = ruled(Lambda(forward), rules.ScaleGradient(2))
    for size in (1, 1, 2, 2):
        assert gradient(layer, torch.ones(size)).tolist() == [10] * size


def test_a_change_to_a_child_is_followed():
    layer = ruled(nn.Sequential(nn.Sequential(nn.LeakyReLU(2.0))), rules.GradientReversal)
    x = -torch.ones(1)
    assert [gradient(layer, x).item() for _ in range(2)] == [-2, -2]
    layer[0].append(nn.PReLU(init=3.0))
    layer(x.requires_grad_()).backward()
    assert (x.grad.item(), layer[0][1].weight.grad.item()) == (-6, -2)

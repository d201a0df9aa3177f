"""A differentiated tensor that an attached rule's node cannot reach is an error, in every mode."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, vmap
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from gradwright.modules import rules
from tests.modules.layers import Lambda, ruled


def backward(f, w):
    w = w.clone().requires_grad_()
    return torch.autograd.grad(f(w).sum(), w)


def dual(f, w):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(w, torch.ones_like(w)))).tangent


def compiled(f, w, fullgraph=True):
    torch.compiler.reset()
    return backward(torch.compile(f, backend="aot_eager", fullgraph=fullgraph), w)


def within_grad(f):
    return lambda w: grad(lambda s: (s * f(w)).sum())(torch.ones(3))


MODES = {
    "backward": backward,
    "grad": lambda f, w: grad(lambda w: f(w).sum())(w),
    "jacrev": lambda f, w: jacrev(f)(w),
    "backward(vmap)": lambda f, w: backward(vmap(f), w[None]),
    "outer grad": lambda f, w: jacrev(within_grad(f))(w),
    "jacfwd": lambda f, w: jacfwd(f)(w),
    "outer jvp": lambda f, w: jacfwd(within_grad(f))(w),
    "hessian": lambda f, w: hessian(f)(w),
    "forward_ad": dual,
    "compile": compiled,
    "compile, with breaks": lambda f, w: compiled(f, w, fullgraph=False),
}


def with_closure(forward, rule):
    box = {}
    layer = Lambda(lambda x: forward(x, box["w"]))
    if rule is not None:
        ruled(layer, rule)

    def f(w):
        box["w"] = w.exp()
        return layer(w.sin())

    return f


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("rule", [rules.StraightThrough, lambda: rules.ScaleGradient(1)])
def test_a_differentiated_closure_raises(mode, rule):
    with pytest.raises(Exception, match="neither an argument nor held"):
        MODES[mode](with_closure(torch.mul, rule()), torch.randn(3))


@pytest.mark.parametrize("nest", [lambda f: jacfwd(jacrev(f)), lambda f: jacrev(within_grad(f))])
def test_a_constant_made_inside_nested_transforms_raises_by_name(nest):
    def f(w):
        constant = 2 * w.detach()
        return ruled(Lambda(lambda x: (x * constant).sin()), rules.ScaleGradient(1))(w)

    with pytest.raises(RuntimeError, match="made inside nested"):
        nest(f)(torch.randn(3))


# torch cannot use a tensor from inside two transforms once both have ended.
@pytest.mark.parametrize("mode", [mode for mode in MODES if mode != "outer grad"])
def test_a_closure_that_is_only_read_is_fine(mode):
    def forward(x, w):
        return (x * (2 * w).detach() * (w > 0)).type_as(w)

    w = torch.randn(3)
    got = MODES[mode](with_closure(forward, rules.ScaleGradient(1)), w)
    assert_close(got, MODES[mode](with_closure(forward, None), w))


@pytest.mark.parametrize("mode", MODES)
def test_nested_rules_are_not_taken_for_closures(mode):
    linear, w = nn.Linear(3, 3), torch.randn(3)
    model = nn.Sequential(linear, nn.Tanh(), linear)
    expected = MODES[mode](model, w)
    ruled(linear, rules.ScaleGradient(1))
    assert_close(MODES[mode](ruled(model, rules.ScaleGradient(1)), w), expected)


def test_a_compiled_checkpoint_is_not_taken_for_a_closure():
    layer = Lambda(lambda x: checkpoint(torch.sin, x, use_reentrant=False))
    w = torch.randn(3)
    assert_close(compiled(ruled(layer, rules.StraightThrough), w)[0], torch.ones(3))


def test_a_path_around_the_argument_raises_from_the_first_call():
    x = torch.ones(3, requires_grad=True)
    doubled = 2 * x
    layer = ruled(Lambda(lambda x: x + doubled), rules.ScaleGradient(1))
    for _ in range(2):
        with pytest.raises(RuntimeError, match="neither an argument nor held"):
            layer(x)


def test_a_parameter_used_through_a_closure_raises_under_vmap():
    weight = nn.Parameter(torch.ones(3))
    layer = Lambda(lambda x: x * weight)
    layer.weight = weight
    with pytest.raises(RuntimeError, match="neither an argument nor held"):
        vmap(ruled(layer, rules.StraightThrough))(torch.ones(2, 3))

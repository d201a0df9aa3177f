"""Custom backwards and hooks that compute off the graph are refused, and honest ones are not."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd.function import once_differentiable
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from gradwright import bridge, safe

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def x():
    return torch.tensor([-1.5, 0.5, 2.0], dtype=torch.float64, requires_grad=True)


def custom(forward, backward, save=lambda x, *rest: [x], keep=lambda x, *rest: None):
    """A Function whose `backward(g, *saved, kept)` gets what `save` and `keep` stored."""

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *args):
            ctx.save_for_backward(*save(*args))
            ctx.kept = keep(*args)
            return forward(*args)

        @staticmethod
        def backward(ctx, g):
            rest = [None] * (len(ctx.needs_input_grad) - 1)
            return backward(g, *ctx.saved_tensors, ctx.kept), *rest

    return Custom.apply


def cube(backward, **stored):
    return custom(lambda x: x**3, backward, **stored)


def without_grad(function):
    with torch.no_grad():
        return function()


def by_recomputing(g, x, _):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(x**3, x, g, create_graph=True)[0]


OFF_GRAPH = {
    "detach": cube(lambda g, x, _: g * 3 * x.detach() ** 2),
    "half detached": cube(lambda g, x, _: g * 3 * x * x.data),
    "no_grad": cube(lambda g, x, _: g * without_grad(lambda: 3 * x * x)),
    "numpy": cube(lambda g, x, _: g * torch.from_numpy(3 * x.detach().numpy() ** 2)),
    "list": cube(lambda g, x, _: g * g.new_tensor([3 * v * v for v in x.tolist()])),
    "detached cotangent": cube(lambda g, x, _: g.detach() * 3 * x * x),
    "cotangent in numpy": cube(lambda g, x, _: torch.from_numpy(g.detach().numpy()) * 3 * x * x),
    "detached for another Function": cube(
        lambda g, x, _: custom(torch.mul, lambda h, f, _: h * f, lambda g, f: [f])(
            g, 3 * x.detach() ** 2
        )
    ),
    "recomputed": cube(by_recomputing),
    "saved factor": cube(lambda g, f, _: g * f, save=lambda x: [3 * x * x]),
    "factor on ctx": cube(lambda g, x, f: g * f, keep=lambda x: 3 * x * x),
    "array on ctx": cube(
        lambda g, x, f: g * torch.from_numpy(f["slope"]),
        keep=lambda x: {"slope": 3 * x.detach().numpy() ** 2},
    ),
}


def by_grad(y, x, **options):
    return torch.autograd.grad(safe.grad(y.sum(), x, **options)[0].sum(), x, retain_graph=True)[0]


SECOND = [
    lambda y, x: safe.derivative(y, x, 2),
    lambda y, x: safe.hvp(y.sum(), x, torch.ones_like(x))[0],
    lambda y, x: by_grad(y, x, strict=True),
    by_grad,
]


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("name", OFF_GRAPH)
def test_a_factor_off_the_graph_gives_one_derivative_and_then_an_error(x, name, checkpointed):
    function = OFF_GRAPH[name]
    y = (checkpoint(function, x, use_reentrant=False) if checkpointed else function(x)) + x.sin()
    first = safe.derivative(y, x)  # While it lives, it holds what the Function stored.
    assert_close(first, 3 * x * x + x.cos())
    for second in SECOND:
        with pytest.raises(RuntimeError, match="`Custom` has no second derivative"):
            second(y, x)


SCALE = torch.tensor([1.0, 2.0, 3.0], dtype=torch.float64)
ARRAY = np.array([1.0, 2.0, 3.0])


def logging(g, x, _):
    assert g.norm().item() >= 0
    assert not x.isnan().any()
    return torch.zeros_like(x).add_(3 * g * x * x)


def inspecting(g, x, _):
    assert np.isfinite(x.detach().numpy()).all()
    return g * cube(lambda h, x, _: 3 * h * x * x)(x)


HONEST = {
    "NumPy beside another Function": (custom(lambda x: x**4 / 4, inspecting), lambda x: x**4 / 4),
    "on the graph": (cube(logging), lambda x: x**3),
    "input on ctx": (cube(lambda g, _, x: 3 * g * x * x, keep=lambda x: x), lambda x: x**3),
    "mask": (custom(torch.relu, lambda g, x, _: g * (x > 0).type_as(g)), torch.relu),
    "stored mask": (custom(torch.relu, lambda g, m, _: g * m, lambda x: [x > 0]), torch.relu),
    "sign": (custom(torch.abs, lambda g, x, _: g * x.detach().sign()), torch.abs),
    "closure": (custom(lambda x: x * SCALE, lambda g, x, _: g * SCALE), lambda x: x * SCALE),
    "constant argument": (
        lambda x: custom(torch.mul, lambda g, s, _: g * s, lambda x, s: [s])(x, SCALE),
        lambda x: x * SCALE,
    ),
    "constant array": (
        custom(lambda x: x * SCALE, lambda g, x, a: g * torch.from_numpy(a), keep=lambda x: ARRAY),
        lambda x: x * SCALE,
    ),
    "another Function": (
        custom(lambda x: x**4 / 4, lambda g, x, _: g * cube(lambda h, x, _: 3 * h * x * x)(x)),
        lambda x: x**4 / 4,
    ),
}


@pytest.mark.parametrize("name", HONEST)
def test_an_honest_backward_has_its_second_derivative(x, name):
    function, plain = HONEST[name]
    expected = torch.func.hessian(lambda t: plain(t).sin().sum())(x).diagonal()
    for second in SECOND:
        assert_close(second(function(x).sin(), x), expected)


def test_the_bridges_higher_derivatives_pass(x):
    exp_vjp = bridge.numpy_op(lambda g, y, x: g * y, vjp=lambda u, _, g, y, x: (u * y, u * g, None))
    differenced = {"vjp": lambda g, y, x: g * y, "second_order": "finite_difference"}
    for exp in (
        bridge.numpy_op(np.exp, vjp=exp_vjp),
        bridge.numpy_op(np.exp, **differenced),
        bridge.implicit(np.exp, lambda y, x: y.log() - x),
    ):
        for second in SECOND:
            assert_close(second(exp(x), x), x.exp(), rtol=1e-5, atol=0)
    assert_close(safe.derivative(exp(x), x, 3), x.exp())


def test_a_stored_value_that_may_be_a_constant_gives_a_warning(x):
    scale = custom(torch.mul, lambda g, s, _: g * s, lambda x, s: [s])
    relu = custom(torch.relu, lambda g, m, _: g * m, lambda x: [(x > 0).to(x)])
    for y, expected in [(scale(x, SCALE + 0), 2 * SCALE**2), (relu(x), 2 * (x > 0).to(x))]:
        with pytest.warns(UserWarning, match="may have a wrong second derivative"):
            assert_close(safe.derivative(y.square(), x, 2), expected)


def test_a_function_in_place_on_a_view_is_checked_too(x):
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x.exp_())
            ctx.save_for_backward(x)
            return x

        @staticmethod
        @once_differentiable
        def backward(ctx, g):
            return g * ctx.saved_tensors[0]

    y = x * 1
    Exp.apply(y[:2])
    with pytest.raises(RuntimeError, match="has no second derivative"):
        safe.derivative(y, x, 2)


@pytest.mark.parametrize("on_input", [False, True])
@pytest.mark.parametrize("second", SECOND[:3])
def test_a_hook_may_keep_a_detached_gradient_but_not_return_it(x, second, on_input):
    kept, hidden = [], x if on_input else x * 1
    hidden.register_hook(lambda g: kept.append(g.detach()))
    assert_close(second(hidden.sin(), x), -x.sin())
    hidden.register_hook(lambda g: g.detach().clamp(-9, 9))
    with pytest.raises(RuntimeError, match=r"a hook at .* detached"):
        second(hidden.sin(), x)


@pytest.mark.parametrize("operator", [safe.laplacian, safe.divergence, safe.jacobian])
def test_a_hook_that_keeps_a_detached_gradient_gets_ordinary_tensors(operator):
    x, kept = torch.randn(4, 3, requires_grad=True), []
    hidden = x.tanh()
    hidden.register_hook(lambda g: kept.append(g.detach()))
    operator(hidden.square(), x)
    assert torch.stack(kept).isfinite().all()


@pytest.mark.parametrize("call", [safe.explain, safe.derivative, lambda y, x: safe.grad(y[0], x)])
def test_a_backward_that_writes_grad_leaves_none(call):
    layer = nn.Linear(1, 1)

    def backward(g, x, _):
        x = x.detach().requires_grad_()
        with torch.enable_grad():
            layer(x).backward(g)
        return x.grad

    x, earlier = torch.ones(2, 1, requires_grad=True), torch.ones(1)
    layer.bias.grad = earlier
    call(custom(layer, backward)(x), x)
    assert layer.weight.grad is None
    assert layer.bias.grad is earlier
    assert earlier.tolist() == [1]

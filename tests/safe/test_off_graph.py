"""Custom backwards and hooks that compute off the graph are refused, and honest ones are not."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import Variable
from torch.autograd.function import once_differentiable
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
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


def through_data(g, x, _):
    gradient = g.clone()
    gradient.data.mul_(3 * x.data**2)
    return gradient


def replacing_data(g, x, _):
    gradient = g.clone()
    gradient.data = 3 * g * x * x
    return gradient


def filling(fill):
    def backward(g, x, _):
        slope = torch.empty_like(x)
        fill(slope, x)
        return g * slope

    return backward


def with_constant(function):
    return lambda x: function(x, torch.zeros_like(x))


def own_graph(x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return x**3, x


OFF_GRAPH = {
    "through data": cube(through_data),
    "data replaced": cube(replacing_data),
    "view filled": cube(filling(torch.no_grad()(lambda out, x: out[:].copy_(3 * x * x)))),
    "alias filled": cube(filling(lambda out, x: out.detach().copy_(3 * x * x))),
    "out=": cube(filling(lambda out, x: torch.mul(3 * x.data, x.data, out=out.view(-1)))),
    "inference mode": cube(lambda g, x, _: g * torch.inference_mode()(lambda: 3 * x * x)().clone()),
    "saved beside a constant": with_constant(
        custom(lambda x, c: x**3 + c, lambda g, f, _: g * f, save=lambda x, c: [3 * x * x])
    ),
    "saved with a constant": with_constant(
        custom(lambda x, c: x**3 + c, lambda g, c, f, _: g * f + c, lambda x, c: [c, 3 * x * x])
    ),
    "written into a constant": with_constant(
        custom(lambda x, c: x**3, lambda g, f, _: g * f, lambda x, c: [c.copy_(3 * x * x)])
    ),
    "in an object": cube(lambda g, x, o: g * o.f, keep=lambda x: SimpleNamespace(f=3 * x * x)),
    "in a closure": cube(lambda g, x, vjp: vjp(g), keep=lambda x: (3 * x * x).mul),
    "a graph of its own": cube(
        lambda g, x, ends: torch.autograd.grad(*ends, g, create_graph=True)[0], keep=own_graph
    ),
    "stored for another Function": cube(
        lambda g, f, _: custom(torch.mul, lambda h, f, _: h * f, lambda g, f: [f])(g, f),
        save=lambda x: [3 * x * x],
    ),
    "detached beside another Function": cube(
        lambda g, x, _: g * 3 * x.detach() * custom(torch.clone, lambda h, x, _: h)(x)
    ),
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


def by_grad(y, x):
    return torch.autograd.grad(safe.grad(y.sum(), x)[0].sum(), x, retain_graph=True)[0]


def by_batched_grad(y, x):
    (rows,) = safe.grad(y, x, torch.eye(len(y)).to(y), is_grads_batched=True)
    return torch.autograd.grad(rows.sum(), x, retain_graph=True)[0]


SECOND = [
    lambda y, x: safe.derivative(y, x, 2),
    lambda y, x: safe.hvp(y.sum(), x, torch.ones_like(x))[0],
    by_grad,
    by_batched_grad,
]


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("name", OFF_GRAPH)
def test_a_factor_off_the_graph_gives_one_derivative_and_then_an_error(x, name, checkpointed):
    function = OFF_GRAPH[name]
    y = (checkpoint(function, x, use_reentrant=False) if checkpointed else function(x)) + x.sin()
    first = safe.derivative(y, x)  # While it lives, it holds what the Function stored.
    assert_close(first, 3 * x * x + x.cos())
    for second in SECOND[: 4 if name in ("detach", "saved factor") else 3]:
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
    "float mask": (
        custom(torch.relu, lambda g, m, _: g * m, lambda x: [(x > 0).to(x)]),
        torch.relu,
    ),
    "frozen layer": (
        lambda x: custom(
            torch.nn.functional.linear, lambda g, x, w, b, _: g @ w, lambda *args: args
        )(x, SCALE.diag(), SCALE + 1),
        lambda x: x * SCALE + SCALE + 1,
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
    for second in SECOND[:3]:
        assert_close(second(function(x).sin(), x), expected)


def test_the_bridges_higher_derivatives_pass(x):
    exp_vjp = bridge.numpy_op(lambda g, y, x: g * y, vjp=lambda u, _, g, y, x: (u * y, u * g, None))
    differenced = {"vjp": lambda g, y, x: g * y, "second_order": "finite_difference"}
    for exp in (
        bridge.numpy_op(np.exp, vjp=exp_vjp),
        bridge.numpy_op(np.exp, **differenced),
        bridge.implicit(np.exp, lambda y, x: y.log() - x),
    ):
        for second in SECOND[:3]:
            assert_close(second(exp(x), x), x.exp(), rtol=1e-5, atol=0)
    assert_close(safe.derivative(exp(x), x, 3), x.exp())


@pytest.mark.parametrize(
    "transform", [torch.func.grad, lambda f: lambda x: torch.vmap(torch.func.grad(f))(x[None])[0]]
)
@pytest.mark.parametrize("generated", [False, True])
def test_backwards_are_watched_inside_a_transform(x, transform, generated):
    def cube_with(slope):
        class Cube(torch.autograd.Function):
            generate_vmap_rule = True

            @staticmethod
            def forward(x, scale):
                return scale * x**3

            @staticmethod
            def setup_context(ctx, inputs, output):
                ctx.save_for_backward(*inputs)

            @staticmethod
            def backward(ctx, g):
                return g * slope(*ctx.saved_tensors), None

        cube = torch.vmap(Cube.apply) if generated else Cube.apply
        return transform(lambda t: safe.derivative(cube(t, SCALE), t).sum())(x)

    assert_close(cube_with(lambda t, scale: 3 * scale * t * t), 6 * SCALE * x)
    with pytest.raises(RuntimeError, match=r"`\w*Cube\w*` has no second derivative"):
        cube_with(lambda t, scale: 3 * scale * t * t.detach())


def test_a_dispatch_mode_is_not_taken_for_a_hook(x):
    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            sizes.extend(t.detach().sum().item() for t in args if torch.is_tensor(t))
            return result

    sizes, y = [], HONEST["on the graph"][0](x) + x.sin()
    with Sizes():
        assert_close(safe.derivative(y, x, 2), 6 * x - x.sin())
    assert sizes


@pytest.mark.parametrize("second", SECOND[:3])
def test_a_hook_on_a_node_may_log_but_not_return_a_detached_gradient(x, second):
    hidden, norms = x.sin(), []
    hidden.grad_fn.register_hook(lambda sent, _: norms.append(sent[0].detach().norm()))
    assert_close(second(hidden + x * x, x), 2 - x.sin())
    hidden.grad_fn.register_hook(lambda sent, _: (sent[0].detach(),))
    with pytest.raises(RuntimeError, match=r"a hook at `sin` .* detached"):
        second(hidden + x * x, x)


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
@pytest.mark.parametrize("cut", [torch.detach, lambda g: torch.from_numpy(g.detach().numpy())])
def test_a_hook_may_keep_a_detached_gradient_but_not_return_it(x, second, on_input, cut):
    kept, hidden = [], x if on_input else x * 1
    hidden.register_hook(lambda g: kept.append(g.detach()))
    assert_close(second(hidden.sin(), x), -x.sin())
    hidden.register_hook(lambda g: cut(g).clamp(-9, 9))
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


def test_a_gradient_that_is_taken_under_no_grad_is_guarded_too(x):
    y = OFF_GRAPH["half detached"](x).sum()
    with torch.no_grad():
        (slope,) = safe.grad(y, x)
    with pytest.raises(RuntimeError, match="no second derivative"):
        slope.sum().backward()


def in_thread(function):
    def call(*args):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(function, *args).result()

    return call


def scripted(expression):
    if not hasattr(torch.jit, "CompilationUnit"):
        pytest.skip("this torch has no TorchScript")
    return torch.jit.CompilationUnit(f"def backward(g, x):\n    return {expression}\n").backward


def out_of_sight(where, expression):
    """A backward `(g, x, kept)` whose torch calls no mode sees."""
    if where == "script":
        backward = scripted(expression)
    else:
        backward = in_thread(lambda g, x: eval(expression, {"g": g, "x": x}))
    return lambda g, x, _: backward(g, x)


def assert_only_first_derivative(y, x):
    first = safe.derivative(y, x)
    assert_close(first, 3 * x * x)
    for second in SECOND[:3]:
        with pytest.raises(RuntimeError, match="`Custom` has no second derivative"):
            second(y, x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("where", ["thread", "script"])
def test_a_backward_out_of_sight_is_refused_only_if_it_cuts_its_graph(where, dtype):
    x = torch.linspace(-2, 2, 101, dtype=dtype, requires_grad=True)
    for cut in ("3 * g * x.detach() ** 2", "3 * g * x * x.detach()", "3 * g.detach() * x * x"):
        assert_only_first_derivative(cube(out_of_sight(where, cut))(x), x)
    stored = cube(out_of_sight(where, "g * x"), save=lambda x: [3 * x * x])
    assert_only_first_derivative(stored(x), x)
    smooth = cube(out_of_sight(where, "3 * g * x * x"))
    kinked = custom(torch.relu, out_of_sight(where, "g * (x.detach() > 0).to(g.dtype)"))
    for second in SECOND[:3]:
        assert_close(second(smooth(x), x), 6 * x)
        assert_close(second(kinked(x) ** 3, x), 6 * x.relu())


@pytest.mark.parametrize(
    "backward",
    [
        lambda g, x, _: 3 * g * Variable(x) ** 2,
        lambda g, x, _: g * Variable(3 * x * x),
        lambda g, x, _: Variable(3 * g * x * x, requires_grad=True),
        lambda g, x, _: 3 * g * Variable(x, requires_grad=True) ** 2,
        lambda g, x, _: g * in_thread(lambda: 3 * x.detach() ** 2)(),
    ],
)
def test_a_factor_that_was_cut_out_of_sight_is_refused(x, backward):
    assert_only_first_derivative(cube(backward)(x), x)
    with pytest.raises(RuntimeError, match="`Custom` has no second derivative"):
        safe.forward_laplacian(cube(backward), x[:, None])


@pytest.mark.parametrize(
    ("dtype", "scale"), [(torch.float32, 1e-3), (torch.float32, 100), (torch.bfloat16, 1)]
)
def test_rounding_does_not_hide_a_cut(dtype, scale):
    x = (scale * torch.linspace(0.5, 2, 20)).to(dtype).requires_grad_()
    with pytest.raises(RuntimeError, match="`Custom` has no second derivative"):
        by_grad(custom(torch.sin, lambda g, x, _: g * Variable(x).cos())(x), x)
    whole = custom(torch.sin, out_of_sight("thread", "g * x.cos()"))
    assert_close(by_grad(whole(x), x), -x.sin())


def test_a_backward_with_a_constant_of_its_own_is_not_run_again(x):
    calls, three = [], torch.tensor(3.0)

    def backward(g, x, _):
        calls.append(1)
        return three * g * x * x

    assert_close(by_grad(cube(backward)(x), x), 6 * x)
    assert len(calls) == 1


@pytest.mark.parametrize("value", [1e-3, 2e-3, 5e-3])
def test_rounding_out_of_sight_is_not_taken_for_a_cut(value):
    x = torch.tensor([value], requires_grad=True)
    y = custom(lambda x: x * x / 2, out_of_sight("thread", "g * (x + 100 - 100)"))(x)
    assert by_grad(y, x).item() == 1

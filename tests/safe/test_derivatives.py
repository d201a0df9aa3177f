import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd.function import once_differentiable
from torch.testing import assert_close

from gradwright import safe


@pytest.fixture
def x(device):
    return torch.rand(5, 3, dtype=torch.float64, device=device).add(0.1).requires_grad_()


def network(x, activation=None):
    return nn.Sequential(nn.Linear(3, 4), activation or nn.Tanh(), nn.Linear(4, 1)).to(x)


def hessian_trace(function, x):
    rows = [
        torch.autograd.functional.hessian(lambda p: function(p[None]).sum(), p, True) for p in x
    ]
    return torch.stack([row.trace() for row in rows])


@pytest.mark.parametrize("order", [1, 2, 3, 4])
@pytest.mark.parametrize("shape", [(5,), (5, 1)])
def test_derivative_matches_a_closed_form(x, order, shape):
    k = x.new_tensor([1, -2, 0.5])
    y = (x @ k).exp()
    assert_close(safe.derivative(y.view(shape), x, order), y[:, None] * k**order)


@pytest.mark.parametrize("shape", [(), (4,), (4, 1), (0,), (0, 3), (2, 4, 3)])
def test_points_come_in_many_shapes(shape, dtype):
    x = torch.randn(shape, dtype=dtype, requires_grad=True)
    total = (lambda t: t.sum(-1)) if x.ndim > 1 else (lambda t: t)
    assert_close(safe.derivative(total(x.sin()), x, 2), -x.sin())
    assert_close(safe.derivative(total(x.sin()), x, 3), -x.cos())
    assert_close(safe.laplacian(total(x.sin()), x), total(-x.sin()))
    assert_close(safe.divergence(x.sin(), x), total(x.cos()))


@pytest.mark.parametrize("name", ["2x", "wx", "linear", "relu", "abs"])
def test_vanishing_derivatives_are_exact_zeros_without_a_warning(x, name):
    w = torch.randn_like(x[0], requires_grad=True)
    y = {
        "2x": lambda: (2 * x).sum(1),
        "wx": lambda: (w * x).sum(1),
        "linear": lambda: nn.Linear(3, 1).to(x)(x),
        "relu": lambda: network(x, nn.ReLU())(x),
        "abs": lambda: x.abs().sum(1),
    }[name]()
    first = safe.derivative(y, x)
    second = safe.derivative(first[:, 0], x)
    for zeros in (
        safe.derivative(y, x, 2),
        safe.derivative(y, x, 3),
        second,
        safe.derivative(second[:, 1], x, strict=True),
        safe.laplacian(y, x),
        safe.divergence(first, x),
        *safe.hvp(y.sum(), x, torch.ones_like(x)),
    ):
        assert not zeros.any()
        zeros.sum().backward(retain_graph=True)
    assert x.grad is None or not x.grad.any()


@pytest.mark.parametrize(
    "activation",
    [
        *(nn.Tanh(), nn.Sigmoid(), nn.Softplus(), nn.GELU(), nn.SiLU(), nn.ELU(), nn.LeakyReLU()),
        *(nn.GroupNorm(1, 4), nn.Mish(), nn.Softmax(-1)),
    ],
    ids=lambda module: type(module).__name__,
)
@pytest.mark.parametrize("batched", [True, False])
def test_laplacian_and_its_parameter_gradient_match_the_hessian(x, activation, batched):
    model = network(x, activation)
    found = safe.laplacian(model(x).square(), x, batched=batched)
    expected = hessian_trace(lambda p: model(p).square(), x)
    assert_close(found, expected)
    weight = model[0].weight
    assert_close(*(torch.autograd.grad(t.square().sum(), weight) for t in (found, expected)))


def test_a_mix_of_ops_is_batched_without_warnings(x):
    def function(p):
        a, b, c = p.unbind(-1)
        parts = torch.stack([a.log1p() / b.cosh(), c.erf().rsqrt(), 1 - (a * b).atan()], -1)
        both = torch.cat([parts, p[..., :2].reciprocal().sinh().log()], -1)
        return torch.where(both > 0.5, both.abs().sqrt(), -(both**3)).mean(-1) * c.cos()

    assert_close(safe.laplacian(function(x), x), hessian_trace(function, x))


def test_many_points_and_coordinates_are_taken_in_chunks():
    x = torch.randn(3000, 9, dtype=torch.float64, requires_grad=True)
    assert_close(safe.laplacian(x.sum(1).sin(), x), -9 * x.sum(1).sin())


def test_divergence_ignores_off_diagonal_terms(x):
    matrix = torch.randn(3, 3).to(x).requires_grad_()
    found = safe.divergence(x @ matrix, x)
    assert_close(found, matrix.trace().expand(5))
    assert_close(torch.autograd.grad(found.mean(), matrix)[0], torch.eye(3).to(x))


def test_complex_values_keep_their_imaginary_part(x):
    wave = (1j * x.sum(1)).exp()
    assert_close(safe.laplacian(wave, x), -3 * wave)


def test_hooks_that_need_real_tensors_and_retain_grad_work(x):
    points = x * 1
    y = points.sin().sum(1)
    handle = points.register_hook(lambda g: g + 0 * g.sum().item())
    assert_close(safe.laplacian(y, points), -y)
    handle.remove()
    points.retain_grad()
    safe.laplacian(y, points).sum().backward()
    assert_close(x.grad, -x.cos())


@pytest.mark.parametrize("create_graph", [True, False])
@pytest.mark.parametrize("use", [torch.tanh, torch.relu, torch.sgn, lambda t: t**0])
@pytest.mark.parametrize("operator", ["laplacian", "divergence", "nested"])
def test_retain_grad_inside_the_model_acts_as_in_the_loop(x, operator, use, create_graph):
    def run(batched):
        hidden = (x - 0.5).relu()
        hidden.retain_grad()
        field = use(hidden) * x.sin() if operator != "nested" else use(hidden) + x.sin()
        options = {"batched": batched, "create_graph": create_graph}
        if operator == "laplacian":
            result = safe.laplacian(field.sum(1), x, **options)
        elif operator == "divergence":
            result = safe.divergence(field, x, **options)
        else:
            result = safe.divergence(safe.derivative(field.sum(1), x), x, **options)
        return result, torch.autograd.grad(field.sum() + result.sum(), x), hidden.grad

    assert_close(run(batched=True), run(batched=False))


def test_a_hook_that_keeps_its_gradient_gets_ordinary_tensors(x):
    kept, hidden = [], x.tanh()
    hidden.register_hook(kept.append)
    safe.laplacian(hidden.square().sum(1), x)
    assert torch.stack(kept).isfinite().all()


def test_a_model_that_keeps_no_gradient_is_batched(x):
    seen, hidden = [], x.tanh()
    hidden.register_hook(lambda g: seen.append(torch._C._functorch.is_batchedtensor(g)))
    safe.laplacian(hidden.square().sum(1), x)
    assert sum(seen) == 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_modes_matter_only_to_the_forward_pass(x, mode):
    y = x.sin().sum(1)
    with mode():
        assert_close(safe.derivative(y, x, 3), -x.cos())
        assert not safe.laplacian(y, x, create_graph=False).requires_grad
        with pytest.raises(RuntimeError, match=mode.__name__):
            safe.laplacian(x.sin().sum(1), x)


def test_a_missing_first_derivative_is_never_a_silent_zero(x):
    model = network(x)
    with pytest.raises(RuntimeError, match="x: is frozen"):
        safe.laplacian(model(x), x.detach())
    with pytest.raises(RuntimeError, match="x: is a slice"):
        safe.derivative(model(x), x[:, :1])
    with pytest.raises(RuntimeError, match="x: is a slice"):
        safe.derivative(safe.laplacian(model(x), x), x[:, :1])
    with pytest.warns(safe.DisconnectedGradientWarning, match="not in the graph"):
        safe.derivative(model(x.detach()), x)
    with pytest.raises(RuntimeError, match="no graph"):
        safe.derivative(x.detach().sum(1), x, strict=True)
    with pytest.raises(RuntimeError, match="hides the graph"):
        torch.vmap(lambda p: safe.laplacian(p.sin().sum(), p))(x)


@pytest.mark.parametrize("columns", [True, False])
@pytest.mark.parametrize("power", [1, 2])
def test_a_mixed_derivative_that_vanishes_is_zero_without_a_warning(x, columns, power):
    a, b, c = (x[:, i] if columns else x[:, i].detach().requires_grad_() for i in range(3))
    u_a = safe.derivative((2 * a if power == 1 else a**2) + b.sin() + c.exp(), a)
    u_ab = safe.derivative(u_a, b, strict=True)
    assert not u_ab.any()
    assert not safe.derivative(u_ab, c, strict=True).any()
    with pytest.warns(safe.DisconnectedGradientWarning, match="not in the graph"):
        safe.derivative(u_ab, b.detach().requires_grad_())


def test_a_view_taken_under_no_grad_is_an_output_without_a_graph(x):
    with torch.no_grad():
        for operator in (safe.derivative, lambda y, x: safe.grad(y[0], x)[0]):
            with pytest.raises(RuntimeError, match="no_grad"):
                operator(x[:, 0], x)


def test_check_pointwise_does_not_pass_values_whose_nan_hides_the_mixing(x):
    with pytest.raises(ValueError, match="`y` must be finite"):
        safe.check_pointwise((x - x.mean(0)).sqrt().sum(1), x)


def square_with(decorate):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        @decorate
        def backward(ctx, cotangent):
            return 2 * ctx.saved_tensors[0] * cotangent

    return Square.apply


@pytest.mark.parametrize("decorate", [once_differentiable, torch.no_grad()])
def test_a_backward_without_a_graph_gives_one_derivative_and_then_an_error(x, decorate):
    y = (square_with(decorate)(x) + x**3).sum(1)
    assert_close(safe.derivative(y, x), 2 * x + 3 * x**2)
    for second in (lambda: safe.laplacian(y, x), lambda: safe.hvp(y.sum(), x, x)):
        with pytest.raises(RuntimeError, match="`Square` has no second derivative"):
            second()


@pytest.mark.parametrize("inner", [torch.exp, torch.sin])
def test_a_compiled_model_gives_one_derivative_and_then_an_error(x, inner):
    # The backward of exp saves only its result, so nothing links it to x.
    y = torch.compile(lambda t: inner(t).sum(1), backend="aot_eager")(x) + x.pow(3).sum(1)
    expected = torch.autograd.grad((inner(x) + x**3).sum(), x)[0]
    assert_close(safe.derivative(y, x), expected)
    for second in (lambda: safe.laplacian(y, x), lambda: safe.hvp(y.sum(), x, x)):
        with pytest.raises(RuntimeError, match="compile has no second derivative"):
            second()


def test_a_backward_may_change_its_cotangent_in_place(x):
    def halve_twice_the(backward):
        return lambda ctx, cotangent: backward(ctx, cotangent.mul_(2)) / 2

    y = (square_with(halve_twice_the)(x) * 3).sum(1)
    assert_close(safe.derivative(y, x, 2), torch.full_like(x, 6))


def test_a_function_with_a_differentiable_backward_has_every_order(x):
    y = square_with(lambda backward: backward)(x).sum(1)
    assert_close(safe.derivative(y, x, 2), torch.full_like(x, 2))
    assert not safe.derivative(y, x, 3).any()


def test_hvp_matches_torch_and_is_differentiable(x):
    def function(a, b, linear, unused):
        return (a.sin() @ b).square().sum() + linear.sum()

    inputs = (x, *(torch.randn_like(x[0], requires_grad=True) for _ in range(3)))
    vectors = tuple(map(torch.randn_like, inputs))
    found = safe.hvp(function(*inputs), iter(inputs), vectors)
    assert_close(found, list(torch.autograd.functional.hvp(function, inputs, vectors)[1]))
    by_name = dict(zip("abcd", vectors, strict=True))
    named = dict(zip("abcd", inputs, strict=True))
    assert_close(safe.hvp(function(*inputs), named, dict(reversed(by_name.items()))), found)
    assert torch.autograd.gradcheck(lambda t, v: safe.hvp((t**4).sum(), t, v)[0], inputs[1:3])


@pytest.mark.parametrize(
    "mix", [lambda t: t - t.mean(0), lambda t: t + 1e-9 * t.roll(4, 0), lambda t: t.softmax(0)]
)
def test_check_pointwise_finds_mixing_however_weak(x, mix):
    safe.check_pointwise(network(x)(x), x)
    with pytest.raises(RuntimeError, match="not independent"):
        safe.check_pointwise(mix(x).sum(1), x)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: safe.derivative(x, x), ValueError, r"one value per point.*\(5, 3\)"),
        (lambda x: safe.laplacian(x.sum(), x), ValueError, "one value per point"),
        (lambda x: safe.derivative(x[:, 0], x, 0), ValueError, "at least 1, got 0"),
        (lambda x: safe.derivative(x[:, 0], x, 1.5), TypeError, "integer, got float"),
        (lambda x: safe.laplacian(1.0, x), TypeError, "`y` must be a Tensor"),
        (lambda x: safe.divergence(x[:, :2], x), ValueError, r"shape of `x`, \(5, 3\)"),
        (lambda x: safe.hvp(x, x, x), ValueError, "one real number"),
        (lambda x: safe.hvp(x.sum(), x, x[0]), ValueError, r"`vectors\[0\]` must have the shape"),
        (lambda x: safe.hvp(x.sum(), x, [x, x]), ValueError, "one entry per input"),
        (lambda x: safe.check_pointwise(x[0], x), ValueError, "same number of points"),
    ],
)
def test_bad_arguments_are_named(x, call, error, message):
    with pytest.raises(error, match=message):
        call(x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "bound"), [("poisson", 1e-3), ("kovasznay", 1e-2), ("helium", 1e-2)]
)
def test_the_examples_solve_their_problems(tmp_path, name, bound):
    script = Path(__file__).parents[2] / "docs" / "examples" / f"{name}.py"
    figure = tmp_path / "figure.png"
    printed = subprocess.check_output([sys.executable, script, figure], text=True)
    assert float(re.search(r"error: (\S+)", printed)[1]) < bound
    assert figure.stat().st_size > 0

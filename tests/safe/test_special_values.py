"""Values at which torch's chain rule fails silently: zeros of `abs`, asymmetry, Python numbers."""

import math

import pytest
import torch
from torch.autograd.function import once_differentiable
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from gradwright import safe
from tests.safe.test_derivatives import square_with


@pytest.fixture
def x():
    points = [[0.0, 0.0, 0.0], [0.0, 1.0, 1.0], [0.5, 0.5, 0.0], [-1.0, 2.0, 0.3]]
    return torch.tensor(points, dtype=torch.float64, requires_grad=True)


def wave(x):
    return torch.complex(x[:, :2], x[:, 1:].sin())


# Each function, and the same one without `abs`.
SMOOTH = {
    "square": (lambda x: x.abs() ** 2, lambda x: x * x),
    "product": (lambda x: x.abs() * x.abs(), lambda x: x * x),
    "log cosh": (
        lambda x: x.abs() + (-2 * x.abs()).exp().log1p(),
        lambda x: (2 * x.cosh()).log(),
    ),
    "cosine": (lambda x: x.abs().cos(), torch.cos),
    "Gaussian": (lambda x: (-((x.abs() / 2) ** 2)).exp(), lambda x: (-x * x / 4).exp()),
    "complex": (lambda x: wave(x).abs() ** 2, lambda x: (wave(x) * wave(x).conj()).real),
    "differences": (
        lambda x: ((x[:, None] - x[..., None]).abs() ** 2).sum(1) * x.exp(),
        lambda x: ((x[:, None] - x[..., None]) ** 2).sum(1) * x.exp(),
    ),
    "checkpointed": (
        lambda x: checkpoint(lambda x: x.abs() ** 2, x, use_reentrant=False),
        lambda x: x * x,
    ),
}


def by_batched_grad(f, x):
    y = f(x)
    (rows,) = safe.grad(y, x, torch.stack([y.detach() + 1, y.detach()]), is_grads_batched=True)
    return torch.autograd.grad(rows.sum(), x, create_graph=True)[0]


@pytest.mark.parametrize("name", SMOOTH)
@pytest.mark.parametrize(
    "second",
    [
        lambda f, x: safe.laplacian(f(x), x),
        lambda f, x: safe.hessian(f(x), x),
        lambda f, x: safe.forward_laplacian(f, x)[2],
        lambda f, x: safe.hvp(f(x).sum(), x, x.detach() + 1)[0],
        lambda f, x: safe.derivative(f(x).sum(1), x, 3),
        by_batched_grad,
    ],
)
def test_a_smooth_function_of_abs_has_its_curvature_at_zero(x, name, second):
    weight = torch.tensor(1.5, dtype=x.dtype, requires_grad=True)
    found, expected = (second(lambda x, f=f: weight * f(weight * x), x) for f in SMOOTH[name])
    assert_close(found, expected)
    slopes = (safe.grad(t.sum(), weight, materialize_grads=True) for t in (found, expected))
    assert_close(*slopes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_slope_that_cancels_up_to_rounding_is_no_kink(dtype):
    x = torch.zeros(50, dtype=dtype, requires_grad=True)
    lengths, r = torch.linspace(0.05, 20, 50, dtype=dtype), x.abs()
    matern = 1.3 * (1 + 3**0.5 * r / lengths) * (-(3**0.5) / lengths * r).exp()
    assert_close(safe.derivative(matern, x, 2), -1.3 * 3 / lengths**2)


@pytest.mark.parametrize(("power", "order"), [(2.5, 2), (3.5, 3)])
def test_a_fractional_power_of_abs_is_flat_at_zero(power, order):
    x = torch.tensor([0.0, 1.0], requires_grad=True)
    expected = [0, math.prod(power - k for k in range(order))]
    assert safe.derivative(x.abs() ** power, x, order).tolist() == expected


def test_a_zero_of_abs_adds_nothing_to_a_retained_gradient(x):
    doubled = 2 * x.abs()
    doubled.retain_grad()
    safe.grad(doubled.square().sum(), x)
    assert_close(doubled.grad, 2 * doubled)


def test_a_true_kink_keeps_torchs_choice(x):
    for f in (torch.abs, lambda x: x.abs().exp(), lambda x: x.abs() ** 1.5):
        assert_close(safe.grad(f(x).sum(), x), list(torch.autograd.grad(f(x).sum(), x)))
    assert not safe.laplacian(x.abs().sum(1), x).any()


def test_the_first_derivative_at_a_zero_of_abs_needs_no_second(x):
    y = square_with(once_differentiable)(x.abs()).exp().sum(1)
    assert_close(safe.derivative(y, x), 2 * x * (x * x).exp())
    with pytest.raises(RuntimeError, match="no second derivative"):
        safe.laplacian(y, x)


@pytest.mark.parametrize("op", [torch.linalg.cholesky, torch.linalg.eigvalsh])
def test_a_matrix_must_be_symmetric_up_to_rounding(op, x):
    skewed = torch.tensor([[2.0, 5.0], [1.0, 3.0]], dtype=x.dtype, requires_grad=True)
    with pytest.raises(RuntimeError, match="not symmetric"):
        safe.grad(op(skewed).sum(), skewed)
    rounded = torch.tensor([[2.0, 1.000001], [1.0, 3.0]], requires_grad=True)
    expected = torch.autograd.grad(op(rounded).sum(), rounded)
    assert_close(safe.grad(op(rounded).sum(), rounded), list(expected))

    def f(x, mirror=lambda a: a):
        return op(mirror(skewed.detach() * x[:, :1, None].exp())).flatten(1)

    def mirrored(x):
        return f(x, lambda a: a.tril() + a.tril(-1).mH)

    with pytest.raises(RuntimeError, match="not symmetric"):
        safe.forward_laplacian(f, x)
    with pytest.raises(RuntimeError, match="not symmetric"):
        safe.forward_laplacian(lambda x: op(input=skewed * x[:, :1, None].exp()).flatten(1), x)
    step = torch.tensor([1e-4, 0, 0], dtype=x.dtype)
    expected = (f(x + step) - 2 * f(x) + f(x - step)) / 1e-8
    assert_close(safe.forward_laplacian(mirrored, x)[2], expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("convert", [math.sin, float, complex])
def test_forward_laplacian_refuses_a_python_number_made_from_the_points(x, convert):
    with pytest.raises(RuntimeError, match="into a Python number"):
        safe.forward_laplacian(lambda x: x * convert(x[0, 0]), x[:1])


@pytest.mark.filterwarnings("ignore:Converting a tensor")
def test_forward_laplacian_allows_logging_and_numbers_from_other_tensors(x):
    log, weight = [], torch.tensor(2.0, requires_grad=True)

    def f(x):
        log.extend([x.mean().item(), f"{x.mean():.2f}", float(x.detach().max()), int(x.max())])
        return float(weight) * x * x

    assert_close(safe.forward_laplacian(f, x)[2], torch.full_like(x, 4))
    assert len(log) == 4


@pytest.mark.parametrize(("name", "third"), [("bessel_j1", -3 / 8), ("modified_bessel_i1", 3 / 8)])
def test_a_bessel_function_that_has_a_derivative_is_right_at_zero(name, third):
    function = getattr(torch.special, name)
    x = torch.tensor([[0.0], [0.2], [1.0]], dtype=torch.float64, requires_grad=True)
    if not function(x).requires_grad:
        pytest.skip("this torch has no derivative of it")
    assert safe.derivative(function(x), x, 3)[0].item() == pytest.approx(third)
    expected = (function(x + 1e-3) - 2 * function(x) + function(x - 1e-3)) / 1e-6
    assert_close(safe.forward_laplacian(function, x)[2], expected, rtol=0, atol=1e-6)

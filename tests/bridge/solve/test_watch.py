"""Residuals through ops that torch computes or differentiates badly."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import func, nn
from torch.autograd import grad
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from gradwright.bridge import argmin, check_derivatives, implicit

GAIN = torch.tensor([0.5, 1.0, 2.0], dtype=torch.float64)
FUSED = {
    "layer norm": lambda p: F.layer_norm(p, (3,), GAIN, p[0]),
    "layer norm's bias": lambda p: F.layer_norm(GAIN, (3,), bias=p[0]) * p,
    "batch norm": lambda p: F.batch_norm(p, None, None, GAIN, p[0], training=True),
    "instance norm": lambda p: F.instance_norm(p[None], weight=GAIN)[0],
    "weight norm": lambda p: torch._weight_norm(p, p[:, :1], 0),
    "logcumsumexp": lambda p: p.logcumsumexp(1) + torch.logcumsumexp(p, dim=-2),
}


@pytest.mark.parametrize("name", FUSED)
def test_third_derivatives_through_fused_norms(name):
    fused, p = FUSED[name], torch.randn(3, 3, dtype=torch.float64)
    solve = implicit(lambda p: fused(torch.from_numpy(p)), lambda x, p: x - fused(p))
    line = torch.randn_like(p)
    check_derivatives(lambda t: solve(p + t * line).sin().sum(), torch.zeros(()), order=3)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="torch has dropped it")
def test_third_derivatives_through_torchscript():
    p = torch.randn(3, dtype=torch.float64)
    norm = torch.jit.trace(nn.LayerNorm(3, elementwise_affine=False), p)
    solve = implicit(lambda p: norm(torch.from_numpy(p)), lambda x, p: x - norm(p))
    check_derivatives(solve, p, order=3)


def test_a_second_derivative_that_torch_makes_nan_is_corrected():
    solve = implicit(lambda p: torch.from_numpy(p).sinc(), lambda x, p: x - p.sinc())
    assert func.hessian(solve)(torch.zeros(()).double()).item() == pytest.approx(-(np.pi**2) / 3)


@pytest.mark.parametrize(
    "slope", [func.grad, lambda f: lambda x, p: grad(f(x, p), x, create_graph=True)[0]]
)
def test_the_residuals_own_backward_pass_is_corrected(slope):
    objective = lambda x, p: (x - p) ** 2 / 2 - x.sinc()  # noqa: E731
    for solve in (implicit(np.zeros_like, slope(objective)), argmin(np.zeros_like, objective)):
        assert func.grad(solve)(torch.zeros(()).double()).item() == pytest.approx(
            1 / (1 + np.pi**2 / 3)
        )


def test_running_statistics_are_left_alone():
    norm, p = nn.BatchNorm1d(2, affine=False).double(), torch.randn(5, 2).double().requires_grad_()
    normalised = lambda p: (p - p.mean(0)) / np.sqrt(p.var(0) + 1e-5)  # noqa: E731
    implicit(normalised, lambda x, p: x - norm(p))(p).sum().backward()
    assert not norm.running_mean.any()


class Tf32(TorchDispatchMode):
    """Rounds the factors of float32 products to ten bits, as a GPU may."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in ("mm", "mv", "addmm") and args[0].dtype is torch.float32:
            args = [t.half().float() for t in args]
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("cast", [lambda x: x, torch.Tensor.float])
def test_tf32_does_not_reach_a_residual_with_single_precision_weights(cast):
    layer = nn.Linear(8, 8, bias=False).requires_grad_(False)
    inverse = (layer.weight.double() + 2 * torch.eye(8)).inverse()
    solve = implicit(lambda b: inverse.numpy() @ b, lambda x, b: layer(cast(x)) + 2 * x - b)
    b = torch.randn(8, requires_grad=True)
    with Tf32():
        (got,) = grad(solve(b).sum(), b)
    assert_close(got, inverse.sum(0).float())


@pytest.mark.parametrize(
    ("op", "bad", "order"),
    [
        (lambda p: 2 ** p[0] * p[1] ** p[0], [0.0, 2.0], 2),
        (lambda p: p.diag().det(), [0.0, 2.0], 2),
        (lambda p: torch.special.i1(p).sum(), [0.0, 2.0], 3),
    ],
    ids=["pow", "det", "i1"],
)
def test_an_op_is_corrected_at_the_points_where_torch_is_wrong(op, bad, order):
    solve = implicit(lambda p: op(torch.from_numpy(p)), lambda x, p: x - op(p))
    check_derivatives(solve, torch.tensor(bad), order=order)


@pytest.mark.parametrize(
    ("op", "name"),
    [
        (lambda p: F.max_unpool1d(p[None], p.detach().long()[None], 2).sum(), "max_unpool"),
        (lambda p: p.ldexp(torch.tensor(-2)), "ldexp"),
        (lambda p: p + torch.special.spherical_bessel_j0(p), "bessel_j0"),
        (lambda p: p + torch.special.legendre_polynomial_p(p, 3), "legendre"),
    ],
)
def test_an_op_whose_first_derivative_is_wrong_is_named(op, name):
    solve = implicit(lambda p: op(torch.from_numpy(p)), lambda x, p: x - op(p))
    with pytest.raises(RuntimeError, match=name):
        func.jacrev(solve)(torch.tensor([0.2, 0.5], dtype=torch.float64))


def test_logcumsumexp_with_zeros_in_its_cotangent():
    p = torch.randn(5, dtype=torch.float64)
    plain = p.exp().cumsum(0).log()

    def hessian(f):
        return torch.autograd.functional.hessian(lambda p: (f(p) - plain).square().sum(), p)

    def through(op):
        return implicit(lambda p: torch.from_numpy(p).logcumsumexp(0), lambda x, p: x - op(p))

    def squares(op):  # its gradient, which is the cotangent, is exactly zero at p
        return lambda q: (op(q) - op(q).detach()).square()

    expected = hessian(lambda p: p.exp().cumsum(0).log())
    assert_close(hessian(through(lambda p: p.logcumsumexp(0))), expected)
    solve = implicit(np.zeros_like, lambda x, p: x - squares(lambda q: q.logcumsumexp(0))(p))
    assert_close(torch.autograd.functional.hessian(lambda p: solve(p).sum(), p), expected)
    assert_close(hessian(through(lambda p: torch.ops.aten.logcumsumexp(p, 0))), expected)

"""Second and higher derivatives of `numpy_op`: exact, by differences, or an error."""

import numpy as np
import pytest
import torch
from torch import func
from torch.autograd import functional, grad, gradgradcheck
from torch.testing import assert_close

from gradwright.bridge import numpy_op
from tests.bridge.modes import HESSIANS, JACOBIANS


def forward(x):
    return np.exp(x) * x[::-1]


def reference(x):
    return x.exp() * x.flip(0)


def vjp(g, y, x):
    return g * y + (g * np.exp(x))[::-1]


def jvp(t, y, x):
    return t[0] * y + np.exp(x) * t[0][::-1]


def jacobian(y, x):
    return np.diag(y) + np.diag(np.exp(x))[:, ::-1]


def vjp_of_vjp(u, _, g, y, x):
    return u * y + u[::-1] * np.exp(x), u * g, u[::-1] * g * np.exp(x)


def vjp_of_jvp(u, _, t, y, x):
    return (vjp(u, y, x),), u * t[0], u * np.exp(x) * t[0][::-1]


def vjp_of_jacobian(u, _, y, x):
    return np.diag(u), np.diag(u[:, ::-1]) * np.exp(x)


OPS = {
    "vjp op": numpy_op(forward, vjp=numpy_op(vjp, vjp_of_vjp)),
    "jvp op": numpy_op(forward, jvp=numpy_op(jvp, vjp_of_jvp)),
    "jacobian op": numpy_op(forward, jacobian=numpy_op(jacobian, vjp_of_jacobian)),
    "vjp differences": numpy_op(forward, vjp=vjp, second_order="finite_difference"),
    "jvp differences": numpy_op(forward, jvp=jvp, second_order="finite_difference"),
    "jacobian differences": numpy_op(forward, jacobian=jacobian, second_order="finite_difference"),
}


@pytest.fixture
def x(device):
    return torch.tensor([0.3, -0.7, 1.1], dtype=torch.float64, device=device)


@pytest.mark.parametrize("mode", HESSIANS)
@pytest.mark.parametrize("kind", OPS)
def test_second_derivatives(kind, mode, x):
    tolerance = {} if "differences" in kind else {"rtol": 1e-13, "atol": 1e-13}
    expected = func.hessian(lambda x: reference(x).sin())(x)
    assert_close(HESSIANS[mode](lambda x: OPS[kind](x).sin(), x), expected, **tolerance)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("kind", ["op", "differences"])
def test_gradgradcheck(kind, dtype):
    rule = numpy_op(lambda g, y, z: g * y.conj(), first_order="finite_difference")
    options = {"second_order": "finite_difference"} if kind == "differences" else {}
    op = numpy_op(np.exp, rule, **options)
    z = torch.randn(2, dtype=dtype, requires_grad=True)
    assert gradgradcheck(op, z, check_fwd_over_rev=True, check_batched_grad=True)


@pytest.mark.parametrize("kind", ["vjp op", "vjp differences"])
def test_hvp_by_triple_backward(kind, x):
    _, got = functional.hvp(lambda x: OPS[kind](x).square().sum(), x, x)
    assert_close(got, functional.hvp(lambda x: reference(x).square().sum(), x, x)[1])


def test_rules_that_refer_to_each_other_give_every_order(x):
    product = numpy_op(lambda g, y, x: g * y)
    product_vjp = numpy_op(lambda u, out, g, y, x: (u * y, u * g, None))
    product_vjp.defjvp(
        lambda t, _, u, out, g, y, x: (t[0] * y + u * t[3], t[0] * g + u * t[2], None)
    )
    product.defvjp(product_vjp)
    exp = numpy_op(np.exp, product)
    assert_close(func.grad(func.jacfwd(func.grad(exp)))(x[0]), x[0].exp())
    with pytest.raises(RuntimeError, match="no second derivative"):
        func.grad(func.grad(func.grad(func.grad(exp))))(x[0])


def test_differences_in_single_precision_and_with_residuals(x):
    op = numpy_op(
        lambda x: (np.sin(x), np.cos(x)),
        lambda g, y, x, saved: g * saved,
        residuals=True,
        second_order="finite_difference",
    )
    assert_close(func.vmap(func.hessian(op))(x.float()), -x.float().sin())


def test_a_gradient_penalty():
    sq = numpy_op(np.square, lambda g, y, x: 2 * x * g, second_order="finite_difference")
    x = torch.tensor(1.0, requires_grad=True)
    y = sq(x)
    assert_close(grad(y + grad(y, x, create_graph=True)[0] ** 2, x)[0], torch.tensor(10.0))


@pytest.mark.parametrize("mode", HESSIANS)
@pytest.mark.parametrize("rule", [{"vjp": vjp}, {"jvp": jvp}, {"jacobian": jacobian}], ids=list)
def test_otherwise_the_error_lists_the_ways_out(rule, mode, x):
    with pytest.raises(RuntimeError, match=r"itself an op.*finite_difference.*implicit.*casadi"):
        HESSIANS[mode](numpy_op(forward, **rule), x)


def test_differences_stop_at_the_second_order(x):
    with pytest.raises(RuntimeError, match="no third derivative"):
        func.jacfwd(func.hessian(OPS["vjp differences"]))(x)


@pytest.mark.parametrize("mode", ["backward", "is_grads_batched", "jacrev", "jacfwd"])
def test_a_mixed_derivative_that_needs_only_the_first_order_is_exact(mode, x):
    def slope(f):
        return lambda w: func.grad(lambda x: (w * f(x)).square().sum())(x)

    expected = func.jacrev(slope(reference))(x)
    assert_close(JACOBIANS[mode](slope(numpy_op(forward, vjp)), x.clone()), expected)

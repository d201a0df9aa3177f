"""`implicit`: differentiating through black-box solvers."""

import pickle

import numpy as np
import pytest
import scipy.optimize
import torch
from torch import func
from torch.autograd import grad, gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from gradwright.bridge import implicit, numpy_op
from tests.bridge.modes import HESSIANS, JACOBIANS
from tests.bridge.poisson import laplacian, poisson, poisson_inverse


def residual(x, p):
    return x**3 + 2 * x + 0.5 * x.roll(1) * p - p.sin()


def solver(p):
    equations = lambda x: x**3 + 2 * x + 0.5 * np.roll(x, 1) * p - np.sin(p)  # noqa: E731
    return scipy.optimize.root(equations, np.zeros(p.shape), tol=1e-14).x


def unrolled(p):
    x = torch.zeros_like(p)
    for _ in range(30):
        x = x - residual(x, p) / (3 * x**2 + 2)
    return x


P = torch.tensor([0.3, -0.7, 0.9], dtype=torch.float64)
JACOBIAN = torch.autograd.functional.jacobian(unrolled, P)


@pytest.fixture(scope="module")
def hessian():
    return func.jacrev(func.jacrev(unrolled))(P)


@pytest.mark.parametrize("linear_solver", ["dense", "krylov"])
@pytest.mark.parametrize("mode", JACOBIANS)
def test_first_derivatives(mode, linear_solver, device):
    solve = implicit(solver, residual, linear_solver=linear_solver)
    assert_close(JACOBIANS[mode](solve, P.to(device)), JACOBIAN.to(device))


@pytest.mark.parametrize("linear_solver", ["dense", "gmres"])
@pytest.mark.parametrize("mode", HESSIANS)
def test_second_derivatives(mode, linear_solver, hessian, device):
    solve = implicit(solver, residual, linear_solver=linear_solver)
    assert_close(HESSIANS[mode](solve, P.to(device)), hessian.to(device))


def test_third_derivative_without_solving_again():
    calls = []
    root = implicit(lambda a: calls.append(a) or np.sqrt(a), lambda x, a: x * x - a)
    a = torch.tensor(2.0, dtype=torch.float64)
    assert_close(func.grad(func.jacfwd(func.grad(root)))(a), 3 / 8 * a**-2.5)
    assert len(calls) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("linear_solver", ["dense", "krylov"])
def test_lower_precision(linear_solver, dtype):
    solve = implicit(solver, residual, linear_solver=linear_solver)
    p = P.to(dtype)
    assert_close(func.jacrev(solve)(p), func.jacrev(unrolled)(p.double()).to(dtype))


def test_an_optimiser_with_the_gradient_as_residual():
    def objective(x, target, weight):
        return ((x - target) ** 2).sum() + weight * (x**4).sum()

    def minimise(target, weight):
        return scipy.optimize.minimize(objective, np.ones(3), (target, weight), tol=1e-8).x

    solve = implicit(minimise, func.grad(objective))
    weight = torch.tensor(0.5, dtype=torch.float64, requires_grad=True)
    x = solve(P, weight)
    assert_close(grad(x.sum(), weight)[0], (-4 * x**3 / (2 + 12 * weight * x**2)).sum())
    assert solve(0 * P, weight).abs().max() < 1e-5  # a root at zero has no scale of its own


def test_a_residual_may_call_autograd():
    def slope(x, p):
        return grad((x.exp() - p * x).sum(), x, create_graph=True)[0]

    assert_close(
        func.hessian(lambda p: implicit(np.log, slope)(p).sum())(P + 1),
        torch.diag(-((P + 1) ** -2)),
    )


def test_nested_complex_and_keywords():
    def solver(params, count, *, shift, guess):
        root = np.sqrt(params["z"] + shift)
        return {"root": root, "size": count * abs(root) ** 2, "iterations": 3}

    def residual(x, params, count, *, shift):
        return x["root"] ** 2 - params["z"] - shift, x["size"] - count * x["root"].abs() ** 2

    def f(z, shift):
        x = implicit(solver, residual)({"z": z}, np.array([2.0]), shift=shift, guess=z)
        return x["root"], x["size"]

    z = torch.tensor([1 + 2j], dtype=torch.complex128, requires_grad=True)
    shift = torch.tensor(0.5, dtype=torch.float64, requires_grad=True)
    assert gradcheck(f, (z, shift), check_forward_ad=True)
    assert gradgradcheck(f, (z, shift))


def test_a_residual_may_hold_constants_sparse_matrices_and_ops():
    dense = torch.tensor([[2.0, 1.0], [0.0, 4.0]])
    sparse, double = dense.to_sparse(), numpy_op(lambda x: 2 * x, lambda g, y, x: 2 * g)
    solve = implicit(
        lambda b: np.linalg.solve(dense.numpy(), b / 2),
        lambda x, b: double(torch.mv(sparse, x)) - b,
    )
    for mode in ("create_graph", "jacrev", "jacfwd"):
        assert_close(JACOBIANS[mode](solve, torch.ones(2)), dense.inverse() / 2)


def test_autocast_inference_mode_checkpointing_and_pickle():
    matrix = torch.tensor([[2.0, 1.1], [0.3, 4.0]])
    solve = implicit(np.linalg.solve, lambda x, a, b: a @ x - b)
    b = torch.zeros(2, requires_grad=True)
    with torch.autocast("cpu"):
        assert_close(grad(solve(matrix, b + 1).sum(), b)[0], matrix.inverse().sum(0))
    inexact = implicit(lambda p: p + 1e-9, lambda x, p: x - p)  # needs the Newton step
    with torch.inference_mode():
        assert inexact(torch.zeros(2)).max() < 1e-8
    y = checkpoint(lambda b: inexact(b.sin()).exp(), b, use_reentrant=False)
    assert_close(grad(y.sum(), b)[0], torch.ones(2))
    twin = pickle.loads(pickle.dumps(implicit(solver, residual)))
    assert_close(func.jacrev(twin)(P), JACOBIAN)


SIDE = 317  # 100,489 unknowns


@pytest.mark.parametrize(
    "preconditioner", [poisson_inverse, pytest.param(None, marks=pytest.mark.slow)]
)
def test_a_hundred_thousand_unknowns(preconditioner):
    solve = implicit(poisson, lambda u, f: laplacian(u) - f, preconditioner=preconditioner)
    source = torch.rand(SIDE, SIDE, dtype=torch.float64, requires_grad=True)
    weights = torch.randn_like(source)
    expected = torch.from_numpy(poisson(weights.numpy()))
    assert_close(grad(solve(source), source, weights)[0], expected, rtol=0, atol=1e-11)
    assert_close(func.jvp(solve, (source,), (weights,))[1], expected, rtol=0, atol=1e-11)


@pytest.mark.parametrize("method", ["auto", "cg", "minres", "bicgstab", "gmres"])
def test_each_krylov_method_in_single_precision(method):
    solve = implicit(poisson, lambda u, f: laplacian(u) - f, linear_solver=method)
    source = torch.rand(33, 33, requires_grad=True)
    expected = torch.from_numpy(poisson(np.ones((33, 33)))).float()
    assert_close(grad(solve(source).sum(), source)[0], expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
@pytest.mark.parametrize("error", [1e-2, np.nan])
def test_a_residual_that_is_not_near_zero_is_an_error_at_any_scale(error, scale):
    def scaled(x, p):
        return scale * residual(x, p)

    assert_close(func.jacrev(implicit(solver, scaled))(P), JACOBIAN)
    with pytest.raises(RuntimeError, match="not near zero"):
        implicit(lambda p: solver(p) + error, scaled)(P)


def test_a_stiff_system_does_not_hide_an_unconverged_solver():
    with pytest.raises(RuntimeError, match="not near zero"):
        implicit(lambda f: 0.9 * poisson(f), lambda u, f: laplacian(u) - f)(torch.ones(60, 60))


@pytest.mark.parametrize("mode", ["backward", "jacfwd"])
def test_a_singular_system_is_an_error(mode):
    weights = torch.tensor([0.1, 0.7, 0.3], dtype=torch.float64)
    solve = implicit(lambda p: p, lambda x, p: weights * (weights @ (x - p)))
    with pytest.raises(RuntimeError, match="singular"):
        JACOBIANS[mode](solve, P)


def test_badly_scaled_equations_are_not_singular():
    units = torch.tensor([1e-15, 1.0, 1e15], dtype=torch.float64)
    assert_close(func.jacrev(implicit(solver, lambda x, p: units * residual(x, p)))(P), JACOBIAN)


def test_a_solve_that_does_not_converge_is_an_error():
    source = torch.rand(40, 40, dtype=torch.float64, requires_grad=True)
    u = implicit(poisson, lambda u, f: laplacian(u) - f, max_iterations=3)(source)
    with pytest.raises(RuntimeError, match="did not converge in 3 iterations"):
        u.sum().backward()
    assert source.grad is None


@pytest.mark.parametrize("mode", ["backward", "dual", "jacrev", "jacfwd"])
def test_a_tensor_hidden_in_the_residual_has_no_silent_zero(mode):
    def f(hidden):
        return hidden * implicit(lambda p: p * P.numpy(), lambda x, p: x - p * hidden)(P)

    with pytest.raises(RuntimeError, match="not among its parameters"):
        JACOBIANS[mode](f, P.clone())


@pytest.mark.parametrize("mode", ["jacrev", "jacfwd"])
def test_a_constant_made_inside_a_transform_may_be_closed_over(mode):
    def f(p):
        two = torch.ones(3, dtype=torch.float64) * 2
        return implicit(lambda p: p / 2, lambda x, p: two * x - p)(p)

    assert_close(JACOBIANS[mode](f, P), torch.eye(3).double() / 2)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match=r"2 real entries.*has 3"):
        implicit(solver, lambda x, p: residual(x, p)[:2])(P)
    with pytest.raises(TypeError, match="written in torch"):
        implicit(solver, lambda x, p: np.zeros(3))(P)
    for options in ({"linear_solver": "lu"}, {"tolerance": 0}, {"preconditioner": np.eye(3)}):
        with pytest.raises((TypeError, ValueError), match=next(iter(options))):
            implicit(solver, residual, **options)


def test_a_residual_that_has_changed_since_the_call_raises():
    factor, p = 2.0, torch.ones((), dtype=torch.float64, requires_grad=True)
    x = implicit(lambda p: p / factor, lambda x, p: factor * x - p)(p)
    factor = 5.0
    for _ in range(2):
        with pytest.raises(RuntimeError, match="has changed since the call"):
            torch.autograd.grad(x, p, retain_graph=True)
    factor = 2.0
    assert torch.autograd.grad(x, p)[0].item() == 0.5


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_large_equations_do_not_hide_small_ones_from_a_krylov_solve(mode):
    n = 60
    matrix = torch.from_numpy(3 * np.eye(n) - np.eye(n, k=1) - np.eye(n, k=-1))
    units = torch.where(torch.arange(n) < n // 2, 1e12, 1.0).double()
    rows, columns = (units, 1) if mode == "forward" else (1, units)
    op = implicit(
        lambda b: (matrix.inverse() @ torch.from_numpy(b) / columns).numpy(),
        lambda x, b: rows * (matrix @ (x * columns) - b),
        linear_solver="krylov",
    )
    jacobian = func.jacfwd if mode == "forward" else func.jacrev
    b = torch.linspace(1, 2, n, dtype=torch.float64)
    if mode == "forward":
        slope = jacobian(lambda t: op(t * b))(b[0])
    else:
        slope = jacobian(lambda b_: (op(b_) * columns) @ b)(b)
    assert_close(slope, matrix.inverse() @ b, rtol=1e-5, atol=0)


@pytest.mark.parametrize("weight", [1e-200, 1e200])
def test_a_krylov_solve_takes_a_cotangent_of_any_size(weight):
    p = torch.linspace(1, 2, 5, dtype=torch.float64, requires_grad=True)
    log = implicit(np.log, lambda x, p: x.exp() - p, linear_solver="krylov")
    assert_close(grad(weight * log(p).sum(), p)[0], weight / p.detach(), rtol=1e-8, atol=0)

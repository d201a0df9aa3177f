"""What all solvers share: closures, failed examples, and the user's own linear solver."""

import numpy as np
import pytest
import scipy.sparse.linalg
import torch
from torch import func
from torch.autograd import grad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from gradwright.bridge import argmin, implicit
from tests.bridge.test_implicit import JACOBIAN, P, residual, solver, unrolled


def leaf(values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("power", [1, 2])
def test_a_closure_that_changes_while_the_root_stays(power, in_place):
    k, p = torch.tensor(2.0), leaf(0.0)
    x = implicit(lambda p: 2 * p**power, lambda x, p: x - k * p**power)(p)
    k = k.add_(1) if in_place else k + 1
    with pytest.raises(RuntimeError, match="has changed since the call"):
        grad(x, p)


def test_a_closure_that_changes_between_the_first_derivative_and_the_second():
    k, p = 2.0, leaf(0.0)
    x = implicit(lambda p: 2 * p**2, lambda x, p: x - k * p**2)(p)
    (slope,) = grad(x, p, create_graph=True)
    k = 3.0
    with pytest.raises(RuntimeError, match="has changed since the call"):
        grad(slope, p)


def test_a_residual_that_is_defined_only_at_the_parameters_it_got():
    def strict(x, p):
        assert (p <= 1).all()
        return x - 2 * p

    assert grad(implicit(lambda p: 2 * p, strict)(p := leaf(1.0)), p)[0] == 2


@pytest.mark.parametrize("make", [implicit, argmin])
def test_checkpointing_does_not_reach_the_graph_of_the_equations(make):
    energy = lambda x, p: (x.exp() - p * x).sum()  # noqa: E731
    solve = make(lambda p: np.log(p) + 1e-9, energy if make is argmin else func.grad(energy))
    p = leaf([2.0, 3.0])
    assert_close(grad(checkpoint(solve, p, use_reentrant=False).sum(), p)[0], 1 / p)


def raising(p):
    if p < 0:
        raise ValueError("no root")
    return np.sqrt(p)


FAILURES = {
    "raises": raising,
    "None": lambda p: None if p < 0 else np.sqrt(p),
    "NaN": lambda p: np.nan if p < 0 else np.sqrt(p),
    "wrong": lambda p: np.sqrt(abs(p)),
}


def square_root(make, failure, **options):
    equations = {implicit: lambda x, p: x * x - p, argmin: lambda x, p: x**3 / 3 - p * x}
    return make(FAILURES[failure], equations[make], on_failure="nan", **options)


@pytest.mark.parametrize("failure", FAILURES)
@pytest.mark.parametrize("make", [implicit, argmin])
def test_a_failed_example_gives_nan_and_a_zero_gradient(make, failure, device):
    solve = torch.vmap(square_root(make, failure, workers=2))
    p = torch.tensor([-1.0, 4.0, -2.0], dtype=torch.float64, device=device)
    assert_close(solve(p), p.sqrt(), equal_nan=True)
    assert func.grad(lambda p: solve(p).square().sum())(p).tolist() == [0, 1, 0]
    assert func.jvp(solve, (p,), (torch.ones_like(p),))[1].tolist() == [0, 0.25, 0]
    assert func.hessian(lambda p: solve(p).nansum())(p).diag().tolist() == [0, -1 / 32, 0]


def test_the_shape_of_a_lone_failure_is_declared_or_remembered():
    solve = square_root(implicit, "raises")
    with pytest.raises(RuntimeError, match="Declare `output_shapes`"):
        solve(leaf(-1.0))
    solve(leaf(1.0))
    for op in (solve, square_root(implicit, "raises", output_shapes=())):
        x = op(p := leaf(-1.0))
        assert x.isnan()
        x.backward()
        assert p.grad == 0


def test_a_bug_in_the_solver_is_not_a_failed_example():
    with pytest.raises(AttributeError):
        implicit(lambda p: p.typo, lambda x, p: x - p, on_failure="nan")(leaf(1.0))


def test_by_default_the_failed_example_is_named():
    with pytest.raises(RuntimeError, match=r"not near zero.*example \(1,\).*on_failure"):
        torch.vmap(implicit(FAILURES["wrong"], lambda x, p: x * x - p))(leaf([1.0, -1.0]))


def by_formula(matrix, b, solution, params, transposed):
    a = np.diag(3 * solution**2 + 2) + 0.5 * params[0][:, None] * np.roll(np.eye(3), 1, 0)
    return np.linalg.solve(a.T if transposed else a, b)


@pytest.mark.parametrize(
    "linear_solver",
    [by_formula, scipy.sparse.linalg.gmres, lambda a, b: np.linalg.solve(a @ np.eye(3), b)],
)
def test_the_users_own_linear_solver(linear_solver):
    solve = implicit(solver, residual, linear_solver=linear_solver)
    assert_close(func.jacrev(solve)(P), JACOBIAN)
    assert_close(func.jacfwd(solve)(P), JACOBIAN)
    assert_close(func.hessian(solve)(P), func.jacrev(func.jacrev(unrolled))(P))


def test_a_linear_solver_that_is_wrong_is_an_error():
    with pytest.raises(RuntimeError, match="`linear_solver` left a relative residual"):
        func.jacrev(implicit(solver, residual, linear_solver=lambda a, b: -b))(P)


def test_a_krylov_solve_gives_no_tangent_of_a_singular_system():
    solve = implicit(
        np.copy, lambda x, p: (x - p) - (x - p).roll(1), linear_solver="gmres", max_iterations=20
    )
    with pytest.raises(RuntimeError, match="singular"):
        func.jacfwd(solve)(P)


def test_forward_mode_through_a_backward_that_has_no_derivative():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, g: torch.from_numpy(2 * g.detach().numpy()))

    solve = implicit(lambda p: 3 * p, lambda x, p: x - p - Double.apply(p))
    assert_close(func.jacrev(solve)(P), 3 * torch.eye(3).double())
    with pytest.raises(RuntimeError, match="custom Function"):
        func.jacfwd(solve)(P)

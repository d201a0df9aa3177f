"""What `implicit` takes for a root."""

import numpy as np
import pytest
import torch
from torch.autograd.functional import jacobian
from torch.testing import assert_close

from gradwright.bridge import _implicit, implicit


def leaf(values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


def pair(first, second):
    return lambda x, p: torch.stack([first(x, p), second(x, p)])


WRONG = {
    "beside a large equation": (
        lambda p: np.array([p, 1.5]),
        pair(lambda x, p: 1e9 * (x[0] - p), lambda x, p: x[1] ** 2 - p),
        3.0,
    ),
    "beside a large unknown": (
        lambda p: np.array([1e7, 1.0]),
        pair(lambda x, p: x[0] - 1e7, lambda x, p: x[1] - p),
        2.0,
    ),
    "dwarfed in every equation": (
        lambda p: np.array([1e7, 1.0]),
        pair(lambda x, p: x[0] + x[1] - 1e7 - p, lambda x, p: x[0] - x[1] ** 2 - 1e7 + p**2),
        2.0,
    ),
    "small": (lambda p: 1.1 * np.sqrt(p), lambda x, p: x * x - p, 1e-14),
    "small and linear": (lambda p: 2e-12 / p, lambda x, p: p * x - 1e-12, 3.0),
    "small beside a noisy zero": (
        lambda p: np.array([1e-9, 3 * np.sqrt(p)]),
        pair(lambda x, p: x[0], lambda x, p: x[1] ** 2 - p),
        1e-12,
    ),
}


@pytest.mark.parametrize("tracked", [False, True])
@pytest.mark.parametrize("case", WRONG)
def test_a_wrong_entry_is_an_error_at_the_call(case, tracked):
    solver, residual, p = WRONG[case]
    with pytest.raises(RuntimeError, match="not near zero"):
        implicit(solver, residual)(leaf(p).requires_grad_(tracked))


def test_a_large_system_is_judged_equation_by_equation():
    weights = torch.ones(2000).double().index_fill(0, torch.tensor(7), 1e-9)
    solve = implicit(lambda p: p + (np.arange(2000) == 7), lambda x, p: weights * (x - p))
    with pytest.raises(RuntimeError, match="not near zero"):
        solve(torch.ones(2000).double())


@pytest.mark.parametrize("linear_solver", ["dense", "krylov"])
@pytest.mark.parametrize("noise", [1e-17, 1e-9, 1e-6])
@pytest.mark.parametrize("p", [[0.0, 0.0], [0.0, 2.0], [1e-9, 2.0]])
def test_a_noisy_zero_is_a_root(p, noise, linear_solver):
    solve = implicit(
        lambda p, k: np.arcsinh(p / k) + noise,
        lambda x, p, k: k * x.sinh() - p,
        linear_solver=linear_solver,
    )
    point = leaf(p), leaf(3.0)
    expected = jacobian(lambda p, k: (p / k).asinh(), point)
    assert_close(jacobian(solve, point), expected, rtol=10 * noise + 1e-9, atol=1e-11)


def test_a_small_root_that_is_right():
    assert_close(jacobian(implicit(np.sqrt, lambda x, p: x * x - p), leaf(1e-20)).item(), 5e9)


@pytest.mark.parametrize("size", [5, 1500])
def test_an_accurate_root_needs_no_linear_solve_at_the_call(size, monkeypatch):
    solve, p = implicit(np.cbrt, lambda x, p: x**3 - p), leaf(np.linspace(1, 2, size))
    with monkeypatch.context() as patch:
        patch.setattr(_implicit._ImplicitCall, "_new_solver", None)
        quick = solve(p)
    monkeypatch.setattr("gradwright.bridge._solve.roots._small_beside_terms", lambda *_: False)
    assert_close(*(torch.autograd.grad(x.sum(), p) for x in (quick, solve(p))))


def test_a_step_that_is_small_beside_x_may_still_change_the_derivative():
    angle = implicit(lambda p: 2000 * np.pi + np.arcsin(p) + 0.3, lambda x, p: x.sin() - p)
    assert jacobian(angle, leaf(0.5)).item() == pytest.approx(0.75**-0.5, rel=1e-3)


MULTIPLE = {
    "double": lambda x, p: (x - 1) ** 2 - p,
    "multiplied out": lambda x, p: x * x - 2 * x + 1 - p,
    "triple": lambda x, p: (x - 1) ** 3 - p,
    "tangent": lambda x, p: (x - 1).cos() - 1 + p,
}


@pytest.mark.parametrize("error", [0, 1e-15, 1e-12, -1e-10, 1e-8, 1e-6, -3e-5])
@pytest.mark.parametrize("name", MULTIPLE)
def test_a_multiple_root_has_no_derivative(name, error):
    def coupled(x, p):
        first, second = MULTIPLE[name](x[0], p), x[1] - 2 * x[0]
        return torch.stack([first + second, first - second])

    for x, residual in ((1 + error, MULTIPLE[name]), ([1 + error, 2 + 2 * error], coupled)):
        with pytest.raises(RuntimeError, match="singular"):
            jacobian(implicit(lambda p, x=x: np.array(x, float), residual), leaf(0.0))
        lenient = implicit(lambda p, x=x: np.array(x, float), residual, on_failure="nan")
        assert lenient(leaf(0.0)).isnan().all()


@pytest.mark.parametrize("name", ["double", "multiplied out"])
@pytest.mark.parametrize("p", [1e-6, 1e-11])
def test_a_simple_root_close_to_a_double_one(name, p):
    solve = implicit(lambda p: 1 + np.sqrt(p), MULTIPLE[name])
    assert jacobian(solve, leaf(p)).item() == pytest.approx(0.5 / p**0.5, rel=1e-4)


def test_neither_a_large_root_nor_a_bad_condition_passes_for_a_multiple_root():
    angle = implicit(lambda p: 2e9 * np.pi + np.arcsin(p), lambda x, p: x.sin() - p)
    assert jacobian(angle, leaf(0.5)).item() == pytest.approx(0.75**-0.5, rel=1e-4)
    matrix = leaf([[1, 1], [1, 1 + 1e-11]]).detach()
    solve = implicit(lambda b: np.linalg.solve(matrix.numpy(), b), lambda x, b: matrix @ x - b)
    assert_close(jacobian(solve, leaf([1.0, 2.0])), matrix.inverse(), rtol=1e-4, atol=0)


@pytest.mark.parametrize("error", [1e-10, 1e-6])
@pytest.mark.parametrize("name", ["double", "triple"])
def test_a_multiple_root_in_one_equation_of_a_large_system(name, error):
    def residual(x, p):
        return torch.cat([MULTIPLE[name](x[:1], p[:1]), x[1:] - p[1:]])

    solve = implicit(lambda p: np.r_[1 + error, p[1:]], residual)
    with pytest.raises(RuntimeError, match="no derivative here"):
        solve(leaf(np.linspace(0, 1, 1200))).sum().backward()

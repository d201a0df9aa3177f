"""`argmin`, against the KKT system and closed forms."""

import functools
import pickle

import numpy as np
import pytest
import scipy.optimize
import torch
from torch import func
from torch.autograd import grad
from torch.autograd.functional import jacobian
from torch.testing import assert_close

from gradwright.bridge import argmin
from tests.bridge.modes import HESSIANS, JACOBIANS
from tests.bridge.problems import random_qp


def leaf(values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


def distance(x, p):
    return (x - p).square().sum()


def onto_ball(p):
    return p / max(np.linalg.norm(p), 1)


def ball(x, p):
    return x @ x - 1, x - 5


def clipped(solver=lambda p: np.minimum(p, 1), **options):
    return argmin(solver, distance, ineq=lambda x, p: x - 1, **options)


def with_scipy(method, Q, q, A, b, G, h):
    constraints = [scipy.optimize.LinearConstraint(A, b, b)]
    constraints += [scipy.optimize.LinearConstraint(G, ub=h)]
    objective = lambda x: x @ Q @ x / 2 + q @ x  # noqa: E731
    return scipy.optimize.minimize(objective, 0 * q, method=method, constraints=constraints).x


def qp_layer(solver, **options):
    return argmin(
        solver,
        lambda x, Q, q, A, b, G, h: x @ Q @ x / 2 + q @ x,
        eq=lambda x, Q, q, A, b, G, h: A @ x - b,
        ineq=lambda x, Q, q, A, b, G, h: G @ x - h,
        **options,
    )


def assert_matches_kkt(solver, qp):
    Q, q, A, b, G, h = map(torch.from_numpy, qp[:6])
    got = func.jacrev(qp_layer(solver), argnums=(1, 3, 5))(Q, q, A, b, G, h)
    assert_close(torch.cat(got, 1).numpy(), qp.jacobian(), rtol=0, atol=1e-9)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("method", ["SLSQP", "trust-constr", "COBYLA"])
def test_scipy_at_its_default_tolerances(method, seed):
    if method == "COBYLA":
        pytest.importorskip("scipy", "1.16")  # Before that it takes no equalities.
    assert_matches_kkt(functools.partial(with_scipy, method), random_qp(seed))


def test_single_precision_parameters_reach_the_solver_widened():
    qp = random_qp(0)
    Q, q, A, b, G, h = (torch.from_numpy(part).float() for part in qp[:6])
    solve = qp_layer(functools.partial(with_scipy, "SLSQP"))
    assert solve(Q, q, A, b, G, h).dtype == torch.float32
    got = func.jacrev(solve, argnums=(1, 3, 5))(Q, q, A, b, G, h)
    assert_close(torch.cat(got, 1), torch.from_numpy(qp.jacobian()).float(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("bound", [0, 0.25, 0.3127])
def test_a_bound_that_only_the_solver_knows_is_noticed_within_the_tolerance(bound):
    def solver(p):
        return np.maximum(p, bound)

    p = leaf([0.7123, bound - 1e-3, 1.3456])
    with pytest.raises(RuntimeError, match="a bound that only the solver knows"):
        jacobian(argmin(solver, distance), p)
    listed = argmin(solver, distance, ineq=lambda x, p: bound - x)
    assert_close(jacobian(listed, p), torch.tensor([1.0, 0, 1]).double().diag())


@pytest.mark.parametrize("noise", [0, 1e-7, 1e-3])
def test_the_derivative_does_not_depend_on_the_solvers_error(noise):
    for seed in range(15):
        qp = random_qp(seed, inequalities=9)
        near = qp.x + noise * np.random.default_rng(seed).uniform(-1, 1, 6)
        assert_matches_kkt(lambda *_, near=near: near, qp)


@pytest.mark.parametrize("mode", [*JACOBIANS, *(f"second, {mode}" for mode in HESSIANS)])
def test_every_mode_with_a_curved_constraint(mode, device):
    take = JACOBIANS.get(mode) or HESSIANS[mode.removeprefix("second, ")]
    p = torch.tensor([1.0, -2.0], dtype=torch.float64, device=device)
    solve = argmin(lambda p: onto_ball(p) + 1e-4, distance, ineq=ball)
    exact = func.jacrev(lambda p: p / p.norm())
    assert_close(take(solve, p), exact(p) if mode in JACOBIANS else func.jacrev(exact)(p))


@pytest.mark.parametrize("branches", [False, True])
def test_a_batch_is_differentiated_at_once_and_like_its_examples(branches):
    def objective(x, p):
        return distance(x, p) if not branches or p[0] < 99 else None

    solve, p = argmin(onto_ball, objective, ineq=ball), leaf(np.linspace(-1, 2, 12).reshape(6, 2))
    expected = grad(sum(solve(row).sin().sum() for row in p), p)
    assert_close(grad(torch.vmap(solve)(p).sin().sum(), p), expected)


def test_the_simplex_with_many_small_entries():
    def project(p):
        top = np.sort(p)[::-1]
        return np.maximum(p - ((top.cumsum() - 1) / np.arange(1, len(p) + 1)).max(), 0)

    solve = argmin(project, distance, eq=lambda x, p: x.sum() - 1, ineq=lambda x, p: -x)
    p, v = (torch.randn(200, dtype=torch.float64) / 100).requires_grad_(), torch.randn(200).double()
    x = solve(p)
    assert_close(grad(x, p, v)[0], (v - v[x > 0].mean()) * (x > 0))


def test_an_objective_that_is_not_finite_beyond_its_bound():
    def entropy(x, p):
        return (x * x.log() - p * x).sum()

    solve = argmin(
        lambda p: np.exp(p) / np.exp(p).sum() + 1e-4, entropy, eq=lambda x, p: x.sum() - 1
    )
    p = leaf([0.0, 1.0, -12.0])
    assert_close(jacobian(solve, p), jacobian(lambda p: p.softmax(0), p))


@pytest.mark.parametrize("scale", [1e-8, 1e8])
def test_the_units_of_the_problem_do_not_matter(scale):
    objective = lambda x, p: scale * distance(x, p)  # noqa: E731
    solve = argmin(lambda p: np.minimum(p, 1) - 1e-5, objective, ineq=lambda x, p: (x - 1) / scale)
    assert_close(jacobian(solve, leaf([0.9999, 1.0001])), torch.tensor([1.0, 0]).double().diag())


@pytest.mark.parametrize(
    ("solver", "message"),
    [
        (lambda p: p, "is infeasible: an inequality"),
        (lambda p: np.minimum(p, 0.9), "is not stationary"),
        (lambda p: np.ones(2), "is not stationary"),  # its multiplier would be negative
        (lambda p: p * np.nan, "NaN"),
        (lambda p: None, "returned None"),
    ],
)
def test_a_point_that_is_no_solution_is_named(solver, message):
    with pytest.raises(RuntimeError, match=message):
        clipped(solver)(leaf([0.5, 2.0]))


@pytest.mark.parametrize("transform", [func.jacrev, func.jacfwd, func.hessian])
@pytest.mark.parametrize("error", [0, -1e-4])
def test_a_weakly_active_constraint_is_degenerate(error, transform):
    solve = clipped(lambda p: np.minimum(p, 1) + error)
    with pytest.raises(RuntimeError, match=r"does not exist.*degenerate"):
        transform(solve)(leaf([0.5, 1.0]))


def test_a_bound_that_touches_but_never_moves_is_harmless():
    solve = clipped(lambda p: np.minimum(p, 1))
    padded = argmin(
        lambda p: np.append(p, 1),
        lambda x, p: distance(x[:-1], p) + (x[-1] - 1) ** 2,
        ineq=lambda x, p: x - 1,
    )
    for transform in (func.jacrev, func.jacfwd):
        assert_close(transform(padded)(leaf([0.5]))[:1], transform(solve)(leaf([0.5])))


@pytest.mark.parametrize(
    ("solver", "objective"),
    [
        (lambda p: np.array([p, 0]), lambda x, p: (x.sum() - p) ** 2),
        (lambda p: p + 1e-3, lambda x, p: (x - p) ** 4),
    ],
    ids=["a valley", "no curvature"],
)
def test_a_minimum_that_is_not_isolated_has_no_derivative(solver, objective):
    x = argmin(solver, objective)(leaf(1.0))
    with pytest.raises(RuntimeError, match=r"does not exist.*not unique"):
        x.flatten()[0].backward()


def test_redundant_equalities_matter_only_to_their_own_parameters():
    """The row and column sums of a matrix have one equation too many."""

    def project(p, rows):
        gaps = rows - p.sum(1)
        return p + gaps[:, None] / 2 + (1 - p.sum(0)) / 2 - gaps.sum() / 4

    sums = lambda x, p, rows: (x.sum(1) - rows, x.sum(0) - 1)  # noqa: E731
    solve = argmin(project, lambda x, p, rows: distance(x, p), eq=sums)
    p, rows = leaf([[0.1, 0.7], [0.4, 0.2]]), torch.ones(2).double()
    for transform in (func.jacrev, func.jacfwd, func.hessian):
        assert_close(transform(solve)(p, rows), transform(project)(p, rows))
    with pytest.raises(RuntimeError, match="linearly dependent"):
        func.jacrev(solve, 1)(p, rows)


def test_a_linear_program_with_a_constraint_close_to_its_vertex():
    rows = np.array([[1.0, 1.0], [1.0, -1.0], [1.0, 0.0]])
    solve = argmin(
        lambda h: scipy.optimize.linprog([-1, -0.2], rows, h, bounds=(None, None)).x + 1e-4,
        lambda x, h: -x[0] - 0.2 * x[1],
        ineq=lambda x, h: torch.from_numpy(rows) @ x - h,
    )
    expected = torch.tensor([[0.5, 0.5, 0], [0.5, -0.5, 0]]).double()
    assert_close(jacobian(solve, leaf([1, 1, 1.00001])), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nested_solutions_keywords_and_low_precision(dtype):
    solve = argmin(
        lambda p, top, guess: {"x": np.minimum(p, top), "steps": 3},
        lambda x, p: distance(x["x"], p),
        ineq=lambda x, p, top: x["x"] - top,
    )
    p, top = torch.tensor([0.3, 2.0], dtype=dtype), torch.tensor(0.7, dtype=dtype)
    got = jacobian(lambda p, top: solve(p, top=top, guess=None)["x"].sum(), (p, top))
    assert [t.tolist() for t in got] == [[1, 0], 1]


@pytest.mark.parametrize("batched", [False, True])
def test_a_closure_that_is_differentiated_or_changes_is_an_error(batched):
    wrap, p, weight = torch.vmap if batched else lambda f: f, leaf([0.0, 0.0]), leaf(2.0)
    solve = wrap(argmin(lambda p: 2 * p, lambda x, p: distance(x, weight * p)))
    with pytest.raises(RuntimeError, match="not among its parameters"):
        solve(p)
    weight = 2.0
    x = solve(p)
    weight = 3.0
    with pytest.raises(RuntimeError, match="has changed since the call"):
        x.sum().backward()


def test_pickling_an_empty_batch_and_a_compiled_graph():
    solve = pickle.loads(pickle.dumps(argmin(onto_ball, distance, ineq=ball, output_shapes=(2,))))
    p = leaf([3.0, 4.0])
    assert torch.vmap(solve)(p.expand(0, 2)).shape == (0, 2)
    compiled = torch.compile(lambda p: solve(p).sum(), fullgraph=True, backend="aot_eager")
    assert_close(grad(compiled(p), p), grad((p / p.norm()).sum(), p))


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="must return one number, but returned 2"):
        argmin(np.copy, lambda x, p: (x - p) ** 2)(torch.ones(2))
    with pytest.raises(TypeError, match=r"`ineq`.*written in torch"):
        argmin(np.copy, distance, ineq=lambda x, p: np.zeros(2))(torch.ones(2))
    for options in ({"eq": 0}, {"on_failure": "skip"}, {"tolerance": -1}):
        with pytest.raises((TypeError, ValueError), match=next(iter(options))):
            argmin(np.copy, distance, **options)


def test_a_degenerate_example_is_nan_only_where_a_derivative_may_follow():
    solve, p = torch.vmap(clipped(on_failure="nan")), leaf([0.5, 1.0])
    assert solve(p).isnan().tolist() == [False, True]
    assert grad(solve(p).nansum(), p)[0].tolist() == [1, 0]
    assert solve(p.detach()).tolist() == [0.5, 1]


def test_a_minimum_held_by_a_weak_kink_has_no_silent_derivative():
    lasso = argmin(
        lambda p: np.sign(p) * np.maximum(abs(p) - 1e-3, 0),
        lambda x, p: distance(x, p) / 2 + 1e-3 * x.abs().sum(),
    )
    assert_close(jacobian(lasso, leaf([2.0, -1.0])), torch.eye(2, dtype=torch.float64))
    with pytest.raises(RuntimeError, match="at a kink"):
        jacobian(lasso, leaf([2.0, 5e-4]))


def shrunk(p, weight):
    return np.sign(p) * np.maximum(abs(p) - weight, 0)


# The solver, a term of the objective, the constraint, a point on the kink and one beside it.
KINKS = {
    "lasso": (lambda p: shrunk(p, 1), lambda x: 2 * x.abs().sum(), None, [2, 0], [2, 1 + 1e-7]),
    "weak": (lambda p: shrunk(p, 1e-6), lambda x: 2e-6 * x.abs().sum(), None, [0, 0], [1, 2e-6]),
    "hinge": (
        lambda p: p - np.clip(p - 3, 0, 1),
        lambda x: 2 * (x - 3).relu().sum(),
        None,
        [1, 3],
        [1, 3 - 1e-7],
    ),
    "tie": (lambda p: np.minimum(p, 1), lambda x: 0, lambda x, p: x.max() - 1, [2, 2], [2, 0.9]),
}


@pytest.mark.parametrize("name", KINKS)
def test_a_minimum_exactly_on_a_kink_has_no_silent_derivative(name):
    solver, term, ineq, on, beside = KINKS[name]
    build = functools.partial(argmin, solver, lambda x, p: distance(x, p) + term(x), ineq=ineq)
    for mode in ("backward", "jacfwd"):
        with pytest.raises(RuntimeError, match="is at a kink of"):
            JACOBIANS[mode](build(), leaf(on))
    assert_close(jacobian(build(), leaf(beside)), leaf([name != "tie", 1]).diag())
    both = torch.vmap(build(on_failure="nan"))(leaf([beside, on]))
    assert both.isnan().all(1).tolist() == [False, True]


@pytest.mark.parametrize("power", [2.5, 4])
def test_a_high_power_at_zero_is_no_kink(power):
    solve = argmin(np.zeros_like, lambda x, p: (x**power + p * x).sum(), ineq=lambda x, p: -x)
    assert not jacobian(solve, leaf([1.0, 2.0])).any()

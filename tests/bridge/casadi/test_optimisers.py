"""NLP and QP solvers with their default tolerances, against the KKT system."""

import pickle

import casadi as ca
import numpy as np
import pytest
import torch
from torch import func
from torch.autograd import grad
from torch.autograd.functional import jacobian
from torch.testing import assert_close

from gradwright.bridge import from_casadi
from tests.bridge.problems import differences, random_qp

IPOPT = {"print_time": False, "ipopt.print_level": 0, "ipopt.sb": "yes"}
TIGHT = {**IPOPT, "ipopt.tol": 1e-13, "ipopt.bound_relax_factor": 0}
SOLVERS = {
    "ipopt": lambda problem: ca.nlpsol("S", "ipopt", problem, IPOPT),
    "sqpmethod": lambda problem: ca.nlpsol("S", "sqpmethod", problem),
    "fatrop": lambda problem: ca.nlpsol("S", "fatrop", problem),
    **{
        name: lambda problem, name=name: ca.qpsol("S", name, problem)
        for name in ("osqp", "qpoases", "qrqp", "highs", "daqp", "proxqp")
    },
}


def leaf(values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


def capped(name="ipopt", **options):
    """min (x - 2p)² with x ≤ 1."""
    x, p = ca.MX.sym("x"), ca.MX.sym("p")
    solve = from_casadi(SOLVERS[name]({"x": x, "p": p, "f": (x - 2 * p) ** 2, "g": x}), **options)
    return lambda p, **bounds: solve(p=p, **{"ubg": 1.0, **bounds})[0]


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", SOLVERS)
def test_random_problems(name, seed):
    qp, x, q = random_qp(seed), ca.SX.sym("x", 6), ca.SX.sym("q", 6)
    f, g = ca.bilin(qp.Q, x, x) / 2 + ca.dot(q, x), ca.vertcat(qp.A @ x, qp.G @ x)
    solve = from_casadi(SOLVERS[name]({"x": x, "p": q, "f": f, "g": g}))

    def solution(v):
        lower = torch.cat([v[6:8], v.new_full((5,), -np.inf)])
        return solve(p=v[:6], lbg=lower, ubg=v[6:], lbx=-10, ubx=10)[0]

    v = torch.from_numpy(np.concatenate([qp.q, qp.b, qp.h]))
    for transform in (func.jacrev, func.jacfwd):
        assert_close(transform(solution)(v).numpy(), qp.jacobian(), rtol=0, atol=1e-9)


@pytest.mark.parametrize("seed", range(3))
def test_every_output_of_a_nonlinear_problem(seed):
    x, p = ca.SX.sym("x", 3), ca.SX.sym("p", 3)
    f = ca.sumsqr(x - 2 * p) + ca.exp(x[0] * p[1])
    problem = {"x": x, "p": p, "f": f, "g": ca.vertcat(ca.sumsqr(x) * p[0], x[0] - x[1] ** 2)}
    bounds = {"lbg": [-np.inf, 0], "ubg": [1, 0], "ubx": [5, 5, 0.5], "x0": 0.5}
    solve, exact = from_casadi(SOLVERS["ipopt"](problem)), ca.nlpsol("T", "ipopt", problem, TIGHT)

    def reference(v):
        results = exact(p=v, **bounds)
        return np.concatenate([results[name].full().ravel() for name in exact.name_out()])

    point = np.random.default_rng(seed).uniform(0.5, 1.5, 3)
    joined = lambda v: torch.cat([t.reshape(-1) for t in solve(p=v, **bounds)])  # noqa: E731
    assert_close(joined(torch.tensor(point)).numpy(), reference(point), rtol=0, atol=1e-6)
    got = jacobian(joined, torch.tensor(point)).numpy()
    assert_close(got, differences(reference, point), rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", ["ipopt", "osqp"])
def test_a_bound_that_is_nearly_active(name):
    p = leaf([0.1, 0.499999, 0.500001, 2.0])
    assert_close(grad(capped(name)(p).sum(), p)[0], torch.tensor([2.0, 2, 0, 0]).double())


@pytest.mark.parametrize("transform", [func.jacrev, func.jacfwd])
@pytest.mark.parametrize("name", ["ipopt", "qrqp", "osqp"])
def test_a_weakly_active_constraint_has_a_value_but_no_derivative(name, transform):
    solve, p = capped(name), leaf(0.5)
    assert abs(solve(p) - 1) < 1e-2
    with pytest.raises(RuntimeError, match="degenerate"):
        transform(solve)(p)


def test_a_duplicate_constraint_matters_only_to_its_own_bounds():
    solve, p, top = capped(), leaf(2.0), leaf(1.0)
    assert grad(solve(p, ubx=1.0), p)[0] == 0
    assert_close(grad(solve(p, ubx=top, ubg=3.0), top)[0], torch.ones(()).double())
    with pytest.raises(RuntimeError, match="degenerate"):
        grad(solve(p, ubx=top), top)


@pytest.mark.parametrize("name", ["ipopt", "highs"])
def test_a_linear_program_at_a_vertex_and_on_an_edge(name):
    x, c = ca.SX.sym("x", 2), ca.SX.sym("c", 2)
    solve = from_casadi(SOLVERS[name]({"x": x, "p": c, "f": ca.dot(c, x), "g": x[0] + x[1]}))
    plan = lambda c, total: solve(p=c, lbx=0, lbg=total)[0]  # noqa: E731
    assert_close(jacobian(plan, (leaf([1, 2]), leaf(3.0)))[1], torch.tensor([1.0, 0]).double())
    with pytest.raises(RuntimeError, match="not unique"):
        jacobian(plan, (leaf([1, 1]), leaf(3.0)))


def test_a_bare_conic_solver_by_its_matrices():
    shapes = {"h": ca.Sparsity.dense(2, 2), "a": ca.Sparsity.dense(1, 2)}
    solve = from_casadi(ca.conic("C", "qpoases", shapes))

    def f(root, a):
        return solve(h=root @ root.T, g=[-1.0, -2.0], a=a[None], uba=0.1)[:3]

    assert torch.autograd.gradcheck(f, (leaf([[1, 0], [0.3, 1]]), leaf([1, 2])), atol=1e-6)


def test_a_large_sparse_problem():
    x, p = ca.MX.sym("x", 2000), ca.MX.sym("p", 2000)
    problem = {"x": x, "p": p, "f": ca.sumsqr(x - p), "g": x[0] - x[1]}
    target = torch.linspace(-2, 2, 2000, dtype=torch.float64).requires_grad_()
    clipped = from_casadi(SOLVERS["ipopt"](problem))(p=target, lbx=-1, ubx=1, ubg=5)[0]
    assert_close(grad(clipped.sum(), target)[0], (target.abs() < 1).double())


def nested(wrapping):
    x, p, v = ca.MX.sym("x"), ca.MX.sym("p"), ca.MX.sym("v", 1, 2)
    problem = {"x": x, "p": p, "f": (x - 2 * p) ** 2, "g": x**2 + p}
    solver = SOLVERS["ipopt"](problem)
    one = ca.Function("one", [p], [solver(p=p, ubg=5)["x"] * p])
    results = {
        "calls": ca.horzcat(one(v[0]), one(v[1] + 0 * one(v[0]))),
        "map": one.map(2)(v),
        "conditional": ca.horzcat(*[ca.Function.if_else("c", one, one)(1, v[i]) for i in (0, 1)]),
    }
    return ca.Function("outer", [v], [results[wrapping].T])


@pytest.mark.parametrize("wrapping", ["calls", "map"])
def test_a_solver_inside_other_functions(wrapping):
    solve, v = from_casadi(nested(wrapping)), leaf([0.3, 4.0])
    reference = lambda v: torch.minimum(2 * v, (5 - v).sqrt()) * v  # noqa: E731
    assert_close(func.jacrev(solve)(v), func.jacrev(reference)(v), rtol=0, atol=1e-6)
    assert_close(func.hessian(solve)(v), func.hessian(reference)(v), rtol=0, atol=1e-6)
    with pytest.raises(RuntimeError, match="`S` failed"):
        solve(leaf([0.3, 6.0]))


def test_a_solver_that_cannot_be_cut_out_has_no_derivative():
    y = from_casadi(nested("conditional"))(leaf([0.3, 4.0]))
    with pytest.raises(RuntimeError, match="active set cannot be examined"):
        y.sum().backward()


@pytest.mark.parametrize("name", ["ipopt", "qrqp", "osqp"])
def test_failed_and_degenerate_examples_give_nan_and_no_gradient(name):
    p, floor = leaf([0.2, 0.2, 0.5, 2.0]), leaf([0.0, 3.0, 0.0, 0.0])
    x = capped(name, on_failure="nan")(p, lbx=floor)
    assert x.isnan().tolist() == [False, True, True, False]
    by_p, by_floor = grad(x, (p, floor), torch.ones(4).double().where(~x.isnan(), np.nan))
    assert_close(by_p, torch.tensor([2.0, 0, 0, 0]).double())
    assert not by_floor.any()


def test_on_failure_reaches_a_nested_solver_and_survives_pickling():
    solve = pickle.loads(pickle.dumps(from_casadi(nested("calls"), on_failure="nan")))
    v = leaf([[0.3, 0.4], [0.3, 6.0]])
    y = solve(v)
    assert y.isnan().all(1).tolist() == [False, True]
    assert_close(grad(y.sum(), v)[0], torch.tensor([[1.2, 1.6], [0, 0]]).double())


def test_an_empty_batch_and_a_compiled_graph():
    solve, p = capped(), leaf([0.2, 2.0])
    assert solve(p[:0]).shape == (0,)
    compiled = torch.compile(solve, fullgraph=True, backend="aot_eager")
    assert_close(grad(compiled(p).sum(), p)[0], torch.tensor([2.0, 0]).double())


def test_a_minimum_exactly_on_a_kink_has_no_silent_derivative():
    x, p = ca.MX.sym("x"), ca.MX.sym("p")
    solve = from_casadi(SOLVERS["ipopt"]({"x": x, "p": p, "f": (x - p) ** 2 / 2 + ca.fabs(x)}))
    assert jacobian(lambda p: solve(p=p, x0=1.0)[0], leaf(3.0)).item() == pytest.approx(1)
    with pytest.raises(RuntimeError, match="is at a kink of"):
        jacobian(lambda p: solve(p=p)[0], leaf(0.0))

"""Where CasADi's own derivative is wrong without saying so."""

import casadi as ca
import numpy as np
import pytest
import torch
from torch import func
from torch.autograd import grad
from torch.autograd.functional import jacobian
from torch.testing import assert_close

from gradwright.bridge import from_casadi

GRID = [[0.0, 1.0, 2.0, 3.0]]


def leaf(values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


def marked(x, c, option):
    options = {"is_diff_in": [True, False]} if option == "in" else {"is_diff_out": [False]}
    a, b = ca.SX.sym("a"), ca.SX.sym("b", 4)
    inner = ca.Function("inner", [a, b], [ca.sumsqr(b) + (option == "in") * a], options)
    return inner(x, c) + x * c[0]


LOOKUPS = {
    "linear": lambda x, c: ca.interpolant("table", "linear", GRID, 1)(x, c),
    "spline": lambda x, c: ca.interpolant("table", "bspline", GRID, 1)(x, c),
    "bare spline": lambda x, c: ca.bspline(x, c, [[0.0] * 4 + [3.0] * 4], [3], 1, {}),
    "is_diff_in": lambda x, c: marked(x, c, "in"),
    "is_diff_out": lambda x, c: marked(x, c, "out"),
}


@pytest.mark.parametrize("transform", [func.jacrev, func.jacfwd])
@pytest.mark.parametrize("name", LOOKUPS)
def test_only_the_input_whose_derivative_is_dropped_raises(name, transform):
    x, c = ca.MX.sym("x"), ca.MX.sym("c", 4)
    op = from_casadi(ca.Function("f", [x, c], [LOOKUPS[name](x, c)]))
    at, values = leaf([1.25, 2.5]).detach(), leaf([0.0, 1.0, 4.0, 9.0]).detach()
    expected = (op(at + 1e-6, values) - op(at - 1e-6, values)) / 2e-6
    assert_close(transform(op)(at, values), expected.diag())
    with pytest.raises(RuntimeError, match="coefficients of a table or spline"):
        transform(op, 1)(at, values)


def test_an_inlined_table_has_a_derivative():
    c, table = ca.MX.sym("c", 4), ca.interpolant("table", "linear", GRID, 1, {"inline": True})
    op = from_casadi(ca.Function("f", [c], [table(1.25, c)]))
    assert jacobian(op, leaf([0.0, 1, 4, 9])).tolist() == [0, 0.75, 0.25, 0]


def flow(plugin, ode, symbol=ca.SX.sym):
    t, y, p = symbol("t"), symbol("y"), symbol("p")
    op = from_casadi(
        ca.integrator("F", plugin, {"t": t, "x": y, "p": p, "ode": ode(t, y, p)}, 0, 1)
    )
    return lambda p: op(x0=0.0, p=p)[0]


@pytest.mark.parametrize("symbol", [ca.SX.sym, ca.MX.sym])
@pytest.mark.parametrize("plugin", ["cvodes", "rk"])
@pytest.mark.parametrize(
    "ode",
    [lambda t, y, p: ca.if_else(y < 1, p, 3 * p), lambda t, y, p: 2 + ca.sign(t - 1 / p)],
    ids=["in the state", "at a time that moves"],
)
def test_a_switch_whose_time_moves_raises(ode, plugin, symbol):
    with pytest.raises(RuntimeError, match="has a switch"):
        jacobian(flow(plugin, ode, symbol), leaf(2.1))


@pytest.mark.parametrize(
    ("ode", "expected"),
    [
        (lambda t, y, p: ca.if_else(t < 0.5, p, 3 * p), 2),
        (lambda t, y, p: ca.if_else(y < 5, p, 3 * p), 1),
        (lambda t, y, p: p * ca.if_else(y < 1, 1, y), np.e),
    ],
    ids=["at a fixed time", "never reached", "continuous"],
)
def test_a_switch_that_does_no_harm(ode, expected):
    assert jacobian(flow("cvodes", ode), leaf(2.0)).item() == pytest.approx(expected, rel=1e-3)


def root_of(equation, **options):
    x, p = ca.SX.sym("x"), ca.SX.sym("p")
    return ca.rootfinder("R", "newton", {"x": x, "p": p, "g": equation(x, p)}, options)


@pytest.mark.parametrize(
    "equation", [lambda x, p: x**2 - p, lambda x, p: x * x - 2 * x + 1 - p, lambda x, p: x**3 - p]
)
def test_a_multiple_root_has_no_derivative(equation):
    root, p = root_of(equation), leaf([0.0, 1.0])
    with pytest.raises(RuntimeError, match="singular"):
        from_casadi(root)(3.0, p).sum().backward()
    x = from_casadi(root, on_failure="nan")(3.0, p)
    assert x.isnan().tolist() == [True, False]
    assert grad(x.sum(), p)[0][0] == 0


WRAPPERS = {
    "a summed map": lambda one, v: one.map(2, [False], [True])(v.T),
    "a conditional": lambda one, v: sum(
        ca.Function.if_else("c", one, one)(1, v[i]) for i in (0, 1)
    ),
    "SX": lambda one, v: ca.Function("sx", [s := ca.SX.sym("s", 2)], [one(s[0]) + one(s[1])])(v),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_root_finder_that_cannot_be_cut_out(name):
    root, s, v = (
        root_of(lambda x, p: x**2 - p, error_on_fail=False, max_iter=30),
        ca.MX.sym("s"),
        ca.MX.sym("v", 2),
    )
    whole = ca.Function("whole", [v], [WRAPPERS[name](ca.Function("one", [s], [root(1, s)]), v)])
    assert_close(jacobian(from_casadi(whole), leaf([4.0, 1.0])), leaf([0.25, 0.5]))
    with pytest.raises(RuntimeError, match="failed"):
        from_casadi(whole)(leaf([4.0, -1.7]))
    with pytest.raises(RuntimeError, match="multiple root"):
        jacobian(from_casadi(whole), leaf([4.0, 0.0]))
    assert from_casadi(whole, on_failure="nan")(leaf([4.0, -1.7])).isnan()


def test_integer_variables_have_no_derivative():
    x, p = ca.SX.sym("x"), ca.SX.sym("p")
    solver = ca.qpsol("S", "highs", {"x": x, "f": -x}, {"discrete": [True]})
    found = from_casadi(solver)(lbx=0, ubx=(p := leaf(3.01)))[0]
    with pytest.raises(RuntimeError, match="integer variables"):
        grad(found, p)


@pytest.mark.parametrize("bad", [-1.0, 0.0])
def test_an_example_that_the_loss_leaves_out_does_not_reach_a_shared_gradient(bad):
    p, gain = ca.SX.sym("p"), ca.SX.sym("gain")
    op = from_casadi(ca.Function("f", [p, gain], [ca.sqrt(gain * p), gain * p]), on_failure="nan")
    assert jacobian(lambda gain: op(leaf([4.0, bad]), gain)[0][0], leaf(1.0)) == 1


@pytest.mark.parametrize("at_rest", [False, True])
def test_the_adjoint_serves_many_parameters_unless_it_misses(at_rest, monkeypatch):
    y, t, p = ca.SX.sym("y"), ca.SX.sym("t"), ca.SX.sym("p", 12)
    rates = np.arange(1, 13)
    ode = {"x": y, "t": t, "p": p, "ode": ca.dot(p, ca.sin(t * rates))}
    options = {"abstol": 1e-10, "reltol": 1e-10, "quad_err_con": not at_rest}
    op = from_casadi(ca.integrator("F", "cvodes", ode, 0, 1, options))
    names, call = [], ca.Function.call
    monkeypatch.setattr(ca.Function, "call", lambda f, *a: names.append(f.name()) or call(f, *a))
    found = jacobian(lambda p: op(x0=0.0, p=p)[0], torch.ones(12, dtype=torch.float64))
    assert_close(found.numpy(), (1 - np.cos(rates)) / rates, rtol=0, atol=1e-7)
    assert (names.count("adj1_F"), names.count("fwd1_F")) == (1, 13 if at_rest else 1)


def test_a_kink_in_an_integrator_is_a_switch_for_its_second_derivative():
    end = flow("cvodes", lambda t, y, p: p + ca.fabs(y - 1))
    assert jacobian(end, leaf(2.0)) > 0
    with pytest.raises(RuntimeError, match="has a switch"):
        func.hessian(end)(leaf(2.0))


def test_an_event_whose_derivative_is_right():
    """y rises to 1, is reset to 0, and ends at p - 1."""
    y, p = ca.SX.sym("y"), ca.SX.sym("p")
    index, t, z, u = ca.SX.sym("i"), ca.SX.sym("t"), ca.SX.sym("z", 0), ca.SX.sym("u", 0)
    reset = ca.Function("reset", [index, t, y, z, p, u], [0 * y, z])
    ode = {"x": y, "p": p, "ode": p, "zero": 1 - y}
    op = from_casadi(ca.integrator("F", "cvodes", ode, 0, 1, {"transition": reset}))
    assert jacobian(lambda p: op(x0=0.0, p=p)[0], leaf(1.5)).item() == pytest.approx(1, rel=1e-4)


@pytest.mark.parametrize("n", [1, 8])
@pytest.mark.parametrize(("unit", "seed"), [(1e9, 1.0), (1.0, 1e-10)])
def test_sensitivities_below_the_integrators_abstol(n, unit, seed):
    x, p = ca.SX.sym("x"), ca.SX.sym("p", n)
    equations = {"x": x, "p": p, "ode": ca.sum1(p) / (n * unit) - x}
    op = from_casadi(ca.integrator("F", "cvodes", equations, 0, 1))
    final = lambda p: op(x0=1.0, p=p)[0].sum()  # noqa: E731
    at_rest, slope = leaf([unit] * n), seed * (1 - np.exp(-1)) / unit
    tangent = func.jvp(final, (at_rest,), (torch.full_like(at_rest, seed),))[1]
    assert tangent.item() == pytest.approx(slope, rel=1e-4, abs=0)
    (gradient,) = grad(seed * final(at_rest), at_rest)
    assert gradient.tolist() == pytest.approx([slope / n] * n, rel=1e-4, abs=0)

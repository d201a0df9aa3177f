"""`from_casadi`, against closed forms written in torch."""

import copy
import pickle

import casadi as ca
import numpy as np
import pytest
import torch
from torch import func
from torch.testing import assert_close

from gradwright.bridge import check_derivatives, from_casadi
from tests.bridge.modes import HESSIANS, JACOBIANS

QUIET = {"print_time": False, "ipopt": {"print_level": 0, "sb": "yes", "tol": 1e-12}}


def expression():
    x = ca.SX.sym("x", 2)
    op = from_casadi(ca.Function("f", [x], [ca.sin(x) * x[0]]))
    return op, lambda x: x.sin() * x[0]


def integrator():
    x, p = ca.SX.sym("x"), ca.SX.sym("p")
    options = {"abstol": 1e-12, "reltol": 1e-12}
    op = from_casadi(ca.integrator("F", "cvodes", {"x": x, "p": p, "ode": -p * x}, 0, 1, options))
    return lambda v: op(x0=v[0], p=v[1])[0], lambda v: v[0] * (-v[1]).exp()


def rootfinder():
    x, p = ca.SX.sym("x", 2), ca.SX.sym("p", 2)
    op = from_casadi(ca.rootfinder("R", "newton", ca.Function("g", [x, p], [x**2 - p])))
    return lambda p: op(1.0, p), torch.sqrt


def nlp():
    x, p = ca.SX.sym("x", 2), ca.SX.sym("p", 2)
    problem = {"x": x, "p": p, "f": ca.dot(p, x**2), "g": x[0] + x[1]}
    op = from_casadi(ca.nlpsol("S", "ipopt", problem, QUIET))
    return lambda p: op(p=p, lbg=1, ubg=1)[0], lambda p: p.flip(0) / p.sum()


@pytest.fixture(scope="module", params=[expression, integrator, rootfinder, nlp])
def pair(request):
    return request.param()


@pytest.fixture
def x(device):
    return torch.tensor([0.6, 1.3], dtype=torch.float64, device=device)


@pytest.mark.parametrize("mode", JACOBIANS)
def test_first_derivatives(pair, mode, x):
    op, reference = pair
    assert_close(op(x), reference(x))
    assert_close(JACOBIANS[mode](op, x), func.jacrev(reference)(x))


@pytest.mark.parametrize("mode", HESSIANS)
def test_second_derivatives(pair, mode, x):
    op, reference = pair
    assert_close(HESSIANS[mode](op, x), func.hessian(reference)(x))


@pytest.mark.parametrize(
    "make", [expression, rootfinder, pytest.param(nlp, marks=pytest.mark.slow)]
)
def test_third_derivatives(make, x):
    op, reference = make()
    assert_close(func.jacrev(func.hessian(op))(x), func.jacrev(func.hessian(reference))(x))


def test_an_integrator_stops_at_the_second_order(x):
    with pytest.raises(RuntimeError, match="no third derivative"):
        func.jacrev(func.hessian(integrator()[0]))(x)


@pytest.mark.parametrize("plugin", ["cvodes", "rk", "collocation"])
def test_a_nonlinear_integrator_with_a_time_grid_and_a_quadrature(plugin, x):
    s, p = ca.SX.sym("s", 2), ca.SX.sym("p", 2)
    dae = {"x": s, "p": p, "ode": ca.vertcat(p[0] * s[1], -p[1] * ca.sin(s[0])), "quad": s[0] ** 2}
    options = {"abstol": 1e-12, "reltol": 1e-12} if plugin == "cvodes" else {}
    op = from_casadi(ca.integrator("F", plugin, dae, 0, [0.5, 1.0], options))
    check_derivatives(lambda start, p: op(x0=start, p=p), x, x, order=2)


@pytest.fixture
def affine():
    a, x, s = ca.SX.sym("A", 2, 3), ca.SX.sym("x", 3), ca.SX.sym("s")
    outputs = [s * a @ x, ca.sumsqr(x), s * a]
    return from_casadi(ca.Function("affine", [a, x, s], outputs, ["A", "x", "s"], ["y", "n", "B"]))


@pytest.mark.parametrize("s_shape", [(), (1,), (4,), (4, 1), (5, 4, 1)])
def test_leading_axes_are_broadcast(affine, s_shape, device, dtype):
    args = [
        torch.randn(shape, device=device, dtype=dtype, requires_grad=True)
        for shape in [(5, 1, 2, 3), (4, 3), s_shape]
    ]
    a, x, s = args
    s = s.squeeze(-1) if len(s_shape) == 3 else s
    if s_shape == (4, 1):
        args[0] = a = a.detach()[0, 0].requires_grad_()
        s = s.squeeze(-1)
    y = s[..., None] * (a @ x[..., None])[..., 0]
    expected = (
        y,
        x.square().sum(-1).expand(y.shape[:-1]),
        (s[..., None, None] * a).expand(*y.shape, 3),
    )
    got = affine(*args)
    assert_close(got, expected)
    gradients = [torch.autograd.grad(sum(t.sin().sum() for t in r), args) for r in (got, expected)]
    assert_close(*gradients, rtol=1e-4 if dtype == torch.float32 else 1e-10, atol=1e-5)


def test_other_kinds_of_argument(affine):
    a = torch.ones(2, 3)
    assert affine(a, [1, 2, 3], s=2)[0].tolist() == [12, 12]
    assert affine(np.ones((2, 3)), ca.DM([1, 2, 3]), torch.tensor(2))[0].tolist() == [12, 12]
    assert affine(a, torch.ones(3, 1))[0].tolist() == [0, 0]
    assert affine(a, torch.ones(0, 3), 1)[0].shape == (0, 2)
    s = torch.tensor(1.0, requires_grad=True)
    assert torch.autograd.grad(affine(a, [s, 0, s], 1)[1], s)[0] == 4


def test_sparse_inputs_and_outputs(x):
    d = ca.SX.sym("d", ca.Sparsity.diag(2))
    op = from_casadi(ca.Function("f", [d], [d @ d]))
    matrices = torch.stack([torch.outer(x, x), torch.outer(x, 2 * x)])
    reference = lambda m: torch.diag_embed(m.diagonal(dim1=-2, dim2=-1) ** 2)  # noqa: E731
    for transform in (func.jacrev, func.jacfwd):
        assert_close(transform(op)(matrices), transform(reference)(matrices))


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_failed_solve_is_an_error(wrapped):
    x, p = ca.MX.sym("x"), ca.MX.sym("p")
    options = {**QUIET, "error_on_fail": wrapped}  # CasADi keeps no status for a nested solver
    solver = ca.nlpsol("S", "ipopt", {"x": x, "p": p, "f": x**2, "g": x**2 - p}, options)
    if wrapped:
        op = from_casadi(ca.Function("outer", [p], [solver(x0=1, p=p, lbg=0, ubg=0)["x"]]))
    else:
        op = lambda p: from_casadi(solver)(x0=1, p=p, lbg=0, ubg=0)[0]  # noqa: E731
    with pytest.raises(
        RuntimeError, match="failed" if wrapped else r"`S` failed for example \(1,\)"
    ):
        op(torch.tensor([4.0, -1.0]))
    assert_close(func.grad(op)(torch.tensor(4.0)), torch.tensor(0.25))


def test_a_failed_root_finder_is_an_error():
    x, p = ca.SX.sym("x"), ca.SX.sym("p")
    options = {"error_on_fail": False, "max_iter": 20}
    root = ca.rootfinder("R", "newton", ca.Function("g", [x, p], [x**2 - p]), options)
    with pytest.raises(RuntimeError, match="`R` failed"):
        from_casadi(root)(0.7, torch.tensor(-1.0))


def test_copies(x):
    op, reference = expression()
    for twin in (copy.deepcopy(op), pickle.loads(pickle.dumps(op))):
        assert_close(func.jacrev(twin)(x), func.jacrev(reference)(x))


def test_bad_input_is_named(affine):
    a = torch.ones(2, 3)
    with pytest.raises(TypeError, match=r"casadi\.Function"):
        from_casadi(np.sin)
    with pytest.raises(ValueError, match=r"\(\.\.\., 3\) for `x`, but got \(4,\)"):
        affine(a, torch.ones(4))
    with pytest.raises(ValueError, match="do not broadcast"):
        affine(a, torch.ones(4, 3), torch.ones(5))
    with pytest.raises(TypeError, match=r"`x`.*complex64"):
        affine(a, torch.ones(3, dtype=torch.complex64))
    with pytest.raises(TypeError, match="`z` but takes"):
        affine(z=a)
    with pytest.raises(TypeError, match="`A` twice"):
        affine(a, A=a)

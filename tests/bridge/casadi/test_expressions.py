"""Reverse mode where CasADi's own is off, and failures of what is not an optimiser."""

import casadi as ca
import numpy as np
import pytest
import torch
from torch import func
from torch.testing import assert_close

from gradwright.bridge import from_casadi
from tests.bridge.problems import differences

TIGHT = {"abstol": 1e-11, "reltol": 1e-11}


def test_a_state_at_rest_does_not_let_the_adjoint_take_long_steps():
    y, t, p = ca.SX.sym("y"), ca.SX.sym("t"), ca.SX.sym("p", 2)
    ode = {"x": y, "t": t, "p": p, "ode": p[0] * t**3 + p[1] * ca.sin(7 * t)}
    flow = from_casadi(ca.integrator("flow", "cvodes", ode, 0, 1, TIGHT))
    p = torch.rand(3, 2, dtype=torch.float64, requires_grad=True)
    flow(x0=0.0, p=p)[0].sum().backward()
    assert_close(p.grad, torch.tensor([1 / 4, (1 - np.cos(7)) / 7]).expand(3, 2), rtol=0, atol=1e-8)


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("controls", [[0.5, 0.5, 0.5], [0.4, 0.7, 0.5]])
@pytest.mark.parametrize("plugin", ["cvodes", "idas", "rk", "collocation"])
def test_controls_and_algebraic_states(plugin, controls, wrapped):
    x, z, u, p = (ca.SX.sym(name) for name in "xzup")
    dae = {"x": x, "u": u, "p": p, "ode": u - p * ca.sin(x), "quad": x * u}
    if plugin in ("idas", "collocation"):
        dae |= {"z": z, "alg": z + z**3 - x * u * p, "ode": u - z}
    options = TIGHT if plugin in ("cvodes", "idas") else {}
    integrator, v = ca.integrator("F", plugin, dae, 0.1, [0.3, 0.6, 1], options), ca.MX.sym("v", 5)
    results = integrator(x0=v[0], p=v[1], u=v[2:].T)
    whole = ca.Function("whole", [v], [ca.veccat(results["xf"], results["zf"], results["qf"])])
    bare = from_casadi(integrator)

    def joined(v):
        return torch.cat([t.reshape(-1) for t in bare(x0=v[0], p=v[1], u=v[2:])[:3]])

    point = np.array([0.7, 1.2, *controls])
    got = func.jacrev(from_casadi(whole) if wrapped else joined)(torch.tensor(point))
    fine = {"number_of_finite_elements": 60} if options else {}
    steps = ca.integrator("G", "collocation" if options else plugin, dae, 0.1, [0.3, 0.6, 1], fine)

    def reference(v):
        results = steps(x0=v[0], p=v[1], u=v[None, 2:])
        return ca.veccat(*[results[name] for name in ("xf", "zf", "qf")]).full().ravel()

    assert_close(joined(torch.tensor(point)).numpy(), reference(point))
    assert_close(got.numpy(), differences(reference, point, 1e-4), rtol=0, atol=1e-7)


def test_a_root_finder_that_fails_inside_another_function():
    x, p, v = ca.SX.sym("x"), ca.SX.sym("p"), ca.MX.sym("v")
    options = {"error_on_fail": False, "max_iter": 20}
    root = ca.rootfinder("R", "newton", ca.Function("g", [x, p], [x**2 - p]), options)
    outer = ca.Function("outer", [v], [v * root(0.7, v)])
    v = torch.tensor([4.0, -1.0], requires_grad=True)
    with pytest.raises(RuntimeError, match=r"`R` failed for example \(1,\)"):
        from_casadi(outer)(v)
    y = from_casadi(outer, on_failure="nan")(v)
    assert_close(y, torch.tensor([8.0, np.nan]), equal_nan=True)
    assert_close(torch.autograd.grad(y.sum(), v)[0], torch.tensor([3.0, 0.0]))


def test_a_restarted_integrator_keeps_its_options_and_a_grid_that_begins_at_the_start():
    x, u = ca.SX.sym("x"), ca.SX.sym("u")

    def make(options):
        return from_casadi(
            ca.integrator("F", "cvodes", {"x": x, "u": u, "ode": u - x}, 0, [0, 1, 2], options)
        )

    slopes = func.grad(lambda u: make({})(x0=1.0, u=u)[0].sum())(torch.ones(3))
    assert_close(slopes, torch.tensor([0, 1 - np.e**-2, 1 - np.e**-1]), rtol=0, atol=1e-4)
    with pytest.raises(RuntimeError, match="CV_TOO_MUCH_WORK"):
        make({"max_num_steps": 2})(x0=5.0, u=torch.ones(3))

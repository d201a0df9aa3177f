"""What a release stored opens in every later one, and behaves as it did.

Add a release's file with `python -m tests.integration.test_stored VERSION`. Never rewrite one.
A file has "objects", the aggregators and ready-made rules with their `state_dict`s, or "pickles",
everything else that a user can pickle, or both.
"""

import copy
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from gradwright import bridge, jacobian, modules
from gradwright.jacobian import aggregation, scalarization
from gradwright.modules import attach, override, rules
from tests.integration.stored import user_code as user

STORED = Path(__file__).with_name("stored")
FILES = sorted(STORED.glob("*.pt"))
ARGUMENTS = {
    "CAGrad": [0.5],
    "ClippedMean": [1.0],
    "Constant": [torch.tensor([1.0, 2.0, 3.0, 4.0])],
    "FairGrad": [1.0],
    "Krum": [1],
    "CRMOGM": [aggregation.MGDA()],
    "ZBoxLRP": [-3.0, 3.0],
    "NashMTL": [4],
    "Proxy": [torch.tanh],
    "ScaleGradient": [0.5],
    "TrimmedMean": [1],
    "FakeQuantize": [3, 0.25],
}


def build(name):
    """An aggregator, a ready-made layer, or a ready-made rule on a linear layer."""
    made = getattr(aggregation if name in aggregation.__all__ else rules, name)
    made = made(*copy.deepcopy(ARGUMENTS.get(name, ())))
    layer = {"IdentityLRP": nn.Tanh(), "NormalizationLRP": nn.LayerNorm(6)}.get(name)
    return made if isinstance(made, nn.Module) else ruled(layer or nn.Linear(6, 6), made)


def ruled(layer, *stack):
    for rule in stack:
        attach(layer, rule)
    return layer


def overridden_attention():
    attention = nn.MultiheadAttention(6, 2)
    with override(attention, {"": rules.ScaleGradient(2), "out_proj": rules.ScaleGradient(3)}):
        return copy.deepcopy(attention)


def conflicts():
    reports, layer = [], nn.Linear(6, 1)
    losses = layer(torch.randn(4, 6)).square().sum(1)
    jacobian.aggregate_backward(losses, aggregation.UPGrad(), report=reports.append)
    return reports[0]


def named_state():
    aggregator, losses = aggregation.GradVac(), nn.Linear(6, 4)(torch.randn(6)).cumsum(0)
    jacobian.aggregate_backward(dict(zip("abcd", losses, strict=True)), aggregator)
    return aggregator, "dcba"


def linearization():
    model = nn.Sequential(nn.Embedding(9, 30), nn.Linear(30, 30), nn.Tanh(), nn.Linear(30, 1))
    losses = model(torch.randint(9, (6, 2))).sum((1, 2)) + model[1].weight.square().sum()
    return jacobian.linearize(losses, model)


def casadi_op(kind):
    import casadi as ca

    x, p = ca.SX.sym("x", 6), ca.SX.sym("p", 6)
    tight = {"abstol": 1e-10, "reltol": 1e-10}
    if kind == "integrator":
        return bridge.from_casadi(
            ca.integrator("flow", "cvodes", {"x": x, "ode": -ca.sin(x)}, 0, 1, tight)
        )
    if kind == "root":
        equation = ca.Function("equation", [x, p], [ca.sinh(x) - p])
        solve, target = ca.rootfinder("root", "newton", equation), ca.MX.sym("target", 6)
        return bridge.from_casadi(ca.Function("solve", [target], [solve(0, target)]))
    return bridge.from_casadi(ca.Function("expression", [x], [ca.sin(x) * x[0]]))


def layer_with(rule):
    return user.LinearLayer(6, 6).set_backward_function(rule)


OTHERS = {
    "numpy_op, vjp": lambda: bridge.numpy_op(user.cube, user.cube_vjp),
    "numpy_op, jvp": lambda: bridge.numpy_op(user.cube, jvp=user.cube_jvp, vectorized=True),
    "numpy_op, jacobian": lambda: bridge.numpy_op(user.cube, jacobian=user.cube_jacobian),
    "numpy_op, options": lambda: bridge.numpy_op(
        user.exp_with_saved,
        user.exp_vjp,
        residuals=True,
        copy=False,
        workers=2,
        output_shapes=(4, 6),
        second_order="finite_difference",
    ),
    "numpy_op, differences": lambda: bridge.numpy_op(user.cube, first_order="finite_difference"),
    "numpy_op, an op as its rule": lambda: bridge.numpy_op(
        np.exp, bridge.numpy_op(user.product, user.product_vjp)
    ),
    "numpy_op, decorated": lambda: user.decorated_cube,
    "implicit": lambda: bridge.implicit(np.arcsinh, user.sinh_residual),
    "implicit, Krylov": lambda: bridge.implicit(np.arcsinh, user.sinh_residual, linear_solver="cg"),
    "casadi, expression": lambda: casadi_op("expression"),
    "casadi, integrator": lambda: casadi_op("integrator"),
    "casadi, root": lambda: casadi_op("root"),
    "create_autograd_function": lambda: bridge.create_autograd_function(user.Cube()),
    "Layer, identity": lambda: layer_with(modules.BackwardIdentity),
    "Layer, function": lambda: layer_with(modules.BackwardFunction(user.halve)),
    "Layer, using forward": lambda: layer_with(modules.BackwardUsingForward),
    "Layer, own rule": lambda: layer_with(user.Gain(torch.tensor(2.0))),
    "mixin": lambda: user.Mixin(6, 6),
    "attached twice": lambda: ruled(nn.Linear(6, 6), user.Gain(torch.rand(6)), user.halve),
    "attached, no tensors": lambda: ruled(nn.Tanh(), rules.GradientReversal(0.5)),
    "overridden attention": overridden_attention,
    "Conflicts": conflicts,
    "argmin": lambda: bridge.argmin(user.positive_part, user.squared_distance, ineq=user.negated),
    "factorized": lambda: bridge.factorized((torch.rand(4, 4) + 4 * torch.eye(4)).to_sparse()),
    "GradVac, by name": named_state,
    "Linearization": linearization,
    "compat UPGrad": jacobian.compat.aggregation.UPGrad,
    "DWA": scalarization.DWA,
    "FAMO": lambda: scalarization.FAMO(4),
    "IMTLL": lambda: scalarization.IMTLL(4),
    "STCH": lambda: scalarization.STCH(0.5),
    "UW": lambda: scalarization.UW(4),
}


def behaviour(thing, matrix):
    torch.manual_seed(0)
    if isinstance(thing, aggregation.Aggregator):
        return thing(matrix)
    if isinstance(thing, tuple):  # an aggregator, and the names of the rows
        x = nn.Parameter(torch.zeros(6))
        losses = dict(zip(thing[1], matrix @ x, strict=True))
        jacobian.aggregate_backward(losses, copy.deepcopy(thing[0]))
        return x.grad
    if isinstance(thing, jacobian.Conflicts):
        return thing.gramian, thing.weights, thing.norms, thing.cosines
    if isinstance(thing, jacobian.Linearization):
        return thing.gramian(), thing.project(8), thing.vjp(matrix[0])
    matrix = matrix.clone().requires_grad_()
    if isinstance(thing, nn.MultiheadAttention):
        result = thing(matrix, matrix, matrix)[0]
    elif isinstance(thing, scalarization.Scalarizer):
        result = thing(matrix.square().sum(1)).expand(matrix.shape)
    elif isinstance(thing, type):
        result = thing.apply(None, matrix)[1]
    else:
        result = thing(matrix)
    result = result[0] if isinstance(result, tuple) else result
    return torch.autograd.grad(result, matrix, matrix.detach().sin())[0]


def assert_behaves(thing, matrix, expected, name):
    torch.testing.assert_close(behaviour(thing, matrix), expected, rtol=1e-4, atol=1e-5, msg=name)


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_pickles_and_state_dicts_of_a_release_open(path):
    stored = torch.load(path, weights_only=False)
    assert stored.get("objects") or stored["pickles"]
    for name, (pickled, state, expected) in stored.get("objects", {}).items():
        fresh = build(name)
        fresh.load_state_dict(state)
        if hasattr(pickled, "reg_eps"):  # An option is no state, and this default has changed.
            fresh.reg_eps = pickled.reg_eps
        for module in (pickled, fresh):
            assert_behaves(module, stored["matrix"], expected, name)


@pytest.mark.parametrize("name", OTHERS)
def test_ops_layers_and_reports_of_a_release_open(name):
    if name.startswith("casadi"):
        pytest.importorskip("casadi")
    files = [torch.load(path, weights_only=False) for path in FILES]
    holders = [stored for stored in files if name in stored.get("pickles", ())]
    assert holders, "no release has stored this"
    for stored in holders:
        pickled, expected = stored["pickles"][name]
        opened = pickle.loads(pickled)
        for thing in (opened, opened, pickle.loads(pickle.dumps(opened))):
            assert_behaves(thing, stored["matrix"], expected, name)


def store(version):
    torch.manual_seed(0)
    earlier, matrix, objects, pickles = torch.randn(4, 6), torch.randn(4, 6), {}, {}
    names = [name for name in aggregation.__all__ if "Aggregator" not in name]
    names += [name for name in rules.__all__ if name[0].isupper()]
    for name in names:
        if name != "LearnedStepSize":  # FakeQuantize holds that one
            module = build(name)
            behaviour(module, earlier)  # so that there is state to store
            saved = copy.deepcopy(module)
            objects[name] = saved, saved.state_dict(), behaviour(module, matrix)
    for name, make in OTHERS.items():
        thing = make()
        behaviour(thing, earlier)
        pickles[name] = pickle.dumps(thing), behaviour(thing, matrix)
    with (STORED / f"{version}.pt").open("xb") as file:
        torch.save({"matrix": matrix, "objects": objects, "pickles": pickles}, file)


if __name__ == "__main__":
    store(sys.argv[1])

"""Each package copes with every kind of container and every shape of graph.

Tree walkers take tensors out of containers; graph walkers follow `grad_fn`. Both are reached only
through the public API.
"""

import collections
import dataclasses
import subprocess
import sys
import types
from typing import Any, NamedTuple

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from gradwright import bridge, engine, jacobian, safe
from gradwright.modules import attach, rules


class Pair(NamedTuple):
    x: Any
    label: str = "kept"


@dataclasses.dataclass
class Unset:
    x: Any
    cache: int = dataclasses.field(init=False)


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: Any


@dataclasses.dataclass
class Checked:
    x: Any
    size: int = dataclasses.field(init=False)

    def __post_init__(self):
        self.size = len(self.x)


class Settings(dict):
    def __init__(self, x, label):
        super().__init__(x=x)
        self.label = label


class Point(tuple):
    def __new__(cls, x, y):
        return super().__new__(cls, (x, y))


class Row(list):
    def __init__(self, x, label):
        super().__init__([x])
        self.label = label


def nested(x, depth):
    return x if depth == 0 else [{"inner": nested(x, depth - 1)}]


def unnested(box):
    return unnested(box[0]["inner"]) if isinstance(box, list) else box


# How to put a tensor in, and how to take it out, using whatever else the container should keep.
CONTAINERS = {
    "mixed": (lambda x: ({"a": [None, x], "b": "text"}, (), {}), lambda box: box[0]["a"][1]),
    "deep": (lambda x: nested(x, 25), unnested),
    "named tuple": (Pair, lambda box: box.label and box.x),
    "unset field": (Unset, lambda box: box.x),
    "frozen with slots": (Frozen, lambda box: box.x),
    "derived field": (Checked, lambda box: box.size and box.x),
    "ordered dict": (lambda x: collections.OrderedDict(b=1, a=x), lambda box: [*box.values()][1]),
    "default dict": (
        lambda x: collections.defaultdict(int, x=x),
        lambda b: b.default_factory and b["x"],
    ),
    "unsortable keys": (lambda x: {1: x, "a": 2, None: 3}, lambda box: box[1]),
    "dict subclass": (lambda x: Settings(x, "kept"), lambda box: box.label and box["x"]),
    "tuple subclass": (lambda x: Point(x, 1), lambda box: box[0]),
    "list subclass": (lambda x: Row(x, "kept"), lambda box: box[0]),
}
# A walker may refuse these, but may not lose the gradient.
FOREIGN = {
    "deque": (lambda x: collections.deque([x]), lambda box: box[0]),
    "user dict": (lambda x: collections.UserDict(x=x), lambda box: box["x"]),
    "read-only dict": (lambda x: types.MappingProxyType({"x": x}), lambda box: box["x"]),
    "namespace": (lambda x: types.SimpleNamespace(x=x), lambda box: box.x),
}


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def through_modules(function):
    """The rule doubles the derivative, which shows that the tensor went through it."""
    layer = Apply(function)
    attach(layer, rules.ScaleGradient(2))
    return layer


def through_bridge(function):
    return bridge.numpy_op(function, first_order="finite_difference")


TREE_WALKERS = {"modules": (through_modules, 2), "bridge": (through_bridge, 1)}


def slope(walker, side, pack, unpack):
    wrap, factor = TREE_WALKERS[walker]
    x = torch.tensor([1.0, 2.0], dtype=torch.float64, requires_grad=True)
    if side == "argument":
        box = pack(x)
        y = wrap(lambda box: 3 * unpack(box))(box)
        assert unpack(box) is x
    else:
        y = unpack(wrap(lambda x: pack(3 * x))(x))
    assert y.tolist() == [3, 6]
    return torch.autograd.grad(y.sum(), x)[0] / factor


@pytest.mark.parametrize("side", ["argument", "result"])
@pytest.mark.parametrize("name", CONTAINERS)
@pytest.mark.parametrize("walker", TREE_WALKERS)
def test_a_tensor_in_a_container_is_differentiated(walker, name, side):
    assert_close(slope(walker, side, *CONTAINERS[name]), torch.full((2,), 3.0).double())


@pytest.mark.parametrize("side", ["argument", "result"])
@pytest.mark.parametrize("name", FOREIGN)
@pytest.mark.parametrize("walker", TREE_WALKERS)
def test_a_tensor_in_a_foreign_container_is_differentiated_or_refused(walker, name, side):
    try:
        found = slope(walker, side, *FOREIGN[name])
    except (TypeError, RuntimeError) as error:
        message = str(error)
    else:
        assert_close(found, torch.full((2,), 3.0).double())
        return
    assert any(word in message for word in ("argument", "result", "return")), message


COLLECTIONS = {
    "tuple": tuple,
    "named tuple": lambda tensors: collections.namedtuple("Both", "a b")(*tensors),
    "generator": iter,
    "dict values": lambda tensors: dict(enumerate(tensors)).values(),
    "parameter list": nn.ParameterList,
}
TAKES_INPUTS = {
    "engine": engine.grad,
    "jacobian": lambda y, inputs: [rows[0] for rows in jacobian.jac(y[None], inputs)],
    "safe": safe.grad,
}


@pytest.mark.parametrize("name", COLLECTIONS)
@pytest.mark.parametrize("package", TAKES_INPUTS)
def test_any_collection_of_inputs_is_read_in_order(package, name):
    a, b = nn.Parameter(torch.tensor(1.0)), nn.Parameter(torch.tensor(1.0))
    found = TAKES_INPUTS[package](2 * a + 3 * b, COLLECTIONS[name]([a, b]))
    assert [gradient.item() for gradient in found] == [2, 3]


def under_bridge(f, x):
    """`implicit` walks its residual's graph to find the tensors that it captures."""
    solve = bridge.implicit(lambda p: f(torch.tensor(p)).numpy(), lambda root, p: root - f(p))
    return torch.autograd.grad(solve(x), x)[0]


def under_safe(f, x):
    safe.explain(f(x), x)
    return safe.grad(f(x), [x], strict=True)[0]


def under_engine(f, x):
    return engine.Plan(f(x), [x]).vjp()[0]


# Each returns the derivative of the scalar function f at x.
GRAPH_WALKERS = {
    "bridge": under_bridge,
    "engine": under_engine,
    "jacobian": lambda f, x: jacobian.jac(f(x) * torch.ones(2), [x])[0][0],
    "modules": lambda f, x: torch.autograd.grad(through_modules(f)(x), x)[0] / 2,
    "safe": under_safe,
}


def chain(x, length=100_000):
    for _ in range(length):
        x = x + 1
    return x


def diamonds(x):
    """A walker that forgets where it has been would follow 2⁶⁰ paths."""
    for _ in range(60):
        x = x * 0.25 + x * 0.75
    return x


def several_outputs(x):
    _, second, third = torch.stack([7 * x, x, x]).unbind()
    return (second + third) / 2


GRAPHS = {
    "diamonds": diamonds,
    "one edge twice": lambda x: (x + x) / 2,
    "several outputs": several_outputs,
    "constant branches": lambda x: (x * torch.ones(3)).mean() + 0 * x.detach(),
    "deeper than Python's recursion limit": lambda x: chain(x, 3000),
}


def check(package, f):
    x = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    assert_close(GRAPH_WALKERS[package](f, x), torch.ones_like(x))
    assert x.grad is None


@pytest.mark.parametrize("name", GRAPHS)
@pytest.mark.parametrize("package", GRAPH_WALKERS)
def test_every_shape_of_graph_is_walked(package, name):
    check(package, GRAPHS[name])


@pytest.mark.slow
@pytest.mark.parametrize("package", GRAPH_WALKERS)
def test_a_very_deep_graph_is_walked_and_freed(package, pytestconfig):
    program = f"from {__name__} import chain, check; check({package!r}, chain)"
    command = [sys.executable, "-c", program]
    assert subprocess.run(command, cwd=pytestconfig.rootpath, check=False).returncode == 0

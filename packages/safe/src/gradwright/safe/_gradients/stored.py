"""The values that a custom Function's forward stored for its backward, and that have no graph.

A frozen weight among them is harmless. A slope computed from the input is not: the second
derivative would lack its terms. Nothing on the values tells the two apart, so the forward is run
again on other inputs, and a value that comes out the same is a constant.
"""

import copy
import gc
import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.nn import Parameter

from .._shared import torch_private as private
from .._shared.graph import edge_of, recording, walk

# An object on `ctx` may lead to much of the program. The search stops after these many.
_MOST_OBJECTS = 2000
# How many ways to try of filling in the forward's other arguments, which no node records.
_MOST_ATTEMPTS = 64
# A tensor with no more distinct values than this, at random inputs, is a mask.
_MOST_LEVELS = 4


def is_inexact(value: object) -> bool:
    """Whether `value` is a floating-point or complex tensor or array."""
    if isinstance(value, Tensor):
        return value.is_floating_point() or value.is_complex()
    return hasattr(type(value), "__array__") and value.dtype.kind in "fc"  # type: ignore[attr-defined]


def is_tracked(value: object) -> bool:
    """Whether autograd follows `value`, under however many transforms."""
    return isinstance(value, Tensor) and any(t.requires_grad for t in private.layers_of(value))


def _arrays_in(values: Sequence[Any]) -> Iterator[Any]:
    """The tensors and arrays among `values`, and in their containers, objects and closures."""
    found, seen = list(values), set()
    for value in itertools.islice(found, _MOST_OBJECTS):
        if id(value) in seen or isinstance(value, type | ModuleType | Node):
            continue
        seen.add(id(value))
        if hasattr(type(value), "__array__") and hasattr(type(value), "dtype"):
            yield value
        elif isinstance(value, FunctionType):
            found += [value.__closure__, value.__defaults__]
        else:
            found += gc.get_referents(value)


class Stored:
    """What the custom `node` keeps. `suspects` are the values that are not on its graph."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self.saved = getattr(node, "saved_tensors", ())
        kept = [*self.saved, *getattr(node, "__dict__", {}).values()]
        self._kept = [value for value in kept if value is not None and not self._on_graph(value)]
        # A parameter, frozen or not, is older than the forward pass.
        arrays = (x for x in _arrays_in(self._kept) if is_inexact(x) and type(x) is not Parameter)
        self.suspects = [value for value in arrays if not self._on_graph(value)]

    @cached_property
    def _named(self) -> list[Any]:
        """The tensors on `ctx`, and those that the backward names as globals or in its closure."""
        backward = private.original_function(self._node).backward
        names = getattr(getattr(backward, "__code__", None), "co_names", ())
        named = [backward.__globals__.get(name) for name in names]
        return list(_arrays_in([vars(self._node), backward, *named]))

    def was_there(self, value: Tensor) -> bool:
        """Whether `value` is known to be older than the backward that uses it."""
        if private.function_of(self._node) is None:  # In C++, it makes no calls to tell apart.
            return True
        if isinstance(value, Parameter):
            return True
        # A saved result is another object each time that it is read.
        edges = (edge_of(t) for t in self.saved if t is not None and t.grad_fn is not None)
        if value.grad_fn is not None and edge_of(value) in edges:
            return True
        return any(value is t for t in self.saved) or any(value is t for t in self._named)

    def _on_graph(self, value: object) -> bool:
        """Whether `value` is an input or a result of the node, or was computed from an input."""
        if not isinstance(value, Tensor) or not is_tracked(value):
            return False
        edge, inputs = edge_of(value), set(self._node.next_functions)
        if edge is None or edge[0] is self._node or edge in inputs:
            return True
        inputs.discard((None, 0))
        return any(not inputs.isdisjoint(below.next_functions) for below in walk([edge[0]]))

    def is_constant(self) -> bool:
        """Whether the suspects are shown not to vary with the differentiable inputs."""
        count = self._node.needs_input_grad.count(False)  # type: ignore[attr-defined]
        with private.without_overrides(), private.outside_transforms(), recording():
            old = [_as_tensor(value) for value in self.suspects]
            kept = [_as_tensor(v) if isinstance(v, Tensor) else v for v in self._kept]
            # None comes first: given a stored value, a forward might use it and not compute it.
            attempts = itertools.product([None, *kept], repeat=count)
            for constants in itertools.islice(attempts, _MOST_ATTEMPTS):
                with suppress(Exception):  # These were not the arguments.
                    new = self._suspects_at_random_inputs(copy.deepcopy(constants))
                    if sorted(t.shape for t in new) == sorted(t.shape for t in old):
                        return all(any(_is_same(a, b) for b in new) for a in old)
        return False

    def _suspects_at_random_inputs(self, constants: Sequence[Any]) -> list[Tensor]:
        node: Any = self._node
        likes = [private.results_of(n)[i] for n, i in node.next_functions if n is not None]
        devices = [like.device for like in likes if like.device.type == "cuda"]
        with torch.random.fork_rng(devices):
            inputs = (
                torch.randn(like.shape, dtype=like.dtype, device=like.device, requires_grad=True)
                for like in likes
            )
            others = iter(constants)
            args = [next(inputs).clone() if has else next(others) for has in node.needs_input_grad]
            results = private.original_function(node).apply(*args)
        again = next(t.grad_fn for t in _arrays_in([results]) if t.grad_fn is not None)
        return [_as_tensor(value) for value in Stored(again).suspects]


def _as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return private.layers_of(value)[-1].detach().clone()
    return torch.tensor(value.__array__(), device="cpu")


def _is_same(old: Tensor, new: Tensor) -> bool:
    """Whether `old` is `new`, or a mask that takes the same few values."""
    old, new = old.to_dense(), new.to_dense().to(old.device)
    if old.shape != new.shape:
        return False
    if torch.equal(old, new):
        return True
    levels = new.unique()
    return len(levels) <= _MOST_LEVELS and bool(torch.isin(old, levels).all())

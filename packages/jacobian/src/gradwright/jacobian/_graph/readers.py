"""Describing a graph: in C++ if gradwright.engine is there, and otherwise in Python."""

import functools
import importlib
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from .._shared import torch_private as private
from .._shared.graph import keep_freeable
from .structure import Edge, Record, Shape

# From this many nodes, reading a graph in Python costs some 10 ms in each step.
_WORTH_BUILDING = 500


def describe(outputs: Sequence[Tensor]) -> Any:
    """Return a `gradwright.engine.Description`, or else a `Walk`.

    The first large graph has the engine build its extension, which says so and takes a minute.
    """
    engine = native_reader() if outputs else None
    if engine is not None and (found := engine.describe(outputs, build=False)) is not None:
        return found
    walk = Walk(outputs)
    if engine is not None and len(walk.nodes) >= _WORTH_BUILDING and engine.backend() == "native":
        keep_freeable(list(map(walk.node, range(len(walk.nodes)))))
        return engine.describe(outputs)
    return walk


@functools.cache
def native_reader() -> Any:
    """Return the engine, or None if it is not installed."""
    try:
        return importlib.import_module("gradwright.engine")
    except ImportError:
        return None


class Walk:
    """What the engine's `Description` offers, but for hooks, which Python cannot list."""

    def __init__(self, outputs: Sequence[Tensor]) -> None:
        starts = [_edge_of(output) for output in outputs]
        nodes = self._nodes = list(dict.fromkeys(node for node, _ in starts))
        numbers = self._numbers = {node: at for at, node in enumerate(nodes)}
        self.roots = [(numbers[node], output) for node, output in starts]
        self.leaves: dict[int, Tensor] = {}
        records: dict[int, Record] = {}
        pending = list(range(len(nodes)))
        while pending:
            at = pending.pop()
            node, edges = nodes[at], list[Edge | None]()
            for child, output in node.next_functions:
                if child is None:
                    edges.append(None)
                    continue
                if (number := numbers.get(child)) is None:
                    number = numbers[child] = len(nodes)
                    nodes.append(child)
                    pending.append(number)
                edges.append((number, output))
            records[at] = name, _, _ = node.name(), tuple(edges), _outputs_of(node)
            if name == private.LEAF:
                self.leaves[at] = node.variable  # type: ignore[attr-defined]
        self.nodes = tuple(map(records.__getitem__, range(len(nodes))))
        self.key = _HashedOnce((tuple(self.roots), self.nodes))
        self.node = nodes.__getitem__

    def find(self, tensor: Tensor) -> Edge | None:
        node, output = _edge_of(tensor)
        return (self._numbers[node], output) if node in self._numbers else None

    def release(self, numbers: Iterable[int]) -> None:
        with private.without_dispatch_modes():  # They cannot be shown a saved Python number.
            for number in numbers:
                for slot in private.saved_slots(self.node(number)):
                    # A slot takes one pair of hooks: checkpointed and offloaded tensors stay.
                    if slot.unpack_hook is None and slot.data is not None:
                        slot.register_hooks(_drop, _refuse)


def _outputs_of(node: Node) -> tuple[tuple[Shape | None, torch.dtype], ...]:
    results = private.results_of(node)
    return tuple([(None if y.is_nested_tensor else tuple(y.shape), y.dtype) for y in results])


def _drop(tensor: Tensor) -> None:
    return None


def _refuse(packed: None) -> NoReturn:
    raise RuntimeError(
        "Trying to backward through the graph a second time, but gradwright.jacobian has freed its "
        "saved tensors. Pass retain_graph=True to the earlier call."
    )


class _HashedOnce:
    def __init__(self, value: object) -> None:
        self._value, self._hash = value, hash(value)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _HashedOnce) or self._value != other._value:
            return False
        self._value = other._value  # The next comparison of the two is then immediate.
        return True


def _edge_of(tensor: Tensor) -> tuple[Node, int]:
    if tensor.grad_fn is not None:
        return tensor.grad_fn, tensor.output_nr
    with torch.enable_grad():
        return get_gradient_edge(tensor).node, 0

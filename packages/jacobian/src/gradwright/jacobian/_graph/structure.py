"""What is the same in every training step of a model: the graph's nodes, edges and shapes."""

import functools
import math
import threading
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch

from .._shared import torch_private as private
from .inside import Inside

Edge = tuple[int, int]
"""A tensor of the forward pass: the number of the node that made it, and which output it is."""

Slot = tuple[int, int]
"""A use of a tensor: the number of the node that consumed it, and which input it is."""

Shape = tuple[int, ...]
Record = tuple[str, tuple[Edge | None, ...], tuple[tuple[Shape | None, torch.dtype], ...]]

_LONGEST_RECURSION = 250
_MOST_STRUCTURES, _MOST_NODES = 32, 200_000


class Structure:
    """Nodes are "above" the nodes they consume: the losses are on top, the leaves at the bottom.

    It refers to no tensor and no node of torch's, so it can outlive the graph that it describes.

    Attributes:
        roots: The edge of each output.
        names: Each node's `name()`.
        inputs: The edge in each of a node's slots; None where that input needs no gradient.
        consumers: The slots in which any of a node's outputs are used.
        order: Every node, each before those below it.
        used: The edges that are roots, or that some node consumes.
        foreign: The nodes that run other code than torch's own formulas.
        insides: The ops inside the nodes that `jacobian.compile` has made. These are not foreign.
        analyses: What has been worked out about graphs of this structure.
    """

    def __init__(
        self,
        roots: Sequence[Edge],
        records: Sequence[Record],
        insides: Mapping[int, Inside] | None = None,
    ) -> None:
        self.insides = insides or {}
        self.roots, self._records = list(roots), records
        self._parts: dict[tuple[Edge, ...], Structure] = {}
        self.root_nodes = dict.fromkeys(node for node, _ in roots)
        self.names = [record[0] for record in records]
        self.inputs = [record[1] for record in records]
        self._outputs = [record[2] for record in records]
        self.kinds = set(self.names)
        self.consumers: list[list[Slot]] = [[] for _ in records]
        self.used = set(roots)
        self.leaves: list[int] = []
        self.analyses: dict[Hashable, Any] = {}

        pending = list(self.root_nodes)
        while pending:
            node = pending.pop()
            if self.names[node] == private.LEAF:
                self.leaves.append(node)
            for slot, edge in enumerate(self.inputs[node]):
                if edge is not None:
                    if not self.consumers[edge[0]] and edge[0] not in self.root_nodes:
                        pending.append(edge[0])
                    self.consumers[edge[0]].append((node, slot))
                    self.used.add(edge)
        self.order = self._top_down()
        unknown = {name for name in self.kinds if not private.is_builtin(name)}
        self.foreign = {node for node in self.order if self.names[node] in unknown}
        self.foreign -= self.insides.keys()
        self.above = functools.lru_cache(maxsize=8)(functools.partial(_above, self.consumers))
        """Given a tuple of nodes, returns those that a backward pass runs to reach them."""

    def rooted_at(self, roots: tuple[Edge, ...]) -> "Structure":
        """Return the structure below `roots`, with the same numbers."""
        if roots not in self._parts:
            self._parts[roots] = Structure(roots, self._records, self.insides)
        return self._parts[roots]

    def _top_down(self) -> list[int]:
        waiting = list(map(len, self.consumers))
        order = [node for node in self.root_nodes if not waiting[node]]
        for node in order:
            for edge in self.inputs[node]:
                if edge is not None:
                    waiting[edge[0]] -= 1
                    if not waiting[edge[0]]:
                        order.append(edge[0])
        return order

    @functools.cached_property
    def long_runs(self) -> list[tuple[int, int]]:
        """The top and the bottom of runs of nodes, which between them break up every long path."""
        if len(self.order) <= 4 * _LONGEST_RECURSION:
            return []
        ends, runs = [], [(0, 0)] * len(self.order)
        for node in self.order:
            length, top = max([runs[above] for above, _ in self.consumers[node]] or [(0, node)])
            if length == _LONGEST_RECURSION:
                ends.append((top, node))
                length, top = 0, node
            runs[node] = length + 1, top
        return ends

    @functools.cached_property
    def reached_from(self) -> list[int]:
        """For each node, a number whose bit k is set if a pass from output k arrives there."""
        bits = [0] * len(self.names)
        for position, (node, _) in enumerate(self.roots):
            bits[node] |= 1 << position
        for node in self.order:
            for consumer, _ in self.consumers[node]:
                bits[node] |= bits[consumer]
        return bits

    @functools.cached_property
    def has_nested_tensors(self) -> bool:
        return any(shape is None for outputs in self._outputs for shape, _ in outputs)

    def edge_in(self, slot: Slot) -> Edge:
        edge = self.inputs[slot[0]][slot[1]]
        assert edge is not None
        return edge

    def output_count(self, node: int) -> int:
        return len(self._outputs[node])

    def shape(self, edge: Edge) -> Shape:
        if (shape := self._outputs[edge[0]][edge[1]][0]) is None:
            raise private.UnreadableNodeError(f"{self.names[edge[0]]} works on nested tensors")
        return shape

    def dtype(self, edge: Edge) -> torch.dtype:
        return self._outputs[edge[0]][edge[1]][1]

    def outputs(self, node: int) -> tuple[tuple[Shape | None, torch.dtype], ...]:
        return self._outputs[node]

    def bytes_of(self, node: int) -> int:
        return sum(math.prod(shape or ()) * dtype.itemsize for shape, dtype in self._outputs[node])

    def named(self, name: str) -> list[int]:
        if name not in self.kinds:
            return []
        return [node for node, other in enumerate(self.names) if other == name]

    def below(self, starts: Iterable[Edge], stop: Collection[Edge] = ()) -> dict[int, None]:
        """Return, as an ordered set, the nodes of `starts` and below, not looking past `stop`."""
        found: dict[int, None] = {}
        pending: list[Edge | None] = list(starts)
        while pending:
            edge = pending.pop()
            if edge is not None and edge[0] not in found and edge not in stop:
                found[edge[0]] = None
                pending += self.inputs[edge[0]]
        return found


def _above(consumers: list[list[Slot]], nodes: tuple[int, ...]) -> frozenset[int]:
    found: set[int] = set()
    pending = list(nodes)
    while pending:
        for consumer, _ in consumers[pending.pop()]:
            if consumer not in found:
                found.add(consumer)
                pending.append(consumer)
    return frozenset(found)


# Not an OrderedDict: its iterators hash the keys, and turn a Ctrl-C in there into a KeyError.
_known: dict[Hashable, Structure] = {}
_changing = threading.Lock()


def structure_of(description: Any, insides: Mapping[int, Inside] | None = None) -> Structure:
    """Return the structure of a described graph: the same object for as long as it recurs."""
    key = (description.key, *insides.items()) if insides else description.key
    with _changing:
        structure = _known.pop(key, None)
        _known[key] = structure = structure or Structure(
            description.roots, description.nodes, insides
        )
        while len(_known) > _MOST_STRUCTURES or (
            _known and sum(len(known.names) for known in _known.values()) > _MOST_NODES
        ):
            del _known[next(iter(_known))]
    return structure

"""Where in the graph each parameter's rows could be read off, and which of those places serve.

The graph does not say which tensors are data. So every slot that has a rule and is near a
parameter is a candidate, and a parameter's *cut* is the lowest set of owned candidates through
which all of its gradient flows. The nodes between the cut and the parameter are its *stretch*.
"""

import math
from collections.abc import Container, Sequence
from typing import NamedTuple

from torch import Tensor
from torch.autograd.graph import Node

from .. import _torch_private as private
from .._graph.graph import Graph, Slot, edge_of
from .._graph.hooks import has_node_hooks
from ..sites._registry import RULES, Site, Use
from .arrangement import Units

# Weight standardisation with a gain takes three broadcasts before the product with the data.
_CANDIDATES_PER_PATH = 4


class Candidate(NamedTuple):
    site: Site
    use: Use
    units: Units


class Cut(NamedTuple):
    slots: list[Slot]
    stretch: list[Node]


class Candidates:
    """The candidate slots for some inputs, and their cuts under any verdict on ownership."""

    def __init__(self, graph: Graph, inputs: Sequence[Tensor]) -> None:
        self.graph = graph
        self.slots: dict[Slot, Candidate] = {}
        self.declined: dict[Node, str] = {}
        nodes = (edge_of(tensor)[0] if tensor.is_leaf else None for tensor in inputs)
        self.leaves = {at: node for at, node in enumerate(nodes) if node in graph.names and node}
        self._sizes = {at: inputs[at].numel() for at in self.leaves}

        # The most candidates on a path from each node down to one of the leaves.
        depth = dict.fromkeys(self.leaves.values(), 0)
        self._near_leaves = list(depth)
        for node in reversed(graph.nodes):
            below = {
                slot: depth[edge[0]]
                for slot, edge in enumerate(graph.inputs[node])
                if edge is not None and edge[0] in depth
            }
            if below:
                self._add(node, [at for at, deep in below.items() if deep < _CANDIDATES_PER_PATH])
                depth[node] = max(deep + ((node, at) in self.slots) for at, deep in below.items())
                if depth[node] < _CANDIDATES_PER_PATH:
                    self._near_leaves.append(node)

    def _add(self, node: Node, slots: list[int]) -> None:
        graph = self.graph
        if not slots or (rule := RULES.get(graph.names[node])) is None:
            return
        try:
            site = Site(graph, node)
            uses = {slot: use for slot in slots if (use := rule(site, slot)) is not None}
            if not uses:
                return
            edges = [(node, 0), *(graph.edge_in((node, slot)) for slot in uses)]
            outputs = [graph.outputs(producer)[number] for producer, number in edges]
        except private.UnreadableNodeError as error:
            self.declined[node] = str(error)
            return
        if not all(output.dtype.is_floating_point for output in outputs):
            self.declined[node] = f"{node.name()} is complex"
        elif any(number > 0 for number in graph.used_outputs(node)):
            self.declined[node] = f"several outputs of {node.name()} are used"
        elif has_node_hooks(node):
            self.declined[node] = f"{node.name()} has a hook"
        else:
            for slot, use in uses.items():
                view = site.shape if use.view is None else tuple(use.view)
                self.slots[node, slot] = Candidate(site, use, Units(view, tuple(use.dims)))

    def is_empty(self, slot: Slot) -> bool:
        """Tell whether the site has no elements, as an expert to which nothing was routed."""
        return math.prod(self.slots[slot].units.view) == 0

    def cuts(self, owned: Container[Slot]) -> dict[int, Cut]:
        """Return the cut of each input that has one, by the input's position."""
        covered: set[Node] = set()
        for node in reversed(self._near_leaves):
            if node not in self.graph.root_nodes and all(
                slot in owned or slot[0] in covered for slot in self.graph.consumers[node]
            ):
                covered.add(node)
        cuts = {at: self._cut(leaf, owned) for at, leaf in self.leaves.items() if leaf in covered}
        return {at: cut for at, cut in cuts.items() if not self._counts_twice(cut)}

    def size(self, cuts: dict[int, Cut]) -> int:
        """Return how many columns of the Jacobian `cuts` serve, plus one for each input."""
        return sum(self._sizes[at] + 1 for at in cuts)

    def _cut(self, leaf: Node, owned: Container[Slot]) -> Cut:
        slots, nodes, seen = [], [leaf], {leaf}
        for node in nodes:
            for slot in self.graph.consumers[node]:
                if slot in owned:
                    slots.append(slot)
                elif slot[0] not in seen:
                    seen.add(slot[0])
                    nodes.append(slot[0])
        return Cut(slots, nodes[1:])

    def _counts_twice(self, cut: Cut) -> bool:
        """Tell whether rows pushed down from one of the slots would pass through another."""
        if not cut.stretch or len(cut.slots) == 1:
            return False
        below = self.graph.below(map(self.graph.edge_in, cut.slots))
        return any(node in below for node, _ in cut.slots)

    def obstacle(self, position: int, owned: Container[Slot]) -> str:
        """Say why the input at `position` has no cut."""
        if position not in self.leaves:
            return "it is not a leaf"
        graph, leaf = self.graph, self.leaves[position]
        for node in (leaf, *self._cut(leaf, owned).stretch):
            for slot in graph.consumers[node]:
                consumer, name = slot[0], graph.names[slot[0]]
                if slot in owned:
                    continue
                if slot in self.slots:
                    return f"objectives share units at {name}"
                if consumer in self.declined:
                    return self.declined[consumer]
                if not name.startswith(_PLUMBING):
                    return f"no rule covers input {slot[1]} of {name}"
        return "it reaches the outputs without meeting a batch"


_PLUMBING = ("TBackward", "Transpose", "Permute", "View", "Unsqueeze", "Squeeze", "ToCopy", "Clone")

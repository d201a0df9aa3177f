"""Where in the graph each parameter's rows could be read off, and which of those places serve.

The graph does not say which tensors are data. So every slot that has a rule and is near a
parameter is a *candidate*, and a parameter's *cut* is the lowest set of owned candidates through
which all of its gradient flows. For `linear(x, w)`, the cut of `w` is the product's right operand,
and the transpose lies between the two.
"""

import contextlib
import math
from collections.abc import Collection, Container, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from .._graph.graph import Graph
from .._graph.ops import OPS, Use
from .._graph.site import Facts, Site
from .._graph.structure import Edge, Slot, Structure
from .._shared import torch_private as private
from .arrangement import Units
from .moves import Move, Path, move_at, paths_to

# Weight standardisation with a gain takes three broadcasts before the product with the data.
_CANDIDATES_PER_PATH = 4
_LAYERS = frozenset(["AddmmBackward0", "ConvolutionBackward0"])

UnitsByOutput = dict[int, Units]
"""A site's units in each of its outputs that the objectives use."""


class Cut(NamedTuple):
    """Where one parameter's rows are read.

    Attributes:
        between: The nodes between `slots` and the leaf.
        paths: The way from each of `slots` to the leaf, if those nodes only rearrange.
        has_layers: Whether they are part of a network, so that pushing is all but the loop.
    """

    slots: list[Slot]
    between: list[int]
    paths: list[Path] | None
    has_layers: bool


def undivided(site: Site, slot: int) -> Use:
    """Return the use that any of torch's nodes has: all of it is one unit, as in a penalty."""

    def derive(cotangents: Mapping[int, Tensor]) -> Tensor:
        return site.gradient(slot, cotangents[0]).sum_to_size(site.input_shape(slot))

    return Use([], lambda gradients, _: gradients.sum(1), derive=derive)


def units_of(structure: Structure, node: int, use: Use) -> UnitsByOutput | None:
    """Return None if an output is in use that `use` does not speak of."""
    view = structure.shape((node, 0)) if use.view is None else tuple(use.view)
    units = {0: Units(view, tuple(use.dims))}
    for output in range(1, structure.output_count(node)):
        if (node, output) in structure.used:
            if output not in (others := use.other_outputs or {}):
                return None
            units[output] = Units(structure.shape((node, output)), tuple(others[output]))
    return units


class Candidates:
    """The candidate slots for some leaves, and their cuts under any verdict on ownership.

    Attributes:
        leaves: The node of each input that is a leaf of the graph, by the input's position.
        others: The nodes of the leaves that only get the weighted gradient.
        slots: The units of each candidate.
        factor_sizes: For those whose rule gives factors, how many elements these have.
        undivided: The candidates that no rule covers. They serve if one objective owns them.
        declined: Why the rule of some nodes cannot be used.
        rearranged: The leaves, and the nodes that only rearrange one.
    """

    def __init__(
        self, graph: Graph, leaves: Mapping[int, int], others: Sequence[int], facts: Facts
    ) -> None:
        self.structure = structure = graph.structure
        self.leaves, self.others = leaves, others
        self.factor_sizes: dict[Slot, int] = {}
        self.slots: dict[Slot, UnitsByOutput] = {}
        self.undivided: set[Slot] = set()
        self.declined: dict[int, str] = {}
        self._moves: dict[Edge, Move] = {}
        self._paths: dict[tuple[int, tuple[Slot, ...]], list[Path] | None] = {}
        self.sizes = {at: _numel(structure, (leaf, 0)) for at, leaf in leaves.items()}

        # The most candidates on a path from each node down to one of the leaves.
        depth = dict.fromkeys(leaves.values(), 0)
        self._near_leaves = list(depth)
        self.rearranged = rearranged = set(depth)
        for node in reversed(structure.order):
            deepest = -1
            for slot, edge in enumerate(structure.inputs[node]):
                if edge is not None and (deep := depth.get(edge[0])) is not None:
                    if deep < _CANDIDATES_PER_PATH and self.admit(graph, (node, slot), facts):
                        deep += bool(self.slots[node, slot][0].dims)
                    deepest = max(deepest, deep)
                    if edge[0] in rearranged and OPS[structure.names[node]].moves:
                        rearranged.add(node)
                        self._add_moves(graph, node, facts)
                    elif edge[0] in rearranged and (node, slot) not in self.slots:
                        self._admit_undivided((node, slot))
            if deepest >= 0:
                depth[node] = deepest
                if deepest < _CANDIDATES_PER_PATH:
                    self._near_leaves.append(node)

    def admit(self, graph: Graph, slot: Slot, facts: Facts) -> bool:
        """Make `slot` a candidate if its node's rule covers it."""
        if slot not in self.slots and (units := self.units_at(graph, slot, facts)):
            self.slots[slot] = units
        return slot in self.slots

    def _admit_undivided(self, slot: Slot) -> None:
        structure, node = self.structure, slot[0]
        (shape, dtype), *others = structure.outputs(node)
        is_builtin = node not in structure.foreign and node not in structure.insides
        if others or shape is None or not is_builtin or node in self.declined:
            return
        if dtype.is_floating_point and structure.dtype(structure.edge_in(slot)).is_floating_point:
            self.slots[slot] = {0: Units(shape, ())}
            self.undivided.add(slot)

    def units_at(self, graph: Graph, slot: Slot, facts: Facts) -> UnitsByOutput | None:
        structure, node = self.structure, slot[0]
        if (rule := OPS[structure.names[node]].rule) is None:
            return None
        try:
            if (use := rule(Site(graph, node, facts), slot[1])) is None:
                return None
            units = units_of(structure, node, use)
            if use.factor_size is not None:
                self.factor_sizes[slot] = use.factor_size
        except private.UnreadableNodeError:
            self.declined[node] = "works on nested tensors, or is not as its rule expects"
            return None
        dtypes = structure.dtype((node, 0)), structure.dtype(structure.edge_in(slot))
        if not all(dtype.is_floating_point for dtype in dtypes):
            self.declined[node] = "is complex"
        elif units is None:
            self.declined[node] = "has several outputs in use"
        else:
            return units
        return None

    def _add_moves(self, graph: Graph, node: int, facts: Facts) -> None:
        with contextlib.suppress(private.UnreadableNodeError):
            site = Site(graph, node, facts)
            for output in range(self.structure.output_count(node)):
                if move := move_at(self.structure, site, (node, output)):
                    self._moves[node, output] = move

    def cuts(self, owned: Container[Slot], cut_off: Container[int] = ()) -> dict[int, Cut]:
        """Return the cut of each input that has one, by position.

        Nodes that are `cut_off` get no gradient, so their slots need not be owned.
        """
        structure, covered = self.structure, set[int]()
        for node in reversed(self._near_leaves):
            if node not in structure.root_nodes:
                for slot in structure.consumers[node]:
                    if not (slot in owned or slot[0] in covered or slot[0] in cut_off):
                        break
                else:
                    covered.add(node)
        cuts = {}
        for at, leaf in self.leaves.items():
            if leaf in covered:
                slots, between = self.walk_up(leaf, owned, cut_off)
                if (key := (leaf, tuple(slots))) not in self._paths:
                    self._paths[key] = paths_to(structure, self._moves, leaf, slots)
                if self._paths[key] is not None or not self._counts_twice(slots):
                    has_layers = not _LAYERS.isdisjoint(map(structure.names.__getitem__, between))
                    cuts[at] = Cut(slots, between, self._paths[key], has_layers)
        return cuts

    def size(self, positions: Collection[int]) -> int:
        """Return how many columns of the Jacobian those inputs have, plus one for each."""
        return len(positions) + sum(map(self.sizes.__getitem__, positions))

    def covered_columns(self, cuts: Mapping[int, Cut]) -> int:
        """Return the size that `cuts` serve. What is pushed through layers counts half."""
        return self.size(cuts) - self.size([at for at, cut in cuts.items() if cut.has_layers]) // 2

    def walk_up(
        self, leaf: int, owned: Container[Slot], cut_off: Container[int]
    ) -> tuple[list[Slot], list[int]]:
        """Return the owned slots that are met first on the way up, and the nodes before them."""
        slots, nodes, seen = [], [leaf], {leaf}
        for node in nodes:
            for slot in self.structure.consumers[node]:
                if slot[0] in cut_off:
                    continue
                if slot in owned:
                    slots.append(slot)
                elif slot[0] not in seen:
                    seen.add(slot[0])
                    nodes.append(slot[0])
        return slots, nodes[1:]

    def _counts_twice(self, slots: list[Slot]) -> bool:
        """Tell whether rows pushed down from one of the slots would pass through another."""
        below = self.structure.below(map(self.structure.edge_in, slots)) if slots[1:] else {}
        return any(node in below for node, _ in slots)


def _numel(structure: Structure, edge: Edge) -> int:
    return math.prod(structure.outputs(edge[0])[edge[1]][0] or ())

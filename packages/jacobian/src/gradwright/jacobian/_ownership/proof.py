"""Ownership proved by carrying the objectives' labels down the graph, as the table of ops says.

Where all objectives meet in a few numbers, such as a penalty that is added to every loss, the proof
stops. Those numbers are a *shared scalar*: they get a backward pass of their own.
"""

import contextlib
import enum
import functools
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from .._graph import labels as algebra
from .._graph.graph import Graph
from .._graph.inside import Inside
from .._graph.labels import UNREACHED, Labels
from .._graph.objectives import FEW, Group
from .._graph.ops import OPS, Op
from .._graph.site import Facts, Link, Site
from .._graph.structure import Edge, Slot
from .._shared import torch_private as private
from .cuts import Candidates, UnitsByOutput

_MOST_SHARED_SCALARS = 4096


class Mixing(enum.IntEnum):
    """How sure it is that objectives meet."""

    UNKNOWN = 0  # a node is not in the table
    LIKELY = 1  # they do, unless zeros in the data keep them apart
    CERTAIN = 2


class Mixed(NamedTuple):
    """The lack of labels.

    Attributes:
        node: What is to blame: its op, or with `by_uses` that several objectives use its output.
        inner: For a compiled piece, the name of the node inside it that is to blame.
        refinable: Whether following slices, indices and masks closely might give labels after all.
    """

    mixing: Mixing
    node: int
    by_uses: bool = False
    refinable: bool = False
    inner: str = ""


def severity(mixed: Mixed) -> tuple[bool, Mixing]:
    return not mixed.refinable and mixed.mixing > Mixing.UNKNOWN, mixed.mixing


Verdict = Labels | Mixed
Arrived = dict[int, dict[int, Verdict]]
"""What has reached each output of each node."""


class Proof(NamedTuple):
    """What one group's labels show.

    Attributes:
        verdicts: For each candidate slot that the group reaches, the owners of its units.
        shared: The shared scalars, each with the units at its uses.
        arrived: The owners of each cotangent on the way.
        assumed: For each unknown node that was trusted, what it is taken to send to each slot.
    """

    verdicts: dict[Slot, Verdict]
    shared: dict[Edge, dict[Slot, UnitsByOutput]]
    arrived: Arrived
    assumed: Arrived


def _is_identity(graph: Graph, node: int) -> bool:
    structure = graph.structure
    if not OPS[structure.names[node]].identity:
        return False
    is_torchs = private.is_torchs_function(graph.node(node))
    return is_torchs and structure.output_count(node) == len(structure.inputs[node])


def _in_order(labels: Labels, shape: Sequence[int], target: Sequence[int]) -> Labels | None:
    """Return the labels in shape `target` if the samples stay in their order."""
    size, wanted = math.prod(shape), math.prod(target)
    if size == wanted or labels.entries == 1:
        return labels
    if leading := algebra.carried(labels, shape, target, range(len(shape))):
        return leading
    run, remainder = divmod(labels.run * wanted, size)  # as from [B * T] to [B, T, classes]
    return None if remainder else Labels(run, labels.table)


@functools.lru_cache(maxsize=64)
def _graph_inside(inside: Inside) -> tuple[Graph, dict[int, int], dict[int, int]]:
    """Return a piece's graph, the place of each output in its roots, and the leaf of each slot."""
    outputs, starts = inside.rerun()
    graph = Graph(list(outputs.values()))
    edges = {slot: graph.edge_of(start) for slot, start in starts.items()}
    leaves = {slot: edge[0] for slot, edge in edges.items() if edge is not None}
    return graph, {output: at for at, output in enumerate(outputs)}, leaves


class Prover:
    """Proofs about one graph.

    Unless `closely`, it reads no tensor, and takes an objective that owns part of a cotangent to
    own all of it. Its results then hold for every graph of this structure that matches `facts`.
    """

    def __init__(
        self, graph: Graph, candidates: Candidates, facts: Facts, m: int, *, closely: bool
    ) -> None:
        self._graph, self._structure = graph, graph.structure
        self._candidates, self._facts, self._closely = candidates, facts, closely
        above = graph.structure.above((*candidates.leaves.values(), *candidates.others))
        self._nodes = above.union(candidates.others)
        names = graph.structure.names
        self._identities = {node for node in graph.structure.foreign if _is_identity(graph, node)}
        facts.checks += [functools.partial(_is_identity, node=node) for node in self._identities]
        self._opaque = {node for node in graph.structure.foreign if not OPS[names[node]].declared}
        self._opaque -= self._identities
        self._site = functools.cache(functools.partial(Site, graph, facts=facts))
        self._was_coarse = self._trusting = False
        self._most_shared = max(m > 2, (m - 1) // 4)  # elements

    def prove(
        self, group: Group, shared: Collection[Edge] | None, *, trusting: bool = False
    ) -> Proof:
        """Stop at the `shared` edges and at any more that are found; at none if that is None.

        `trusting` takes unknown nodes to keep the samples in their order, and looks for no more
        shared scalars. That proves nothing until each of those nodes has been tested.
        """
        structure, self._was_coarse, self._trusting = self._structure, False, trusting
        self._trusted: set[int] = set()
        arrived: Arrived = {}
        slots = dict(self._candidates.slots)
        found: dict[Edge, dict[Slot, UnitsByOutput]] = {}
        opaque, zeroed = self._opaque, set[int]()
        assumed: Arrived = {}

        def arrive(edge: Edge, verdict: Verdict) -> None:
            outputs = arrived.setdefault(edge[0], {})
            known = outputs.setdefault(edge[1], verdict)
            if known is not verdict:
                outputs[edge[1]] = self._merged(
                    known, verdict, edge[0], structure.outputs(edge[0])[edge[1]][0]
                )

        def send_zeros(node: int, below: Edge) -> None:
            """A Function may make something of zeros, as one that adds an auxiliary loss does."""
            if node in opaque:
                arrive(below, Mixed(Mixing.UNKNOWN, node))
            else:
                zeroed.add(below[0])

        for position, labels in group.labels.items():
            root = structure.roots[position]
            arrive(root, labels or Mixed(Mixing(len(group.members) <= FEW), root[0]))
        for node in structure.order:
            if opaque and node in zeroed and node not in arrived:
                for below in structure.inputs[node]:
                    if below is not None and below[0] in self._nodes:
                        send_zeros(node, below)
            if node not in arrived or node not in self._nodes:
                continue
            for output, verdict in list(arrived[node].items()):
                edge = node, output
                is_suspect = type(verdict) is Mixed and not trusting
                if shared is not None and (
                    edge in shared or (is_suspect and self._can_share(edge, found, arrived))
                ):
                    found[edge] = self._uses_of(edge) or {}
                    slots.update(found[edge])
                    del arrived[node][output]
                    continue
                for slot, below in enumerate(structure.inputs[node]):
                    if node in self._identities and slot != output:
                        continue
                    if below is not None and below[0] in self._nodes:
                        passed = (
                            verdict
                            if isinstance(verdict, Mixed) or node in self._identities
                            else self._pass_on(edge, slot, below, verdict)
                        )
                        if passed is not None:
                            arrive(below, passed)
                            if trusting and (node in self._trusted or len(arrived[node]) > 1):
                                self._assume(assumed.setdefault(node, {}), slot, below, passed)
                        else:
                            send_zeros(node, below)
        verdicts = {}
        for (node, slot), units in slots.items():
            if (owners := self._owners(node, units, arrived.get(node, {}))) is not None:
                verdicts[node, slot] = owners
        return Proof(verdicts, found, arrived, {node: assumed[node] for node in self._trusted})

    def _assume(self, slots: dict[int, Verdict], slot: int, below: Edge, passed: Verdict) -> None:
        shape = self._structure.outputs(below[0])[below[1]][0]
        known = slots.get(slot)
        slots[slot] = passed if known is None else self._merged(known, passed, below[0], shape)

    def _pass_on(self, edge: Edge, slot: int, below: Edge, labels: Labels) -> Verdict | None:
        """Return what the input in `slot` gets from one output; None if it gets only zeros."""
        structure, node = self._structure, edge[0]
        op = OPS[structure.names[node]]
        try:
            shape, target = structure.shape(edge), structure.shape(below)
            if 0 in target or 0 in shape:
                return None
            if node in structure.insides:
                return self._through_piece(edge, slot, below, labels)
            if op.moves == "reshape":
                return labels
            if edge[1] and not op.every_output:
                op = Op()
            is_whole = labels.entries == 1 and (op.declared or node not in structure.foreign)
            if self._trusting and not (op.passage or op.route or is_whole):
                return self._trust(edge, below, labels)
            if is_whole and not op.route:
                return labels
            link = Link(self._site(node), edge[1], slot, shape, target)
            route = op.route if op.routes_if is None or op.routes_if(link) else None
            if is_whole and not (route and self._closely):
                self._was_coarse |= route is not None
                return labels
            passed = labels if is_whole else None
            if op.passage and not is_whole:
                passed = algebra.carried(labels, shape, target, self._dims(op, link, node))
            if route and (passed is None or (self._closely and labels.has_one_owner)):
                if op.reads_data and not self._closely:
                    return Mixed(Mixing.LIKELY, node, refinable=True)
                if (grid := route(link, algebra.to_grid(labels, shape))) is not None:
                    passed = algebra.from_grid(grid, target)
                    if passed and isinstance(passed.table, range) and passed == UNREACHED:
                        return None
                    return passed or Mixed(Mixing.CERTAIN, node)
        except private.UnreadableNodeError:
            return self._trust(edge, below, labels)
        except algebra.TooManyLabelsError:
            return Mixed(Mixing.UNKNOWN, node)
        if passed is not None:
            return passed
        if op.passage is None:
            return Mixed(Mixing.UNKNOWN, node)
        return Mixed(Mixing.CERTAIN if op.mixes else Mixing.LIKELY, node)

    def _through_piece(self, edge: Edge, slot: int, below: Edge, labels: Labels) -> Verdict | None:
        """Carry the labels through the ops inside a compiled piece, as through any others."""
        graph, outputs, leaves = _graph_inside(self._structure.insides[edge[0]])
        if edge[1] not in outputs:
            return self._trust(edge, below, labels)
        candidates = Candidates(graph, {}, list(leaves.values()), Facts())
        prover = Prover(graph, candidates, Facts(), 2, closely=False)
        arrived = prover.prove(Group((), {outputs[edge[1]]: labels}), None).arrived
        verdict = arrived.get(leaves.get(slot, -1), {}).get(0)
        if not isinstance(verdict, Mixed):
            return verdict
        name = graph.structure.names[verdict.node]
        return verdict._replace(node=edge[0], refinable=False, inner=name)

    def _trust(self, edge: Edge, below: Edge, labels: Labels) -> Verdict:
        """Return what an unknown node is taken to send on."""
        with contextlib.suppress(private.UnreadableNodeError, algebra.TooManyLabelsError):
            shapes = map(self._structure.shape, (edge, below))
            if self._trusting and (passed := _in_order(labels, *shapes)):
                self._trusted.add(edge[0])
                return passed
        return Mixed(Mixing.UNKNOWN, edge[0])

    def _dims(self, op: Op, link: Link, node: int) -> Sequence[int | None]:
        passage = op.passage
        assert passage is not None
        dims = list(passage(link))
        if op.declared:
            place = link[1:]
            self._facts.checks.append(
                lambda graph: list(passage(Link(Site(graph, node), *place))) == dims
            )
        return dims

    def _merged(self, a: Verdict, b: Verdict, node: int, shape: Sequence[int] | None) -> Verdict:
        if isinstance(a, Mixed) or isinstance(b, Mixed):
            return max((v for v in (a, b) if isinstance(v, Mixed)), key=severity)
        try:
            if shape is not None:
                mixed = Mixed(Mixing.CERTAIN, node, by_uses=True, refinable=self._was_coarse)
                return algebra.merged(a, b, shape) or mixed
        except algebra.TooManyLabelsError:
            pass
        return Mixed(Mixing.UNKNOWN, node)

    def _owners(
        self, node: int, units: UnitsByOutput, outputs: dict[int, Verdict]
    ) -> Verdict | None:
        owners: Verdict | None = None
        for output, verdict in outputs.items():
            view, dims = units[output]
            if 0 in view:
                continue
            shape = [view[dim] for dim in dims]
            if isinstance(verdict, Labels):
                kept = [dims.index(dim) if dim in dims else None for dim in range(len(view))]
                try:
                    labels = algebra.carried(verdict, view, shape, kept)
                    verdict = labels or Mixed(Mixing.CERTAIN, node, by_uses=True)
                except algebra.TooManyLabelsError:
                    verdict = Mixed(Mixing.UNKNOWN, node)
            owners = (
                verdict
                if owners is None
                else self._merged(owners, verdict, node, [math.prod(shape)])
            )
        return owners

    def _can_share(self, edge: Edge, found: Collection[Edge], arrived: Arrived) -> bool:
        """Tell whether `edge` is a few numbers that depend on many, with owners at each use."""
        structure = self._structure
        shape = structure.outputs(edge[0])[edge[1]][0]
        if (
            shape is None
            or (size := math.prod(shape)) > self._most_shared
            or edge[0] in structure.root_nodes
        ):
            return False
        # Scalars that enter the objectives alike, as a penalty for each weight does, share a pass.
        sizes = (math.prod(structure.shape(other)) for other in found)
        is_over = size > 1 and size + sum(sizes) > self._most_shared
        if is_over or len(found) >= _MOST_SHARED_SCALARS:
            return False
        if self._largest_leaf[edge[0]] <= size or (uses := self._uses_of(edge)) is None:
            return False
        owners = (
            self._owners(node, units, arrived.get(node, {})) for (node, _), units in uses.items()
        )
        return not any(isinstance(verdict, Mixed) for verdict in owners)

    def _uses_of(self, edge: Edge) -> dict[Slot, UnitsByOutput] | None:
        structure, uses = self._structure, {}
        for slot in structure.consumers[edge[0]]:
            units = self._candidates.units_at(self._graph, slot, self._facts)
            if units is None or structure.edge_in(slot) != edge:
                return None
            uses[slot] = units
        return uses

    @functools.cached_property
    def _largest_leaf(self) -> list[int]:
        structure, candidates = self._structure, self._candidates
        largest = [0] * len(structure.names)
        for at, leaf in candidates.leaves.items():
            largest[leaf] = candidates.sizes[at]
        for node in reversed(structure.order):
            for consumer, _ in structure.consumers[node]:
                largest[consumer] = max(largest[consumer], largest[node])
        return largest

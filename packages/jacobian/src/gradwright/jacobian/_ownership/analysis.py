"""Choosing how to group the objectives, and keeping what follows from the structure alone.

An analysis is stored with the graph's structure, under the inputs and the table of ops. Whatever
else it has read, such as a softmax's `dim`, is checked against each new graph. One that has read
indices or masks is made anew on every call, and hooks are never part of one.
"""

import contextlib
import functools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._graph.graph import Graph
from .._graph.labels import Labels
from .._graph.objectives import FEW, Group, Objectives
from .._graph.ops import OPS
from .._graph.site import Facts
from .._graph.structure import Edge, Shape, Slot, Structure
from .._shared import torch_private as private
from .cuts import Candidates, Cut, UnitsByOutput
from .proof import Mixed, Mixing, Proof, Prover, severity

_MOST_ANALYSES = 16


@dataclass(frozen=True)
class Ownership:
    """Who owns the units at the sites that serve some inputs.

    Attributes:
        owners: For each group, the labels of the units of each owned slot that it reaches.
        cuts: By the input's position.
        shared: The shared scalars, each with the units at its uses.
        cut_off: The nodes that the objectives reach through shared scalars alone.
        evidence: `"proved"`; `"tested"` if some nodes have to be; or `"measured"`.
        proofs: For each group, unless the owners were measured.
        arranged: What has been worked out from `owners`.
    """

    candidates: Candidates
    groups: Sequence[Group] = ()
    owners: Sequence[Mapping[Slot, Labels]] = ()
    cuts: Mapping[int, Cut] = field(default_factory=dict)
    shared: Mapping[Edge, Mapping[Slot, UnitsByOutput]] = field(default_factory=dict)
    cut_off: frozenset[int] = frozenset()
    evidence: str = "proved"
    proofs: Sequence[Proof] = ()
    arranged: dict[object, Any] = field(default_factory=dict)

    @functools.cached_property
    def size(self) -> int:
        return self.candidates.covered_columns(self.cuts)

    @functools.cached_property
    def merit(self) -> tuple[int, int, int]:
        """Serving more comes first, then pushing less, and then taking fewer passes."""
        read = [at for at, cut in self.cuts.items() if cut.paths is not None]
        return self.size, self.candidates.size(read), -len(self.groups)

    @functools.cached_property
    def sites(self) -> dict[int, dict[Slot, UnitsByOutput]]:
        """The slots whose rows are needed, by node.

        Those that get only zeros count, since a hook above them may make something of zeros.
        """
        needed = {slot: self.candidates.slots[slot] for c in self.cuts.values() for slot in c.slots}
        return self.by_node(needed)

    @functools.cached_property
    def computed(self) -> frozenset[int]:
        """The inputs from which more than a rearrangement leads to their sites."""
        return frozenset(at for at, cut in self.cuts.items() if cut.paths is None)

    @functools.cached_property
    def site_edges(self) -> list[Edge]:
        slots = (item for of_node in self.sites.values() for item in of_node.items())
        return list({(slot[0], output): None for slot, units in slots for output in units})

    @functools.cached_property
    def inputs_at(self) -> dict[int, list[int]]:
        """For each site, the positions of the inputs whose cut it is in."""
        found: dict[int, list[int]] = {}
        for at, cut in self.cuts.items():
            for node in {node for node, _ in cut.slots}:
                found.setdefault(node, []).append(at)
        return found

    @functools.cached_property
    def site_counts(self) -> dict[int, int]:
        """For each input, how many sites its cut has."""
        return {at: len({node for node, _ in cut.slots}) for at, cut in self.cuts.items()}

    @functools.cached_property
    def owned_others(self) -> list[int]:
        """Those of the candidates' `others` whose every element is one objective's, as data are."""
        if self.shared or not self.proofs:
            return []
        return [
            leaf
            for leaf in self.candidates.others
            if not any(isinstance(p.arrived.get(leaf, {}).get(0), Mixed) for p in self.proofs)
        ]

    def by_node(self, slots: Mapping[Slot, UnitsByOutput]) -> dict[int, dict[Slot, UnitsByOutput]]:
        sites: dict[int, dict[Slot, UnitsByOutput]] = {}
        for slot, units in slots.items():
            if slot[0] not in self.cut_off:
                sites.setdefault(slot[0], {})[slot] = units
        return sites


class Grouping(NamedTuple):
    """What the proofs show for one way of grouping the objectives.

    Attributes:
        hoped: What holds if the unknown nodes pass their tests.
        mixed: Why each of the other candidates is not proved.
        measurable: The size that measuring could reach.
        doubtful: Those that would not be proved even if the unknown nodes were harmless.
    """

    proved: Ownership
    hoped: Ownership
    mixed: dict[Slot, Mixed]
    measurable: int
    doubtful: dict[Slot, Mixed]


class Analysis(NamedTuple):
    """What the proofs show for all ways of grouping the objectives.

    Attributes:
        groupings: Those that were tried, fewest groups first.
        obstacles: Why the candidates cannot be served by one pass for all objectives.
    """

    candidates: Candidates
    groupings: list[Grouping]
    obstacles: dict[Slot, Mixed]
    could_refine: bool

    @property
    def proved(self) -> Ownership:
        return self._best(grouping.proved for grouping in self.groupings)

    @property
    def hoped(self) -> Ownership:
        return self._best(each for g in self.groupings for each in (g.proved, g.hoped))

    def _best(self, found: Iterable[Ownership]) -> Ownership:
        return max(found, key=lambda each: each.merit, default=Ownership(self.candidates))


def analyse(
    graph: Graph,
    objectives: Objectives,
    leaves: Mapping[int, int],
    others: Sequence[int],
    *,
    share: bool,
) -> Analysis:
    """Return the analysis for `leaves`, given by position; with shared scalars only if `share`."""
    known = graph.structure.analyses
    rows = objectives.count, objectives.cotangents is None
    key = OPS.version, tuple(leaves.items()), tuple(others), rows, share
    alike: list[tuple[Facts, Analysis]] = known.get(key, [])
    analysis = next((analysis for facts, analysis in alike if facts.hold_for(graph)), None)
    is_new, facts, closer = analysis is None, Facts(), Facts()
    if analysis is None:
        candidates = Candidates(graph, leaves, others, facts)
        analysis = _analysed(graph, objectives, candidates, facts, share=share, closely=False)
    best = analysis
    if analysis.could_refine:
        candidates = analysis.candidates
        refined = _analysed(graph, objectives, candidates, closer, share=share, closely=True)
        best = refined if refined.hoped.merit >= analysis.hoped.merit else analysis
        if not closer.read_data:
            facts.saved += closer.saved
            facts.checks += closer.checks
            analysis = best._replace(could_refine=False)
    facts.peeking.drop()
    closer.peeking.drop()
    if is_new and not facts.read_data:
        if len(known) >= _MOST_ANALYSES:
            known.clear()
        known[key] = [(facts, analysis), *alike[: _MOST_ANALYSES - 1]]
    return best


def _analysed(
    graph: Graph,
    objectives: Objectives,
    candidates: Candidates,
    facts: Facts,
    *,
    share: bool,
    closely: bool,
) -> Analysis:
    structure = graph.structure
    prover = Prover(graph, candidates, facts, objectives.count, closely=closely)
    shapes = [
        _unflattened(structure, root, tuple(y.shape))
        for root, y in zip(structure.roots, objectives.outputs, strict=True)
    ]
    groupings: list[Grouping] = []
    obstacles: dict[Slot, Mixed] | None = None
    could_refine = False
    for groups in objectives.partitions(shapes) if candidates.slots else ():
        if (grouping := _grouping(prover, candidates, groups, objectives.count, share)) is None:
            continue
        hoped = max(grouping.proved, grouping.hoped, key=lambda each: each.merit)
        obstacles = grouping.doubtful if obstacles is None else obstacles
        verdicts = (*grouping.mixed.values(), *grouping.doubtful.values())
        could_refine |= any(mixed.refinable for mixed in verdicts)
        is_direct = not groupings and all(cut.paths is not None for cut in hoped.cuts.values())
        usable = candidates.slots.keys() - (candidates.undivided & grouping.doubtful.keys())
        groupings.append(grouping)
        if hoped.size == candidates.size(candidates.leaves) or (
            hoped.size >= candidates.covered_columns(candidates.cuts(usable, hoped.cut_off))
        ):
            return Analysis(candidates, [grouping], obstacles, could_refine and not is_direct)
    return Analysis(candidates, groupings, obstacles or {}, could_refine)


def _grouping(
    prover: Prover, candidates: Candidates, groups: list[Group], m: int, share: bool
) -> Grouping | None:
    shared: dict[Edge, dict[Slot, UnitsByOutput]] = {}
    while True:  # All must stop at the same, and stopping at one can bring another to light.
        proofs = _proofs(prover, groups, given := set(shared) if share else None)
        shared |= {edge: uses for proof in proofs for edge, uses in proof.shared.items()}
        if shared.keys() == given or all(len(proof.shared) == len(shared) for proof in proofs):
            break
    if (found := _ownership(candidates, groups, proofs, shared, m)) is None:
        return None
    (proved, mixed), (hoped, doubtful) = found, found
    if any(verdict.mixing is Mixing.UNKNOWN for verdict in mixed.values()):
        hopes = _proofs(prover, groups, shared, trusting=True)
        hoped, doubtful = _ownership(candidates, groups, hopes, shared, m) or found
    if proved.size == candidates.size(candidates.leaves):
        return Grouping(proved, hoped, mixed, proved.size, doubtful)
    # With few objectives, a measurement that is likely to fail is not worth its passes.
    hopeless = Mixing.CERTAIN if m > FEW else Mixing.LIKELY
    possible = {s for s in candidates.slots if s not in mixed or mixed[s].mixing < hopeless}
    cuts = candidates.cuts(possible, proved.cut_off)
    measurable = max(proved.size, candidates.covered_columns(cuts))
    return Grouping(proved, hoped, mixed, measurable, doubtful)


def _ownership(
    candidates: Candidates,
    groups: list[Group],
    proofs: list[Proof],
    shared: dict[Edge, dict[Slot, UnitsByOutput]],
    m: int,
) -> tuple[Ownership, dict[Slot, Mixed]] | None:
    """Return what `proofs` show, and why not the other slots; None if a shared scalar's is one."""
    structure = candidates.structure
    distinct = {id(proof): proof.verdicts for proof in proofs}
    mixed: dict[Slot, Mixed] = {}
    for verdicts in distinct.values():
        for slot, verdict in verdicts.items():
            if isinstance(verdict, Mixed):
                mixed[slot] = max(verdict, mixed.get(slot, verdict), key=severity)
    for slot in candidates.undivided.intersection(mixed):  # Not worth a closer look.
        mixed[slot] = Mixed(Mixing.CERTAIN, slot[0])
    if len(structure.roots) == m:
        mixed.update(_shared_features(candidates, proofs[0], shared))
    if any(slot in mixed for uses in shared.values() for slot in uses):
        return None

    labels = {
        key: {s: v for s, v in verdicts.items() if isinstance(v, Labels) and s not in mixed}
        for key, verdicts in distinct.items()
    }
    reached = structure.below(structure.roots, shared) if shared else structure.order
    cut_off = frozenset(structure.order).difference(reached)
    cuts = candidates.cuts(candidates.slots.keys() - mixed.keys(), cut_off)
    owners = [labels[id(proof)] for proof in proofs]
    evidence = "tested" if any(proof.assumed for proof in proofs) else "proved"
    return Ownership(candidates, groups, owners, cuts, shared, cut_off, evidence, proofs), mixed


def _shared_features(
    candidates: Candidates, proof: Proof, shared: Mapping[Edge, object]
) -> Iterator[tuple[Slot, Mixed]]:
    """Yield the slots in which the heads of separate scalars take a tensor that they all share.

    Each head owns its slot. But pushing its row down from there is the loop's own work, and more.
    """
    structure = candidates.structure
    for slot, verdict in proof.verdicts.items():
        if isinstance(verdict, Labels) and len(verdict.table) == 1:
            edge = structure.edge_in(slot)
            is_computed = edge[0] not in candidates.rearranged and edge not in shared
            if is_computed and len(structure.consumers[edge[0]]) > 1:
                yield slot, Mixed(Mixing.CERTAIN, edge[0], by_uses=True)


def _proofs(
    prover: Prover, groups: list[Group], shared: Collection[Edge] | None, *, trusting: bool = False
) -> list[Proof]:
    proofs: list[Proof] = []
    for at, group in enumerate(groups):
        is_alike = at > 0 and group.labels == groups[at - 1].labels
        proofs.append(proofs[-1] if is_alike else prover.prove(group, shared, trusting=trusting))
    return proofs


def _unflattened(structure: Structure, root: Edge, shape: Shape) -> Shape:
    """Guess the shape that an output had before it was flattened or concatenated."""

    def before(edge: Edge) -> Shape:
        is_flat = OPS[structure.names[edge[0]]].moves == "reshape"
        return structure.shape(structure.edge_in((edge[0], 0)) if is_flat else edge)

    with contextlib.suppress(private.UnreadableNodeError):
        if len(shape) == 1 and structure.names[root[0]] == "CatBackward0":
            parts = [before(edge) for edge in structure.inputs[root[0]] if edge is not None]
            if sum(map(math.prod, parts)) == shape[0] > 0:
                if len(set(parts)) == 1:
                    return len(parts), *parts[0]
                if len({part[1:] for part in parts}) == 1:
                    return shape[0] // math.prod(parts[0][1:]), *parts[0][1:]
        elif len(shape) == 1:
            return before(root)
    return shape

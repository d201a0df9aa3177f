"""Measuring ownership by whole passes, where the graph does not prove it or a test has failed."""

import contextlib
import functools
from collections.abc import Iterable
from dataclasses import replace

from torch import Tensor

from .._graph import labels as algebra
from .._graph.labels import Labels
from .._graph.objectives import Group, Objectives
from .._graph.passes import Passes, Request
from .._graph.structure import Edge, Slot
from .analysis import Analysis, Grouping, Ownership
from .cuts import UnitsByOutput
from .probe import Collect, find_owners


def measured(request: Request, objectives: Objectives, analysis: Analysis) -> Ownership:
    """Return the ownership that serves most of the Jacobian's columns."""
    best = Ownership(analysis.candidates)
    groupings = sorted(analysis.groupings, key=lambda grouping: -grouping.measurable)
    for grouping in groupings:
        if grouping.measurable > best.size < 0.9 * groupings[0].measurable:
            best = _measure(request, objectives, grouping, to_beat=best)
    return best


def _measure(
    request: Request, objectives: Objectives, grouping: Grouping, to_beat: Ownership
) -> Ownership:
    """Probe one grouping, and give it up as soon as it cannot serve more than `to_beat`."""
    graph, proved, candidates = request.graph, grouping.proved, grouping.proved.candidates
    shared = {slot: units for uses in proved.shared.values() for slot, units in uses.items()}
    hopeless = candidates.undivided.intersection(grouping.mixed)
    slots = {s: units for s, units in candidates.slots.items() if s not in hopeless} | shared
    hooked = graph.with_node_hooks({node for node, _ in slots})
    graph.hooked |= hooked
    slots = {
        s: units for s, units in slots.items() if s[0] not in hooked and s[0] not in proved.cut_off
    }
    owners: list[dict[Slot, Labels]] = []
    passes = Passes(request, edges_of(slots.items()), proved.shared)
    dtypes = {
        dtype
        for node in passes.running.union(node for node, _ in slots)
        for _, dtype in graph.structure.outputs(node)
    }
    for group in proved.groups:
        views = {
            slot: [((slot[0], at), each) for at, each in units.items() if 0 not in each.view]
            for slot, units in slots.items()
        }
        found, reached = find_owners(
            dict.fromkeys(view for each in views.values() for view in each),
            {view for slot, each in views.items() if slot in grouping.doubtful for view in each},
            len(group.members),
            dtypes,
            functools.partial(_weighted_pass, objectives, passes, group),
            passes.runs_user_code,
        )
        owners.append({})
        for slot, of_slot in views.items():
            if own := [view for view in of_slot if view in reached]:
                labels = found.get(own[0])
                for view in own[1:]:
                    other = found.get(view)
                    labels = labels and other and algebra.merged(labels, other, [view[1].number])
                if labels is None:
                    del slots[slot]
                else:
                    owners[-1][slot] = labels
        cuts = candidates.cuts(slots.keys() & candidates.slots.keys(), proved.cut_off)
        is_whole = all(slot in slots or slot[0] in proved.cut_off for slot in shared)
        if candidates.covered_columns(cuts) <= to_beat.size or not is_whole:
            return to_beat
    return replace(proved, owners=owners, cuts=cuts, evidence="measured", proofs=(), arranged={})


def edges_of(slots: Iterable[tuple[Slot, UnitsByOutput]]) -> list[Edge]:
    """Return the edges whose cotangents these slots need."""
    return list({(slot[0], output): None for slot, units in slots for output in units})


def _weighted_pass(
    objectives: Objectives, passes: Passes, group: Group, weights: Tensor | None, collect: Collect
) -> None:
    def visit(node: int, cotangents: dict[int, Tensor]) -> None:
        for output, cotangent in cotangents.items():
            collect((node, output), cotangent)

    roots = passes.request.graph.structure.roots
    seeds = [(roots[at], seed) for at, seed in objectives.group_seeds(group, weights)]
    # Once the pass without weights has gone through, an error is an objection to the weights. The
    # sites that were not reached then count as shared.
    with contextlib.nullcontext() if weights is None else contextlib.suppress(Exception):
        passes.sweep(seeds, visit)

"""Getting the cotangents at the sites, with their owners.

Ownership is proved from the graph where every node is a known one and no hook interferes, which
takes one backward pass per group. Otherwise it is measured, which takes at least one more.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from .._graph import labels as algebra
from .._graph.graph import is_plain
from .._graph.labels import Labels
from .._graph.objectives import Group, Objectives
from .._graph.passes import Passes, Request
from .._graph.structure import Edge, Slot
from .._shared import torch_private as private
from .analysis import Analysis, Grouping, Ownership
from .cuts import UnitsByOutput
from .probe import find_owners

Cotangents = dict[int, dict[int, dict[int, Tensor]]]
"""By node, by group, and by output."""


class Survey(NamedTuple):
    ownership: Ownership
    cotangents: Cotangents


def survey(
    request: Request, objectives: Objectives, analysis: Analysis, *, measure: bool
) -> Survey:
    """Return the survey that serves most of the Jacobian's columns."""
    proved, best = analysis.proved, Survey(Ownership(analysis.candidates), {})
    groupings = sorted(analysis.groupings, key=lambda grouping: -grouping.measurable)
    reach = groupings[0].measurable if groupings and measure else 0
    if proved.size >= reach and (found := _by_proof(request, objectives, proved)):
        return found
    for grouping in groupings if measure else ():
        if grouping.measurable > best.ownership.size < 0.9 * reach:
            best = _by_measuring(request, objectives, grouping, to_beat=best)
    is_untried = best.ownership.size < proved.size < reach
    return (is_untried and _by_proof(request, objectives, proved)) or best


def _by_proof(request: Request, objectives: Objectives, proved: Ownership) -> Survey | None:
    """Return None if there are hooks, of which the proof knows nothing."""
    graph, cotangents = request.graph, Cotangents()
    if not proved.cuts or not proved.sites:
        return Survey(proved, cotangents)
    slots = (units for of_node in proved.sites.values() for units in of_node.items())
    passes = Passes(request, _edges(slots), proved.shared)
    graph.hooked |= graph.with_node_hooks(proved.sites.keys() - passes.running)

    def is_hooked() -> bool:
        return any(node in passes.running or node in proved.sites for node in graph.hooked)

    for at, group in enumerate(proved.groups):
        if is_hooked():
            return None
        found, spoiled = _unit_pass(request, objectives, passes, group)
        if spoiled:
            return None
        for (node, output), cotangent in found.items():
            cotangents.setdefault(node, {}).setdefault(at, {})[output] = cotangent
    return None if is_hooked() else Survey(proved, cotangents)


def _by_measuring(
    request: Request, objectives: Objectives, grouping: Grouping, to_beat: Survey
) -> Survey:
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
    cotangents: Cotangents = {}

    passes = Passes(request, _edges(slots.items()), proved.shared)
    dtypes = {
        dtype
        for node in passes.running.union(node for node, _ in slots)
        for _, dtype in graph.structure.outputs(node)
    }
    for at, group in enumerate(proved.groups):
        found, spoiled = _unit_pass(request, objectives, passes, group)
        views = {
            slot: [
                ((slot[0], output), each) for output, each in units.items() if 0 not in each.view
            ]
            for slot, units in slots.items()
        }
        measured = find_owners(
            found,
            dict.fromkeys(view for each in views.values() for view in each if view[0] in found),
            {view for slot, each in views.items() if slot in grouping.doubtful for view in each},
            len(group.members),
            dtypes,
            functools.partial(_weighted_pass, request, objectives, passes, group),
        )
        owners.append({})
        for slot, of_slot in views.items():
            if reached := [view for view in of_slot if view[0] in found or view[0] in spoiled]:
                labels = measured.get(reached[0])
                for view in reached[1:]:
                    other = measured.get(view)
                    labels = labels and other and algebra.merged(labels, other, [view[1].number])
                if labels is None:
                    del slots[slot]
                    continue
                owners[at][slot] = labels
                cotangents.setdefault(slot[0], {})[at] = {e[1]: found[e] for e, _ in reached}
        cuts = candidates.cuts(slots.keys() & candidates.slots.keys(), proved.cut_off)
        is_whole = all(slot in slots or slot[0] in proved.cut_off for slot in shared)
        if candidates.worth(cuts) <= to_beat.ownership.size or not is_whole:
            return to_beat
    ownership = replace(proved, owners=owners, cuts=cuts, evidence="measured", arranged={})
    return Survey(ownership, cotangents)


def _edges(slots: Iterable[tuple[Slot, UnitsByOutput]]) -> list[Edge]:
    return list({(slot[0], output): None for slot, units in slots for output in units})


def _seeds(request: Request, seeds: Iterable[tuple[int, Tensor]]) -> list[tuple[Edge, Tensor]]:
    return [(request.graph.structure.roots[position], seed) for position, seed in seeds]


def _unit_pass(
    request: Request, objectives: Objectives, passes: Passes, group: Group
) -> tuple[Mapping[Edge, Tensor], set[Edge]]:
    """Return the usable cotangents, and the edges whose cotangent is not usable."""
    found: dict[Edge, tuple[Tensor, int]] = {}

    def keep(edge: Edge, cotangent: Tensor) -> None:
        found[edge] = cotangent, private.version_of(cotangent)

    passes.sweep(_seeds(request, objectives.group_seeds(group)), keep)
    usable = {
        edge: cotangent
        for edge, (cotangent, version) in found.items()
        # A hook or Function further down may have written to the same memory.
        if is_plain(cotangent) and private.version_of(cotangent) == version
    }
    return usable, found.keys() - usable.keys()


def _weighted_pass(
    request: Request,
    objectives: Objectives,
    passes: Passes,
    group: Group,
    weights: Tensor,
    collect: Callable[[Edge, Tensor], object],
) -> None:
    # The unit pass went through, so an error here is an objection to the weights, say from a hook
    # that checks for large gradients. The sites that were not reached then count as shared.
    with contextlib.suppress(Exception):
        passes.sweep(_seeds(request, objectives.group_seeds(group, weights)), collect)

"""Choosing how to group the objectives, and learning who owns each unit at each site.

Ownership is proved from the graph where every node is a known one and no hook interferes, which
takes one backward pass per group. Otherwise it is measured, which takes at least one more.
"""

import contextlib
import functools
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.autograd.graph import Node

from .. import _torch_private as private
from .._graph.graph import Slot, is_plain
from .._graph.objectives import FEW, Group, Objectives
from .._graph.sweep import sweep
from .arrangement import Owners
from .cuts import Candidates, Cut
from .probe import Collect, find_owners
from .proof import Stride, Unproved, move_stride, prove, unflattened_shape


@dataclass
class Survey:
    """What is known at the sites.

    Attributes:
        owners: For each owned slot, the owners within each group that reaches it.
        cotangents: For each node, the cotangent of each group that reaches it.
        evidence: How ownership was established, in words.
    """

    groups: list[Group] = field(default_factory=list)
    owners: dict[Slot, dict[int, Owners]] = field(default_factory=dict)
    cotangents: dict[Node, dict[int, Tensor]] = field(default_factory=dict)
    cuts: dict[int, Cut] = field(default_factory=dict)
    evidence: str = ""


def survey(objectives: Objectives, candidates: Candidates) -> Survey:
    """Return the survey that serves most of the Jacobian's columns."""
    attainable = candidates.size(candidates.cuts(candidates.slots))
    if not attainable:
        return Survey()

    proved, prospects = Survey(), []
    for groups in objectives.partitions(
        unflattened_shape(candidates.graph, objectives.outputs[0].shape)
    ):
        strides = _proved_strides(candidates, groups)
        owners: dict[Slot, dict[int, Owners]] = {}
        for slot, found in strides.items():
            known: dict[int, Owners] = {at: k for at, k in found.items() if isinstance(k, int)}
            if len(known) == len(found):
                owners[slot] = known
        cuts = candidates.cuts(owners)
        if candidates.size(cuts) > candidates.size(proved.cuts):
            proved = Survey(groups, owners, {}, cuts, "proved")
        if candidates.size(cuts) == attainable:
            prospects = [(attainable, groups)]
            break
        possible = {
            slot for slot, found in strides.items() if Unproved.SHARED not in found.values()
        }
        prospects.append((candidates.size(candidates.cuts(possible)), groups))

    # A mask or an index may keep apart objectives that seem to meet, so measure if they are many.
    hope = attainable if objectives.count > FEW else max(size for size, _ in prospects)
    if candidates.size(proved.cuts) >= hope and _collect_unhooked(objectives, candidates, proved):
        return proved

    best = Survey()
    for _, groups in sorted(prospects, key=lambda prospect: -prospect[0]):
        best = _measure(objectives, candidates, groups, to_beat=best)
        if candidates.size(best.cuts) >= 0.9 * hope:
            break
    return best


def _proved_strides(candidates: Candidates, groups: list[Group]) -> dict[Slot, dict[int, Stride]]:
    """Return the stride of each candidate's units, within each group that reaches it."""
    graph = candidates.graph
    sites = {node for node, _ in candidates.slots}
    nodes = graph.above(sites) | sites
    strides: dict[Slot, dict[int, Stride]] = {slot: {} for slot in candidates.slots}
    previous: dict[Slot, Stride] = {}
    for at, group in enumerate(groups):
        if at == 0 or group.strides != groups[at - 1].strides:
            edges, previous = prove(graph, group, nodes), {}
            for slot, (_, _, (view, dims)) in candidates.slots.items():
                stride = edges.get((slot[0], 0))
                if isinstance(stride, int):
                    kept = [dims.index(dim) if dim in dims else None for dim in range(len(view))]
                    shape = [view[dim] for dim in dims]
                    stride = move_stride(stride, len(group.members), view, shape, kept)
                if stride is not None and not candidates.is_empty(slot):
                    previous[slot] = stride
        for slot, stride in previous.items():
            strides[slot][at] = stride
    return strides


def _collect_unhooked(objectives: Objectives, candidates: Candidates, proved: Survey) -> bool:
    """Fill in the cotangents, and tell whether the proof holds: it knows nothing of hooks."""
    nodes = dict.fromkeys(node for cut in proved.cuts.values() for node, _ in cut.slots)
    for at, group in enumerate(proved.groups):
        found: dict[Node, Tensor] = {}
        seeds = objectives.group_seeds(group)
        hooked = sweep(candidates.graph, seeds, nodes, found.__setitem__, watch=True)
        if hooked or not all(map(is_plain, found.values())):
            proved.cotangents.clear()
            return False
        for node, cotangent in found.items():
            proved.cotangents.setdefault(node, {})[at] = cotangent
    return True


def _measure(
    objectives: Objectives, candidates: Candidates, groups: list[Group], to_beat: Survey
) -> Survey:
    """Probe one grouping, and give it up as soon as it cannot serve more than `to_beat`."""
    graph = candidates.graph
    result = Survey(groups, {slot: {} for slot in candidates.slots}, evidence="measured")
    dtypes = {torch.float64}
    for node in graph.nodes:
        with contextlib.suppress(private.UnreadableNodeError):
            kinds = (output.dtype for output in graph.outputs(node))
            dtypes.update(kind for kind in kinds if kind.is_floating_point or kind.is_complex)

    for at, group in enumerate(groups):
        views = {
            slot: (slot[0], candidates.slots[slot].units)
            for slot in result.owners
            if not candidates.is_empty(slot)
        }
        nodes = dict.fromkeys(node for node, _ in views)
        cotangents, spoiled = _unit_pass(objectives, candidates, group, nodes)

        owners = find_owners(
            cotangents,
            dict.fromkeys(views.values()),
            len(group.members),
            dtypes,
            functools.partial(_weighted_pass, objectives, candidates, group, nodes),
        )
        for slot, view in views.items():
            if view in owners:
                result.owners[slot][at] = owners[view]
                result.cotangents.setdefault(slot[0], {})[at] = cotangents[slot[0]]
            elif slot[0] in cotangents or slot[0] in spoiled:
                del result.owners[slot]
        result.cuts = candidates.cuts(result.owners)
        if candidates.size(result.cuts) <= candidates.size(to_beat.cuts):
            return to_beat
    return result


def _unit_pass(
    objectives: Objectives, candidates: Candidates, group: Group, nodes: dict[Node, None]
) -> tuple[dict[Node, Tensor], set[Node]]:
    """Return the usable cotangents, and the nodes whose cotangent is not usable."""
    found: dict[Node, tuple[Tensor, int]] = {}

    def keep(node: Node, cotangent: Tensor) -> None:
        found[node] = cotangent, private.version_of(cotangent)

    if nodes:
        sweep(candidates.graph, objectives.group_seeds(group), nodes, keep)
    usable = {
        node: cotangent
        for node, (cotangent, version) in found.items()
        # A hook or Function further down may have written to the same memory.
        if is_plain(cotangent) and private.version_of(cotangent) == version
    }
    return usable, found.keys() - usable.keys()


def _weighted_pass(
    objectives: Objectives,
    candidates: Candidates,
    group: Group,
    nodes: dict[Node, None],
    weights: Tensor,
    collect: Collect,
) -> None:
    # The unit pass went through, so an error here is an objection to the weights, say from a hook
    # that checks for large gradients. The sites that were not reached then count as shared.
    with contextlib.suppress(Exception):
        sweep(candidates.graph, objectives.group_seeds(group, weights), nodes, collect)

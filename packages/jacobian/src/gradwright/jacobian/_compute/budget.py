"""How much a step may keep for its update, and whether its pass should free the graph.

The weights come last. So either the rows or their factors are kept until then, or the update takes
a second pass. A step keeps them if that leaves its peak near that of an SGD step.
"""

import math
from collections import Counter
from typing import NamedTuple

from torch import Tensor, nn

from .._graph.graph import is_plain
from .._shared import torch_private as private
from .stream import Stream

# As multiples of an SGD step's peak: what a step aims at, and what it pays to spare a pass.
_AIM, _MOST = 1.25, 1.5
_NEGLIGIBLE_BYTES = 2**20


class Budget(NamedTuple):
    """In bytes.

    Attributes:
        kept: What may be kept during the pass.
        afterwards: What may be kept once it has ended, to spare arithmetic.
        free: Whether the pass frees the graph. There is then no second one.
    """

    kept: float
    afterwards: float
    free: bool


def budget_for(stream: Stream, max_memory: float | None, may_free: bool) -> Budget:
    """Return the budget of a stream that has not run."""
    inputs = stream.request.inputs
    needed, gradients = bytes_to_keep(stream), sum(tensor.nbytes for tensor in inputs)
    may_free = may_free and needed > _NEGLIGIBLE_BYTES and stream.can_free()
    if max_memory is not None:
        free = may_free and needed <= max_memory
        return Budget(math.inf if free else max_memory, max_memory, free)
    if needed <= _NEGLIGIBLE_BYTES:
        return Budget(math.inf, 0, False)
    saved, working = _graph_bytes(stream)
    peak = max(saved, gradients) + working
    if may_free and needed <= _MOST * peak - working / 2:
        return Budget(math.inf, _AIM * peak - working, True)
    spare = _AIM * peak - working - saved
    # The estimate is high where layers share their input, so a near miss is worth a try.
    return Budget(spare if needed <= 1.5 * spare else 0, spare, False)


def bytes_to_keep(stream: Stream) -> int:
    """Estimate the size of the fast rows, each input's in the smaller of its two forms."""
    ownership, structure = stream.ownership, stream.structure
    known = ownership.arranged  # It lasts as long as the ownership does.
    if "bytes" not in known:
        sizes, total = ownership.candidates.factor_sizes, 0.0
        for at, cut in ownership.cuts.items():
            tensor = stream.request.inputs[at]
            rows = stream.objectives.count * tensor.numel() * max(4, tensor.element_size())
            factors = sum(
                sizes.get(slot, math.inf) * structure.dtype((slot[0], 0)).itemsize
                for slot in cut.slots
                for owners in ownership.owners
                if slot in owners
            )
            total += rows if cut.paths is None else min(rows, factors)
        known["bytes"] = int(total)
    size: int = known["bytes"]
    return size


def _graph_bytes(stream: Stream) -> tuple[int, int]:
    """Return the size of what the graph has saved, and about what else a pass holds at a time.

    That is two of its largest cotangents, and its largest checkpointed region. Both sizes are kept
    with the structure, for as long as the same layers are checkpointed.
    """
    graph, structure, sizes = stream.request.graph, stream.structure, stream.ownership.candidates
    layers = [node for node, _ in sizes.factor_sizes]
    sample = (
        next(private.saved_slots(graph.node(node)), None)
        for node in layers[:: len(layers) // 16 | 1]
    )
    key = "saved bytes", *(slot is not None and slot.unpack_hook is None for slot in sample)
    if key not in structure.analyses:
        storages: dict[int, int] = {}
        regions: Counter[object] = Counter()
        for node in structure.order:
            region = None
            for slot in private.saved_slots(graph.node(node)):
                region = region or private.checkpoint_of(slot)
                if slot.unpack_hook is None and _is_activation(tensor := slot.data):
                    storages[private.memory_of(tensor)] = tensor.nbytes
            if region:
                regions[region] += structure.bytes_of(node)
        largest = max(
            (structure.bytes_of(node) for node, _ in stream.ownership.site_edges), default=0
        )
        working = 2 * largest + max(regions.values(), default=0)
        structure.analyses[key] = sum(storages.values()), working
    found: tuple[int, int] = structure.analyses[key]
    return found


def _is_activation(value: object) -> bool:
    if type(value) is not Tensor or not is_plain(value):
        return False
    return not isinstance(private.base_of(value), nn.Parameter)

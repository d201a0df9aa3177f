"""Objectives that are mixes of per-sample terms, as with several rewards or overlapping groups.

`(advantages * losses).mean(1)` makes every objective depend on every sample, so no objective owns
one. But each of `losses` does. If C is the Jacobian of the objectives with respect to those terms,
then `J = C @ J_terms`. C takes passes through the top of the graph only, and `J_terms` takes one.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from .._graph.objectives import Objectives, Terms
from .._graph.passes import Request
from .._graph.structure import Edge, Structure
from .._ownership.analysis import Analysis, analyse
from .._ownership.proof import Mixing
from .dense import dense_chunks, stack_chunks
from .stream import Stream

_LARGEST_MIX = 2**24  # elements of C, before it is factored
_MOST_STAGES = 4  # ops that mix, one after another


def stream_of_terms(
    request: Request,
    objectives: Objectives,
    leaves: Mapping[int, int],
    analysis: Analysis,
    to_beat: int,
    chunk_size: int | None,
) -> Stream | None:
    """Return a stream of terms that covers more than `to_beat` columns, if there is one."""
    graph, whole, m = request.graph, request.graph.structure, objectives.count
    top: set[int] = set()
    for _ in range(_MOST_STAGES):
        if not (edges := _below_obstacles(whole, analysis, top, m)):
            return None
        shapes = [whole.shape(edge) for edge in edges]
        counts = [next((size for size in shape if size > 1), 1) for shape in shapes]
        likes = [
            torch.empty((), dtype=whole.dtype(edge), device=objectives.outputs[0].device).expand(
                shape
            )
            for edge, shape in zip(edges, shapes, strict=True)
        ]
        structure = whole.rooted_at(edges)
        # What the top of the graph uses by itself, such as learned loss weights, gets dense rows.
        direct = whole.below(whole.roots, edges)
        own = {at: leaf for at, leaf in leaves.items() if leaf not in direct}
        others = [leaf for leaf in analysis.candidates.others if leaf not in direct]
        with graph.rooted_at(structure):
            analysis = analyse(graph, Terms(counts, likes), own, others, share=False)
        if analysis.hoped.size > to_beat:
            break
    else:
        return None

    factored = None
    if graph.hooked.isdisjoint(node for node, _ in edges):  # Those would run twice.
        factored = _factored(request, objectives, edges, likes, counts)
    if factored is None or not graph.hooked.isdisjoint(node for node, _ in edges):
        return None
    mix, seeds = factored
    return Stream(request, Terms(counts, seeds), analysis, analysis.hoped, chunk_size, mix)


def _below_obstacles(
    structure: Structure, analysis: Analysis, top: set[int], m: int
) -> tuple[Edge, ...]:
    """Add to `top` the nodes at which objectives meet, and return the edges that leave it.

    Return none if those cannot be terms, as where the objectives meet in a layer of the model.
    """
    candidates, leaves, before = analysis.candidates, analysis.candidates.leaves, len(top)
    blamed = {
        mixed
        for slot, mixed in analysis.obstacles.items()
        if slot not in candidates.undivided and mixed.mixing > Mixing.UNKNOWN
    }
    top |= structure.above(tuple({mixed.node for mixed in blamed}))
    top |= {mixed.node for mixed in blamed if not mixed.by_uses}
    if len(top) == before or structure.has_nested_tensors:
        return ()
    large = {leaf for at, leaf in leaves.items() if candidates.sizes[at] > m} or leaves.values()
    leading = structure.above(tuple(large)).union(large)
    while True:
        leaving = (edge for node in sorted(top) for edge in structure.inputs[node] if edge)
        found = (edge for edge in (*structure.roots, *leaving) if edge[0] not in top)
        edges = tuple(dict.fromkeys(edge for edge in found if edge[0] in leading))
        if (higher := structure.above(tuple(node for node, _ in edges))) <= top:
            break
        top |= higher  # No term may be computed from another.

    layers = {node for node, _ in candidates.factor_sizes}
    for edge in edges:
        shape = structure.shape(edge)
        is_wide = sum(size > 1 for size in shape) > 1
        if edge[0] in candidates.rearranged or (is_wide and edge[0] in layers):
            return ()
        if 0 in shape or not structure.dtype(edge).is_floating_point:
            return ()
    size = sum(math.prod(structure.shape(edge)) for edge in edges)
    return edges if m * size <= _LARGEST_MIX else ()


def _factored(
    request: Request,
    objectives: Objectives,
    edges: tuple[Edge, ...],
    likes: list[Tensor],
    counts: list[int],
) -> tuple[Tensor, list[Tensor]] | None:
    """Return C and the terms' seeds; None if objectives weight a term's elements differently."""
    m, chunks = objectives.count, []
    has_runs = any(like.numel() > count for like, count in zip(likes, counts, strict=True))
    for chunk in dense_chunks(request, objectives, edges, likes):
        chunks.append(chunk)
        if has_runs and len(chunks) == 2 and chunk[0].stop < m:  # Most failures show at once.
            first = stack_chunks(chunks, chunk[0].stop, likes)
            if any(_rank_one(*pair) is None for pair in zip(first, counts, strict=True)):
                return None
    mixes, seeds = [], []
    for rows, count in zip(stack_chunks(chunks, m, likes), counts, strict=True):
        if (pair := _rank_one(rows, count)) is None:
            return None
        mixes.append(pair[0])
        seeds.append(pair[1])
    return torch.cat(mixes, dim=1), seeds


def _rank_one(rows: Tensor, count: int) -> tuple[Tensor, Tensor] | None:
    """Write `rows: [m, count, ...]` as `mix[i, j] * seed[j]`, if that holds up to rounding.

    A seed is the largest cotangent that any objective sends to its term. So it is a real one, and
    it carries a loss scale.
    """
    runs = rows.reshape(len(rows), count, -1).double()
    largest = runs.abs().amax(2).argmax(0)
    seed = runs.take_along_dim(largest[None, :, None], 0)
    pivot = seed.abs().argmax(2, keepdim=True)
    size = seed.take_along_dim(pivot, 2)
    mix = (runs.take_along_dim(pivot, 2) / size).masked_fill_(size == 0, 0)
    info = torch.finfo(rows.dtype)
    if runs.shape[2] > 1 and not (mix * seed).allclose(runs, 8 * info.eps, info.tiny * info.eps):
        return None
    return mix[..., 0], seed.to(rows.dtype).view(rows.shape[1:])

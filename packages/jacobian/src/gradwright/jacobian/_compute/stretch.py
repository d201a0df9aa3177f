"""From the rows at a parameter's sites to the parameter's own rows."""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from .. import _torch_private as private
from .._graph.hooks import Seeds, look_for_hooks
from .._graph.passes import Passes, Request
from .._graph.structure import Edge, Shape, Slot
from .._linalg.composite import Region, RegionRows
from .._linalg.rows import Rows, Term, add_terms
from .._ownership.analysis import Ownership
from .._ownership.cuts import Cut
from .dense import batch_size, row_chunks, stack_chunks

Terms = Mapping[Slot, list[Term]]


def find_hooks(request: Request, cuts: Mapping[int, Cut]) -> None:
    """Complete `graph.hooked` for the stretches that only rearrange: no pass runs through those."""
    graph, structure = request.graph, request.graph.structure
    if graph.native:
        return
    levels: dict[int, dict[Edge, torch.device]] = {}
    for at, cut in cuts.items():
        heights: dict[int, int] = {}
        for node in cut.stretch if cut.paths is not None else ():
            heights[node] = heights.get(structure.edge_in((node, 0))[0], 0) + 1
            edges = map(structure.edge_in, structure.consumers[node])
            levels.setdefault(heights[node], {}).update(
                dict.fromkeys(edges, request.inputs[at].device)
            )
    for edges_at in levels.values():
        look_for_hooks(graph, edges_at.items())


def is_hooked(request: Request, position: int, cut: Cut) -> bool:
    hooked = request.graph.hooked
    return private.has_tensor_hooks(request.inputs[position]) or not hooked.isdisjoint(cut.stretch)


def rearranged(cut: Cut, terms: Terms, shape: Shape, m: int) -> Rows | None:
    """Return the rows of a parameter whose cut has paths and no hook; None for zeros."""
    assert cut.paths is not None
    regions: dict[Region | None, list[Term]] = {}
    for slot, (moves, region) in zip(cut.slots, cut.paths, strict=True):
        for members, rows in terms.get(slot, ()):
            for move in moves:
                rows = move.backward(rows)
            regions.setdefault(region, []).append(Term(members, rows))
    if None in regions or not regions:
        return add_terms(regions[None], m) if regions else None
    return RegionRows(
        shape, {region: add_terms(own, m) for region, own in regions.items() if region}
    )


def pushed(
    request: Request,
    ownership: Ownership,
    positions: Sequence[int],
    terms: Terms,
    m: int,
    batch: int | None,
) -> list[Tensor] | None:
    """Form the rows at the cut that these inputs share, and let autograd carry them down."""
    structure, inputs = request.graph.structure, [request.inputs[at] for at in positions]
    by_edge: dict[Edge, list[Term]] = {}
    for slot in ownership.cuts[positions[0]].slots:
        if terms.get(slot):
            by_edge.setdefault(structure.edge_in(slot), []).extend(terms[slot])
    if not by_edge:
        return None
    rows = {edge: add_terms(found, m) for edge, found in by_edge.items()}

    def seeds(start: int, stop: int) -> Seeds:
        # Copied, because a hook may work in place, and a rule may have returned a view.
        return [
            (edge, block[start:stop].dense().to(structure.dtype(edge), copy=True))
            for edge, block in rows.items()
        ]

    passes = Passes(request, leaf_edges(ownership, positions), ownership.shared)
    size = batch_size(structure, inputs, structure.below(rows), batch)
    return stack_chunks(row_chunks(passes, seeds, m, size), m, inputs)


def leaf_edges(ownership: Ownership, positions: Collection[int]) -> list[Edge]:
    return [(ownership.candidates.leaves[at], 0) for at in positions]

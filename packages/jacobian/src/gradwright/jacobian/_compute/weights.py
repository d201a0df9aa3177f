"""From the rows at a parameter's sites to the parameter's own rows."""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from .._graph.hooks import Seeds, look_for_hooks
from .._graph.objectives import Objectives
from .._graph.passes import Passes, Request
from .._graph.structure import Edge, Shape, Slot
from .._linalg.composite import Region, RegionRows
from .._linalg.rows import Rows
from .._linalg.terms import Term, add_terms
from .._ownership.analysis import Ownership
from .._ownership.cuts import Cut
from .._shared import torch_private as private
from .dense import batch_size, row_chunks, stack_chunks

Terms = dict[Slot, list[Term]]


def find_hooks(request: Request, cuts: Mapping[int, Cut]) -> None:
    """Complete `graph.hooked` for the nodes that only rearrange a weight: no pass runs those."""
    graph, structure = request.graph, request.graph.structure
    if graph.native:
        return
    levels: dict[int, dict[Edge, torch.device]] = {}
    for at, cut in cuts.items():
        heights: dict[int, int] = {}
        for node in cut.between if cut.paths is not None else ():
            heights[node] = heights.get(structure.edge_in((node, 0))[0], 0) + 1
            edges = map(structure.edge_in, structure.consumers[node])
            levels.setdefault(heights[node], {}).update(
                dict.fromkeys(edges, request.inputs[at].device)
            )
    for edges_at in levels.values():
        look_for_hooks(graph, edges_at.items())


def is_hooked(request: Request, position: int, cut: Cut) -> bool:
    hooked = request.graph.hooked
    return bool(private.tensor_hooks(request.inputs[position]) or hooked.intersection(cut.between))


def rearranged(cut: Cut, terms: Terms, shape: Shape, m: int) -> Rows | None:
    """Return the rows of a parameter whose cut has paths and no hook, or None for zeros.

    Its entries are taken out of `terms`.
    """
    assert cut.paths is not None
    regions: dict[Region | None, list[Term]] = {}
    for slot, (moves, region) in zip(cut.slots, cut.paths, strict=True):
        for members, rows in terms.pop(slot, ()):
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
    objectives: Objectives,
    ownership: Ownership,
    positions: Sequence[int],
    terms: Terms,
    batch: int | None,
) -> list[Tensor]:
    """Form the rows at the cut that these inputs share, and let autograd carry them down."""
    structure, inputs = request.graph.structure, [request.inputs[at] for at in positions]
    by_edge: dict[Edge, list[Term]] = {}
    reach: dict[Edge, int] = {}
    for slot in ownership.cuts[positions[0]].slots:
        by_edge.setdefault(edge := structure.edge_in(slot), []).extend(terms.get(slot, ()))
        reach[edge] = reach.get(edge, 0) | structure.reached_from[slot[0]]
    m = objectives.count
    rows = {edge: add_terms(found, m) for edge, found in by_edge.items() if found}

    def seed(edge: Edge, start: int, stop: int) -> Tensor:
        dtype = structure.dtype(edge)
        if edge not in rows:
            return inputs[0].new_zeros(stop - start, *structure.shape(edge), dtype=dtype)
        # Copied, because a hook may work in place, and a rule may have returned a view.
        return rows[edge][start:stop].dense().to(dtype, copy=True)

    def seeds(start: int, stop: int) -> Seeds:
        """Start where the rows' own passes arrive, if only with zeros: a hook may add to those."""
        outputs = sum(1 << at for at in objectives.involved(start, stop))
        return [(edge, seed(edge, start, stop)) for edge, bits in reach.items() if bits & outputs]

    passes = Passes(request, leaf_edges(ownership, positions), ownership.shared)
    size = batch_size(structure, inputs, structure.below(reach), batch)
    apart = any(bits.bit_count() < len(structure.roots) for bits in reach.values())
    return stack_chunks(row_chunks(passes, seeds, m, size, apart=apart), m, inputs)


def leaf_edges(ownership: Ownership, positions: Collection[int]) -> list[Edge]:
    return [(ownership.candidates.leaves[at], 0) for at in positions]

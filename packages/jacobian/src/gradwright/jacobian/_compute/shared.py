"""The part of the rows that comes through scalars which all objectives share.

With `losses + penalty`, row i is its own gradient plus that of the penalty. In general it is
`own[i] + Σ_k shares[i, k] · gradient of scalar k`, which takes a pass for each scalar only.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from .._graph.hooks import Seeds
from .._graph.objectives import Objectives
from .._graph.ops import OPS
from .._graph.passes import Passes, Request
from .._graph.structure import Slot
from .._linalg.memory import require_room
from .._linalg.terms import Term, add_terms
from .._ownership.analysis import Ownership
from .._shared import torch_private as private
from .dense import agree, one_row, row_chunks, stack_chunks
from .weights import leaf_edges

# A linear backward scales by this, and one that clips or treats signs differently does not.
_FAR_FROM_ONE = -1 / 1024


def shared_part(
    request: Request,
    objectives: Objectives,
    ownership: Ownership,
    terms_at: Mapping[Slot, list[Term]],
) -> tuple[Tensor, dict[int, Tensor]] | None:
    """Return the shares `[m, k]`, and the k gradients for each input that the scalars depend on.

    Returns None if hooks or opaque nodes below the scalars might not treat the two parts alike.
    """
    graph, structure, m = request.graph, request.graph.structure, objectives.count
    below = structure.below(ownership.shared)
    positions = [at for at in ownership.cuts if ownership.candidates.leaves[at] in below]
    inputs = [request.inputs[at] for at in positions]
    columns = {}
    for edge, uses in ownership.shared.items():
        if terms := [term for slot in uses for term in terms_at.get(slot, ())]:
            columns[edge] = add_terms(terms, m).dense().reshape(m, -1)
    if not inputs or not columns:
        return torch.empty(m, 0), {}
    if any(map(private.tensor_hooks, inputs)):
        return None
    opaque = {n for n in structure.foreign if n in below and not OPS[structure.names[n]].declared}
    # No measurement vouches for a Function below a cut, which may clip or sparsify each row.
    if any(not opaque.isdisjoint(ownership.cuts[at].between) for at in positions):
        return None

    device = next(iter(columns.values())).device
    shares, mixtures = _distinct(torch.cat([part.to(device) for part in columns.values()], dim=1))
    require_room(len(mixtures), inputs, "The Jacobian of the shared scalars", "Use fewer inputs.")
    parts = mixtures.split([part.shape[1] for part in columns.values()], dim=1)

    def seeds(start: int, stop: int) -> Seeds:
        return [
            (
                edge,
                part[start:stop]
                .to(column.device, structure.dtype(edge))
                .view(-1, *structure.shape(edge)),
            )
            for (edge, column), part in zip(columns.items(), parts, strict=True)
        ]

    passes = Passes(request, ends := leaf_edges(ownership, positions))
    count = len(mixtures)
    gradients = stack_chunks(row_chunks(passes, seeds, count, 1), count, inputs)
    if any(node in below and node in passes.running for node in graph.hooked):
        return None
    if opaque:
        scaled = one_row(
            passes, [(edge, _FAR_FROM_ONE * rows.sum(0)) for edge, rows in seeds(0, count)]
        )
        if not agree([_FAR_FROM_ONE * rows.sum(0) for rows in gradients], scaled):
            return None
        # Rounding scales exactly, but does not add up. So one row is also taken whole.
        row = int(shares.abs().amax(1).argmax())
        starts = [(structure.roots[at], s[0]) for at, s in objectives.row_seeds(row, row + 1)]
        own = one_row(Passes(request, ends, ownership.shared), starts)
        summed = [
            torch.tensordot(shares[row].to(rows), rows, dims=1) + (0 if part is None else part)
            for rows, part in zip(gradients, own, strict=True)
        ]
        if not agree(summed, one_row(passes, starts)):
            return None
    return shares, dict(zip(positions, gradients, strict=True))


def _distinct(columns: Tensor) -> tuple[Tensor, Tensor]:
    """Factor `[m, K]` into `[m, k] @ [k, K]`, with equal columns taken once and k at most m.

    The second factor seeds the passes. It carries the magnitudes, so that a loss scale protects
    those passes from underflow as it does the others.
    """
    m, count = columns.shape
    scales = 2 ** columns.abs().amax(0).log2().floor().nan_to_num(0, 0, 0)
    if count == 1:
        return columns / scales, scales[None]
    distinct, which = (columns / scales).cpu().unique(dim=1, return_inverse=True)
    if distinct.shape[1] > m or not distinct.isfinite().all():
        return torch.eye(m, dtype=columns.dtype, device=columns.device), columns
    chosen = which == torch.arange(distinct.shape[1], device="cpu")[:, None]
    return distinct.to(columns.device), chosen.to(columns.device) * scales

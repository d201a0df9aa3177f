"""Aggregating a Jacobian whose rows are spread over ranks.

The ranks trade their rows for columns. A rank that holds some columns of every row can compute its
term of the Gramian and its part of the update, and both are then summed over the ranks.

Whatever can fail on one rank alone, an allocation or the aggregator, runs `together`, so that no
rank is left waiting in the next collective.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
import torch.distributed as dist
from torch import Tensor

from .._linalg.matrix import Jacobian
from .._linalg.memory import require_room
from .._linalg.precision import at_least_float32
from ..aggregation import ColumnAggregator
from ..aggregation._apply import (
    AnyAggregator,
    Needs,
    Update,
    discards_rows,
    from_gramian,
    from_matrix,
    from_norms,
    needs,
    works_by_column,
)
from .ranks import Ranks


def check_aggregator(aggregator: AnyAggregator, ranks: Ranks) -> None:
    if ranks.mode == "sharded" and _needs_everything(aggregator):
        raise TypeError(
            'With rows="sharded" no rank holds the whole Jacobian, so `aggregator` must have '
            "`.weights(G)` or be a ColumnAggregator, with no forward hooks and no `forward` of its "
            f"own, but is {aggregator!r}."
        )


def _needs_everything(aggregator: AnyAggregator) -> bool:
    return needs(aggregator) is Needs.MATRIX and not works_by_column(aggregator)


def aggregate_across(
    ranks: Ranks, local: Jacobian, aggregator: AnyAggregator, scale: float
) -> Update:
    """Return on every rank what `aggregate` would return for the whole Jacobian."""
    if _needs_everything(aggregator):
        return _by_mean_matrix(ranks, local, aggregator, scale)
    if ranks.mode == "sharded" and needs(aggregator) is Needs.NORMS and not ranks.reporting:
        return _by_own_rows(ranks, local, aggregator, scale)
    return _by_columns(ranks, local, aggregator, scale)


def _by_mean_matrix(
    ranks: Ranks, local: Jacobian, aggregator: AnyAggregator, scale: float
) -> Update:
    with ranks.together():
        _require_room(local)
        matrix = local.matrix()
    _summed(matrix, ranks).div_(ranks.size)
    with ranks.one_random_stream(), ranks.together():
        gramian = Jacobian.of_matrix(matrix).gramian() / scale**2 if ranks.reporting else None
        vector, weights = from_matrix(aggregator, matrix, scale)
    return Update(local.split(_first_ranks(vector, ranks)), weights, gramian)


def _by_own_rows(ranks: Ranks, local: Jacobian, aggregator: AnyAggregator, scale: float) -> Update:
    """A row's norm is known where the row is, so the rows stay there, as factors."""
    start = sum(ranks.counts[: ranks.rank])
    ours = slice(start, start + local.m)
    with ranks.together():
        squares = torch.zeros(sum(ranks.counts), dtype=torch.float64, device=local.device)
        if local.m:
            squares[ours] = local.squared_norms()
    norms = _summed(squares, ranks).sqrt() / scale
    with ranks.one_random_stream(), ranks.together():
        weights = from_norms(aggregator, norms)
    weights = _first_ranks(weights, ranks)
    with ranks.together():
        # The ranks' terms may cancel, so they are not rounded to a parameter's half precision.
        precise = [tensor.detach().to(at_least_float32(tensor.dtype)) for tensor in local.inputs]
        terms = Jacobian(local.m, precise, local.blocks if local.m else {}).combine(weights[ours])
    reduce_gradients(ranks, terms)
    return Update(terms, weights, None)


def _by_columns(ranks: Ranks, local: Jacobian, aggregator: AnyAggregator, scale: float) -> Update:
    width = sum(local.widths())
    ours, matrix = _trade_rows_for_columns(ranks, local, width)
    shard, gramian, weights = Jacobian.of_matrix(matrix), None, None
    if ranks.reporting or not works_by_column(aggregator):
        gramian = _summed(shard.gramian(), ranks) / scale**2
    vector = matrix.new_zeros(width)
    with ranks.one_random_stream(), ranks.together():
        if isinstance(aggregator, ColumnAggregator):
            vector[ours] = aggregator.columns(matrix.div_(scale), ours.start, width) * scale
        else:
            assert gramian is not None
            weights = from_gramian(aggregator, gramian)
    if weights is not None:
        weights = _first_ranks(weights, ranks)
        vector[ours] = shard.combine(weights, skip_unweighted=discards_rows(aggregator))[0]
    return Update(local.split(_summed(vector, ranks)), weights, gramian)


def _trade_rows_for_columns(ranks: Ranks, local: Jacobian, width: int) -> tuple[slice, Tensor]:
    """Return this rank's columns of the whole Jacobian, as many elements as its rows had."""
    total = sum(ranks.counts)
    bounds = [0, *(width * rows // total for rows in accumulate(ranks.counts))]
    shares = [stop - start for start, stop in pairwise(bounds)]
    share = shares[ranks.rank]
    sizes = [local.m * columns for columns in shares]

    with ranks.together():
        _require_room(local)
        dtype = at_least_float32(local.dtype)
        sent = torch.empty(local.m * width, dtype=dtype, device=local.device)
        slabs = [slab.view(local.m, n) for slab, n in zip(sent.split(sizes), shares, strict=True)]
        local.write_columns(slabs)
        received = sent.new_empty(total * share)
    dist.all_to_all_single(
        received, sent, [rows * share for rows in ranks.counts], sizes, group=ranks.group
    )
    del sent, slabs
    ours = slice(bounds[ranks.rank], bounds[ranks.rank + 1])
    if ranks.mode == "shared":
        return ours, received.view(ranks.size, local.m, share).mean(0)
    return ours, received.view(total, share)


def _require_room(local: Jacobian) -> None:
    # Two buffers, in float32 at least.
    copies = 2 * at_least_float32(local.dtype).itemsize // local.dtype.itemsize
    remedy = "Give each rank fewer objectives, or leave some parameters out of `inputs`."
    require_room(local.m, local.inputs, "This rank's dense Jacobian", remedy, copies)


def reduce_gradients(ranks: Ranks, gradients: Sequence[Tensor]) -> None:
    """Replace each gradient by its mean over the ranks, or with sharded rows by its sum."""
    buckets: dict[torch.dtype, list[Tensor]] = {}
    for gradient in gradients:
        buckets.setdefault(at_least_float32(gradient.dtype), []).append(gradient)
    for dtype, bucket in buckets.items():
        flat = torch.cat([gradient.to(bucket[0].device, dtype).flatten() for gradient in bucket])
        _summed(flat, ranks).div_(ranks.size if ranks.mode == "shared" else 1)
        for gradient, part in zip(bucket, flat.split([g.numel() for g in bucket]), strict=True):
            gradient.copy_(part.view(gradient.shape))


def _summed(tensor: Tensor, ranks: Ranks) -> Tensor:
    dist.all_reduce(tensor, group=ranks.group)
    return tensor


def _first_ranks(tensor: Tensor, ranks: Ranks) -> Tensor:
    """Return the first rank's value: a last bit of difference would let replicas drift."""
    tensor = tensor.clone(memory_format=torch.contiguous_format)
    dist.broadcast(tensor, group=ranks.group, group_src=0)
    return tensor

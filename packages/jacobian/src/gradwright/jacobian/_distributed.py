"""Aggregating a Jacobian whose rows are spread over ranks.

The ranks trade their rows for columns. A rank that holds some columns of every row can compute its
term of the Gramian and its part of the update, and both are then summed over the ranks.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
import torch.distributed as dist
from torch import Tensor

from ._aggregate import (
    AnyAggregator,
    Needs,
    Update,
    discards_rows,
    from_gramian,
    from_matrix,
    needs,
)
from ._matrix import Jacobian
from ._products import at_least_float32
from ._ranks import Ranks, first_ranks_randomness
from .aggregation import ColumnAggregator


def check_aggregator(aggregator: AnyAggregator, ranks: Ranks) -> None:
    if ranks.mode == "sharded" and _needs_everything(aggregator):
        raise TypeError(
            'With rows="sharded" no rank holds the whole Jacobian, so `aggregator` must have '
            f"`.weights(G)` or be a ColumnAggregator, without forward hooks, but is {aggregator!r}."
        )


def _needs_everything(aggregator: AnyAggregator) -> bool:
    return needs(aggregator) is Needs.MATRIX and not isinstance(aggregator, ColumnAggregator)


def aggregate_across(
    ranks: Ranks, local: Jacobian, aggregator: AnyAggregator, scale: float
) -> Update:
    """Return on every rank what `aggregate` would return for the whole Jacobian."""
    if _needs_everything(aggregator):
        matrix = _summed(local.matrix(), ranks).div_(ranks.size)
        gramian = Jacobian.of_matrix(matrix).gramian() / scale**2 if ranks.reporting else None
        with first_ranks_randomness(ranks, local.device):
            vector, weights = from_matrix(aggregator, matrix, scale)
        dist.broadcast(vector, group=ranks.group, group_src=0)
        return Update(local.split(vector), weights, gramian)

    width = sum(local.widths())
    ours, matrix = _trade_rows_for_columns(ranks, local, width)
    shard, gramian, weights = Jacobian.of_matrix(matrix), None, None
    if ranks.reporting or not isinstance(aggregator, ColumnAggregator):
        gramian = _summed(shard.gramian(), ranks) / scale**2
    vector = matrix.new_zeros(width)
    with first_ranks_randomness(ranks, local.device):
        if isinstance(aggregator, ColumnAggregator):
            vector[ours] = aggregator.columns(matrix.div_(scale), ours.start, width) * scale
        else:
            assert gramian is not None
            weights = from_gramian(aggregator, gramian).contiguous()
            dist.broadcast(weights, group=ranks.group, group_src=0)  # equal to the last bit
            vector[ours] = shard.combine(weights, skip_unweighted=discards_rows(aggregator))[0]
    return Update(local.split(_summed(vector, ranks)), weights, gramian)


def _trade_rows_for_columns(ranks: Ranks, local: Jacobian, width: int) -> tuple[slice, Tensor]:
    """Return this rank's columns of the whole Jacobian, as many elements as its rows had."""
    total = sum(ranks.counts)
    bounds = [0, *(width * rows // total for rows in accumulate(ranks.counts))]
    shares = [stop - start for start, stop in pairwise(bounds)]
    share = shares[ranks.rank]

    sent = torch.empty(local.m * width, dtype=at_least_float32(local.dtype), device=local.device)
    sizes = [local.m * columns for columns in shares]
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


def reduce_gradients(ranks: Ranks, gradients: Sequence[Tensor]) -> None:
    """Replace each gradient by its mean over the ranks, or with sharded rows by its sum."""
    for gradient in gradients:
        total = _summed(gradient.to(at_least_float32(gradient.dtype)).contiguous(), ranks)
        gradient.copy_(total / ranks.size if ranks.mode == "shared" else total)


def _summed(tensor: Tensor, ranks: Ranks) -> Tensor:
    dist.all_reduce(tensor, group=ranks.group)
    return tensor

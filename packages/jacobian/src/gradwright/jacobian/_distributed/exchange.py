"""Aggregating a Jacobian that is spread over ranks.

Where the parameters are replicated, the ranks trade their rows for columns, a bucket at a time. A
rank that holds some columns of every row can compute its term of the Gramian. Once the weights are
known, each rank combines its own rows, and the results are summed.

Whatever can fail on one rank alone, an allocation or the aggregator, runs `together`, so that no
rank is left waiting in the next collective.
"""

from collections.abc import Iterable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from .._linalg.matrix import Jacobian, laid_out_like
from .._linalg.memory import require_gramian_room, require_room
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
from .columns import Columns
from .layout import Holding
from .ranks import Ranks

BUCKET_BYTES = 2**24
"""The most that one collective carries. The exchange holds a few buffers of this size."""


def check_aggregator(aggregator: AnyAggregator, ranks: Ranks, *, at_features: bool) -> None:
    if (at_features or ranks.mode == "sharded") and _needs_everything(aggregator):
        setting = "`at` and a `group`" if at_features else 'rows="sharded"'
        raise TypeError(
            f"With {setting} no rank holds the whole Jacobian, so `aggregator` must have "
            "`.weights(G)` or be a ColumnAggregator, with no forward hooks and no `forward` of its "
            f"own, but is {aggregator!r}."
        )


def _needs_everything(aggregator: AnyAggregator) -> bool:
    return needs(aggregator) is Needs.MATRIX and not works_by_column(aggregator)


def aggregate_across(
    ranks: Ranks, local: Jacobian, aggregator: AnyAggregator, scale: float, *, combine: bool = True
) -> Update:
    """Return on every rank what `aggregate` would, for inputs that all ranks have copies of."""
    if _needs_everything(aggregator):
        return _by_mean_matrix(ranks, local, aggregator, scale)
    if isinstance(aggregator, ColumnAggregator):
        return _by_columns(ranks, local, aggregator, scale)
    with ranks.together():
        products = _Products(ranks, aggregator, local.device)
        # A sharded row's norm is known where the row is, so then the rows stay there.
        if stay := ranks.mode == "sharded" and products.norms_only:
            products.add(local, ranks.holding)
    if not stay:
        for _, matrix in _trade(ranks, local):
            with ranks.together():
                products.add(Jacobian.of_matrix(matrix))
    weights, gramian = products.weigh(scale)
    gradients = _combined(ranks, local, weights, discards_rows(aggregator)) if combine else []
    return Update(gradients, weights, gramian)


def aggregate_apart(
    ranks: Ranks,
    local: Jacobian,
    holding: Holding | None,
    aggregator: AnyAggregator,
    scale: float,
    *,
    combine: bool = True,
) -> Update:
    """As `aggregate_across`, where each rank has columns of its own: its shards, or its features.

    Without `holding`, `local` has all rows. The gradients are those of this rank's columns.
    """
    with ranks.together():
        products = _Products(ranks, aggregator, local.device)
        if ranks.reporting or not works_by_column(aggregator):
            products.add(local, holding)
    if isinstance(aggregator, ColumnAggregator):
        widths = ranks.gather_json(sum(local.widths()))
        with ranks.one_random_stream(), ranks.together():
            matrix = local.matrix() if holding is None else holding.spread(local.matrix())
            vector = aggregator.columns(matrix.div_(scale), sum(widths[: ranks.rank]), sum(widths))
            gradients = local.split(vector * scale)
        return Update(gradients, None, products.gramian(scale) if ranks.reporting else None)
    weights, gramian = products.weigh(scale)
    with ranks.together():
        own = weights if holding is None else holding.weights(weights)
        skip = discards_rows(aggregator)
        gradients = local.combine(own, skip_unweighted=skip) if combine else []
    return Update(gradients, weights, gramian)


class _Products:
    """This rank's term of the Gramian, or of its diagonal alone if that is enough."""

    def __init__(self, ranks: Ranks, aggregator: AnyAggregator, device: torch.device) -> None:
        self._ranks, self._aggregator, m = ranks, aggregator, ranks.layout.m
        self.norms_only = needs(aggregator) is not Needs.GRAMIAN and not ranks.reporting
        if not self.norms_only:
            require_gramian_room(m, torch.float64, device)
        self._total = torch.zeros((m,) * (2 - self.norms_only), dtype=torch.float64, device=device)

    def add(self, jacobian: Jacobian, holding: Holding | None = None) -> None:
        if jacobian.m:
            term = jacobian.squared_norms() if self.norms_only else jacobian.gramian()
            self._total += term if holding is None else holding.spread_products(term)

    def gramian(self, scale: float) -> Tensor:
        return _summed(self._total, self._ranks).div_(scale**2)

    def weigh(self, scale: float) -> tuple[Tensor, Tensor | None]:
        """Return the weights, and the Gramian if there is one."""
        total = self.gramian(scale)
        return weigh(self._ranks, self._aggregator, total), None if self.norms_only else total


def weigh(ranks: Ranks, aggregator: AnyAggregator, products: Tensor) -> Tensor:
    """Return the first rank's weights, for the whole Gramian or for its diagonal."""
    with ranks.one_random_stream(), ranks.together():
        if products.ndim == 1:
            weights = from_norms(aggregator, products.sqrt())
        else:
            weights = from_gramian(aggregator, products)
        weights = weights.clone(memory_format=torch.contiguous_format)
    return _first_ranks(weights, ranks)


def _trade(ranks: Ranks, local: Jacobian) -> Iterator[tuple[int, Tensor]]:
    """Yield, bucket by bucket, where this rank's columns start and all rows of those columns."""
    layout, size, dtype = ranks.layout, ranks.size, at_least_float32(local.dtype)
    with ranks.together():
        columns, counts = Columns(local), [len(holding.places) for holding in layout.holdings]
        share = max(1, BUCKET_BYTES // (dtype.itemsize * size * max(counts)))
        share = min(share, max(1, -(-columns.count // size)))
        sent = torch.empty(size * local.m, share, dtype=dtype, device=local.device)
        received, matrix = sent.new_empty(sum(counts), share), sent.new_empty(layout.m, share)
        formed = sent.new_empty(local.m, size * share)
        parts = list(zip(layout.holdings, received.split(counts), strict=True))
        places = [torch.tensor(h.places, dtype=torch.int64, device=sent.device) for h, _ in parts]
        shares = layout.shares.to(sent)[:, None]
    for first in range(0, columns.count, size * share):
        with ranks.together():
            columns.write(formed, first)
            sent.view(size, local.m, share).copy_(formed.view(local.m, size, share).transpose(0, 1))
        dist.all_to_all_single(received, sent, counts, [local.m] * size, group=ranks.group)
        matrix.zero_()
        for rows, (_, part) in zip(places, parts, strict=True):
            matrix.index_add_(0, rows, part)
        start = min(first + ranks.rank * share, columns.count)
        yield start, matrix.mul_(shares)[:, : columns.count - start]


def _combined(ranks: Ranks, local: Jacobian, weights: Tensor, skip: bool) -> list[Tensor]:
    """Return `weights @ J`, from each rank's own rows and their factors."""
    gradients: list[Tensor] = []
    for bucket in _in_buckets(local.inputs):
        with ranks.together():
            # The ranks' terms may cancel, so they are not rounded to a parameter's half precision.
            precise = list(map(_stand_in, bucket))
            rows = {at: local.blocks.get(len(gradients) + at) for at in range(len(bucket))}
            blocks = {at: block for at, block in rows.items() if block and local.m}
            own = ranks.holding.weights(weights)
            terms = Jacobian(local.m, precise, blocks).combine(own, skip_unweighted=skip)
        sum_over_ranks(ranks, terms)
        with ranks.together():
            gradients += map(laid_out_like, bucket, terms)
    return gradients


def _stand_in(tensor: Tensor) -> Tensor:
    """Return a tensor of this shape in float32 at least, without a copy of the values."""
    dtype = at_least_float32(tensor.dtype)
    return tensor if dtype == tensor.dtype else tensor.new_empty((), dtype=dtype).expand_as(tensor)


def _by_columns(
    ranks: Ranks, local: Jacobian, aggregator: ColumnAggregator, scale: float
) -> Update:
    with ranks.together():
        products, columns = _Products(ranks, aggregator, local.device), Columns(local)
        gradients = [tensor.new_zeros(tensor.shape) for tensor in local.inputs]
        flat = [(torch.view_as_real(g) if g.is_complex() else g).view(-1) for g in gradients]
    with ranks.one_random_stream():
        stream = torch.get_rng_state()
        for start, matrix in _trade(ranks, local):
            with ranks.together():
                if ranks.reporting:
                    products.add(Jacobian.of_matrix(matrix))
                torch.set_rng_state(stream)  # Each bucket is a shard of one and the same call.
                vector = aggregator.columns(matrix.div_(scale), start, columns.count) * scale
                for at, own, place in columns.spans(start, start + len(vector)):
                    flat[at][own] = vector[place]
    sum_over_ranks(ranks, gradients)
    with ranks.together():
        del flat
        for at, tensor in enumerate(local.inputs):
            gradients[at] = laid_out_like(tensor, gradients[at])
    return Update(gradients, None, products.gramian(scale) if ranks.reporting else None)


def _by_mean_matrix(
    ranks: Ranks, local: Jacobian, aggregator: AnyAggregator, scale: float
) -> Update:
    with ranks.together():
        remedy = "An aggregator that has `.weights(G)` works without forming it."
        copies = 2 * at_least_float32(local.dtype).itemsize // local.dtype.itemsize
        require_room(ranks.layout.m, local.inputs, "The dense Jacobian", remedy, copies)
        matrix = ranks.holding.spread(local.matrix())
    _summed(matrix, ranks)
    with ranks.one_random_stream(), ranks.together():
        gramian = Jacobian.of_matrix(matrix).gramian() / scale**2 if ranks.reporting else None
        vector, weights = from_matrix(aggregator, matrix, scale)
        vector = vector.contiguous()
    _first_ranks(vector, ranks)
    with ranks.together():
        return Update(local.split(vector), weights, gramian)


def sum_over_ranks(ranks: Ranks, tensors: Sequence[Tensor]) -> None:
    """Replace each tensor by its sum over the ranks, taken in float32 at least."""
    kinds: dict[torch.dtype, list[Tensor]] = {}
    for tensor in tensors:
        kinds.setdefault(at_least_float32(tensor.dtype), []).extend(_pieces(tensor))
    for dtype, pieces in kinds.items():
        for bucket in _in_buckets(pieces):
            with ranks.together():
                sizes = [piece.numel() for piece in bucket]
                flat = torch.empty(sum(sizes), dtype=dtype, device=bucket[0].device)
                pairs = list(zip(bucket, flat.split(sizes), strict=True))
                for piece, part in pairs:
                    part.view(piece.shape).copy_(piece)
            _summed(flat, ranks)
            for piece, part in pairs:
                piece.copy_(part.view(piece.shape))


def _size(tensor: Tensor) -> int:
    return tensor.numel() * at_least_float32(tensor.dtype).itemsize


def _pieces(tensor: Tensor) -> list[Tensor]:
    """Return views that cover `tensor`, none larger than a bucket."""
    if _size(tensor) <= BUCKET_BYTES or not tensor.ndim:
        return [tensor]
    if count := BUCKET_BYTES // _size(tensor[0]):
        return list(torch.split(tensor, count))
    return [piece for part in tensor for piece in _pieces(part)]


def _in_buckets(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Yield runs of tensors that fit in a bucket. A larger one goes alone."""
    bucket, filled = list[Tensor](), 0
    for tensor in tensors:
        if bucket and filled + _size(tensor) > BUCKET_BYTES:
            yield bucket
            bucket, filled = [], 0
        bucket.append(tensor)
        filled += _size(tensor)
    if bucket:
        yield bucket


def _summed(tensor: Tensor, ranks: Ranks) -> Tensor:
    dist.all_reduce(tensor, group=ranks.group)
    return tensor


def _first_ranks(tensor: Tensor, ranks: Ranks) -> Tensor:
    """Overwrite with the first rank's value: a last bit of difference would let replicas drift."""
    dist.broadcast(tensor, group=ranks.group, group_src=0)
    return tensor

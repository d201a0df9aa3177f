"""Aggregating a Jacobian that is spread over ranks.

Where the parameters are replicated, the ranks trade their rows for columns, a bucket at a time. A
rank that holds some columns of every row can compute its term of the Gramian. Once the weights are
known, each rank combines its own rows, and the results are summed.

Whatever can fail on one rank alone, an allocation or the aggregator, runs `together`, so that no
rank is left waiting in the next collective. Within a run of buckets they agree only at its end.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor

from .._compute.streamed import Reduce, StreamedJacobian
from .._linalg.matrix import Jacobian, laid_out_like
from .._linalg.memory import require_gramian_room, require_room
from .._linalg.precision import at_least_float32
from .._linalg.rows import Rows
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
from .ranks import Attempt, Ranks

BUCKET_BYTES = 2**24
"""The most that one collective carries. The exchange holds a few buffers of this size."""

_TRADING = -1  # the place at which ranks meet to trade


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
    ranks: Ranks,
    local: Jacobian | StreamedJacobian,
    aggregator: AnyAggregator,
    scale: float,
    *,
    combine: bool = True,
) -> Update:
    """Return on every rank what `aggregate` would, for inputs that all ranks have copies of."""
    if needs(aggregator) is Needs.MATRIX:
        assert isinstance(local, Jacobian)
        if works_by_column(aggregator):
            return _by_columns(ranks, local, cast(ColumnAggregator, aggregator), scale)
        return _by_mean_matrix(ranks, local, aggregator, scale)
    with ranks.together():
        products = Products(ranks, aggregator, local.device)
        if products.rows_stay:
            products.add(local, ranks.holding)
    if not products.rows_stay:
        _trade_all(ranks, local, products)
    weights, gramian = products.weigh(scale)
    gradients = _combined(ranks, local, weights, discards_rows(aggregator)) if combine else []
    return Update(gradients, weights, gramian)


class Trader:
    """Adds rows to `Products` while the ranks' passes produce them, in whatever order each does.

    Attributes:
        is_void: Whether this rank has taken back rows that had been traded.
    """

    def __init__(self, ranks: Ranks, like: Jacobian, products: "Products") -> None:
        """`like` has this rank's number of rows, and the inputs."""
        self._ranks, self._like, self._products = ranks, like, products
        self._waiting: dict[int, Rows] = {}
        self._ready, self._traded = set[int](), set[int]()
        self.is_void = False

    def forget(self) -> None:
        self.is_void |= bool(self._traded)
        self._waiting.clear()
        self._ready.clear()

    def add(self, blocks: Mapping[int, Rows]) -> None:
        self._waiting.update((at, rows) for at, rows in blocks.items() if at not in self._traded)
        self._ready.update(blocks)

    def trade(self, *, is_done: bool = False) -> bool:
        """Trade the inputs that are ready on all ranks. Return whether all ranks are done.

        All ranks call it equally often. On a rank that `is_done`, inputs without rows have zeros.
        """
        ranks, count = self._ranks, len(self._like.inputs)
        ranks.meet(_TRADING)
        missing = [not is_done and at not in self._ready for at in range(count)]
        *missing, is_early = ranks.any([*missing, not is_done])
        if chosen := [at for at in range(count) if not missing[at] and at not in self._traded]:
            self._traded.update(chosen)
            rows = enumerate(self._waiting.pop(at, None) for at in chosen)
            inputs = [self._like.inputs[at] for at in chosen]
            local = Jacobian(self._like.m, inputs, {at: block for at, block in rows if block})
            _trade(ranks, local, lambda _, matrix: self._products.add(Jacobian.of_matrix(matrix)))
        return not is_early


def _trade_all(ranks: Ranks, local: Jacobian | StreamedJacobian, products: "Products") -> None:
    """Trade all rows. A rank that cannot keep its own trades them in the middle of its pass."""
    trader = Trader(ranks, Jacobian(local.m, local.inputs, {}), products)

    def reduce(batch: Jacobian, is_kept: bool) -> None:
        trader.add(batch.blocks)
        if not is_kept:
            trader.trade()

    def start() -> Reduce:
        trader.forget()
        return reduce

    with ranks.together():
        if isinstance(local, Jacobian):
            trader.add(local.blocks)
        else:
            local.feed(start)
        while not trader.trade(is_done=True):
            pass
    if ranks.any([trader.is_void])[0]:  # Each rank now knows which way holds, so this ends.
        products.clear()
        _trade_all(ranks, local, products)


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
        products = Products(ranks, aggregator, local.device)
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


class Products:
    """This rank's term of the Gramian, or of its diagonal alone if that is enough.

    Attributes:
        rows_stay: Whether no rows need be traded: a sharded row's norm is known where the row is.
    """

    def __init__(self, ranks: Ranks, aggregator: AnyAggregator, device: torch.device) -> None:
        self._ranks, self._aggregator, m = ranks, aggregator, ranks.layout.m
        self.norms_only = needs(aggregator) is not Needs.GRAMIAN and not ranks.reporting
        self.rows_stay = self.norms_only and ranks.mode == "sharded"
        if not self.norms_only:
            require_gramian_room(m, torch.float64, device)
        self._total = torch.zeros((m,) * (2 - self.norms_only), dtype=torch.float64, device=device)

    def clear(self) -> None:
        self._total.zero_()

    def add(self, jacobian: Jacobian | StreamedJacobian, holding: Holding | None = None) -> None:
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


def _trade(ranks: Ranks, local: Jacobian, take: Callable[[int, Tensor], object]) -> None:
    """Give `take`, bucket by bucket, where this rank's columns start and all rows of those."""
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

    def pack(first: int) -> None:
        columns.write(formed, first)
        sent.view(size, local.m, share).copy_(formed.view(local.m, size, share).transpose(0, 1))

    def unpack(first: int) -> None:
        matrix.zero_()
        for rows, (_, part) in zip(places, parts, strict=True):
            matrix.index_add_(0, rows, part)
        start = min(first + ranks.rank * share, columns.count)
        take(start, matrix.mul_(shares)[:, : columns.count - start])

    with ranks.together_at_the_end() as attempt:
        for first in range(0, columns.count, size * share):
            attempt(pack, first)
            dist.all_to_all_single(received, sent, counts, [local.m] * size, group=ranks.group)
            attempt(unpack, first)


def _combined(
    ranks: Ranks, local: Jacobian | StreamedJacobian, weights: Tensor, skip: bool
) -> list[Tensor]:
    """Return `weights @ J`, from each rank's own rows and their factors, or its second pass."""
    kept = local if isinstance(local, Jacobian) else local.kept
    with ranks.together():
        own = ranks.holding.weights(weights)
        found = [] if kept is not None else local.combine(own, skip_unweighted=skip)
        buffers = _buffers(local.inputs)
    gradients: list[Tensor] = []

    def form(bucket: list[Tensor], terms: list[Tensor]) -> None:
        places = range(len(gradients), len(gradients) + len(bucket))
        if kept is None:
            terms += (found[at] for at in places)
            return
        rows = enumerate(map(kept.blocks.get, places))
        # The ranks' terms may cancel, so they are not rounded to a parameter's half precision.
        precise = Jacobian(
            local.m, list(map(_stand_in, bucket)), {at: x for at, x in rows if x and local.m}
        )
        terms += precise.combine(own, skip_unweighted=skip)

    with ranks.together_at_the_end() as attempt:
        for bucket in _in_buckets(local.inputs):
            terms: list[Tensor] = []
            attempt(form, bucket, terms)
            _add_up(ranks, terms or bucket, buffers, attempt)
            attempt(gradients.extend, map(laid_out_like, bucket, terms))
    return gradients


def _stand_in(tensor: Tensor) -> Tensor:
    """Return a tensor of this shape in float32 at least, without a copy of the values."""
    dtype = at_least_float32(tensor.dtype)
    return tensor if dtype == tensor.dtype else tensor.new_empty((), dtype=dtype).expand_as(tensor)


def _by_columns(
    ranks: Ranks, local: Jacobian, aggregator: ColumnAggregator, scale: float
) -> Update:
    with ranks.together():
        products, columns = Products(ranks, aggregator, local.device), Columns(local)
        gradients = [tensor.new_zeros(tensor.shape) for tensor in local.inputs]
        flat = [(torch.view_as_real(g) if g.is_complex() else g).view(-1) for g in gradients]

    def take(start: int, matrix: Tensor) -> None:
        if ranks.reporting:
            products.add(Jacobian.of_matrix(matrix))
        torch.set_rng_state(stream)  # Each bucket is a shard of one and the same call.
        vector = aggregator.columns(matrix.div_(scale), start, columns.count) * scale
        for at, own, place in columns.spans(start, start + len(vector)):
            flat[at][own] = vector[place]

    with ranks.one_random_stream():
        stream = torch.get_rng_state()
        _trade(ranks, local, take)
    sum_over_ranks(ranks, gradients)
    with ranks.together():
        flat.clear()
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
    with ranks.together():
        buffers = _buffers(tensors)
    with ranks.together_at_the_end() as attempt:
        _add_up(ranks, tensors, buffers, attempt)


def _buffers(tensors: Sequence[Tensor]) -> dict[torch.dtype, Tensor]:
    """Return room for one bucket in each dtype that sums are taken in."""
    sizes: Counter[torch.dtype] = Counter()
    for tensor in tensors:
        sizes[at_least_float32(tensor.dtype)] += tensor.numel()
    return {
        dtype: tensors[0].new_empty(min(size, max(1, BUCKET_BYTES // dtype.itemsize)), dtype=dtype)
        for dtype, size in sizes.items()
    }


def _add_up(
    ranks: Ranks, tensors: Sequence[Tensor], buffers: dict[torch.dtype, Tensor], attempt: Attempt
) -> None:
    """Do as `sum_over_ranks`. Once an `attempt` has failed, only the shapes of `tensors` count."""
    for dtype, buffer in buffers.items():
        own = (tensor for tensor in tensors if at_least_float32(tensor.dtype) == dtype)
        for bucket in _in_buckets(piece for tensor in own for piece in _pieces(tensor)):
            flat = buffer[: sum(sizes := [piece.numel() for piece in bucket])]
            parts = [x.view(y.shape) for x, y in zip(flat.split(sizes), bucket, strict=True)]
            attempt(_copy, parts, bucket)
            _summed(flat, ranks)
            attempt(_copy, bucket, parts)


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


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

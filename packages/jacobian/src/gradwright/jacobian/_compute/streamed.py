"""A Jacobian that is reduced while the pass is at each layer, and kept only if there is room."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._linalg.inner import Arithmetic, InnerProducts, with_care
from .._linalg.matrix import Jacobian, laid_out_like
from .._linalg.memory import require_bytes
from .._linalg.products import any_true, piece_size
from .._linalg.rows import DenseRows, Rows, bytes_held
from .budget import Budget, budget_for, bytes_to_keep
from .core import Differentiation, Keep
from .stream import Stream

Reduce = Callable[[Jacobian, bool], object]
"""Is given the rows of some inputs, and whether they stay alive anyway."""


class Batches:
    """The sink that hands rows on a few inputs at a time, so that small layers share their calls.

    Attributes:
        budget: If the rows never outgrow it, they all stay in `blocks`.
        reduce: What has taken batches since the pass began, if anything has.
    """

    def __init__(
        self,
        like: Jacobian,
        start: Callable[[], Reduce],
        plan: Callable[[Stream], Budget] | None = None,
    ) -> None:
        """`start` returns what takes the batches, and is called anew if the pass is."""
        self._like, self._start, self._plan = like, start, plan
        self.budget = Budget(0, 0, False)
        self._reset()

    def _reset(self) -> None:
        self.blocks: dict[int, Rows] = {}
        self.reduce: Reduce | None = None
        self._seen: set[int] = set()
        self._held = 0

    def begin(self, stream: Stream) -> bool:
        self._reset()
        if self._plan is not None:
            self.budget = self._plan(stream)
        if self.budget.kept == math.inf or len(stream.ownership.groups) > 1:
            what = f"The Jacobian has {self._like.m:,} rows and, even in factors,"
            require_bytes(bytes_to_keep(stream), self._like.device, what, "Use fewer objectives.")
        return self.budget.free

    def add(self, position: int, rows: Rows) -> None:
        self.blocks[position] = rows
        if self.budget.kept < math.inf:
            self._held += bytes_held([rows], self._seen)
            is_keeping = self._plan is not None and self.reduce is None
            if self._held > (self.budget.kept if is_keeping else piece_size(rows.device) // 4):
                self.flush()

    def flush(self) -> Reduce:
        self.reduce = self.reduce or self._start()
        blocks, self.blocks, self._held = self.blocks, {}, 0
        self._seen.clear()
        self.reduce(Jacobian(self._like.m, self._like.inputs, blocks), False)
        return self.reduce


class _Visit(NamedTuple):
    """The sink that keeps nothing."""

    visit: Callable[[int, slice, Rows], object]
    reset: Callable[[], object]

    def begin(self, stream: Stream) -> bool:
        self.reset()
        return False

    def add(self, position: int, rows: Rows) -> None:
        self.visit(position, slice(None), rows)


def visit_rows(
    work: Differentiation,
    visit: Callable[[int, slice, Rows], object],
    reset: Callable[[], object],
    *,
    whole: bool = False,
) -> None:
    """Call `visit(position, which rows, rows)` for each input, as the passes come to it.

    Dense rows come a few at a time, unless they are wanted `whole`. `reset` voids earlier visits.
    """
    work.stream(_Visit(visit, reset))
    if work.fast is None:
        reset()
    if whole:
        for at, rows in work.dense_rows().items():
            visit(at, slice(None), rows)
        return
    for chosen, parts in work.dense_chunks():
        for at, part in zip(work.remaining, parts, strict=True):
            if part is not None:
                visit(at, chosen, DenseRows(part))


class StreamedJacobian:
    """Offers what `Jacobian` does for an aggregation: inner products, and then a weighted sum.

    Use it inside `differentiating`.

    Attributes:
        kept: All rows, once a pass has had room for them.
    """

    def __init__(
        self,
        work: Differentiation,
        *,
        combines: bool = False,
        max_memory: float | None = None,
        may_free: bool = False,
        overflows: Callable[[], bool] = lambda: False,
    ) -> None:
        """Set up the Jacobian. No pass is run yet.

        Args:
            work: Its rows.
            combines: Whether `combine` will follow. If not, nothing is kept.
            max_memory: The bytes that may be kept for it; by default as the budget allows.
            may_free: Whether the graph is of no use afterwards.
            overflows: Is asked before any dense rows are. If it says so, all rows count as NaN.
        """
        self._work, self._like = work, Jacobian(work.objectives.count, work.request.inputs, {})
        self.m, self.inputs = self._like.m, self._like.inputs
        self.device, self.dtype = self._like.device, self._like.dtype
        self._combines, self._max_memory, self._may_free = combines, max_memory, may_free
        self._overflows = overflows
        self.kept: Jacobian | None = None
        self._dense: dict[int, Rows] | None = None

    def _plan(self, stream: Stream) -> Budget:
        served = stream.ownership.cuts.keys() >= self._work.edges.keys()
        return budget_for(stream, self._max_memory, self._may_free and served)

    def whole(self) -> Jacobian:
        """Return the Jacobian with all its rows kept."""
        self._work.stream(keep := Keep())
        self._keep(keep.blocks, 0)
        assert self.kept is not None
        return self.kept

    def _keep(self, blocks: dict[int, Rows], room_for_rows: float) -> None:
        if self._overflows():
            self.kept = Jacobian.not_finite(self.m, self.inputs)
            return
        self.kept = Jacobian(self.m, self.inputs, blocks)
        if room_for_rows:
            self.kept.form_nearly_dense_rows(room_for_rows)
        blocks.update(self._work.dense_rows(side_by_side=True))

    def feed(
        self, start: Callable[[], Reduce], *, forms_rows: bool = False, dense: bool = True
    ) -> None:
        """Hand all rows to what `start` returns, and keep them if there is room.

        Args:
            start: If it is called again, what its earlier result has been given is void.
            forms_rows: Whether rows that are little larger than their factors are to be formed
                once, for both the inner products and the update.
            dense: Whether to include the rows that take a pass each.
        """
        if self.kept is None:
            is_first = self._dense is None
            sink = Batches(self._like, start, self._plan if self._combines and is_first else None)
            self._work.stream(sink)
            if self._combines and is_first and sink.reduce is None:
                self._keep(sink.blocks, sink.budget.afterwards if forms_rows else 0)
            elif is_first and self._overflows():
                self.kept = Jacobian.not_finite(self.m, self.inputs)
            else:
                reduce = sink.flush()
                self._dense = self._dense or (
                    self._work.dense_rows(side_by_side=True) if dense else {}
                )
                reduce(Jacobian(self.m, self.inputs, self._dense), True)
                return
        assert self.kept is not None
        start()(self.kept, True)

    def gramian(self, dtype: torch.dtype = torch.float64) -> Tensor:
        return self.inner_products(dtype).result()

    def squared_norms(self) -> Tensor:
        return self.inner_products(None).result()

    def inner_products(self, dtype: torch.dtype | None, *, to_host: bool = False) -> InnerProducts:
        # Without an update to follow, a row that takes a pass is dropped as soon as it is measured.
        by_chunk = dtype is None and not self._combines

        def attempt(arithmetic: Arithmetic) -> InnerProducts:
            made: list[InnerProducts] = []

            def start() -> Reduce:
                made[:] = [InnerProducts(self.m, self.device, dtype, arithmetic, to_host=to_host)]
                return lambda batch, kept: made[0].add(batch.joined_blocks(), kept=kept)

            self.feed(start, forms_rows=True, dense=not by_chunk)
            return made.pop()

        products = with_care(self.dtype, attempt)
        if by_chunk and self.kept is None:
            inputs = [self.inputs[at] for at in self._work.remaining]
            for rows, parts in self._work.dense_chunks():
                blocks: dict[int, Rows] = {
                    at: DenseRows(part) for at, part in enumerate(parts) if part is not None
                }
                chunk = Jacobian(rows.stop - rows.start, inputs, blocks)
                products.add_squares(rows, chunk.squared_norms())
        return products

    def combine(self, weights: Tensor, *, skip_unweighted: bool = False) -> list[Tensor]:
        """Return `weights @ J` for each input, once. Inner products must have been taken."""
        work, fast = self._work, self._work.fast
        if self.kept is not None:
            return self.kept.combine(weights, skip_unweighted=skip_unweighted, consume=True)
        dense = Jacobian(self.m, self.inputs, self._dense or {})
        found = dense.combined(weights, skip_unweighted=skip_unweighted, consume=True)
        if fast is None or not fast.paths:
            pass
        elif skip_unweighted or fast.runs_user_code():
            # The user's code need not be linear, and 0 times a row need not be 0.

            def start() -> Reduce:
                return lambda batch, _: found.update(
                    batch.combined(weights, skip_unweighted=skip_unweighted)
                )

            work.stream(sink := Batches(self._like, start))
            sink.flush()
        else:
            edges = [work.edges[at] for at in fast.paths]
            is_last = fast.serves_others() and not (work.remaining or work.request.graph.retaining)
            parts = work.weighted(weights, edges, last=is_last, free=is_last and self._may_free)
            found |= own_gradients(self.inputs, dict(zip(fast.paths, parts, strict=True)))
        return [
            found[at] if at in found else torch.zeros_like(x) for at, x in enumerate(self.inputs)
        ]


def own_gradients(tensors: Sequence[Tensor], parts: dict[int, Tensor | None]) -> dict[int, Tensor]:
    """Return what a pass has sent to `tensors`, dense, and each in memory of its own."""
    found, storages = {}, set()
    for at, part in parts.items():
        if part is not None:
            gradient = laid_out_like(tensors[at], part.to_dense())
            # Tensors that are added to each other can be handed one and the same gradient.
            is_shared = (memory := gradient.untyped_storage().data_ptr()) in storages
            found[at] = gradient.clone() if is_shared else gradient
            storages.add(memory)
    return found


def finish_as_backward(
    work: Differentiation, weights: Tensor | None
) -> list[tuple[Tensor, Tensor]]:
    """Do the rest of what `.backward()` on the weighted loss would have done.

    That is to move the user's state once, and to return further tensors with their gradients: the
    `others`, and by default those that called `retain_grad()`. Without weights, the objectives are
    summed.
    """
    request, graph, fast = work.request, work.request.graph, work.fast
    if not work.objectives.count:
        return []
    if weights is None:
        weights = torch.ones(work.objectives.count, dtype=torch.float64, device="cpu")
    edges = [edge for edge in map(graph.edge_of, request.others) if edge is not None]
    found = fast.other_gradients(weights) if fast and edges else {}
    retaining = graph.retaining if request.all_parameters else []
    retained = graph.take_retained_grads()
    if not graph.is_freed:
        missing = [edge for edge in edges if edge[0] not in found]
        is_due = not graph.has_advanced and any_true(graph.moved)
        if missing or is_due or retaining:
            ends = [*edges, *work.edges.values()] if is_due or retaining else missing
            parts = work.weighted(weights, ends, last=is_due)
            found |= {node: part for (node, _), part in zip(ends, parts, strict=True)}
            retained = graph.take_retained_grads()
    elif fast is not None:  # They came to light in the one pass, which was not weighted.
        places = zip(map(graph.edge_of, retaining), retained, strict=False)
        retained = [
            None if g is None or not e else fast.weighted(0, e, g, weights) for e, g in places
        ]
    tensors = [*(graph.leaf(node) for node, _ in edges), *retaining]
    gradients = dict(
        enumerate([*(found.get(node) for node, _ in edges), *retained[: len(retaining)]])
    )
    return [(tensors[at], each) for at, each in own_gradients(tensors, gradients).items()]

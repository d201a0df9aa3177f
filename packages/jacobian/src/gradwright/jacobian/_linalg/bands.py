"""Rows that are held in several forms, each for some of the objectives."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations

import torch
from torch import Tensor

from .cross import add_cross
from .products import indices_on, mirror_lower_triangle
from .rows import Rows


class BandedRows:
    """One long sequence among short ones has a band of its own, and so pads none of them.

    Attributes:
        parts: The objectives of each band, on the CPU, and their rows. The other rows are zero.
    """

    def __init__(self, m: int, parts: Sequence[tuple[Tensor, Rows]]) -> None:
        self.m, self.parts, self.device = m, parts, parts[0][1].device

    def __getitem__(self, rows: slice | Tensor) -> "BandedRows":
        chosen = torch.arange(self.m, device="cpu")[rows if isinstance(rows, slice) else rows.cpu()]
        parts = []
        for members, part in self.parts:
            places = chosen.new_full((self.m,), -1)
            places[members] = torch.arange(len(members), device="cpu")
            own = (places[chosen] >= 0).nonzero()[:, 0]
            parts.append((own, part[indices_on(self.device, places[chosen[own]])]))
        return BandedRows(len(chosen), [p for p in parts if len(p[0])] or parts[:1])

    def tensors(self) -> Iterator[Tensor]:
        for _, part in self.parts:
            yield from part.tensors()

    def nonzero(self) -> Tensor:
        return self._placed(lambda part, _: part.nonzero())

    def dense(self) -> Tensor:
        return self._placed(lambda part, _: part.dense())

    def add_gramian(self, total: Tensor, dtype: torch.dtype, term_squares: Tensor | None) -> None:
        bands = [(indices_on(total.device, members), part) for members, part in self.parts]
        for members, part in bands:
            own = total.new_zeros(len(members), len(members))
            with _squares_of(term_squares, members) as squares:
                part.add_gramian(own, dtype, squares)
            total[members[:, None], members] += mirror_lower_triangle(own)
        for (ours, a), (theirs, b) in combinations(bands, 2):
            crossed = total.new_zeros(len(ours), len(theirs))
            add_cross(crossed, a, b, dtype, cancels=term_squares is None)
            total[ours[:, None], theirs] += crossed
            total[theirs[:, None], ours] += crossed.T

    def squared_norms(self, dtype: torch.dtype, term_squares: Tensor | None) -> Tensor:
        def of_band(part: Rows, members: Tensor) -> Tensor:
            with _squares_of(term_squares, members) as squares:
                return part.squared_norms(dtype, squares)

        return self._placed(of_band)

    def combine(self, weights: Tensor) -> Tensor:
        first, *others = (
            part.combine(weights[indices_on(weights.device, members)])
            for members, part in self.parts
        )
        return sum(others, first)

    def along(self, vectors: Tensor, dtype: torch.dtype) -> Tensor:
        return self._placed(lambda part, _: part.along(vectors, dtype))

    def _placed(self, values_of: Callable[[Rows, Tensor], Tensor]) -> Tensor:
        whole = None
        for members, part in self.parts:
            values = values_of(part, members := indices_on(self.device, members))
            whole = values.new_zeros(self.m, *values.shape[1:]) if whole is None else whole
            whole[members] = values.to(whole)
        assert whole is not None
        return whole


@contextlib.contextmanager
def _squares_of(term_squares: Tensor | None, members: Tensor) -> Iterator[Tensor | None]:
    """Yield a band's own `term_squares`, and then add it to that of all rows."""
    own = None if term_squares is None else term_squares.new_zeros(len(members))
    yield own
    if term_squares is not None and own is not None:
        term_squares.index_add_(0, members.to(own.device), own)

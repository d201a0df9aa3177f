"""The derivatives that travel with a tensor, held densely or by the coordinates it depends on."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor


class NotCoveredError(Exception):
    """A rule does not apply, and the next more general way must be taken."""


class Jet(NamedTuple):
    """The derivatives of a tensor of shape `S`. All points move along a coordinate together.

    Attributes:
        slopes: `[slots, *S]`, first derivatives.
        laplacian: `S`, the sum of the second derivatives; None for zeros.
        columns: The coordinate of each slope, with size 1 where it does not vary.
            The slots of one element name different coordinates, or -1 with a slope of zero.
            None if there is one slot for each coordinate, in order.
        width: The number of coordinates.
    """

    slopes: Tensor
    laplacian: Tensor | None
    columns: Tensor | None
    width: int

    @property
    def shape(self) -> torch.Size:
        return self.slopes.shape[1:]

    @property
    def ndim(self) -> int:
        return self.slopes.ndim - 1

    def map(self, linear: Callable[[Tensor], Tensor]) -> "Jet":
        """Apply a linear function that combines only elements with the same columns."""
        laplacian = None if self.laplacian is None else linear(self.laplacian)
        return Jet(linear(self.slopes), laplacian, self.columns, self.width)

    def moved(self, move: Callable[[Tensor], Tensor]) -> "Jet":
        """Apply a function that picks or rearranges elements, and counts dims from the end."""
        if self.columns is None:
            return self.map(move)
        return self.map(move)._replace(columns=compact(move(self.columns.expand_as(self.slopes))))

    def lifted(self, ndim: int) -> "Jet":
        """With leading dims of size 1, as broadcasting would add them."""
        if ndim == self.ndim:
            return self
        index = (slice(None), *[None] * (ndim - self.ndim))
        columns = None if self.columns is None else self.columns[index]
        return self._replace(slopes=self.slopes[index], columns=columns)

    def curved(self, term: Tensor) -> "Jet":
        """With `term` added to the Laplacian."""
        return self._replace(laplacian=plus(self.laplacian, term))

    def fitted(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> "Jet":
        """Broadcast and converted, to go with a tensor of this kind."""

        def fit(t: Tensor, *sizes: int) -> Tensor:
            t = (t if dtype.is_complex or not t.is_complex() else t.real).to(device, dtype)
            return t if t.shape == sizes else t.expand(sizes)

        slopes, laplacian, columns, width = self.lifted(len(shape))
        return Jet(
            fit(slopes, len(slopes), *shape),
            None if laplacian is None else fit(laplacian, *shape),
            None if columns is None else columns.to(device),
            width,
        )


def plus(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return b if a is None else a if b is None else a + b


def inner(a: Tensor, b: Tensor) -> Tensor:
    """The product of two slopes with the same columns, summed over the coordinates."""
    return (a * b).sum(0)


def compact(columns: Tensor) -> Tensor:
    """Cut each dim along which the columns do not vary to size 1."""
    columns = columns[(slice(None), *(slice(None if s else 1) for s in columns.stride()[1:]))]
    for dim in range(1, columns.ndim):
        if columns.shape[dim] > 1:
            first = columns.narrow(dim, 0, 1)
            columns = first if torch.equal(columns, first.expand_as(columns)) else columns
    return columns


def _union(columns: Tensor, width: int) -> tuple[Tensor | None, Tensor]:
    """Each element's columns without repeats, and the new slot of each old one.

    If that leaves more than half of the coordinates, the dense form is as cheap.
    """
    ordered, order = columns.sort(dim=0, descending=True)
    is_new = (ordered.diff(dim=0, prepend=ordered[:1] + 1) != 0) & (ordered >= 0)
    ranks = (is_new.cumsum(0) - 1).clamp(min=0)
    slots = int(ranks.max()) + 1
    if 2 * slots > width:
        return None, columns.clamp(min=0)
    union = columns.new_full((slots, *columns.shape[1:]), -1)
    return union.scatter_reduce(0, ranks, ordered, "amax"), ranks.scatter(0, order, ranks)


def _regrouped(jet: Jet, columns: Tensor | None, slots: Tensor) -> Jet:
    """The jet with other columns, to whose `slots` its slopes are added."""
    slopes, slots = torch.broadcast_tensors(jet.slopes, slots)
    shape = jet.width if columns is None else len(columns), *slopes.shape[1:]
    slopes = slopes.new_zeros(()).expand(shape).scatter_add(0, slots, slopes)
    return jet._replace(slopes=slopes, columns=columns)


def dense(jet: Jet) -> Jet:
    return jet if jet.columns is None else _regrouped(jet, None, jet.columns.clamp(min=0))


def aligned(*jets: Jet) -> list[Jet]:
    """The jets with as many dims, and with the same columns wherever they meet in a broadcast."""
    ndim = max(jet.ndim for jet in jets)
    lifted = [jet.lifted(ndim) for jet in jets]
    parts = [jet.columns for jet in lifted if jet.columns is not None]
    if len(parts) < len(jets):
        return list(map(dense, lifted))
    if all(part is parts[0] or torch.equal(part, parts[0]) for part in parts):
        return lifted
    shape = map(max, *(part.shape[1:] for part in parts))
    sizes = (-1, *shape)
    union, slots = _union(torch.cat([part.expand(sizes) for part in parts]), jets[0].width)
    if union is None:
        return list(map(dense, lifted))
    pieces = slots.split([len(part) for part in parts])
    return [_regrouped(jet, union, piece) for jet, piece in zip(lifted, pieces, strict=True)]


def added(*terms: Jet | None) -> Jet:
    jets = aligned(*(term for term in terms if term is not None))
    slopes = reduce(torch.add, (jet.slopes for jet in jets))
    return jets[0]._replace(slopes=slopes, laplacian=reduce(plus, (j.laplacian for j in jets)))


def _folded(tensor: Tensor, dims: Sequence[int]) -> Tensor:
    """Move `dims` into the slots, leaving them with size 1."""
    sizes = [1 if dim in dims else tensor.shape[dim] for dim in range(1 - tensor.ndim, 0)]
    return tensor.movedim(tuple(dims), tuple(range(1, len(dims) + 1))).reshape(-1, *sizes)


def varying(jet: Jet, dims: Sequence[int]) -> list[int]:
    """Those of `dims` along which the columns differ. All dims count from the end."""
    return [] if jet.columns is None else [dim for dim in dims if jet.columns.shape[dim] > 1]


def widened(jet: Jet, dims: Sequence[int]) -> Jet:
    """The jet with the same columns all along `dims`, so that an op may combine those elements."""
    if jet.columns is None or not (dims := varying(jet, dims)):
        return jet
    union, slots = _union(_folded(jet.columns, dims), jet.width)
    front = tuple(range(1, len(dims) + 1))
    slots = slots.reshape(jet.columns.movedim(tuple(dims), front).shape).movedim(front, tuple(dims))
    return _regrouped(jet, union, slots)


def summed(jet: Jet, dims: Sequence[int]) -> Jet:
    """The sum over `dims`, which stay with size 1. Nothing larger than the result is made."""
    mixed = varying(jet, dims)
    if alike := [dim for dim in dims if dim not in mixed]:
        jet = jet.map(lambda t: t.sum(alike, keepdim=True))
    if jet.columns is None or not mixed:
        return jet
    laplacian = None if jet.laplacian is None else jet.laplacian.sum(mixed, keepdim=True)
    jet_by_slot = jet._replace(slopes=_folded(jet.slopes, mixed), laplacian=laplacian)
    return _regrouped(jet_by_slot, *_union(_folded(jet.columns, mixed), jet.width))


def reshaped(jet: Jet, shape: Sequence[int]) -> Jet:
    laplacian = None if jet.laplacian is None else jet.laplacian.reshape(shape)
    slopes, columns = jet.slopes.reshape(len(jet.slopes), *shape), jet.columns
    if columns is not None:
        # A run of old dims makes a run of new ones. Only runs whose columns vary are written out.
        before, after = _boundaries(jet.shape), _boundaries(shape)
        shared = sorted({*before} & {*after})
        runs_before, runs_after = (
            [sum(boundary < end for boundary in shared) for end in ends] for ends in (before, after)
        )
        vary = {run for run, size in zip(runs_before, columns.shape[1:], strict=True) if size > 1}
        old, new = (
            [size if run in vary else 1 for run, size in zip(runs, sizes, strict=True)]
            for runs, sizes in ((runs_before, jet.shape), (runs_after, shape))
        )
        columns = compact(columns.expand(-1, *old).reshape(len(columns), *new))
    return Jet(slopes, laplacian, columns, jet.width)


def _boundaries(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[: dim + 1]) for dim in range(len(shape))]

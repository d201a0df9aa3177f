"""Rows that are put together from other rows."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .products import (
    SMALL_GRAMIAN,
    add_row_products,
    as_real_matrix,
    mirror_lower_triangle,
    piece_size,
)
from .rows import DenseRows, Rows


class Region(NamedTuple):
    """A slice of a tensor, such as an expert of a stacked weight, as a view of its memory."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    def of(self, batch: Tensor) -> Tensor:
        """Return this region of each entry of a contiguous `batch: [k, *shape]`."""
        size, stride = (len(batch), *self.size), (batch.shape[1:].numel(), *self.stride)
        return batch.as_strided(size, stride, int(batch.storage_offset()) + self.offset)


class RegionRows:
    """Rows for some regions of a tensor, which do not overlap, and zeros elsewhere."""

    def __init__(self, shape: Sequence[int], parts: dict[Region, Rows]) -> None:
        self.shape, self.parts = shape, parts
        self.device = next(iter(parts.values())).device

    def __getitem__(self, rows: slice | Tensor) -> "RegionRows":
        return RegionRows(self.shape, {region: part[rows] for region, part in self.parts.items()})

    def tensors(self) -> Iterator[Tensor]:
        for part in self.parts.values():
            yield from part.tensors()

    def nonzero(self) -> Tensor:
        return torch.stack([part.nonzero() for part in self.parts.values()]).any(0)

    def dense(self) -> Tensor:
        return self._placed(lambda part: part.dense())

    def add_gramian(self, total: Tensor, dtype: torch.dtype, term_squares: Tensor | None) -> None:
        for part in self.parts.values():
            part.add_gramian(total, dtype, term_squares)

    def squared_norms(self, dtype: torch.dtype, term_squares: Tensor | None) -> Tensor:
        squares = [part.squared_norms(dtype, term_squares) for part in self.parts.values()]
        return torch.stack(squares).sum(0)

    def combine(self, weights: Tensor) -> Tensor:
        return self._placed(lambda part: part.combine(weights)[None])[0]

    def along(self, vectors: Tensor, dtype: torch.dtype) -> Tensor:
        vectors = vectors.contiguous()
        products = [part.along(region.of(vectors), dtype) for region, part in self.parts.items()]
        return torch.stack(products).sum(0)

    def _placed(self, batch_of: Callable[[Rows], Tensor]) -> Tensor:
        whole = None
        for region, part in self.parts.items():
            batch = batch_of(part)
            whole = batch.new_zeros(len(batch), *self.shape) if whole is None else whole
            region.of(whole).copy_(batch)
        assert whole is not None
        return whole


class SharedRows:
    """`own + shares @ gradients`: each objective also depends on k scalars that all of them share.

    Attributes:
        own: The rows with those scalars held constant; None for zeros.
        shares: `[m, k]`, the derivative of each objective by each scalar.
        gradients: `[k, *input.shape]`, the gradient of each scalar.
    """

    def __init__(self, own: Rows | None, shares: Tensor, gradients: Tensor) -> None:
        self.own, self.gradients, self.device = own, gradients, gradients.device
        self.shares = shares.to(self.device)

    def __getitem__(self, rows: slice | Tensor) -> "SharedRows":
        return SharedRows(self.own and self.own[rows], self.shares[rows], self.gradients)

    def tensors(self) -> Iterator[Tensor]:
        yield from (self.gradients, *(self.own.tensors() if self.own else ()))

    def nonzero(self) -> Tensor:
        found = self.shares.any(1) & self.gradients.any()
        return found | self.own.nonzero() if self.own else found

    def dense(self) -> Tensor:
        return self._plus(self.shares, self.own.dense() if self.own else None)

    def add_gramian(self, total: Tensor, dtype: torch.dtype, term_squares: Tensor | None) -> None:
        if term_squares is None:
            # The two parts cancel. Inner products of float32 numbers are all but exact in float64.
            dtype = torch.float64
        if self.own:
            self.own.add_gramian(total, dtype, term_squares)
        shares, crossed = (part.to(total) for part in self._cross_terms(dtype, term_squares))
        total.addmm_(shares, crossed.T).addmm_(crossed, shares.T)

    def squared_norms(self, dtype: torch.dtype, term_squares: Tensor | None) -> Tensor:
        if term_squares is None:
            dtype = torch.float64
        shares, crossed = self._cross_terms(dtype, term_squares)
        squares = 2 * (shares * crossed).sum(1)
        return squares + self.own.squared_norms(dtype, term_squares) if self.own else squares

    def combine(self, weights: Tensor) -> Tensor:
        combined = weights.to(self.shares)[None] @ self.shares
        return self._plus(combined, self.own.combine(weights)[None] if self.own else None)[0]

    def along(self, vectors: Tensor, dtype: torch.dtype) -> Tensor:
        products = self.shares.to(dtype) @ DenseRows(self.gradients).along(vectors, dtype)
        return products + self.own.along(vectors, dtype) if self.own else products

    def _plus(self, shares: Tensor, own: Tensor | None) -> Tensor:
        dtype = torch.promote_types(self.gradients.dtype, shares.dtype)
        rows: Tensor = torch.tensordot(shares.to(dtype), self.gradients.to(dtype), dims=1)
        return rows if own is None else rows.add_(own)

    def _cross_terms(
        self, dtype: torch.dtype, term_squares: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return C and X such that the Gramian is that of `own`, plus `C Xᵀ + X Cᵀ`."""
        shares, matrix = self.shares.double(), as_real_matrix(self.gradients)
        inner = shares.new_zeros(len(matrix), len(matrix))
        for piece in matrix.split(math.ceil(piece_size(self.device) / len(matrix)), dim=1):
            add_row_products(inner, piece.to(dtype))
        inner = inner if len(inner) <= SMALL_GRAMIAN else mirror_lower_triangle(inner)
        if term_squares is not None:
            term_squares += (shares.square() @ inner.diagonal()).to(term_squares.device)
        crossed = shares @ inner / 2
        return shares, crossed + self.own.along(self.gradients, dtype) if self.own else crossed

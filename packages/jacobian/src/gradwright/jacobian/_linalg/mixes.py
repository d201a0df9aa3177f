"""Rows that are linear combinations of other rows: `mix @ terms`, for `mix: [m, k]`.

Their Gramian is `mix G mixᵀ`, where G is that of the terms. So it costs the same for any m.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from . import kernels
from .precision import at_least_float32, has_short_products
from .products import SMALL_GRAMIAN, mirror_lower_triangle
from .rows import DenseRows, FactoredRows, Rows


class MixedRows:
    """Row i is `Σ_j mix[i, j] * terms[j]`. `mix` is in float64."""

    def __init__(self, mix: Tensor, terms: Rows) -> None:
        self.mix, self.terms, self.device = mix.to(terms.device), terms, terms.device

    def __getitem__(self, rows: slice | Tensor) -> "MixedRows":
        return MixedRows(self.mix[rows], self.terms)

    def tensors(self) -> Iterator[Tensor]:
        return self.terms.tensors()

    def nonzero(self) -> Tensor:
        return ((self.mix != 0) & self.terms.nonzero()).any(1)

    def dense(self) -> Tensor:
        if not isinstance(self.terms, DenseRows) and 0 < len(self.mix) < self.mix.shape[1]:
            return torch.stack([self.terms.combine(weights) for weights in self.mix])
        terms = self.terms.dense()
        dtype = at_least_float32(terms.dtype)
        if has_short_products(terms):  # The terms may cancel.
            return torch.tensordot(self.mix, terms.double(), dims=1).to(dtype)  # type: ignore[no-any-return]
        rows: Tensor = torch.tensordot(self.mix.to(dtype), terms.to(dtype), dims=1)
        return rows

    def add_gramian(self, total: Tensor, dtype: torch.dtype, term_squares: Tensor | None) -> None:
        total += (self._times_gramian(dtype, term_squares) @ self.mix.T).to(total)

    def squared_norms(self, dtype: torch.dtype, term_squares: Tensor | None) -> Tensor:
        return (self._times_gramian(dtype, term_squares) * self.mix).sum(1)

    def _times_gramian(self, dtype: torch.dtype, term_squares: Tensor | None) -> Tensor:
        """Return `mix G`."""
        gramian = self.mix.new_zeros(self.mix.shape[1], self.mix.shape[1])
        if term_squares is None:
            # The terms cancel. Inner products of float32 numbers are all but exact in float64.
            self.terms.add_gramian(gramian, torch.float64, None)
        else:
            self.terms.add_gramian(gramian, dtype, inner := gramian.new_zeros(len(gramian)))
            squares = self.mix.square() @ inner.maximum(gramian.diagonal())
            term_squares += squares.to(term_squares.device)
        return self.mix @ mirror_lower_triangle(gramian)

    def combine(self, weights: Tensor) -> Tensor:
        return self.terms.combine(weights.to(self.mix) @ self.mix)

    def along(self, vectors: Tensor, dtype: torch.dtype) -> Tensor:
        return (self.mix @ self.terms.along(vectors, dtype).double()).to(dtype)


def mixed(mix: Tensor, terms: Rows) -> Rows:
    """Return `mix @ terms`. Its rows are formed if that costs less than the terms' Gramian."""
    rows, (m, k) = MixedRows(mix, terms), mix.shape
    if isinstance(terms, FactoredRows):
        # Each row is one weighted product. The Gramian is followed by one more, for the update.
        part = terms.parts[0]
        is_cheaper = (m - 1) * kernels.product_cost(part) <= kernels.gramian_cost(part)
    else:
        is_cheaper = isinstance(terms, DenseRows) and m <= k
    return DenseRows(rows.dense()) if is_cheaper or k > 4 * max(m, SMALL_GRAMIAN) else rows

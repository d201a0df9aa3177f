"""One input's rows of the Jacobian, in several forms behind one interface."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor

from . import kernels, outer
from .outer import Outer
from .precision import at_least_float32
from .products import add_row_products, as_real_matrix, exact_product, piece_size, row_squares


class Rows(Protocol):
    """`[m, *input.shape]`. Inner products are taken in `dtype`.

    A form that squares a row's terms before they cancel adds the sum of those squares to
    `term_squares: [m]`. Given None instead, it must let them cancel first.
    """

    device: torch.device

    def __getitem__(self, rows: slice | Tensor) -> "Rows": ...

    def tensors(self) -> Iterator[Tensor]:
        """Yield the tensors that it holds."""

    def nonzero(self) -> Tensor:
        """Return `[m]`, which is False only for rows of zeros."""

    def dense(self) -> Tensor: ...

    def add_gramian(self, total: Tensor, dtype: torch.dtype, term_squares: Tensor | None) -> None:
        """Add the rows' inner products to the lower triangle of `total`; the rest is scratch."""

    def squared_norms(self, dtype: torch.dtype, term_squares: Tensor | None) -> Tensor: ...

    def combine(self, weights: Tensor) -> Tensor:
        """Return `Σ_i weights[i] * row_i`, in memory of its own."""

    def along(self, vectors: Tensor, dtype: torch.dtype) -> Tensor:
        """Return `[m, k]`: each row's inner product with each of `vectors: [k, *input.shape]`."""


class DenseRows:
    """Rows held as `[m, *input.shape]`, in memory that nothing else writes to.

    Attributes:
        part_of: A matrix in which these rows stand beside those of other inputs, if any.
    """

    part_of: Tensor | None = None

    def __init__(self, rows: Tensor, *, part_of: Tensor | None = None) -> None:
        self.rows, self.part_of = rows, part_of
        self.device = rows.device

    def __getitem__(self, rows: slice | Tensor) -> "DenseRows":
        return DenseRows(self.rows[rows])

    def tensors(self) -> Iterator[Tensor]:
        yield self.rows

    def nonzero(self) -> Tensor:
        return _any_in_row(self.rows)

    def dense(self) -> Tensor:
        return self.rows

    def add_gramian(self, total: Tensor, dtype: torch.dtype, term_squares: Tensor | None) -> None:
        for piece in self._pieces(dtype):
            add_row_products(total, piece.to(dtype))

    def squared_norms(self, dtype: torch.dtype, term_squares: Tensor | None) -> Tensor:
        return torch.stack([row_squares(piece.to(dtype)) for piece in self._pieces(dtype)]).sum(0)

    def combine(self, weights: Tensor) -> Tensor:
        rows, order = self._in_memory_order()
        dtype = at_least_float32(rows.dtype)
        matrix = rows.reshape(len(rows), rows.shape[1:].numel())
        weights = weights.to(self.device, dtype)
        if matrix.dtype == dtype:
            flat = weights @ matrix
        else:
            flat = torch.cat([weights @ piece.to(dtype) for piece in self._split(matrix)])
        return flat.view(rows.shape[1:]).permute([order.index(d) for d in range(1, rows.ndim)])

    def along(self, vectors: Tensor, dtype: torch.dtype) -> Tensor:
        ours, theirs = (as_real_matrix(x).to(dtype) for x in (self.rows, vectors))
        return exact_product(ours, theirs.T)

    def _in_memory_order(self) -> tuple[Tensor, list[int]]:
        """Permute each row so that flattening it needs no copy."""
        order = sorted(range(1, self.rows.ndim), key=self.rows.stride, reverse=True)
        return self.rows.permute(0, *order), order

    def _pieces(self, dtype: torch.dtype) -> Sequence[Tensor]:
        """Return the columns in pieces that are small enough to convert to `dtype`."""
        matrix = as_real_matrix(self._in_memory_order()[0])
        return [matrix] if matrix.dtype == dtype else self._split(matrix)

    def _split(self, matrix: Tensor) -> Sequence[Tensor]:
        width = max(1024, piece_size(self.device) // max(1, len(matrix)))
        return torch.split(matrix, width, dim=1)


class UniformRows(DenseRows):
    """Rows that are an expanded view of one number, and are never copied to compute with."""

    def add_gramian(self, total: Tensor, dtype: torch.dtype, term_squares: Tensor | None) -> None:
        total += self.squared_norms(dtype, term_squares).to(total.device)

    def squared_norms(self, dtype: torch.dtype, term_squares: Tensor | None) -> Tensor:
        return self.rows[0].abs().to(dtype).square().sum().expand(len(self.rows))

    def combine(self, weights: Tensor) -> Tensor:
        return self.rows[0] * weights.sum().to(self.device)


class FactoredRows:
    """The sum of some `Outer`s of one layout: an embedding tied to a linear layer needs two."""

    def __init__(self, parts: Sequence[Outer]) -> None:
        self.parts = parts
        self.device = parts[0].right.device

    def __getitem__(self, rows: slice | Tensor) -> "FactoredRows":
        return FactoredRows([outer.select(part, rows) for part in self.parts])

    def tensors(self) -> Iterator[Tensor]:
        for part in self.parts:
            yield from (part.left, part.right)

    def nonzero(self) -> Tensor:
        found = [
            _any_in_row(part.right) & (part.one_hot is not None or _any_in_row(part.left))
            for part in self.parts
        ]
        return functools.reduce(torch.logical_or, found)

    def dense(self) -> Tensor:
        return outer.form(*self.parts)

    def add_gramian(self, total: Tensor, dtype: torch.dtype, term_squares: Tensor | None) -> None:
        kernels.add_gramian(total, [outer.to_dtype(p, dtype) for p in self.parts], term_squares)

    def squared_norms(self, dtype: torch.dtype, term_squares: Tensor | None) -> Tensor:
        return kernels.squared_norms([outer.to_dtype(p, dtype) for p in self.parts], term_squares)

    def combine(self, weights: Tensor) -> Tensor:
        return self._total(lambda part: outer.combine(part, weights))

    def along(self, vectors: Tensor, dtype: torch.dtype) -> Tensor:
        def products(part: Outer) -> Tensor:
            precise = outer.to_dtype(part, dtype, or_narrower=False)
            return torch.stack([outer.along(precise, vector) for vector in vectors], dim=1)

        return self._total(products)

    def bytes_to_form(self) -> int | None:
        """Return the size of the rows, if a Gramian would form them and they are not far larger."""
        part = min(self.parts, key=lambda part: part.one_hot is not None)
        m, terms, blocks, p, q = part._sizes
        if outer.is_worth_keeping(part, 4 * terms) or not kernels.rows_cost_less(part):
            return None
        return m * blocks * p * q * max(4, part.right.element_size())

    def _total(self, fresh: Callable[[Outer], Tensor]) -> Tensor:
        total = fresh(self.parts[0])
        for part in self.parts[1:]:
            total += fresh(part)
        return total


def _any_in_row(rows: Tensor) -> Tensor:
    return rows[..., None].any(tuple(range(1, rows.ndim + 1)))


def bytes_held(blocks: Iterable[Rows], seen: set[int]) -> int:
    """Return the size of the memory that `blocks` keep alive and that is not yet in `seen`."""
    size = 0
    for block in blocks:
        for tensor in block.tensors():
            storage = tensor.untyped_storage()
            if (address := storage.data_ptr()) not in seen:
                seen.add(address)
                # A view may be of far more than it keeps alive: a batch, of a whole data set.
                size += min(storage.nbytes(), tensor.nbytes)
    return size

"""One input's rows of the Jacobian, in several forms behind one interface."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from . import kernels, outer
from .outer import Outer
from .precision import at_least_float32
from .products import add_row_products, as_real_matrix, indices_on, piece_size, row_squares


class Rows(Protocol):
    """`[m, *input.shape]`. Inner products are taken in `dtype`.

    A form that squares a row's terms before they cancel adds the sum of those squares to
    `term_squares: [m]`. Given None instead, it must let them cancel first.
    """

    device: torch.device

    def __getitem__(self, rows: slice | Tensor) -> "Rows": ...

    def dense(self) -> Tensor: ...

    def add_gramian(self, total: Tensor, dtype: torch.dtype, term_squares: Tensor | None) -> None:
        """Add the rows' inner products to the lower triangle of `total`; the rest is scratch."""

    def squared_norms(self, dtype: torch.dtype, term_squares: Tensor | None) -> Tensor: ...

    def combine(self, weights: Tensor) -> Tensor:
        """Return `Σ_i weights[i] * row_i`, in memory of its own."""

    def along(self, vectors: Tensor, dtype: torch.dtype) -> Tensor:
        """Return `[m, k]`: each row's inner product with each of `vectors: [k, *input.shape]`."""


class DenseRows:
    """Rows held as `[m, *input.shape]`, in memory that nothing else writes to."""

    def __init__(self, rows: Tensor) -> None:
        self.rows = rows
        self.device = rows.device

    def __getitem__(self, rows: slice | Tensor) -> "DenseRows":
        return DenseRows(self.rows[rows])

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
        return as_real_matrix(self.rows).to(dtype) @ as_real_matrix(vectors).to(dtype).T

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
            precise = outer.to_dtype(part, dtype)
            return torch.stack([outer.along(precise, vector) for vector in vectors], dim=1)

        return self._total(products)

    def bytes_to_form(self) -> int | None:
        """Return the size of the rows, if a Gramian would form them and they are not far larger."""
        part = min(self.parts, key=lambda part: part.one_hot is not None)
        m, terms, blocks, p, q = part._sizes
        if outer.is_worth_keeping(part, 4 * terms) or not kernels.rows_cost_less(part):
            return None
        return m * blocks * p * q * part.right.element_size()

    def _total(self, fresh: Callable[[Outer], Tensor]) -> Tensor:
        total = fresh(self.parts[0])
        for part in self.parts[1:]:
            total += fresh(part)
        return total


class Term(NamedTuple):
    """What one use of a tensor adds to its rows.

    Attributes:
        members: The objective of each of these rows; None if they are all m, in order.
    """

    members: Sequence[int] | None
    rows: Tensor | Outer


def add_terms(terms: Sequence[Term], m: int) -> Rows:
    """Add up the rows from each use of one tensor, as factors if that is possible and pays."""
    if len(terms) == 1 and terms[0].members is None:
        only = terms[0].rows
        if isinstance(only, Tensor):
            return DenseRows(only)
        if outer.is_worth_keeping(only):
            return FactoredRows([only])

    dense = [(members, rows) for members, rows in terms if isinstance(rows, Tensor)]
    alike: dict[tuple[object, int | None], list[tuple[Sequence[int] | None, Outer]]] = {}
    for members, rows in terms:
        if isinstance(rows, Outer):
            alike.setdefault((outer.layout(rows), rows.one_hot), []).append((members, rows))
    parts: list[Outer] = []
    for found in alike.values():
        if all(members is None for members, _ in found):
            parts.append(outer.join([rows for _, rows in found]))
        elif packed := outer.pack([(members or range(m), rows) for members, rows in found], m):
            parts.append(packed)
        else:
            dense += [(members, outer.form(rows)) for members, rows in found]
    one_layout = len({layout for layout, _ in alike}) == 1
    if not dense and one_layout and all(map(outer.is_worth_keeping, parts)):
        return FactoredRows(parts)
    formed = [outer.form(*parts)] if one_layout and parts else map(outer.form, parts)
    return DenseRows(_dense_sum([*dense, *((None, rows) for rows in formed)], m))


def _dense_sum(terms: list[tuple[Sequence[int] | None, Tensor]], m: int) -> Tensor:
    device = terms[0][1].device
    whole = [rows.to(device) for members, rows in terms if members is None]
    if partial := [(members, rows.to(device)) for members, rows in terms if members is not None]:
        owners = [member for members, _ in partial for member in members]
        stacked = torch.cat([rows for _, rows in partial]) if partial[1:] else partial[0][1]
        if owners != list(range(m)):
            zeros = stacked.new_zeros(m, *stacked.shape[1:])
            stacked = zeros.index_add_(0, indices_on(device, owners), stacked)
        whole.append(stacked)
    # A rule may return a view of a cotangent that other sites read too, so never add in place.
    return sum(whole[1:], whole[0])

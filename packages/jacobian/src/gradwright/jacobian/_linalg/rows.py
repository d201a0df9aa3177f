"""One input's rows of the Jacobian, dense or factored, behind one interface."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import outer as _outer
from .outer import Outer
from .products import as_real_matrix, at_least_float32, piece_size, row_products, row_squares


class DenseRows:
    """Rows held as `[m, *input.shape]`, in memory that nothing else writes to."""

    def __init__(self, rows: Tensor) -> None:
        self.rows = rows
        self.device = rows.device

    def __getitem__(self, rows: slice | Tensor) -> "DenseRows":
        return DenseRows(self.rows[rows])

    def dense(self) -> Tensor:
        return self.rows

    def gramian(self, dtype: torch.dtype, bulk: Tensor | None) -> Tensor:
        first, *others = self._pieces(dtype)
        total = row_products(first.to(dtype))
        for piece in others:
            total += row_products(piece.to(dtype))
        return total

    def squared_norms(self, dtype: torch.dtype, bulk: Tensor | None) -> Tensor:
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

    def gramian(self, dtype: torch.dtype, bulk: Tensor | None) -> Tensor:
        return self.squared_norms(dtype, bulk).expand(len(self.rows), -1)

    def squared_norms(self, dtype: torch.dtype, bulk: Tensor | None) -> Tensor:
        return self.rows[0].abs().to(dtype).square().sum().expand(len(self.rows))

    def combine(self, weights: Tensor) -> Tensor:
        return self.rows[0] * weights.sum().to(self.device)


class FactoredRows:
    """The sum of some `Outer`s of one layout: an embedding tied to a linear layer needs two."""

    def __init__(self, parts: Sequence[Outer]) -> None:
        self.parts = parts
        self.device = parts[0].right.device

    def __getitem__(self, rows: slice | Tensor) -> "FactoredRows":
        return FactoredRows([_outer.select(part, rows) for part in self.parts])

    def dense(self) -> Tensor:
        return _total([_outer.form(part) for part in self.parts])

    def gramian(self, dtype: torch.dtype, bulk: Tensor | None) -> Tensor:
        return _outer.gramian([_outer.to_dtype(part, dtype) for part in self.parts], bulk)

    def squared_norms(self, dtype: torch.dtype, bulk: Tensor | None) -> Tensor:
        return _outer.squared_norms([_outer.to_dtype(part, dtype) for part in self.parts], bulk)

    def combine(self, weights: Tensor) -> Tensor:
        return _total([_outer.combine(part, weights) for part in self.parts])


Rows = DenseRows | FactoredRows


def add_uses(uses: Sequence[Tensor | Outer]) -> Rows:
    """Add up the rows from each use of one tensor, as factors if that is possible and pays."""
    factored = [use for use in uses if isinstance(use, Outer)]
    dense = [use for use in uses if isinstance(use, Tensor)]
    alike: dict[object, list[Outer]] = {}
    for use in factored:
        alike.setdefault((_outer.layout(use), use.one_hot, use.right.device), []).append(use)
    parts = [_outer.join(outers) for outers in alike.values()]
    one_layout = len({(_outer.layout(part), part.right.device) for part in parts}) == 1
    if not dense and one_layout and all(map(_outer.is_worth_keeping, parts)):
        return FactoredRows(parts)
    # A rule may return a view of a cotangent that other sites read too, so never add in place.
    first, *others = [*dense, *map(_outer.form, parts)]
    return DenseRows(sum((other.to(first.device) for other in others), first))


def _total(fresh: list[Tensor]) -> Tensor:
    for tensor in fresh[1:]:
        fresh[0] += tensor
    return fresh[0]

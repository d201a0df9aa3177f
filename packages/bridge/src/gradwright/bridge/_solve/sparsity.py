"""Reading the first n columns of a batch of large symmetric matrices from a few products.

Columns that share no row get one *colour*, and the product with their sum shows them all. A row
with very many entries would give each its own colour. By symmetry such a row is a column too, so
it is read by one product of its own.

The pattern is found in the same way, from coarse to fine: once it is known which rows a block of
columns touches, blocks are coloured, and a few products tell which rows each part touches.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .._data.arrays import Array
from .._data.vectors import unit_vector
from .matrices import Matrices, Pattern

Products = Callable[[Array], Array]  # vectors [k, size] -> their products [batch, k, size]
_PARTS = 4  # into which each level splits a block
_VECTORS_AT_ONCE = 16


class Sparsity:
    """Where the matrices have entries, `[size, n]`, and the vectors that read them."""

    def __init__(self, entries: Any, long_rows: Array) -> None:
        self.entries, self.long_rows, self.shape = entries, long_rows, entries.shape
        self.colours = _coloured(entries[np.flatnonzero(~long_rows)])

    def is_worthwhile(self) -> bool:
        return bool(self.colours.max() + self.long_rows.sum() < self.shape[1] / 2)

    def read(self, products: Products) -> tuple[Matrices, Matrices]:
        """Return the upper n rows, and the others."""
        (size, n), places = self.shape, self.entries.tocoo()
        rows, columns, count = places.row, places.col, self.colours.max() + 1
        is_long = self.long_rows[rows]
        vectors = np.zeros((count + self.long_rows.sum(), size))
        vectors[self.colours, np.arange(n)] = 1
        vectors[np.arange(count, len(vectors)), np.flatnonzero(self.long_rows)] = 1
        vector = np.where(is_long, count + self.long_rows.cumsum()[rows] - 1, self.colours[columns])
        values = products(vectors)[:, vector, np.where(is_long, columns, rows)]
        k = np.searchsorted(rows, n)
        return (
            Matrices(values[:, :k].copy(), Pattern(rows[:k], columns[:k], (n, n))),
            Matrices(values[:, k:].copy(), Pattern(rows[k:] - n, columns[k:], (size - n, n))),
        )


def find_sparsity(products: Products, size: int, n: int, known: Sparsity | None) -> Sparsity:
    """Return where some matrix of the batch has an entry, or `known` has one."""
    from scipy import sparse

    def pattern(rows: list[Array], columns: list[Array], width: int) -> Any:
        places = np.concatenate(rows), np.concatenate(columns)
        return sparse.csr_array((np.ones(len(places[0])), places), (size, width))

    def nonzeros(vectors: Iterator[Array]) -> Iterator[Array]:
        while chunk := [v for _, v in zip(range(_VECTORS_AT_ONCE), vectors, strict=False)]:
            yield from np.asarray((np.abs(products(np.array(chunk))) > 0).any(0))

    weights, columns = np.random.default_rng(0).uniform(1, 2, n), np.arange(n)
    width = _PARTS ** math.ceil(math.log(n + 1, _PARTS))
    entries, long_rows = sparse.csr_array(np.ones((size, 1))), np.zeros(size, bool)
    while width > 1:
        colours, width = _coloured(entries), width // _PARTS
        groups = colours[columns // (width * _PARTS)] * _PARTS + columns // width % _PARTS
        used, places = np.unique(groups), entries.tocoo()
        vectors = (np.pad(weights * (groups == group), (0, size - n)) for group in used)
        rows, blocks = [], []
        for group, touched in zip(used, nonzeros(vectors), strict=True):
            hits = (colours[places.col] == group // _PARTS) & touched[places.row]
            rows.append(places.row[hits])
            blocks.append(places.col[hits] * _PARTS + group % _PARTS)
        entries = pattern(rows, blocks, len(colours) * _PARTS)
        long_rows |= np.diff(entries.indptr) > 4 * math.sqrt(n)
        entries = sparse.csr_array(entries.multiply(~long_rows[:, None]))
        entries.eliminate_zeros()
    chosen, places = np.flatnonzero(long_rows), entries.tocoo()
    real = places.col < n
    found = [np.flatnonzero(row[:n]) for row in nonzeros(unit_vector(size, int(i)) for i in chosen)]
    rows = [np.full(len(row), i) for i, row in zip(chosen, found, strict=True)]
    entries = pattern([places.row[real], *rows], [places.col[real], *found], n)
    if known is not None:
        entries, long_rows = entries + known.entries, long_rows | known.long_rows
    return Sparsity(entries, long_rows)


def _coloured(entries: Any) -> Array:
    """Give each column the lowest colour that none of its rows has yet."""
    by_column, colours = entries.tocsc(), []
    taken = [0] * entries.shape[0]  # for each row, its colours as bits
    for rows in np.split(by_column.indices, by_column.indptr[1:-1]):
        rows, used = rows.tolist(), 0
        for row in rows:
            used |= taken[row]
        bit = ~used & (used + 1)
        for row in rows:
            taken[row] |= bit
        colours.append(bit.bit_length() - 1)
    return np.array(colours)

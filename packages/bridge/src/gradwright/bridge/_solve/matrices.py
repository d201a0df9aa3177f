"""A batch of matrices of one shape: dense, or sparse with one pattern."""

import functools
from typing import Any, NamedTuple

import numpy as np

from .._data.arrays import Array


class Pattern(NamedTuple):
    """Where a sparse matrix has entries, sorted by row."""

    rows: Array
    columns: Array
    shape: tuple[int, int]


class Matrices:
    """`values` is `[batch, rows, columns]`, or with a pattern `[batch, entries]`."""

    def __init__(self, values: Array, pattern: Pattern | None = None) -> None:
        self.values, self.pattern = values, pattern
        self.shape = values.shape[1:] if pattern is None else pattern.shape

    @functools.cached_property
    def blocks(self) -> Any:
        """The sparse matrices along the diagonal of one."""
        from scipy import sparse

        assert self.pattern is not None
        count, (height, width) = len(self.values), self.shape
        columns = self.pattern.columns + width * np.arange(count)[:, None]
        ends = np.tile(np.bincount(self.pattern.rows, minlength=height), count).cumsum()
        parts = self.values.ravel(), columns.ravel(), np.concatenate([[0], ends])
        return sparse.csr_array(parts, (count * height, count * width))

    def dot(self, vectors: Array) -> Array:
        if self.pattern is None:
            return np.asarray((self.values @ vectors[:, :, None])[:, :, 0])
        return np.asarray(self.blocks @ vectors.ravel()).reshape(len(vectors), self.shape[0])

    def transposed_dot(self, vectors: Array) -> Array:
        if self.pattern is None:
            return np.asarray((vectors[:, None] @ self.values)[:, 0])
        return np.asarray(self.blocks.T @ vectors.ravel()).reshape(len(vectors), self.shape[1])

    @functools.cached_property
    def magnitudes(self) -> "Matrices":
        return Matrices(np.abs(self.values), self.pattern)

    @functools.cached_property
    def row_sums(self) -> Array:
        """The sum of the magnitudes in each row."""
        return self.magnitudes.dot(np.ones((len(self.values), self.shape[1])))

    def diagonal(self) -> Array:
        if self.pattern is None:
            return self.values.diagonal(0, 1, 2)
        return np.asarray(self.blocks.diagonal()).reshape(len(self.values), self.shape[0])

    def take(self, examples: Array) -> "Matrices":
        """Return some examples, in ascending order."""
        if len(examples) == len(self.values):
            return self
        return Matrices(self.values[examples], self.pattern)

    def dense(self) -> "Matrices":
        if self.pattern is None:
            return self
        values = np.zeros((len(self.values), *self.shape))
        values[:, self.pattern.rows, self.pattern.columns] = self.values
        return Matrices(values)

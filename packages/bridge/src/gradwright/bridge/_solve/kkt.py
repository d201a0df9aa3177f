"""The matrices [[H, Jᵀ], [J, 0]] of a batch of problems, where J holds only the chosen rows."""

from contextlib import suppress
from typing import Any

import numpy as np
import torch

from .._data.arrays import Array
from .failure import SolveFailed
from .linear import DenseSolver
from .lu import SparseFactors, symmetric_lu
from .matrices import Matrices
from .system import largest

EPS = 1e-14  # condition numbers from 1e13 count as singular


class Kkt:
    """Their factors. Vectors are `[batch, n + m]`, and a solution is zero in the other rows.

    `shift` is added to the diagonal of each example's H. `slack` is as for `DenseSolver`.
    """

    def __init__(
        self,
        hessian: Matrices,
        jacobian: Matrices,
        rows: Array,
        shift: Any = 0,
        slack: float = 1e-7,
    ) -> None:
        self.hessian, self.jacobian, self.rows = hessian, jacobian, rows.copy()
        count, n = len(rows), hessian.shape[0]
        shift = np.broadcast_to(shift, count)
        self.dense: DenseSolver | None = None
        if hessian.pattern is not None:
            self.factors = [self._sparse_factors(i, shift[i]) for i in range(count)]
            self.singular: Array = np.array([factors is None for factors in self.factors])
            return
        order, used, j = _packed(jacobian, rows)
        matrices, diagonal = (
            np.zeros((count, n + j.shape[1], n + j.shape[1])),
            np.arange(n + j.shape[1]),
        )
        matrices[:, :n, :n], matrices[:, :n, n:], matrices[:, n:, :n] = (
            hessian.values,
            j.swapaxes(1, 2),
            j,
        )
        matrices[:, diagonal, diagonal] += np.hstack([np.tile(shift[:, None], n), ~used])
        self.places = np.hstack([np.tile(np.arange(n), (count, 1)), n + order])
        self.used = np.hstack([np.ones((count, n), bool), used])
        self.dense = DenseSolver(matrices, EPS, slack)
        self.singular = self.dense.singular

    def _sparse_factors(self, i: int, shift: float) -> SparseFactors | None:
        from scipy import sparse

        h, j, n = self.hessian.pattern, self.jacobian.pattern, self.hessian.shape[0]
        assert h is not None
        assert j is not None
        kept = self.rows[i, j.rows] & (self.jacobian.values[i] != 0)
        rows, columns = (n - 1 + self.rows[i].cumsum())[j.rows[kept]], j.columns[kept]
        values, diagonal = self.jacobian.values[i, kept], np.arange(n if shift else 0)
        entries = np.concatenate(
            [self.hessian.values[i], values, values, np.full(len(diagonal), shift)]
        )
        places = np.hstack(
            [(h.rows, h.columns), (rows, columns), (columns, rows), (diagonal, diagonal)]
        )
        try:
            return SparseFactors(
                sparse.csc_array((entries, places), (n + self.rows[i].sum(),) * 2), EPS
            )
        except SolveFailed:
            return None

    def solve(self, right: Array) -> Array:
        solution = np.zeros(right.shape)
        if self.dense is not None:
            packed = np.where(self.used, np.take_along_axis(right, self.places, 1), 0)
            np.put_along_axis(solution, self.places, self.dense.solve(packed, False), 1)
            return solution
        used = np.hstack([np.ones((len(right), self.hessian.shape[0]), bool), self.rows])
        for i, factors in enumerate(self.factors):
            if factors is not None and right[i].any():
                solution[i, used[i]] = factors.solve(right[i, used[i]], False)
        return solution

    def null_vectors(self) -> Array | None:
        if self.dense is None or (packed := self.dense.left_null_vectors()) is None:
            return None
        vectors = np.zeros((len(packed), self.hessian.shape[0] + self.rows.shape[1]))
        np.put_along_axis(vectors, self.places, packed * self.used, 1)
        return vectors


def _packed(jacobian: Matrices, rows: Array) -> tuple[Array, Array, Array]:
    """Move each example's rows to the top: return their order, which are real, and their values."""
    order = np.argsort(~rows, 1, kind="stable")[:, : rows.sum(1).max(initial=0)]
    used = np.take_along_axis(rows, order, 1)
    return order, used, jacobian.values[np.arange(len(rows))[:, None], order] * used[:, :, None]


def fit_rows(
    jacobian: Matrices, rows: Array, weights: Array, prices: Array, target: Array
) -> Array:
    """Return the y in `rows` with the least |Jᵀ(weights·y) - target|² + |prices·y|²."""
    found, ridge = np.zeros(rows.shape), prices**2 + 1e-13
    if not rows.any():
        return found
    if jacobian.pattern is None:
        order, used, j = _packed(jacobian, rows)
        j *= np.take_along_axis(np.where(rows, weights, 0), order, 1)[:, :, None]
        normal, diagonal = j @ j.swapaxes(1, 2), np.arange(order.shape[1])
        normal[:, diagonal, diagonal] += np.where(used, np.take_along_axis(ridge, order, 1), 1)
        np.put_along_axis(found, order, np.linalg.solve(normal, j @ target[:, :, None])[:, :, 0], 1)
        return found
    from scipy import sparse
    from scipy.sparse.linalg import splu

    # The normal equations would be dense if one variable were in every row.
    j = sparse.diags_array(weights[rows]) @ jacobian.blocks[np.flatnonzero(rows)]
    blocks = [[sparse.eye_array(target.size), j.T], [j, sparse.diags_array(-ridge[rows])]]
    right = np.concatenate([target.ravel(), np.zeros(j.shape[0])])
    found[rows] = splu(sparse.block_array(blocks, format="csc")).solve(right)[target.size :]
    return found


def cancelling_weights(rows: Any) -> Array:
    """Return a basis, as columns, of the w with Jᵀw = 0, for sparse rows scaled to length 1."""
    from scipy import sparse
    from scipy.sparse import linalg

    (m, n), ridge, count = rows.shape, 1e-13, 4
    j = sparse.diags_array(1 / (linalg.norm(rows, axis=1) + 1e-300)) @ rows
    blocks = [[sparse.eye_array(n), j.T], [j, -ridge * sparse.eye_array(m)]]
    factors = linalg.splu(sparse.block_array(blocks, format="csc"))
    while True:
        weights = np.random.default_rng(0).standard_normal((m, count))
        for _ in range(4):  # ridge · (JJᵀ + ridge)⁻¹ keeps those, and shrinks all others
            weights = factors.solve(np.pad(-ridge * weights, ((n, 0), (0, 0))))[n:]
        basis, sizes, _ = np.linalg.svd(weights, full_matrices=False)
        if (rank := np.count_nonzero(sizes > 1e-3)) < count - 2:
            return basis[:, :rank]
        count = min(4 * count, m + 3)


def curves_upwards(hessian: Matrices, jacobian: Matrices, rows: Array, curvature: Array) -> Array:
    """Tell whether H has no negative curvature along the directions that `rows` leave free.

    That is so if H + ρ·JᵀJ has a Cholesky factor for some ρ. `curvature` is the problem's scale.
    """
    sizes = hessian.row_sums + 1e-6 * curvature[:, None]
    proved: Array = (2 * hessian.diagonal() - hessian.row_sums >= -1e-12 * sizes).all(1)
    for penalty in (0, 1e2, 1e5, 1e8):
        if not (left := np.flatnonzero(~proved)).size:
            break
        h, j, scales = hessian.take(left), jacobian.take(left), sizes[left] ** -0.5
        norms = j.magnitudes.dot(scales) + 1e-300
        weights = np.where(rows[left], penalty**0.5 / norms, 0)
        proved[left] = _is_positive(h, j, scales, weights, 1e-7 + 1e-14 * penalty)
    return proved


def _is_positive(h: Matrices, j: Matrices, scales: Array, weights: Array, shift: float) -> Array:
    if h.pattern is None:
        matrices = h.values
        if weights.any():
            rows = j.values * weights[:, :, None]
            matrices = matrices + rows.swapaxes(1, 2) @ rows
        matrices = matrices * scales[:, :, None] * scales[:, None] + shift * np.eye(h.shape[0])
        return np.asarray(torch.linalg.cholesky_ex(torch.from_numpy(matrices))[1].numpy() == 0)
    from scipy import sparse

    found, (m, n) = np.zeros(len(scales), bool), j.shape
    for i in np.flatnonzero(np.isfinite(largest(scales))):
        rows = sparse.diags_array(weights[i]) @ j.blocks[i * m : (i + 1) * m, i * n : (i + 1) * n]
        matrix, scaling = (
            h.blocks[i * n : (i + 1) * n, i * n : (i + 1) * n],
            sparse.diags_array(scales[i]),
        )
        matrix = scaling @ (matrix + rows.T @ rows) @ scaling + shift * sparse.eye_array(n)
        with suppress(RuntimeError):  # a pivot is exactly zero
            factors = symmetric_lu(matrix.tocsc(), 0)
            found[i] = (factors.perm_r == factors.perm_c).all() and (factors.U.diagonal() > 0).all()
    return found

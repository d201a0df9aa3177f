"""The factors of one SciPy sparse matrix, by SuperLU or by the user's solver."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from .._data.arrays import Array
from .failure import SolveFailed

_EPS = float(np.finfo(np.float64).eps)
_BACKWARD_ERROR = 1e-11  # the largest residual, relative to |A|·|x| + |b|, of a solve that counts
_REFINEMENTS = 12


class SparseFactors:
    """Solves with a real or complex matrix and with its conjugate transpose.

    Args:
        matrix: A square SciPy sparse matrix, in double precision.
        eps: A matrix counts as singular from the condition number 0.1 / eps.
        rounding: The precision that the entries were computed in, if that is coarser.
        solver: As for `factorized`.

    Raises:
        SolveFailed: If the matrix is singular or not finite.
    """

    def __init__(
        self,
        matrix: Any,
        eps: float = _EPS,
        rounding: float = 0,
        solver: Callable[[Any], Any] | None = None,
    ) -> None:
        from scipy.sparse import linalg

        self.matrix = matrix = matrix.tocsc()
        self.magnitudes, self.is_users = abs(matrix), solver is not None
        if not matrix.shape[0]:
            return
        if not np.isfinite(matrix.data).all():
            raise SolveFailed("has entries that are NaN or infinite")
        full_diagonal = matrix.diagonal().all()
        # SuperLU reads past the end of its arrays if it runs out of rows to pivot on.
        if not full_diagonal and not _can_be_regular(matrix):
            raise SolveFailed(
                "is singular whatever its values, as when a row or a column is empty. Add the "
                "equations that pin the solution down"
            )
        if solver is not None:
            self.factors = solver(matrix.copy())
            if not callable(getattr(self.factors, "solve", None)):
                raise TypeError(
                    "`solver` must return an object with a method solve(b, trans=...), as "
                    f"scipy.sparse.linalg.splu does, but returned a {type(self.factors).__name__}."
                )
            self._require_regular(eps, rounding)
            return
        try:
            if full_diagonal and self._suits_diagonal_pivots():
                self.factors = symmetric_lu(matrix, 1e-3)
                if self._require_regular(eps, rounding):
                    return
            self.factors = linalg.splu(matrix)
        except RuntimeError:  # a pivot is exactly zero
            require_regular(np.inf, eps)
        self._require_regular(eps, rounding)

    @functools.cached_property
    def is_hermitian(self) -> bool:
        difference = abs(self.matrix - self.matrix.conj().T) - 8 * _EPS * self.magnitudes
        return bool((difference.data <= 0).all())

    def _suits_diagonal_pivots(self) -> bool:
        """Where no rows need be swapped, a symmetric ordering fills in far less."""
        dominant = (2.001 * self.magnitudes.diagonal() >= self.magnitudes.sum(0)).all()
        return bool(dominant) or self.is_hermitian

    def _require_regular(self, eps: float, rounding: float) -> bool:
        """Raise for a singular matrix, and tell whether the factors are beyond doubt.

        Rounding hides most singularities from SuperLU. A step of the power method estimates the
        norm of the inverse, of the matrix scaled so that its units do not look like one.
        """
        matrix, size = self.matrix, self.matrix.shape[0]
        rows = self.magnitudes @ np.ones(size)
        columns = self.magnitudes.T @ (1 / rows)
        probe = rows * np.random.default_rng(0).standard_normal(size).astype(matrix.dtype)
        with np.errstate(all="ignore"):
            v = self.solve(probe, False)
            u = self.solve(columns**2 * v, True)
            condition = float(np.linalg.norm(rows * u) / np.linalg.norm(columns * v))
        require_regular(condition, eps)
        # Rounding the entries makes a singular matrix regular, but only just: the terms of uᴴAv,
        # for the vectors that A shrinks most, then cancel to within their own rounding errors.
        if condition * rounding > 1:
            entries = matrix.tocoo()
            terms = u[entries.row].conj() * entries.data * v[entries.col]
            if abs(terms.sum()) < rounding * np.linalg.norm(terms):
                raise SolveFailed(
                    "is singular to within the rounding of its entries. Add the equations that pin "
                    "the solution down, or build the matrix in double precision"
                )
        terms = self.magnitudes @ np.abs(v) + np.abs(probe)
        is_accurate = (np.abs(matrix @ v - probe) <= 1e-2 * _BACKWARD_ERROR * terms).all()
        return bool(is_accurate and condition < 1e10)  # small pivots blur a singularity

    def solve(self, right: Array, transposed: bool) -> Array:
        """Return the solution for a right-hand side `[n]` or `[n, k]`."""
        if not right.size:
            return right.copy()
        if np.iscomplexobj(right) and not np.iscomplexobj(self.matrix.data):
            return self.solve(right.real, transposed) + 1j * self.solve(right.imag, transposed)
        right = right.astype(self.matrix.dtype, copy=False)
        if self.is_users:
            return self._checked_solve(right, transposed and not self.is_hermitian)
        return np.ascontiguousarray(self.factors.solve(right, "H" if transposed else "N"))

    def _checked_solve(self, right: Array, transposed: bool) -> Array:
        """Call the user's solver, and again on what it left over until that is small."""
        matrix = self.matrix.conj().T if transposed else self.matrix
        # Each row is judged by its own size, or one with a penalty of 1e30 would hide the others.
        row_sums = (self.magnitudes.T if transposed else self.magnitudes) @ np.ones(len(right))
        solution, rest, before = np.zeros_like(right), right, np.inf
        for _ in range(_REFINEMENTS):
            if transposed:
                found = np.conj(self.factors.solve(np.conj(rest), trans="T"))
            else:
                found = np.asarray(self.factors.solve(rest.copy(), trans="N"))
            if found.size != right.size:
                raise ValueError(
                    f"`solver` must solve for shape {right.shape}, but returned {found.shape}."
                )
            solution = solution + found.reshape(right.shape)
            rest = right - matrix @ solution
            terms = np.multiply.outer(row_sums, np.abs(solution).max(0)) + np.abs(right)
            errors = (np.abs(rest) / np.where(terms > 0, terms, 1)).max(0)
            # NaN must reach the gradient, where a GradScaler looks for it.
            error = np.where(np.isfinite(right).all(0), errors, 0).max()
            if error <= _BACKWARD_ERROR:
                return np.asarray(solution)
            if not error < before / 2:
                break
            before = error
        raise SolveFailed(
            f"is singular, or `solver` is wrong: with trans={'T' if transposed else 'N'!r} it left "
            f"a relative residual of {error:.1e}"
        )


def _can_be_regular(matrix: Any) -> bool:
    """Tell whether each column can be given a row of its own in which it is not zero.

    That is a flow from a source through the columns and the rows to a sink. SciPy's
    `structural_rank` would say the same, but takes exponential time on some banded matrices.
    """
    from scipy import sparse
    from scipy.sparse.csgraph import maximum_flow

    n, pattern = matrix.shape[0], matrix != 0
    source, sink = 2 * n, 2 * n + 1
    targets = np.concatenate([n + pattern.indices, np.full(n, sink), np.arange(n)])
    starts = np.concatenate([pattern.indptr, pattern.nnz + 1 + np.arange(n), [len(targets)] * 2])
    parts = (part.astype(np.int32) for part in (np.ones(len(targets)), targets, starts))
    network = sparse.csr_array(tuple(parts), (sink + 1, sink + 1))
    return bool(maximum_flow(network, source, sink, method="dinic").flow_value == n)


def symmetric_lu(matrix: Any, threshold: float) -> Any:
    """Factor with pivots on the diagonal, unless one is below `threshold` times its column."""
    from scipy.sparse import linalg

    options = {"SymmetricMode": True}
    return linalg.splu(matrix, "MMD_AT_PLUS_A", diag_pivot_thresh=threshold, options=options)


def require_regular(condition: float, eps: float) -> None:
    if not condition * eps < 0.1:
        raise SolveFailed(
            f"is singular (condition number {condition:.1e}), so the solution is not locally "
            "unique. Add the equations that pin it down, or regularise the problem"
        )

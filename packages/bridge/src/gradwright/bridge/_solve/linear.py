"""Linear solvers: dense, sparse, and for a matrix that is known only through its products."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from .._data.arrays import Array
from .failure import SolveFailed as SolveFailed
from .lu import SparseFactors, require_regular

Product = Callable[[Array], Array]
KRYLOV_METHODS = ("cg", "minres", "bicgstab", "gmres")
_RESTART = 50
_REFINEMENTS = 12


class Solver(Protocol):
    def solve(self, right: Array, transposed: bool) -> Array:
        """Return A⁻¹·right, or with the (conjugate) transpose of A."""


def factorise(matrix: Any, eps: float) -> Solver:
    return (DenseSolver if isinstance(matrix, np.ndarray) else SparseFactors)(matrix, eps)


def _require_finite(entries: Array) -> None:
    if not np.isfinite(entries).all():
        raise SolveFailed("has entries that are NaN or infinite")


class DenseSolver:
    """Inverts the matrix once, for any number of right-hand sides."""

    def __init__(self, matrix: Array, eps: float) -> None:
        _require_finite(matrix)
        # Equilibrate, so that the units of the equations and unknowns do not look like singularity.
        rows = _largest(matrix, axis=1)
        columns = _largest(matrix / rows, axis=0)
        matrix = matrix / rows / columns
        try:
            inverse = np.linalg.inv(matrix)
            condition = (
                float(np.linalg.norm(matrix, 1) * np.linalg.norm(inverse, 1)) if matrix.size else 1
            )
        except np.linalg.LinAlgError:
            condition = np.inf
        require_regular(condition, eps)
        self.inverse: Array = inverse / columns.T / rows.T

    def solve(self, right: Array, transposed: bool) -> Array:
        solution: Array = (self.inverse.T if transposed else self.inverse) @ right
        return solution


def _largest(matrix: Array, axis: int) -> Array:
    largest = np.abs(matrix).max(axis=axis, keepdims=True, initial=0)
    return np.where(largest > 0, largest, 1)


class KrylovSolver:
    """Never forms the matrix. A solution counts only if its true residual is small."""

    def __init__(
        self,
        size: int,
        product: Product,
        transposed_product: Product,
        eps: float,
        *,
        method: str | Callable[..., Any],
        tolerance: float | None,
        max_iterations: int,
        preconditioner: Any,
    ) -> None:
        try:
            from scipy.sparse import linalg
        except ImportError as error:
            raise ImportError(
                f"A matrix-free solve for {size} unknowns needs SciPy: install "
                'gradwright-bridge[scipy], or pass linear_solver="dense".'
            ) from error
        self.linalg = linalg
        self.tolerance = eps ** (2 / 3) if tolerance is None else tolerance
        self.max_iterations = max_iterations
        self.preconditioner = preconditioner
        if preconditioner is not None:
            self.preconditioner = linalg.aslinearoperator(preconditioner)
        u, v = np.random.default_rng(0).standard_normal((2, size))
        au, av = transposed_product(u), transposed_product(v)
        _require_finite(au)
        self.rounding = 10 * eps * np.linalg.norm(au) / np.linalg.norm(u)
        self.products = {False: product, True: transposed_product}
        self.probe: Array | None = u
        self.methods = [method]
        if method == "krylov":
            # Only the choice of method rests on this test, never the correctness of the result.
            symmetric = abs(v @ au - u @ av) <= 1e3 * eps * np.linalg.norm(au)
            self.methods = ["cg", "gmres"] if symmetric else ["bicgstab", "gmres"]

    def solve(self, right: Array, transposed: bool) -> Array:
        scale = float(np.linalg.norm(right))
        if scale == 0 or not np.isfinite(scale):
            return right * scale  # NaN must reach the gradient, where a GradScaler looks for it
        if not transposed and self.probe is not None:
            # A tangent's right-hand side is consistent even if A is singular. A random one is not.
            self._iterate(self.probe, True)
            self.probe = None
        return self._iterate(right, transposed)

    def _iterate(self, right: Array, transposed: bool) -> Array:
        scale = float(np.linalg.norm(right))
        right, product, best = right / scale, self.products[transposed], np.inf
        shape = (right.size, right.size)
        adjoint = self.products[not transposed]
        matrix = self.linalg.LinearOperator(shape, product, adjoint, dtype=np.float64)
        inverse = self.preconditioner
        if inverse is not None and transposed:
            inverse = inverse.T
        for method in self.methods:
            if callable(method):
                return np.asarray(self._by_user(method, matrix, right, transposed) * scale)
            options = {"maxiter": self.max_iterations, "rtol": self.tolerance, "M": inverse}
            if method == "gmres":  # counts restarts, not iterations
                restart = min(_RESTART, self.max_iterations)
                options.update(restart=restart, maxiter=self.max_iterations // restart)
            elif method == "minres":  # its tolerance is relative to ‖A‖‖x‖, which is laxer
                options.update(rtol=self.tolerance * 1e-4)
            with np.errstate(all="ignore"):
                solution, _ = getattr(self.linalg, method)(matrix, right, **options)
                residual = float(np.linalg.norm(product(solution) - right))
                if self._is_small(residual, solution):
                    return np.asarray(solution * scale)
            best = min(best, residual)
        raise SolveFailed(
            f"could not be solved with: {' and '.join(map(str, self.methods))} did not converge in "
            f"{self.max_iterations} iterations (relative residual {best:.1e}, wanted "
            f"{self.tolerance:.1e}). Unless it is singular, give a `preconditioner`, raise "
            '`max_iterations` or `linear_tolerance`, or pass linear_solver="dense"'
        )

    def _by_user(self, solve: Any, matrix: Any, right: Array, transposed: bool) -> Array:
        """Call the user's solver, and again on what it left over until that is small."""
        solution, rest = np.zeros(right.size), right
        for _ in range(_REFINEMENTS):
            size = np.linalg.norm(rest)
            found = solve(matrix, rest / size, transposed)
            found = np.asarray(found[0] if isinstance(found, tuple) else found)  # SciPy's (x, info)
            if found.size != right.size or found.dtype.kind not in "fiu":
                raise ValueError(
                    f"`linear_solver` must return {right.size} real numbers, but returned "
                    f"{found.dtype} of shape {found.shape}."
                )
            solution = solution + size * found.reshape(-1)
            rest = right - matrix @ solution
            residual = float(np.linalg.norm(rest))
            if self._is_small(residual, solution):
                return np.asarray(solution)
            if not residual < size / 2:
                break
        raise SolveFailed(
            f"could not be solved with: `linear_solver` left a relative residual of {residual:.1e},"
            f" where {self.tolerance:.1e} is wanted. It must solve with the operator that it is "
            "given, which in reverse mode is the transpose; or raise `linear_tolerance`"
        )

    def _is_small(self, residual: float, solution: Array) -> bool:
        attainable = min(self.rounding * np.linalg.norm(solution), 1e-3)
        return bool(residual <= 10 * self.tolerance + attainable)

"""Solving with the Jacobian of a residual, which is known only through its products."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._data.arrays import Array
from .._data.vectors import unit_vector

Product = Callable[[Array], Array]
KRYLOV_METHODS = ("cg", "minres", "bicgstab", "gmres")
_RESTART = 50


class SolveFailed(Exception):
    """The linear system has no reliable solution. The message says why."""


class DenseSolver:
    """Forms the matrix row by row and inverts it once, for any number of right-hand sides."""

    def __init__(self, size: int, transposed_product: Product, eps: float) -> None:
        matrix = np.array([transposed_product(unit_vector(size, i)) for i in range(size)])
        matrix = matrix.reshape(size, size)
        if not np.isfinite(matrix).all():
            raise SolveFailed("has entries that are NaN or infinite")
        # Equilibrate, so that the units of the equations and unknowns do not look like singularity.
        rows = _largest(matrix, axis=1)
        columns = _largest(matrix / rows, axis=0)
        matrix = matrix / rows / columns
        try:
            inverse = np.linalg.inv(matrix)
            condition = float(np.linalg.norm(matrix, 1) * np.linalg.norm(inverse, 1)) if size else 1
        except np.linalg.LinAlgError:
            condition = np.inf
        if not condition * eps < 0.1:
            raise SolveFailed(
                f"is singular (condition number {condition:.1e}), so the solution is not locally "
                "unique. Add the equations that pin it down, or regularise the problem"
            )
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
        method: str,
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
        if not np.isfinite(au).all():
            raise SolveFailed("has entries that are NaN or infinite")
        self.rounding = 10 * eps * np.linalg.norm(au) / np.linalg.norm(u)
        self.products = {False: product, True: transposed_product}
        self.methods = [method]
        if method == "krylov":
            # Only the choice of method rests on this test, never the correctness of the result.
            symmetric = abs(v @ au - u @ av) <= 1e3 * eps * np.linalg.norm(au)
            self.methods = ["cg", "gmres"] if symmetric else ["bicgstab", "gmres"]

    def solve(self, right: Array, transposed: bool) -> Array:
        scale = float(np.linalg.norm(right))
        if scale == 0 or not np.isfinite(scale):
            return right * scale  # NaN must reach the gradient, where a GradScaler looks for it
        right, product, best = right / scale, self.products[transposed], np.inf
        shape = (right.size, right.size)
        matrix = self.linalg.LinearOperator(shape, matvec=product, dtype=np.float64)
        inverse = self.preconditioner
        if inverse is not None and transposed:
            inverse = inverse.T
        for method in self.methods:
            options = {"maxiter": self.max_iterations, "rtol": self.tolerance, "M": inverse}
            if method == "gmres":  # counts restarts, not iterations
                restart = min(_RESTART, self.max_iterations)
                options.update(restart=restart, maxiter=self.max_iterations // restart)
            elif method == "minres":  # its tolerance is relative to ‖A‖‖x‖, which is laxer
                options.update(rtol=self.tolerance * 1e-4)
            with np.errstate(all="ignore"):
                solution, _ = getattr(self.linalg, method)(matrix, right, **options)
                residual = float(np.linalg.norm(product(solution) - right))
                attainable = min(self.rounding * np.linalg.norm(solution), 1e-3)
            if residual <= 10 * self.tolerance + attainable:
                return np.asarray(solution * scale)
            best = min(best, residual)
        raise SolveFailed(
            f"could not be solved with: {' and '.join(self.methods)} did not converge in "
            f"{self.max_iterations} iterations (relative residual {best:.1e}, wanted "
            f"{self.tolerance:.1e}). Give a `preconditioner`, raise `max_iterations` or "
            '`linear_tolerance`, or pass linear_solver="dense"'
        )

"""Solving with a batch of matrices: by their inverses, or through their products alone."""

import copy
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch

from .._data.arrays import Array
from .failure import SolveFailed
from .iterations import bicgstab, cg, dot
from .system import largest, some

Product = Callable[[Array], Array]
KRYLOV_METHODS = ("cg", "minres", "bicgstab", "gmres")
_RESTART = 50
_REFINEMENTS = 12
NOT_FINITE = "has entries that are NaN or infinite"
SINGULAR = (
    "is singular, so the solution is not locally unique, or is a multiple root. Add the equations "
    "that pin it down, or regularise the problem"
)


class Solver(Protocol):
    def solve(self, right: Array, transposed: bool) -> Array:
        """Return a solution for each right-hand side, `[batch, n]`, or raise `SolveFailed`.

        A singular matrix is no obstacle if the right-hand side is in its range.
        """

    def require_regular(self) -> None:
        """Raise `SolveFailed` if a matrix is singular."""

    def left_null_vectors(self) -> Array | None:
        """Return a random w with wᵀA = 0 for each example, or None if none is known."""


def solve_where_possible(solver: Solver, right: Array) -> tuple[Array, str]:
    """Return the solutions, with NaN for each that fails, and the reason for that."""
    failed, reason = some(~np.isfinite(right)), ""
    while not failed.all():
        try:
            found = solver.solve(np.where(failed[:, None], 0, right), False)
            return np.where(failed[:, None], np.nan, found), reason
        except SolveFailed as failure:
            known = failure.examples is not None and (failure.examples & ~failed).any()
            failed, reason = failed | (failure.examples if known else True), str(failure)
    return right * np.nan, reason


class DenseSolver:
    """Inverts each matrix once. A singular one gets its pseudo-inverse.

    `slack` is the share of a right-hand side that may lie outside the range, as rounding.
    """

    def __init__(self, matrices: Array, eps: float, slack: float = 1e-7) -> None:
        self.broken, self.slack = np.asarray(~np.isfinite(matrices).all((1, 2))), slack
        if self.broken.any():
            matrices = np.where(self.broken[:, None, None], np.eye(matrices.shape[1]), matrices)
        # Equilibrate, so that the units of the equations and unknowns do not look like singularity.
        sizes = np.abs(matrices)
        self.rows = _or_one(sizes.max(2, initial=0))
        sizes /= self.rows[:, :, None]
        self.columns = _or_one(sizes.max(1, initial=0))
        self.scaled = matrices / self.rows[:, :, None]
        self.scaled /= self.columns[:, None]
        inverse, zero_pivots = torch.linalg.inv_ex(torch.from_numpy(self.scaled))
        self.inverse: Array = inverse.numpy()
        self.limit = min(0.1 / eps, 3e13)  # the condition number from which a matrix is singular
        with np.errstate(all="ignore"):
            norms = largest(sizes.sum(1) / self.columns)
            self.condition = norms * largest(np.abs(self.inverse).sum(1))
        self.singular: Array = (zero_pivots.numpy() > 0) | ~(self.condition < self.limit)
        self.inverse[self.singular] = 0
        self.scaled = self.scaled[self.singular]
        self._null_spaces: dict[int, tuple[Array, Array]] | None = None

    def null_spaces(self) -> dict[int, tuple[Array, Array]]:
        """Return the left and right ones of each singular matrix, and set its pseudo-inverse."""
        if self._null_spaces is None:
            found = {}
            for i, matrix in zip(np.flatnonzero(self.singular), self.scaled, strict=True):
                u, s, vt = np.linalg.svd(matrix)
                rank = min(np.count_nonzero(s * self.limit > 3 * s[0]), len(s) - 1)
                self.inverse[i] = (vt[:rank].T / s[:rank]) @ u[:, :rank].T
                found[int(i)] = u[:, rank:].T, vt[rank:]
            self._null_spaces = found
        return self._null_spaces

    def solve(self, right: Array, transposed: bool) -> Array:
        if (broken := self.broken & some(right)).any():
            raise SolveFailed(NOT_FINITE, broken)
        right = right / (self.columns if transposed else self.rows)
        outside = np.zeros(len(right), bool)
        for i, spaces in self.null_spaces().items():
            outside[i] = (
                np.abs(spaces[transposed] @ right[i]).max() > self.slack * np.abs(right[i]).max()
            )
        if outside.any():
            raise SolveFailed(SINGULAR, outside)
        inverse = self.inverse.swapaxes(1, 2) if transposed else self.inverse
        solution: Array = (inverse @ right[:, :, None])[:, :, 0]
        return solution / (self.rows if transposed else self.columns)

    def require_regular(self) -> None:
        if self.singular.any():
            raise SolveFailed(SINGULAR, self.singular)

    def left_null_vectors(self) -> Array | None:
        if not self.singular.any():
            return None
        vectors, random = np.zeros(self.rows.shape), np.random.default_rng(0)
        for i, (left, _) in self.null_spaces().items():
            vectors[i] = random.uniform(1, 2, len(left)) @ left / self.rows[i]
        return vectors


def _or_one(sizes: Array) -> Array:
    return np.where(sizes > 0, sizes, 1)


class KrylovSolver:
    """Solves the batch as one block-diagonal system. A solution counts by its true residual.

    That must also be fairly small with the rows scaled alike, or large ones would hide the others.

    With `dense`, it makes that solver and hands over to it once it has spent about as many products
    as forming the matrices takes, or when a solve fails.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        product: Product,
        transposed_product: Product,
        eps: float,
        *,
        method: str | Callable[..., Any],
        tolerance: float | None,
        max_iterations: int,
        preconditioner: Any,
        dense: Callable[[], DenseSolver] | None,
    ) -> None:
        from scipy.sparse import linalg

        self.shape, self.make_dense = shape, dense
        self.dense: DenseSolver | None = None
        self.tolerance = eps ** (2 / 3) if tolerance is None else tolerance
        self.max_iterations = min(max_iterations, shape[1] // 2) if dense else max_iterations
        self.spent = 0  # products
        self.preconditioner = preconditioner
        if preconditioner is not None:
            self.preconditioner = linalg.aslinearoperator(preconditioner)
        u, v = np.random.default_rng(0).standard_normal((2, *shape))
        au, av = transposed_product(u), transposed_product(v)
        self.broken = ~np.isfinite(au).all(1)
        au, av = np.nan_to_num(au, posinf=0, neginf=0), np.nan_to_num(av, posinf=0, neginf=0)
        self.norms = np.linalg.norm(au, axis=1) / np.linalg.norm(u, axis=1)  # roughly those of A
        self.eps, self.products = eps, {False: product, True: transposed_product}
        self.probe: Array | None = u
        self.samples, self.row_sizes = {True: [au, av], False: []}, dict[bool, Array]()
        self.methods = [method]
        if method == "krylov":
            # Only the choice of method rests on this test, never the correctness of the result.
            symmetric = abs(dot(v, au) - dot(u, av)) <= 1e3 * eps * dot(au, au) ** 0.5
            self.methods = ["cg" if symmetric else "bicgstab", *([] if dense else ["gmres"])]

    def turn_dense_unless_regular(self) -> None:
        """A random right-hand side is outside the range of a singular A by far more than 1e-4."""
        if self.make_dense is None or self.dense is not None or self.probe is None:
            return
        loose = copy.copy(self)
        loose.tolerance = 1e-5
        try:
            loose._solve(self.probe, True)
            self.probe = None
        except (SolveFailed, RuntimeError):
            self.dense = self.make_dense()

    def require_regular(self) -> None:
        self.turn_dense_unless_regular()
        if self.dense is not None:
            self.dense.require_regular()
        elif self.probe is not None:
            self.solve(self.probe, True)
            self.probe = None

    def left_null_vectors(self) -> Array | None:
        return None if self.dense is None else self.dense.left_null_vectors()

    def solve(self, right: Array, transposed: bool) -> Array:
        if self.dense is None and not (self.make_dense and self.spent > self.shape[1]):
            try:
                return self._solve(right, transposed)
            except (SolveFailed, RuntimeError):
                if self.make_dense is None:
                    raise
        assert self.make_dense is not None
        self.dense = self.dense or self.make_dense()
        return self.dense.solve(right, transposed)

    def _row_sizes(self, transposed: bool) -> Array:
        """Return each row's size beside the largest, or ones if they are not far apart."""
        if transposed not in self.row_sizes:
            samples, random = self.samples[transposed], np.random.default_rng(1)
            for count in (2, 12):
                while len(samples) < count:
                    samples.append(self.products[transposed](random.standard_normal(self.shape)))
                sizes = np.nan_to_num(np.abs(samples).mean(0), posinf=0)
                sizes = _or_one(sizes / _or_one(largest(sizes))[:, None])
                if not (uneven := some(sizes < 1e-4)).any():
                    break
            self.row_sizes[transposed] = np.where(uneven[:, None], sizes, 1)
            self.samples[transposed] = []
        return self.row_sizes[transposed]

    def _residuals(self, rest: Array, right: Array, transposed: bool) -> Array:
        """Return the norms of what is left of right-hand sides of norm 1 or 0."""
        rest, right, sizes = (
            rest.reshape(self.shape),
            right.reshape(self.shape),
            self._row_sizes(transposed),
        )
        plain, scaled, whole = np.linalg.norm([rest, rest / sizes, right / sizes], axis=2)
        return np.asarray(np.maximum(plain, 1e-4 * scaled / _or_one(whole)))

    def _solve(self, right: Array, transposed: bool) -> Array:
        scales = np.hypot.reduce(right, axis=1, initial=0)  # norms that cannot underflow
        left = (scales > 0) & np.isfinite(scales)
        if (left & self.broken).any():
            raise SolveFailed(NOT_FINITE, left & self.broken)
        units = np.where(left[:, None], right, 0) / np.where(left, scales, 1)[:, None]
        solution, residuals = np.zeros(self.shape), np.ones(len(right))
        alone = left.sum() > 1 and not self.make_dense  # one example may hold up the others
        tries = [(method, False) for method in self.methods]
        if (self._row_sizes(transposed) < 1).any() and not callable(self.methods[0]):
            tries += [("bicgstab", True), *([] if self.make_dense else [("gmres", True)])]
        for group in (left.copy(), *(np.eye(len(left), dtype=bool) if alone else ())):
            for method, scaled in tries:
                if (chosen := group & left).any():
                    found, rest = self._iterate(method, units * chosen[:, None], transposed, scaled)
                    residuals = np.where(chosen, np.fmin(residuals, rest), residuals)
                    solved = chosen & self._is_small(rest, found)
                    solution[solved], left = found[solved], left & ~solved
        if left.any():
            raise SolveFailed(
                f"could not be solved with: {' and '.join(map(str, self.methods))} did not "
                f"converge in {self.max_iterations} iterations (relative residual "
                f"{residuals[left].max():.1e}, wanted {self.tolerance:.1e}). Unless it is "
                "singular, give a `preconditioner`, raise `max_iterations` or `linear_tolerance`, "
                'or pass linear_solver="dense"',
                left,
            )
        with np.errstate(invalid="ignore"):  # NaN must reach the gradient, for a GradScaler
            return np.asarray(solution * scales[:, None])

    def _iterate(
        self, method: Any, right: Array, transposed: bool, scaled: bool
    ) -> tuple[Array, Array]:
        """Return the solutions for right-hand sides of norm 1 or 0, and their residuals' norms."""
        from scipy.sparse import diags_array, linalg

        def times(flag: bool) -> Product:
            def product(v: Array) -> Array:
                self.spent += 1
                found = self.products[flag](v.reshape(self.shape))
                found[self.broken] = 0
                return found.ravel()

            return product

        shape, b = (right.size, right.size), right.ravel()
        matrix = linalg.LinearOperator(shape, times(transposed), times(not transposed), dtype=float)
        inverse = self.preconditioner
        options = {"maxiter": self.max_iterations, "rtol": self.tolerance / dot(b, b) ** 0.5}
        options["M"] = inverse = inverse.T if inverse is not None and transposed else inverse
        system = matrix, b
        if scaled:
            sizes = self._row_sizes(transposed).ravel()
            up, down = (linalg.aslinearoperator(diags_array(d)) for d in (1 / sizes, sizes))
            system, options["M"] = (
                (up @ matrix, up @ b),
                None if inverse is None else inverse @ down,
            )
        if method == "gmres":  # counts restarts, not iterations
            restart = min(_RESTART, self.max_iterations)
            options.update(restart=restart, maxiter=self.max_iterations // restart)
        elif method == "minres":  # its tolerance is relative to ‖A‖‖x‖, which is laxer
            options["rtol"] *= 1e-4
        with np.errstate(all="ignore"):
            if callable(method):
                solution = self._by_user(method, matrix, b, transposed)
            else:
                iterate: Any = {"cg": cg, "bicgstab": bicgstab}.get(method) or getattr(
                    linalg, method
                )
                solution, _ = iterate(*system, **options)
            rest = matrix @ solution - b
            return solution.reshape(self.shape), self._residuals(rest, b, transposed)

    def _by_user(self, solve: Any, matrix: Any, right: Array, transposed: bool) -> Array:
        """Call the user's solver for one example, and again on what it left until that is small."""
        solution, rest, before = np.zeros(right.size), right, np.inf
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
            (residual,) = self._residuals(rest, right, transposed)
            if self._is_small(np.array([residual]), solution[None]).all():
                return np.asarray(solution)
            if not residual < before / 2:
                break
            before = residual
        raise SolveFailed(
            f"could not be solved with: `linear_solver` left a relative residual of {residual:.1e},"
            f" where {self.tolerance:.1e} is wanted. It must solve with the operator that it is "
            "given, which in reverse mode is the transpose; or raise `linear_tolerance`"
        )

    def _is_small(self, residuals: Array, solutions: Array) -> Array:
        with np.errstate(all="ignore"):
            rounding = 10 * self.eps * self.norms * np.linalg.norm(solutions, axis=1)
        return np.asarray(residuals <= 10 * self.tolerance + np.minimum(rounding, 1e-3))

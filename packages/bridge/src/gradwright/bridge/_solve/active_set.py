"""From a point near a constrained minimum to the minimum itself, its active set and multipliers.

The problem is min f(x) with c(x) ≤ 0, or c(x) = 0 in the rows marked `equal`. A solver stops at a
tolerance, where nothing tells an active constraint from a close one: under an interior-point
method every multiplier is positive and no constraint is met exactly. So the solver's answer is only
a start. From there Newton steps solve the local quadratic problem exactly, which sorts the rows:

- *working* rows hold as equalities, have independent gradients, and fix the multipliers;
- *touching* rows are zero too but are not needed, for their multiplier is zero or other rows imply
  them. With x ≤ 1, the bound touches at the minimum of (x - 1)². A derivative exists only in those
  directions of the parameters that leave every touching row at zero;
- all others are slack, and play no part.

Matrices may be NumPy arrays or SciPy sparse arrays.
"""

from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._data.arrays import Array
from .kinks import Expansion, Stationarity, on_kinks
from .linear import SolveFailed, Solver, factorise

_EPS = 1e-14  # condition numbers from 1e13 count as singular
_TOUCH = 1e-9  # the relative size up to which a constraint or a multiplier is zero
_NEWTON_STEPS = 20


class Model(NamedTuple):
    """The problem to second order, at a point x `[n]` with multipliers `[m]`."""

    stationarity: Array  # [n], ∇f + Jᵀ·multipliers
    hessian: Any  # [n, n], its derivative by x
    values: Array  # [m], c(x); -inf in a row that is absent
    jacobian: Any  # [m, n]
    equal: Array  # [m], bool


class NotOptimal(Exception):
    """The point is infeasible or not stationary. The message says which, and by how much."""


class Optimum(NamedTuple):
    x: Array
    multipliers: Array
    working: Array  # [m], bool
    touching: Array  # [m], bool
    equal: Array
    jacobian: Any
    kkt: Solver | None  # of [[H, Jᵀ], [J, 0]] for the working rows; None if that is singular
    on_kink: bool = False

    def solve(self, right: Array, transposed: bool) -> Array:
        """Solve with the Jacobian of the equations of `OptimumCall`, whose unknowns are (x, y)."""
        assert self.kkt is not None
        n, touched = self.x.size, self.jacobian[np.flatnonzero(self.touching)]
        solution = right.copy()
        rows = np.concatenate([np.arange(n), n + np.flatnonzero(self.working)])
        if transposed:
            solution[:n] += touched.T @ right[n:][self.touching]
        solution[rows] = self.kkt.solve(solution[rows], False)
        if not transposed:
            solution[n:][self.touching] += touched @ solution[:n]
        return solution


Search = Generator[tuple[Array, Any], Model, tuple[Optimum, Expansion | None]]


def find_optima(
    starts: Sequence[tuple[Array, Array | None]],
    evaluate: Callable[[list[int], list[Array], list[Any]], Sequence[Model]],
    stationarity: Stationarity | None,
    tolerance: float,
) -> list[Optimum | NotOptimal]:
    """Refine each (x, multipliers or None), in step, so that a batch is evaluated together.

    `evaluate(examples, points, multipliers)` returns the models of those examples. `stationarity`
    returns their first field alone, for the search for kinks, which None skips. `tolerance` is
    how far x may be from the optimum, relative to its largest entry or to 1.
    """
    searches = [_search(x, multipliers, tolerance) for x, multipliers in starts]
    pending = {i: next(search) for i, search in enumerate(searches)}
    results: list[Any] = [None] * len(starts)
    expansions: dict[int, Expansion] = {}
    while pending:
        points, multipliers = map(list, zip(*pending.values(), strict=True))
        for i, model in zip([*pending], evaluate([*pending], points, multipliers), strict=True):
            try:
                with np.errstate(all="ignore"):
                    pending[i] = searches[i].send(model)
            except (StopIteration, NotOptimal) as end:
                results[i], expansion = end.value if isinstance(end, StopIteration) else (end, None)
                if expansion is not None:
                    expansions[i] = expansion
                del pending[i]
    for i in on_kinks(expansions, stationarity) if stationarity else ():
        results[i] = results[i]._replace(kkt=None, on_kink=True)
    return results


def _search(start: Array, multipliers: Array | None, tolerance: float) -> Search:
    x, scale = start, max(_largest(start), 1)
    model = yield x, multipliers
    if not _is_finite(model):
        raise NotOptimal("is a point where the problem or its derivatives are NaN or infinite")
    _require_feasible(model, model.values, tolerance * scale / 3)
    restated = multipliers is None  # so the solver may know a problem other than this one
    if multipliers is None:
        multipliers = _estimate_multipliers(model, tolerance * scale, scale)
        model = yield x, multipliers
    working = _guess_working_set(model, multipliers, scale)
    settled, last = False, 0.0
    for _ in range(_NEWTON_STEPS):
        step, optimum = _solve_model(model, x, multipliers, working, scale)
        if (distance := _largest(optimum.x - start)) > tolerance * scale:
            away = f"about {distance:.1e} away" if distance < 1e3 * scale else "far away, if any"
            raise NotOptimal(f"is not stationary: the nearest minimum is {away}")
        if restated and x is start and _holds_an_entry(model, start, optimum):
            return optimum._replace(kkt=None, on_kink=True), None
        unmoved = _largest(step) <= 1e-12 * _largest(x) and (
            _largest(optimum.multipliers - multipliers) <= 1e-9 * _largest(multipliers)
        )
        # Across a kink the matrix stays as it was too, but the steps do not shrink.
        shrunk = _largest(step) <= 1e-2 * last + _TOUCH * scale
        last = _largest(step)
        if unmoved or (settled and shrunk and (working == optimum.working).all()):
            _require_feasible(model, model.values + model.jacobian @ step, 1e-6 * scale)
            around = Expansion(x, multipliers, model.stationarity, model.hessian, model.jacobian)
            return optimum, around
        previous, multipliers, working = model, optimum.multipliers, optimum.working
        for fraction in (1, 0.5, 0.25, 0.1, 0.01, 0):  # a step may leave the domain of a log
            if _is_finite(model := (yield x + fraction * step, multipliers)):
                break
        x, settled = x + fraction * step, fraction == 1 and _alike(previous, model, working)
    return optimum._replace(kkt=None), None  # Newton is this slow only at a kink, or where flat


def _largest(array: Any) -> float:
    return float(np.abs(array if isinstance(array, np.ndarray) else array.data).max(initial=0))


def row_sums(matrix: Any) -> Array:
    sums: Array = abs(matrix) @ np.ones(matrix.shape[1])
    return sums


def _dense(matrix: Any) -> Array:
    return matrix if isinstance(matrix, np.ndarray) else np.asarray(matrix.toarray())


def _is_finite(model: Model) -> bool:
    parts = (model.stationarity, model.hessian, model.jacobian, np.maximum(model.values, 0))
    return bool(np.isfinite(sum(map(_largest, parts))))


def _alike(old: Model, new: Model, working: Array) -> bool:
    """Tell whether a step left the matrix as it was, so that the next one ends the search."""
    size = row_sums(new.hessian) + abs(new.jacobian).T @ working
    change = row_sums(new.hessian - old.hessian) + abs(new.jacobian - old.jacobian).T @ working
    return bool((change <= 1e-5 * size).all())


def _require_feasible(model: Model, values: Array, radius: float) -> None:
    violations = np.where(model.equal, np.abs(values), values)
    excess = violations - radius * row_sums(model.jacobian) - _TOUCH
    if (excess > 0).any():
        i = int(np.argmax(excess))
        kind = "an equality" if model.equal[i] else "an inequality"
        raise NotOptimal(f"is infeasible: {kind} constraint is violated by {violations[i]:.1e}")


def _holds_an_entry(model: Model, start: Array, optimum: Optimum) -> bool:
    """Notice a bound that only the solver knows, even if it moves x by less than the tolerance.

    It leaves an entry at a round number such as 0 or 0.25, off the minimum. And with that entry
    held, the other free entries are far closer to their best values than it is to its own.
    """
    step, rows, size = optimum.x - start, np.flatnonzero(optimum.working), _largest(start)
    moved = np.flatnonzero(np.abs(step) > 1e-6 * size)  # more than by rounding to single precision
    if not moved.size or optimum.kkt is None:
        return False
    start = np.where(np.abs(start) > 1e-12 * size, start, 0)
    # A listed bound that x is on explains its entry, even if the minimum is not on it.
    met = model.jacobian[np.abs(model.values) <= 1e-6 * size * row_sums(model.jacobian)]
    listed = met[np.count_nonzero(met, axis=1) == 1].any(0)
    moved = moved[~listed[moved]]
    held = [i for i in moved if np.float32(f"{start[i]:.2g}") == np.float32(start[i])]
    if not held or len(held) + rows.size >= start.size:
        return False
    forces = np.zeros((len(held), start.size + rows.size))
    forces[range(len(held)), held] = 1
    responses = np.array([optimum.kkt.solve(force, False)[: start.size] for force in forces]).T
    rest = step - responses @ np.linalg.lstsq(responses[held], step[held], rcond=1e-12)[0]
    # A solver that never left a start of zeros has shown nothing of its accuracy.
    return bool(np.delete(start, held).any()) and _largest(rest) < 1e-2 * _largest(step[held])


def _distances(model: Model) -> tuple[Array, Array]:
    """Return how far x is inside each constraint, and the norms of their gradients."""
    norms = np.maximum(row_sums(model.jacobian), 1e-300)
    return np.where(model.equal, 0, -model.values / norms), norms


def _estimate_multipliers(model: Model, radius: float, scale: float) -> Array:
    """Fit the gradient with the nearby constraints, each the dearer the farther it is."""
    distances, norms = _distances(model)
    near, multipliers = np.flatnonzero(distances <= radius), np.zeros(norms.size)
    if near.size:
        prices = np.diag(np.maximum(distances[near], 0) / scale)
        matrix = np.vstack([_dense(model.jacobian[near]).T / norms[near], prices])
        right = np.concatenate([-model.stationarity, np.zeros(near.size)])
        multipliers[near] = np.linalg.lstsq(matrix, right, rcond=1e-12)[0] / norms[near]
    return np.where(model.equal, multipliers, np.maximum(multipliers, 0))


def _curvature(model: Model, gradient: Array, scale: float) -> float:
    return _largest(model.hessian) + _largest(gradient) / scale or 1.0


def _guess_working_set(model: Model, multipliers: Array, scale: float) -> Array:
    """Take the rows whose multiplier outweighs their slack."""
    distances, norms = _distances(model)
    curvature = _curvature(model, model.jacobian.T @ multipliers, scale)
    return np.asarray(model.equal | (multipliers * norms > curvature * np.maximum(distances, 0)))


def _independent(model: Model, working: Array) -> Array:
    """Drop the rows that others imply, keeping equalities first and then the nearest."""
    rows = np.flatnonzero(working)
    rows = rows[np.lexsort((_distances(model)[0][rows], ~model.equal[rows]))]
    gradients, kept, rank = _dense(model.jacobian[rows]), np.zeros_like(working), 0
    basis = np.zeros(gradients.shape)
    for row, gradient in zip(rows, gradients, strict=True):
        rest = gradient
        for _ in range(2):  # one pass of Gram-Schmidt leaves too much rounding
            rest = rest - (basis[:rank] @ rest) @ basis[:rank]
        if (norm := np.linalg.norm(rest)) > 1e-6 * np.linalg.norm(gradient):
            basis[rank], kept[row], rank = rest / norm, True, rank + 1
    return kept


def _factorise(model: Model, working: Array, shift: float = 0) -> Solver | None:
    h, j, n = model.hessian, model.jacobian[np.flatnonzero(working)], model.stationarity.size
    if isinstance(h, np.ndarray):
        matrix = np.zeros((n + len(j),) * 2)
        matrix[:n, :n], matrix[:n, n:], matrix[n:, :n] = h + shift * np.eye(n), j.T, j
    else:
        from scipy import sparse

        matrix = sparse.bmat([[h + shift * sparse.identity(n), j.T], [j, None]])
    try:
        return factorise(matrix, _EPS)
    except SolveFailed:
        return None


def _solve_model(
    model: Model, x: Array, multipliers: Array, working: Array, scale: float
) -> tuple[Array, Optimum]:
    """Return the step to the minimum of the model, by changing one working row at a time."""
    h, c, j, equal, n = model.hessian, model.values, model.jacobian, model.equal, x.size
    gradient, norms = model.stationarity - j.T @ multipliers, row_sums(j)
    working, needed, hopeless = working.copy(), np.zeros_like(working), np.zeros_like(working)
    for _ in range(50 + 3 * min(c.size, 300)):
        if (kkt := _factorise(model, working)) is None:
            working = _independent(model, working)
            kkt = _factorise(model, working)
        # Along a flat direction a little curvature gives a long step, which finds the next row.
        solver = kkt or _factorise(model, working, 1e-7 * _curvature(model, gradient, scale))
        if solver is None:
            break
        solution = solver.solve(np.concatenate([-gradient, -c[working]]), False)
        step, multipliers = solution[:n], np.zeros(c.size)
        multipliers[working] = solution[n:]
        after, size = c + j @ step, max(_largest(x), _largest(x + step))
        zero = norms * (_TOUCH * size + _EPS)
        if (violated := (after > zero) & ~(working | equal | hopeless)).any():
            i = int(np.argmin(np.where(violated, np.maximum(-c, 0) / (after - c + 1e-300), np.inf)))
            hopeless[i] = not _make_room(model, solver, working, multipliers, i)
            working[i] = needed[i] = not hopeless[i]
            continue
        # A multiplier is zero if it is negligible in the stationarity of every variable.
        forces = abs(h) @ np.abs(x + step) + np.abs(gradient) + abs(j).T @ np.abs(multipliers)
        noise = _TOUCH * forces + _EPS * (row_sums(h) + _largest(forces)) + 1e-300
        strength = multipliers * (abs(j) @ (1 / noise))
        # A row that had to be put back stays, unless its multiplier is clearly negative.
        if (idle := working & ~equal & (strength <= np.where(needed, -1, 1))).any():
            working[np.argmin(np.where(idle, strength, np.inf))] = False
            continue
        touching = ~working & (equal | (after >= -zero))
        return step, Optimum(x + step, multipliers, working, touching, equal, j, kkt)
    raise NotOptimal("is not stationary: no multipliers fit its constraints")


def _make_room(model: Model, kkt: Solver, working: Array, multipliers: Array, i: int) -> bool:
    """If the working rows imply row i, drop the one it replaces. Tell whether it can join them."""
    rows, row = np.flatnonzero(working), _dense(model.jacobian[[i]])[0]
    weights = kkt.solve(np.concatenate([row, np.zeros(rows.size)]), False)[row.size :]
    if _largest(row - model.jacobian[rows].T @ weights) > 1e-7 * _largest(row):
        return True
    replaceable = ~model.equal[rows] & (weights > _TOUCH * _largest(weights))
    if replaceable.any():
        working[rows[np.argmin(np.where(replaceable, multipliers[rows] / weights, np.inf))]] = False
    return bool(replaceable.any())

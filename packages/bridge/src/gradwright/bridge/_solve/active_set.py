"""From points near constrained minima to the minima themselves, their active sets and multipliers.

The problem is min f(x) with c(x) ≤ 0, or c(x) = 0 in the rows marked `equal`. A solver stops at a
tolerance, where nothing tells an active constraint from a close one: under an interior-point
method every multiplier is positive and no constraint is met exactly. So the solver's answer is only
a start. From there Newton steps solve the local quadratic problem exactly, which sorts the rows:

- *working* rows hold as equalities, have independent gradients, and fix the multipliers;
- *touching* rows are zero too but are not needed, for their multiplier is zero or other rows imply
  them. With x ≤ 1, the bound touches at the minimum of (x - 1)². A derivative exists only in those
  directions of the parameters that leave every touching row at zero;
- all others are slack, and play no part.

Every array has a leading batch axis.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._data.arrays import Array
from .failure import ExampleError
from .kkt import EPS, Kkt, cancelling_weights, curves_upwards, fit_rows
from .matrices import Matrices
from .system import largest, some

_TOUCH = 1e-9  # the relative size up to which a constraint or a multiplier is zero
_NEWTON_STEPS = 20


class Model(NamedTuple):
    """The problem to second order, at a point x `[n]` with multipliers `[m]`."""

    stationarity: Array  # [n], ∇f + Jᵀ·multipliers
    hessian: Matrices  # [n, n], its derivative with respect to x
    values: Array  # [m], c(x); -inf in a row that is absent
    jacobian: Matrices  # [m, n]
    equal: Array  # [m], bool

    def take(self, examples: Array) -> "Model":
        return Model(*(p.take(examples) if isinstance(p, Matrices) else p[examples] for p in self))  # type: ignore[arg-type]


class Optimum(NamedTuple):
    x: Array
    multipliers: Array
    working: Array  # [m], bool
    touching: Array  # [m], bool
    equal: Array
    kkt: Kkt  # of the working rows


class NotOptimal(ExampleError):
    """The point is no minimum. The message says why, and by how much."""


class Infeasible(NotOptimal):
    pass


class Saddle(NotOptimal):
    pass


class Unsettled(NotOptimal):
    """Newton's method is slow only at a kink, or where the problem is flat."""


class Degenerate(NotOptimal):
    """The point is a minimum only if a constraint with a zero multiplier holds it."""


# (x, multipliers, the last model, whose matrices are to be kept if they still hold) -> the model
Evaluate = Callable[[Array, Array, Model | None], Model]


def find_minima(
    start: Array, multipliers: Array, evaluate: Evaluate, tolerance: float, estimate: bool
) -> Optimum:
    """Refine the solver's points, or raise `NotOptimal` for the examples where that fails.

    `tolerance` is how far x may be from the minimum, relative to its largest entry or to 1. With
    `estimate`, the solver gave no multipliers, and those passed here are zero.
    """
    x, scale = start, np.maximum(largest(start), 1)
    model = evaluate(x, multipliers, None)
    _require_feasible(model, model.values, tolerance * scale / 3)
    if (wrong := ~_is_finite(model)).any():
        raise NotOptimal(
            "is a point where the problem or its derivatives are NaN or infinite", wrong
        )
    if estimate and (multipliers := _estimated_multipliers(model, tolerance, scale)).any():
        model = evaluate(x, multipliers, model)
    working, kkt = _guess_working_set(model, multipliers, scale), None
    settled, last = np.zeros(len(x), bool), np.zeros(len(x))
    for _ in range(_NEWTON_STEPS):
        optimum = _solve_model(model, x, multipliers, working, scale, kkt)
        step, distances = optimum.x - x, largest(optimum.x - start)
        if (wrong := ~(distances <= tolerance * scale)).any():
            k = np.argmax(wrong)
            away = (
                f"about {distances[k]:.1e} away"
                if distances[k] < 1e3 * scale[k]
                else "far away, if any"
            )
            raise NotOptimal(f"is not stationary: the nearest minimum is {away}", wrong)
        unmoved = largest(step) <= 1e-12 * largest(x)
        done = unmoved & (largest(optimum.multipliers - multipliers) <= 1e-9 * largest(multipliers))
        # Across a kink the matrix stays as it was too, but the steps do not shrink.
        shrunk = largest(step) <= 1e-2 * last + _TOUCH * scale
        done |= settled & shrunk & (working == optimum.working).all(1)
        if done.all():
            _require_feasible(model, model.values + model.jacobian.dot(step), 1e-6 * scale)
            _require_minimum(model, optimum, scale)
            return optimum._replace(x=np.where(unmoved[:, None], x, optimum.x))
        previous, working, kkt = model, optimum.working, optimum.kkt
        multipliers = np.where(done[:, None], multipliers, optimum.multipliers)
        fractions = np.where(done | unmoved, 0, 1.0)
        for shorter in (0.5, 0.25, 0.1, 0.01, 0, None):  # a step may leave the domain of a log
            model = evaluate(x + fractions[:, None] * step, multipliers, previous)
            if (finite := _is_finite(model)).all():
                break
            if shorter is None:
                raise NotOptimal("is a point where the second derivatives are not finite", ~finite)
            fractions = np.where(finite, fractions, np.minimum(fractions, shorter))
        x, last = x + fractions[:, None] * step, np.where(done, last, largest(step))
        settled = done | ((unmoved | (fractions == 1)) & _alike(previous, model, working))
    raise Unsettled("is not an isolated minimum", ~done)


def _is_finite(model: Model) -> Array:
    parts = (model.stationarity, model.hessian.row_sums, model.jacobian.row_sums)
    return np.asarray(np.isfinite(sum(map(largest, parts)) + largest(np.maximum(model.values, 0))))


def _alike(old: Model, new: Model, working: Array) -> Array:
    """Tell whether a step left the matrix as it was, so that the next one ends the search."""
    random = np.random.default_rng(0)
    v, y = (
        random.uniform(1, 2, old.stationarity.shape),
        working * random.uniform(1, 2, working.shape),
    )
    before, after = (m.hessian.dot(v) + m.jacobian.transposed_dot(y) for m in (old, new))
    size = new.hessian.row_sums + new.jacobian.magnitudes.transposed_dot(y)
    return np.asarray((np.abs(after - before) <= 1e-5 * size).all(1))


def _require_feasible(model: Model, values: Array, radius: Array) -> None:
    violations = np.where(model.equal, np.abs(values), values)
    excess = np.nan_to_num(violations - radius[:, None] * model.jacobian.row_sums - _TOUCH)
    if (wrong := some(excess > 0)).any():
        k = np.argmax(wrong)
        i = np.argmax(excess[k])
        kind = "an equality" if model.equal[k, i] else "an inequality"
        raise Infeasible(
            f"is infeasible: {kind} constraint is violated by {violations[k, i]:.1e}", wrong
        )


def _require_minimum(model: Model, optimum: Optimum, scale: Array) -> None:
    curvature = _curvature(model, model.jacobian.transposed_dot(optimum.multipliers), scale)
    wrong = ~curves_upwards(model.hessian, model.jacobian, optimum.working, curvature)
    if (held := wrong & some(optimum.touching & ~model.equal)).any():
        raise Degenerate("is degenerate", held)
    if wrong.any():
        raise Saddle(
            "is a saddle point or a maximum, and not a minimum: the objective falls along a "
            "direction that the constraints leave free",
            wrong,
        )


def _distances(model: Model) -> tuple[Array, Array]:
    """Return how far x is inside each constraint, and the norms of their gradients."""
    norms = np.maximum(model.jacobian.row_sums, 1e-300)
    return np.where(model.equal, 0, np.maximum(-model.values / norms, 0)), norms


def _estimated_multipliers(model: Model, tolerance: float, scale: Array) -> Array:
    """Fit the gradient with the nearby constraints, each the dearer the farther it is."""
    distances, norms = _distances(model)
    prices = distances / scale[:, None]
    near = (prices <= tolerance) & (model.jacobian.row_sums > 0)
    found = fit_rows(model.jacobian, near, 1 / norms, prices, -model.stationarity) / norms
    return np.where(model.equal, found, np.maximum(found, 0))


def _curvature(model: Model, gradient: Array, scale: Array) -> Array:
    curvature = largest(model.hessian.row_sums) + largest(gradient) / scale
    return np.where(curvature > 0, curvature, 1)


def _guess_working_set(model: Model, multipliers: Array, scale: Array) -> Array:
    """Take the rows whose multiplier outweighs their slack."""
    distances, norms = _distances(model)
    curvature = _curvature(model, model.jacobian.transposed_dot(multipliers), scale)
    return np.asarray(model.equal | (multipliers * norms > curvature[:, None] * distances))


def _independent(model: Model, working: Array) -> Array:
    """Drop one example's rows that others imply, keeping equalities first and then the nearest."""
    rows = np.flatnonzero(working)
    rows = rows[np.lexsort((_distances(model)[0][0, rows], ~model.equal[0, rows]))]
    j, kept = model.jacobian, np.zeros_like(working)
    if j.pattern is None:
        gradients = j.values[0, rows]
        kept[rows] = _first_basis(gradients / (np.linalg.norm(gradients, axis=1)[:, None] + 1e-300))
    else:  # the rows to drop are the last that take part in each way of cancelling
        kept[rows] = ~_first_basis(cancelling_weights(j.blocks[rows])[::-1])[::-1]
    return kept


def _first_basis(vectors: Array) -> Array:
    """Tell which vectors, of length at most 1, are no combination of those before them."""
    basis, is_new, rank = np.zeros(vectors.shape), np.zeros(len(vectors), bool), 0
    for i, rest in enumerate(vectors):
        if rank == vectors.shape[1]:
            break
        for _ in range(2):  # one pass of Gram-Schmidt leaves too much rounding
            rest = rest - (basis[:rank] @ rest) @ basis[:rank]
        if (norm := np.linalg.norm(rest)) > 1e-6:
            basis[rank], is_new[i], rank = rest / norm, True, rank + 1
    return is_new


def _factors(model: Model, working: Array, known: Kkt | None) -> Kkt:
    """Factor with the working rows, first dropping in place those that others imply."""
    same = known is not None and known.hessian is model.hessian and known.jacobian is model.jacobian
    if known is not None and same and (known.rows == working).all():
        return known
    kkt = Kkt(model.hessian, model.jacobian, working)
    for i in np.flatnonzero(kkt.singular):
        working[i] = _independent(model.take(np.array([i])), working[i])
    return kkt if (kkt.rows == working).all() else Kkt(model.hessian, model.jacobian, working)


def _solve_model(
    model: Model, x: Array, multipliers: Array, working: Array, scale: Array, kkt: Kkt | None
) -> Optimum:
    """Find the minima of the models, by changing one working row of each at a time."""
    gradient = model.stationarity - model.jacobian.transposed_dot(multipliers)
    state = _Rows(working.copy(), *np.zeros((3, *working.shape), bool))
    step, multipliers, left = np.zeros(x.shape), np.zeros(working.shape), np.arange(len(x))
    for _ in range(50 + 3 * min(working.shape[1], 300)):
        part, rows = model.take(left), _Rows(*(flags[left] for flags in state))
        solver = kkt = _factors(part, rows.working, kkt)
        if kkt.singular.any():
            # Along a flat direction a little curvature gives a long step, which finds the next row.
            shift = 1e-7 * _curvature(part, gradient[left], scale[left]) * kkt.singular
            solver = Kkt(part.hessian, part.jacobian, rows.working, shift)
            if solver.singular.any():
                left = left[solver.singular]
                break
        solution = solver.solve(
            np.hstack([-gradient[left], np.where(rows.working, -part.values, 0)])
        )
        step[left], multipliers[left] = np.split(solution, [x.shape[1]], 1)
        changed = _change_a_row(part, rows, solver, x[left], gradient[left], solution)
        for flags, new in zip(state, rows, strict=True):
            flags[left] = new
        if not (left := left[changed]).size:
            kkt = _factors(model, state.working, kkt)
            return Optimum(x + step, multipliers, state.working, state.touching, model.equal, kkt)
    wrong = np.isin(np.arange(len(x)), left)
    raise NotOptimal("is not stationary: no multipliers fit its constraints", wrong)


class _Rows(NamedTuple):
    working: Array
    touching: Array
    needed: Array  # those that had to be put back
    hopeless: Array  # those that are violated, and cannot join the working rows


def _change_a_row(
    model: Model, rows: _Rows, kkt: Kkt, x: Array, gradient: Array, solution: Array
) -> Array:
    """Add each example's first violated row, or else drop its idlest. Tell which have changed."""
    h, c, j, equal = model.hessian, model.values, model.jacobian, model.equal
    step, multipliers = np.split(solution, [x.shape[1]], 1)
    after, size = c + j.dot(step), np.maximum(largest(x), largest(x + step))
    zero = j.row_sums * (_TOUCH * size[:, None] + EPS)
    rows.touching[:] = ~rows.working & (equal | (after >= -zero))
    violated = (after > zero) & ~(rows.working | equal | rows.hopeless)
    # A multiplier is zero if it is negligible in the stationarity of every variable.
    forces = h.magnitudes.dot(np.abs(x + step)) + np.abs(gradient)
    forces += j.magnitudes.transposed_dot(np.abs(multipliers))
    noise = _TOUCH * forces + EPS * (h.row_sums + largest(forces)[:, None]) + 1e-300
    strength = multipliers * j.magnitudes.dot(1 / noise)
    # A row that had to be put back stays, unless its multiplier is clearly negative.
    idle = rows.working & ~equal & (strength <= np.where(rows.needed, -1, 1))
    idle &= ~some(violated)[:, None]
    if violated.any():
        joining = _least(np.maximum(-c, 0) / (after - c + 1e-300), violated)
        # If the working rows imply the new one, it replaces one of them.
        row = j.transposed_dot(joining.astype(float))
        weights = kkt.solve(np.hstack([row, np.zeros(c.shape)]))[:, x.shape[1] :]
        implied = (largest(row - j.transposed_dot(weights)) <= 1e-7 * largest(row))[:, None]
        replaceable = (
            implied & rows.working & ~equal & (weights > _TOUCH * largest(weights)[:, None])
        )
        hopeless = joining & implied & ~some(replaceable)[:, None]
        rows.hopeless[hopeless] = True
        rows.working[_least(multipliers / weights, replaceable)] = False
        rows.working[joining & ~hopeless] = rows.needed[joining & ~hopeless] = True
    if idle.any():
        rows.working[_least(strength, idle)] = False
    return np.asarray(some(violated | idle))


def _least(values: Array, among: Array) -> Array:
    """Return a mask of each example's least value among some, if it has any."""
    best = np.argmin(np.where(among, np.nan_to_num(values), np.inf), 1)
    return np.asarray(among & (np.arange(among.shape[1]) == best[:, None]))

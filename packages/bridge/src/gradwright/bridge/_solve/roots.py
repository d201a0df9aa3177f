"""Judging whether a point is near enough to a simple root for its derivative to be the root's.

An entry is near if a Newton step moves it little *beside its own size*. One that should be zero
has no size, and any noise fails that test. Such an entry passes if the step is small beside the
rest of the problem and does not change the derivative, which is then taken after the step.
Everything here works on a batch, `[batch, n]`.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._data.arrays import Array, inexact, on_host
from .failure import ExampleError, SolveFailed
from .linear import Solver, solve_where_possible
from .system import System, doubles, largest, some

_MOST_STEPS = 5
MULTIPLE_ROOT = (
    "is singular to within the accuracy of the solution, as at a double root. Move the parameters "
    "off this point, or tighten the solver if the root is simple"
)


class NotARoot(ExampleError):
    """The message says how far the point is from a root."""


class Problem(NamedTuple):
    value_at: Callable[[Array], Array]
    system_at: Callable[[Array], System]
    unshared: Callable[[System], System]
    solver_of: Callable[[System], Solver]
    tolerance: float


def nearest_root(system: System, problem: Problem, thorough: bool) -> System:
    """Return the system at which to differentiate: this one, or one a Newton step further.

    Unless `thorough`, a residual that is small beside the terms of each equation is enough. That
    saves a linear solve, but overlooks an unknown that every equation dwarfs.
    """
    x, r, tolerance = system.point, system.value, problem.tolerance
    if not r.any():
        return system
    norms = np.linalg.norm(r, axis=1)
    if (wrong := ~np.isfinite(r).all(1)).any():
        raise NotARoot(f"its norm is {norms[wrong][0]:.1e}", wrong)
    change = np.abs(problem.value_at(x * (1 + tolerance)) - r)
    small_in_norm = (norms == 0) | (norms <= np.linalg.norm(change, axis=1))
    share = 8 * np.finfo(np.float64).eps / tolerance if thorough else 1
    left = ~(small_in_norm & _small_beside_terms(system, problem, change, share))
    if not left.any():
        return system
    step, reason = solve_where_possible(problem.solver_of(system), -r * left[:, None])
    # Where the residual is small, a failed solve is left for the derivative to raise on.
    if (wrong := some(np.isnan(step)) & ~small_in_norm).any():
        raise NotARoot(f"its norm is {norms[wrong][0]:.1e}, and its Jacobian there {reason}", wrong)
    step = np.nan_to_num(step)
    far = some(np.abs(step) > tolerance * np.abs(x))
    wrong = far & (largest(step) > tolerance * np.maximum(largest(x), 1))
    if far.any() and not wrong.any():
        moved = problem.system_at(x + step * far[:, None])
        wrong = far & ~_same_derivative(system, moved, problem, step * far[:, None], far)
        system = moved
    if wrong.any():
        k = int(np.argmax(wrong))
        i = _worst(x, step, tolerance)[k]
        raise NotARoot(
            f"its norm is {norms[k]:.1e}, which puts the root about {abs(step[k, i]):.1e} away "
            f"from entry {i}, of size {abs(x[k, i]):.1e}",
            wrong,
        )
    return _settled(system, problem, step * ~far[:, None])


def _settled(system: System, problem: Problem, step: Array) -> System:
    """Take Newton steps while they change A, as even a small one does where x is large.

    The step after the next, with the same A, is to the next as half the change of A is to A.
    """
    for _ in range(_MOST_STEPS):
        x, moving = system.point, some(step)[:, None]
        if not moving.any():
            break
        after = problem.value_at(x + step) * moving
        rest = largest(solve_where_possible(problem.solver_of(system), after)[0])
        allowed = problem.tolerance * largest(step) + 1e3 * system.eps * largest(x)
        if not (moving := (rest > allowed)[:, None]).any():
            break
        system = problem.system_at(x + step * moving)
        step = solve_where_possible(problem.solver_of(system), -system.value * moving)[0]
        step = np.nan_to_num(step)
    return system


def require_simple(
    x: Array,
    r: Array,
    solver: Solver,
    value_at: Callable[[Array], Array],
    tolerance: float,
    thorough: Array,
    skipped: Array,
) -> None:
    """Raise `SolveFailed` at a multiple root, where A is regular only by the error in x.

    Around a simple root the equations are linear over some range of steps that are well above that
    error. Around a multiple one, rounding or the error reaches to where they curve. On an example
    that is not `thorough`, no linear solve is spent if each equation by itself is nearly linear.
    """

    def miss(step: Array, chosen: Array) -> Array:
        """Return by how much A misjudges a step, from the change that it makes in r."""
        change = np.where(chosen[:, None], value_at(x + step * chosen[:, None]) - r, 0)
        return solve_where_possible(solver, change)[0] - step

    spread = np.arange(x.shape[1])
    probe, other = (
        x * max(tolerance, 1e-4) * (1 + spread * gap % 1) for gap in (0.618034, 0.414214)
    )
    curved = np.ones(x.shape, bool) & ~thorough[:, None]
    for step in (probe, other):  # along one, a row may be flat by accident
        if curved.any():
            once = value_at(x + step) - r
            curved &= np.abs(value_at(x + 2 * step) - r - 2 * once) > np.abs(once) / 2
    if not (left := (thorough | some(curved)) & ~skipped).any():
        return
    way = miss(probe, left)  # if A is nearly singular, this is the direction in which it is
    left &= some(np.abs(way) > 0.1 * np.abs(probe) + 1e-9 * largest(probe)[:, None])
    if not left.any():
        return
    way = np.where(left[:, None], way / largest(way)[:, None], 1)
    newton = np.nan_to_num(solve_where_possible(solver, r * left[:, None])[0])
    error = np.abs((newton * way).sum(1)) / (way * way).sum(1)
    shortest = np.maximum(error * max(4, 0.01 / tolerance), 1e-15 * largest(x * way)).clip(1e-30)
    for side in (way, -way):
        length, before = shortest, np.zeros(len(x), bool)
        while (chosen := left & (length <= 100 * np.maximum(largest(x), 1))).any():
            fits = chosen & (largest(miss(length[:, None] * side, chosen)) <= length / 4)
            left &= ~(fits & before)  # one fit may be an accident of rounding
            length, before = 4 * length, fits
    if left.any():
        raise SolveFailed(MULTIPLE_ROOT, left)


def _small_beside_terms(system: System, problem: Problem, change: Array, share: float) -> Array:
    """Tell whether moving x by the tolerance can change each equation by more than r."""
    x, r = system.point, system.value
    for seed in range(3 if share == 1 else 1):
        if (np.abs(r) <= share * change).all():
            break
        signs = np.random.default_rng(seed).uniform(-1, 1, x.shape[1])
        change = np.fmax(change, np.abs(problem.value_at(x * (1 + problem.tolerance * signs)) - r))
    return np.asarray(((r == 0) | (np.abs(r) <= share * change)).all(1))


def _worst(x: Array, step: Array, tolerance: float) -> Array:
    return np.asarray(np.argmax(np.abs(step) * (np.abs(step) > tolerance * np.abs(x)), 1))


def _same_derivative(
    system: System, moved: System, problem: Problem, step: Array, chosen: Array
) -> Array:
    x, size, tolerance = system.point, np.abs(step), problem.tolerance
    # If A is as it was, the same residual asks for the same step.
    again = solve_where_possible(problem.solver_of(moved), -system.value * chosen[:, None])[0]
    noise = (largest(step) * (system.eps**0.25 + 10 * largest(step)))[:, None]
    same = (np.abs(again - step) <= 100 * tolerance * size + tolerance * np.abs(x) + noise).all(1)
    worst = np.arange(len(x)), _worst(x, step, tolerance)
    size = size[worst]
    is_zero = np.abs(moved.point[worst]) <= 10 * tolerance * size
    passes = (size <= tolerance) & (is_zero | (size <= tolerance * largest(x)))
    if not (left := chosen & same & ~passes).any():
        return np.asarray(same)
    # The entry's own scale is how far it moves when the parameters change by their own size.
    units = np.zeros(x.shape)
    units[worst] = left
    try:
        before, after = (_sensitivities(s, problem, units) for s in (system, moved))
    except SolveFailed:
        return np.asarray(same & passes)
    scale = np.abs(after).sum(1)
    unchanged = is_zero | (np.abs(after - before).sum(1) <= 10 * tolerance * scale)
    return np.asarray(same & (passes | (unchanged & (size <= tolerance * np.maximum(scale, 1)))))


def _sensitivities(system: System, problem: Problem, units: Array) -> Array:
    """Return p · ∂xᵢ/∂p for each entry of the parameters, with 1 in place of a p that is 0."""
    u, system = problem.solver_of(system).solve(units, True), problem.unshared(system)
    found = system.pull(u, [inexact(p.dtype) for p in system.p])
    pairs = [(g, p.detach()) for g, p in zip(found, system.p, strict=True) if g is not None]
    parts = on_host([(g.conj() * p.where(p != 0, 1)).real[..., None].flatten(1) for g, p in pairs])
    return np.concatenate([np.zeros((len(u), 0)), *map(doubles, parts)], 1)

"""Judging whether a point is near enough to a root for its derivative to be the root's.

An entry is near if a Newton step moves it little *beside its own size*. One that should be zero
has no size, and any noise fails that test. Such an entry passes if the step is small beside the
rest of the problem and does not change the derivative, which is then taken after the step.
"""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from .._data.arrays import Array, inexact, on_host
from .._data.vectors import unit_vector
from .linear import SolveFailed, Solver
from .system import System, doubles

_MOST_STEPS = 5


class NotARoot(Exception):
    """The message says how far the point is from a root."""


def nearest_root(
    system: System,
    value_at: Callable[[Array], Array],
    system_at: Callable[[Array], System],
    solver_of: Callable[[System], Solver],
    tolerance: float,
    thorough: bool,
) -> System:
    """Return the system at which to differentiate: this one, or one a Newton step further.

    Unless `thorough`, a residual that is small beside the terms of each equation is enough. That
    saves a linear solve, but overlooks an unknown that every equation dwarfs.
    """
    x, r = system.point, system.value
    if not r.any():
        return system
    described = f"its norm is {np.linalg.norm(r):.1e}"
    if not np.isfinite(r).all():
        raise NotARoot(described)
    with np.errstate(all="ignore"):
        change = np.abs(value_at(x * (1 + tolerance)) - r)
        small_in_norm = np.linalg.norm(r) <= np.linalg.norm(change)
        share = 8 * np.finfo(np.float64).eps / tolerance if thorough else 1
        if small_in_norm and _small_beside_terms(system, value_at, change, tolerance, share):
            return system
    try:
        step = -solver_of(system).solve(r, False)
        if (np.abs(step) <= tolerance * np.abs(x)).all():
            return _settled(system, step, value_at, system_at, solver_of, tolerance)
        if np.abs(step).max() <= tolerance * max(np.abs(x).max(), 1):
            moved = system_at(x + step)
            if _same_derivative(system, moved, solver_of, step, tolerance):
                return moved
    except SolveFailed as failure:
        if small_in_norm:  # the derivative will raise, if it is ever taken
            return system
        raise NotARoot(f"{described}, and its Jacobian there {failure}") from None
    i = _worst(x, step, tolerance)
    raise NotARoot(
        f"{described}, which puts the root about {abs(step[i]):.1e} away from entry {i}, of size "
        f"{abs(x[i]):.1e}"
    )


def _settled(
    system: System,
    step: Array,
    value_at: Callable[[Array], Array],
    system_at: Callable[[Array], System],
    solver_of: Callable[[System], Solver],
    tolerance: float,
) -> System:
    """Take Newton steps while they change A, as even a small one does where x is large.

    The step after the next, with the same A, is to the next as half the change of A is to A.
    """
    for _ in range(_MOST_STEPS):
        x = system.point
        rest = np.abs(solver_of(system).solve(value_at(x + step), False)).max()
        allowed = tolerance * np.abs(step).max() + 1e3 * system.eps * np.abs(x).max()
        if not rest > allowed:
            break
        system = system_at(x + step)
        step = -solver_of(system).solve(system.value, False)
    return system


def require_simple(
    system: System,
    solver: Solver,
    value_at: Callable[[Array], Array],
    tolerance: float,
    thorough: bool,
) -> None:
    """Raise `SolveFailed` at a multiple root, where A is regular only by the error in x.

    Around a simple root the equations are linear over some range of steps that are well above that
    error. Around a multiple one, rounding or the error reaches to where they curve. Unless
    `thorough`, no linear solve is spent if each equation by itself is nearly linear.
    """
    x, r = system.point, system.value

    def change(step: Array) -> Array:
        try:
            return value_at(x + step) - r
        except Exception:  # the step left the domain of the equations
            return r * np.nan

    def miss(step: Array) -> Array:
        """Return by how much A misjudges a step, from the change that it makes in r."""
        with suppress(SolveFailed):
            if np.isfinite(found := change(step)).all():
                return solver.solve(found, False) - step
        return step * np.nan

    probe, other = (
        x * max(tolerance, 1e-4) * (1 + np.arange(x.size) * gap % 1) for gap in (0.618034, 0.414214)
    )
    curved = np.ones(x.size, bool)
    for step in () if thorough else (probe, other):  # along one, a row may be flat by accident
        once = change(step)
        curved &= np.abs(change(2 * step) - 2 * once) > np.abs(once) / 2
        if not curved.any():
            return
    way = miss(probe)  # if A is nearly singular, this is the direction in which it is
    if not (np.abs(way) > 0.1 * np.abs(probe) + 1e-9 * np.abs(probe).max(initial=0)).any():
        return
    way = way / np.abs(way).max()
    error = abs(solver.solve(r, False) @ way) / (way @ way)
    shortest = max(error * max(4, 0.01 / tolerance), 1e-15 * np.abs(x * way).max(), 1e-30)
    for side in (way, -way):
        length, fits = shortest, 0
        while length <= 100 * max(np.abs(x).max(), 1):
            fits = fits + 1 if np.abs(miss(length * side)).max() <= length / 4 else 0
            if fits == 2:  # one fit may be an accident of rounding
                return
            length *= 4
    raise SolveFailed(
        "is singular to within the accuracy of the solution, as at a double root. Move the "
        "parameters off this point, or tighten the solver if the root is simple"
    )


def _small_beside_terms(
    system: System, value_at: Callable[[Array], Array], change: Array, step: float, share: float
) -> bool:
    """Tell whether moving x by the fraction `step` can change each equation by more than r."""
    x, r = system.point, system.value
    for seed in range(3 if share == 1 else 1):
        if (np.abs(r) <= share * change).all():
            return True
        signs = np.random.default_rng(seed).uniform(-1, 1, x.size)
        change = np.fmax(change, np.abs(value_at(x * (1 + step * signs)) - r))
    return bool((np.abs(r) <= share * change).all())


def _worst(x: Array, step: Array, tolerance: float) -> int:
    return int(np.argmax(np.abs(step) * (np.abs(step) > tolerance * np.abs(x))))


def _same_derivative(
    system: System,
    moved: System,
    solver_of: Callable[[System], Solver],
    step: Array,
    tolerance: float,
) -> bool:
    x, size = system.point, np.abs(step)
    # If A is as it was, the same residual asks for the same step.
    again = -solver_of(moved).solve(system.value, False)
    noise = size.max() * (system.eps**0.25 + 10 * size.max())
    if not (np.abs(again - step) <= 100 * tolerance * size + tolerance * np.abs(x) + noise).all():
        return False
    i = _worst(x, step, tolerance)
    is_zero = abs(moved.point[i]) <= 10 * tolerance * size[i]
    if size[i] <= tolerance and (is_zero or size[i] <= tolerance * np.abs(x).max()):
        return True
    # The entry's own scale is how far it moves when the parameters change by their own size.
    before, after = (_sensitivities(s, solver_of(s), i) for s in (system, moved))
    scale = np.abs(after).sum()
    unchanged = is_zero or np.abs(after - before).sum() <= 10 * tolerance * scale
    return bool(unchanged and size[i] <= tolerance * max(scale, 1))


def _sensitivities(system: System, solver: Solver, i: int) -> Array:
    """Return p · ∂xᵢ/∂p for each entry of the parameters, with 1 in place of a p that is 0."""
    u = solver.solve(unit_vector(system.point.size, i), True)
    found = system.pull(u, [inexact(p.dtype) for p in system.p])
    pairs = [(g, p.detach()) for g, p in zip(found, system.p, strict=True) if g is not None]
    parts = on_host([(g.conj() * p.where(p != 0, 1)).real.flatten() for g, p in pairs])
    return np.concatenate([np.zeros(0), *map(doubles, parts)])

"""Telling an inexact solver from one that solves another problem.

One answer cannot: a bound that only the solver knows, or a penalty, may move x by less than the
tolerance, and still change its derivative entirely. So the parameters are moved until the stated
minimum has gone well beyond the tolerance, in the direction in which the answer fell short. A
solver of the stated problem follows it, and any other is left behind.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from .._data.arrays import Array
from .failure import SolveFailed
from .solution import SolutionCall, Solutions
from .system import doubles, largest, some

# How far the minimum is moved, in tolerances. If the first leaves the problem's domain, the second.
_MOVES = (25, 3)


def strays(
    call: SolutionCall,
    solutions: Solutions,
    answers: Array,
    values: Array,
    tolerance: float,
    eps: float,
    solve: Callable[[Sequence[Tensor]], tuple[Array, Array]],
) -> Array:
    """Return the examples whose solver does not follow the minimum.

    `values` are those of the constraints at the `answers`.
    `solve(inputs)` gives the solver's answers and the minima near them, or NaN where it has none.
    An answer that is the minimum to six digits, or to the precision `eps`, needs no second solve.
    """
    point, n = solutions.system.point, answers.shape[1]
    gaps, sizes = point[:, :n] - answers, np.abs(point[:, :n])
    gaps *= np.abs(gaps) > max(1e-6, 4 * eps) * sizes + 1e-7 * largest(sizes)[:, None] + 1e-14
    wrong = np.zeros(len(point), bool)
    if not gaps.any() or not any(call.varied):
        return wrong
    ways = gaps / (np.linalg.norm(gaps, axis=1)[:, None] + 1e-300)
    try:
        u = solutions.solver.solve(np.pad(ways, ((0, 0), (0, point.shape[1] - n))), True)
    except SolveFailed:  # the minimum is not unique, so there is none to follow
        return wrong
    system, scale = call.unshared(solutions), np.maximum(largest(sizes), 1)
    inputs, slopes = [t.detach() for t in system.p], system.pull(-u, call.varied)
    # The shortest move of the inputs, each relative to its own size, and the most that one moves.
    moves, speeds, reach = {}, np.zeros(len(point)), np.full(len(point), 1e-300)
    for i, slope in enumerate(slopes):
        if slope is not None and slope.numel():
            magnitudes = doubles(slope.abs().reshape(len(point), -1))
            size = np.maximum(largest(doubles(inputs[i].abs().nan_to_num(0, 0, 0))), 1)
            moves[i] = slope * _per_example(size**2, slope)
            speeds += size**2 * (magnitudes**2).sum(1)
            reach = np.maximum(reach, size * largest(magnitudes))

    def solve_at(lengths: Array, chosen: Array, jitter: float = 0) -> tuple[Array, Array]:
        moved = list(inputs)
        for i, move in moves.items():
            noise = torch.from_numpy(np.random.default_rng(i).uniform(0, jitter, move.shape))
            moved[i] = inputs[i] + move * _per_example(lengths, move) + noise.to(move)
        return solve([t[chosen.tolist()] for t in moved])

    def is_unmoved(found: Array, chosen: Array) -> Array:
        return largest(found - answers[chosen]) <= 8 * eps * largest(found)

    def replays(lengths: Array, chosen: Array) -> Array:
        """A solver that returns a stored answer, whatever it is asked, shows nothing."""
        return is_unmoved(solve_at(-10 * lengths, chosen, 1)[0], chosen)

    # Where the inputs hardly move the minimum, as on a stated bound, there is nothing to follow.
    left = speeds * 0.5 / reach > 2 * tolerance * scale
    for move in _MOVES:
        if not (chosen := np.flatnonzero(left)).size:
            break
        lengths = np.where(left, np.minimum(move * tolerance * scale / speeds, 0.5 / reach), 0)
        found, minima = solve_at(lengths, chosen)
        lags, limit = minima - found, tolerance * np.maximum(largest(minima), scale[chosen])
        behind = np.abs((ways[chosen] * lags).sum(1)) > 0.2 * np.linalg.norm(lags, axis=1)
        wrong[chosen], left[chosen] = behind & (largest(lags) > limit), np.isnan(lags).any(1)
        if (chosen := chosen[wrong[chosen] & is_unmoved(found, chosen)]).size:
            wrong[chosen] = ~replays(lengths, chosen)
    # A hidden kink holds an entry over a range too short for those moves, but holds it exactly.
    optimum = solutions.solver.optimum
    on_other_bound = some((values >= -1e-12) & ~(optimum.working | optimum.touching))
    held = (np.abs(gaps) > 0.1 * sizes) & (np.abs(gaps) > 1e-4 * scale[:, None]) & (sizes > 1e-9)
    lengths = -np.linalg.norm(gaps, axis=1) / 4 / speeds
    left = some(held) & ~on_other_bound & ~wrong & (-lengths * reach < 0.5)
    if (chosen := np.flatnonzero(left)).size:
        found, minima = solve_at(np.where(left, lengths, 0), chosen)
        stays = found == answers[chosen]
        asked = np.abs(minima - point[chosen, :n]) > 0.05 * np.abs(gaps[chosen])
        if (chosen := chosen[some(held[chosen] & stays & asked)]).size:
            wrong[chosen] = ~replays(np.where(left, -100 * lengths, 0), chosen)
    return wrong


def _per_example(numbers: Array, like: Tensor) -> Tensor:
    return torch.from_numpy(numbers).to(like).reshape(-1, *[1] * (like.ndim - 1))

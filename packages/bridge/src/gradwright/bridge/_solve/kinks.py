"""Telling whether a stationary point lies on a kink, as of an absolute value or a maximum.

On the kink itself autograd gives one subgradient and no curvature, so the point may pass for a
smooth minimum. A very short step to either side shows the jump in the gradient. A longer step
then tells a jump from rounding, which is small beside the change that the Hessian predicts, and
from a high power, whose effect grows with the step.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._data.arrays import Array

# (examples, points, multipliers) -> ∇f + Jᵀ·multipliers for each of those examples
Stationarity = Callable[[list[int], list[Array], list[Array]], Any]


class Expansion(NamedTuple):
    """∇f + Jᵀ·multipliers around x, to first order."""

    x: Array
    multipliers: Array
    value: Array
    hessian: Any
    jacobian: Any


def on_kinks(expansions: dict[int, Expansion], stationarity: Stationarity) -> set[int]:
    """Return the examples whose gradient jumps at x."""

    def errors(steps: dict[int, Array]) -> dict[int, tuple[Array, Array]]:
        """Return for each entry the expansion's error, and the size of the change it predicts."""
        chosen = [expansions[i] for i in steps]
        points = [e.x + step for e, step in zip(chosen, steps.values(), strict=True)]
        values = stationarity([*steps], points, [e.multipliers for e in chosen]) if steps else []
        found = {}
        for (i, step), e, value in zip(steps.items(), chosen, values, strict=True):
            rounding = 1e-12 * (np.abs(e.value) + abs(e.jacobian).T @ np.abs(e.multipliers))
            error = np.abs(value - e.value - e.hessian @ step) - rounding
            found[i] = error, abs(e.hessian) @ np.abs(step)
        return found

    kinked: set[int] = set()
    for side in (1, -1):
        # Uneven, so that the step breaks every tie.
        ways = {i: side * (1 + np.arange(e.x.size) * 0.618034 % 1) for i, e in expansions.items()}
        sizes = {i: np.abs(e.x) for i, e in expansions.items()}
        with np.errstate(all="ignore"):
            near = errors({i: ways[i] * np.where(s > 0, 1e-9 * s, 1e-13) for i, s in sizes.items()})
            jumps = {i: error > 10 * change for i, (error, change) in near.items()}
            far = {i: ways[i] * 1e-4 * np.maximum(sizes[i], 1e-2) for i in near if jumps[i].any()}
            for i, (error, change) in errors(far).items():
                if (jumps[i] & (error > 1e-2 * change) & (near[i][0] > 1e-4 * error)).any():
                    kinked.add(i)
    return kinked

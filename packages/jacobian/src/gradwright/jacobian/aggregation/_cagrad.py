"""CAGrad."""

import math
from typing import ClassVar

from torch import Tensor

from ._base import GramianAggregator
from ._cosines import STATIONARY, definite, directions, is_stationary
from ._options import Check, number
from ._quadratic import minimize_nonnegative, warn_unconverged

_MAX_STEPS = 100


class CAGrad(GramianAggregator):
    """The update near the mean that does the most for the objective it helps least.

    It maximises `min(J d)` subject to `‖d - mean‖ ≤ c ‖mean‖`. From Liu et al., "Conflict-Averse
    Gradient Descent for Multi-task Learning".

    Args:
        c: The radius, relative to the mean's norm. 0 gives the mean; from 1 on no row conflicts.
        norm_eps: If a convex combination of the normalised rows is this short, no direction is
            taken to improve them all.
    """

    _options: ClassVar[dict[str, Check]] = {"c": number(), "norm_eps": number()}

    def __init__(self, c: float, norm_eps: float = STATIONARY) -> None:
        super().__init__()
        self.c = c
        self.norm_eps = norm_eps

    def solve(self, gramian: Tensor) -> Tensor:
        m, found = len(gramian), directions(gramian)
        mean = gramian.new_full((m,), 1 / m)
        if not len(found.rows) or not self.c:
            return mean
        cosines, norms = definite(found.cosines), found.norms / found.norms.max()
        gains = cosines @ norms / m  # of each unit row, along the mean
        radius = self.c * math.sqrt(max(float(gains @ norms) / m, 0))

        # The shortest move from the mean to `J d ≥ level` is a quadratic program. Its length is
        # convex in the level, so Newton's method from above finds the level at which it is the
        # radius, and never overshoots.
        level = float((norms * (gains + radius)).min())
        if len(found.rows) < m or is_stationary(cosines, self.norm_eps):
            level = min(level, 0)
        support = None
        for _ in range(_MAX_STEPS):
            move = minimize_nonnegative(cosines, (gains - level / norms)[None], support)[0]
            length = math.sqrt(max(float(move @ cosines @ move), 0))
            if length <= radius * (1 + 1e-9):
                break
            step = (length - radius) * length / float((move / norms).sum())
            if step <= 1e-14 * abs(level):
                break
            level, support = level - step, move[None] > 0
        else:
            warn_unconverged("CAGrad")
        return mean + found.spread(move / norms)

"""MGDA."""

from torch import Tensor

from ._base import GramianAggregator
from ._cosines import definite, directions, nearest_in_hull
from ._options import integer, number


class MGDA(GramianAggregator):
    """The shortest vector in the convex hull of the rows, which conflicts with no row.

    From Désidéri, "Multiple-gradient descent algorithm (MGDA) for multiobjective optimization".

    Args:
        epsilon: Accepted for code written for TorchJD. It has no effect: the solution is exact.
        max_iters: Likewise.
    """

    def __init__(self, epsilon: float = 0.001, max_iters: int = 100) -> None:
        super().__init__()
        number()("epsilon", epsilon)
        integer(1)("max_iters", max_iters)

    def solve(self, gramian: Tensor) -> Tensor:
        zero = gramian.diagonal() <= 0
        if zero.any():
            return zero.double() / zero.sum()
        found = directions(gramian)
        return nearest_in_hull(definite(found.cosines), found.norms)

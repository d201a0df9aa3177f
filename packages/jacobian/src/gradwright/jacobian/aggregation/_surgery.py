"""PCGrad and GradVac, which correct each row against the others in a random order.

All m rows take their k-th correction together, as combinations of the unit rows.
"""

from typing import ClassVar

import torch
from torch import Tensor

from ._base import GramianAggregator
from ._cosines import directions
from ._options import Check, number

# Reaching a cosine of 1 takes an infinite step, and rounding alone would ask for it.
_HIGHEST_TARGET = 1 - 1e-5


class PCGrad(GramianAggregator):
    """The sum of the rows, each projected in turn off every other row that it conflicts with.

    From Yu et al., "Gradient Surgery for Multi-Task Learning".
    """

    def solve(self, gramian: Tensor) -> Tensor:
        m = len(gramian)
        norms, cosines = _with_zero_rows(gramian)
        products, added = cosines.clone(), torch.zeros_like(cosines)
        for other in _orders(m, m).split(1, dim=1):
            step = products.gather(1, other).neg_().clamp_min_(0)
            step.masked_fill_(other == torch.arange(m, device="cpu")[:, None], 0)
            added.scatter_(1, other, step)
            products.addcmul_(step, cosines[other[:, 0]])
        return _weights(norms, added)


class GradVac(GramianAggregator):
    """The sum of the rows, each turned towards every row with which its cosine is below target.

    Each pair's target is the moving average of its cosines. The targets start at 0, and again
    when the number of unnamed rows changes. From Wang et al., "Gradient Vaccine".

    Args:
        beta: The weight of the newest cosine in the average.
        eps: Added to the sine of the target angle, by which a correction is divided.
    """

    _options: ClassVar[dict[str, Check]] = {"beta": number(0, 1), "eps": number()}

    def __init__(self, beta: float = 0.5, eps: float = 1e-8) -> None:
        super().__init__()
        self.beta = beta
        self.eps = eps
        self.reset()

    def reset(self) -> None:
        """Forget the targets."""
        self._targets = torch.zeros(0, 0, dtype=torch.float64, device="cpu")
        self._remembered = ()

    def get_extra_state(self) -> Tensor:
        """Return the targets, `[m, m]`; `[0, 0]` before the first call."""
        return self._targets.clone()

    def set_extra_state(self, state: Tensor) -> None:
        if not isinstance(state, Tensor) or state.ndim != 2 or len(state) != state.shape[1]:
            raise ValueError(f"The state of a GradVac must be a square matrix, but is {state!r}.")
        self._targets = state.detach().to("cpu", torch.float64, copy=True)

    def solve(self, gramian: Tensor) -> Tensor:
        m = len(gramian)
        norms, cosines = _with_zero_rows(gramian)
        targets = self.recall(self._targets, m, dims=2)
        wanted = targets.clamp(-_HIGHEST_TARGET, _HIGHEST_TARGET)
        sines = (1 - wanted.square()).sqrt()
        orders = _orders(m, m - 1)
        orders += orders >= torch.arange(m, device="cpu")[:, None]  # skip the row itself

        products, added, seen = cosines.clone(), torch.zeros_like(cosines), targets.clone()
        squares = cosines.diagonal()[:, None]
        for k in range(m - 1):
            other = orders[:, k, None]
            product, length = products.gather(1, other), squares.clamp_min(1e-300).sqrt()
            cosine = (product / length).clamp_(-1, 1)
            target, sine = wanted.gather(1, other), sines.gather(1, other)
            # By the law of sines; it is positive where the cosine is below its target.
            step = length * (target * (1 - cosine.square()).sqrt() - cosine * sine)
            step = step.clamp_min_(0) / (sine + self.eps) * (norms[other] > 0)
            squares = squares + step * (2 * product + step)
            products.addcmul_(step, cosines[other[:, 0]])
            added.scatter_(1, other, step)
            seen.scatter_(1, other, cosine)
        # A zero row has no cosine to learn from.
        measured = (norms > 0) & (norms[:, None] > 0) & seen.isfinite()
        targets = torch.where(measured, targets.lerp(seen, self.beta), targets)
        self._targets = self.remember(self._targets, targets, dims=2)
        return _weights(norms, added)


def _with_zero_rows(gramian: Tensor) -> tuple[Tensor, Tensor]:
    """Return the norms `[m]` and cosines `[m, m]`, which are 0 for a zero row."""
    found, cosines = directions(gramian), torch.zeros_like(gramian)
    cosines[found.rows[:, None], found.rows] = found.cosines
    return found.spread(found.norms), cosines


def _orders(m: int, length: int) -> Tensor:
    return torch.stack([torch.randperm(length, device="cpu") for _ in range(m)])


def _weights(norms: Tensor, added: Tensor) -> Tensor:
    """Return the weights of the sum, given how much of unit row j was `added[i, j]` to row i."""
    return 1 + torch.where(norms > 0, norms @ added / norms, 0)

"""CR-MOGM, which smooths the weights of another aggregator."""

from typing import ClassVar

import torch
from torch import Tensor

from ._base import GramianAggregator
from ._options import Check, Vector, number, optional, vector
from ._stateful import Remembering


class Smoothing(Remembering):
    """A moving average of weights. Its state is each weight, and whether it has begun."""

    _width = 2
    _options: ClassVar[dict[str, Check]] = {
        "alpha": number(0, 1),
        "initial_weights": optional(vector),
    }
    alpha: float
    initial_weights: Vector | None

    def _smooth(self, fresh: Tensor) -> Tensor:
        new, m = fresh.detach().to("cpu", torch.float64), len(fresh)
        if not new.isfinite().all():
            return fresh
        given = self.initial_weights
        start = new if given is None else self._per_row("initial_weights", given, m)
        old, begun = self.recall(self._state, m).unbind(1)
        smooth = new.lerp(torch.where(begun > 0, old, start), self.alpha)
        self._state = self.remember(self._state, torch.stack([smooth, torch.ones_like(new)], 1))
        return smooth.to(fresh)


class CRMOGM(Smoothing, GramianAggregator):
    """Another aggregator, with its weights averaged over the steps to damp the batches' noise.

    From Zhou et al., "On the Convergence of Stochastic Multi-Objective Gradient Manipulation and
    Beyond".

    Args:
        aggregator: One that has `.weights(G)`.
        alpha: The share of the previous weights in the average. It may be assigned between steps.
        initial_weights: What the average starts from; by default the first step's weights.
    """

    def __init__(
        self,
        aggregator: GramianAggregator,
        alpha: float = 0.9,
        initial_weights: Vector | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(aggregator, GramianAggregator):
            raise TypeError(
                f"`aggregator` must be an instance with `.weights(G)`, but is {aggregator!r}."
            )
        self.aggregator, self.alpha, self.initial_weights = aggregator, alpha, initial_weights

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.aggregator!r}, {self.extra_repr()})"

    def reset(self) -> None:
        """Forget the average, and reset the inner aggregator if it has state."""
        super().reset()
        if callable(reset := getattr(self.aggregator, "reset", None)):
            reset()

    def check_rows(self, m: int) -> None:
        self.aggregator.check_rows(m)
        if self.initial_weights is not None:
            self._per_row("initial_weights", self.initial_weights, m)

    def solve(self, gramian: Tensor) -> Tensor:
        return self._smooth(self.aggregator.weights(gramian))

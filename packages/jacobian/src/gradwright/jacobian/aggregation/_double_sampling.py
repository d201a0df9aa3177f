"""MoDo and SDMGrad, which carry convex weights from step to step by projected gradient descent.

`J Jᵀ` of one batch is a biased estimate of the true Gramian, and `J₁ J₂ᵀ` of two independent ones
is not. So their papers call for `weights(linearize(losses_1).gramian(linearize(losses_2)))`.
"""

from typing import ClassVar

import torch
from torch import Tensor

from ._base import GramianAggregator, PreferenceAggregator
from ._options import Check, Vector, integer, number
from ._stateful import Remembering


class _OnSimplex(Remembering, GramianAggregator):
    """The state is each objective's weight, relative to the others': a new one starts at 1."""

    _width = 1

    def _advanced(self, gramian: Tensor) -> Tensor:
        m = len(gramian)
        shares = self.recall(self._state, m, fill=1)[:, 0]
        if not shares.any():  # All the weight lies with objectives that are absent.
            shares += 1
        weights = self._descend(gramian, shares / shares.sum())
        self._state = self.remember(self._state, (weights * shares.sum())[:, None], fill=1)
        return weights

    def _descend(self, gramian: Tensor, weights: Tensor) -> Tensor:
        raise NotImplementedError


class MoDo(_OnSimplex):
    """MGDA's weights, approached by one step on `w G w / 2 + rho ‖w‖² / 2` in each call.

    `weights` accepts the cross Gramian of two independent batches, as the method requires for its
    guarantee. From Chen et al., "Three-Way Trade-Off in Multi-Objective Learning".

    Args:
        gamma: The step size. It is not relative to the Gramian's scale.
        rho: The pull towards equal weights.
    """

    _options: ClassVar[dict[str, Check]] = {"gamma": number(strict=True), "rho": number()}

    def __init__(self, gamma: float = 0.1, rho: float = 0.1) -> None:
        super().__init__()
        self.gamma, self.rho = gamma, rho

    def solve(self, gramian: Tensor) -> Tensor:
        return self._advanced(gramian)

    def _descend(self, gramian: Tensor, weights: Tensor) -> Tensor:
        return _onto_simplex(weights - self.gamma * (gramian @ weights + self.rho * weights))


class SDMGrad(_OnSimplex, PreferenceAggregator):
    """The shortest `(w + lambda_ · pref_vector) @ J / (1 + lambda_)` over convex weights w.

    Each call takes some steps from the last w. `weights` accepts the cross Gramian of two
    independent batches, as the method requires for its guarantee. From Xiao et al.,
    "Direction-oriented Multi-objective Learning".

    Args:
        lr: The step size, for a Gramian divided by the square of the rows' mean norm.
        momentum: That of those steps.
        n_iter: How many there are in a call.
        lambda_: The pull towards the preferred direction.
        pref_vector: The weights of that direction, by default `1 / m`.
        eps: Added to what the Gramian is divided by.
    """

    _options: ClassVar[dict[str, Check]] = {
        "lr": number(strict=True),
        "momentum": number(0, 1, below=True),
        "n_iter": integer(1),
        "lambda_": number(),
        **PreferenceAggregator._options,
        "eps": number(strict=True),
    }

    def __init__(
        self,
        lr: float = 10.0,
        momentum: float = 0.5,
        n_iter: int = 20,
        lambda_: float = 0.3,
        pref_vector: Vector | None = None,
        *,
        eps: float = 1e-8,
    ) -> None:
        super().__init__()
        self.lr, self.momentum, self.n_iter = lr, momentum, n_iter
        self.lambda_, self.pref_vector, self.eps = lambda_, pref_vector, eps

    def solve(self, gramian: Tensor) -> Tensor:
        pull = self.lambda_ * self._preferences(gramian)
        return (self._advanced(gramian) + pull) / (1 + self.lambda_)

    def _descend(self, gramian: Tensor, weights: Tensor) -> Tensor:
        matrix = gramian / (gramian.diagonal().clamp_min(0).sqrt().mean().square() + self.eps)
        pulled = matrix @ self._preferences(gramian) * self.lambda_
        velocity = torch.zeros_like(weights)
        for _ in range(self.n_iter):
            velocity = torch.addmv(pulled, matrix, weights).add_(velocity, alpha=self.momentum)
            weights = _onto_simplex(weights.sub(velocity, alpha=self.lr))
        return weights


def _onto_simplex(point: Tensor) -> Tensor:
    """Return the nearest convex weights: `point`, less the one shift that makes them sum to 1.

    If the k largest entries stay positive, the shift is `(their sum - 1) / k`. The true k gives the
    largest of those.
    """
    point = point - point.max()  # so that the 1 is not lost beside huge entries
    counts = torch.arange(1, len(point) + 1, device=point.device)
    shifts = (point.sort(descending=True).values.cumsum(0) - 1) / counts
    return (point - shifts.max()).clamp_min_(0)

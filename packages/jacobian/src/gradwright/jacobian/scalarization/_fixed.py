"""Scalarisers without state. Their `weights` and `reference` may be assigned between calls."""

from typing import ClassVar

import torch
from torch import Tensor

from ..aggregation._options import Check, number
from ._base import Entries, Scalarizer, Values, fitted, stacked


class Mean(Scalarizer):
    """The mean of the values."""

    def forward(self, values: Values, /) -> Tensor:
        return stacked(values).mean()


class Sum(Scalarizer):
    """The sum of the values."""

    def forward(self, values: Values, /) -> Tensor:
        return stacked(values).sum()


class Constant(Scalarizer):
    """A fixed weighted sum.

    Args:
        weights: In the shape of the values.
    """

    def __init__(self, weights: Entries) -> None:
        super().__init__()
        self.weights = weights

    def forward(self, values: Values, /) -> Tensor:
        values = stacked(values)
        return (fitted("`weights`", self.weights, values) * values).sum()


class Random(Scalarizer):
    """A convex combination whose weights are the softmax of fresh normal draws.

    From Lin et al., "Reasonable Effectiveness of Random Weighting".
    """

    def forward(self, values: Values, /) -> Tensor:
        flat = stacked(values).flatten()
        return (torch.randn_like(flat).softmax(0) * flat).sum()


class GeometricMean(Scalarizer):
    """The geometric mean, whose minima do not depend on the scale of any value.

    From Chennupati et al., "MultiNet++".
    """

    def forward(self, values: Values, /) -> Tensor:
        values = stacked(values)
        if (values < 0).any():
            raise ValueError(f"`values` must not be negative, but hold {values.min():g}.")
        return values.log().mean().exp()


class STCH(Scalarizer):
    """A smooth maximum of `weights * (values - reference)`.

    From Lin et al., "Smooth Tchebycheff Scalarization for Multi-Objective Optimization".

    Args:
        mu: The smoothing: the result is within `mu · log m` of the maximum.
        weights: By default `1 / m`.
        reference: The ideal values, by default 0.
    """

    _options: ClassVar[dict[str, Check]] = {"mu": number(strict=True)}

    def __init__(
        self, mu: float, weights: Entries | None = None, reference: Entries | None = None
    ) -> None:
        super().__init__()
        self.mu, self.weights, self.reference = mu, weights, reference

    def forward(self, values: Values, /) -> Tensor:
        gaps = _gaps(values, self.reference)
        if self.weights is None:
            weighted = gaps / gaps.numel()
        else:
            weighted = gaps * fitted("`weights`", self.weights, gaps)
        top = weighted.detach().max()  # taken out first, since a small mu could overflow it
        return top + self.mu * ((weighted.flatten() - top) / self.mu).logsumexp(0)


class COSMOS(Scalarizer):
    """A weighted sum, less `lambda_` times the cosine between the values and the weights.

    From Ruchte and Grabocka, "Scalable Pareto Front Approximation for Deep Multi-Objective
    Learning". Feeding the weights to the model too, as they do, is up to the caller.

    Args:
        lambda_: The reward for values in the proportions of `weights`.
        weights: In the shape of the values.
    """

    _options: ClassVar[dict[str, Check]] = {"lambda_": number()}

    def __init__(self, lambda_: float, weights: Entries) -> None:
        super().__init__()
        self.lambda_, self.weights = lambda_, weights

    def forward(self, values: Values, /) -> Tensor:
        values = stacked(values)
        weights = fitted("`weights`", self.weights, values)
        cosine = torch.cosine_similarity(weights.flatten(), values.flatten(), dim=0)
        return (weights * values).sum() - self.lambda_ * cosine


class PBI(Scalarizer):
    """How far the values are along a ray, plus `theta` times how far they are from it.

    From Zhang and Li, "MOEA/D: A Multiobjective Evolutionary Algorithm Based on Decomposition".

    Args:
        theta: The penalty for leaving the ray.
        weights: The ray's direction.
        reference: Its origin, by default 0.
    """

    _options: ClassVar[dict[str, Check]] = {"theta": number()}

    def __init__(self, theta: float, weights: Entries, reference: Entries | None = None) -> None:
        super().__init__()
        self.theta, self.weights, self.reference = theta, weights, reference

    def forward(self, values: Values, /) -> Tensor:
        gaps = _gaps(values, self.reference)
        direction = fitted("`weights`", self.weights, gaps)
        if not direction.any():
            raise ValueError("`weights` must give a direction, but are all 0.")
        direction = direction / direction.square().sum().sqrt()
        along = (gaps * direction).sum()
        # On the ray, the distance has a kink; 1e-12 rounds it off.
        return along + self.theta * ((gaps - along * direction).square().sum() + 1e-12).sqrt()


def _gaps(values: Values, reference: Entries | None) -> Tensor:
    values = stacked(values)
    return values if reference is None else values - fitted("`reference`", reference, values)

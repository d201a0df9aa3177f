"""Combinations of the rows that ignore the angles between them."""

from typing import ClassVar

import torch
from torch import Tensor

from ._base import NormAggregator
from ._options import Check, Vector, describe, number, vector


class Mean(NormAggregator):
    """The mean of the rows: the gradient of the mean loss."""

    def solve_from_norms(self, norms: Tensor) -> Tensor:
        return torch.full_like(norms, 1 / len(norms))


class Sum(NormAggregator):
    """The sum of the rows: the gradient of the summed loss."""

    def solve_from_norms(self, norms: Tensor) -> Tensor:
        return torch.ones_like(norms)


class Constant(NormAggregator):
    """A fixed weighted sum of the rows.

    Args:
        weights: One for each row, or a dict by name. They are kept as `coefficients`.
    """

    _options: ClassVar[dict[str, Check]] = {"coefficients": vector}

    def __init__(self, weights: Vector) -> None:
        super().__init__()
        self.coefficients = vector("weights", weights)

    def extra_repr(self) -> str:
        return f"weights={describe(self.coefficients)}"

    def check_rows(self, m: int) -> None:
        self._per_row("weights", self.coefficients, m)

    def solve_from_norms(self, norms: Tensor) -> Tensor:
        return self._per_row("weights", self.coefficients, len(norms)).clone()


class Random(NormAggregator):
    """A convex combination whose weights are the softmax of fresh normal draws.

    From Lin et al., "Reasonable Effectiveness of Random Weighting".
    """

    def solve_from_norms(self, norms: Tensor) -> Tensor:
        return torch.randn_like(norms).softmax(0)


class ClippedMean(NormAggregator):
    """The mean of the rows, each first shortened to at most `max_norm`.

    It adds no noise, and gives no privacy guarantee.

    Args:
        max_norm: The longest that a row may be.
    """

    _options: ClassVar[dict[str, Check]] = {"max_norm": number(strict=True)}

    def __init__(self, max_norm: float) -> None:
        super().__init__()
        self.max_norm = max_norm

    def solve_from_norms(self, norms: Tensor) -> Tensor:
        return self.max_norm / norms.clamp_min(self.max_norm) / len(norms)

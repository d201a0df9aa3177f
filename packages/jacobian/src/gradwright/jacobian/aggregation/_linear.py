"""Fixed linear combinations of the rows."""

import torch
from torch import Tensor

from ._base import NormAggregator


class Mean(NormAggregator):
    """The mean of the rows: the gradient of the mean loss."""

    def solve_from_norms(self, norms: Tensor) -> Tensor:
        return torch.full_like(norms, 1 / len(norms))


class Sum(NormAggregator):
    """The sum of the rows: the gradient of the summed loss."""

    def solve_from_norms(self, norms: Tensor) -> Tensor:
        return torch.ones_like(norms)

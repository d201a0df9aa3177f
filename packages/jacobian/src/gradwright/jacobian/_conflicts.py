"""What a step can report about its objectives at no further cost."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Conflicts:
    """Statistics of one aggregation, with any loss scale taken out.

    Attributes:
        gramian: `J Jᵀ`, `[m, m]`, in float64.
        weights: The weight of each row, `[m]`, or None if the aggregator has none.
        names: The name of each row, if the objectives have names. Absent ones have no row.
    """

    gramian: Tensor
    weights: Tensor | None
    names: tuple[str, ...] | None = None

    @property
    def norms(self) -> Tensor:
        """The norm of each objective's gradient, `[m]`."""
        return self.gramian.diagonal().clamp_min(0).sqrt()

    @property
    def cosines(self) -> Tensor:
        """The cosine of each two gradients, `[m, m]`: negative in conflict, 0 if one is zero."""
        scales = torch.outer(self.norms, self.norms)
        return torch.where(scales == 0, 0, self.gramian / scales).clamp(-1, 1)

"""GradDrop."""

from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor

from ._base import ColumnAggregator
from ._options import Check, Vector, check_length, function, optional, vector


def identity(purity: Tensor) -> Tensor:
    return purity


def _uniform(count: int, like: Tensor) -> Tensor:
    """Draw on the device, but from a seed of the CPU's generator, which is what ranks share."""
    generator = None
    if like.is_cuda:
        seed = int(torch.randint(2**62, (), device="cpu"))
        generator = torch.Generator(like.device).manual_seed(seed)
    return torch.rand(count, dtype=like.dtype, device=like.device, generator=generator)


class GradDrop(ColumnAggregator):
    """In each column the sum of either the positive or the negative entries, chosen at random.

    The positive ones are kept with probability `f(P)`, where P is their share of the column's
    absolute sum. From Chen et al., "Just Pick a Sign".

    Args:
        f: An increasing function from [0, 1] to [0, 1], applied to each element of a tensor.
        leak: For each row, the share of it that is kept whatever its sign; by default 0.
    """

    _options: ClassVar[dict[str, Check]] = {"f": function, "leak": optional(vector)}

    def __init__(
        self, f: Callable[[Tensor], Tensor] = identity, leak: Vector | None = None
    ) -> None:
        super().__init__()
        self.f = f
        self.leak = leak

    def columns(self, matrix: Tensor, start: int, total: int) -> Tensor:
        check_length("leak", self.leak, len(matrix))
        # Every shard draws for all columns, so each column's draw is the same in any sharding.
        draws = _uniform(total, matrix)[start : start + matrix.shape[1]]
        positive, negative = matrix.clamp_min(0).sum(0), matrix.clamp_max(0).sum(0)
        keep_positive = draws < self.f((positive / (positive - negative)).nan_to_num_(0.5))
        # Multiplying by the masks, rather than selecting, passes NaN and infinity on.
        if self.leak is None:
            return positive * keep_positive + negative * ~keep_positive
        leak = torch.as_tensor(self.leak, dtype=matrix.dtype, device=matrix.device)[:, None]
        return (matrix * torch.where((matrix > 0) == keep_positive, 1, leak)).sum(0)

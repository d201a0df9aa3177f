"""GradDrop."""

from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor

from ._base import ColumnAggregator
from ._options import Check, Vector, function, optional, vector

_RUN = 2**20


def identity(purity: Tensor) -> Tensor:
    return purity


def _uniform(start: int, total: int, like: Tensor) -> Tensor:
    """Return a draw for each column of `like`, the same however the `total` are shared out.

    All come from the CPU's generator, which is what ranks share: many by way of a seed for each
    run of columns, so that a shard need not draw for the others.
    """
    stop = start + like.shape[1]
    if total <= _RUN and not like.is_cuda:
        return torch.rand(total, dtype=like.dtype, device="cpu")[start:stop].to(like.device)
    seed, draws = int(torch.randint(2**62, (), device="cpu")), like.new_empty(stop - start)
    generator = torch.Generator(like.device if like.is_cuda else "cpu")
    for first in range(start - start % _RUN, stop, _RUN):
        generator.manual_seed(seed + first // _RUN)
        count = min(_RUN, total - first)
        run = torch.rand(count, dtype=like.dtype, device=generator.device, generator=generator)
        low, high = max(start, first), min(stop, first + _RUN)
        draws[low - start : high - start] = run[low - first : high - first]
    return draws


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
        draws = _uniform(start, total, matrix)
        positive, negative = matrix.clamp_min(0).sum(0), matrix.clamp_max(0).sum(0)
        keep_positive = draws < self.f((positive / (positive - negative)).nan_to_num_(0.5))
        # Multiplying by the masks, rather than selecting, passes NaN and infinity on.
        if self.leak is None:
            return positive * keep_positive + negative * ~keep_positive
        leak = self._per_row("leak", self.leak, len(matrix)).to(matrix)[:, None]
        return (matrix * torch.where((matrix > 0) == keep_positive, 1, leak)).sum(0)

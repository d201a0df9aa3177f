"""A whole Jacobian: one block of rows for each input."""

import functools
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from .products import as_real_matrix, at_least_float32
from .rows import DenseRows, Rows, UniformRows

# Squares below this have lost, or are about to lose, digits to underflow in float32.
_SMALLEST_SAFE = 1e-24
# Dense blocks up to this many columns are squared together, to save calls.
_NARROW = 4096
# A squared norm this many times smaller than the sum of its terms' squares has lost two digits.
_CANCELLATION = 100

_Term = Callable[[Rows, torch.dtype, Tensor | None], Tensor]


class Jacobian:
    """`[m, n]`, with the columns of each input in a block of their own; a missing block is zero."""

    def __init__(self, m: int, inputs: Sequence[Tensor], blocks: dict[int, Rows]) -> None:
        self.m, self.inputs, self.blocks = m, inputs, blocks
        self.device = inputs[0].device
        dtypes = {tensor.dtype.to_real() for tensor in inputs}
        self.dtype = functools.reduce(torch.promote_types, dtypes)

    @classmethod
    def of_matrix(cls, matrix: Tensor) -> "Jacobian":
        return cls(len(matrix), [matrix.new_empty(matrix.shape[1])], {0: DenseRows(matrix)})

    @classmethod
    def not_finite(cls, m: int, inputs: Sequence[Tensor]) -> "Jacobian":
        """Return a Jacobian of NaN that takes no room."""
        blocks: dict[int, Rows] = {}
        for at, tensor in enumerate(inputs):
            nan = torch.full(
                (), torch.nan, dtype=at_least_float32(tensor.dtype), device=tensor.device
            )
            blocks[at] = UniformRows(nan.expand(m, *tensor.shape))
        return cls(m, inputs, blocks)

    def gramian(self) -> Tensor:
        """Return `J Jᵀ` in float64."""
        gramian = self._sum((self.m, self.m), lambda block, *how: block.gramian(*how))
        return (gramian + gramian.T) / 2

    def squared_norms(self) -> Tensor:
        """Return the diagonal of `J Jᵀ` in float64."""
        return self._sum((self.m,), lambda block, *how: block.squared_norms(*how))

    def _sum(self, shape: tuple[int, ...], term: _Term) -> Tensor:
        """Add the blocks' terms the fast way, and again with care if digits were lost."""
        blocks = self._merged()

        def attempt(dtype: torch.dtype, bulk: Tensor | None) -> Tensor:
            total = torch.zeros(shape, dtype=torch.float64, device=self.device)
            for block in blocks:
                total += term(block, dtype, bulk).to(self.device)
            return total

        bulk = torch.zeros(self.m, dtype=torch.float64, device=self.device)
        for dtype in dict.fromkeys([at_least_float32(self.dtype), torch.float64]):
            total = attempt(dtype, bulk.zero_())
            if not self.m or _SMALLEST_SAFE < float(total.abs().max()) < torch.inf:
                break
        # Finite differences and pairwise losses make rows that are far shorter than their terms.
        squares = total.diagonal() if total.ndim == 2 else total
        return attempt(dtype, None) if (bulk > _CANCELLATION * squares).any() else total

    def _merged(self) -> list[Rows]:
        blocks: list[Rows] = []
        narrow: dict[torch.device, list[Tensor]] = {}
        for block in self.blocks.values():
            if isinstance(block, DenseRows) and block.rows.numel() <= _NARROW * self.m:
                narrow.setdefault(block.device, []).append(as_real_matrix(block.rows))
            else:
                blocks.append(block)
        return blocks + [DenseRows(torch.cat(parts, dim=1)) for parts in narrow.values()]

    def combine(self, weights: Tensor, *, skip_unweighted: bool = False) -> list[Tensor]:
        """Return `weights @ J` for each input.

        With `skip_unweighted`, rows of weight zero are left out, so they may hold NaN.
        """
        blocks = self.blocks
        if skip_unweighted:
            kept = weights.nonzero()[:, 0]
            weights = weights[kept]
            blocks = {at: block[kept.to(block.device)] for at, block in blocks.items()}
        return [
            laid_out_like(tensor, blocks[at].combine(weights))
            if at in blocks
            else torch.zeros_like(tensor)
            for at, tensor in enumerate(self.inputs)
        ]

    def dense(self) -> list[Tensor]:
        """Return `[m, *input.shape]` for each input, each in contiguous memory of its own."""
        results, storages = [], set()
        for at, tensor in enumerate(self.inputs):
            if at not in self.blocks:
                results.append(tensor.new_zeros(self.m, *tensor.shape))
                continue
            rows = self.blocks[at].dense().to(tensor.device, tensor.dtype).contiguous()
            # The rows of biases that are added to one tensor can be the same cotangent.
            shared = rows.untyped_storage().data_ptr() in storages
            results.append(rows.clone() if shared else rows)
            storages.add(rows.untyped_storage().data_ptr())
        return results

    def matrix(self) -> Tensor:
        """Return `[m, n]`, real and at least float32."""
        dtype = at_least_float32(self.dtype)
        matrix = torch.empty(self.m, sum(self.widths()), dtype=dtype, device=self.device)
        self.write_columns([matrix])
        return matrix

    def write_columns(self, slabs: Sequence[Tensor]) -> None:
        """Fill `slabs`, which side by side are `[m, n]`, forming one block at a time."""
        starts = [0, *accumulate(slab.shape[1] for slab in slabs)]
        for at, (start, stop) in enumerate(pairwise([0, *accumulate(self.widths())])):
            rows = as_real_matrix(self.blocks[at].dense()) if at in self.blocks else None
            for slab, offset in zip(slabs, starts, strict=False):
                low, high = max(start, offset), min(stop, offset + slab.shape[1])
                if low < high:
                    part = 0 if rows is None else rows[:, low - start : high - start]
                    slab[:, low - offset : high - offset] = part

    def split(self, vector: Tensor) -> list[Tensor]:
        """Cut `[n]` into a gradient for each input."""
        gradients = []
        for tensor, part in zip(self.inputs, vector.split(self.widths()), strict=True):
            if tensor.is_complex():
                part = torch.complex(part[0::2], part[1::2])
            gradients.append(torch.empty_like(tensor).copy_(part.view(tensor.shape)))
        return gradients

    def widths(self) -> list[int]:
        return [tensor.numel() * (1 + tensor.is_complex()) for tensor in self.inputs]


def laid_out_like(tensor: Tensor, fresh: Tensor) -> Tensor:
    """Give a gradient its tensor's dtype, device and strides, as fused optimisers expect."""
    if (fresh.dtype, fresh.device, fresh.stride()) == (
        tensor.dtype,
        tensor.device,
        tensor.stride(),
    ):
        return fresh
    return torch.empty_like(tensor).copy_(fresh)

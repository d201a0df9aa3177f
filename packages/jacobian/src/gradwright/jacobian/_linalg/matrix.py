"""A whole Jacobian: one block of rows for each input."""

import functools
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from . import outer
from .inner import Arithmetic, InnerProducts, with_care
from .mixes import MixedRows, mixed
from .precision import at_least_float32
from .products import as_real_matrix, piece_size
from .rows import DenseRows, FactoredRows, Rows, UniformRows, bytes_held

# Dense blocks up to this many columns are worked on together.
_NARROW = 4096


class Jacobian:
    """`[m, n]`, with the columns of each input in a block of their own; a missing block is zero."""

    def __init__(self, m: int, inputs: Sequence[Tensor], blocks: dict[int, Rows]) -> None:
        self.m, self.inputs, self.blocks = m, inputs, blocks
        self.device = inputs[0].device
        dtypes = [dtype.to_real() for dtype in {tensor.dtype for tensor in inputs}]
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

    def form_nearly_dense_rows(self, most: float) -> None:
        """Replace factors by their rows where a Gramian would form those, within `most` bytes.

        This is only an optimisation, for a `combine` that follows: it is spared a large product.
        """
        room = None
        for at, block in self.blocks.items():
            own = block.terms if isinstance(block, MixedRows) else block
            size = own.bytes_to_form() if isinstance(own, FactoredRows) else None
            if size is not None and size > piece_size(block.device) // 4:
                room = most - bytes_held(self.blocks.values(), set()) if room is None else room
                if (growth := size - bytes_held([block], set())) <= room:
                    room -= growth
                    rows = DenseRows(own.dense())
                    self.blocks[at] = (
                        mixed(block.mix, rows) if isinstance(block, MixedRows) else rows
                    )

    def gramian(self, dtype: torch.dtype = torch.float64) -> Tensor:
        """Return `J Jᵀ` in `dtype`. It is added up in place, so it takes little other memory."""
        return self.inner_products(dtype).result()

    def squared_norms(self) -> Tensor:
        """Return the diagonal of `J Jᵀ` in float64."""
        return self.inner_products(None).result()

    def inner_products(self, dtype: torch.dtype | None, *, to_host: bool = False) -> InnerProducts:
        def attempt(arithmetic: Arithmetic) -> InnerProducts:
            products = InnerProducts(self.m, self.device, dtype, arithmetic, to_host=to_host)
            products.add(self.joined_blocks(), kept=True)
            return products

        return with_care(self.dtype, attempt)

    def joined_blocks(self) -> list[Rows]:
        """Return blocks that have the same inner products, with the small ones joined."""
        return [block for _, block in self._bundles]

    @functools.cached_property
    def _bundles(self) -> list[tuple[list[int], Rows]]:
        """The blocks, with small ones of a kind joined, each with the inputs that it serves.

        This is only an optimisation: a model of many small layers takes a few calls in all. A
        joined block's row is its inputs' rows, flattened, one after the other.
        """
        kinds: dict[object, list[int]] = {}
        for at, block in self.blocks.items():
            kinds.setdefault(self._kind(block) or at, []).append(at)
        return [(own, _joined([self.blocks[at] for at in own])) for own in kinds.values()]

    def _kind(self, block: Rows) -> object:
        """Return a key that is equal for blocks that can be joined, or None for a large one."""
        if type(block) is MixedRows:
            return (kind := self._kind(block.terms)) and (id(block.mix), kind)
        if type(block) is DenseRows and block.part_of is not None:
            return "part of", id(block.part_of)
        if type(block) is DenseRows:
            is_small = (
                block.rows.numel() <= _NARROW * len(block.rows) and not block.rows.is_complex()
            )
            return (block.device, block.rows.dtype) if is_small else None
        if type(block) is FactoredRows and len(block.parts) == 1:
            (part,) = block.parts
            left, right = part.left, part.right
            size = left.numel() + right.numel() + right.shape[2] * left.shape[3] * right.shape[3]
            if part.one_hot is None and size <= piece_size(block.device) // 32:
                return left.shape, right.shape, part._steps, block.device, left.dtype, right.dtype
        return None

    def combine(
        self, weights: Tensor, *, skip_unweighted: bool = False, consume: bool = False
    ) -> list[Tensor]:
        """Return `weights @ J` for each input.

        With `skip_unweighted`, rows of weight zero are left out, so they may hold NaN. With
        `consume`, each block is dropped as its gradient takes its place.
        """
        found = self.combined(weights, skip_unweighted=skip_unweighted, consume=consume)
        return [
            found[at] if at in found else torch.zeros_like(tensor)
            for at, tensor in enumerate(self.inputs)
        ]

    def combined(
        self, weights: Tensor, *, skip_unweighted: bool = False, consume: bool = False
    ) -> dict[int, Tensor]:
        """As `combine`, by position, for the inputs that have a block."""
        kept = weights.nonzero()[:, 0] if skip_unweighted else None
        weights = weights if kept is None else weights[kept]
        found: dict[int, Tensor] = {}
        bundles = self._bundles if consume else self._bundles.copy()
        if consume:
            self.blocks.clear()
        while bundles:
            positions, block = bundles.pop()
            total = (block if kept is None else block[kept.to(block.device)]).combine(weights)
            if len(positions) == 1:
                parts: Sequence[Tensor] = [total]
            elif isinstance(block.terms if isinstance(block, MixedRows) else block, DenseRows):
                shapes = [self.inputs[at].shape for at in positions]
                pieces = torch.ops.aten.split_with_sizes_copy(
                    total, [shape.numel() for shape in shapes]
                )
                parts = [
                    piece if len(shape) == 1 else piece.view(shape)
                    for piece, shape in zip(pieces, shapes, strict=True)
                ]
            else:
                parts = torch.ops.aten.unbind_copy(total)
            for at, part in zip(positions, parts, strict=True):
                found[at] = laid_out_like(self.inputs[at], part)
        return found

    def along(self, vectors: Sequence[Tensor]) -> Tensor:
        """Return `J Vᵀ`, `[m, k]` in float64, given `[k, *input.shape]` for each input."""
        total = torch.zeros(self.m, len(vectors[0]), dtype=torch.float64, device=self.device)
        for at, block in self.blocks.items():
            total += block.along(vectors[at], at_least_float32(self.dtype)).to(self.device)
        return total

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


def _joined(blocks: list[Any]) -> Rows:
    """Join blocks of one kind."""
    first: Rows = blocks[0]
    if len(blocks) == 1:
        return first
    if isinstance(first, MixedRows):
        return MixedRows(first.mix, _joined([block.terms for block in blocks]))
    if isinstance(first, DenseRows):
        if first.part_of is not None and _fill(first.part_of, [block.rows for block in blocks]):
            return DenseRows(first.part_of)
        return DenseRows(torch.cat([as_real_matrix(block.rows) for block in blocks], dim=1))
    return FactoredRows([outer.side_by_side([block.parts[0] for block in blocks])])


def _fill(matrix: Tensor, parts: Sequence[Tensor]) -> bool:
    """Tell whether these views of `matrix` are all of it, in order."""
    *starts, width = accumulate((part.shape[1:].numel() for part in parts), initial=0)
    return width == matrix.shape[1] and starts == [part.storage_offset() for part in parts]


def laid_out_like(tensor: Tensor, fresh: Tensor) -> Tensor:
    """Give a gradient its tensor's dtype, device and strides, as fused optimisers expect."""
    if (fresh.dtype, fresh.device, fresh.stride()) == (
        tensor.dtype,
        tensor.device,
        tensor.stride(),
    ):
        return fresh
    return torch.empty_like(tensor).copy_(fresh)

"""A whole Jacobian: one block of rows for each input."""

import functools
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from . import outer
from .memory import free_bytes
from .precision import at_least_float32
from .products import SMALL_GRAMIAN, as_real_matrix, mirror_lower_triangle, piece_size
from .rows import DenseRows, FactoredRows, Rows, UniformRows

# In float32, squares below the first have lost digits to underflow if they are the largest of a
# Gramian, and below the second wherever they stand.
_SMALLEST_LARGEST, _SMALLEST = 1e-24, 1e-30
# Dense blocks up to this many columns are worked on together.
_NARROW = 4096
# A squared norm this many times smaller than the sum of its terms' squares has lost two digits.
_CANCELLATION = 100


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

    def form_nearly_dense_rows(self) -> None:
        """Replace factors by their rows where a Gramian would form those anyway, if there is room.

        This is only an optimisation, for a `combine` that follows: it is spared a large product.
        """
        room = None
        for at, block in self.blocks.items():
            size = block.bytes_to_form() if isinstance(block, FactoredRows) else None
            if size is not None and size > piece_size(block.device) // 4:
                room = ((free_bytes(self.device) or 0) // 4 if room is None else room) - size
                if room < 0:
                    break
                self.blocks[at] = DenseRows(block.dense())

    def gramian(self, dtype: torch.dtype = torch.float64) -> Tensor:
        """Return `J Jᵀ` in `dtype`. It is added up in place, so it takes little other memory."""

        def attempt(products: torch.dtype, term_squares: Tensor | None) -> tuple[Tensor, Tensor]:
            small = self.m <= SMALL_GRAMIAN
            sums = torch.float64 if small else torch.promote_types(dtype, products)
            total = torch.zeros(self.m, self.m, dtype=sums, device=self.device)
            for _, block in self._bundles:
                block.add_gramian(total, products, term_squares)
            return total, total.diagonal()

        return mirror_lower_triangle(self._with_care(attempt)).to(dtype)

    def squared_norms(self) -> Tensor:
        """Return the diagonal of `J Jᵀ` in float64."""
        return self._with_care(self._squares).clamp_min(0)

    def arithmetic(self) -> tuple[torch.dtype, bool]:
        """Return the dtype that inner products need, and whether a row's terms nearly cancel."""
        tried = []

        def attempt(products: torch.dtype, term_squares: Tensor | None) -> tuple[Tensor, Tensor]:
            tried.append((products, term_squares is None))
            return self._squares(products, term_squares)

        self._with_care(attempt)
        return tried[-1]

    def _squares(self, products: torch.dtype, term_squares: Tensor | None) -> tuple[Tensor, Tensor]:
        total = torch.zeros(self.m, dtype=torch.float64, device=self.device)
        for _, block in self._bundles:
            total += block.squared_norms(products, term_squares).to(self.device)
        return total, total

    def _with_care(
        self, attempt: Callable[[torch.dtype, Tensor | None], tuple[Tensor, Tensor]]
    ) -> Tensor:
        """Run `attempt` the fast way, and again if the squared norms show that digits were lost."""
        for dtype in dict.fromkeys([at_least_float32(self.dtype), torch.float64]):
            term_squares = torch.zeros(self.m, dtype=torch.float64, device=self.device)
            total, squares = attempt(dtype, term_squares)
            squares, term_squares = torch.stack([squares.double(), term_squares]).cpu()
            is_in_range = dtype == torch.float64 or not self.m or self._in_range(squares)
            # Finite differences and pairwise losses make rows far shorter than their terms.
            if is_in_range and not (term_squares > _CANCELLATION * squares).any():
                return total
            del total  # to make room for the next
            if is_in_range:
                break
        return attempt(dtype, None)[0]

    def _in_range(self, squares: Tensor) -> bool:
        """Tell whether float32 held these squared norms. A zero may be true, or an underflow."""
        if not _SMALLEST_LARGEST < float(squares.abs().max()) < torch.inf:
            return False
        if not len(faint := (squares.abs() < _SMALLEST).nonzero()[:, 0]):
            return True
        scratch = torch.zeros(len(faint), dtype=torch.float64, device=self.device)
        exact = [
            block[faint.to(block.device)].squared_norms(torch.float64, scratch).to(self.device)
            for _, block in self._bundles
        ]
        return not torch.stack(exact).any()

    @functools.cached_property
    def _bundles(self) -> list[tuple[list[int], Rows]]:
        """The blocks, with small ones of a kind joined, each with the inputs that it serves.

        This is only an optimisation: a model of many small layers takes a few calls in all. A
        joined block's row is its inputs' rows, flattened, one after the other.
        """
        kinds: dict[object, list[int]] = {}
        for at, block in self.blocks.items():
            kinds.setdefault(self._kind(block) or at, []).append(at)
        bundles: list[tuple[list[int], Rows]] = []
        for positions in kinds.values():
            blocks: list[Any] = [self.blocks[at] for at in positions]
            if len(blocks) == 1:
                bundles.append((positions, blocks[0]))
            elif isinstance(blocks[0], DenseRows):
                matrix = torch.cat([as_real_matrix(block.rows) for block in blocks], dim=1)
                bundles.append((positions, DenseRows(matrix)))
            else:
                joined = outer.side_by_side([block.parts[0] for block in blocks])
                bundles.append((positions, FactoredRows([joined])))
        return bundles

    def _kind(self, block: Rows) -> object:
        """Return a key that is equal for blocks that can be joined, or None for a large one."""
        if type(block) is DenseRows:
            is_small = block.rows.numel() <= _NARROW * self.m and not block.rows.is_complex()
            return (block.device, block.rows.dtype) if is_small else None
        if type(block) is FactoredRows and len(block.parts) == 1:
            (part,) = block.parts
            left, right = part.left, part.right
            size = left.numel() + right.numel() + right.shape[2] * left.shape[3] * right.shape[3]
            if part.one_hot is None and size <= piece_size(block.device) // 32:
                return left.shape, right.shape, part._steps, block.device, left.dtype, right.dtype
        return None

    def combine(self, weights: Tensor, *, skip_unweighted: bool = False) -> list[Tensor]:
        """Return `weights @ J` for each input.

        With `skip_unweighted`, rows of weight zero are left out, so they may hold NaN.
        """
        kept = weights.nonzero()[:, 0] if skip_unweighted else None
        weights = weights if kept is None else weights[kept]
        found: dict[int, Tensor] = {}
        for positions, block in self._bundles:
            total = (block if kept is None else block[kept.to(block.device)]).combine(weights)
            if len(positions) == 1:
                parts: Sequence[Tensor] = [total]
            elif isinstance(block, DenseRows):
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
            found.update(zip(positions, parts, strict=True))
        return [
            laid_out_like(tensor, found[at]) if at in found else torch.zeros_like(tensor)
            for at, tensor in enumerate(self.inputs)
        ]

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


def laid_out_like(tensor: Tensor, fresh: Tensor) -> Tensor:
    """Give a gradient its tensor's dtype, device and strides, as fused optimisers expect."""
    if (fresh.dtype, fresh.device, fresh.stride()) == (
        tensor.dtype,
        tensor.device,
        tensor.stride(),
    ):
        return fresh
    return torch.empty_like(tensor).copy_(fresh)

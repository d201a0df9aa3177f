"""A random linear map from an input's rows to `dim` numbers, which keeps inner products on average.

Each index along each dimension of the input has a random sign and a random offset. An entry is
multiplied by its indices' signs, and added to the place that their offsets sum to, modulo `dim`.
This is the TensorSketch of Pagh. So the two factors of a weight can be mapped separately: a long
dimension has only a few distinct offsets, and a factor's entries with one offset are added first.
"""

import functools
import hashlib
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from . import outer
from .bands import BandedRows
from .composite import Region, RegionRows, SharedRows
from .mixes import MixedRows
from .outer import Outer
from .products import as_real_matrix, matmul, piece_size
from .rows import DenseRows, FactoredRows, Rows


def _random_integers(label: str, count: int) -> Tensor:
    """Return numbers below 2³¹ that are the same in every process and every version of torch."""
    stream = hashlib.shake_128(label.encode()).digest(4 * count)
    return torch.frombuffer(bytearray(stream), dtype=torch.int32).long() & (2**31 - 1)


class Sketch:
    """The map for one input. Maps with different `label`s are independent."""

    def __init__(self, tensor: Tensor, dim: int, label: str) -> None:
        self._shape = (*tensor.shape, *[2] * tensor.is_complex()) or (1,)
        self._dim, self._offsets, self._signs = dim, [], []
        side = math.ceil(4 * math.sqrt(dim))  # So a weight shrinks to 16 `dim` entries first.
        sides = [min(size, side) for size in self._shape]
        for axis, size in enumerate(self._shape):
            bits, offsets = _random_integers(f"{label} {axis}", 2 * size).view(2, size)
            if size > (most := max(side, side * side * sides[axis] // math.prod(sides))):
                offsets = offsets[(bits >> 1) % most]
            self._offsets.append(offsets % dim)
            self._signs.append((1 - 2 * (bits & 1)).to(torch.int8))

    def add(self, total: Tensor, rows: Rows, region: Region | None = None) -> None:
        """Add the image of `rows`, which are those of a `region` if one is given, to `total`."""
        if isinstance(rows, RegionRows):
            for own, part in rows.parts.items():
                self.add(total, part, own)
        elif isinstance(rows, BandedRows):
            for members, part in rows.parts:
                image = self._image(total, len(members), part, region)
                total.index_add_(0, members.to(total.device), image)
        elif isinstance(rows, MixedRows):
            image = self._image(total, rows.mix.shape[1], rows.terms, region)
            total += rows.mix.to(total.device) @ image.double()
        elif isinstance(rows, SharedRows):
            image = self._image(total, len(rows.gradients), DenseRows(rows.gradients), region)
            total += rows.shares.to(total.device, torch.float64) @ image.double()
            if rows.own:
                self.add(total, rows.own, region)
        elif isinstance(rows, FactoredRows):
            for factors in rows.parts:
                self._add_factors(total, factors, region)
        else:
            self._add_dense(total, rows.dense(), region)

    def _image(self, like: Tensor, count: int, rows: Rows, region: Region | None) -> Tensor:
        self.add(image := like.new_zeros(count, self._dim), rows, region)
        return image

    @functools.cached_property
    def _entries(self) -> tuple[Tensor, Tensor]:
        """The place and the sign of every entry."""
        places = functools.reduce(lambda a, b: a[..., None] + b, self._offsets) % self._dim
        return places, functools.reduce(lambda a, b: a[..., None] * b, self._signs)

    def _add_dense(self, total: Tensor, rows: Tensor, region: Region | None) -> None:
        places, signs = (
            (t if region is None else region.of(t[None])).flatten().to(total.device)
            for t in self._entries
        )
        step = max(1, piece_size(total.device) // 4 // len(places))
        for target, part in zip(total.split(step), rows.split(step), strict=True):
            target.index_add_(1, places, as_real_matrix(part).to(total) * signs)

    def _add_factors(self, total: Tensor, factors: Outer, region: Region | None) -> None:
        m, terms, blocks, p, q = factors._sizes
        if (sides := self._sides(factors, region)) is None:  # They are not whole dimensions.
            for row in range(m):
                formed = outer.form(outer.select(factors, slice(row, row + 1)))
                self._add_dense(total[row : row + 1], formed, region)
            return
        (lines, line_signs), (columns, signs) = ((t.to(total.device) for t in s) for s in sides)
        columns, groups = columns.unique(return_inverse=True)
        for block in range(blocks):
            own = slice(block * p, (block + 1) * p)
            distinct, line_groups = lines[own].unique(return_inverse=True)
            size = terms * (factors.left.shape[3] + q) + len(distinct) * len(columns)
            step = max(1, piece_size(total.device) // 4 // size)
            for start in range(0, m, step):
                chosen = slice(start, start + step)
                left, right = factors.left[chosen, :, block], factors.right[chosen, :, block]
                right, left = (
                    _folded(right.to(total), signs, groups, len(columns)),
                    left.to(total.device),
                )
                if factors.one_hot is None:
                    left = _folded(left.to(total), line_signs[own], line_groups, len(distinct))
                    places = (distinct[:, None] + columns).flatten() % self._dim
                    total[chosen].index_add_(1, places, matmul(left.mT, right).flatten(1))
                else:
                    places = (lines[left] + columns).flatten(1) % self._dim
                    total[chosen].scatter_add_(1, places, (line_signs[left] * right).flatten(1))

    def _sides(self, factors: Outer, region: Region | None) -> list[tuple[Tensor, Tensor]] | None:
        """Return the offsets and the signs of the left factor's entries, and of the right one's."""
        _, _, blocks, p, q = factors._sizes
        matrix = torch.empty(1, blocks, p, q, device="meta")
        row = outer.shaped(matrix, factors)[0]
        region = region or Region(row.shape, row.contiguous().stride(), 0)
        ends = [
            end
            for size, step in zip(row.shape, row.stride(), strict=True)
            for end in (step, step * size)
        ]
        if row._base is not matrix or any(end % q and q % end for end in ends):
            return None
        indices = []
        for entries in (torch.arange(blocks * p, device="cpu") * q, torch.arange(q, device="cpu")):
            flat = torch.full_like(entries, region.offset)
            for size, ours, theirs in zip(row.shape, row.stride(), region.stride, strict=True):
                flat += entries // ours % size * theirs
            indices.append(torch.unravel_index(flat, self._shape))
        varies = [[bool((index != index[0]).any()) for index in side] for side in indices]
        if any(map(min, *varies)):
            return None
        on_right = varies[1]
        return [
            self._along([axis for axis, right in enumerate(on_right) if right == is_right], side)
            for is_right, side in enumerate(indices)
        ]

    def _along(self, axes: Sequence[int], indices: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        offsets, signs = torch.zeros_like(indices[0]), torch.ones_like(indices[0], dtype=torch.int8)
        for axis in axes:
            offsets += self._offsets[axis][indices[axis]]
            signs *= self._signs[axis][indices[axis]]
        return offsets % self._dim, signs


def _folded(factor: Tensor, signs: Tensor, groups: Tensor, count: int) -> Tensor:
    """Add up the signed entries of each group, along the last dimension."""
    target = factor.new_zeros(*factor.shape[:-1], count)
    return target.scatter_add_(-1, groups.expand_as(factor), factor * signs)

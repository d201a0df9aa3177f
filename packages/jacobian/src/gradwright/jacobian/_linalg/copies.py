"""Copying rows out of memory that others can write to.

A factor is often a view of what the forward pass saved: the caller's batch, or a parameter. A write
through `.data` or NumPy leaves no trace on it, so rows that outlive a call are copied, not watched.
"""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from .bands import BandedRows
from .composite import RegionRows, SharedRows
from .mixes import MixedRows
from .rows import DenseRows, FactoredRows, Rows


def copied(blocks: Mapping[int, Rows]) -> dict[int, Rows]:
    """Return equal blocks. A factor that several share, as one input of three layers, stays one."""
    made: dict[object, Tensor] = {}

    def tensor(original: Tensor) -> Tensor:
        key = (
            original.device,
            original.data_ptr(),
            original.dtype,
            original.shape,
            original.stride(),
        )
        if key not in made:
            made[key] = original.detach().clone()
        return made[key]

    def rows(block: Rows) -> Rows:
        if isinstance(block, SharedRows):
            return SharedRows(block.own and rows(block.own), tensor(block.shares), block.gradients)
        if isinstance(block, RegionRows):
            return RegionRows(block.shape, {at: rows(part) for at, part in block.parts.items()})
        if isinstance(block, MixedRows):
            return MixedRows(block.mix, rows(block.terms))
        if isinstance(block, BandedRows):
            return BandedRows(block.m, [(own.cpu(), rows(part)) for own, part in block.parts])
        if isinstance(block, FactoredRows):
            return FactoredRows(
                [replace(p, left=tensor(p.left), right=tensor(p.right)) for p in block.parts]
            )
        return DenseRows(tensor(block.dense()))

    return {at: rows(block) for at, block in blocks.items()}

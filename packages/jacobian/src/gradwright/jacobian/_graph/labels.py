"""Labels: which objective each element of a cotangent can have come from.

For losses `[4]` over activations `[4, 10, 8]`, each run of 80 elements belongs to one loss. That is
`Labels(run=80, table=range(4))`, and a reshape leaves it as it is. Where an op moves the samples
about, the labels are laid out as a *grid*: an integer tensor that broadcasts to the cotangent.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

NOBODY, SEVERAL = -1, -2
_LARGEST_GRID = 2**22


class TooManyLabelsError(Exception):
    """A grid would take more room than a proof is worth."""


class Labels(NamedTuple):
    """Flat element `e` holds nothing but what objective `table[e // run % len(table)]` sent.

    Objectives are numbered within their group. A table that is a tensor is on the CPU, and has
    `NOBODY` for elements that are zero.
    """

    run: int
    table: range | Tensor

    @property
    def has_one_owner(self) -> bool:
        if isinstance(self.table, range):
            return len(self.table) == 1
        return bool(((self.table == self.table.max()) | (self.table == NOBODY)).all())

    @property
    def entries(self) -> int:
        """How many entries the table has."""
        return len(self.table) if isinstance(self.table, range) else self.table.numel()

    def first(self, count: int) -> Tensor:
        """Return the labels of the first `count` elements."""
        table = self.table
        if isinstance(table, range):
            table = torch.arange(table.start, table.stop, device="cpu")
        if self.run == 1 and count == len(table):
            return table
        return table[torch.arange(count, device="cpu") // self.run % len(table)]


UNREACHED = Labels(1, range(NOBODY, NOBODY + 1))


def all_of(objective: int) -> Labels:
    return Labels(1, range(objective, objective + 1))


def carried(
    labels: Labels, source: Sequence[int], target: Sequence[int], dims: Sequence[int | None]
) -> Labels | None:
    """Return the labels in shape `target`, whose dimension `dims[d]` is dimension d of `source`.

    The other dimensions, and those that change their size, are mixed. None means that this mixes
    two objectives.
    """
    run, table = labels
    if (entries := labels.entries) == 1:
        return labels
    kept = [
        to if to is not None and 0 <= to < len(target) and target[to] == size else None
        for to, size in zip(dims, source, strict=False)
    ]
    kept += [None] * (len(source) - len(kept))

    # Most ops pass on the dimensions that number the objectives, whole and side by side.
    period, step, runs = run * entries, 1, set()
    for size, to in zip(source[::-1], kept[::-1], strict=True):
        span = step * size
        if size > 1 and span > run and step < period:
            if to is None and isinstance(table, range):
                return None
            moved, remainder = divmod(run * math.prod(target[(to or 0) + 1 :]), step)
            misaligned = (step < run and run % step) or (span > period and span % period)
            runs.add(0 if to is None or misaligned or remainder else moved)
        step = span
    if len(runs) == 1 and (moved := runs.pop()):
        return labels if moved == run else Labels(moved, table)
    return from_grid(carried_grid(to_grid(labels, source), kept, len(target)), target)


def carried_grid(grid: Tensor, kept: Sequence[int | None], ndim: int) -> Tensor:
    """Do as `carried` does, on a grid. `kept` has an entry for each of the grid's dimensions."""
    if not grid.numel():
        return grid.new_full([1] * ndim, NOBODY)
    if mixed := [dim for dim, to in enumerate(kept) if to is None and grid.shape[dim] > 1]:
        lowest = grid.masked_fill(grid == NOBODY, 2**62).amin(mixed, keepdim=True)
        grid = _agreed(lowest, grid.amax(mixed, keepdim=True))
    shape = [1] * ndim
    for dim, to in enumerate(kept):
        if to is not None:
            shape[to] = grid.shape[dim]
    return grid.permute(sorted(range(grid.ndim), key=lambda dim: kept[dim] or 0)).reshape(shape)


def merged(first: Labels, second: Labels, shape: Sequence[int]) -> Labels | None:
    """Return the labels of the sum of two cotangents, or None if two objectives meet in it."""
    if isinstance(first.table, range) and isinstance(second.table, range):
        return first if first == second else None
    if first.run == second.run and first.table is second.table:
        return first
    a, b = to_grid(first, shape), to_grid(second, shape)
    check_size(torch.broadcast_shapes(a.shape, b.shape))
    return from_grid(torch.where((a == NOBODY) | (a == b), b, a.where(b == NOBODY, SEVERAL)), shape)


def scattered(grid: Tensor, dim: int, positions: Tensor, size: int) -> Tensor:
    """Return the labels of `x`, given those of `x.gather(dim, positions)`, with `size` along `dim`.

    `grid` and `positions` broadcast against each other, as `torch.take_along_dim` has it.
    """
    shape = list(torch.broadcast_shapes(grid.shape, positions.shape))
    check_size(shape)
    grid, positions = grid.expand(shape), positions.expand(shape)
    shape[dim] = size
    check_size(shape)
    highest = grid.new_full(shape, NOBODY).scatter_reduce_(dim, positions, grid, "amax")
    owned = grid.masked_fill(grid == NOBODY, 2**62)
    return _agreed(highest.scatter_reduce(dim, positions, owned, "amin"), highest)


def _agreed(lowest: Tensor, highest: Tensor) -> Tensor:
    return highest.masked_fill(lowest < highest, SEVERAL)


def to_grid(labels: Labels, shape: Sequence[int]) -> Tensor:
    run, table = labels
    stop, inner = len(shape), 1
    while stop and (len(table) == 1 or run % (inner * shape[stop - 1]) == 0):
        stop -= 1
        inner *= shape[stop]
    start = stop
    while start and len(table) > 1 and math.prod(shape[start:]) % (run * len(table)):
        start -= 1
    check_size(window := shape[start:stop])
    flat = Labels(max(1, run // inner), table).first(math.prod(window))
    return flat.view((*[1] * start, *window, *[1] * (len(shape) - stop)))


def from_grid(grid: Tensor, shape: Sequence[int]) -> Labels | None:
    """Return the shortest labels that say what `grid` says; None if it has `SEVERAL` anywhere."""
    lowest, highest = (int(grid),) * 2 if grid.numel() == 1 else map(int, grid.aminmax())
    if lowest == SEVERAL:
        return None
    if lowest == highest:
        return all_of(lowest)
    for dim in range(grid.ndim):
        if grid.shape[dim] > 1 and torch.equal(grid, grid.narrow(dim, 0, 1).expand_as(grid)):
            grid = grid.narrow(dim, 0, 1)
    start, *_, last = [dim for dim, size in enumerate(grid.shape) if size > 1] * 2
    check_size(window := shape[start : last + 1])
    table = grid.reshape(grid.shape[start : last + 1]).expand(window).flatten()
    repeats = math.gcd(*table.unique_consecutive(return_counts=True)[1].unique().tolist())
    table, run = table[::repeats], repeats * math.prod(shape[last + 1 :])
    regular = range(lowest, highest + 1)
    is_periodic = lowest >= 0 and len(table) % len(regular) == 0
    if is_periodic and torch.equal(table, Labels(1, regular).first(len(table))):
        return Labels(run, regular)
    return Labels(run, table)


def check_size(shape: Sequence[int]) -> None:
    if math.prod(shape) > _LARGEST_GRID:
        raise TooManyLabelsError

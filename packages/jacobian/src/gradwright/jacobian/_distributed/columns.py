"""Forming a range of a Jacobian's columns, in about as much memory as that range takes."""

import bisect
from collections.abc import Iterator
from itertools import accumulate

import torch
from torch import Tensor

from .._linalg import outer
from .._linalg.composite import RegionRows, SharedRows
from .._linalg.matrix import Jacobian
from .._linalg.products import as_real_matrix
from .._linalg.rows import DenseRows, FactoredRows, Rows


class Columns:
    """A Jacobian's columns: the real numbers of each input's flattened rows, input after input."""

    def __init__(self, jacobian: Jacobian) -> None:
        self._jacobian = jacobian
        self._starts = [0, *accumulate(jacobian.widths())]
        self.count = self._starts[-1]

    def spans(self, start: int, stop: int) -> Iterator[tuple[int, slice, slice]]:
        """Yield each input in a range, its own columns there, and their place in the range."""
        starts = self._starts
        for at in range(bisect.bisect_right(starts, start) - 1, len(starts) - 1):
            if starts[at] >= stop:
                return
            low, high = max(start, starts[at]), min(stop, starts[at + 1])
            if low < high:
                yield (
                    at,
                    slice(low - starts[at], high - starts[at]),
                    slice(low - start, high - start),
                )

    def write(self, target: Tensor, start: int) -> None:
        """Fill `target: [m, k]` with the columns from `start` on, and zeros past the last."""
        target.zero_()
        blocks = self._jacobian.blocks if len(target) else {}
        for at, own, place in self.spans(start, start + target.shape[1]):
            if at in blocks:
                width = self._starts[at + 1] - self._starts[at]
                _add(target[:, place], blocks[at], own.start, width)


def _add(target: Tensor, rows: Rows, start: int, width: int) -> None:
    """Add to `target` the columns from `start` on of `rows`, which have `width` in all."""
    m, stop = len(target), start + target.shape[1]
    if isinstance(rows, DenseRows):
        target += _of_dense(rows.rows, start, stop).to(target.device)
    elif isinstance(rows, SharedRows):
        target.addmm_(rows.shares.to(target), _of_dense(rows.gradients, start, stop).to(target))
        if rows.own:
            _add(target, rows.own, start, width)
    elif isinstance(rows, FactoredRows) and all(map(outer.keeps_lines, rows.parts)):
        for part in rows.parts:
            target += _of_factors(part, start, stop).to(target.device)
    elif isinstance(rows, RegionRows) and all(_is_a_run(r.size, r.stride) for r in rows.parts):
        for region, piece in rows.parts.items():
            size = torch.Size(region.size).numel()
            low, high = max(start, region.offset), min(stop, region.offset + size)
            if low < high:
                _add(target[:, low - start : high - start], piece, low - region.offset, size)
    else:  # Its entries lie scattered, so whole rows are formed, as few at a time as need be.
        step = max(1, target.numel() // width)
        for first in range(0, m, step):
            formed = rows[first : first + step].dense()
            target[first : first + step] += _of_dense(formed, start, stop).to(target.device)


def _is_a_run(size: tuple[int, ...], stride: tuple[int, ...]) -> bool:
    return torch.empty_strided(size, stride, device="meta").is_contiguous()


def _of_dense(rows: Tensor, start: int, stop: int) -> Tensor:
    if rows.ndim > 1:  # Flattening may copy, so the slices outside the range go first.
        run = rows.shape[2:].numel() * (1 + rows.is_complex())
        first = start // run
        rows, start, stop = (
            rows[:, first : -(-stop // run)],
            start - first * run,
            stop - first * run,
        )
    return as_real_matrix(rows)[:, start:stop]


def _of_factors(part: outer.Outer, start: int, stop: int) -> Tensor:
    """A row is G matrices `[p, q]`, one after the other. Form only their lines in the range."""
    left, right, q = part.left, part.right, part.right.shape[3]
    first, last = start // q, -(-stop // q)
    if part.one_hot is not None:
        count = last - first  # Other indices go to one more line, which is dropped.
        indices = torch.where((left >= first) & (left < last), left - first, count)
        lines = outer.matrices(indices, right, count + 1)
    elif (p := left.shape[3]) <= last - first:
        blocks = slice(first // p, -(-last // p))
        lines, first = (
            outer.matrices(left[:, :, blocks], right[:, :, blocks], None),
            blocks.start * p,
        )
    else:
        pieces = [
            outer.matrices(
                left[:, :, g : g + 1, max(0, first - g * p) : last - g * p],
                right[:, :, g : g + 1],
                None,
            )
            for g in range(first // p, -(-last // p))
        ]
        lines = pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim=2)
    return outer.flatten_lines(lines.flatten(1, 2), part)[:, start - first * q : stop - first * q]

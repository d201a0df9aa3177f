"""The norm of each column of one input's rows. Squares are taken in float64, where all fit."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import outer
from .outer import Outer
from .products import piece_size
from .rows import FactoredRows, Rows


def column_norms(rows: Rows, m: int, like: Tensor) -> Tensor:
    """Return them in the shape and dtype of `like`, which is a tensor of zeros to write to."""
    size = piece_size(rows.device) // 64
    if isinstance(rows, FactoredRows):
        _, _, blocks, p, q = rows.parts[0]._sizes
        norms = like.view(1, blocks, p, q)
        if len(rows.parts) == 1 and rows.parts[0].one_hot is not None:
            _write_looked_up(norms[0, 0], rows.parts[0])
        else:
            step = max(1, size // (blocks * q))
            for start in range(0, p, step):
                parts = [_lines(part, start, min(p, start + step)) for part in rows.parts]
                norms[0, :, start : start + step] = _squares(parts, m, size).sqrt_()
        return outer.shaped(norms, rows.parts[0])[0].contiguous()
    step = max(1, size // max(1, like.numel()))
    for start in range(0, m, step):
        part = rows[start : start + step].dense().abs()
        part = part[0] if step == 1 else torch.linalg.vector_norm(part, dim=0, dtype=torch.float64)
        like.hypot_(part.to(like))
    return like


def _lines(part: Outer, start: int, stop: int) -> Outer:
    """Return some lines of each block's matrix."""
    if part.one_hot is None:
        return Outer(part.left[..., start:stop], part.right)
    is_inside = (part.left >= start) & (part.left < stop)
    return Outer((part.left - start) * is_inside, part.right * is_inside, stop - start)


def _squares(parts: Sequence[Outer], m: int, size: int) -> Tensor:
    _, terms, blocks, p, q = parts[0]._sizes
    total = parts[0].right.new_zeros(blocks, p, q, dtype=torch.float64)
    is_product = len(parts) == terms == 1  # Then the squares are products of squares.
    step = max(1, size // (blocks * (p + q if is_product else p * q)))
    for start in range(0, m, step):
        some = [outer.select(part, slice(start, start + step)) for part in parts]
        if is_product:
            left, right = (t[:, 0].double().square() for t in (some[0].left, some[0].right))
            total.baddbmm_(left.permute(1, 2, 0), right.transpose(0, 1))
        else:
            total += outer.form(*some).double().square_().sum(0).view_as(total)
    return total


def _write_looked_up(norms: Tensor, part: Outer) -> None:
    """Visit only the lines of an embedding that each row has looked up."""
    for indices, right in zip(part.left.flatten(1), part.right[:, :, 0], strict=True):
        lines, places = indices.unique(return_inverse=True)
        sums = norms.new_zeros(len(lines), norms.shape[1]).index_add_(0, places, right.to(norms))
        norms[lines] = norms[lines].hypot(sums)

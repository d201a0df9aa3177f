"""Inner products between the rows of two Jacobians, such as a test and a training batch."""

from collections.abc import Iterable
from itertools import product

import torch
from torch import Tensor

from . import kernels, outer
from .composite import Region, RegionRows, SharedRows
from .mixes import MixedRows
from .products import as_real_matrix
from .rows import DenseRows, FactoredRows, Rows

# Rows that have to be formed are formed this many elements at a time.
_FORMED = 2**24
# Up to this many dense rows meet factors one by one, which then need not be formed.
_FEW_ROWS = 2


def add_cross(total: Tensor, a: Rows, b: Rows, dtype: torch.dtype, *, cancels: bool) -> None:
    """Add `⟨a_i, b_j⟩`, taken in `dtype`, to `total[i, j]`.

    If a row's terms nearly cancel, which the caller says with `cancels`, they are added up first.
    """
    if isinstance(a, SharedRows):
        total += (a.shares.to(dtype) @ b.along(a.gradients, dtype).T).to(total.device)
        if a.own:
            add_cross(total, a.own, b, dtype, cancels=cancels)
    elif isinstance(b, SharedRows):
        add_cross(total.T, b, a, dtype, cancels=cancels)
    elif isinstance(a, RegionRows) and isinstance(b, RegionRows) and _line_up(a, b):
        for region in filter(b.parts.__contains__, a.parts):
            add_cross(total, a.parts[region], b.parts[region], dtype, cancels=cancels)
    elif (
        isinstance(a, FactoredRows)
        and isinstance(b, FactoredRows)
        and outer.layout(a.parts[0]) == outer.layout(b.parts[0])
    ):
        ours, theirs = ([outer.to_dtype(part, dtype) for part in rows.parts] for rows in (a, b))
        kernels.add_cross(total, ours, theirs, cancels)
    elif isinstance(a, MixedRows):
        inner = total.new_zeros(a.mix.shape[1], total.shape[1])
        add_cross(inner, a.terms, b, dtype, cancels=cancels)
        total += (a.mix.to(total.device) @ inner.double()).to(total)
    elif isinstance(b, MixedRows):
        add_cross(total.T, b, a, dtype, cancels=cancels)
    elif isinstance(b, DenseRows) and len(b.rows) <= _FEW_ROWS and not cancels:
        total += a.along(b.rows, dtype).to(total.device)
    else:
        step = max(1, _FORMED // max(1, a[:1].dense().numel()))
        for top, start in product(range(0, len(total), step), range(0, total.shape[1], step)):
            rows, columns = slice(top, top + step), slice(start, start + step)
            products = DenseRows(a[rows].dense()).along(as_real_matrix(b[columns].dense()), dtype)
            total[rows, columns] += products.to(total.device)


def _line_up(a: RegionRows, b: RegionRows) -> bool:
    """Tell whether each region of one is a region of the other, or meets none of them."""
    ours, theirs = a.parts.keys() - b.parts.keys(), b.parts.keys() - a.parts.keys()

    def covered(regions: Iterable[Region]) -> Tensor:
        marks = torch.zeros(1, *a.shape, dtype=torch.bool, device="cpu")
        for region in regions:
            region.of(marks).fill_(True)
        return marks

    return not ours or not theirs or not (covered(ours) & covered(theirs)).any()

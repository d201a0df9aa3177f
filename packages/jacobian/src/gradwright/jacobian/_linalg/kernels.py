"""Inner products of rows that are held as factors."""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations_with_replacement, product

from torch import Tensor

from .outer import Outer, matrices
from .precision import at_least_float32
from .products import add_row_products, exact_product, matmul, piece_size, row_squares

# Costs are in multiply-adds of a large matrix product.
_PAIR_COST = 64  # multiplying two kernel entries and adding them up is bound by memory
_ROW_COST = 1.75  # rows are formed and squared by small or skinny products


def rows_cost_less(outer: Outer) -> bool:
    """Tell whether a Gramian costs less from the rows than from the pairs of terms."""
    return _cost_by_rows(outer) < _cost_by_kernels(outer)


def gramian_cost(outer: Outer) -> float:
    return min(_cost_by_rows(outer), _cost_by_kernels(outer))


def product_cost(outer: Outer) -> float:
    """Return the cost of one weighted sum of the rows. Like the others, it is for each block."""
    m, terms, _, p, q = outer._sizes
    return m * terms * p * q if outer.one_hot is None else _PAIR_COST * q * (m * terms + p)


def _cost_by_rows(outer: Outer) -> float:
    m, terms, _, p, q = outer._sizes
    return _ROW_COST * m * p * q * (m + (terms if outer.one_hot is None else 0))


def _cost_by_kernels(outer: Outer) -> float:
    m, terms, _, _, q = outer._sizes
    return (m * terms) ** 2 * (outer.left.shape[3] + q + _PAIR_COST) / 2


def add_gramian(total: Tensor, parts: Sequence[Outer], term_squares: Tensor | None) -> None:
    """Add the inner products of the sum of `parts` to the lower triangle of `total: [m, m]`.

    `⟨row_i, row_j⟩ = Σ_ts ⟨l_it, l_js⟩ ⟨r_it, r_js⟩` needs no rows, but squares the terms before
    they cancel. Its rounding error is therefore relative to `Σ_t ‖l_it‖² ‖r_it‖²`, which is added
    to `term_squares: [m]` for the caller to judge. If that is None, or if it costs less, the rows
    are formed, in tiles.
    """
    if term_squares is None or (len(parts) == 1 and rows_cost_less(parts[0])):
        for tile in _tiles(parts):
            add_row_products(total, tile)
        return
    for first, second in combinations_with_replacement(parts, 2):
        _add_inner_products(total, first, second, term_squares)


def add_cross(total: Tensor, ours: Sequence[Outer], theirs: Sequence[Outer], cancels: bool) -> None:
    """Add the inner products of two sums of parts, all of one layout, to `total: [m, k]`."""
    (m, terms, _, p, q), (k, others, *_) = ours[0]._sizes, theirs[0]._sizes
    by_kernels = m * terms * k * others * (ours[0].left.shape[3] + q + _PAIR_COST)
    by_rows = _ROW_COST * p * q * (m * k + m * terms + k * others)
    if cancels or (len(ours) == len(theirs) == 1 and by_rows < by_kernels):
        for a, b in zip(_tiles(ours, theirs), _tiles(theirs, ours), strict=True):
            total += exact_product(a, b.T).to(total.device)
        return
    for first, second in product(ours, theirs):
        (_, terms, blocks, _, _), others = first._sizes, second._sizes[1]
        fitting = max(1, piece_size(first.right.device) // max(1, blocks * terms * others))
        width = min(k, max(math.isqrt(fitting), fitting // m))
        height, factors = fitting // width, list(zip(*map(_by_block, (first, second)), strict=True))
        for top, start in product(range(0, m, height), range(0, k, width)):
            target = total[top : top + height, start : start + width]
            rows = slice(top * terms, (top + height) * terms)
            columns = slice(start * others, (start + width) * others)
            left, right = (_kernel(a[..., rows, :], b[..., columns, :]) for a, b in factors)
            pairs = right.mul_(left).view(blocks, len(target), terms, target.shape[1], others)
            target += pairs.sum((0, 2, 4)).to(total.device)


def squared_norms(parts: Sequence[Outer], term_squares: Tensor | None) -> Tensor:
    """Return the diagonal of the Gramian, in memory linear in m."""
    m, terms, _, p, q = parts[0]._sizes
    total = parts[0].right.new_zeros(m, dtype=at_least_float32(parts[0].right.dtype))
    if term_squares is None or (len(parts) == 1 and terms * (parts[0].left.shape[3] + q) > p * q):
        for tile in _tiles(parts):
            total += row_squares(tile)
        return total
    for first, second in combinations_with_replacement(parts, 2):
        per_row = first._sizes[1] * first._sizes[2] * second._sizes[1]
        step = max(1, piece_size(total.device) // max(1, per_row))
        for rows in (slice(start, start + step) for start in range(0, m, step)):
            pairs = _kernel(first.right[rows].transpose(1, 2), second.right[rows].transpose(1, 2))
            pairs *= _kernel(first.left[rows].transpose(1, 2), second.left[rows].transpose(1, 2))
            total[rows] += pairs.sum((1, 2, 3)) * (1 if first is second else 2)
            if first is second:
                term_squares[rows] += (
                    pairs.diagonal(dim1=2, dim2=3).sum((1, 2)).to(term_squares.device)
                )
    return total


def _add_inner_products(total: Tensor, first: Outer, second: Outer, term_squares: Tensor) -> None:
    m, terms, blocks, _, _ = first._sizes
    others = second._sizes[1]
    symmetric = first is second
    ours = _by_block(first)
    theirs = ours if symmetric else _by_block(second)

    # Narrow strips skip most of the upper triangle; below about 128 terms the products slow down.
    fitting = piece_size(first.right.device) // max(1, blocks * terms * m * others)
    strip = max(1, 128 // max(1, others), min(fitting, m // 8) if first.right.is_cpu else fitting)
    for start in range(0, m, strip):
        stop, skip = min(m, start + strip), start if symmetric else 0
        left, right = (
            _kernel(a[..., skip * terms :, :], b[..., start * others : stop * others, :])
            for a, b in zip(ours, theirs, strict=True)
        )
        pairs = right.mul_(left).view(blocks, (m - skip) * terms, (stop - start) * others)
        if symmetric:
            squares = pairs.diagonal(dim1=1, dim2=2).unflatten(1, (stop - start, terms))
            term_squares[start:stop] += squares.sum((0, 2)).to(term_squares.device)
        if blocks * terms * others > 1:
            pairs = pairs.unflatten(1, (m - skip, terms)).sum(2)
            pairs = pairs.view(blocks, m - skip, stop - start, others).sum((0, 3))
        products = pairs.view(m - skip, stop - start).to(total.device)
        total[skip:, start:stop].add_(products)
        if not symmetric:
            total[start:stop].add_(products.T)


def _by_block(outer: Outer) -> list[Tensor]:
    """Return both factors as `[G, m * T, width]`, or as matrices if G is 1."""
    return [factor.flatten(0, 1).transpose(0, 1).squeeze(0) for factor in (outer.left, outer.right)]


def _kernel(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b.mT`, where integers `[..., 1]` stand for unit vectors."""
    if a.is_floating_point():
        return matmul(a, b.mT) if b.is_floating_point() else _kernel(b, a).mT
    if b.is_floating_point():
        return b.gather(-1, a.mT.expand(*b.shape[:-1], -1)).mT
    return a == b.mT


def _tiles(parts: Sequence[Outer], beside: Sequence[Outer] = ()) -> Iterator[Tensor]:
    """Yield the rows of the sum of `parts` a few columns at a time, as `[m, columns]`.

    The rows `beside` are to be cut into the same columns.
    """
    _, _, blocks, p, q = parts[0]._sizes
    m = max(len(part.right) for part in (*parts, *beside))
    area = max(4096, 2 * piece_size(parts[0].right.device) // (m * blocks))
    whole = any(part.one_hot is not None for part in (*parts, *beside))
    height = p if whole else min(p, max(math.isqrt(area), area // q))
    width = max(1, area // height)
    for top, start in product(range(0, p, height), range(0, q, width)):
        tile, *others = (
            matrices(
                part.left[..., top : top + height],
                part.right[..., start : start + width],
                part.one_hot,
            )
            for part in parts
        )
        yield sum(others, tile).flatten(1)

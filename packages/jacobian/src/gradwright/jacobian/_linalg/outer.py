"""Jacobian rows held as sums of outer products, and what can be computed without forming them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, combinations_with_replacement, product
from typing import Literal

import torch
from torch import Tensor

from .products import piece_size, row_products, row_squares

Step = tuple[Literal["reshape", "permute"], tuple[int, ...]]

# Costs are in multiply-adds of a large matrix product.
_PAIR_COST = 64  # multiplying two kernel entries and adding them up is bound by memory
_ROW_COST = 1.75  # rows are formed and squared by small or skinny products


@dataclass(frozen=True, eq=False)
class Outer:
    """Row `i` is `Σ_t left[i, t, g] ⊗ right[i, t, g]`: a `[G * p, q]` matrix, in G blocks.

    `reshape` and `permute` bring that matrix into the shape of the parameter, at no cost.

    Attributes:
        left: `[m, T, G, p]`. With `one_hot`, integers `[m, T, 1, 1]` instead, each standing for
            the unit vector of that index.
        right: `[m, T, G, q]`.
        one_hot: The length of those unit vectors.
    """

    left: Tensor
    right: Tensor
    one_hot: int | None = None
    _steps: tuple[Step, ...] = ()

    @property
    def _sizes(self) -> tuple[int, int, int, int, int]:
        m, terms, blocks, q = self.right.shape
        return m, terms, blocks, self.left.shape[3] if self.one_hot is None else self.one_hot, q

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one row."""
        _, _, blocks, p, q = self._sizes
        shape: tuple[int, ...] = (blocks * p, q)
        for kind, argument in self._steps:
            shape = argument if kind == "reshape" else tuple(shape[dim] for dim in argument)
        return shape

    def reshape(self, shape: Sequence[int]) -> "Outer":
        """Reshape each row."""
        steps = self._steps[:-1] if self._steps and self._steps[-1][0] == "reshape" else self._steps
        plain = replace(self, _steps=steps)
        if plain.shape == tuple(shape):
            return plain
        return replace(self, _steps=(*steps, ("reshape", tuple(shape))))

    def permute(self, dims: Sequence[int]) -> "Outer":
        """Permute the dimensions of each row."""
        shape = self.shape
        permuted = [shape[dim] for dim in dims]
        moved = [dim for dim in dims if shape[dim] != 1]
        if moved == sorted(moved):
            return self.reshape(permuted)
        # A transpose swaps the factors, so that uses as W and as Wᵀ can be added as factors.
        _, _, blocks, p, q = self._sizes
        is_matrix = blocks == 1 and [size for size in shape if size != 1] == [p, q]
        if is_matrix and self.one_hot is None and all(kind == "reshape" for kind, _ in self._steps):
            return Outer(self.right, self.left).reshape(permuted)
        return replace(self, _steps=(*self._steps, ("permute", tuple(dims))))


def layout(outer: Outer) -> object:
    """Return a key that is equal for factors whose entries land in the same places of a row."""
    return outer._sizes[2:], outer._steps


def select(outer: Outer, rows: slice | Tensor) -> Outer:
    return replace(outer, left=outer.left[rows], right=outer.right[rows])


def join(outers: Sequence[Outer]) -> Outer:
    """Add rows of one layout and one kind of left factor."""
    if len(outers) == 1:
        return outers[0]
    left = torch.cat([outer.left for outer in outers], dim=1)
    return replace(outers[0], left=left, right=torch.cat([outer.right for outer in outers], dim=1))


def to_dtype(outer: Outer, dtype: torch.dtype) -> Outer:
    left = outer.left.to(dtype) if outer.one_hot is None else outer.left
    return replace(outer, left=left, right=outer.right.to(dtype))


def is_worth_keeping(outer: Outer) -> bool:
    """Tell whether the factors are smaller than the rows they stand for."""
    _, terms, _, p, q = outer._sizes
    return terms * (outer.left.shape[3] + q) < p * q


def form(outer: Outer) -> Tensor:
    """Return the rows, `[m, *outer.shape]`."""
    return _shaped(_matrices(outer.left, outer.right, outer.one_hot), outer)


def form_all(pieces: Iterator[Outer], m: int) -> Tensor:
    """Return the `m` rows of `pieces`, which are alike but for a shorter last one."""
    first = next(pieces)
    matrices = first.right.new_empty(m, *first._sizes[2:])
    for piece, target in zip(chain([first], pieces), matrices.split(len(first.right)), strict=True):
        torch.matmul(piece.left.permute(0, 2, 3, 1), piece.right.transpose(1, 2), out=target)
    return _shaped(matrices, first)


def _shaped(matrices: Tensor, outer: Outer) -> Tensor:
    m, rows = len(matrices), matrices.flatten(1, 2)
    for kind, argument in outer._steps:
        if kind == "reshape":
            rows = rows.reshape(m, *argument)
        else:
            rows = rows.permute(0, *(dim + 1 for dim in argument))
    return rows


def combine(outer: Outer, weights: Tensor) -> Tensor:
    """Return `Σ_i weights[i] * row_i` by one matrix product."""
    left, right = outer.left, outer.right
    weights = weights.to(right).view(-1, 1, 1, 1)
    if outer.one_hot is None and left.shape[3] < right.shape[3]:
        left = left * weights
    else:
        right = right * weights
    if right.stride(0) < right.stride(1) and left.stride(0) < left.stride(1):
        left, right = left.transpose(0, 1), right.transpose(0, 1)  # sequence-first: no copy
    return form(replace(outer, left=left.flatten(0, 1)[None], right=right.flatten(0, 1)[None]))[0]


def gramian(parts: Sequence[Outer], bulk: Tensor | None) -> Tensor:
    """Return the inner products, `[m, m]`, of the sum of `parts`, in the cheaper of two ways.

    `⟨row_i, row_j⟩ = Σ_ts ⟨l_it, l_js⟩ ⟨r_it, r_js⟩` needs no rows, but squares the terms before
    they cancel. Its rounding error is therefore relative to `Σ_t ‖l_it‖² ‖r_it‖²`, which is added
    to `bulk: [m]` for the caller to judge. Without `bulk` the rows are formed, in tiles.
    """
    m, terms, _, p, q = parts[0]._sizes
    by_kernels = (m * terms) ** 2 * (parts[0].left.shape[3] + q + _PAIR_COST) / 2
    by_rows = _ROW_COST * m * p * q * (m + (terms if parts[0].one_hot is None else 0))
    total = parts[0].right.new_zeros(m, m)
    if bulk is None or (len(parts) == 1 and by_rows < by_kernels):
        for tile in _tiles(parts):
            total += row_products(tile)
        return total
    for first, second in combinations_with_replacement(parts, 2):
        products = _inner_products(first, second, bulk)
        total += products if first is second else products + products.T
    return total


def squared_norms(parts: Sequence[Outer], bulk: Tensor | None) -> Tensor:
    """Return the diagonal of `gramian`, in memory linear in m."""
    m, terms, _, p, q = parts[0]._sizes
    total = parts[0].right.new_zeros(m)
    if bulk is None or (len(parts) == 1 and terms * (parts[0].left.shape[3] + q) > p * q):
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
                bulk[rows] += pairs.diagonal(dim1=2, dim2=3).sum((1, 2)).to(bulk.device)
    return total


def _inner_products(first: Outer, second: Outer, bulk: Tensor) -> Tensor:
    m, terms, blocks, _, _ = first._sizes
    others = second._sizes[1]
    symmetric = first is second
    ours = _by_block(first)
    theirs = ours if symmetric else _by_block(second)

    # Narrow strips skip most of the upper triangle; below about 128 terms the products slow down.
    fitting = piece_size(first.right.device) // max(1, blocks * terms * m * others)
    strip = max(1, 128 // max(1, others), min(fitting, m // 8) if first.right.is_cpu else fitting)
    result, squares = first.right.new_zeros(m, m), []
    for start in range(0, m, strip):
        stop, skip = min(m, start + strip), start if symmetric else 0
        left, right = (
            _kernel(a[..., skip * terms :, :], b[..., start * others : stop * others, :])
            for a, b in zip(ours, theirs, strict=True)
        )
        pairs = right.mul_(left).view(blocks, (m - skip) * terms, (stop - start) * others)
        if symmetric:
            squares.append(pairs.diagonal(dim1=1, dim2=2).clone())
        if blocks * terms * others > 1:
            pairs = pairs.unflatten(1, (m - skip, terms)).sum(2)
            pairs = pairs.view(blocks, m - skip, stop - start, others).sum((0, 3))
        result[skip:, start:stop] = pairs.view(m - skip, stop - start)
    if squares:
        bulk += torch.cat(squares, dim=1).view(blocks, m, terms).sum((0, 2)).to(bulk.device)
    return result.tril() + result.tril(-1).T if symmetric and strip < m else result


def _by_block(outer: Outer) -> list[Tensor]:
    """Return both factors as `[G, m * T, width]`, or as matrices if G is 1."""
    return [factor.flatten(0, 1).transpose(0, 1).squeeze(0) for factor in (outer.left, outer.right)]


def _kernel(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b.mT`, where integers `[..., 1]` stand for unit vectors."""
    if a.is_floating_point():
        return a @ b.mT if b.is_floating_point() else _kernel(b, a).mT
    if b.is_floating_point():
        return b.gather(-1, a.mT.expand(*b.shape[:-1], -1)).mT
    return a == b.mT


def _matrices(left: Tensor, right: Tensor, one_hot: int | None) -> Tensor:
    """Return `[m, G, p, q]`."""
    m, terms, _, q = right.shape
    if one_hot is not None:
        starts = torch.arange(m, device=left.device)[:, None] * one_hot
        targets = (left.reshape(m, terms) + starts).flatten()
        rows = right.new_zeros(m * one_hot, q).index_add_(0, targets, right.reshape(m * terms, q))
        return rows.view(m, 1, one_hot, q)
    left, right = left.permute(0, 2, 3, 1), right.transpose(1, 2)
    return (left * right).contiguous() if terms == 1 else left @ right


def _tiles(parts: Sequence[Outer]) -> Iterator[Tensor]:
    """Yield the rows of the sum of `parts` a few columns at a time, as `[m, columns]`."""
    m, _, blocks, p, q = parts[0]._sizes
    area = max(4096, 2 * piece_size(parts[0].right.device) // (m * blocks))
    whole = any(part.one_hot is not None for part in parts)
    height = p if whole else min(p, max(math.isqrt(area), area // q))
    width = max(1, area // height)
    for top, start in product(range(0, p, height), range(0, q, width)):
        tile, *others = (
            _matrices(
                part.left[..., top : top + height],
                part.right[..., start : start + width],
                part.one_hot,
            )
            for part in parts
        )
        yield sum(others, tile).flatten(1)

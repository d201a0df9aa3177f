"""Jacobian rows held as sums of outer products, and what can be computed without forming them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from ._products import piece_size, row_products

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
    m, _, blocks, p, q = outer._sizes
    rows = _matrices(outer.left, outer.right, outer.one_hot).view(m, blocks * p, q)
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


def gramian(outer: Outer) -> Tensor:
    """Return the rows' inner products, `[m, m]`, in the cheaper of two ways."""
    m, terms, _, p, q = outer._sizes
    by_kernels = (m * terms) ** 2 * (outer.left.shape[3] + q + _PAIR_COST) / 2
    by_rows = _ROW_COST * m * p * q * (m + (terms if outer.one_hot is None else 0))
    if by_kernels <= by_rows:
        return inner_products(outer, outer)
    total = outer.right.new_zeros(m, m)
    for tile in _tiles(outer):
        total += row_products(tile)
    return total


def inner_products(first: Outer, second: Outer) -> Tensor:
    """Return `[m, m]` with `⟨first_i, second_j⟩ = Σ_ts ⟨l_it, l_js⟩ ⟨r_it, r_js⟩`."""
    m, terms, blocks, _, _ = first._sizes
    others = second._sizes[1]
    symmetric = first is second
    ours = _by_block(first)
    theirs = ours if symmetric else _by_block(second)

    fitting = piece_size(first.right.device) // max(1, blocks * terms * m * others)
    # Narrow strips skip most of the lower triangle, but a product needs some height to be fast.
    strip = max(1, 128 // max(1, terms), min(fitting, m // 8) if symmetric else fitting)
    result = first.right.new_zeros(m, m)
    for start in range(0, m, strip):
        stop, skip = min(m, start + strip), start if symmetric else 0
        left, right = (
            _kernel(a[:, start * terms : stop * terms], b[:, skip * others :])
            for a, b in zip(ours, theirs, strict=True)
        )
        pairs = right.mul_(left).view(blocks, stop - start, terms, (m - skip) * others).sum((0, 2))
        result[start:stop, skip:] = pairs.view(stop - start, m - skip, others).sum(2)
    return result.triu() + result.triu(1).T if symmetric else result


def own_inner_products(first: Outer, second: Outer) -> Tensor:
    """Return the diagonal of `inner_products`, in memory linear in m."""
    m, terms, blocks, p, q = first._sizes
    by_rows = first is second and terms * (first.left.shape[3] + q) > p * q
    per_row = blocks * (p * q if by_rows else terms * second._sizes[1])
    step = max(1, piece_size(first.right.device) // max(1, per_row))
    result = first.right.new_empty(m)
    for start in range(0, m, step):
        rows = slice(start, start + step)
        if by_rows:
            products = _matrices(first.left[rows], first.right[rows], first.one_hot).square_()
        else:
            products = _kernel(
                first.right[rows].transpose(1, 2), second.right[rows].transpose(1, 2)
            )
            products *= _kernel(first.left[rows].transpose(1, 2), second.left[rows].transpose(1, 2))
        result[rows] = products.sum((1, 2, 3))
    return result


def _by_block(outer: Outer) -> list[Tensor]:
    """Return both factors as `[G, m * T, width]`."""
    return [factor.flatten(0, 1).transpose(0, 1) for factor in (outer.left, outer.right)]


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


def _tiles(outer: Outer) -> Iterator[Tensor]:
    """Yield the rows a few columns at a time, as `[m, columns]`."""
    m, _, blocks, p, q = outer._sizes
    area = max(4096, piece_size(outer.right.device) // (m * blocks))
    height = p if outer.one_hot is not None else min(p, max(math.isqrt(area), area // q))
    for left in outer.left.split(height, dim=3):
        for right in outer.right.split(max(1, area // height), dim=3):
            yield _matrices(left, right, outer.one_hot).flatten(1)

"""Jacobian rows held as sums of outer products."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Literal

import torch
from torch import Tensor

from .precision import at_least_float32, has_widening_products
from .products import indices_on, matmul

Step = tuple[Literal["reshape", "permute"], tuple[int, ...]]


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
        return _shapes(self)[-1]

    def reshape(self, shape: Sequence[int]) -> "Outer":
        """Reshape each row."""
        steps, shape = self._steps, tuple(shape)
        if steps and steps[-1][0] == "reshape":
            steps = steps[:-1]
        if _shapes(self)[len(steps)] != shape:
            steps = (*steps, ("reshape", shape))
        return self if steps == self._steps else Outer(self.left, self.right, self.one_hot, steps)

    def permute(self, dims: Sequence[int]) -> "Outer":
        """Permute the dimensions of each row."""
        # A transpose swaps the factors, so that uses as W and as Wᵀ can be added as factors.
        can_swap = self.one_hot is None and self.right.shape[2] == 1
        if can_swap and not self._steps and dims[0] == 1:
            return Outer(self.right, self.left)
        matrix, shape = _shapes(self)[0], self.shape
        permuted = [shape[dim] for dim in dims]
        moved = [dim for dim in dims if shape[dim] != 1]
        if moved == sorted(moved):
            return self.reshape(permuted)
        is_matrix = tuple(size for size in shape if size != 1) == matrix
        if can_swap and is_matrix and all(kind == "reshape" for kind, _ in self._steps):
            return Outer(self.right, self.left).reshape(permuted)
        return replace(self, _steps=(*self._steps, ("permute", tuple(dims))))


def _shapes(outer: Outer) -> list[tuple[int, ...]]:
    """Return the shape of a row before each step, and after the last."""
    _, _, blocks, p, q = outer._sizes
    shapes: list[tuple[int, ...]] = [(blocks * p, q)]
    for kind, argument in outer._steps:
        shapes.append(argument if kind == "reshape" else tuple(shapes[-1][d] for d in argument))
    return shapes


def layout(outer: Outer) -> object:
    """Return a key that is equal for factors whose entries land in the same places of a row."""
    return outer._sizes[2:], outer._steps, outer.right.device


def keeps_lines(outer: Outer) -> bool:
    """Tell whether a flattened row lists the lines of its `[G * p, q]` matrix one after another."""
    shapes = _shapes(outer)
    return all(
        kind == "reshape" or (argument[0] == 0 and before[0] == shapes[0][0])
        for (kind, argument), before in zip(outer._steps, shapes, strict=False)
    )


def flatten_lines(lines: Tensor, outer: Outer) -> Tensor:
    """Order the entries of some lines `[m, k, q]` as a row does, if `outer` keeps its lines."""
    for (kind, argument), before in zip(outer._steps, _shapes(outer), strict=False):
        if kind == "permute":
            lines = lines.reshape(-1, *before[1:]).permute(argument).reshape(lines.shape)
    return lines.flatten(1)


def select(outer: Outer, rows: slice | Tensor) -> Outer:
    return replace(outer, left=outer.left[rows], right=outer.right[rows])


def join(outers: Sequence[Outer]) -> Outer:
    """Add rows of one layout and one kind of left factor."""
    if len(outers) == 1:
        return outers[0]
    left = torch.cat([outer.left for outer in outers], dim=1)
    return replace(outers[0], left=left, right=torch.cat([outer.right for outer in outers], dim=1))


def pack(parts: Sequence[tuple[Sequence[int], Outer]], m: int) -> Outer | None:
    """Add rows of one layout, each part for some of the `m` objectives.

    Returns None if padding every objective to the one with most terms would outgrow the rows.
    """
    first = parts[0][1]
    filled, owners, starts, lengths = [0] * m, list[int](), [], []
    for members, outer in parts:
        terms = outer.right.shape[1]
        owners += members
        starts += [filled[member] for member in members]
        lengths += [terms] * len(members)
        for member in members:
            filled[member] += terms
    most = max(filled)
    if not is_worth_keeping(first, most):
        return None
    lefts, rights = ([getattr(outer, side) for _, outer in parts] for side in ("left", "right"))
    if owners == list(range(m)) and min(lengths) == most:
        return replace(first, left=torch.cat(lefts), right=torch.cat(rights))

    owner, start, length = torch.tensor([owners, starts, lengths], device="cpu")
    shifts = (owner * most + start - length.cumsum(0) + length).repeat_interleave(length)
    places = indices_on(first.right.device, shifts + torch.arange(len(shifts), device="cpu"))

    def padded(factors: list[Tensor]) -> Tensor:
        flat = torch.cat([factor.flatten(0, 1) for factor in factors])
        target = flat.new_zeros(m * most, *flat.shape[1:]).index_copy_(0, places, flat)
        return target.view(m, most, *flat.shape[1:])

    return replace(first, left=padded(lefts), right=padded(rights))


def side_by_side(outers: Sequence[Outer]) -> Outer:
    """Return rows `[len(outers), *shape]` from rows of one layout and one number of terms."""
    first, count = outers[0], len(outers)
    steps: list[Step] = [("reshape", (count, *_shapes(first)[0]))]
    for kind, argument in first._steps:
        lifted = (count, *argument) if kind == "reshape" else (0, *(d + 1 for d in argument))
        steps.append((kind, lifted))
    left = torch.cat([outer.left for outer in outers], dim=2)
    return Outer(left, torch.cat([outer.right for outer in outers], dim=2), None, tuple(steps))


def to_dtype(outer: Outer, dtype: torch.dtype, *, or_narrower: bool = True) -> Outer:
    """Return factors whose products are taken in `dtype`."""
    is_uniform = outer.one_hot is None and outer.right.dtype == outer.left.dtype
    if is_uniform and outer.right.dtype == dtype:
        return outer
    if is_uniform and or_narrower and dtype == torch.float32 and has_widening_products(outer.right):
        return outer
    left = outer.left.to(dtype) if outer.one_hot is None else outer.left
    return replace(outer, left=left, right=outer.right.to(dtype))


def is_worth_keeping(outer: Outer, terms: int | None = None) -> bool:
    """Tell whether the factors, or such with `terms`, are smaller than the rows they stand for."""
    (_, own_terms, _, q), width = outer.right.shape, outer.left.shape[3]
    p = width if outer.one_hot is None else outer.one_hot
    narrowing = 2 if outer.right.dtype.itemsize < 4 else 1  # Rows are in float32 at least.
    return (terms or own_terms) * (width + q) < narrowing * p * q


def form(*parts: Outer) -> Tensor:
    """Return the sum of rows of one layout, `[m, *shape]`."""
    first, *others = sorted(parts, key=lambda part: part.one_hot is not None)
    blocks = matrices(first.left, first.right, first.one_hot)
    for part in others:
        if part.one_hot is None:
            blocks += matrices(part.left, part.right, None)
        else:
            blocks = _add_looked_up(blocks.contiguous(), part.left, part.right)
    return shaped(blocks, first)


def form_all(pieces: Iterator[Outer], m: int) -> Tensor:
    """Return the `m` rows of `pieces`, which are alike but for a shorter last one."""
    first = next(pieces)
    blocks = first.right.new_empty(m, *first._sizes[2:], dtype=at_least_float32(first.right.dtype))
    for piece, target in zip(chain([first], pieces), blocks.split(len(first.right)), strict=True):
        left, right = piece.left.permute(0, 2, 3, 1), piece.right.transpose(1, 2)
        if left.dtype == right.dtype == blocks.dtype:
            torch.matmul(left, right, out=target)
        else:
            target.copy_(matmul(left, right))
    return shaped(blocks, first)


def shaped(blocks: Tensor, outer: Outer) -> Tensor:
    """Bring `blocks: [m, G, p, q]` into the shape of rows."""
    m, rows = blocks.shape[0], blocks.flatten(1, 2)
    for kind, argument in outer._steps:
        if kind == "reshape":
            rows = rows.reshape(m, *argument)
        else:
            rows = rows.permute(0, *(dim + 1 for dim in argument))
    return rows


def combine(outer: Outer, weights: Tensor) -> Tensor:
    """Return `Σ_i weights[i] * row_i` by one matrix product."""
    # A weighted factor in bfloat16 is rounded as a weighted backward pass rounds its cotangents.
    # float16 has no room for the weights.
    dtype = at_least_float32(outer.right.dtype)
    outer = to_dtype(outer, dtype, or_narrower=outer.right.dtype == torch.bfloat16)
    left, right = outer.left, outer.right
    weights = weights.to(right.device, dtype).view(-1, 1, 1, 1)
    if outer.one_hot is None and left.shape[3] < right.shape[3]:
        left = (left * weights).to(left.dtype)
    else:
        right = (right * weights).to(right.dtype)
    if right.stride(0) < right.stride(1) and left.stride(0) < left.stride(1):
        left, right = left.transpose(0, 1), right.transpose(0, 1)  # sequence-first: no copy
    return form(replace(outer, left=left.flatten(0, 1)[None], right=right.flatten(0, 1)[None]))[0]


def along(outer: Outer, vector: Tensor) -> Tensor:
    """Return each row's inner product with `vector`, which is shaped as a row, as `[m]`."""
    for (kind, argument), before in zip(outer._steps[::-1], _shapes(outer)[-2::-1], strict=True):
        if kind == "reshape":
            vector = vector.reshape(before)
        else:
            vector = vector.permute([argument.index(dim) for dim in range(len(argument))])
    m, terms, blocks, p, q = outer._sizes
    matrix = vector.to(outer.right).reshape(blocks, p, q)
    if outer.one_hot is not None:
        return (matrix[0, outer.left[..., 0]] * outer.right).sum((1, 2, 3))
    left, right = (factor.flatten(0, 1).transpose(0, 1) for factor in (outer.left, outer.right))
    products = (left @ matrix).mul_(right) if q <= p else (right @ matrix.mT).mul_(left)
    return products.sum((0, 2)).view(m, terms).sum(1)


def _add_looked_up(blocks: Tensor, indices: Tensor, right: Tensor) -> Tensor:
    (m, _, p, q), terms = blocks.shape, right.shape[1]
    targets = indices.reshape(m, terms) + torch.arange(m, device=indices.device)[:, None] * p
    blocks.view(m * p, q).index_add_(0, targets.flatten(), right.reshape(m * terms, q).to(blocks))
    return blocks


def matrices(left: Tensor, right: Tensor, one_hot: int | None) -> Tensor:
    """Return `[m, G, p, q]`."""
    m, terms, _, q = right.shape
    dtype = at_least_float32(right.dtype)
    if one_hot is not None:
        return _add_looked_up(right.new_zeros(m, 1, one_hot, q, dtype=dtype), left, right)
    left, right = left.permute(0, 2, 3, 1), right.transpose(1, 2)
    return (left * right.to(dtype)).contiguous() if terms == 1 else matmul(left, right)

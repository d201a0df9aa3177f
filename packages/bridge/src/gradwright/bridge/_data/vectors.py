"""A group of tensors as one real vector, a complex number counting as two reals.

In torch's convention a complex gradient is ∂L/∂re + i·∂L/∂im. So in these coordinates reverse mode
is the plain transpose of forward mode, whether or not the function is holomorphic.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .arrays import Array, Group, Like, inexact, on_host, to_array, to_tensor


class Space:
    """The vector space of the tensors in a group for which `active` is true."""

    def __init__(self, likes: Sequence[Like], active: Sequence[bool]) -> None:
        self.likes = likes
        self.parts: dict[int, slice] = {}
        self.size = 0
        for i, (shape, dtype, _) in enumerate(likes):
            if active[i]:
                length = math.prod(shape) * (2 if dtype.is_complex else 1)
                self.parts[i] = slice(self.size, self.size + length)
                self.size += length

    def pack(self, group: Group) -> Array:
        vector, group = np.zeros(self.size), on_host(group)
        for i, part in self.parts.items():
            if (tensor := group[i]) is not None:
                self._entries(vector, i, part)[:] = to_array(tensor, copy=False).reshape(-1)
        return vector

    def unpack(self, vector: Array) -> list[Tensor | None]:
        vector = np.ascontiguousarray(vector, dtype=np.float64)
        group: list[Tensor | None] = [None] * len(self.likes)
        for i, part in self.parts.items():
            shape, dtype, device = self.likes[i]
            group[i] = to_tensor(self._entries(vector, i, part).reshape(shape), dtype, device, True)
        return group

    def split(self, vector: Tensor, others: Sequence[Tensor]) -> list[Tensor]:
        """Undo `as_vector`, differentiably, into copies. Inactive tensors come from `others`."""
        group = list(others)
        for i, part in self.parts.items():
            shape, dtype, _ = self.likes[i]
            entries = vector[part].clone()
            pairs = torch.complex(entries[0::2], entries[1::2]) if dtype.is_complex else entries
            group[i] = pairs.reshape(shape)
        return group

    def _entries(self, vector: Array, i: int, part: slice) -> Array:
        return vector[part].view(np.complex128) if self.likes[i][1].is_complex else vector[part]


def unit_vector(size: int, index: int) -> Array:
    vector = np.zeros(size)
    vector[index] = 1
    return vector


def as_vector(tensors: Sequence[Tensor]) -> Tensor:
    """Return what `Space.pack` does, as a differentiable tensor."""
    parts = [torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in tensors]
    return torch.cat([part.reshape(-1) for part in parts])


def as_rows(group: Group, outputs: Sequence[Tensor]) -> Tensor:
    """`as_vector` for each example of a batch, of the tensors that belong to inexact outputs."""
    given = next((t for t in group if t is not None), outputs[0])
    pairs = [(t, y) for t, y in zip(group, outputs, strict=True) if inexact(y.dtype)]
    parts = [torch.zeros_like(y, device=given.device) if t is None else t for t, y in pairs]
    parts = [torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in parts]
    return torch.cat([part[..., None].flatten(1) for part in parts], 1)


def from_rows(rows: Array, outputs: Sequence[Tensor]) -> list[Tensor | None]:
    """Undo `as_rows`, on the CPU and in double precision. Any further columns are left out."""
    space = Space(
        [(t.shape[1:], t.dtype, t.device) for t in outputs], [inexact(t.dtype) for t in outputs]
    )
    group: list[Tensor | None] = [None] * len(outputs)
    for i, part in space.parts.items():
        entries = (
            rows[:, part].copy().view(np.complex128 if outputs[i].is_complex() else np.float64)
        )
        group[i] = torch.from_numpy(entries.reshape(outputs[i].shape))
    return group


def inner(first: Group, second: Group) -> Tensor:
    """Return the real inner product of two groups, differentiably."""
    pairs = zip(first, second, strict=True)
    terms = [(a.conj() * b).real.sum() for a, b in pairs if a is not None and b is not None]
    if not terms:
        return torch.zeros((), device="cpu")
    return sum((term.to(terms[0].device) for term in terms[1:]), terms[0])

"""Sorting a site's units by the objective that owns them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._linalg.products import at_least_float32

Owners = int | Tensor
"""Which member of a group owns each unit: a stride k for `unit // k % size`, or a CPU tensor with
one entry per unit, -1 for none."""


class Units(NamedTuple):
    """A tensor's elements, seen in shape `view` and grouped by their index along `dims`."""

    view: tuple[int, ...]
    dims: tuple[int, ...]

    @property
    def number(self) -> int:
        return math.prod(self.view[dim] for dim in self.dims)

    def first(self, tensor: Tensor) -> Tensor:
        """Return `[units, *other dimensions]`."""
        rank = len(self.dims)
        if self.dims != tuple(range(rank)):
            tensor = tensor.movedim(self.dims, tuple(range(rank)))
        return tensor if rank == 1 else tensor.reshape(self.number, *tensor.shape[rank:])


def regular_owners(count: int, size: int, stride: int) -> Tensor:
    return torch.arange(count) // stride % size


class Arrangement:
    """Maps `[units, ...]` to `[m, T, ...]`, given the owners within each group that reached it."""

    def __init__(self, units: Units, groups: Sequence[tuple[range, Owners]], m: int) -> None:
        self._units = units
        self._m = m
        self._places: list[tuple[Tensor, Tensor, Tensor]] = []
        members, owners = groups[0]
        if len(members) == m and isinstance(owners, int):
            self._stride: int | None = owners
            self.terms = units.number // m
            return
        self._stride, self.terms = None, 1
        for members, owners in groups:
            if isinstance(owners, int):
                owners = regular_owners(units.number, len(members), owners)
            owned = (owners >= 0).nonzero()[:, 0]
            member, order = owners[owned].sort(stable=True)
            counts = member.bincount(minlength=len(members))
            term = torch.arange(len(member)) - (counts.cumsum(0) - counts)[member]
            self._places.append((members.start + member * members.step, term, owned[order]))
            self.terms = max(self.terms, int(counts.max()))

    def cotangent(self, per_group: Sequence[Tensor]) -> Tensor:
        return self._arranged([tensor.reshape(self._units.view) for tensor in per_group])

    def __call__(self, tensor: Tensor) -> Tensor:
        return self._arranged([tensor] * max(1, len(self._places)))

    def _arranged(self, per_group: Sequence[Tensor]) -> Tensor:
        flat = self._units.first(per_group[0])
        dtype = at_least_float32(flat.dtype) if flat.is_floating_point() else flat.dtype
        shape = (self._m, self.terms, *flat.shape[1:])
        if self._stride == self.terms:
            return flat.reshape(shape).to(dtype)
        if self._stride is not None:
            periods: Tensor = flat.unflatten(0, (self.terms // self._stride, self._m, self._stride))
            return periods.transpose(0, 1).reshape(shape).to(dtype)
        arranged = flat.new_zeros(shape, dtype=dtype)
        for tensor, places in zip(per_group, self._places, strict=True):
            objective, term, unit = (index.to(flat.device, non_blocking=True) for index in places)
            arranged[objective, term] = self._units.first(tensor)[unit].to(dtype)
        return arranged

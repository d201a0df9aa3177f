"""Sorting a site's units by the objective that owns them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._graph.labels import NOBODY, Labels
from .._linalg.precision import at_least_float32
from .._linalg.products import indices_on

# Objectives share an arrangement while padding them costs at most this share, or so many units.
_WASTE, _TRIFLE = 0.25, 256

Owners = tuple[Sequence[int], Labels]
"""A group's members, and which of them owns each unit of a site."""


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


class Arrangement:
    """Maps tensors with a site's units to `[len(members), T, ...]`, in float32 or better.

    Attributes:
        members: The objectives that it serves; None if it serves all, in order.
        gaps: How many units of padding it adds.
    """

    members: Sequence[int] | None
    gaps = 0

    def cotangent(self, per_group: Sequence[Tensor]) -> Tensor:
        """Arrange each objective's units from the cotangent of its own group."""
        return self(per_group[0])

    def __call__(self, tensor: Tensor) -> Tensor:
        raise NotImplementedError


class _Regular(Arrangement):
    """One group, whose members take turns to own runs of units. One turn makes it a view."""

    def __init__(self, units: Units, members: Sequence[int], run: int, m: int) -> None:
        self.members = None if len(members) == m else members
        self._units, self._rank = units, len(units.dims)
        self._shape = len(members), units.number // len(members)
        self._turns = 1 if len(members) == 1 else self._shape[1] // run
        self._leading = units.dims == tuple(range(self._rank))

    def __call__(self, tensor: Tensor) -> Tensor:
        if not self._leading:
            tensor = tensor.movedim(self._units.dims, tuple(range(self._rank)))
        rest = tensor.shape[self._rank :]
        if self._turns > 1:
            run = self._shape[1] // self._turns
            tensor = tensor.reshape(self._turns, self._shape[0], run, *rest).transpose(0, 1)
        return _precise(tensor.reshape(*self._shape, *rest))


class _Listed(Arrangement):
    """Any owners. `places` has the unit for each entry, counted on through the groups, or -1."""

    def __init__(self, units: Units, members: Sequence[int], places: Tensor, m: int) -> None:
        self.members = None if len(members) == m else members
        self._units, self._shape = units, places.shape
        places = places.flatten()
        self._gaps, places = (places < 0).nonzero()[:, 0], places.clamp_min(0)
        self.gaps = len(self._gaps)
        self._places = {True: places, False: places % units.number}

    def cotangent(self, per_group: Sequence[Tensor]) -> Tensor:
        flat = [self._units.first(tensor) for tensor in per_group]
        return self._taken(torch.cat(flat) if len(flat) > 1 else flat[0], self._places[True])

    def __call__(self, tensor: Tensor) -> Tensor:
        return self._taken(self._units.first(tensor), self._places[False])

    def _taken(self, flat: Tensor, places: Tensor) -> Tensor:
        taken = flat.index_select(0, indices_on(flat.device, places))
        if self.gaps:
            taken.index_fill_(0, indices_on(flat.device, self._gaps), 0)
        return _precise(taken.view(*self._shape, *flat.shape[1:]))


def _precise(tensor: Tensor) -> Tensor:
    dtype = tensor.dtype
    is_narrow = dtype.is_floating_point and dtype.itemsize < 4
    return tensor.to(at_least_float32(dtype)) if is_narrow else tensor


def arrangements(
    units: Units, groups: Sequence[Owners], m: int, blocks: tuple[int, Tensor] | None = None
) -> list[Arrangement]:
    """Return arrangements that between them serve each objective that owns a unit, and no other.

    Objectives that own far more units than others get an arrangement of their own, and those that
    own none are left out. So the arranged tensors are little larger than the cotangent.
    """
    members, (run, table) = groups[0]
    if len(groups) == 1 and isinstance(table, range) and table.start >= 0 and blocks is None:
        return [_Regular(units, members[table.start : table.stop], run, m)]

    count, block = blocks or (1, torch.zeros((), dtype=torch.long, device="cpu"))
    keys = []
    for members, labels in groups:
        owners = labels.first(units.number)
        key = torch.as_tensor(members, device="cpu")[owners] * count + block
        keys.append(key.masked_fill((owners == NOBODY) | (block == count), m * count))
    ordered, units_by_key = torch.cat(keys).sort(stable=True)
    sizes = ordered.bincount(minlength=m * count + 1)[:-1]
    starts, sizes = (sizes.cumsum(0) - sizes).view(m, 1, count), sizes.view(m, 1, count)

    found: list[Arrangement] = []
    for band, terms in _bands(sizes.amax((1, 2)).tolist()):
        term = torch.arange(terms, device="cpu")[:, None]
        rows = torch.tensor(band, device="cpu")
        places = units_by_key[(starts[rows] + term).clamp_max(len(ordered) - 1)]
        places = places.masked_fill(term >= sizes[rows], -1)
        found.append(_Listed(units, band, places if blocks else places[..., 0], m))
    return found


def stacked_arrangements(units: Units, groups: Sequence[Owners], m: int) -> list[Arrangement]:
    """Do as `arrangements` does, where the units' first dimension numbers the blocks."""
    inner = Units(units.view, units.dims[1:])
    if all(inner.number % (labels.run * labels.entries) == 0 for _, labels in groups):
        return arrangements(inner, groups, m)  # All blocks have the same owners: no need to sort.
    block = torch.arange(units.number, device="cpu") // inner.number
    return arrangements(units, groups, m, (units.view[0], block))


def _bands(sizes: list[int]) -> list[tuple[list[int], int]]:
    """Split the objectives that own anything into bands, each with the size of its largest."""
    bands: list[tuple[list[int], int]] = []
    padding = 0
    for objective in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        if not (size := sizes[objective]):
            break
        members, largest = bands[-1] if bands else ([], 0)
        padding += largest - size
        if not bands or padding > max(_TRIFLE, _WASTE * largest * len(members)):
            members, padding = [], 0
            bands.append((members, size))
        members.append(objective)
    return [(sorted(members), largest) for members, largest in bands]

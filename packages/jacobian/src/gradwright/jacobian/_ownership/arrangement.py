"""Sorting a site's units by the objective that owns them."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from .._graph.labels import NOBODY, Labels
from .._linalg.precision import at_least_float32
from .._linalg.products import indices_on

# Objectives share an arrangement while padding them adds at most this share, or so many units.
_MOST_PADDING, _FREE_PADDING = 0.25, 256
# Up to this many objectives that each own one run of units get a view each, and no copy.
_MOST_VIEWS = 16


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
    """Maps tensors with a site's units to `[len(members), T, ...]`.

    Attributes:
        members: The objectives that it serves; None if it serves all, in order.
        gaps: How many units of padding it adds.
    """

    members: Sequence[int] | None
    gaps = 0

    def __call__(self, tensor: Tensor) -> Tensor:
        raise NotImplementedError

    def in_float32(self, tensor: Tensor) -> Tensor:
        """Arrange, and widen what is in half precision."""
        dtype = (tensor := self(tensor)).dtype
        is_narrow = dtype.is_floating_point and dtype.itemsize < 4
        return tensor.to(at_least_float32(dtype)) if is_narrow else tensor


class _Regular(Arrangement):
    """One group, whose members take turns to own runs of units. One turn makes it a view."""

    def __init__(self, units: Units, members: Sequence[int], run: int, m: int) -> None:
        self.members = None if len(members) == m else members
        self._units, self._rank = units, len(units.dims)
        self._shape = len(members), units.number // len(members)
        self._turns = 1 if len(members) == 1 else self._shape[1] // run
        self._leading = units.dims == tuple(range(self._rank))
        self._is_view = units.dims == (0,) and self._turns <= 1

    def __call__(self, tensor: Tensor) -> Tensor:
        if self._is_view:  # the usual case, of a batch's samples in order
            return torch.unflatten(tensor, 0, self._shape)
        if not self._leading:
            tensor = tensor.movedim(self._units.dims, tuple(range(self._rank)))
        rest = tensor.shape[self._rank :]
        if self._turns > 1:
            run = self._shape[1] // self._turns
            tensor = tensor.reshape(self._turns, self._shape[0], run, *rest).transpose(0, 1)
        return tensor.reshape(*self._shape, *rest)


class _Run(Arrangement):
    """One objective, which owns consecutive units."""

    def __init__(self, units: Units, member: int, start: int, length: int) -> None:
        self.members, self._units, self._span = [member], units, slice(start, start + length)

    def __call__(self, tensor: Tensor) -> Tensor:
        return self._units.first(tensor)[None, self._span]


class _Listed(Arrangement):
    """Any owners. `places` has the unit for each entry, or -1."""

    def __init__(self, units: Units, members: Sequence[int], places: Tensor, m: int) -> None:
        self.members = None if len(members) == m else members
        self._units, self._shape = units, places.shape
        places = places.flatten()
        self._gaps, self._places = (places < 0).nonzero()[:, 0], places.clamp_min(0)
        self.gaps = len(self._gaps)

    def __call__(self, tensor: Tensor) -> Tensor:
        flat = self._units.first(tensor)
        taken = flat.index_select(0, indices_on(flat.device, self._places))
        if self.gaps:
            taken.index_fill_(0, indices_on(flat.device, self._gaps), 0)
        return taken.view(*self._shape, *flat.shape[1:])


def arrangements(
    units: Units,
    members: Sequence[int],
    labels: Labels,
    m: int,
    blocks: tuple[int, Tensor] | None = None,
) -> list[Arrangement]:
    """Return arrangements that between them serve each of `members` that owns a unit.

    Objectives that own far more units than others get an arrangement of their own, and those that
    own none are left out. So the arranged tensors are little larger than the cotangent.
    """
    run, table = labels
    if isinstance(table, range) and table.start >= 0 and blocks is None:
        return [_Regular(units, members[table.start : table.stop], run, m)]

    owners = labels.first(units.number)
    if blocks is None and run >= _FREE_PADDING // 8 and (views := _views(units, members, owners)):
        return views
    count, block = blocks or (1, torch.zeros((), dtype=torch.long, device="cpu"))
    keys = torch.as_tensor(members, device="cpu")[owners] * count + block
    keys = keys.masked_fill((owners == NOBODY) | (block == count), m * count)
    ordered, units_by_key = keys.sort(stable=True)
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


def _views(units: Units, members: Sequence[int], owners: Tensor) -> list[Arrangement]:
    """Return a view for each owner, if they are few and each has one run; otherwise none."""
    each, lengths = (part.tolist() for part in owners.unique_consecutive(return_counts=True))
    starts = accumulate(lengths, initial=0)
    runs = [run for run in zip(each, starts, lengths, strict=False) if run[0] != NOBODY]
    if not 1 < len({owner for owner, _, _ in runs}) == len(runs) <= _MOST_VIEWS:
        return []
    return [_Run(units, members[owner], start, length) for owner, start, length in sorted(runs)]


def stacked_arrangements(
    units: Units, members: Sequence[int], labels: Labels, m: int
) -> list[Arrangement]:
    """Do as `arrangements` does, where the units' first dimension numbers the blocks."""
    inner = Units(units.view, units.dims[1:])
    if inner.number % (labels.run * labels.entries) == 0:
        return arrangements(inner, members, labels, m)  # All blocks have the same owners.
    block = torch.arange(units.number, device="cpu") // inner.number
    return arrangements(units, members, labels, m, (units.view[0], block))


def _bands(sizes: list[int]) -> list[tuple[list[int], int]]:
    """Split the objectives that own anything into bands, each with the size of its largest."""
    bands: list[tuple[list[int], int]] = []
    padding = 0
    for objective in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        if not (size := sizes[objective]):
            break
        members, largest = bands[-1] if bands else ([], 0)
        padding += largest - size
        if not bands or padding > max(_FREE_PADDING, _MOST_PADDING * largest * len(members)):
            members, padding = [], 0
            bands.append((members, size))
        members.append(objective)
    return [(sorted(members), largest) for members, largest in bands]

"""Ownership measured by backward passes in which each objective has a weight of its own.

If a unit's cotangent comes from one objective alone, a weighted pass multiplies it by that
objective's weight. The weights are signed powers of two, so this holds to the last bit, and they
span 63 binary orders, so that a trace of another objective is magnified. None is ±1, the ratio that
a saturating hook gives. Negative ones expose backward rules that treat the signs differently.
One weight is zero, and its units must then be exactly zero: that exposes a leak too faint for half
precision, and a hook that counts the samples that have a gradient.

Several contributions can add up to look like one: equal parts weighted -4 and 8 look like one
weighted 2, and a tiny objective vanishes behind a large one. Such an accident does not produce a
regular layout in which every objective has its place. Any other finding is therefore confirmed by
a second set of passes with the magnitudes in reverse order.
"""

import functools
import math
from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from .._linalg.products import at_least_float32
from .arrangement import Owners, Units, regular_owners

View = tuple[Node, Units]
Collect = Callable[[Node, Tensor], object]

_PRINT_LENGTH = 4
_IDLE, _MIXED = -1, -2


class _Code(NamedTuple):
    """Pass p weights member i by `weights[digits[p, i]]`. `members` inverts that."""

    weights: Tensor
    digits: Tensor
    members: Tensor


def find_owners(
    cotangents: dict[Node, Tensor],
    views: Collection[View],
    size: int,
    dtypes: Collection[torch.dtype],
    weighted_pass: Callable[[Tensor, Collect], object],
) -> dict[View, Owners]:
    """Return the owners in those `views` whose every unit belongs to at most one objective.

    Args:
        cotangents: Each node's cotangent from the pass with weights of 1.
        views: What to examine.
        size: The number of objectives in the pass.
        dtypes: The precisions that occur in the graph.
        weighted_pass: Runs a pass with the given weights, handing each cotangent to a callback.
    """
    views = [view for view in views if view[0] in cotangents]
    if size == 1 or not views:
        return dict.fromkeys(views, 1)
    of_node: dict[Node, list[View]] = {}
    for view in views:
        of_node.setdefault(view[0], []).append(view)

    def fingerprints(run: Callable[[Collect], object]) -> Tensor:
        found: dict[View, Tensor] = {}
        run(lambda node, g: found.update((v, _fingerprint(g, v[1])) for v in of_node.get(node, ())))
        device = cotangents[views[0][0]].device
        parts = (
            found[view] if view in found else torch.zeros(view[1].number, _PRINT_LENGTH)
            for view in views
        )
        return torch.cat([part.to(device, torch.float64) for part in parts]).cpu()

    unit = fingerprints(lambda collect: [collect(*item) for item in cotangents.items()])
    norms = unit.norm(dim=1)
    tolerance, floor = _noise(dtypes)
    lowest, highest = _exponent_range(dtypes, norms)

    def decode(code: _Code) -> Tensor:
        number = torch.zeros(len(unit), dtype=torch.long)
        idle = norms <= 16 * floor
        fits = torch.ones_like(idle)
        for digits in code.digits:
            probe = fingerprints(functools.partial(weighted_pass, code.weights[digits]))
            digit = _nearest((probe * unit).sum(1) / norms**2, code.weights)
            weight = code.weights[digit]
            error = (probe / weight[:, None] - unit).norm(dim=1)
            silent = probe.norm(dim=1) <= 32 * floor * code.weights.abs().max().clamp_min(1)
            allowed = tolerance * norms + floor / weight.abs().clamp_max(1)
            scaled = torch.where(weight == 0, ~probe.any(1), error <= allowed)
            fits &= torch.where(idle, silent, scaled)
            number = number * len(code.weights) + digit
        return torch.where(fits, torch.where(idle, _IDLE, code.members[number]), _MIXED)

    counts = [units.number for _, units in views]
    owners = decode(_code(size, lowest, highest, reverse=False))
    candidates = [part for part in owners.split(counts) if part.min() != _MIXED]
    if not all(_stride_of(part, size) and _has_everyone(part, size) for part in candidates):
        again = decode(_code(size, lowest, highest, reverse=True))
        owners = torch.where(owners == again, owners, _MIXED)

    found: dict[View, Owners] = {}
    for view, part, sizes in zip(views, owners.split(counts), norms.split(counts), strict=True):
        # Units too faint to read may be left out only if they are negligible beside the others.
        faint = (sizes * (part == _IDLE)).max()
        if part.min() != _MIXED and faint <= tolerance * sizes.max():
            found[view] = _stride_of(part, size) or part
    return found


def _fingerprint(cotangent: Tensor, units: Units) -> Tensor:
    """Return `[units, 4]`: random projections, which scale exactly as the cotangent does."""
    rows = units.first(cotangent.reshape(units.view)).reshape(units.number, -1)
    width, dtype = rows.shape[1], at_least_float32(rows.dtype)
    directions = _directions(1 << (width - 1).bit_length(), dtype, rows.device)
    return (directions[:, :width] @ rows.to(dtype).T).T


@functools.lru_cache(maxsize=64)
def _directions(width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    normal = torch.randn(_PRINT_LENGTH, width, generator=torch.Generator().manual_seed(width))
    return (normal / math.sqrt(_PRINT_LENGTH * width)).to(device, dtype)


def _noise(dtypes: Collection[torch.dtype]) -> tuple[float, float]:
    """Return the relative error from unordered additions, and the absolute one from underflow."""
    limits = [torch.finfo(dtype) for dtype in dtypes]
    tolerance = max((4 if info.bits <= 16 else 16) * info.eps for info in limits)
    if torch.float16 in dtypes:
        return tolerance, 2.0**-23
    # The square of a float64 fingerprint must not underflow either.
    return tolerance, max(1e-150, *(4 * info.tiny for info in limits))


def _exponent_range(dtypes: Collection[torch.dtype], norms: Tensor) -> tuple[int, int]:
    if torch.float16 not in dtypes:
        return 1, 64
    # float16 has no room to spare, and a loss scale has already pushed it towards overflow.
    return (1, 2) if norms.max() < 2**6 else (-2, -1)


@functools.lru_cache(maxsize=32)
def _code(size: int, lowest: int, highest: int, *, reverse: bool) -> _Code:
    levels = highest - lowest + 1
    passes = 1
    while (2 * levels) ** passes < size:
        passes += 1
    base = next(base for base in range(2, 2 * levels + 1) if base**passes >= size)
    order = torch.arange(base)
    # Digits have magnitudes of their own if there is room; otherwise two share one, with each sign.
    level = order * (levels - 1) // (base - 1) if base <= levels else order // 2
    exponents = highest - level if reverse else lowest + level
    weights = 2.0 ** exponents.double() * (1 - 2 * (order % 2))
    weights[-1 if reverse else 0] = 0

    # A shuffle keeps neighbouring samples from having related weights.
    numbers = torch.randperm(size, generator=torch.Generator().manual_seed(size))
    digits = torch.stack([numbers // base**power % base for power in reversed(range(passes))])
    members = torch.full((base**passes,), _MIXED)
    members[numbers] = torch.arange(size)
    return _Code(weights, digits, members)


def _nearest(ratios: Tensor, weights: Tensor) -> Tensor:
    """Return the index of the weight that is closest to each ratio."""
    ordered, order = weights.sort()
    return order[torch.bucketize(ratios.nan_to_num(), (ordered[1:] + ordered[:-1]) / 2)]


def _has_everyone(owners: Tensor, size: int) -> bool:
    return bool((owners - _IDLE).bincount(minlength=size + 1)[1:].all())


def _stride_of(owners: Tensor, size: int) -> int | None:
    """Return k if `unit // k % size` owns each unit that has an owner."""
    each, remainder = divmod(len(owners), size)
    if remainder:
        return None
    idle = owners == _IDLE
    for stride in (each, *(k for k in range(1, each // 2 + 1) if each % k == 0)):
        if (idle | (owners == regular_owners(len(owners), size, stride))).all():
            return stride
    return None

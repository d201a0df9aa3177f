"""Ownership measured by backward passes in which each objective has a weight of its own.

If a unit's cotangent comes from one objective alone, a weighted pass multiplies it by that
objective's weight. The weights are signed powers of two, so this holds to the last bit, and they
span 63 binary orders, so that a trace of another objective is magnified. None is ±1, the ratio that
a saturating hook gives. Negative ones expose backward rules that treat the signs differently.
One weight is zero, and its units must then be exactly zero: that exposes a leak too faint for half
precision, and a hook that counts the samples that have a gradient.

Accidents remain. Several contributions can add up to look like one: equal parts weighted -4 and 8
look like one weighted 2. Two that cancel, as a flux from one residual to another does, can hide
behind a third of far greater weight. So a finding is confirmed with the magnitudes in reverse
order, unless it is a regular layout in which every objective has its place, and the known nodes
give no reason to doubt it. And a small objective can hide behind a large one. So unless all are of
about one size, a further pass makes them so, and the objectives that no weight can lift that far
get a pass to themselves.

The user's own code must not see such weights. If any takes part, the weights are zeros and ones,
which takes about log₂ m + 2 passes.
"""

import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from .._graph.graph import is_plain
from .._graph.labels import NOBODY, SEVERAL, Labels
from .._graph.structure import Edge
from .._linalg.precision import at_least_float32, plain_modes
from .arrangement import Units
from .node_tests import masks_for

View = tuple[Edge, Units]
Collect = Callable[[Edge, Tensor], object]

_PRINT_LENGTH = 4
_ABOUT_ONE_SIZE = 3  # binary orders


class _Code(NamedTuple):
    """Pass p weights member i by `weights[digits[p, i]]`. `members` inverts that."""

    weights: Tensor
    digits: Tensor
    members: Tensor


def find_owners(
    views: Collection[View],
    doubtful: Collection[View],
    size: int,
    dtypes: Collection[torch.dtype],
    weighted_pass: Callable[[Tensor | None, Collect], object],
    runs_user_code: Callable[[], bool],
) -> tuple[dict[View, Labels], set[View]]:
    """Return the owners in those `views` whose every unit belongs to at most one objective.

    Also return the views that the pass reaches.

    Args:
        views: What to examine.
        doubtful: The views in which known nodes may have brought objectives together.
        size: The number of objectives in the pass.
        dtypes: The precisions that gradients have on the way.
        weighted_pass: Runs a pass with the given weights, or with ones, handing each cotangent to
            a callback.
        runs_user_code: Tells, once a pass has run, whether the user's code sees the weights.
    """
    probe = _Probe(views, dtypes, weighted_pass)
    if not probe.views:
        return {}, probe.reached
    if size == 1:
        return dict.fromkeys(probe.views, Labels(1, range(1))), probe.reached
    found = probe.by_masks(size) if runs_user_code() else _by_weights(probe, doubtful, size)
    return found, probe.reached


def _by_weights(probe: "_Probe", doubtful: Collection[View], size: int) -> dict[View, Labels]:
    owners = probe.decode(_code(size, *probe.exponents, reverse=False))
    if not all(
        view not in doubtful and _run_of(part, size) and _has_everyone(part, size)
        for view, part in probe.likely(owners).items()
    ):
        again = probe.decode(_code(size, *probe.exponents, reverse=True))
        probe.misfits[owners != again] = torch.inf
    for weights in _equalising(probe.sizes(owners, size), probe.most_lift):
        if probe.likely(owners):
            probe.compare(probe.fingerprints(weights), weights[owners.clamp_min(0)], weights)

    tolerance, found = probe.tolerance(size), {}
    for view, part, misfits, norms in zip(
        probe.views, *map(probe.by_view, (owners, probe.misfits, probe.norms)), strict=True
    ):
        # Units too faint to read may be left out only if they are negligible beside the others.
        faint = (norms * (part == NOBODY)).max()
        if misfits.max() <= tolerance and faint <= tolerance * norms.max():
            found[view] = _labels(part, size)
    return found


def _labels(owners: Tensor, size: int) -> Labels:
    run = _run_of(owners, size)
    return Labels(run, range(size)) if run else Labels(1, owners)


class _Probe:
    """The passes of one measurement. All is on the CPU, with an entry for each unit of each view.

    Attributes:
        norms: The size of each unit in the pass with weights of 1.
        misfits: How far each unit has strayed from its owner's weight, relative to its size.
    """

    def __init__(
        self,
        views: Collection[View],
        dtypes: Collection[torch.dtype],
        weighted_pass: Callable[[Tensor | None, Collect], object],
    ) -> None:
        self.views, self._weighted_pass = list(views), weighted_pass
        first = self._prints(None)
        self.reached = set(first)
        self.views = [view for view in views if first.get(view) is not None]
        if not self.views:
            return
        self._device = next(part for part in first.values() if part is not None).device
        self._unit = self._side_by_side(first)
        self.norms = self._unit.norm(dim=1)
        self.misfits = torch.zeros_like(self.norms)

        # A cast to 8 bits either scales exactly or fails outright, so it loosens nothing.
        limits = [
            torch.finfo(d)
            for d in {torch.float64, *dtypes}
            if d.itemsize > 1 and (d.is_floating_point or d.is_complex)
        ]
        self._exact = 16 * max(min(info.eps, 2.0**-23) for info in limits)
        self._loose = max(4 * info.eps if info.bits == 16 else info.eps**0.5 for info in limits)
        # The square of a float64 fingerprint must not underflow either.
        self._floor = max(1e-150, *(4 * info.tiny for info in limits))
        self.exponents, self.most_lift = (1, 64), 64
        if torch.float16 in dtypes:  # It has no room, and a loss scale has pushed it to the edge.
            self._exact, self._floor, self.most_lift = (
                4 * torch.finfo(torch.float16).eps,
                2.0**-23,
                6,
            )
            self.exponents = (1, 2) if self.norms.max() < 2**6 else (-2, -1)
        self._idle = self.norms <= 16 * self._floor

    def by_view(self, values: Tensor) -> tuple[Tensor, ...]:
        return torch.split(values, [units.number for _, units in self.views])

    def likely(self, owners: Tensor) -> dict[View, Tensor]:
        """Return the owners in each view that has not been ruled out."""
        found = zip(self.views, self.by_view(owners), self.by_view(self.misfits), strict=True)
        return {view: part for view, part, misfits in found if misfits.max() <= self._loose}

    def fingerprints(self, weights: Tensor) -> Tensor:
        return self._side_by_side(self._prints(weights))

    def _prints(self, weights: Tensor | None) -> dict[View, Tensor | None]:
        """Run a pass. A cotangent that is sparse or of a subclass has no fingerprints."""
        of_edge: dict[Edge, list[View]] = {}
        for view in self.views:
            of_edge.setdefault(view[0], []).append(view)
        found: dict[View, Tensor | None] = {}

        def collect(edge: Edge, cotangent: Tensor) -> None:
            for view in of_edge.get(edge, ()):
                found[view] = _fingerprint(cotangent, view[1]) if is_plain(cotangent) else None

        self._weighted_pass(weights, collect)
        return found

    def _side_by_side(self, prints: Mapping[View, Tensor | None]) -> Tensor:
        zeros = torch.zeros((), dtype=torch.float64, device=self._device)
        parts = (
            zeros.expand(view[1].number, _PRINT_LENGTH)
            if (part := prints.get(view)) is None
            else part.to(zeros)
            for view in self.views
        )
        return torch.cat(list(parts)).cpu()

    def by_masks(self, size: int) -> dict[View, Labels]:
        """Return the owners that passes show in which some objectives are left out.

        A unit must be as it was in each pass that has its owner, and exactly zero in the others.
        """
        masks, sizes = masks_for(size), self._unit.abs().amax(1)
        spelt, is_clear = torch.zeros_like(sizes, dtype=torch.long), sizes.isfinite()
        for bit, mask in enumerate(masks):
            prints = self.fingerprints(mask.double())
            is_there = prints.any(1)
            is_clear &= ~is_there | ((prints - self._unit).abs().amax(1) <= self._loose * sizes)
            spelt += is_there.long() << bit
        words = (masks.long() << torch.arange(len(masks), device="cpu")[:, None]).sum(0)
        owners = words.new_full((2 ** len(masks),), SEVERAL)
        owners[words] = torch.arange(size, device="cpu")
        owners = owners[spelt].masked_fill((sizes == 0) & (spelt == 0), NOBODY)
        owners = owners.masked_fill(~is_clear, SEVERAL)
        parts = zip(self.views, self.by_view(owners), strict=True)
        return {view: _labels(part, size) for view, part in parts if part.min() != SEVERAL}

    def decode(self, code: _Code) -> Tensor:
        """Run the passes of `code`, and return the owner that each unit's ratios spell."""
        number = torch.zeros_like(self.norms, dtype=torch.long)
        for digits in code.digits:
            prints = self.fingerprints(code.weights[digits])
            digit = _nearest((prints * self._unit).sum(1) / self.norms**2, code.weights)
            self.compare(prints, code.weights[digit], code.weights)
            number = number * len(code.weights) + digit
        owners = code.members[number].masked_fill_(self._idle, NOBODY)
        self.misfits[owners == SEVERAL] = torch.inf
        return owners

    def compare(self, prints: Tensor, expected: Tensor, weights: Tensor) -> None:
        """Raise `misfits` by how far each unit is from having been scaled by `expected`."""
        error = (prints / expected[:, None] - self._unit).norm(dim=1)
        misfit = (error - self._floor / expected.abs().clamp_max(1)) / self.norms
        silent = prints.norm(dim=1) <= 32 * self._floor * weights.abs().max().clamp_min(1)
        is_quiet = torch.where(self._idle, silent, ~prints.any(1))
        misfit = misfit.where(~self._idle & (expected != 0), (~is_quiet).double() * 2)
        self.misfits = self.misfits.maximum(misfit.nan_to_num(2))

    def sizes(self, owners: Tensor, size: int) -> Tensor:
        """Return the binary order of each objective beside the largest, where it is weakest."""
        orders = self.norms.new_full((size + 2,), torch.inf)
        for part, norms, misfits in zip(
            *map(self.by_view, (owners, self.norms, self.misfits)), strict=True
        ):
            if misfits.max() <= self._loose:
                largest = norms.new_zeros(size + 2).scatter_reduce_(0, part + 2, norms, "amax")
                orders = orders.minimum(
                    (largest / norms.max()).log2().where(largest > 0, torch.inf)
                )
        return torch.nan_to_num(orders[2:].ceil(), posinf=-torch.inf)

    def tolerance(self, size: int) -> float:
        """Return the misfit to allow: rounding, and what unordered additions are seen to add."""
        worst = [float(misfits.max()) for misfits in self.by_view(self.misfits)]
        if not any(self._exact < misfit <= self._loose for misfit in worst):
            return self._exact
        again = self.fingerprints(self.norms.new_ones(size))
        noise = ((again - self._unit).norm(dim=1) / self.norms)[~self._idle].nan_to_num().max()
        return min(self._loose, max(self._exact, 8 * float(noise)))


def _equalising(orders: Tensor, most: int) -> Iterator[Tensor]:
    """Yield weights that lift the objectives to one size, until each has been among the largest."""
    active = torch.ones_like(orders, dtype=torch.bool)
    while active.any():
        lifts = (orders[active].max() - orders).nan_to_num(0, posinf=torch.inf)
        if not active.all() or lifts[lifts.isfinite()].max() > _ABOUT_ONE_SIZE:
            yield (2 ** lifts.clamp(0, most)) * active
        active &= lifts > most


def _fingerprint(cotangent: Tensor, units: Units) -> Tensor:
    """Return `[units, 4]`: random projections, which scale exactly as the cotangent does."""
    rows = units.first(cotangent.reshape(units.view)).reshape(units.number, -1)
    width, dtype = rows.shape[1], at_least_float32(rows.dtype)
    directions = _directions(1 << (width - 1).bit_length(), dtype, rows.device)
    with plain_modes([rows]):
        return (directions[:, :width] @ rows.to(dtype).T).T


@functools.lru_cache(maxsize=64)
def _directions(width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    generator = torch.Generator("cpu").manual_seed(width)
    normal = torch.randn(_PRINT_LENGTH, width, generator=generator, device="cpu")
    return (normal / math.sqrt(_PRINT_LENGTH * width)).to(device, dtype)


@functools.lru_cache(maxsize=32)
def _code(size: int, lowest: int, highest: int, *, reverse: bool) -> _Code:
    levels = highest - lowest + 1
    passes = 1
    while (2 * levels) ** passes < size:
        passes += 1
    base = next(base for base in range(2, 2 * levels + 1) if base**passes >= size)
    order = torch.arange(base, device="cpu")
    # Digits have magnitudes of their own if there is room; otherwise two share one, with each sign.
    level = order * (levels - 1) // (base - 1) if base <= levels else order // 2
    exponents = highest - level if reverse else lowest + level
    weights = 2.0 ** exponents.double() * (1 - 2 * (order % 2))
    weights[-1 if reverse else 0] = 0

    # A shuffle keeps neighbouring samples from having related weights.
    numbers = torch.randperm(size, generator=torch.Generator("cpu").manual_seed(size), device="cpu")
    digits = torch.stack([numbers // base**power % base for power in reversed(range(passes))])
    members = numbers.new_full((base**passes,), SEVERAL)
    members[numbers] = torch.arange(size, device="cpu")
    return _Code(weights, digits, members)


def _nearest(ratios: Tensor, weights: Tensor) -> Tensor:
    """Return the index of the weight that is closest to each ratio."""
    ordered, order = weights.sort()
    return order[torch.bucketize(ratios.nan_to_num(), (ordered[1:] + ordered[:-1]) / 2)]


def _has_everyone(owners: Tensor, size: int) -> bool:
    return bool((owners - NOBODY).bincount(minlength=size + 1)[1:].all())


def _run_of(owners: Tensor, size: int) -> int | None:
    """Return k if `unit // k % size` owns each unit that has an owner."""
    each, remainder = divmod(len(owners), size)
    if remainder:
        return None
    idle = owners == NOBODY
    for run in (each, *(k for k in range(1, each // 2 + 1) if each % k == 0)):
        if (idle | (owners == Labels(run, range(size)).first(len(owners)))).all():
            return run
    return None

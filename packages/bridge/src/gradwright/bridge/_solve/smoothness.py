"""Checking autograd's derivative of the equations against their values on both sides of a point.

The *miss* of a step h along a direction d is r(z + h·d) - r(z) - h·r′d. Where r is smooth and
autograd is right, it falls like h², down to the rounding. At a kink, and where a path is cut, it
falls like h; at a jump it stays. So a row is flawed if its misses at four steps lie on one straight
line, which noise does not do, and which needs no knowledge of the row's scale.
"""

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._data.arrays import Array, Group, on_host
from .._shared.graph import op_name
from .._shared.ops.table import OPS
from .failure import SolveFailed
from .system import Equations, System, doubles, largest, some

_NOISE = 50 * float(np.finfo(np.float64).eps)
_SMALL_INPUT = 1e-2  # an input below this may be dwarfed in every equation, and is moved alone too


class Direction(NamedTuple):
    step: Array  # of the unknowns
    tangents: Group  # of the inputs


class Flaws(NamedTuple):
    """For each example, whether autograd is wrong on some side, and whether alike on both."""

    found: Array
    is_cut: Array


def kinked_ops(system: System) -> str:
    """Name the ops in the graph that have a kink somewhere."""
    rows = {name: OPS[name] for node in system.nodes if (name := type(node).__name__) in OPS}
    return ", ".join(f"`{op_name(name)}` ({row.kink})" for name, row in rows.items() if row.kink)


def random_direction(system: System, wanted: Sequence[bool], seed: int) -> Direction:
    """Move each entry by about its own size, and a zero by that of its neighbours."""
    random = np.random.default_rng(seed)

    def move(t: Tensor) -> Tensor:
        if not t.numel():
            return torch.zeros_like(t)
        noise = random.uniform(-1, 1, (1 + t.is_complex(), *t.shape))
        noise += np.copysign(1, noise)
        size = t.abs().nan_to_num(0, 0, 0)
        others = size.reshape(len(t), -1).amax(1).reshape(-1, *[1] * (t.ndim - 1))
        size = size.where(size > 0, others.where(others > 0, 1)) * t.isfinite()
        if t.ndim > 2:  # torch differentiates a triangular factor as if it were full
            for triangle in (torch.tril, torch.triu):
                size = size.where((triangle(t) != t).any() | (others == 0), triangle(size))
        return size * torch.from_numpy(noise[0] + 1j * noise[1] if t.is_complex() else noise[0]).to(
            t
        )

    pairs = zip(system.p, wanted, strict=True)
    tangents = [move(t.detach()) if flag else None for t, flag in pairs]
    return Direction(doubles(move(torch.from_numpy(system.point))), tangents)


class Probe:
    """The check for one system.

    Args:
        system: The equations at the point.
        equations: The same, to evaluate elsewhere.
        unshared: Returns the system with a copy of each input for each example.
        by_rows: Whether a product with A may be tried, which differentiates the backward pass.
            Without one, the rows are checked in one random combination.
    """

    def __init__(
        self, system: System, equations: Equations, unshared: Callable[[], System], by_rows: bool
    ) -> None:
        self.system, self.equations = system, equations
        self.unshared, self.by_rows = unshared, by_rows
        self.size = np.zeros(len(system.point))  # the largest slope so far, in each example

    def flaws(self, wanted: Sequence[bool]) -> Flaws:
        """Check the derivatives with respect to the unknowns and to the wanted inputs."""
        first = random_direction(self.system, wanted, 0)
        found = self._confirmed(first, lambda: random_direction(self.system, wanted, 1))
        pairs = zip(self.system.p, wanted, strict=True)
        sizes = on_host([t.detach().abs().max() if flag and t.numel() else 0 for t, flag in pairs])
        boosts = [
            min(1 / size, 1e4) if 0 < size < _SMALL_INPUT else 0 for size in map(float, sizes)
        ]
        if found.found.any() or not any(boosts):
            return found

        def boosted(direction: Direction) -> Direction:
            pairs = zip(direction.tangents, boosts, strict=True)
            tangents = [t * boost if boost and t is not None else None for t, boost in pairs]
            return Direction(0 * direction.step, tangents)

        again = lambda: boosted(random_direction(self.system, wanted, 1))  # noqa: E731
        is_cut = self._confirmed(boosted(first), again).is_cut
        return Flaws(is_cut, is_cut)

    def _confirmed(self, first: Direction, second: Callable[[], Direction]) -> Flaws:
        """Among very many rows, noise lies on a line now and then, but not in two directions."""
        rows, is_cut = self._flawed_rows(first)
        if rows.any():
            rows = rows & self._flawed_rows(second())[0]
        return Flaws(some(rows), some(rows & is_cut))

    def is_flawed_along(self, direction: Direction) -> Array:
        found: Array = some(self._flawed_rows(direction)[0])
        return found

    def _flawed_rows(self, direction: Direction) -> tuple[Array, Array]:
        system = self.system

        def values(h: float) -> Array:
            pairs = zip(system.p, direction.tangents, strict=True)
            inputs = [t if d is None else t.detach() + h * d for t, d in pairs]
            return system.value_at(self.equations, system.point + h * direction.step, inputs)

        with np.errstate(all="ignore"):
            slope, weights = self._slope(direction, values)

            def combined(rows: Array) -> Array:
                return rows if weights is None else (weights * rows).sum(1, keepdims=True)

            change = functools.cache(lambda h: combined(values(h) - system.value))
            self.size = np.fmax(self.size, largest(np.nan_to_num(slope, posinf=0, neginf=0)))
            # A row whose slope is rounding has terms that cancel, of a size that is not known.
            terms = np.where(np.abs(slope) < 1e-10 * self.size[:, None], self.size[:, None], 0)
            noise = _NOISE * (np.abs(combined(system.value)) + terms)
            right, left = (_on_one_side(change, slope, noise, side) for side in (1, -1))
            if system.leaves_torch and system.needs_watch:
                # A value that comes back in single precision does not move with such short steps.
                near, far = ((change(h) - change(-h)) / (2 * h) - slope for h in (1e-4, 1e-3))
                cut = np.abs(near - far) < 0.02 * np.abs(far) - 1e-4 * self.size[:, None]
                if cut.any():
                    return cut, cut
            if not (both := right & left).any():
                return right | left, both
            near, far, other = (change(h) - h * slope for h in (1e-8, 1e-7, -1e-7))
            alike = np.abs(far + other) + np.abs(far - 10 * near) <= 0.1 * np.abs(far)
        return right | left, both & alike

    def _slope(
        self, direction: Direction, values: Callable[[float], Array]
    ) -> tuple[Array, Array | None]:
        """Return autograd's slope of each row; or of one combination, and its weights."""
        if self.by_rows:
            with suppress(SolveFailed, RuntimeError):  # some backward has no derivative
                return self.system.push(direction.tangents, direction.step), None
            self.by_rows = False
        sizes = np.nan_to_num(np.abs(values(1e-6) - self.system.value), posinf=0) / 1e-6
        sizes += 1e-3 * largest(sizes)[:, None]
        weights = np.random.default_rng(0).uniform(1, 2, sizes.shape) / np.where(sizes, sizes, 1)
        wanted = [t is not None for t in direction.tangents]
        moves = [self.system.tensor(direction.step), *direction.tangents]
        pairs = zip(self.unshared().pull(weights, wanted, with_z=True), moves, strict=True)
        terms = [(g.conj() * d).real for g, d in pairs if g is not None and d is not None]
        sums = [doubles(t).sum(tuple(range(1, t.ndim))) for t in on_host(terms)]
        return sum(sums, np.zeros(len(sizes)))[:, None], weights


def _on_one_side(change: Callable[[float], Array], slope: Array, noise: Array, side: int) -> Array:
    """Return the rows whose misses lie on a line. No step is taken unless some row needs it."""

    def miss(h: float) -> Array:
        return change(side * h) - side * h * slope

    rows: Array = np.asarray(np.abs(miss(1e-7)) > 1e-12 * np.abs(slope) + noise)
    if rows.any():
        rows &= np.abs(miss(1e-6)) < 20 * np.abs(miss(1e-7))
    if not rows.any():
        return rows

    def line(h: float) -> Array:
        return np.asarray(miss(1e-8) + (miss(1e-7) - miss(1e-8)) * (h - 1e-8) / 9e-8)

    for h, share in ((1e-6, 0.2), (1e-9, 0.02)):
        rows &= np.abs(miss(h) - line(h)) < share * np.abs(line(h))
        if not rows.any():
            return rows
    # Autograd is right after all if it fits at shorter steps, when the kink is only nearby; or at
    # longer ones, when the equations round their inputs.
    for steps in ((1e-10, 1e-11, 1e-12, 1e-13), (1e-5, 1e-4, 1e-3, 1e-2)):
        before = np.zeros(len(rows), bool)
        for h in steps:
            expected = line(h) if h > 1e-8 else miss(1e-8) * h / 1e-8
            shares = np.where(rows, np.abs(miss(h) / expected), 0).sum(1)
            fits = (shares < 0.2 * rows.sum(1)) & some(rows & (change(side * h) != 0))
            rows[fits & before], before = False, fits
            if not rows.any():
                return rows
    return rows

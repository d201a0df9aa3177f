"""Jets, and how the chain rule carries them through each kind of op.

A *jet* is a tensor together with its first derivatives and its Laplacian by the coordinates of the
point that each element belongs to. For y = f(u), with ∇ and Δ taken by those coordinates:

    ∇y = f'(u) ∇u        Δy = f'(u) Δu + f''(u) |∇u|²
"""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor


class NotCovered(Exception):
    """A rule does not cover these arguments, or cannot show that they keep the points apart."""


class Jet(NamedTuple):
    """See the module's docstring.

    Attributes:
        value: The tensor, of any shape `S`.
        slopes: Its first derivatives, `[d, *S]`.
        laplacian: `S`, or None for zero.
        points: How many points there are.
        run: How many elements in a row belong to one point. Element `i` of the flattened value
            belongs to point `i // run % points`, so `run` is 64 for `[N, 64]` and 1 for `[64, N]`.
    """

    value: Tensor
    slopes: Tensor
    laplacian: Tensor | None
    points: int
    run: int

    @property
    def axis(self) -> int:
        """The dimension that numbers the points, counted from the end."""
        shape = self.value.shape
        for axis in range(-len(shape), 0):
            if shape[axis] == self.points and shape[axis:].numel() == self.points * self.run:
                return axis
        raise NotCovered

    def run_after(self, first: int, last: int, y: Tensor) -> int:
        """The run of `y`, made by an op that works on dimensions `first` to `last` alone."""
        shape = self.value.shape
        if self.run % shape[first:].numel() == 0:  # Those dimensions lie within one point.
            return self.run * y.numel() // shape.numel()
        if shape[last + 1 :].numel() % (self.run * self.points) == 0:  # Or outside all points.
            return self.run
        raise NotCovered

    def broadcast_to(self, y: Tensor) -> "Jet":
        if self.value.shape == y.shape:
            return self
        slopes = self.slopes[(slice(None), *[None] * (y.ndim - self.value.ndim))]
        return Jet(
            self.value,
            slopes.expand(-1, *y.shape),
            None if self.laplacian is None else self.laplacian.expand_as(y),
            self.points,
            y.shape[self.axis :].numel() // self.points,
        )


def value_of(operand: Any) -> Any:
    return operand.value if isinstance(operand, Jet) else operand


def only_jet(first: object, *others: object) -> Jet:
    """`first`, which must be the only jet."""
    if not isinstance(first, Jet) or any(isinstance(other, Jet) for other in others):
        raise NotCovered
    return first


def common(runs: Iterable[int]) -> int:
    """The one run that all operands give a result. With two, its elements would mix points."""
    run, *others = set(runs)
    if others:
        raise NotCovered
    return run


def total(terms: Iterable[Tensor | None]) -> Tensor | None:
    present = [term for term in terms if term is not None]
    return reduce(torch.add, present) if present else None


def _times(factor: Tensor | float | None, term: Tensor | None) -> Tensor | None:
    if factor is None or term is None:
        return None
    return term if isinstance(factor, int) and factor == 1 else factor * term


def elementwise(
    y: Tensor,
    operands: Sequence[object],
    first: Sequence[Tensor | float],
    second: dict[tuple[int, int], Tensor | float | None],
) -> Jet:
    """The chain rule, given the partial derivatives of `y` by each operand.

    `second[i, j]` is given for `i <= j`, and left out where it is zero.
    """
    jets = {i: u.broadcast_to(y) for i, u in enumerate(operands) if isinstance(u, Jet)}
    run = common(jet.run for jet in jets.values())
    slopes = total(_times(first[i], jet.slopes) for i, jet in jets.items())
    terms = [_times(first[i], jet.laplacian) for i, jet in jets.items()]
    for (i, j), curvature in second.items():
        if curvature is not None and i in jets and j in jets:
            factor = curvature if i == j else 2 * curvature
            terms.append(_times(factor, (jets[i].slopes * jets[j].slopes).sum(0)))
    assert slopes is not None
    return Jet(y, slopes, total(terms), next(iter(jets.values())).points, run)


def linear(y: Tensor, op: Callable[..., Tensor], operands: Sequence[Any], run: int) -> Jet:
    """For an `op` that is linear in all `operands` together, some of which may be constants."""
    jets = [u for u in operands if isinstance(u, Jet)]

    def on_jets(*parts: Tensor | None) -> Tensor:
        given = iter(parts)
        filled = ((u, next(given) if isinstance(u, Jet) else None) for u in operands)
        return op(*(_zeros_like(value_of(u), y) if part is None else part for u, part in filled))

    slopes = torch.vmap(on_jets)(*(jet.slopes for jet in jets))
    is_flat = all(jet.laplacian is None for jet in jets)
    laplacian = None if is_flat else on_jets(*(jet.laplacian for jet in jets))
    return Jet(y, slopes, laplacian, jets[0].points, run)


def _zeros_like(constant: object, y: Tensor) -> Tensor:
    return torch.zeros_like(constant) if isinstance(constant, Tensor) else y.new_zeros(())


def bilinear(y: Tensor, op: Callable[[Tensor, Tensor], Tensor], a: Any, b: Any, run: int) -> Jet:
    """The product rule, for an `op` that is linear in each of `a` and `b`."""
    parts = []
    if isinstance(a, Jet):
        parts.append(linear(y, lambda t: op(t, value_of(b)), [a], run))
    if isinstance(b, Jet):
        parts.append(linear(y, lambda t: op(value_of(a), t), [b], run))
    if len(parts) == 1:
        return parts[0]
    cross = 2 * torch.vmap(op)(a.slopes, b.slopes).sum(0)
    laplacian = total([cross, *(part.laplacian for part in parts)])
    return Jet(y, parts[0].slopes + parts[1].slopes, laplacian, a.points, run)

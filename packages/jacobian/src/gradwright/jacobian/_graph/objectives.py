"""The rows of the Jacobian: what is differentiated, and how to seed a backward pass for it."""

import bisect
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from .labels import Labels
from .structure import Shape

FEW = 8
"""Up to this many objectives, looping costs less than measuring ownership or batching."""


class Group(NamedTuple):
    """Objectives that are differentiated in one pass, which works if they share no sample.

    Attributes:
        members: Their row numbers, in rising order.
        labels: For each output involved, which member each element would be; None if the seeds
            are the caller's own.
    """

    members: Sequence[int]
    labels: dict[int, Labels | None]


class Objectives:
    """The elements of `outputs` in order or, given `cotangents`, the rows of those."""

    def __init__(self, outputs: Sequence[Tensor], cotangents: Sequence[Tensor] | None = None):
        self.outputs = outputs
        self.cotangents = cotangents
        self._starts = [0, *accumulate(output.numel() for output in outputs)]
        self.count = self._starts[-1] if cotangents is None else len(cotangents[0])

    def involved(self, start: int, stop: int) -> Sequence[int]:
        """Return the positions of the outputs at which the passes of these rows begin."""
        if self.cotangents is not None:
            return range(len(self.outputs))
        first = bisect.bisect_right(self._starts, start) - 1
        positions = range(first, bisect.bisect_left(self._starts, stop))
        return [at for at in positions if self._starts[at] < self._starts[at + 1]]

    def row_seeds(self, start: int, stop: int) -> list[tuple[int, Tensor]]:
        """Return seeds `[stop - start, *output.shape]`, each with the position of its output."""
        if self.cotangents is not None:
            return [(position, rows[start:stop]) for position, rows in enumerate(self.cotangents)]
        seeds = []
        for position in self.involved(start, stop):
            output = self.outputs[position]
            if output.numel() == 1 == stop - start:
                seeds.append((position, torch.ones_like(output)[None]))
                continue
            rows = output.new_zeros(stop - start, output.numel())
            rows.diagonal(start - self._starts[position]).fill_(1)
            seeds.append((position, rows.view(stop - start, *output.shape)))
        return seeds

    def group_seeds(self, group: Group, weights: Tensor | None = None) -> list[tuple[int, Tensor]]:
        """Return the seeds of the sum of the group's objectives, weighted if `weights` is given."""
        outputs = self.outputs
        if self.cotangents is None and weights is None and len(group.members) == self.count:
            return [(position, torch.ones_like(outputs[position])) for position in group.labels]
        if weights is not None and len(group.members) == self.count:
            every = weights
        else:
            every = torch.zeros(self.count, dtype=torch.float64, device="cpu")
            every[torch.as_tensor(group.members, device="cpu")] = 1 if weights is None else weights
        every = every.to(outputs[0].device, non_blocking=True)
        if self.cotangents is not None:
            return [
                (position, torch.tensordot(every.to(rows), rows, dims=1))
                for position, rows in enumerate(self.cotangents)
            ]
        parts = ((at, every[self._starts[at] : self._starts[at + 1]]) for at in group.labels)
        return [(at, part.to(outputs[at], copy=True).view(outputs[at].shape)) for at, part in parts]

    def everything(self) -> Group:
        if self.cotangents is not None:
            return Group(range(self.count), dict.fromkeys(range(len(self.outputs))))
        spans = enumerate(map(range, self._starts, self._starts[1:]))
        return Group(range(self.count), {at: Labels(1, span) for at, span in spans if span})

    def partitions(self, shapes: Sequence[Shape]) -> Iterator[list[Group]]:
        """Yield the ways of grouping the objectives that are worth trying, fewest groups first.

        Each takes one dimension of every output, seen in `shapes`, to be the batch. A group has
        one objective for each sample: of all outputs together, or of one alone.
        """
        yield [self.everything()]
        if self.cotangents is not None:
            return
        present = {at: shape for at, shape in enumerate(shapes) if math.prod(shape)}
        choices: list[Callable[[Shape], tuple[int, int]]] = [
            lambda shape: (math.prod(shape), 1),
            lambda shape: (1, math.prod(shape)),
        ]
        for dim in range(max(map(len, shapes))):
            choices.append(lambda shape, dim=dim: _batch_along(shape, dim))  # type: ignore[misc]
        ways: dict[tuple[tuple[tuple[int, int, int], ...], ...], int] = {}
        for choice in choices:
            batches = tuple((at, *choice(shape)) for at, shape in present.items())
            widths = [math.prod(present[at]) // size for at, size, _ in batches]
            ways[(batches,)] = max(widths)
            ways[tuple((batch,) for batch in batches)] = sum(widths)
        for way, count in sorted(ways.items(), key=lambda item: item[1]):
            if 1 < count <= self.count // 2:
                yield [group for batches in way for group in self._groups(batches)]

    def _groups(self, batches: Sequence[tuple[int, int, int]]) -> Iterator[Group]:
        """Yield the groups over some outputs, each given with its batch's size and run."""
        starts = self._starts
        widths = [(starts[at + 1] - starts[at]) // size for at, size, _ in batches]
        for column in range(max(widths)):
            members: list[int] = []
            labels: dict[int, Labels | None] = {}
            for (at, size, run), width in zip(batches, widths, strict=True):
                if column < width:
                    first = starts[at] + column // run * run * size + column % run
                    own = range(len(members), len(members) + size)
                    labels[at] = Labels(run if size > 1 else 1, own)
                    members += range(first, first + run * size, run)
            yield Group(members, labels)


class Terms(Objectives):
    """Objectives that each own one run of elements of a tensor, such as the tokens of a sequence.

    Term j of tensor k is the sum over that run, weighted by `seeds[k]`.
    """

    def __init__(self, counts: Sequence[int], seeds: Sequence[Tensor]) -> None:
        pairs = zip(counts, seeds, strict=True)
        super().__init__([seed.new_empty(()).expand(count) for count, seed in pairs])
        self._seeds = seeds

    def row_seeds(self, start: int, stop: int) -> list[tuple[int, Tensor]]:
        return [(at, self._spread(at, rows)) for at, rows in super().row_seeds(start, stop)]

    def group_seeds(self, group: Group, weights: Tensor | None = None) -> list[tuple[int, Tensor]]:
        return [(at, self._spread(at, each)) for at, each in super().group_seeds(group, weights)]

    def _spread(self, at: int, weights: Tensor) -> Tensor:
        seed = self._seeds[at]
        runs = weights[..., None] * seed.reshape(weights.shape[-1], -1)
        return runs.view(weights.shape[:-1] + seed.shape)

    def everything(self) -> Group:
        labels = {at: self._labels(at, start) for at, start in enumerate(self._starts[:-1])}
        return Group(range(self.count), dict(labels))

    def partitions(self, shapes: Sequence[Shape]) -> Iterator[list[Group]]:
        yield [self.everything()]
        if len(self.outputs) > 1:
            spans = enumerate(map(range, self._starts, self._starts[1:]))
            yield [Group(span, {at: self._labels(at, 0)}) for at, span in spans]

    def _labels(self, at: int, first: int) -> Labels:
        count = len(self.outputs[at])
        run = self._seeds[at].numel() // count if count > 1 else 1
        return Labels(run, range(first, first + count))


def _batch_along(shape: Shape, dim: int) -> tuple[int, int]:
    if dim >= len(shape):
        return math.prod(shape), 1
    return shape[dim], math.prod(shape[dim + 1 :])

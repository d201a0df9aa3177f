"""The rows of the Jacobian: what is differentiated, and how to seed a backward pass for it."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

Seeds = list[tuple[int, Tensor]]
"""Cotangents with which to start a pass, each with the position of its output."""

FEW = 8
"""Up to this many objectives, looping costs less than searching for structure or batching."""


class Group(NamedTuple):
    """Objectives that are differentiated in one pass, in the hope that they share no sample.

    Attributes:
        members: Their row numbers, in rising order.
        strides: For each output involved, `stride` such that its flat element `e` belongs to
            member `e // stride % len(members)`, or None if there is no such pattern.
    """

    members: range
    strides: dict[int, int | None]


class Objectives:
    """The elements of `outputs` in order or, given `cotangents`, the rows of those."""

    def __init__(self, outputs: Sequence[Tensor], cotangents: Sequence[Tensor] | None = None):
        self.outputs = outputs
        self.cotangents = cotangents
        ends = list(accumulate(output.numel() for output in outputs))
        self.spans = [range(end - out.numel(), end) for end, out in zip(ends, outputs, strict=True)]
        self.count = ends[-1] if cotangents is None else len(cotangents[0])
        self.device = outputs[0].device

    def row_seeds(self, start: int, stop: int) -> Seeds:
        """Return seeds `[stop - start, *output.shape]`, one for each of those objectives."""
        if self.cotangents is not None:
            return [(position, rows[start:stop]) for position, rows in enumerate(self.cotangents)]
        seeds = []
        for position, (output, span) in enumerate(zip(self.outputs, self.spans, strict=True)):
            if max(start, span.start) < min(stop, span.stop):
                rows = output.new_zeros(stop - start, len(span))
                rows.diagonal(start - span.start).fill_(1)
                seeds.append((position, rows.view(stop - start, *output.shape)))
        return seeds

    def group_seeds(self, group: Group, weights: Tensor | None = None) -> Seeds:
        """Return the seeds of the sum of the group's objectives, weighted if `weights` is given."""
        members = group.members
        every = torch.zeros(self.count, dtype=torch.float64)
        every[members.start : members.stop : members.step] = 1 if weights is None else weights
        if self.cotangents is not None:
            return [
                (position, torch.tensordot(every.to(rows), rows, dims=1))
                for position, rows in enumerate(self.cotangents)
            ]
        return [
            (position, every[span.start : span.stop].to(output, copy=True).view(output.shape))
            for position, (output, span) in enumerate(zip(self.outputs, self.spans, strict=True))
            if position in group.strides
        ]

    def everything(self) -> Group:
        plain = len(self.outputs) == 1 and self.cotangents is None
        return Group(
            range(self.count), {0: 1} if plain else dict.fromkeys(range(len(self.outputs)))
        )

    def partitions(self, shape: tuple[int, ...]) -> list[list[Group]]:
        """Return the ways of grouping the objectives that are worth trying, fewest groups first.

        `shape` is the one to give a lone output.
        """
        partitions = [[self.everything()]]
        if self.cotangents is None and len(self.outputs) > 1:
            partitions.append([Group(span, {at: 1}) for at, span in enumerate(self.spans) if span])
        elif self.cotangents is None:
            partitions += [self._along(shape, dim) for dim in range(len(shape))]
        useful = [groups for groups in partitions[1:] if 1 < len(groups) <= self.count // 2]
        return partitions[:1] + sorted(useful, key=len)

    def _along(self, shape: tuple[int, ...], dim: int) -> list[Group]:
        """Group the objectives as if `dim` of the one output were the batch."""
        stride = math.prod(shape[dim + 1 :])
        period = stride * shape[dim]
        return [
            Group(range(start + offset, start + period, stride), {0: stride})
            for start in range(0, self.count, period)
            for offset in range(stride)
        ]

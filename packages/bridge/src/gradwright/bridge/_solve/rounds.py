"""Matching a batch of vectors to the groups of examples that were solved.

Under `jacrev` an example comes up many times in one batch. A group takes one vector for each of its
examples at once, so the batch is split into *rounds* that hold each example at most once.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._data.arrays import Group, Shape

_SMALL_GRADIENT = 2**16  # entries, up to which it is cheap to hold one for each example


def rounds_of(saved: Sequence[Any]) -> list[tuple[Any, list[int], list[int]]]:
    """Return for each round its group, its positions in the batch, and their places in the group.

    `saved` is what `SolverCall` left for the example at each position.
    """
    seen: Counter[Any] = Counter()
    rounds: defaultdict[Any, list[tuple[int, int]]] = defaultdict(list)
    for position, example in enumerate(saved):
        if isinstance(example, str):
            raise RuntimeError(example)
        if example is not None:
            rounds[example[0], seen[example]].append((position, example[1]))
            seen[example] += 1
    return [(key[0], [p for p, _ in part], [q for _, q in part]) for key, part in rounds.items()]


class Totals:
    """Collects the results of the rounds. Of a `summed` one, only the sum over the batch counts."""

    def __init__(self, count: int, summed: Sequence[bool]) -> None:
        self.count, self.summed = count, summed
        self.tensors: list[Any] = [None] * len(summed)

    def add(self, found: Group, positions: list[int], places: list[int]) -> "Totals":
        for i, t in enumerate(found):
            if t is None:
                continue
            if self.summed[i]:
                total = t.sum(0, keepdim=True)
                self.tensors[i] = total if self.tensors[i] is None else self.tensors[i] + total
            elif positions == places and len(t) == len(places) == self.count:
                self.tensors[i] = t
            else:
                if self.tensors[i] is None:
                    self.tensors[i] = t.new_zeros((self.count, *t.shape[1:]))
                self.tensors[i][positions] = t[places]
        return self

    def results(self, likes: Sequence[Any], batch: Shape) -> Group:
        results = []
        for t, (shape, dtype, device) in zip(self.tensors, likes, strict=True):
            if t is not None and len(t) < self.count and t.numel() * self.count > _SMALL_GRADIENT:
                # Equal shares take no memory, but do not add up exactly.
                t = (t[0] / self.count).to(device, dtype).expand((*batch, *shape))
            elif t is not None:
                if len(t) < self.count:
                    t = torch.cat([t, t.new_zeros((self.count - 1, *shape))])
                # Autograd's gradients may be views, to which forward mode cannot attach a tangent.
                t = t.reshape((*batch, *shape)).to(device, dtype)
                t = t.clone(memory_format=torch.contiguous_format)
            results.append(t)
        return results


def placed_in_group(
    t: Tensor | None, positions: list[int], places: list[int], size: int
) -> Tensor | None:
    """Return the vectors of one round, with zeros for the examples that it leaves out."""
    if t is None or (positions == places and len(t) == len(places) == size):
        return t
    placed = t.new_zeros((size, *t.shape[1:]))
    placed[places] = t[positions]
    return placed

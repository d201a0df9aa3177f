"""How the ranks' rows make up those of the whole Jacobian."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ..aggregation._names import Names, merged


class Holding(NamedTuple):
    """One rank's part: its row `i`, times `shares[places[i]]`, is a term of row `places[i]`."""

    places: Sequence[int]
    shares: Tensor

    def _index(self, like: Tensor) -> Tensor:
        return torch.tensor(self.places, dtype=torch.int64, device=like.device)

    def weights(self, weights: Tensor) -> Tensor:
        """Given a weight for each row of the whole, return the weights of this rank's rows."""
        return (weights * self.shares.to(weights))[self._index(weights)]

    def spread(self, rows: Tensor) -> Tensor:
        """Given this rank's rows, of any shape, return its term of the whole."""
        whole = rows.new_zeros(len(self.shares), *rows.shape[1:])
        shares = self.shares.to(rows).view(-1, *[1] * (rows.ndim - 1))
        return whole.index_copy_(0, self._index(rows), rows).mul_(shares)

    def spread_products(self, products: Tensor) -> Tensor:
        """Return the Gramian of that term, or its diagonal, given those of this rank's rows."""
        if products.ndim == 1:
            return self.spread(products) * self.shares.to(products)
        return self.spread(self.spread(products).T)


class Layout(NamedTuple):
    """Each row of the whole is the mean of the rows that the ranks have for it.

    Attributes:
        holdings: By rank.
        shares: For each row of the whole, one over the number of ranks that have it.
    """

    holdings: list[Holding]
    shares: Tensor
    names: Names | None

    @property
    def m(self) -> int:
        return len(self.shares)


def layout_of(mode: str, counts: list[int], names: list[Names | None]) -> Layout:
    """Match up the ranks' objectives: by name if they have names, and otherwise by position."""
    whole, places = None, list[Sequence[int]]()
    if named := [own for own in names if own is not None]:
        if unnamed := [r for r, own in enumerate(names) if own is None and counts[r]]:
            raise RuntimeError(
                f"Objectives must have names on all ranks or on none, but rank {unnamed[0]} has "
                "none. Pass a dict of losses on every rank."
            )
        whole = merged(named)
        places += [whole.places_of(own.present) if own else [] for own in names]
    elif mode == "sharded":
        places += [range(start, stop) for start, stop in pairwise([0, *accumulate(counts)])]
    elif len(set(counts)) == 1:
        places += map(range, counts)
    else:
        raise RuntimeError(
            'With rows="shared" all ranks must have the same number of objectives, but '
            f'{odd_one_out(counts)}. Use rows="sharded" if each owns different ones, or a dict '
            "of losses if some can be absent."
        )
    holders = Counter(row for rows in places for row in rows)
    if whole and mode == "sharded" and (twice := [row for row in holders if holders[row] > 1]):
        raise RuntimeError(
            f'With rows="sharded" an objective belongs to one rank, but {holders[twice[0]]} have '
            f'{whole.present[twice[0]]!r}. Use rows="shared" to average it over them.'
        )
    shares = [1 / holders[row] for row in range(len(holders))]
    vector = torch.tensor(shares, dtype=torch.float64, device="cpu")
    return Layout([Holding(rows, vector) for rows in places], vector, whole)


def odd_one_out(values: Sequence[object]) -> str:
    rank = next(rank for rank, value in enumerate(values) if value != values[0])
    return f"rank 0 has {values[0]} and rank {rank} has {values[rank]}"

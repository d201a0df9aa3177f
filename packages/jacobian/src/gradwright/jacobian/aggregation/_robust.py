"""Krum and the trimmed mean, which withstand some rows being arbitrary, NaN included."""

from typing import ClassVar

import torch
from torch import Tensor

from .._linalg.products import piece_size
from ._base import ColumnAggregator, GramianAggregator
from ._options import Check, integer


class Krum(GramianAggregator):
    """The mean of the rows with the least summed distance to their nearest neighbours.

    Each row is compared with its `m - n_byzantine - 2` nearest. From Blanchard et al., "Machine
    Learning with Adversaries: Byzantine Tolerant Gradient Descent".

    Args:
        n_byzantine: How many rows may be arbitrary. More than this many that are not finite
            give NaN.
        n_selected: How many rows to average. Of equals, the first are taken.
    """

    discards_rows: ClassVar[bool] = True
    _options: ClassVar[dict[str, Check]] = {"n_byzantine": integer(0), "n_selected": integer(1)}

    def __init__(self, n_byzantine: int, n_selected: int = 1) -> None:
        super().__init__()
        self.n_byzantine = n_byzantine
        self.n_selected = n_selected

    def check_rows(self, m: int) -> None:
        _check_enough(self, m, self.n_byzantine + 3, "`n_byzantine` + 3")
        _check_enough(self, m, self.n_selected, "`n_selected`")

    def solve(self, gramian: Tensor) -> Tensor:
        m, halves = len(gramian), gramian.diagonal() / 2
        finite = halves.isfinite()
        distances = (halves + halves[:, None] - gramian).clamp_min_(0).sqrt_()
        distances.masked_fill_(distances.isnan() | ~(finite & finite[:, None]), torch.inf)
        nearest = distances.fill_diagonal_(torch.inf).topk(m - self.n_byzantine - 2, largest=False)
        scores, ranking = nearest.values.sum(1).sort(stable=True)
        if m - int(finite.sum()) > self.n_byzantine or scores[self.n_selected - 1].isinf():
            return gramian.new_full((m,), torch.nan)
        return gramian.new_zeros(m).index_fill_(0, ranking[: self.n_selected], 1 / self.n_selected)


class TrimmedMean(ColumnAggregator):
    """In each column the mean of what remains without the largest and the smallest entries.

    From Yin et al., "Byzantine-Robust Distributed Learning: Towards Optimal Statistical Rates".

    Args:
        trim_number: How many entries to drop at each end. NaN counts as the largest. More than
            this many entries of a column that are not finite give NaN.
    """

    discards_rows: ClassVar[bool] = True
    _options: ClassVar[dict[str, Check]] = {"trim_number": integer(0)}

    def __init__(self, trim_number: int) -> None:
        super().__init__()
        self.trim_number = trim_number

    def columns(self, matrix: Tensor, start: int, total: int) -> Tensor:
        m, trim = len(matrix), self.trim_number
        _check_enough(self, m, 2 * trim + 1, "2 · `trim_number` + 1")
        means = []
        # Sorting also makes int64 indices, so the whole at once would take three times J's memory.
        for piece in matrix.split(max(piece_size(matrix.device) // m, 1), dim=1):
            ordered = piece.sort(0).values
            mean = ordered[trim : m - trim].mean(0)
            if trim and not ordered[:: m - 1].sum().isfinite():
                mean.masked_fill_(piece.isfinite().sum(0) < m - trim, torch.nan)
            means.append(mean)
        return torch.cat(means)


def _check_enough(aggregator: object, m: int, least: int, formula: str) -> None:
    if m < least:
        raise ValueError(
            f"{aggregator!r} needs at least {formula} = {least} rows, but the Jacobian has {m}."
        )

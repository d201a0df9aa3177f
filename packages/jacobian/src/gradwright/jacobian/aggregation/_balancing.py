"""IMTL-G, ConFIG and Aligned-MTL, which balance the rows through a pseudo-inverse."""

from typing import ClassVar, Literal

from torch import Tensor

from ._base import GramianAggregator, PreferenceAggregator
from ._cosines import RANK_RTOL, directions, row_basis, spectrum
from ._options import Check, Vector, number, one_of

_RANK: dict[str, Check] = {"rank_rtol": number(0, 1)}
# A sum this small next to its terms is what float32 leaves of zero.
_CANCELLED = 1e-5


class IMTLG(GramianAggregator):
    """The combination with weights of sum 1 that has the same cosine with every row.

    From Liu et al., "Towards Impartial Multi-task Learning". Dependent rows may allow no such
    combination; the weights then come from least squares, and are 0 if they cannot sum to 1.

    Args:
        rank_rtol: Eigenvalues of the rows' cosine matrix below this share of the largest count
            as 0. The default suits float32; float64 allows about 1e-12.
    """

    _options: ClassVar[dict[str, Check]] = _RANK

    def __init__(self, *, rank_rtol: float = RANK_RTOL) -> None:
        super().__init__()
        self.rank_rtol = rank_rtol

    def solve(self, gramian: Tensor) -> Tensor:
        found, nothing = directions(gramian), gramian.new_zeros(len(gramian))
        if not len(found.rows):
            return nothing
        values, vectors = spectrum(found.cosines, self.rank_rtol)
        norms = found.norms / found.norms.max()
        # Both branches solve `G w = norms`; the first needs no more than the cosines.
        if len(values) == len(norms):
            weights = vectors @ (vectors.sum(0) / values) / norms
        else:
            singular, left = row_basis(norms, values, vectors)
            if (norms @ left).norm() <= _CANCELLED:
                return nothing
            weights = left @ (norms @ left / singular / singular)
        if weights.sum().abs() <= _CANCELLED * weights.abs().sum():
            return nothing
        return found.spread(weights / weights.sum())


class ConFIG(PreferenceAggregator):
    """The direction with the same cosine with every row, as long as their projections together.

    From Liu et al., "ConFIG: Towards Conflict-free Training of Physics Informed Neural Networks".

    Args:
        pref_vector: The proportions of the cosines, instead of equal ones.
        rank_rtol: As for `IMTLG`.
    """

    _options: ClassVar[dict[str, Check]] = {**PreferenceAggregator._options, **_RANK}

    def __init__(self, pref_vector: Vector | None = None, *, rank_rtol: float = RANK_RTOL) -> None:
        super().__init__(pref_vector)
        self.rank_rtol = rank_rtol

    def solve(self, gramian: Tensor) -> Tensor:
        found, nothing = directions(gramian), gramian.new_zeros(len(gramian))
        if not len(found.rows):
            return nothing
        values, vectors = spectrum(found.cosines, self.rank_rtol)
        wanted = self._preferences(gramian)[found.rows]
        reached = wanted @ vectors
        if reached.norm() <= _CANCELLED * wanted.norm():
            return nothing
        direction = vectors @ (reached / values)  # as a combination of the unit rows
        length = found.norms @ (vectors @ reached) / (reached.square() / values).sum()
        return found.spread(direction * (length / found.norms))


class AlignedMTL(PreferenceAggregator):
    """The mean of the rows after all of J's singular values have been made equal.

    From Senushkin et al., "Independent Component Alignment for Multi-Task Learning".

    Args:
        pref_vector: The weight of each aligned row, instead of `1 / m`.
        scale_mode: The common singular value: the smallest that is not 0, their lower median, or
            their root mean square.
        rank_rtol: As for `IMTLG`.
    """

    _options: ClassVar[dict[str, Check]] = {
        **PreferenceAggregator._options,
        "scale_mode": one_of("min", "median", "rmse"),
        **_RANK,
    }

    def __init__(
        self,
        pref_vector: Vector | None = None,
        scale_mode: Literal["min", "median", "rmse"] = "min",
        *,
        rank_rtol: float = RANK_RTOL,
    ) -> None:
        super().__init__(pref_vector)
        self.scale_mode = scale_mode
        self.rank_rtol = rank_rtol

    def solve(self, gramian: Tensor) -> Tensor:
        found, preferences = directions(gramian), self._preferences(gramian)
        if not len(found.rows):
            return preferences.clone()
        singular, left = row_basis(found.norms, *spectrum(found.cosines, self.rank_rtol))
        if self.scale_mode == "rmse":
            common = singular.square().mean().sqrt()
        else:
            common = singular.min() if self.scale_mode == "min" else singular.median()
        return found.spread(left @ (preferences[found.rows] @ left * (common / singular)))

"""A Gramian as norms and cosines, in which its rounding noise is the same for every row.

A Gramian arrives in float64 but was mostly accumulated in float32. Where its rows are dependent,
it therefore has eigenvalues of either sign that mean nothing.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ._quadratic import minimize_nonnegative

# Eigenvalues of the cosines below this share of the largest can be float32 noise.
RANK_RTOL = 2e-6
# Unit rows whose convex hull comes this close to 0 cannot be told from ones that surround it.
STATIONARY = 1e-3
_RIDGE = 1e-12


class Directions(NamedTuple):
    """The k rows that are not zero: their indices `[k]`, norms `[k]` and cosines `[k, k]`."""

    rows: Tensor
    norms: Tensor
    cosines: Tensor
    m: int

    def spread(self, weights: Tensor) -> Tensor:
        """Extend weights `[k]` to `[m]`, with 0 for the zero rows."""
        return weights.new_zeros(self.m).index_copy_(0, self.rows, weights)


def directions(gramian: Tensor) -> Directions:
    (rows,) = (gramian.diagonal() > 0).nonzero(as_tuple=True)
    kept = gramian[rows[:, None], rows]
    norms = kept.diagonal().sqrt()
    return Directions(rows, norms, (kept / norms / norms[:, None]).clamp_(-1, 1), len(gramian))


def definite(cosines: Tensor) -> Tensor:
    """Return `cosines` plus the least ridge that makes them safely positive definite."""
    result = cosines.clone()
    result.diagonal().add_(_RIDGE - min(float(torch.linalg.eigvalsh(cosines)[0]), 0))
    return result


def spectrum(cosines: Tensor, rtol: float) -> tuple[Tensor, Tensor]:
    """Return the r eigenvalues that are not noise, and their vectors `[k, r]`."""
    values, vectors = torch.linalg.eigh(cosines)
    # A negative eigenvalue shows how large the noise is at least.
    noise = max(max(rtol, 1e-14) * float(values[-1]), -4 * float(values[0]))
    real = values >= min(noise, float(values[-1]))
    return values[real], vectors[:, real]


def row_basis(norms: Tensor, values: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Return J's r singular values over its largest norm, and left singular vectors `[k, r]`."""
    # With the long rows first, the decomposition keeps the digits of the short ones.
    order = norms.argsort(descending=True)
    factor = (norms / norms.max())[:, None] * vectors * values.sqrt()
    left, singular, _ = torch.linalg.svd(factor[order], full_matrices=False)
    real = singular > 0
    return singular[real], left[order.argsort()][:, real]


def nearest_in_hull(cosines: Tensor, norms: Tensor) -> Tensor:
    """Return the convex weights of the shortest combination of rows, for `definite` cosines.

    Up to its length, that combination is the shortest d with `J d ≥ 1`, and the weights are the
    multipliers of those constraints.
    """
    inverse = norms.min() / norms
    weights = minimize_nonnegative(cosines, -inverse[None])[0] * inverse
    return weights / weights.sum()


def is_stationary(cosines: Tensor, tolerance: float = STATIONARY) -> bool:
    """Return whether no direction improves all objectives, for `definite` cosines."""
    weights = nearest_in_hull(cosines, cosines.new_ones(len(cosines)))
    # The ridge does not count: it stands for the noise.
    ridge = float(cosines[0, 0]) - 1
    return bool(weights @ cosines @ weights - ridge * (weights @ weights) <= tolerance**2)

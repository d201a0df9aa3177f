"""The kinds of aggregator, by how much of the Jacobian they need to see."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .._linalg.matrix import Jacobian
from .._linalg.precision import at_least_float32, exact_arithmetic
from ._options import Check, Vector, check_length, describe, optional, vector

# Up to this many rows and columns, float64 costs less than choosing a precision does.
_TINY = 128


class Aggregator(nn.Module):
    """Maps a Jacobian `[m, n]` to an update `[n]`. The result is not differentiable.

    Attributes:
        discards_rows: Whether the result can be finite although some rows are not.
    """

    discards_rows: ClassVar[bool] = False
    # The attributes that the repr shows, each with the check that an assignment to it passes.
    _options: ClassVar[dict[str, Check]] = {}

    def __setattr__(self, name: str, value: Any) -> None:
        check = self._options.get(name)
        super().__setattr__(name, check(name, value) if check else value)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={describe(getattr(self, name))}" for name in self._options)

    def forward(self, matrix: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define forward(matrix).")


class ColumnAggregator(Aggregator):
    """An aggregator that treats each column alone, so that ranks can share out the columns.

    A subclass defines `columns`.
    """

    def forward(self, matrix: Tensor) -> Tensor:
        check_matrix(matrix)
        with exact_arithmetic([matrix]):
            precise = matrix.to(at_least_float32(matrix.dtype))
            return self.columns(precise, 0, matrix.shape[1]).to(matrix.dtype)

    def columns(self, matrix: Tensor, start: int, total: int) -> Tensor:
        """Aggregate `matrix`: the columns from `start` on of a Jacobian that has `total`."""
        raise NotImplementedError(
            f"{type(self).__name__} must define columns(matrix, start, total)."
        )


class GramianAggregator(Aggregator):
    """An aggregator that returns `weights(J Jᵀ) @ J`, so that J need never be formed.

    A subclass defines `solve`, or else `weights`.

    Attributes:
        latest_weights: The weights of the last call on a Jacobian. They are not state.
    """

    latest_weights: Tensor | None = None

    def forward(self, matrix: Tensor) -> Tensor:
        check_matrix(matrix)
        with exact_arithmetic([matrix]):
            if max(matrix.shape) <= _TINY and not self.discards_rows:
                precise = matrix.double()
                weights = self._record(self.weights(precise @ precise.T), len(matrix))
                return (weights.to(precise) @ precise).to(matrix.dtype)
            jacobian = Jacobian.of_matrix(matrix)
            weights = self._record(self._weigh(jacobian), len(matrix))
            return jacobian.combine(weights, skip_unweighted=self.discards_rows)[0]

    def _record(self, weights: Tensor, m: int) -> Tensor:
        if not isinstance(weights, Tensor) or weights.shape != (m,):
            raise ValueError(
                f"{type(self).__name__} must give a tensor of {m} weights, one for each row, but "
                f"gave {weights!r}."
            )
        self.latest_weights = weights
        return weights

    def _weigh(self, jacobian: Jacobian) -> Tensor:
        return self.weights(jacobian.gramian())

    def weights(self, gramian: Tensor) -> Tensor:
        """Return the weight of each row, `[m]`, with the dtype and device of `gramian: [m, m]`.

        A Gramian that is not finite gives NaN, and leaves the aggregator's state as it was.
        """
        check_matrix(gramian, "gramian")
        if gramian.shape[0] != gramian.shape[1]:
            raise ValueError(f"`gramian` must be square, but has shape {tuple(gramian.shape)}.")
        with exact_arithmetic([gramian]):
            precise = gramian.to("cpu", torch.float64, copy=True)
            self.check_rows(len(gramian))
            if not self.discards_rows and not math.isfinite(precise.abs().max()):
                return gramian.new_full((len(gramian),), torch.nan)
            return self.solve(precise).to(gramian)

    def check_rows(self, m: int) -> None:
        """Raise ValueError if this aggregator cannot serve `m` objectives."""

    def solve(self, gramian: Tensor) -> Tensor:
        """Return the weights for a float64 Gramian on the CPU, finite unless `discards_rows`."""
        raise NotImplementedError(f"{type(self).__name__} must define solve(gramian).")


class NormAggregator(GramianAggregator):
    """An aggregator whose weights depend on the rows' norms at most: its memory is linear in m.

    A subclass defines `solve_from_norms`.
    """

    def _weigh(self, jacobian: Jacobian) -> Tensor:
        kind = type(self)
        if kind.weights is not NormAggregator.weights or kind.solve is not NormAggregator.solve:
            return super()._weigh(jacobian)
        self.check_rows(jacobian.m)
        norms = jacobian.squared_norms().sqrt()
        if not norms.isfinite().all():
            return torch.full_like(norms, torch.nan)
        return self.solve_from_norms(norms.cpu()).to(norms)

    def solve(self, gramian: Tensor) -> Tensor:
        return self.solve_from_norms(gramian.diagonal().clamp_min(0).sqrt())

    def solve_from_norms(self, norms: Tensor) -> Tensor:
        """Return the weights for finite float64 norms `[m]` on the CPU."""
        raise NotImplementedError(f"{type(self).__name__} must define solve_from_norms(norms).")


class PreferenceAggregator(GramianAggregator):
    """An aggregator that corrects the combination `pref_vector @ J`, by default the mean."""

    _options: ClassVar[dict[str, Check]] = {"pref_vector": optional(vector)}

    def __init__(self, pref_vector: Vector | None = None) -> None:
        super().__init__()
        self.pref_vector = pref_vector

    def check_rows(self, m: int) -> None:
        check_length("pref_vector", self.pref_vector, m)

    def _preferences(self, gramian: Tensor) -> Tensor:
        if self.pref_vector is None:
            return gramian.new_full((len(gramian),), 1 / len(gramian))
        return torch.as_tensor(self.pref_vector, device="cpu")


def check_matrix(matrix: Tensor, name: str = "matrix") -> None:
    if not isinstance(matrix, Tensor):
        raise TypeError(f"`{name}` must be a tensor, but is {type(matrix).__name__}.")
    if matrix.ndim != 2 or not len(matrix) or not matrix.is_floating_point():
        raise ValueError(
            f"`{name}` must be a real floating-point matrix with at least one row, but has shape "
            f"{tuple(matrix.shape)} and is {matrix.dtype}."
        )

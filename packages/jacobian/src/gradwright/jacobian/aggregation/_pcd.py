"""Priority-constrained descent."""

from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor

from ._base import GramianAggregator
from ._cosines import STATIONARY, definite, directions
from ._options import Check, Vector, number, vector
from ._quadratic import minimize_nonnegative
from ._stateful import Remembering


def _fractions(name: str, value: Any) -> Any:
    if not isinstance(value, Iterable) or getattr(value, "ndim", 1) == 0:
        return number(0, 1)(name, value)
    entries = vector(name, value)
    for entry in entries.values() if isinstance(entries, dict) else entries:
        number(0, 1)(name, entry)
    return entries


def _decay(name: str, value: Any) -> Any:
    if (checked := number(0, 1)(name, value)) == 1:
        raise ValueError(f"`{name}` must be less than 1, but is {value}.")
    return checked


class PCD(Remembering, GramianAggregator):
    """The direction nearest to the first row along which every other row gains a little.

    With each row g divided by the root of its running mean square, the direction d satisfies
    `g · d ≥ tau ‖g‖²` for all but the first. It is as long as the first row. If no direction does,
    the update is the first row. From "Not All Objectives Are Born Equal: Priority-Constrained
    Descent for Hierarchical Multi-Objective Optimization".

    Args:
        tau: From 0 to 1. One number, or one for each objective after the first.
        beta: The decay of the running mean.
        eps: Added to that mean.
    """

    _width = 2  # the running mean before its correction for bias, and the number of steps
    _options: ClassVar[dict[str, Check]] = {"tau": _fractions, "beta": _decay, "eps": number()}

    def __init__(self, tau: float | Vector = 0.02, beta: float = 0.999, eps: float = 1e-8) -> None:
        super().__init__()
        self.tau, self.beta, self.eps = tau, beta, eps

    def check_rows(self, m: int) -> None:
        if self._names and self._names.every[:1] != self._order[:1]:
            self._keep_order("PCD's priority", "Keep it first, with None if it is absent.")
        self._taus(m)

    def _taus(self, m: int) -> Tensor:
        """Return `[m]`, of which the first is not used."""
        tau: Any = self.tau
        if isinstance(tau, float):
            return torch.full((m,), tau, dtype=torch.float64, device="cpu")
        if isinstance(tau, dict):
            return self._per_row("tau", {**dict.fromkeys((self.row_names or ())[:1], 0), **tau}, m)
        if len(tau) != (others := (len(self._names.every) if self._names else m) - 1):
            raise ValueError(
                f"`tau` must have one entry for each of the {others} objectives after the first, "
                f"but has {len(tau)}."
            )
        return self._per_row("tau", [0, *tau.tolist()], m)

    def solve(self, gramian: Tensor) -> Tensor:
        m, found = len(gramian), directions(gramian)
        mean, steps = self.recall(self._state, m).unbind(1)
        mean, steps = gramian.diagonal().clamp_min(0).lerp(mean, self.beta), steps + 1
        self._state = self.remember(self._state, torch.stack([mean, steps], 1))
        if gramian[0, 0] <= 0:
            return gramian.new_zeros(m)
        lengths = found.norms / (mean / (1 - self.beta**steps) + self.eps)[found.rows].sqrt()
        gains = self._taus(m)[found.rows] * lengths / lengths[0]
        of_units = _nearest_with_gains(found.cosines, gains[1:])
        return found.spread(of_units * found.norms[0] / found.norms)


def _nearest_with_gains(cosines: Tensor, gains: Tensor) -> Tensor:
    """Return the unit rows' weights in the unit vector along the solution d.

    That is `d = u_0 + Σ x_j u_j`, where `x ≥ 0` are the multipliers of `u_j · d ≥ gains[j]`.
    """
    weights = torch.zeros_like(cosines[0])
    weights[0], others = 1, cosines[1:, 1:]
    shortfalls = gains - cosines[0, 1:]
    if not (shortfalls > 0).any():
        return weights
    x = minimize_nonnegative(definite(others), -shortfalls[None])[0]
    # Constraints that contradict each other have huge multipliers, whose rows cancel.
    if x @ gains > 0 and x @ others @ x <= (STATIONARY * x.sum()) ** 2:
        return weights
    weights[1:] = x
    square = weights @ cosines @ weights
    return weights / square.sqrt() if square > STATIONARY**2 else weights.zero_()

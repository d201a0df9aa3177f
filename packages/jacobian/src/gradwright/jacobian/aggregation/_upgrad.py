"""UPGrad and DualProj, which project onto the dual cone of the rows, `{d : J d ≥ 0}`."""

from typing import ClassVar

import torch
from torch import Tensor

from ._base import PreferenceAggregator
from ._cosines import definite, directions
from ._options import Check, Vector, number
from ._quadratic import minimize_nonnegative


class _DualCone(PreferenceAggregator):
    _options: ClassVar[dict[str, Check]] = {**PreferenceAggregator._options, "reg_eps": number()}
    reg_eps: float

    @torch.inference_mode()  # it makes each of the many small calls cheaper
    def _corrections(self, gramian: Tensor, starts: Tensor) -> Tensor:
        """Return the sum of `w - u` over the rows u of `starts`, where `w @ J` projects `u @ J`.

        That w minimises `w G w` subject to `w ≥ u`.
        """
        trace = float(gramian.trace())
        if trace <= 0:
            return gramian.new_zeros(len(gramian))
        matrix = gramian / trace
        diagonal = matrix.diagonal().add_(self.reg_eps)
        if self.reg_eps > 1e-8 and not torch.linalg.cholesky_ex(matrix)[1].item():
            norms = diagonal.sqrt()
            matrix.div_(norms)
            linear = starts @ matrix
            return minimize_nonnegative(matrix.div_(norms[:, None]), linear).sum(0).div_(norms)
        found = directions(matrix)
        matrix = definite(found.cosines)
        linear = (starts[:, found.rows] * found.norms) @ matrix
        return found.spread(minimize_nonnegative(matrix, linear).sum(0) / found.norms)


class UPGrad(_DualCone):
    """The mean of the rows' projections onto their dual cone, which conflicts with no row.

    From Quinton and Rey, "Jacobian Descent for Multi-Objective Optimization".

    Args:
        pref_vector: The weight of each row's projection, instead of `1 / m`.
        reg_eps: The projections use `G / trace(G) + reg_eps · I`. Rows shorter than about
            `√reg_eps · ‖J‖` lose their protection from conflict; with 0 none does.
    """

    def __init__(self, pref_vector: Vector | None = None, *, reg_eps: float = 1e-4) -> None:
        super().__init__(pref_vector)
        self.reg_eps = reg_eps

    def solve(self, gramian: Tensor) -> Tensor:
        preferences = self._preferences(gramian)
        return preferences + self._corrections(gramian, preferences.diag())


class DualProj(_DualCone):
    """The projection of the mean of the rows onto their dual cone, which conflicts with no row.

    From Lopez-Paz and Ranzato, "Gradient Episodic Memory for Continual Learning".

    Args:
        pref_vector: The weight of each row before the projection, instead of `1 / m`.
        reg_eps: As for `UPGrad`.
    """

    def __init__(self, pref_vector: Vector | None = None, *, reg_eps: float = 1e-4) -> None:
        super().__init__(pref_vector)
        self.reg_eps = reg_eps

    def solve(self, gramian: Tensor) -> Tensor:
        preferences = self._preferences(gramian)
        return preferences + self._corrections(gramian, preferences[None])

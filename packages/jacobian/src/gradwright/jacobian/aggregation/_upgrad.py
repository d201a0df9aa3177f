"""UPGrad and DualProj, which project onto the dual cone of the rows, `{d : J d ≥ 0}`."""

from typing import ClassVar

import torch
from torch import Tensor

from ._base import PreferenceAggregator
from ._cosines import definite, directions
from ._options import Check, Vector, number, optional
from ._quadratic import minimize_nonnegative

# The default addition to the diagonal of the cosines. It is far above a float32 Gramian's noise.
_COSINE_RIDGE = 1e-4


class _DualCone(PreferenceAggregator):
    reg_eps: float | None
    _options: ClassVar[dict[str, Check]] = {
        **PreferenceAggregator._options,
        "reg_eps": optional(number()),
    }

    @torch.inference_mode()  # it makes each of the many small calls cheaper
    def _corrections(self, gramian: Tensor, starts: Tensor) -> Tensor:
        """Return the sum of `w - u` over the rows u of `starts`, where `w @ J` projects `u @ J`.

        That w minimises `w G w` subject to `w ≥ u`.
        """
        trace = float(gramian.trace())
        if trace <= 0:
            return gramian.new_zeros(len(gramian))
        matrix = gramian / trace
        diagonal, ridge = matrix.diagonal(), self.reg_eps
        if ridge is None:  # Each row is regularised in proportion to its own length.
            diagonal.mul_(1 + (ridge := _COSINE_RIDGE))
        else:
            diagonal.add_(ridge)
        if ridge > 1e-8 and not torch.linalg.cholesky_ex(matrix)[1].item():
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
        reg_eps: By default the projections add `1e-4 · I` to the matrix of cosines, which protects
            short rows as well as long ones. Given a number, they use `G / trace(G) + reg_eps · I`
            as TorchJD does, and rows shorter than about `√reg_eps · ‖J‖` lose their protection.
    """

    def __init__(self, pref_vector: Vector | None = None, *, reg_eps: float | None = None) -> None:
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

    def __init__(self, pref_vector: Vector | None = None, *, reg_eps: float | None = None) -> None:
        super().__init__(pref_vector)
        self.reg_eps = reg_eps

    def solve(self, gramian: Tensor) -> Tensor:
        preferences = self._preferences(gramian)
        return preferences + self._corrections(gramian, preferences[None])

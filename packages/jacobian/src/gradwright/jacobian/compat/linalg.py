"""`torchjd.linalg`."""

import abc

import torch
from torch import Tensor

from ..aggregation import DualProj
from ..aggregation._options import number

__all__ = ["DualConeProjector", "Matrix", "PSDMatrix", "QuadprogProjector"]

Matrix = PSDMatrix = Tensor


class DualConeProjector(abc.ABC):
    """The solver that `UPGrad` and `DualProj` take as `projector`."""

    @abc.abstractmethod
    def __call__(self, U: Tensor, G: Tensor) -> Tensor:
        """For each u in `U: [..., m]`, return the `w ≥ u` that minimises `w G w`."""


class QuadprogProjector(DualConeProjector):
    """The native solver, under TorchJD's name. It needs no quadprog.

    Args:
        norm_eps: It has no effect: small gradients are projected like any others.
        reg_eps: As an explicit one of the native `UPGrad`.
    """

    def __init__(self, *, norm_eps: float = 1e-4, reg_eps: float = 1e-4) -> None:
        self.norm_eps, self.reg_eps = norm_eps, reg_eps

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, number()(name, value) if name.endswith("_eps") else value)

    def __call__(self, U: Tensor, G: Tensor) -> Tensor:
        solvers = (DualProj(u, reg_eps=self.reg_eps) for u in U.reshape(-1, len(G)))
        return torch.stack([solver.weights(G) for solver in solvers]).view(U.shape)

"""`torchjd.aggregation`. Each class takes the arguments of the native aggregator of its name."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from .. import aggregation as native
from ..aggregation import Aggregator, ConFIG, GradDrop, TrimmedMean
from ..aggregation._crmogm import Smoothing
from ..aggregation._options import Vector, integer, number
from ._weighted import (
    Forwarding,
    GramianWeightedAggregator,
    Stateful,
    WeightedAggregator,
    Weighting,
)
from .linalg import DualConeProjector, QuadprogProjector

__all__ = [
    "IMTLG",
    "MGDA",
    "PCD",
    "Aggregator",
    "AlignedMTL",
    "AlignedMTLWeighting",
    "CAGrad",
    "CAGradWeighting",
    "CRMOGMWeighting",
    "ConFIG",
    "Constant",
    "ConstantWeighting",
    "DualProj",
    "DualProjWeighting",
    "ExcessMTL",
    "ExcessMTLWeighting",
    "FairGrad",
    "FairGradWeighting",
    "GradDrop",
    "GradVac",
    "GradVacWeighting",
    "GramianWeightedAggregator",
    "IMTLGWeighting",
    "Krum",
    "KrumWeighting",
    "MGDAWeighting",
    "Mean",
    "MeanWeighting",
    "MoDoWeighting",
    "NashMTL",
    "PCDWeighting",
    "PCGrad",
    "PCGradWeighting",
    "Random",
    "RandomWeighting",
    "SDMGradWeighting",
    "Sum",
    "SumWeighting",
    "TrimmedMean",
    "UPGrad",
    "UPGradWeighting",
    "WeightedAggregator",
    "Weighting",
]


class _Adapter(Forwarding, Weighting[Tensor]):
    """The weights of a native aggregator, `method`, as a module that is called on a Gramian."""

    _inner = "method"
    _kind: ClassVar[Callable[..., Any]]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.method = type(self)._kind(*args, **kwargs)

    def forward(self, gramian: Tensor, /) -> Any:
        return self.method.weights(gramian)


class _ByCount(_Adapter):
    """Weights that depend on the number of rows alone, so that J serves as well as its Gramian."""

    def forward(self, matrix: Tensor, /) -> Any:
        self.method.check_rows(len(matrix))
        norms = torch.ones(len(matrix), dtype=torch.float64, device="cpu")
        return self.method.solve_from_norms(norms).to(matrix)


class _Projecting(_Adapter):
    projector: Any

    def __setattr__(self, name: str, value: Any) -> None:
        is_default = name == "projector" and value is None
        super().__setattr__(name, QuadprogProjector() if is_default else value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if self.projector is None:  # As formats 1 and 2 stored the default.
            self.projector = QuadprogProjector(reg_eps=self.method.reg_eps)

    def forward(self, gramian: Tensor, /) -> Any:
        if type(self.projector) is QuadprogProjector:
            self.method.reg_eps = self.projector.reg_eps
            return super().forward(gramian)
        preferences = self.method._preferences(gramian).to(gramian)
        if isinstance(self.method, native.DualProj):
            return self.projector(preferences, gramian)
        return self.projector(preferences.diag(), gramian).sum(0)


class _Resets(Forwarding):
    def reset(self) -> None:
        """Forget all earlier calls."""
        getattr(self, self._inner).reset()


class _FromMatrix(Forwarding, WeightedAggregator):
    _inner = "weighting"
    _kind: ClassVar[type[_Adapter]]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(self._kind(*args, **kwargs))


class _FromGramian(_FromMatrix, GramianWeightedAggregator):
    _inner = "gramian_weighting"


class CRMOGMWeighting(Smoothing, Weighting[Tensor]):
    """The native `CRMOGM`, around any weighting."""

    def __init__(
        self,
        weighting: Weighting[Tensor],
        alpha: float = 0.9,
        initial_weights: Vector | None = None,
    ) -> None:
        super().__init__()
        self.weighting, self.alpha, self.initial_weights = weighting, alpha, initial_weights

    def reset(self) -> None:
        """Forget the average, and reset the inner weighting if it has state."""
        super().reset()
        if isinstance(self.weighting, Stateful):
            self.weighting.reset()

    def forward(self, matrix: Tensor) -> Tensor:
        return self._smooth(self.weighting(matrix))


class AlignedMTLWeighting(_Adapter):
    _kind = native.AlignedMTL


class AlignedMTL(_FromGramian):
    _kind = AlignedMTLWeighting


class CAGradWeighting(_Adapter):
    _kind = native.CAGrad


class CAGrad(_FromGramian):
    _kind = CAGradWeighting


class ConstantWeighting(_ByCount):
    _kind = native.Constant

    @property
    def weights(self) -> Any:
        return self.method.coefficients

    @weights.setter
    def weights(self, values: Vector) -> None:
        self.method.coefficients = values


class Constant(_FromMatrix):
    _kind = ConstantWeighting


class DualProjWeighting(_Projecting):
    _kind = native.DualProj

    def __init__(
        self, pref_vector: Vector | None = None, projector: DualConeProjector | None = None
    ) -> None:
        super().__init__(pref_vector, reg_eps=1e-4)
        self.projector = projector


class DualProj(_FromGramian):
    _kind = DualProjWeighting


class ExcessMTLWeighting(_Resets, _Adapter):
    _kind = native.ExcessMTL

    def forward(self, matrix: Tensor, /) -> Any:
        return self.method.weigh(matrix)


class ExcessMTL(_Resets, _FromMatrix):
    _kind = ExcessMTLWeighting


class FairGradWeighting(_Adapter):
    _kind = native.FairGrad


class FairGrad(_FromGramian):
    _kind = FairGradWeighting


class GradVacWeighting(_Resets, _Adapter):
    _kind = native.GradVac


class GradVac(_Resets, _FromGramian):
    _kind = GradVacWeighting


class IMTLGWeighting(_Adapter):
    _kind = native.IMTLG


class IMTLG(_FromGramian):
    _kind = IMTLGWeighting


class KrumWeighting(_Adapter):
    _kind = native.Krum


class Krum(_FromGramian):
    _kind = KrumWeighting
    discards_rows = True


class MGDAWeighting(_Adapter):
    _kind = native.MGDA

    def __init__(self, epsilon: float = 0.001, max_iters: int = 100) -> None:
        super().__init__(epsilon, max_iters)
        self.epsilon, self.max_iters = epsilon, max_iters

    def __setattr__(self, name: str, value: Any) -> None:
        check = {"epsilon": number(strict=True), "max_iters": integer(1)}.get(name)
        super().__setattr__(name, check(name, value) if check else value)


class MGDA(_FromGramian):
    _kind = MGDAWeighting


class MeanWeighting(_ByCount):
    _kind = native.Mean


class Mean(_FromMatrix):
    _kind = MeanWeighting


class MoDoWeighting(_Resets, _Adapter):
    _kind = native.MoDo


class _NashMTLWeighting(_Resets, _Adapter):
    _kind = native.NashMTL


class NashMTL(_Resets, _FromGramian):
    _kind = _NashMTLWeighting


class PCDWeighting(_Resets, _Adapter):
    _kind = native.PCD


class PCD(_Resets, _FromGramian):
    _kind = PCDWeighting


class PCGradWeighting(_Adapter):
    _kind = native.PCGrad


class PCGrad(_FromGramian):
    _kind = PCGradWeighting


class RandomWeighting(_ByCount):
    _kind = native.Random


class Random(_FromMatrix):
    _kind = RandomWeighting


class SDMGradWeighting(_Resets, _Adapter):
    _kind = native.SDMGrad


class SumWeighting(_ByCount):
    _kind = native.Sum


class Sum(_FromMatrix):
    _kind = SumWeighting


class UPGradWeighting(_Projecting):
    _kind = native.UPGrad

    def __init__(
        self, pref_vector: Vector | None = None, projector: DualConeProjector | None = None
    ) -> None:
        super().__init__(pref_vector, reg_eps=1e-4)
        self.projector = projector


class UPGrad(_FromGramian):
    _kind = UPGradWeighting

"""`torchjd.autojac`."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from .._api import descent
from .._api.jacobians import backward, jac
from .._api.multitask import mtl_backward
from ..aggregation._apply import AnyAggregator
from ._weighted import GramianWeightedAggregator

__all__ = ["backward", "jac", "jac_to_grad", "mtl_backward"]


def jac_to_grad(tensors: Iterable[Tensor], /, aggregator: AnyAggregator, **options: Any) -> Any:
    """As `gradwright.jacobian.jac_to_grad`, whose options it takes."""
    if isinstance(aggregator, GramianWeightedAggregator):
        # It is called on J if its weighting is the caller's own, and TorchJD lets that pass.
        options.pop("optimize_gramian_computation", None)
    return descent.jac_to_grad(tensors, aggregator, **options)

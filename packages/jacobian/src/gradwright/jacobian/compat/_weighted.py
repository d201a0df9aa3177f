"""TorchJD's split of an aggregator into modules, which can be hooked, wrapped and subclassed."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, Generic, TypeVar

from torch import Tensor, nn

from .._linalg.matrix import Jacobian
from .._linalg.precision import at_least_float32, plain_modes
from .._shared import torch_private as private
from ..aggregation._base import Aggregator, check_matrix

_Statistic = TypeVar("_Statistic", bound=Tensor)


class Stateful(abc.ABC):
    """Anything that has `reset()`."""

    @abc.abstractmethod
    def reset(self) -> None:
        """Forget all earlier calls."""

    @classmethod
    def __subclasshook__(cls, other: type) -> Any:
        return (cls is Stateful and hasattr(other, "reset")) or NotImplemented


class Weighting(nn.Module, abc.ABC, Generic[_Statistic]):
    """Maps a Jacobian, or its Gramian, to a weight for each row."""

    @abc.abstractmethod
    def forward(self, statistic: _Statistic, /) -> Tensor:
        """Return the weights, `[m]`."""


class WeightedAggregator(Aggregator):
    """`weighting(J) @ J`."""

    latest_weights: Tensor | None = None

    def __init__(self, weighting: Weighting[Tensor]) -> None:
        super().__init__()
        self.weighting = weighting

    def forward(self, matrix: Tensor) -> Tensor:
        check_matrix(matrix)
        with plain_modes([matrix]):
            self.latest_weights = weights = self.weighting(matrix)
            return Jacobian.of_matrix(matrix).combine(weights, skip_unweighted=self.discards_rows)[
                0
            ]


class _OfGramian(Weighting[Tensor]):
    def __init__(self, weighting: Weighting[Tensor]) -> None:
        super().__init__()
        self.weighting = weighting

    def forward(self, matrix: Tensor, /) -> Any:
        return self.weighting(Jacobian.of_matrix(matrix).gramian(at_least_float32(matrix.dtype)))


class GramianWeightedAggregator(WeightedAggregator):
    """`gramian_weighting(J Jᵀ) @ J`."""

    def __init__(self, gramian_weighting: Weighting[Tensor]) -> None:
        super().__init__(_OfGramian(gramian_weighting))
        self.gramian_weighting = gramian_weighting

    @property
    def weights(self) -> Callable[[Tensor], Tensor] | None:
        """The weighting, which spares a call from forming J; None if the caller's code would run.

        That code expects every module to be called, and in J's own dtype.
        """
        is_plain = all(
            type(module).__module__.startswith("gradwright.")
            and not private.has_forward_hooks(module)
            for module in self.modules()
        )
        return self.gramian_weighting if is_plain else None


class Forwarding(nn.Module):
    """Shows the options of the submodule named `_inner` as its own, to read and to assign."""

    _inner: ClassVar[str]

    def _holder(self, name: str) -> Any:
        inner = dict(self.named_children()).get(self._inner) if not name.startswith("_") else None
        is_submodule = isinstance(getattr(inner, name, None), nn.Module)
        return inner if inner is not None and hasattr(inner, name) and not is_submodule else None

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "weights" or (holder := self._holder(name)) is None:
                raise
            return getattr(holder, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name in vars(self) or hasattr(type(self), name)
        if is_own or (holder := self._holder(name)) is None:
            super().__setattr__(name, value)
        else:
            setattr(holder, name, value)

    def __str__(self) -> str:
        return type(self).__name__

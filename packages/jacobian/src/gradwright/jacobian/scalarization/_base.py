"""What all scalarisers share."""

import abc
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .._linalg.precision import at_least_float32
from ..aggregation._options import Check

Values = Tensor | Iterable[Tensor]
Entries = Tensor | Sequence[float | Tensor]


class Scalarizer(nn.Module, abc.ABC):
    """Maps losses of any shape, or a list of them, to one differentiable number.

    A subclass defines `forward(values)`.
    """

    # The numbers that the repr shows, each with the check that an assignment to it passes.
    _options: ClassVar[dict[str, Check]] = {}

    def __setattr__(self, name: str, value: Any) -> None:
        check = self._options.get(name)
        super().__setattr__(name, check(name, value) if check else value)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)}" for name in self._options)

    @abc.abstractmethod
    def forward(self, values: Values, /) -> Tensor:
        """Return the one number for `values`."""


def stacked(values: Values) -> Tensor:
    if isinstance(values, Mapping):
        raise TypeError(
            "A scalariser knows `values` by position, but they are a dict. Pass a list of them, "
            "in the same order at every step."
        )
    if isinstance(values, Iterable) and not isinstance(values, Tensor):
        values = list(values)
        if values and all(isinstance(value, Tensor) for value in values):
            values = torch.stack(values)
    if not isinstance(values, Tensor):
        raise TypeError(f"`values` must be a tensor or a list of tensors, but is {values!r}.")
    if not values.numel() or not values.is_floating_point():
        raise ValueError(
            f"`values` must hold at least one real floating-point number, but has shape "
            f"{tuple(values.shape)} and is {values.dtype}."
        )
    return values


def fitted(name: str, entries: Entries, values: Tensor) -> Tensor:
    """Return an option that has an entry for each value, on their device. It keeps its history."""
    dtype, device = at_least_float32(values.dtype), values.device
    if isinstance(entries, Sequence) and any(isinstance(entry, Tensor) for entry in entries):
        entries = torch.stack([torch.as_tensor(x, dtype=dtype, device=device) for x in entries])
    tensor = torch.as_tensor(entries, dtype=dtype, device=device)
    if tensor.shape != values.shape:
        raise ValueError(
            f"`values` must have the shape of {name}, {tuple(tensor.shape)}, but has "
            f"{tuple(values.shape)}."
        )
    return tensor

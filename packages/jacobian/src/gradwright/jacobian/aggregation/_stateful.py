"""The base of aggregators that keep a few numbers for each objective."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from ._base import Aggregator


class Remembering(Aggregator):
    """Keeps `_state: [objectives, _width]` in float64 on the CPU. It is in `state_dict()`."""

    _width: ClassVar[int]

    def __init__(self) -> None:
        super().__init__()
        Remembering.reset(self)

    def reset(self) -> None:
        """Forget all earlier calls."""
        self._state = torch.zeros(0, self._width, dtype=torch.float64, device="cpu")
        self._remembered = self._order = ()

    def get_extra_state(self) -> Any:
        return self._state.clone()

    def set_extra_state(self, state: Any) -> None:
        if not isinstance(state, Tensor) or state.shape[1:] != (self._width,):
            raise ValueError(
                f"The state of a {type(self).__name__} must be a matrix of {self._width} columns, "
                f"but is {state!r}."
            )
        self._state = state.detach().to("cpu", torch.float64, copy=True)

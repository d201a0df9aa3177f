"""Noticing a trainable tensor that NumPy code reaches without being passed it."""

import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._shared.undo import interruptible

_WAYS_OUT = ("numpy", "item", "tolist", "detach", "cpu", "__array__", "__float__")


class _Reads(TorchFunctionMode):
    """Notes whether code reads the values of a trainable tensor that it did not make."""

    def __init__(self) -> None:
        super().__init__()
        self.made: set[int] = set()  # an older tensor is alive throughout, so has another id
        self.shape: tuple[int, ...] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        t = args[0] if getattr(func, "__name__", "") in _WAYS_OUT and args else None
        if isinstance(t, Tensor) and t.requires_grad and id(t) not in self.made:
            self.shape = tuple(t.shape)
        result = func(*args, **(kwargs or {}))
        for part in result if isinstance(result, tuple) else (result,):
            if isinstance(part, Tensor) and all(part is not a for a in args):
                self.made.add(id(part))
        return result


def watch_for_closures(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` with a warning for such a tensor, to which no gradient can flow."""

    @interruptible
    def watched(*args: Any, **kwargs: Any) -> Any:
        reads = _Reads()
        with reads:
            result = function(*args, **kwargs)
        if reads.shape is not None:
            warnings.warn(
                f"`{name}` reads a tensor of shape {reads.shape} that requires grad but is not "
                "among its arguments, so that tensor gets no gradient from it. Pass it as an "
                "argument, or detach it outside the function.",
                stacklevel=2,
            )
        return result

    watched.__wrapped__ = function  # type: ignore[attr-defined]
    return watched

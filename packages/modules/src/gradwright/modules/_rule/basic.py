"""The three rules that come with `BackwardModule`."""

from collections.abc import Callable
from typing import Any

from torch import nn

from .base import BackwardModule


class BackwardIdentity(BackwardModule):
    """Hands each cotangent back unchanged, as the gradient of the input in the same position."""

    saves: tuple[str, ...] | None = ()
    linear = True

    def backward(self, *grad_outputs: Any) -> Any:
        return grad_outputs[0] if len(grad_outputs) == 1 else grad_outputs or None


class BackwardFunction(BackwardModule):
    """A rule made of a function `backward_function(*grad_outputs)`.

    Args:
        backward_function: Returns what `BackwardModule.backward` would.
        layer: The layer, if it is known already.
    """

    def __init__(
        self, backward_function: Callable[..., Any], layer: nn.Module | None = None
    ) -> None:
        self.set_backward_function(backward_function)
        super().__init__(layer)

    @property
    def backward_function(self) -> Callable[..., Any]:
        """The function; it can be assigned."""
        return self._backward_function

    @backward_function.setter
    def backward_function(self, function: Callable[..., Any]) -> None:
        self.set_backward_function(function)

    def set_backward_function(self, backward_function: Callable[..., Any]) -> "BackwardFunction":
        """Replace the function, and return the rule."""
        if not callable(backward_function):
            raise TypeError(
                f"`backward_function` must be callable, got {type(backward_function).__name__}"
            )
        self._backward_function = backward_function
        return self

    def backward(self, *grad_outputs: Any, **kwargs: Any) -> Any:
        return self._backward_function(*grad_outputs, **kwargs)

    def _name(self) -> str:
        function = self._backward_function
        return f"{type(self).__name__}({getattr(function, '__name__', type(function).__name__)})"


class BackwardUsingForward(BackwardModule):
    """Runs the forward pass on the cotangents, as a reciprocal device would."""

    saves: tuple[str, ...] | None = ()

    def backward(self, *grad_outputs: Any, **kwargs: Any) -> Any:
        return self._call_impl_forward(*grad_outputs, **kwargs)

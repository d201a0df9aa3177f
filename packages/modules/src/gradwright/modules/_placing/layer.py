"""`Layer`: a module whose backward pass can be set."""

from typing import Any, TypeVar

from torch import nn

from .._rule.base import BackwardModule
from .._rule.mixin import intercept_forward
from .._runtime.backward import PerCall
from .binding import Rule, bind

Self = TypeVar("Self", bound="Layer")


class Layer(nn.Module):
    """A module that runs with a rule in force once it has been given one.

    A parameter for which the rule sets no gradient gets none. To keep true gradients for those,
    use `attach`.

    Attributes:
        inputs: During the rule's `backward`, the arguments of the call being differentiated.
        outputs: During the rule's `backward`, that call's result.
    """

    call_super_init = True
    inputs = PerCall()
    outputs = PerCall()

    _backward_module: BackwardModule | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        intercept_forward(cls)

    @property
    def backward_function(self) -> BackwardModule | None:
        """The rule: the one that was set, else the layer itself if it is a mixin, else None."""
        return self._rule_in_force()

    @backward_function.setter
    def backward_function(self, rule: Rule) -> None:
        self.set_backward_function(rule)

    def set_backward_function(self: Self, backward_class: Rule) -> Self:
        """Set the rule, in place of any earlier one, and return the layer.

        Args:
            backward_class: A `BackwardModule` subclass or instance, or a function of cotangents.
        """
        earlier = self._backward_module
        if backward_class is earlier and earlier is not None:
            return self
        if earlier is not None:
            earlier._unbind()
        try:
            self._backward_module = None if backward_class is self else bind(backward_class, self)
        except BaseException:
            if earlier is not None:
                BackwardModule.set_layer(earlier, self)
            raise
        return self

    def _rule_in_force(self) -> BackwardModule | None:
        if self._backward_module is None and isinstance(self, BackwardModule):
            return self
        return self._backward_module


intercept_forward(Layer)

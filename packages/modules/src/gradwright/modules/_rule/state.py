"""A rule's own parameters and buffers, which its layer lists so that optimisers find them."""

from typing import Any

from torch import Tensor, nn

from .._shared.torch_private import BUFFERS, CHILDREN, PARAMETERS
from .._state.owners import STATE_NAME


class RuleState(nn.Module):
    """Holds a rule's parameters and buffers, as a child of the layer."""

    def forward(self, value: Any) -> Any:
        # A container such as `nn.Sequential` calls each of its children.
        return value


class HoldsState:
    """The part of `BackwardModule` that keeps a `RuleState`."""

    _layer: nn.Module | None
    _state: RuleState | None = None

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Give the rule a parameter, which the layer lists as `backward_rule.<name>`."""
        self._own_state().register_parameter(name, param)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Give the rule a buffer, which the layer lists as `backward_rule.<name>`."""
        self._own_state().register_buffer(name, tensor, persistent)

    def _owns(self, name: str) -> bool:
        state = self._state
        return state is not None and (
            name in getattr(state, PARAMETERS) or name in getattr(state, BUFFERS)
        )

    def _own_state(self) -> RuleState:
        if self._state is None:
            return self._publish(self._layer, RuleState())
        return self._state

    def _publish(self, layer: nn.Module | None, state: RuleState) -> RuleState:
        """List `state` on `layer`, having noted both, so that `_withdraw` can always undo it."""
        if hasattr(layer, STATE_NAME):
            raise ValueError(
                f"rule `{type(self).__name__}` has state, but its `{type(layer).__name__}` "
                f"already has a `{STATE_NAME}`; remove the earlier rule first"
            )
        self._layer, self._state = layer, state
        if layer is not None:
            layer.add_module(STATE_NAME, state)
        return state

    def _withdraw(self) -> None:
        if self._layer is not None and self._state is not None:
            children = getattr(self._layer, CHILDREN)
            if children.get(STATE_NAME) is self._state:
                del children[STATE_NAME]

"""The record of one call of a ruled layer, which its autograd node owns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from .._state.containers import Container, Entry
from .._state.owners import Place

Gradients = Sequence[Tensor | None]

# The derivative that the layer would have without the rule. Given the call's table, some indices
# and a cotangent per output, it returns a gradient per index.
TrueVjp = Callable[[Gradients, list[int], Gradients], Gradients]


class BoundRule(Protocol):
    """What running a call needs of a `BackwardModule`."""

    linear: bool
    needs_true_grad: bool
    _location: str
    _ready_made: bool
    _inputs_alike: bool
    _replaces: tuple[Any, ...]
    _kept: tuple[str, ...]
    _state: Any
    _link: Any

    def get_layer(self) -> nn.Module | None: ...
    def has_forward(self) -> bool: ...
    def _is_attached(self) -> bool: ...
    def _has_jvp(self) -> bool: ...
    def _name(self) -> str: ...
    def _call_impl_forward(self, *args: Any, **kwargs: Any) -> Any: ...
    def _call_impl_backward(self, *grad_outputs: Any) -> Any: ...


@dataclass(eq=False)
class Call:
    """One call, complete when it is made and never changed.

    Its tensors are numbered in one *table*: arguments, then the owners' tensors, then the result.
    For `y = linear(x)` the indices are x 0, weight 1, bias 2 and y 3. The record holds indices and
    templates, so that it keeps no tensor alive that autograd would have freed.
    """

    rule: BoundRule
    layer: Any
    saves: tuple[str, ...]
    traced: bool
    autocast: tuple[str, torch.dtype] | None
    in_scope: Callable[..., Any] | None  # runs a function under the call's rules on functions
    size: int  # of the table
    shapes: Sequence[torch.Size]  # of each tensor before the result
    args: Sequence[Any]  # a template per positional argument
    kwargs: Any  # a template
    inputs: Sequence[Any]  # the arguments that `backward` returns gradients for
    weights: Sequence[int]  # the arguments that are parameters, which a saved tensor may not show
    result: Any  # a template
    edges: Sequence[int]  # the inputs of the node
    outputs: Sequence[int]  # the outputs of the node
    output_specs: Sequence[tuple[torch.Size, torch.dtype, torch.device]]  # if there are several
    defaults: Sequence[int]  # what gets its true gradient unless the rule sets one
    true_vjp: TrueVjp | None
    saved: Sequence[int]  # what goes through `save_for_backward`
    held: Sequence[tuple[int, Tensor, int]]  # index, tensor and version, kept by reference
    values: Sequence[tuple[Place, Any]]  # a template for each thing the owners held
    settings: dict[Any, dict[str, Any]]  # per owner, its numbers and strings
    containers: Sequence[Container]
    inner: list[Entry]  # what forward assigned deeper inside the owners' attributes

    @property
    def op(self) -> str | None:
        """The function, if the rule is on one."""
        return self.layer.op if getattr(self.layer, "_is_operation", False) else None

    def culprit(self) -> str:
        return describe(self.rule, self.layer)

    def table(self, saved: Sequence[Tensor]) -> list[Any]:
        """The table as backward has it: None for each tensor that was not kept."""
        tensors: list[Any] = [None] * self.size
        for index, tensor in zip(self.saved, saved, strict=True):
            tensors[index] = tensor
        for index, tensor, _ in self.held:
            tensors[index] = tensor
        return tensors


def blind_to_twins(rule: BoundRule) -> bool:
    """Whether the layer is known to compute the same if two arguments are one tensor or two."""
    layer = rule.get_layer()
    is_torchs = type(layer).forward is nn.MultiheadAttention.forward if layer is not None else False
    return (is_torchs or getattr(layer, "_is_operation", False)) and not rule.has_forward()


def freed(culprit: str) -> RuntimeError:
    """The error for a backward pass through a call that an earlier pass has let go of."""
    return RuntimeError(
        f"Trying to backward through the graph a second time: what {culprit} kept has been freed. "
        "Specify retain_graph=True in the first pass."
    )


def describe(rule: BoundRule, layer: object) -> str:
    """Name a rule and its layer, for an error message."""
    return f"rule `{rule._name()}` of " + (rule._location or f"layer `{type(layer).__name__}`")


def blame(call: Call, error: Exception) -> None:
    """Add the rule and its layer to the message of an error that came out of the rule."""
    message = error.args[0] if len(error.args) == 1 else None
    if isinstance(message, str) and not isinstance(error, KeyError) and "rule `" not in message:
        where = f"in the backward pass of {call.culprit()}"
        if "through the graph a second time" in message:
            # A second derivative runs the layer's own nodes too. The engine leaves them until after
            # the rule only if one thread numbered all nodes, and a device's thread counts apart.
            where += (
                ". On a GPU, a second derivative can free the layer's graph before the rule takes "
                "its true gradient: give retain_graph=True to the last pass too, or run the "
                "earlier ones under torch.autograd.set_multithreading_enabled(False)"
            )
        error.args = (f"{message} ({where})",)

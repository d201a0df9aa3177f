"""The record of one call of a ruled layer, which its autograd node owns."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor

from ._containers import Container
from ._state import Place

if TYPE_CHECKING:
    from ._rule import BackwardModule

Gradients = Sequence[Tensor | None]


class TrueVjp(Protocol):
    """The derivative that the layer would have without the rule."""

    def __call__(self, tensors: Gradients, slots: list[int], cotangents: Gradients) -> Gradients:
        """One gradient per entry of `slots`, given one cotangent per output."""


class Call:
    """One call. Its tensors are numbered by slot: arguments, then state, then outputs.

    Templates hold a `Slot` in place of each tensor, so that the record keeps no tensor alive
    that autograd would have freed.
    """

    rule: "BackwardModule"
    layer: Any
    saves: tuple[str, ...]
    size: int  # the number of slots
    args: Sequence[Any]  # a template per positional argument
    result: Any  # a template
    shapes: Sequence[torch.Size]  # of each slot before the outputs
    edges: Sequence[int]  # the slots that are inputs of the node
    outputs: Sequence[int]  # the slots that are outputs of the node
    saved: Sequence[int]  # the slots that go through `save_for_backward`

    kwargs: Any = None  # a template
    values: Sequence[tuple[Place, Any]] = ()  # a template for each thing the owners held
    settings: Sequence[tuple[Any, dict[str, Any]]] = ()  # per owner, its numbers and strings
    containers: Sequence[Container] = ()
    held: Sequence[tuple[int, Tensor, int]] = ()  # slot, tensor and version, kept by reference
    defaults: Sequence[int] = ()  # the slots that get their true gradient unless the rule sets one
    blanks: Sequence[tuple[torch.Size, torch.dtype, torch.device]] = ()  # per output, if several
    true_vjp: TrueVjp | None = None
    autocast: tuple[str, torch.dtype] | None = None
    traced = False
    released = False

    def release(self) -> None:
        """Let go of what autograd does not know to free."""
        self.held = self.containers = ()
        self.true_vjp = None
        self.released = True


def freed(call: Call) -> RuntimeError:
    """The error for a backward pass through a call that has been released."""
    return RuntimeError(
        "Trying to backward through the graph a second time: what "
        f"{describe(call.rule, call.layer)} kept has been freed. Specify "
        "retain_graph=True in the first pass."
    )


def describe(rule: Any, layer: object) -> str:
    """Name a rule and its layer, for an error message."""
    return f"rule `{rule._name()}` of layer `{type(layer).__name__}`"

"""Running autograd inside a node, on a graph of its own."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._data.arrays import Group
from .._shared import torch_private as private
from .._shared.graph import walk
from .._shared.ops.correct import correct
from .._shared.undo import Undo, interruptible

T = TypeVar("T")


@interruptible
def recorded(function: Callable[..., T], *args: Any) -> T:
    """Call `function` where it records a graph of its own, even inside a Function's forward.

    Neither autocast nor the saved-tensor hooks of checkpointing reach it. Its backward passes stay
    on this thread, since a device's thread may be the one that waits for it.
    """
    with Undo() as undo:
        private.suspend_callers_settings(undo.later)
        return function(*args)


def gradients(
    output: Tensor,
    inputs: Group,
    wanted: Sequence[bool],
    create_graph: bool,
    cotangent: Tensor | None = None,
    batched: bool = False,
    order: float | None = None,
) -> list[Tensor | None]:
    """Return the gradient for each wanted input, and None where it is zero or not wanted.

    The ops that torch gets wrong are corrected, or raise, up to `order`: by default every order
    that can follow, and with 0 none, for a graph that has been checked.
    """
    chosen = [x for x, flag in zip(inputs, wanted, strict=True) if flag and x is not None]
    if not chosen or not output.requires_grad:
        return [None] * len(inputs)
    order = (math.inf if create_graph else 1) if order is None else order
    with Undo() as undo:
        if order:
            correct(walk([output.grad_fn]), undo, order)
        found = iter(
            torch.autograd.grad(
                output,
                chosen,
                cotangent,
                retain_graph=True,
                create_graph=create_graph,
                allow_unused=True,
                is_grads_batched=batched,
            )
        )
    return [next(found) if flag else None for flag in wanted]

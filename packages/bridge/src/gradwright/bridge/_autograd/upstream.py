"""Telling whether a backward pass would carry a gradient back to what is being differentiated.

A solver with redundant equations has a gradient only up to some vector g. That is harmless if its
inputs cannot move along g, as when one of them is computed from another: g then cancels on its way
back. The nodes are called directly, which runs no hook and frees nothing.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._data.arrays import Group
from .._shared import torch_private as private
from .._shared.graph import hides_op, is_custom


class Condition(NamedTuple):
    """Gradients for a node's operands that must cancel, or else `message` is the error."""

    gradients: Group
    scales: Group  # random ones of the same size, which do not cancel
    message: str


def exceeds_rounding(gradient: Tensor, scale: Tensor, rank: int = 0) -> Tensor:
    """Tell for each index of the first `rank` axes whether a gradient has not cancelled."""
    if not gradient.numel():
        return gradient.new_zeros(gradient.shape[:rank], dtype=torch.bool)
    found, bound = (t.abs()[..., None].flatten(rank).amax(-1) for t in (gradient, scale))
    return ~(found <= max(1e-7, 8 * torch.finfo(found.dtype).eps) * bound)


def require_cancelled(node: Any, condition: Condition) -> None:
    """Raise unless the gradients cancel before they reach a leaf, or code of the user's."""
    pending: dict[Any, dict[int, list[Tensor]]] = {}

    def send(source: Any, gradients: Group, scales: Group) -> bool:
        reached = False
        for (target, slot), *pair in zip(source.next_functions, gradients, scales, strict=False):
            if target is not None and private.backward_will_reach(target):
                reached = True
                if pair[0] is not None and pair[1] is not None:
                    like = private.results_of(target)[slot]
                    sums = pending.setdefault(target, {}).setdefault(slot, [0, 0])  # type: ignore[list-item]
                    for i, t in enumerate(pair):
                        assert t is not None
                        sums[i] = sums[i] + t.sum_to_size(like.shape).to(like.device, like.dtype)
        return reached

    with torch.no_grad():
        send(node, condition.gradients, condition.scales)
        while pending:
            node = max(
                pending, key=lambda n: private.sequence_number(n) if n.next_functions else -1
            )
            slots = pending.pop(node)
            if not any(private.anywhere(exceeds_rounding(g, s)) for g, s in slots.values()):
                continue
            if not node.next_functions or is_custom(node) or hides_op(node):
                raise RuntimeError(condition.message)
            count = len(private.results_of(node))
            cotangents = [
                [slots[k][i] if k in slots else None for k in range(count)] for i in (0, 1)
            ]
            if not send(node, *(private.apply_node(node, *group) for group in cotangents)):
                raise RuntimeError(condition.message)

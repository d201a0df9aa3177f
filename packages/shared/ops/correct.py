"""Making a backward pass right where the table says that torch's is not."""

import math
from collections.abc import Iterable
from functools import cache, partial
from typing import Any

import torch
from torch.autograd.graph import Node

from .. import torch_private as private
from ..graph import hides_op, notes_on, op_name
from ..undo import Undo
from .formulas import Backward, Gradients
from .table import OPS, Op

_CORRECTED = "gradwright.corrected"


def may_be_wrong(node_name: str, order: float = math.inf) -> bool:
    """Whether `correct` has anything to do for nodes of this name."""
    row = OPS.get(node_name)
    return node_name.endswith("CopySlices") or (row is not None and row.right_to < order)


def correct(nodes: Iterable[Node], undo: Undo, order: float = math.inf) -> None:
    """Until `undo` ends, make the passes through `nodes` right up to `order`, or raise.

    A hook replaces the gradients of each faulty node by the same numbers computed with plain ops.
    That matters only in a pass with `create_graph`, whose result any later pass can then
    differentiate. Saved tensors are read now, as a checkpoint lets a pass read each only once.

    Args:
        nodes: The nodes that the pass will run.
        undo: Removes the hooks.
        order: The highest derivative of these nodes that will be taken: 1 for a pass without
            `create_graph`, and the default if there is no telling.

    Raises:
        RuntimeError: For an op that is wrong at `order` or below, and has no plain formula.
    """
    for node in nodes:
        if hides_op(node):
            watch = _HiddenOp(order)
            undo.hook(node.register_prehook, watch.start)
            undo.hook(node.register_hook, watch.stop)
            continue
        if node.name().endswith("WarnNotImplemented"):
            raise RuntimeError(
                "an op from an extension has no autograd formula, and torch would take its result "
                "for a constant. Give it one with torch.library.register_autograd, or detach it."
            )
        row = OPS.get(type(node).__name__)
        if row is None or row.right_to >= order or _CORRECTED in notes_on(node):
            continue
        saved = cache(partial(private.saved, node, default=None))
        with private.without_overrides():
            if not row.where(saved):
                continue
            if row.formula is None:
                raise RuntimeError(f"{_what_is_wrong(node.name(), row)}: {row.remedy}.")
            if row.at_first(saved):  # This hook stays, since any later pass needs it too.
                node.register_hook(partial(_replace_gradients, row.formula(saved), True))
                notes_on(node)[_CORRECTED] = True
            elif order > 1:
                undo.hook(
                    node.register_hook, partial(_replace_gradients, row.formula(saved), False)
                )


def _what_is_wrong(node_name: str, row: Op) -> str:
    which = {0: "derivative", 1: "second derivative", 2: "third derivative"}[int(row.right_to)]
    return f"torch's {which} of `{op_name(node_name)}` is wrong"


def _replace_gradients(
    backward: Backward, at_first: bool, gradients: Gradients, cotangents: Gradients
) -> Gradients:
    unused = all(g is None for g in gradients) or all(c is None for c in cotangents)
    if unused or not (at_first or torch.is_grad_enabled()):
        return gradients
    with private.without_overrides():
        with torch.enable_grad():
            plain = dict(enumerate(backward(cotangents)))
        return tuple(
            None
            if old is None or (new := plain.get(i)) is None
            else new.to(old.dtype, copy=at_first)
            for i, old in enumerate(gradients)
        )


class _HiddenOp(private.NodeDispatchMode):
    """Looks for the table's signs in the backward of an op in place on a view."""

    def __init__(self, order: float) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._rows = {name: row for name, row in OPS.items() if row.sign and row.right_to < order}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with private.without_overrides():
            result = func(*args, **(kwargs or {}))
            for name, row in self._rows.items():
                if row.sign is not None and row.sign(func.__name__, args, result):
                    raise RuntimeError(
                        f"{_what_is_wrong(name, row)} at these values, and cannot be corrected "
                        "where the op works in place on a view. Do it out of place, and assign "
                        "the result."
                    )
        return result

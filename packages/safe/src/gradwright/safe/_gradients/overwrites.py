"""Refuse a gradient through an entry that one op wrote several times.

One of the values stays there, and torch does not say which. Its backward serves them all.
"""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import Node

from .._shared import torch_private as private
from .._shared.graph import op_name
from .._shared.ops.formulas import Gradients
from .._shared.undo import Undo

# The second operand of each of these nodes holds the values.
WRITES = frozenset(
    f"{op}Backward0" for op in ("IndexPut", "IndexPutImpl", "IndexCopy", "Scatter", "Put")
)


def refuse_overwrites(nodes: Iterable[Node], undo: Undo) -> None:
    """Until `undo` ends, have those of `nodes` that write by index check their cotangents."""
    for node in nodes:
        if type(node).__name__ not in WRITES or node.next_functions[1][0] is None:
            continue
        with private.without_overrides(), torch.no_grad():
            written = None if private.saved(node, "accumulate", default=False) else _written(node)
            if written is not None and private.anywhere(repeats := written.diff() == 0):
                undo.hook(node.register_hook, partial(_check, node, written[1:], repeats))


def _written(node: Node) -> Tensor | None:
    """The flat positions that the values went to, in order. The backward picks them out."""
    like = private.results_of(node)[0]
    entries = torch.arange(torch.Size(like.shape).numel(), device=like.device).view(like.shape)
    base, place = int(2 / torch.finfo(like.dtype).eps), 1  # The dtype holds a digit exactly.
    written = None
    while (place == 1 or place < entries.numel()) and not entries.is_meta:
        picked = private.apply_node(node, (entries // place % base).to(like.dtype))[1]
        if picked is None:
            return None
        digits = picked.real.long().flatten() * place
        written, place = digits if written is None else written + digits, place * base
    return None if written is None else written.sort().values


def _check(
    node: Node, written: Tensor, repeats: Tensor, gradients: Gradients, cotangents: Gradients
) -> None:
    """An entry that nothing reads, such as one for padding, may be written any number of times."""
    if gradients[1] is None or cotangents[0] is None:
        return
    with private.without_overrides():
        if private.anywhere(repeats & (cotangents[0].reshape(-1)[written] != 0)):
            raise RuntimeError(
                f"torch's derivative of `{op_name(node)}` is wrong where an index repeats: it "
                "counts the values that were overwritten. Write each entry once, or accumulate."
            )

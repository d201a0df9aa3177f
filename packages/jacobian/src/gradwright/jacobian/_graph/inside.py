"""What a compiled piece of `jacobian.compile` tells of the ops inside its one node."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from .._shared import dynamo_private
from .._shared import torch_private as private
from .._shared.graph import edge_of, notes_on
from .._shared.nests import leaves

_NOTE = "gradwright.inside"


class _Like(NamedTuple):
    """A tensor argument. `first` is the position of the first argument that is the same tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    first: int


class Inside(NamedTuple):
    """One call of a piece, without its data. All of its ops are torch's, and in the table of ops.

    Attributes:
        function: The ops, uncompiled.
        autocast: The kind of device and the dtype, for each autocast that was on.
        outputs: Outputs of the node, each with its place among the function's results.
        slots: For each edge of the node, the position of that argument.
    """

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    autocast: tuple[tuple[str, torch.dtype], ...]
    outputs: tuple[tuple[int, int], ...]
    slots: tuple[int | None, ...]

    def rerun(self) -> tuple[dict[int, Tensor], dict[int, Tensor]]:
        """Record the ops on tensors without memory. Return the outputs, and a leaf by slot."""
        with dynamo_private.on_fake_tensors(self.autocast):
            starts: dict[int, Tensor] = {}
            given: list[Any] = []
            for at, like in enumerate(self.arguments):
                if not isinstance(like, _Like):
                    given.append(like)
                elif like.first < at:
                    given.append(given[like.first])
                else:
                    start = torch.empty_strided(*like[:2], dtype=like.dtype, device=like.device)
                    starts[at] = start.requires_grad_(like.requires_grad)
                    # The table takes a leaf for a weight, and these are activations.
                    given.append(start.neg() if like.requires_grad else start)
            results = list(leaves(self.function(*given)))
        by_slot = {slot: starts[at] for slot, at in enumerate(self.slots) if at is not None}
        return {output: results[at] for output, at in self.outputs}, by_slot


def note_call(function: Callable[..., Any], arguments: Sequence[Any], results: Any) -> None:
    """Leave an `Inside` on the node of a compiled call, if the node is just what was expected."""
    made = [(at, y) for at, y in enumerate(leaves(results)) if getattr(y, "grad_fn", None)]
    if not made or not private.is_compiled(node := made[0][1].grad_fn):
        return
    outputs = {y.output_nr: at for at, y in made}
    if any(y.grad_fn is not node for _, y in made):
        return
    positions: dict[Any, int] = {(None, 0): -1}
    described, kinds = list(arguments), set()
    for at, x in enumerate(arguments):
        if isinstance(x, Tensor):
            first = positions.setdefault(edge_of(x) or id(x), at)
            described[at] = _Like(x.shape, x.stride(), x.dtype, x.device, x.requires_grad, first)
            kinds.add(x.device.type)
    edges = node.next_functions
    if not all(edge in positions for edge in edges):
        return
    kinds = kinds if private.in_any_autocast() else set()
    notes_on(node)[_NOTE] = Inside(
        function,
        tuple(described),
        tuple((k, torch.get_autocast_dtype(k)) for k in kinds if torch.is_autocast_enabled(k)),
        tuple(outputs.items()),
        tuple(None if edge[0] is None else positions[edge] for edge in edges),
    )


def inside_of(node: Node) -> Inside | None:
    inside: Inside | None = notes_on(node).get(_NOTE)
    return inside

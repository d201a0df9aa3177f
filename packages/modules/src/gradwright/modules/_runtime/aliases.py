"""Notice where a ruled module's result should have shared memory with another tensor.

A rule needs a graph node of its own, so a ruled `nn.Flatten` returns a copy. If one of the two is
changed in place, plain torch would have changed both, so reading the other is then an error. No
mode sees a module's ops, so the graph must tell.
"""

import math
import threading
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

from .._shared import torch_private as private
from .reach import call_of

# Where a tensor stands in the graph, without keeping that alive: a node's number and its output.
Position = tuple[int, int]


def _position(tensor: Tensor) -> Position | None:
    node = tensor.grad_fn
    return None if node is None else (private.sequence_number(node), tensor.output_nr)


class _Side:
    def __init__(self, tensor: Tensor) -> None:
        base = private.base_of(tensor)
        self.positions = {_position(t) for t in (tensor, base) if t is not None}
        with private.outside_transforms():
            self._counter = private.layers_of(tensor)[-1].detach()  # shares the count of changes,
            self._counter.data = self._counter.new_empty(0)  # and now nothing else
        self.forget_changes()

    def forget_changes(self) -> None:
        self._version = private.version_of(self._counter)

    def has_changed(self) -> bool:
        return private.version_of(self._counter) != self._version


class LostAlias:
    """Two tensors with a graph that would share memory, but for the rule `culprit`."""

    def __init__(self, culprit: str, source: Tensor, copy: Tensor) -> None:
        self.culprit, self.sides = culprit, (_Side(source), _Side(copy))
        self.made, self.thread = private.next_sequence_number() - 1, threading.get_ident()
        self._sent: list[Tensor] = []  # by the rule, in the running pass
        nodes: list[Any] = [source.grad_fn, copy.grad_fn]
        for node, tensor, other in zip(nodes, (source, copy), self.sides[::-1], strict=True):
            node.register_prehook(partial(self._check_gradient, tensor.output_nr, other))
        ruled = nodes[1] if call_of(nodes[1]) else nodes[1].next_functions[0][0]  # past a clone
        ruled.register_hook(self._note_sent)

    def has_changed(self) -> bool:
        return any(side.has_changed() for side in self.sides)

    def check(self, nodes: Iterable[Node], results: Sequence[Tensor]) -> None:
        """Raise if one of `nodes`, or the caller who gets `results`, reads a stale value."""
        reads: list[tuple[Position | None, float]] = [(_position(y), math.inf) for y in results]
        for node in nodes:
            for child, at in node.next_functions:
                if child is not None:
                    reads.append(
                        ((private.sequence_number(child), at), private.sequence_number(node))
                    )
        last = [
            max([self.made, *(when for at, when in reads if at and at in side.positions)])
            for side in self.sides
        ]
        for side, own, other in zip(self.sides, last, last[::-1], strict=True):
            # A change in place is the last op to read the old value.
            if side.has_changed() and other > own:
                raise self._error()
            side.forget_changes()

    def _note_sent(self, gradients: Sequence[Tensor | None], _: Any) -> None:
        if self.sides[1].has_changed():
            self._sent = [gradient for gradient in gradients if gradient is not None]

    def _check_gradient(self, output: int, other: _Side, cotangents: Sequence[Any]) -> None:
        """Where nobody had the graph to `check`, any other reader may have come too late."""
        sent, self._sent, arrived = self._sent, [], cotangents[output]
        if other.has_changed() and arrived is not None and not any(arrived is g for g in sent):
            raise self._error()

    def _error(self) -> RuntimeError:
        return RuntimeError(
            f"under {self.culprit}, the layer returns a copy where it would share memory, and the "
            "model changes one of the two in place and reads the other; change it out of place, or "
            "leave this layer without a rule"
        )

"""Keeping our backward passes out of the `.grad` of tensors that called `retain_grad()`.

Every pass adds to such a `.grad`, and a node does not lead back to its tensor. So once a graph is
known or suspected to retain one, the tensors are looked for among the objects that the garbage
collector tracks. A full search takes tens of milliseconds. It is needed only if a collection may
have aged a tensor since the last search; otherwise the young generations are enough.
"""

import gc
import weakref
from collections.abc import Callable
from itertools import chain
from typing import Any

from torch import Tensor

from .. import _torch_private as private


class _NonLeafTensors:
    def __init__(self) -> None:
        self._known: list[weakref.ref[Tensor]] = []
        self.promotions = -1

    def scan(self) -> list[Tensor]:
        objects = _young_tensors() if self.promotions == _promotions() else None
        if objects is None or self.promotions != _promotions():
            classes = [Tensor]
            for known in classes:
                classes += known.__subclasses__()
            objects = gc.get_referrers(*classes)  # an instance refers to its class
        objects += [ref() for ref in self._known]
        found = {id(t): t for t in objects if issubclass(type(t), Tensor) and not t.is_leaf}
        self._known = [weakref.ref(tensor) for tensor in found.values()]
        return list(found.values())


def _promotions() -> int:
    """Count the collections that have moved objects to the oldest generation."""
    return sum(generation["collections"] for generation in gc.get_stats()[1:])


def _young_tensors() -> list[Any] | None:
    # One call into C: no other thread runs while this one holds tuples it may still be building.
    young = chain.from_iterable(map(gc.get_objects, (0, 1)))
    try:
        return list(filter(Tensor.__instancecheck__, young))
    except Exception:  # a proxy that cannot tell its class
        return None


_non_leaves = _NonLeafTensors()


class RetainedGrads:
    """The guard for one graph.

    Attributes:
        expected: Whether the graph retains any `.grad`; None while that is not known.
    """

    def __init__(self, find: Callable[[Tensor], object]) -> None:
        self.expected: bool | None = None
        self._find = find
        self._before: list[tuple[Tensor, Tensor | None]] | None = None

    def protect(self) -> bool:
        """Note each retained `.grad`, before a pass adds to it, and tell whether there is any."""
        if self.expected is not False and self._before is None:
            with private.plain_tensor_calls():
                found = [t for t in _non_leaves.scan() if t.retains_grad and self._find(t)]
                self._before = [(tensor, tensor.grad) for tensor in found]
            self.expected = bool(found)
        return bool(self.expected)

    def restore(self) -> None:
        if self._before is not None:
            for tensor, grad in self._before:
                tensor.grad = grad
            self._before = None
            _non_leaves.promotions = _promotions()

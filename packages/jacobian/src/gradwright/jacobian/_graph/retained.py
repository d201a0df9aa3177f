"""Keeping our backward passes out of the `.grad` of tensors that called `retain_grad()`.

Every pass adds to such a `.grad`, and the graph does not say which tensors asked for that. They
can only be found among the objects that the garbage collector tracks. Searching all of those takes
tens of milliseconds, so that is done only when a collection may have aged a tensor that was made
since the last call. Otherwise the young generations and the tensors seen before are enough.
"""

import contextlib
import gc
import weakref
from collections.abc import Container, Iterator
from itertools import chain
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

from .. import _torch_private as private


class _NonLeafTensors:
    def __init__(self) -> None:
        self._known: list[weakref.ref[Tensor]] = []
        self.promotions = -1

    def scan(self) -> list[Tensor]:
        objects = _young_tensors() if self.promotions == _promotions() else None
        if objects is None or self.promotions != _promotions():
            objects = gc.get_referrers(Tensor)  # an instance refers to its class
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


@contextlib.contextmanager
def retained_grads_untouched(nodes: Container[Node]) -> Iterator[bool]:
    """On exit, put back the `.grad` of each tensor of `nodes`. Yields whether any retains one."""
    with private.plain_tensor_calls():
        retaining = [t for t in _non_leaves.scan() if t.retains_grad and t.grad_fn in nodes]
    before = [tensor.grad for tensor in retaining]
    try:
        yield bool(retaining)
    finally:
        for tensor, grad in zip(retaining, before, strict=True):
            tensor.grad = grad
        _non_leaves.promotions = _promotions()

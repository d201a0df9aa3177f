"""Keeping our backward passes out of the `.grad` of tensors that called `retain_grad()`.

Every pass adds to such a `.grad`, and the graph does not say which tensors asked for that. They
can only be found among the objects that the garbage collector tracks.
"""

import contextlib
import gc
import weakref
from collections.abc import Container, Iterable, Iterator
from itertools import chain, compress, tee

from torch import Tensor
from torch.autograd.graph import Node

from . import _torch_private as private


class _NonLeafTensors:
    """Lists the live non-leaf tensors, looking only at young objects when that is enough."""

    def __init__(self) -> None:
        self._known: list[weakref.ref[Tensor]] = []
        self._promotions = -1

    def scan(self) -> list[Tensor]:
        promotions = _promotions()
        tensors = _tensors_in((0, 1)) if promotions == self._promotions else []
        if promotions != self._promotions or promotions != _promotions():
            tensors = _tensors_in((None,))
        tensors += [tensor for ref in self._known if (tensor := ref()) is not None]
        found = {id(tensor): tensor for tensor in tensors if not tensor.is_leaf}
        self._known = [weakref.ref(tensor) for tensor in found.values()]
        self._promotions = promotions
        return list(found.values())


def _promotions() -> int:
    """Count the collections that have moved objects to the oldest generation."""
    return sum(generation["collections"] for generation in gc.get_stats()[1:])


def _tensors_in(generations: Iterable[int | None]) -> list[Tensor]:
    # All in C: no other thread runs while this one holds objects that it may still be building.
    objects, same = tee(chain.from_iterable(map(gc.get_objects, generations)))
    return list(compress(objects, map(Tensor.__subclasscheck__, map(type, same))))


_non_leaves = _NonLeafTensors()


@contextlib.contextmanager
def retained_grads_untouched(nodes: Container[Node]) -> Iterator[None]:
    """On exit, put back the `.grad` of each tensor that one of `nodes` produced."""
    with private.plain_tensor_calls():
        retaining = [t for t in _non_leaves.scan() if t.retains_grad and t.grad_fn in nodes]
    before = [tensor.grad for tensor in retaining]
    try:
        yield
    finally:
        for tensor, grad in zip(retaining, before, strict=True):
            tensor.grad = grad

"""Let a rule's nested backward passes use what a checkpoint has recomputed for the outer pass.

torch recomputes a region for each pass that reads from it, and hands each tensor out once.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from .._shared import torch_private as private


class SharedReads:
    """Stands between one ruled call's own graph and the checkpoint around it."""

    def __init__(self) -> None:
        self._pack, self._unpack = private.saved_tensor_hooks()
        self._outer_pass: Any = None
        self._kept: dict[int, Tensor] = {}  # while the rule runs, which may read a tensor twice
        self._reads: Counter[tuple[Any, int]] = Counter()

    def saving(self) -> saved_tensors_hooks:
        """The context for the layer's forward pass."""
        return saved_tensors_hooks(self._pack, self._read)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """The context for the rule's backward."""
        try:
            self._outer_pass = private.recomputation_key()
            yield
        finally:
            self._outer_pass = None
            self._kept.clear()

    def _read(self, packed: Any) -> Tensor:
        if id(packed) in self._kept:
            return self._kept[id(packed)]
        in_rule = self._outer_pass is not None
        key = self._outer_pass if in_rule else private.recomputation_key()
        if key is not None:
            # A second derivative runs the layer's nodes as well as the rule. All such repeated
            # reads, of every layer in the region, share one more recomputation.
            earlier = self._reads[key, id(packed)]
            self._reads[key, id(packed)] += 1
            key = (key, earlier) if earlier else key
        with private.recomputing_under(key):
            tensor: Tensor = self._unpack(packed)
        if in_rule:
            self._kept[id(packed)] = tensor
        return tensor

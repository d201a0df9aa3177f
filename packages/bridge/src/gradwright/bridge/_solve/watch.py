"""Evaluating the user's torch code so that its graph can be trusted."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

from .._data.arrays import inexact, widened
from .._shared import nests
from .._shared import torch_private as private
from .._shared.nests import is_tensor
from .unfused import UNFUSED

# In single precision these may run in TF32, whose three digits make an exact root look wrong.
_PRODUCTS = ("mm", "mv", "matmul", "linear", "conv", "einsum", "tensordot", "attention")


class Watch(TorchFunctionMode):
    """Stands between a residual and torch.

    It writes out the fused ops of `unfused.py`, and with `widen` it lets constants of lower
    precision meet doubles. Enter it only inside `recorded`, which removes it whatever happens.
    """

    def __init__(self, widen: bool) -> None:
        super().__init__()
        self.widen = widen
        self.widened = False  # whether the code held such a constant
        self.differentiates = False  # whether the code calls autograd itself
        self._transformed: dict[int, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, narrow = kwargs or {}, False
        for t in _tensors((*args, *kwargs.values())):
            if inexact(t.dtype):
                narrow = narrow or t.dtype not in (torch.float64, torch.complex128)
                if private.is_tracked_by_transform(t):
                    self._transformed[id(t)] = t
        if func is torch.autograd.grad:
            self.differentiates = True
        name, func = getattr(func, "__name__", ""), UNFUSED.get(func, func)
        if not (narrow and self.widen) or (name.endswith("_") and not name.endswith("__")):
            return func(*args, **kwargs)
        if not any(product in name for product in _PRODUCTS):
            try:
                return func(*args, **kwargs)
            except RuntimeError:  # most likely an op that refuses mixed precisions
                if name.startswith(("__i", "__set")):  # it would write to a copy
                    raise
        self.widened = True
        args, kwargs = nests.map_leaves(_widen, (args, kwargs))
        return func(*args, **kwargs)

    def transformed(self) -> list[Tensor]:
        """Return the tensors of running `torch.func` transforms that the code used.

        Inside a node they look like constants. Transforms that the code began have ended by now.
        """
        return [t for t in self._transformed.values() if private.is_tracked_by_transform(t)]


def _tensors(arguments: Sequence[Any]) -> Iterator[Tensor]:
    for argument in arguments:
        if isinstance(argument, Tensor):
            yield argument
        elif isinstance(argument, (tuple, list)):
            yield from _tensors(argument)


def _widen(leaf: Any) -> Any:
    return leaf.to(widened(leaf.dtype)) if is_tensor(leaf) else leaf


def depends_on_others(result: Tensor, nodes: Sequence[Any], own: Sequence[Tensor]) -> bool:
    """Tell whether a result has a tangent, or its `nodes` reach a leaf other than `own`."""
    if private.in_forward_mode() and forward_ad.unpack_dual(result).tangent is not None:
        return True
    ids = {id(t) for t in own}
    return any(hasattr(node, "variable") and id(node.variable) not in ids for node in nodes)

"""Finding differentiated tensors that a function uses without being passed them."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

from .. import _torch_private as private
from .._data import trees
from .._data.arrays import inexact, is_tensor


def depends_on_others(result: Tensor, own: Sequence[Tensor]) -> bool:
    """Tell whether a result has a tangent, or a graph that reaches a leaf other than `own`."""
    if private.forward_mode_active() and forward_ad.unpack_dual(result).tangent is not None:
        return True
    stack: list[Any] = [result.grad_fn]
    seen: set[Any] = {None}
    while stack:
        if (node := stack.pop()) not in seen:
            seen.add(node)
            if hasattr(node, "variable") and all(node.variable is not t for t in own):
                return True
            stack.extend(child for child, _ in node.next_functions)
    return False


class TransformedTensors(TorchFunctionMode):
    """Collects the tensors of `torch.func` transforms, which inside a node look like constants."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: dict[int, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in trees.flatten((args, kwargs), is_tensor)[0]:
            if private.is_tracked_by_transform(tensor) and inexact(tensor.dtype):
                self.seen[id(tensor)] = tensor
        return func(*args, **(kwargs or {}))

    def still_tracked(self) -> list[Tensor]:
        """Leave out those of transforms that the function itself began and ended."""
        return [t for t in self.seen.values() if private.is_tracked_by_transform(t)]

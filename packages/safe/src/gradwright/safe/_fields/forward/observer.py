"""What a function does that its graph will not show."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._gradients.stored import is_tracked
from ..._gradients.symmetry import SYMMETRIC_FUNCTIONS, refuse_asymmetry
from ..._graph import depends_on
from ..._shared.graph import edge_of
from ..._shared.nests import leaves
from ..._shared.ops.table import DETACHED
from ..._shared.torch_private import layers_of

# These take tensors for Python numbers: as their ends, or in a list.
_RANGES = (torch.linspace, torch.logspace)
_FROM_LISTS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
# Python calls these unasked, as in `math.sin(tensor)`.
_TO_NUMBER = (Tensor.__float__, Tensor.__complex__)


class Observer(TorchFunctionMode):
    """Watches the torch calls of a function of `points`.

    Attributes:
        ran_without_graph: Whether grad mode was off for any of them.
        needs_whole_passes: Whether something expects each backward pass to go all the way.
        mutes_hooks: While this is set, the tensor hooks that the function registered do nothing.
    """

    def __init__(self, points: Tensor) -> None:
        super().__init__()
        self._start = edge_of(points)
        self.ran_without_graph = self.needs_whole_passes = self.mutes_hooks = False

    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        if not torch.is_grad_enabled():
            self.ran_without_graph = True
        elif self._detaches(func, [*args, *kwargs.values()]):
            raise RuntimeError(
                f"torch has no derivative of `{func.__name__}`, and takes its result for a "
                "constant. Write it in plain ops, or give it a backward in a custom Function."
            )
        elif func in _TO_NUMBER and self._varies(args):
            raise RuntimeError(
                "`f` turns a tensor that depends on `x` into a Python number, by `float()` or a "
                "function of `math`, and its derivatives would be lost. Use torch's function, such "
                "as `torch.sin`. To log a value, or to take it for a constant, call `.item()`."
            )
        elif func in SYMMETRIC_FUNCTIONS:
            matrix = next(t for t in leaves([args, kwargs]) if isinstance(t, Tensor))
            if self._varies([matrix]):
                refuse_asymmetry(matrix, SYMMETRIC_FUNCTIONS[func])
        if func is Tensor.register_hook:
            args = args[0], self._mutable(args[1])
        self.needs_whole_passes |= func is Tensor.retain_grad
        return func(*args, **kwargs)

    def _detaches(self, func: Any, operands: list[Any]) -> bool:
        if func in DETACHED:
            return any(map(is_tracked, leaves(operands)))
        if func in _FROM_LISTS:
            operands = [operand for operand in operands if not isinstance(operand, Tensor)]
        elif func not in _RANGES:
            return False
        return self._varies(operands)

    def _varies(self, operands: Sequence[Any]) -> bool:
        """Whether a tensor among `operands` depends on the points."""
        tensors = filter(is_tracked, leaves(operands))
        return any(depends_on(layer, self._start) for t in tensors for layer in layers_of(t))

    def _mutable(self, hook: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
        home = getattr(getattr(hook, "func", hook), "__module__", None) or ""
        if home.startswith("torch.distributed."):  # It fetches sharded weights, and frees them.
            self.needs_whole_passes = True
            return hook
        return lambda gradient: None if self.mutes_hooks else hook(gradient)

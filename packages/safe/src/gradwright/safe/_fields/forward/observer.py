"""What a function does that its graph will not show."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._shared.nests import leaves
from ..._shared.ops.table import DETACHED


class Observer(TorchFunctionMode):
    """Watches the torch calls of a function.

    Attributes:
        ran_without_graph: Whether grad mode was off for any of them.
        needs_whole_passes: Whether something expects each backward pass to go all the way.
        mutes_hooks: While this is set, the tensor hooks that the function registered do nothing.
    """

    def __init__(self) -> None:
        super().__init__()
        self.ran_without_graph = self.needs_whole_passes = self.mutes_hooks = False

    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        if not torch.is_grad_enabled():
            self.ran_without_graph = True
        elif func in DETACHED and any(
            getattr(operand, "requires_grad", False) for operand in leaves([args, kwargs])
        ):
            raise RuntimeError(
                f"torch has no derivative of `{func.__name__}`, and takes its result for a "
                "constant. Write it in plain ops, or give it a backward in a custom Function."
            )
        if func is Tensor.register_hook:
            args = args[0], self._mutable(args[1])
        self.needs_whole_passes |= func is Tensor.retain_grad
        return func(*args, **kwargs)

    def _mutable(self, hook: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
        home = getattr(getattr(hook, "func", hook), "__module__", None) or ""
        if home.startswith("torch.distributed."):  # It fetches sharded weights, and frees them.
            self.needs_whole_passes = True
            return hook
        return lambda gradient: None if self.mutes_hooks else hook(gradient)

"""Every private torch name this package uses. `tests/bridge/test_torch_private.py` pins them."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import fake_tensor
from torch.autograd import forward_ad

transforms_active = torch._C._are_functorch_transforms_active
is_legacy_batched = torch._C._functorch.is_legacy_batchedtensor
will_execute = torch._C._will_engine_execute_node
is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor
is_fake = fake_tensor.is_fake
# Not None while torch.compile intercepts Python frames, as it still does after a graph break.
frame_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback


def is_tracked_by_transform(tensor: Tensor) -> bool:
    """Tell whether a tensor belongs to a `func.grad` or `func.jvp` that is still running."""
    functorch: Any = torch._C._functorch
    tracked = functorch.is_gradtrackingtensor(tensor)
    return bool(tracked and not functorch.is_dead_tensor_wrapper(tensor))


def forward_mode_active() -> bool:
    return forward_ad._current_level >= 0


def enable_forward_mode() -> AbstractContextManager[Any]:
    return forward_ad._set_fwd_grad_enabled(True)


def bare_apply(function: type[torch.autograd.Function]) -> Any:
    """Return `function.apply` without its Python layer, which only serves `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def graph_break(reason: str) -> None:
    torch._dynamo.graph_break(msg=reason)


def innermost_legacy_batch(tensor: Tensor) -> tuple[int, int]:
    """Return the level and size of the innermost batch that `is_grads_batched` put on a tensor.

    torch does not expose the level, and its counter does not reach the engine's device threads.
    But removing a level that the tensor has ignores the size asked for, which gives it away.
    """
    level = size = 0
    while is_legacy_batched(tensor):
        level += 1
        removed = remove_legacy_batch(tensor, level, 1)
        if removed.shape == remove_legacy_batch(tensor, level, 2).shape:
            tensor, size = removed, removed.shape[0]
    return level, size


def remove_legacy_batch(tensor: Tensor, level: int, size: int) -> Tensor:
    """Make the batch a leading axis; a tensor without that level is expanded to `size`."""
    return torch._remove_batch_dim(tensor, level, size, 0)


def add_legacy_batch(tensor: Tensor, level: int) -> Tensor:
    return torch._add_batch_dim(tensor, 0, level)

"""Every private torch name this package uses. `tests/bridge/test_torch_private.py` pins them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._functorch import pyfunctorch
from torch._subclasses import fake_tensor
from torch.autograd import forward_ad

T = TypeVar("T")

weight_norm = torch._weight_norm
sparse_mm = torch._C._sparse._sparse_mm  # type: ignore[attr-defined]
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


def needs_grad(tensor: Tensor) -> bool:
    """Return `requires_grad`, which under vmap is false of a tensor that needs one."""
    functorch: Any = torch._C._functorch
    while is_wrapped(tensor) and not tensor.requires_grad:
        tensor = functorch.get_unwrapped(tensor)
    return tensor.requires_grad


def is_observed(tensor: Tensor) -> bool:
    return tensor.retains_grad or bool(tensor._backward_hooks)


def forward_mode_active() -> bool:
    return forward_ad._current_level >= 0


def enable_forward_mode() -> AbstractContextManager[Any]:
    return forward_ad._set_fwd_grad_enabled(True)


def bare_apply(function: type[torch.autograd.Function]) -> Any:
    """Return `function.apply` without its Python layer, which only serves `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def saved(node: Any, name: str, default: Any = None) -> Any:
    return getattr(node, f"_saved_{name}", default)


def stored_entries(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return the indices `[2, nnz]` and values of a COO or CSR matrix, in their stored order."""
    if matrix.is_sparse:
        return matrix._indices(), matrix._values()
    rows, columns = matrix.crow_indices(), matrix.col_indices()
    return torch._convert_indices_from_csr_to_coo(rows, columns), matrix.values()


def unwrapped(constant: Tensor) -> Tensor:
    """Return an integer tensor without the wrappers of `func.grad` and `func.jvp`."""
    functorch: Any = torch._C._functorch
    while functorch.is_gradtrackingtensor(constant):
        constant = functorch.get_unwrapped(constant)
    if is_wrapped(constant):
        raise ValueError("The pattern of a sparse matrix must be the same for a whole batch.")
    return constant


def outside_transforms() -> AbstractContextManager[Any]:
    return pyfunctorch.temporarily_clear_interpreter_stack()


def under_mode(mode: Any, function: Callable[[], T]) -> T:
    """Call `function` under a torch function mode, which not even Ctrl-C can leave on."""
    core: Any = torch._C
    depth = core._len_torch_function_stack()
    try:
        with mode:
            return function()
    finally:
        while core._len_torch_function_stack() > depth:
            core._pop_torch_function_stack()


def recorded(function: Callable[..., T], *args: Any) -> T:
    """Call `function` where it records a graph of its own, even inside a Function's forward.

    Grad mode is on. Inference mode, autocast and the saved-tensor hooks of checkpointing are off.
    Backward passes stay on this thread, since a device's thread may be the one waiting for it.
    All that is undone afterwards, with any mode or transform that Ctrl-C made `function` leave.
    """
    core: Any = torch._C
    autograd, functorch = core._autograd, core._functorch
    modes, layers = core._len_torch_function_stack(), functorch.get_dynamic_layer_stack_depth()
    guards: list[Any] = []  # leaving one twice does nothing
    hooks: list[Any] = []

    def restore() -> None:
        while core._len_torch_function_stack() > modes:
            core._pop_torch_function_stack()
        functorch.pop_dynamic_layer_stack_and_undo_to_depth(layers)
        while hooks:
            if autograd._top_saved_tensors_default_hooks(True) != hooks[-1]:
                autograd._push_saved_tensors_default_hooks(*hooks[-1])
            hooks.pop()
        for guard in reversed(guards):
            guard.__exit__(None, None, None)

    try:
        try:
            guards.append(core._InferenceMode(False))  # leaving it restores all autograd's flags
            guards[-1].__enter__()
            guards.append(core._DisableAutocast())
            guards[-1].__enter__()
            core._set_multithreading_enabled(False)
            while (top := autograd._top_saved_tensors_default_hooks(True)) is not None:
                hooks.append(top)
                autograd._pop_saved_tensors_default_hooks()
            return function(*args)
        finally:
            restore()
    finally:
        restore()  # in case the interrupt came during the first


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

"""torch's private names, each behind a plain one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch._functorch import pyfunctorch
from torch._subclasses import fake_tensor
from torch.autograd import forward_ad
from torch.autograd.graph import Node
from torch.utils._python_dispatch import TorchDispatchMode

core: Any = torch._C
functorch = core._functorch

# Nodes

_REQUIRED: Any = object()


class UnreadableNodeError(Exception):
    """A node has not saved what its kind is expected to save."""


def saved(node: Node, *names: str, default: Any = _REQUIRED) -> Any:
    """What a built-in node saved under the first of `names` that it has."""
    for name in names:
        if hasattr(type(node), attribute := f"_saved_{name}"):
            return _signed(getattr(node, attribute))
    if default is _REQUIRED:
        raise UnreadableNodeError(f"{node.name()} has not saved `{names[0]}`")
    return default


def _signed(value: Any) -> Any:
    """Nodes report a negative dimension as an unsigned 64-bit integer."""
    if isinstance(value, tuple | list):
        return tuple(map(_signed, value))
    return value - 2**64 if isinstance(value, int) and value >= 2**63 else value


@lru_cache(maxsize=1024)
def _slot_names(node_type: type) -> tuple[str, ...]:
    return tuple(name for name in dir(node_type) if name.startswith("_raw_saved_"))


def saved_slots(node: Node) -> Iterator[Any]:
    """The slots in which `node` keeps tensors. Reading a slot's `data` recomputes nothing."""
    node = getattr(node, "_wrapped_node", None) or node  # from torch 2.14, for `CopySlices`
    node_type: type = type(node)
    for name in _slot_names(node_type):
        try:
            found = getattr(node, name)
        except RuntimeError:  # A backward pass has freed it.
            continue
        for slot in found if isinstance(found, tuple) else [found]:
            if slot is not None:
                yield slot


def results_of(node: Node) -> list[Any]:
    """The `shape`, `dtype` and `device` of each tensor that the node's forward op returned."""
    return node._input_metadata


def sequence_number(node: Node) -> int:
    """A number that is larger for each node that a thread makes later."""
    return node._sequence_nr()


def function_of(node: Node) -> Any:
    """The `autograd.Function` whose node this is; None for any other node."""
    return getattr(node, "_forward_cls", None)


def direct_apply(function: Any) -> Callable[..., Any]:
    """`function.apply` without its Python prelude, which serves only `torch.func`."""
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply
    return apply


# The running backward pass

running_node: Callable[[], Node | None] = core._current_autograd_node
backward_keeps_graph: Callable[[], bool] = core._autograd._get_current_graph_task_keep_graph


def backward_will_reach(node: object) -> bool:
    """Whether the running backward pass has a use for a gradient sent to `node`."""
    try:
        return bool(core._will_engine_execute_node(node))
    except RuntimeError:  # a leaf that `autograd.grad` asks for, or no pass is running
        return True


def one_recomputation() -> AbstractContextManager[Any]:
    """Within this context a checkpointed region is recomputed once, not once per saved tensor.

    Each of its tensors can then be read only once.
    """
    return torch.utils.checkpoint.GraphExecGroup()


def saved_tensor_hooks() -> Any:
    """The innermost pair of saved-tensor hooks, as a checkpoint sets them, or None."""
    return core._autograd._top_saved_tensors_default_hooks(True)


# Tensors

is_fake: Callable[[Tensor], bool] = fake_tensor.is_fake
share_memory: Callable[[Tensor, Tensor], bool] = core._is_alias_of


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a view of."""
    return tensor._base


def version_of(tensor: Tensor) -> int:
    """A count of the in-place changes to the tensor's memory; inference tensors keep none."""
    return 0 if tensor.is_inference() else tensor._version


def is_zero_tensor(tensor: Tensor) -> bool:
    """Whether `tensor` is torch's read-only stand-in for zeros, which has no memory."""
    return tensor._is_zerotensor()


def has_tensor_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


# `torch.func` transforms and forward mode

in_transform: Callable[[], bool] = core._are_functorch_transforms_active
is_wrapped: Callable[[Tensor], bool] = functorch.is_functorch_wrapped_tensor
# The depth of the innermost transform that tracks a tensor; -1 if none does.
transform_level: Callable[[Tensor], int] = functorch.maybe_get_level
# False inside a Function's `forward` and `jvp`, and in inference mode.
forward_mode_allowed: Callable[[], bool] = core._is_fwd_grad_enabled


def layers_of(tensor: Tensor) -> list[Tensor]:
    """`tensor`, then what each transform's wrapper holds. Each layer has a graph of its own."""
    layers = [tensor]
    while is_wrapped(layers[-1]):
        layers.append(functorch.get_unwrapped(layers[-1]))
    return layers


def is_batched(tensor: Tensor) -> bool:
    return any(map(functorch.is_batchedtensor, layers_of(tensor)))


def outside_transforms() -> AbstractContextManager[Any]:
    return pyfunctorch.temporarily_clear_interpreter_stack()


def anywhere(mask: Tensor) -> bool:
    """`mask.any()`, taken under vmap over the whole batch."""
    if not is_wrapped(mask):
        return bool(mask.any())
    with outside_transforms():
        return bool(layers_of(mask)[-1].any())


def in_forward_mode() -> bool:
    """Whether dual tensors may be about."""
    return forward_ad._current_level >= 0


def enable_forward_mode() -> AbstractContextManager[Any]:
    """Undo torch's turning forward mode off inside a Function's `forward` and `jvp`."""
    return forward_ad._set_fwd_grad_enabled(True)


# This thread's modes

# Contexts in which no `__torch_function__` runs, and in which only that of a mode does.
without_overrides: Callable[[], AbstractContextManager[Any]] = core.DisableTorchFunction
without_subclasses: Callable[[], AbstractContextManager[Any]] = core.DisableTorchFunctionSubclass
function_mode_count: Callable[[], int] = core._len_torch_function_stack


class NodeDispatchMode(TorchDispatchMode):
    """A dispatch mode for the length of one node: `start` is its prehook, and `stop` its hook.

    Unlike `with mode:`, these touch nothing but the thread's stack. The engine puts that stack back
    after each node, so the mode ends even if the node raises.
    """

    def start(self, *_: object) -> None:
        core._push_on_torch_dispatch_stack(self)

    def stop(self, *_: object) -> None:
        core._pop_torch_dispatch_stack(None)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would import it, which takes seconds.


def function_modes() -> list[Any]:
    """The stack of `TorchFunctionMode`s; the last sees a call first."""
    return [core._get_function_stack_at(at) for at in range(function_mode_count())]


def set_function_modes(modes: Sequence[Any]) -> None:
    while function_mode_count():
        core._pop_torch_function_stack()
    for mode in modes:
        core._push_on_torch_function_stack(mode)


def restore_default_device() -> None:
    """Undo what a checkpoint does to the default device's mode if it recomputes under that mode.

    The mode becomes its own predecessor, and so outlives `torch.set_default_device(None)`.
    """
    if function_mode_count():
        mode = core._get_function_stack_at(0)
        if hasattr(mode, "prev_mode") and mode.prev_mode is mode:
            mode.prev_mode = None


def thread_state_restorer() -> Callable[[], None]:
    """A function that puts this thread's modes, transforms and flags back as they are now."""
    modes, overrides = function_modes(), core._get_torch_function_state()
    dispatch_modes = core._len_torch_dispatch_stack()
    transforms, group = functorch.get_dynamic_layer_stack_depth(), core._get_graph_exec_group()
    grad, forward = torch.is_grad_enabled(), forward_mode_allowed()
    threads = core._is_multithreading_enabled()
    casts = {kind: torch.is_autocast_enabled(kind) for kind in ("cpu", "cuda")}

    def restore() -> None:
        core._set_torch_function_state(overrides)
        set_function_modes(modes)
        while core._len_torch_dispatch_stack() > dispatch_modes:
            core._pop_torch_dispatch_stack(None)
        functorch.pop_dynamic_layer_stack_and_undo_to_depth(transforms)
        core._set_graph_exec_group(group)
        core._set_grad_enabled(grad)
        core._set_fwd_grad_enabled(forward)
        core._set_multithreading_enabled(threads)
        for kind, enabled in casts.items():
            torch.set_autocast_enabled(kind, enabled)

    return restore

"""Every private torch name that this package uses."""

import sys
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd.graph import GradientEdge, Node
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode
from torch.utils._pytree import tree_leaves

leaves_of = tree_leaves


def in_transform() -> bool:
    """Whether the caller runs inside `torch.vmap` or a `torch.func` transform."""
    return torch._C._are_functorch_transforms_active()


def layers_of(tensor: Tensor) -> list[Tensor]:
    """`tensor`, then what is left as each transform's wrapper is taken off."""
    layers = [tensor]
    while _functorch.is_functorch_wrapped_tensor(layers[-1]):
        layers.append(_functorch.get_unwrapped(layers[-1]))
    return layers


def is_batched(tensor: Tensor) -> bool:
    return any(map(_functorch.is_batchedtensor, layers_of(tensor)))


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a view of."""
    return tensor._base


def sequence_number(node: Node) -> int:
    return node._sequence_nr()


def is_zeroth_power(node: Any) -> bool:
    return type(node).__name__ == "PowBackward0" and node._saved_exponent == 0


def description_of(edge: GradientEdge) -> Any:
    """The `shape`, `dtype` and `device` of the tensor that `edge` stands for."""
    return results_of(edge.node)[edge.output_nr]


def results_of(node: Node) -> list[Any]:
    """The `shape`, `dtype` and `device` of each tensor that the node's forward op returned."""
    return node._input_metadata


def saved(node: Node, *names: str) -> Any:
    """What a built-in node saved under the first of `names` that it has; None if it has none."""
    attribute = next((a for name in names if hasattr(type(node), a := f"_saved_{name}")), None)
    return None if attribute is None else _signed(getattr(node, attribute))


def mend_default_device() -> None:
    """Undo what a checkpoint does to the default device's mode if it recomputes under that mode.

    The mode becomes its own predecessor, and so outlives `torch.set_default_device(None)`.
    """
    if torch._C._len_torch_function_stack():
        mode = torch._C._get_function_stack_at(0)
        if hasattr(mode, "prev_mode") and mode.prev_mode is mode:
            mode.prev_mode = None


def _signed(value: Any) -> Any:
    """Nodes report a negative dimension as an unsigned 64-bit integer."""
    if isinstance(value, tuple):
        return tuple(map(_signed, value))
    return value - 2**64 if isinstance(value, int) and value >= 2**63 else value


def _references(values: list[Any]) -> list[int]:
    return [sys.getrefcount(value) for value in values]


@cache
def _reference_counts() -> tuple[int, int]:
    """What `_references` gives for an unshared object, and what a C++ owner of a tensor adds."""
    tensors = [torch.empty(0, device="cpu"), torch.empty(0, device="cpu")]
    tensors[0].grad = tensors[1]
    alone, owned = _references(tensors)
    return alone, owned - alone


def private_values(node: Node) -> list[Any]:
    """What a custom Function saved or put on its `ctx`, and no other Python object refers to."""
    on_ctx = tree_leaves(dict(getattr(node, "__dict__", {})))
    held_by_ctx = Counter(map(id, on_ctx))
    values = list({id(v): v for v in (*getattr(node, "saved_tensors", ()), *on_ctx)}.values())
    del on_ctx
    alone, per_owner = _reference_counts()
    private = []
    for count, value in zip(_references(values), values, strict=True):
        has_owner = isinstance(value, Tensor) and value._use_count() > 1  # type: ignore[attr-defined]
        if count - held_by_ctx[id(value)] - per_owner * has_owner <= alone:
            private.append(value)
    return private


def running_node() -> Node | None:
    """The node that the engine is running on this thread, or whose hooks it is."""
    return torch._C._current_autograd_node()


def in_function_forward() -> bool:
    """Whether the caller runs in a custom Function's forward, which turns off both modes."""
    return not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled())


def recording_context() -> tuple[object, ...]:
    """Changes under `no_grad`, and inside a Function's forward, a checkpoint or a transform."""
    return (
        torch.is_grad_enabled(),
        torch._C._is_fwd_grad_enabled(),
        torch._C._autograd._top_saved_tensors_default_hooks(True),
        _functorch.maybe_current_level(),
    )


def version_of(tensor: Tensor) -> int:
    """A count of the in-place changes to the tensor's memory."""
    return tensor._version


def pop_mode(mode: TorchFunctionMode) -> None:
    """Leave `mode`, if it is still the innermost."""
    if _get_current_function_mode() is mode:
        _pop_mode()


def forward_stack(node: Node) -> list[str]:
    """The formatted frames, outermost first, that anomaly mode recorded when `node` was made."""
    metadata: Any = node.metadata
    return list(metadata.get("traceback_", ()))


def without_overrides() -> Any:
    """A context in which reading a tensor's attributes runs no `__torch_function__`."""
    return torch._C.DisableTorchFunction()


def unobserved(run: Callable[[], object]) -> None:
    """Call `run` without `__torch_function__`, which is on again afterwards even after Ctrl-C."""
    core: Any = torch._C
    before = core._get_torch_function_state()
    try:
        with core.DisableTorchFunction():
            run()
    except KeyboardInterrupt:
        core._set_torch_function_state(before)
        raise

"""Every private torch name that the Python side of this package uses."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

in_transform = torch._C._are_functorch_transforms_active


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


def mend_default_device() -> None:
    """Undo what a checkpoint does to the default device's mode if it recomputes under that mode.

    The mode becomes its own predecessor, and so outlives `torch.set_default_device(None)`.
    """
    if torch._C._len_torch_function_stack():
        mode = torch._C._get_function_stack_at(0)
        if hasattr(mode, "prev_mode") and mode.prev_mode is mode:
            mode.prev_mode = None


def transform_level(tensor: Tensor) -> int:
    """The depth of the innermost `torch.func` transform that tracks `tensor`; -1 if none does."""
    return torch._C._functorch.maybe_get_level(tensor)


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def is_zero_tensor(tensor: Tensor) -> bool:
    """Whether `tensor` is torch's read-only stand-in for zeros, which has no memory."""
    return tensor._is_zerotensor()


def sequence_number(node: Node) -> int:
    return node._sequence_nr()


def forward_results(node: Node) -> list[Any]:
    """The `shape`, `dtype` and `device` of each tensor that the node's forward op returned."""
    return node._input_metadata


@lru_cache(maxsize=1024)
def _saved_attributes(node_type: type) -> tuple[str, ...]:
    return tuple(name for name in dir(node_type) if name.startswith("_raw_saved_"))


def _saved_variables(node: Node) -> Iterator[Any]:
    # An in-place op on a view hides its real node inside a CopySlices.
    node = getattr(node, "_wrapped_node", None) or node
    node_type: type = type(node)
    for name in _saved_attributes(node_type):
        try:
            found = getattr(node, name)
        except RuntimeError:  # The graph was freed; running it reports that.
            continue
        yield from found if isinstance(found, tuple) else [found]


def saved_tensors(node: Node) -> list[Tensor]:
    """The tensors that `node` holds, as packed: reading them recomputes and copies nothing."""
    packed = [saved.data for saved in _saved_variables(node) if saved is not None]
    parts = [part for item in packed for part in (item if isinstance(item, tuple) else [item])]
    return [part for part in parts if isinstance(part, Tensor)]

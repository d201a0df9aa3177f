"""Every private torch name that this package uses."""

from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd.graph import GradientEdge, Node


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
    return edge.node._input_metadata[edge.output_nr]


def forward_stack(node: Node) -> list[str]:
    """The formatted frames, outermost first, that anomaly mode recorded when `node` was made."""
    metadata: Any = node.metadata
    return list(metadata.get("traceback_", ()))


def without_overrides() -> Any:
    """A context in which reading a tensor's attributes runs no `__torch_function__`."""
    return torch._C.DisableTorchFunction()

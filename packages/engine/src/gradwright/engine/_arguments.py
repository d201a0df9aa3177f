"""Check arguments once, so that both back ends give the same errors."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from ._shared.graph import edge_of
from ._shared.torch_private import in_transform, transform_level


def check_tensor(value: object, name: str) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"`{name}` must be a Tensor, got {type(value).__name__}")


def check_flag(value: object, name: str) -> bool:
    if not isinstance(value, int) or value not in (0, 1):
        raise TypeError(f"`{name}` must be True or False, got {value!r}")
    return bool(value)


def check_output(value: Tensor, name: str) -> None:
    check_tensor(value, name)
    if value.grad_fn is None and edge_of(value) is None:
        raise RuntimeError(
            f"`{name}` does not require grad, so there is no graph to differentiate; compute it "
            "from tensors that require grad, outside no_grad and inference_mode"
        )


def as_list(values: Tensor | Iterable[Any], name: str) -> list[Any]:
    if isinstance(values, Tensor):
        return [values]
    try:
        iterator = iter(values)
    except TypeError:
        raise TypeError(
            f"`{name}` must be a Tensor or an iterable of Tensors, got {type(values).__name__}"
        ) from None
    items = list(iterator)
    if not items:
        raise ValueError(f"`{name}` must hold at least one Tensor, got none")
    return items


def checked_inputs(inputs: Tensor | Iterable[Tensor], outputs: Sequence[Tensor]) -> list[Tensor]:
    tensors = as_list(inputs, "inputs")
    for i, tensor in enumerate(tensors):
        if not (isinstance(tensor, Tensor) and tensor.requires_grad):
            check_tensor(tensor, f"inputs[{i}]")
            raise RuntimeError(
                f"`inputs[{i}]` does not require grad; call requires_grad_() or "
                "make_independent() on it before the forward pass"
            )
    if in_transform():
        # An input from outside the outputs' transform would look unused even when it is not.
        level = max(map(transform_level, outputs))
        for i, tensor in enumerate(tensors):
            if transform_level(tensor) < level:
                raise RuntimeError(
                    f"`inputs[{i}]` comes from outside the torch.func transform that the outputs "
                    "were computed in, which hides its graph; make it an argument of that "
                    "transform, or differentiate it with torch.func.grad or vjp"
                )
    return tensors

"""Bring the many accepted spellings of outputs, inputs and cotangents into one form."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from ._shared.torch_private import results_of

Differentiable = Tensor | GradientEdge
Outputs = Differentiable | float | Iterable[Differentiable | float | None]
Cotangents = Tensor | Iterable[Tensor | None] | None


def check_tensor(value: object, name: str) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"`{name}` must be a Tensor, got {type(value).__name__}")


def describe(value: Differentiable) -> Any:
    """Something with the `shape`, `dtype` and `device` of `value`."""
    return value if isinstance(value, Tensor) else results_of(value.node)[value.output_nr]


def needs_gradient(value: object) -> bool:
    return value.requires_grad if isinstance(value, Tensor) else isinstance(value, GradientEdge)


def as_list(values: Any) -> list[Any]:
    # Tensors, edges, arrays and strings are iterable, yet each is one value.
    if isinstance(values, list):
        return values
    is_one = isinstance(values, Differentiable | str) or hasattr(values, "__array__")
    return [values] if is_one or not isinstance(values, Iterable) else list(values)


def output_list(outputs: Outputs) -> list[Any]:
    """None and plain numbers are kept, as constants: a loss term that is switched off."""
    if isinstance(outputs, Tensor):
        return [outputs]
    if outputs is None or isinstance(outputs, Mapping):
        raise TypeError(
            f"`outputs` must be a Tensor or a sequence of them, got {type(outputs).__name__}"
        )
    items = as_list(outputs)
    for i, item in enumerate(items):
        if not isinstance(item, Differentiable | Number | None):
            check_tensor(item, f"outputs[{i}]")
    return items


def input_list(inputs: Any) -> tuple[list[Any] | None, list[Any]]:
    """The keys, if `inputs` has any, and the values."""
    if isinstance(inputs, Tensor):
        return None, [inputs]
    if isinstance(inputs, Mapping | nn.ParameterDict):
        return list(inputs.keys()), list(inputs.values())
    if isinstance(inputs, nn.Module) and not isinstance(inputs, nn.ParameterList):
        raise TypeError(
            f"`inputs` must hold tensors, got the module {type(inputs).__name__}; "
            "pass its parameters() or dict(named_parameters())"
        )
    return None, as_list(inputs)


def input_names(keys: Sequence[Any] | None, count: int) -> list[str]:
    return [f"inputs[{i}]" for i in range(count)] if keys is None else [str(key) for key in keys]


def cotangent_list(grad_outputs: Cotangents, count: int) -> list[Any]:
    if grad_outputs is None:
        return [None] * count
    items = [grad_outputs] if isinstance(grad_outputs, Tensor) else as_list(grad_outputs)
    if len(items) != count:
        raise ValueError(
            f"`grad_outputs` must have one entry per output ({count}), got {len(items)}"
        )
    for i, item in enumerate(items):
        if item is not None and not isinstance(item, Tensor):
            check_tensor(item, f"grad_outputs[{i}]")
    return items


def batch_shape(cotangents: Sequence[Tensor | None]) -> tuple[int, ...]:
    """The leading dimension, `(B,)`, that batched cotangents share."""
    sizes = {tuple(c.shape[:1]) for c in cotangents if c is not None}
    if len(sizes) != 1 or () in sizes:
        shapes = [None if c is None else tuple(c.shape) for c in cotangents]
        raise ValueError(
            "with is_grads_batched=True, `grad_outputs` must share a leading batch dimension, "
            f"got shapes {shapes}"
        )
    return sizes.pop()


def check_cotangent_shapes(
    outputs: Sequence[Any], cotangents: Sequence[Tensor | None], batch: tuple[int, ...]
) -> None:
    for i, (output, cotangent) in enumerate(zip(outputs, cotangents, strict=True)):
        if cotangent is None or output is None or cotangent.is_nested:
            continue
        shape = describe(output).shape if isinstance(output, Differentiable) else ()
        if cotangent.shape != torch.Size((*batch, *shape)):
            raise RuntimeError(
                f"`grad_outputs[{i}]` must have shape {(*batch, *shape)} to match "
                f"`outputs[{i}]`, got {tuple(cotangent.shape)}"
            )

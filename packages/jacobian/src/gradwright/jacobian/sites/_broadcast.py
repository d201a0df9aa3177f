"""Inputs that are repeated over the batch: their gradient is a sum over the repeats."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ._registry import Arrange, Site, Use, register_rule


@register_rule("AddBackward0")
def add(site: Site, slot: int) -> Use | None:
    return broadcast_use(site, slot, site.saved("alpha") if slot == 1 else 1)


@register_rule("SubBackward0")
def subtract(site: Site, slot: int) -> Use | None:
    return broadcast_use(site, slot, -site.saved("alpha") if slot == 1 else 1)


@register_rule("ExpandBackward0")
def expand(site: Site, slot: int) -> Use | None:
    return broadcast_use(site, slot)


@register_rule("MulBackward0")
def multiply(site: Site, slot: int) -> Use | None:
    return broadcast_use(site, slot, lambda dtype: site.saved(("other", "self")[slot]))


@register_rule("DivBackward0")
def divide(site: Site, slot: int) -> Use | None:
    def derivative(dtype: torch.dtype) -> Tensor:
        divisor: Tensor = site.saved("other").to(dtype)
        return 1 / divisor if slot == 0 else -site.saved("self").to(dtype) / divisor / divisor

    return broadcast_use(site, slot, derivative)


@register_rule("WhereBackward0")
def where(site: Site, slot: int) -> Use | None:
    return broadcast_use(site, slot, lambda dtype: site.saved("condition") == (slot == 0))


@register_rule("PreluKernelBackward0")
def prelu(site: Site, slot: int) -> Use | None:
    return (
        broadcast_use(site, slot, lambda dtype: site.saved("self").clamp_max(0)) if slot else None
    )


@register_rule("RepeatBackward0")
def repeat(site: Site, slot: int) -> Use | None:
    """Instance norm reaches its weight and bias this way."""
    shape, repeats = site.input_shape(slot), site.saved("repeats")
    padded = (1,) * (len(repeats) - len(shape)) + shape
    view = [size for pair in zip(repeats, padded, strict=True) for size in pair]
    if all(count == 1 for count in repeats):
        return None
    return Use(range(0, len(view), 2), lambda g, _: sum_units(g).reshape(len(g), *shape), view)


def broadcast_use(
    site: Site,
    slot: int,
    derivative: float | Callable[[torch.dtype], Tensor] = 1,
    dims: Sequence[int] | None = None,
) -> Use | None:
    """Return the use of an input that was broadcast, given the output's elementwise derivative.

    The units are numbered by `dims`: by default every dimension that the input was broadcast over.
    """
    shape = site.input_shape(slot)
    padded = (1,) * (len(site.shape) - len(shape)) + shape
    if dims is None:
        dims = [dim for dim, size in enumerate(site.shape) if size != padded[dim]]
    if not dims or any(padded[dim] != 1 for dim in dims):
        return None
    kept = [size for dim, size in enumerate(padded) if dim not in dims]

    def rows(cotangent: Tensor, arrange: Arrange) -> Tensor:
        if callable(derivative):
            factor = derivative(cotangent.dtype).to(cotangent.device).expand(site.shape)
            total = sum_units(cotangent * arrange(factor))
        else:
            total = scaled(sum_units(cotangent), derivative)
        return total.sum_to_size(len(total), *kept).reshape(len(total), *shape)

    return Use(dims, rows)


def sum_units(terms: Tensor) -> Tensor:
    return terms[:, 0] if terms.shape[1] == 1 else terms.sum(1)


def scaled(tensor: Tensor, scale: float) -> Tensor:
    return tensor if scale == 1 else tensor * scale

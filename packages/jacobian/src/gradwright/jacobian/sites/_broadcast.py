"""Inputs that are repeated over the batch: their gradient is a sum over the repeats."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from .._graph import routes
from .._graph.ops import Arrange, Use, is_weight
from .._graph.passages import aligned
from .._graph.site import Site
from .._linalg.precision import at_least_float32
from .._shared.torch_private import UnreadableNodeError
from ._registry import built_in

Terms = Callable[[Tensor, Arrange], Tensor]
"""Given the arranged cotangent, and a way to broadcast and arrange a saved tensor, returns each
element's term of the gradient. Where autograd selects, so must this: 0 · inf is not 0."""


@built_in("AddBackward0", aligned, mixes=True)
def add(site: Site, slot: int) -> Use | None:
    return broadcast_use(site, slot, scale=lambda: site.saved("alpha") if slot else 1)


@built_in("SubBackward0", aligned, mixes=True)
def subtract(site: Site, slot: int) -> Use | None:
    return broadcast_use(site, slot, scale=lambda: -site.saved("alpha") if slot else 1)


@built_in("ExpandBackward0", aligned, mixes=True, moves="copy")
def expand(site: Site, slot: int) -> Use | None:
    return broadcast_use(site, slot)


@built_in(
    "MulBackward0",
    aligned,
    route=routes.masked(routes.constant_factor("other", "self")),
    routes_if=lambda link: not link.site.needs_grad(1 - link.slot),
    reads_data=True,
)
def multiply(site: Site, slot: int) -> Use | None:
    return broadcast_use(site, slot, lambda g, like: g * like(site.saved(("other", "self")[slot])))


@built_in("DivBackward0", aligned, mixes=True)
def divide(site: Site, slot: int) -> Use | None:
    return broadcast_use(site, slot, _quotient(site, "self", "other", by_divisor=slot == 1))


@built_in("AddcmulBackward0", aligned)
def add_product(site: Site, slot: int) -> Use | None:
    def terms(g: Tensor, like: Arrange) -> Tensor:
        return g * like(site.saved(f"tensor{3 - slot}")) * float(site.saved("value"))

    return broadcast_use(site, slot, terms if slot else None)


@built_in("AddcdivBackward0", aligned)
def add_quotient(site: Site, slot: int) -> Use | None:
    if slot == 0:
        return broadcast_use(site, slot)
    terms = _quotient(site, "tensor1", "tensor2", by_divisor=slot == 2)
    return broadcast_use(site, slot, terms, lambda: site.saved("value"))


def _quotient(site: Site, dividend: str, divisor: str, *, by_divisor: bool) -> Terms:
    def terms(g: Tensor, like: Arrange) -> Tensor:
        below = site.saved(divisor).to(g.dtype)
        above = -site.saved(dividend).to(g.dtype) / below if by_divisor else 1
        return g * like(above / below)  # Arranging pads with zeros, so the division comes first.

    return terms


@built_in("LerpBackward0", aligned)
def lerp_by_number(site: Site, slot: int) -> Use | None:
    return broadcast_use(
        site, slot, scale=lambda: site.saved("weight") if slot else 1 - site.saved("weight")
    )


@built_in("LerpBackward1", aligned)
def lerp(site: Site, slot: int) -> Use | None:
    def terms(g: Tensor, like: Arrange) -> Tensor:
        if slot == 2:
            return g * like(site.saved("end") - site.saved("self"))
        return g * like(site.saved("weight") if slot else 1 - site.saved("weight"))

    return broadcast_use(site, slot, terms)


@built_in(
    "WhereBackward0",
    aligned,
    route=routes.masked(lambda link: link.site.saved("condition") == (link.slot == 0)),
    reads_data=True,
)
def where(site: Site, slot: int) -> Use | None:
    return broadcast_use(
        site, slot, lambda g, like: g.where(like(site.saved("condition") == (slot == 0)), 0)
    )


@built_in("PreluKernelBackward0", aligned)
def prelu(site: Site, slot: int) -> Use | None:
    def terms(g: Tensor, like: Arrange) -> Tensor:
        x = like(site.saved("self"))
        return (g * x).masked_fill_(x > 0, 0)

    return broadcast_use(site, slot, terms) if slot else None


@built_in(
    """
    Atan2Backward0 ClampBackward0 ClampMaxBackward1 ClampMinBackward1 CopysignBackward0
    FmaxBackward0 FminBackward0 FmodBackward1 HypotBackward0 LogaddexpBackward0 MaximumBackward0
    MinimumBackward0 PowBackward1 RemainderBackward1 RsubBackward0 XlogyBackward0
    """,
    aligned,
    mixes=True,
)
def elementwise(site: Site, slot: int) -> Use | None:
    """The node's own formula gives each element's term."""

    def derive(cotangents: Mapping[int, Tensor]) -> Tensor:
        if (terms := site.gradient(slot, cotangents[0])).shape != site.shape:
            raise UnreadableNodeError(f"{site.node.name()} has summed its gradient")
        return terms

    return (use := broadcast_use(site, slot)) and replace(use, derive=derive)


@built_in("RepeatBackward0", aligned)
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
    terms: Terms | None = None,
    scale: Callable[[], float] | None = None,
    *,
    dims: Sequence[int] | None = None,
) -> Use | None:
    """Return the use of an input that was broadcast.

    Args:
        terms: By default the cotangent itself.
        scale: Returns a constant factor.
        dims: What numbers the units: by default every dimension that the input was broadcast over.
            An output of one element is one unit, as where a penalty is added to a scalar loss.
    """
    shape = site.input_shape(slot)
    padded = (1,) * (len(site.shape) - len(shape)) + shape
    if dims is None:
        dims = [dim for dim, size in enumerate(site.shape) if size != padded[dim]]
        if not dims and math.prod(shape) != 1:
            return None
    if any(padded[dim] != 1 for dim in dims):
        return None

    def rows(cotangent: Tensor, arrange: Arrange) -> Tensor:
        def like(tensor: Tensor) -> Tensor:
            if tensor.shape != site.shape or not tensor.ndim:
                tensor = tensor.to(cotangent.device, non_blocking=True).expand(site.shape)
            return arrange(tensor)

        total = sum_units(terms(cotangent, like) if terms else cotangent)
        if total.shape[1:] != shape:
            kept = [size for dim, size in enumerate(padded) if dim not in dims]
            total = total.sum_to_size(len(total), *kept).reshape(len(total), *shape)
        return scaled(total, scale() if scale else 1)

    return stack_aware(site, slot, Use(dims, rows))


def stack_aware(site: Site, slot: int, use: Use) -> Use:
    """Let each of a stack of weights have owners of its own, as experts with a capacity do."""
    if len(site.shape) > 2 and site.shape[0] > 1 and use.dims and use.dims[0] > 0:
        return replace(use, dims=[0, *use.dims], stacked=True) if is_weight(site, slot) else use
    return use


def sum_units(terms: Tensor) -> Tensor:
    return terms[:, 0] if terms.shape[1] == 1 else terms.sum(1)


def scaled(tensor: Tensor, scale: float) -> Tensor:
    return tensor if scale == 1 else tensor.to(at_least_float32(tensor.dtype)) * scale

"""The second derivative of a smooth function of `abs(x)`, such as `abs(x) ** 2`, where x is 0.

The gradient of f(|x|) is f′(|x|)·sign(x). If f′(0) = 0, that is f″(0)·x near 0. But torch takes the
sign for 0 there, and so loses the slope f″(0). A hook puts in f″(0)·x, which changes no value.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from .._arguments import needs_gradient
from .._shared import torch_private as private
from .._shared.ops.formulas import Gradients
from .._shared.undo import Undo
from .off_graph import Fault

ABS = "AbsBackward0"
_PENDING = object()


def operands_with_zeros(nodes: Iterable[Node]) -> dict[Node, Tensor]:
    """The `abs` nodes among `nodes` whose operand holds a zero, each with that operand."""
    with private.without_overrides():
        operands = {n: private.saved(n, "self") for n in nodes if type(n).__name__ == ABS}
        return {
            node: x
            for node, x in operands.items()
            if x.layout == torch.strided and not (x.is_nested or x.is_meta or private.is_fake(x))
            if private.anywhere(x == 0)
        }


def _is_root(node: Node) -> bool:
    """Whether the node may be a power of which some higher derivative is infinite at 0."""
    name = type(node).__name__
    if name == "PowBackward0":
        return not float(private.saved(node, "exponent").real).is_integer()
    return name == "PowBackward1"


def _sign(x: Tensor) -> Tensor:
    """The sign of a complex 0 has a NaN derivative, so it is kept out of the graph."""
    return x.where(x != 0, 1).sgn() * (x != 0)


def _curvature(slope: Tensor, x: Tensor, flat: Tensor, nodes: Iterable[Node]) -> Tensor:
    """f″(0) at the `flat` elements where f′(0) is mere rounding beside it, and 0 elsewhere."""
    # Only zeros pass the user's tensors, which may retain their gradients. The result is linear in
    # them, and the second pass stays among its new nodes.
    probe, edges = slope.where(torch.zeros_like(flat), 0), [GradientEdge(n, 0) for n in nodes]
    parts = torch.autograd.grad(slope, edges, probe, create_graph=True, allow_unused=True)
    total: Any = sum(part for part in parts if part is not None)
    if not needs_gradient(total):
        return torch.zeros_like(slope)
    (curvature,) = torch.autograd.grad(
        total, probe, flat.to(total), create_graph=True, materialize_grads=True
    )
    rounding = torch.finfo(slope.dtype).eps ** 0.75 * _scale(x) * curvature.abs()
    # An infinite f″(0), as for `abs(x) ** 1.5`, must not turn the gradient into NaN.
    return curvature.where(flat & (slope.abs() <= rounding) & curvature.isfinite(), 0)


def _scale(tensor: Tensor) -> Tensor:
    return tensor.detach().abs().nan_to_num(0, 0).max().clamp(min=1)


def restore_curvature(
    operands: dict[Node, Tensor], path: Iterable[Node], undo: Undo, faults: list[Fault]
) -> None:
    """Until `undo` ends, correct the gradients of these nodes, or add to `faults` why not."""
    is_nested = False

    def replace(
        node: Node, slopes: dict[Node, Any], gradients: Gradients, cotangents: Gradients
    ) -> Gradients:
        nonlocal is_nested
        if is_nested:
            return gradients
        x, (slopes[node],) = operands[node], cotangents
        if gradients[0] is None:
            return gradients
        with private.without_overrides():
            own = slopes[node] * _sign(x)
            if any(slope is _PENDING for slope in slopes.values()):
                return (own,)
            slope: Any = sum(part for part in slopes.values() if part is not None)
            # The terms of f′(0) may cancel only up to rounding, as they do in a Matérn kernel.
            flat = (x == 0) & (slope.abs() <= torch.finfo(slope.dtype).eps ** 0.5 * _scale(slope))
            if not (slope.requires_grad and private.anywhere(flat)):
                return gradients
            is_nested = True
            try:
                curvature = _curvature(slope, x, flat, slopes)
            except RuntimeError as error:  # The first derivative is right all the same.
                faults.append(Fault(f"there is no second derivative of `abs` at 0: {error}"))
                return gradients
            finally:
                is_nested = False
            # For `abs(x) ** 2.5` the term is not needed, and its derivative would be 0·∞.
            if not private.anywhere(curvature != 0) and any(map(_is_root, path)):
                return (own,)
            return (own + curvature * x,)

    # In `x.abs() * x.abs()`, two nodes stand for one value. The last to run adds the term.
    groups: dict[object, dict[Node, Any]] = {}
    for node in operands:
        slopes = groups.setdefault(node.next_functions, {})
        slopes[node] = _PENDING
        undo.hook(node.register_hook, partial(replace, node, slopes))

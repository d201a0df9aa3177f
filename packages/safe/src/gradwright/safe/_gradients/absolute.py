"""The second derivative of a smooth function of `abs(x)`, such as `abs(x) ** 2`, where x is 0.

The gradient of f(|x|) is f′(|x|)·sign(x). If f′(0) = 0, that is f″(0)·x near 0. But torch takes the
sign for 0 there, and so loses the slope f″(0). A hook puts in f″(0)·x, which changes no value.
"""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from .._shared import torch_private as private
from .._shared.ops.formulas import Gradients
from .._shared.undo import Undo
from .off_graph import Fault

ABS = "AbsBackward0"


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


def restore_curvature(operands: dict[Node, Tensor], undo: Undo, faults: list[Fault]) -> None:
    """Until `undo` ends, correct the gradients of these nodes, or add to `faults` why not."""
    is_nested = False

    def replace(node: Node, x: Tensor, gradients: Gradients, cotangents: Gradients) -> Gradients:
        nonlocal is_nested
        (gradient,), (slope,) = gradients, cotangents
        with private.without_overrides():
            if is_nested or gradient is None or slope is None or not slope.requires_grad:
                return gradients
            if not private.anywhere(smooth := (x == 0) & (slope == 0)):
                return gradients
            # In `x.abs() * x.abs()`, two nodes stand for one value.
            same = [GradientEdge(n, 0) for n in operands if n.next_functions == node.next_functions]
            is_nested = True
            try:
                parts = torch.autograd.grad(
                    slope, same, smooth.to(slope.dtype), create_graph=True, allow_unused=True
                )
            except RuntimeError as error:  # The first derivative is right all the same.
                faults.append(Fault(f"there is no second derivative of `abs` at 0: {error}"))
                return gradients
            finally:
                is_nested = False
            curvature = sum((p for p in parts if p is not None), torch.zeros_like(slope))
            # An infinite f″(0), as for `abs(x) ** 1.5`, must not turn the gradient into NaN.
            curvature = curvature.where(smooth & curvature.isfinite(), 0)
            # The sign of a complex 0 has a NaN derivative, so it is kept out of the graph.
            return (torch.where(smooth, curvature * x, slope * x.where(~smooth, 1).sgn()),)

    for node, x in operands.items():
        undo.hook(node.register_hook, partial(replace, node, x))

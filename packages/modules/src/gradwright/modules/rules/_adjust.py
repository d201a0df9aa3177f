"""Rules that adjust a layer's true input gradient. Under `attach`, its parameters keep theirs."""

from typing import Any

import torch
from torch import Tensor

from .._rule.base import BackwardModule
from .._shared.nests import map_leaves
from ._arguments import factor, positive


def _scaled(gradients: Any, scale: float | Tensor) -> Any:
    if type(gradients) is Tensor:
        return gradients * scale
    return map_leaves(lambda gradient: gradient * scale, gradients)


class ScaleGradient(BackwardModule):
    """Scales the gradient of every input: `scale · vjp(g)`.

    As in the gradient scaling of MuZero (Schrittwieser et al., 2020).

    Args:
        scale: A number, or a tensor. Under `torch.compile`, a tensor that is changed in place
            follows a schedule without recompiling.
    """

    saves = ("vjp",)
    linear = True
    _shared = ("scale",)
    _inputs_alike = True

    def __init__(self, scale: float | Tensor) -> None:
        super().__init__()
        self.scale = factor("scale", scale)

    def backward(self, *grad_outputs: Tensor) -> Any:
        return _scaled(self.vjp(*grad_outputs), self.scale)


class GradientReversal(BackwardModule):
    """Reverses the gradient of every input: `-scale · vjp(g)`.

    On `nn.Identity`, this is the gradient reversal layer of Ganin and Lempitsky (2015).

    Args:
        scale: The paper's λ: a number or a tensor, as for `ScaleGradient`.
    """

    saves = ("vjp",)
    linear = True
    _shared = ("scale",)
    _inputs_alike = True

    def __init__(self, scale: float | Tensor = 1.0) -> None:
        super().__init__()
        self.scale = factor("scale", scale)

    def backward(self, *grad_outputs: Tensor) -> Any:
        return _scaled(self.vjp(*grad_outputs), -self.scale)


class ClipGradient(BackwardModule):
    """Clips the true gradient v = vjp(g) of every input.

    By value (Graves, 2013): `clamp(v, -limit, limit)`. By norm (Pascanu et al., 2013):
    `v · min(1, limit / ‖v‖₂)`, over the whole tensor.

    Args:
        limit: The largest magnitude, or the largest norm.
        by: `"value"` or `"norm"`.
    """

    saves = ("vjp",)

    def __init__(self, limit: float = 1.0, *, by: str = "value") -> None:
        super().__init__()
        if by not in ("value", "norm"):
            raise ValueError(f"`by` must be 'value' or 'norm', got {by!r}")
        self.limit = positive("limit", limit)
        self.by = by

    def backward(self, *grad_outputs: Tensor) -> Any:
        return map_leaves(self._clip, self.vjp(*grad_outputs))

    def _clip(self, gradient: Tensor) -> Tensor:
        if self.by == "value":
            return gradient.clamp(-self.limit, self.limit)
        wide = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
        norm = torch.linalg.vector_norm(wide)
        clipped: Tensor = wide * (self.limit / norm.clamp(min=self.limit))
        return clipped.to(gradient.dtype)

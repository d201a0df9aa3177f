"""Quantisers, and the estimators that give them a gradient."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from .._placing.binding import Rule
from .._placing.layer import Layer
from .._rule.base import BackwardModule
from .._rule.basic import BackwardIdentity
from ._arguments import number, positive


class StraightThrough(BackwardIdentity):
    """`g`: the layer is differentiated as if it were the identity (Bengio et al., 2013)."""

    saves: tuple[str, ...] | None = ()
    linear = True

    def backward(self, *grad_outputs: Any) -> Any:
        return grad_outputs[0] if len(grad_outputs) == 1 else grad_outputs


class ClippedStraightThrough(BackwardModule):
    """`g · [low ≤ x ≤ high]` (Hubara et al., 2016).

    Args:
        low: The smallest input that gets a gradient.
        high: The largest.
    """

    saves = ("inputs",)
    linear = True

    def __init__(self, low: float = -1.0, high: float = 1.0) -> None:
        super().__init__()
        self.low, self.high = number("low", low), number("high", high)
        if self.low > self.high:
            raise ValueError(f"`low` must be at most `high`, got {low} and {high}")

    def backward(self, grad: Tensor) -> Tensor:
        x: Tensor = self._operands()[0]
        x = x.to(torch.promote_types(x.dtype, torch.float32))  # or the bounds would be rounded
        return grad * ((x >= self.low) & (x <= self.high))


class LearnedStepSize(BackwardModule):
    """The gradients of `y = s · round(clamp(x / s, low, high))` from LSQ (Esser et al., 2020).

    With v = x / s: where low < v < high, `∂y/∂x = 1` and `∂y/∂s = round(v) - v`; elsewhere
    `∂y/∂x = 0` and `∂y/∂s = clamp(v, low, high)`. The layer provides `step`, `low` and `high`, as
    `FakeQuantize` does.

    Args:
        grad_scale: Multiplies the step's gradient. By default it is the paper's 1/√(N · high),
            where N is the number of elements of x per step size. For activations the paper counts
            those of one sample; pass that value here.
    """

    saves = ("inputs",)
    linear = True

    def __init__(self, grad_scale: float | None = None) -> None:
        super().__init__()
        self.grad_scale = None if grad_scale is None else positive("grad_scale", grad_scale)

    def set_layer(self, layer: nn.Module | None) -> "LearnedStepSize":
        missing = [name for name in ("step", "low", "high") if not hasattr(layer, name)]
        if missing:
            raise TypeError(
                "LearnedStepSize needs a layer with `step`, `low` and `high`, such as "
                f"FakeQuantize; {type(layer).__name__} has no `{missing[0]}`"
            )
        return super().set_layer(layer)

    def backward(self, grad: Tensor) -> Tensor:
        step = self.step
        v = _in_steps(self._operands()[0], step)
        inside: Tensor = (v > self.low) & (v < self.high)
        if self.needs_grad(step):
            slope = torch.where(inside, v.round() - v, v.clamp(self.low, self.high))
            scale = self.grad_scale
            if scale is None:
                scale = (max(v.numel() // step.numel(), 1) * max(self.high, 1)) ** -0.5
            total = (grad * slope).sum_to_size(step.shape)
            self.set_grad_of(step, (total * scale).to(step.dtype))
        return grad * inside


def _in_steps(x: Tensor, step: Tensor) -> Tensor:
    """`x / step`, in float32 at least: bfloat16 cannot tell 100.3 from 100.5."""
    wide = torch.promote_types(torch.promote_types(x.dtype, step.dtype), torch.float32)
    return x.to(wide) / step.to(wide)


class RotationTrick(BackwardModule):
    """For a vector quantiser: `g · (‖y‖ / ‖x‖) · R`, where R rotates x onto y (Fifty et al., 2025).

    With unit vectors x̂ and ŷ, and r = (x̂ + ŷ) / ‖x̂ + ŷ‖: `R = I - 2 r rᵀ + 2 ŷ x̂ᵀ`. Where x is zero
    the gradient passes straight through. Where y is opposite to x, R is the reflection along x.

    The quantised vectors must be the layer's first output. Its other outputs, such as a commitment
    loss, keep their true gradients. Under `attach`, so does the codebook.

    Args:
        dim: The axis along which the vectors lie.
    """

    saves = ("inputs", "outputs", "vjp")
    linear = True

    def __init__(self, dim: int = -1) -> None:
        super().__init__()
        if not isinstance(dim, int):
            raise TypeError(f"`dim` must be an integer, got {type(dim).__name__}")
        self.dim = dim

    def backward(self, grad: Tensor, *others: Tensor | None) -> Any:
        code = self.outputs
        if not isinstance(code, Tensor):
            code = next(iter(code.values() if isinstance(code, dict) else code))
        args = self._operands()
        rotated = self._rotate_back(grad, args[0].detach(), code.detach())
        true = self.vjp(None, *others)
        first, *rest = true if len(args) > 1 else (true,)
        return rotated if first is None else rotated + first, *rest

    def _rotate_back(self, grad: Tensor, x: Tensor, y: Tensor) -> Tensor:
        dtype = torch.promote_types(grad.dtype, torch.float32)
        g, tiny = grad.to(dtype), torch.finfo(dtype).tiny

        def dot(a: Tensor, b: Tensor) -> Tensor:
            return (a * b).sum(self.dim, keepdim=True)

        def polar(vector: Tensor) -> tuple[Tensor, Tensor]:
            norm = torch.linalg.vector_norm(vector, dim=self.dim, keepdim=True)
            return norm, vector / norm.clamp(min=tiny)

        (x_norm, x_unit), (y_norm, y_unit) = polar(x.to(dtype)), polar(y.to(dtype))
        gap, r = polar(x_unit + y_unit)
        r = r * (gap > 8 * torch.finfo(dtype).eps)  # below that, its direction is rounding error
        turned = g - 2 * dot(g, r) * r + 2 * dot(g, y_unit) * x_unit
        ratio = y_norm / torch.where(x_norm > 0, x_norm, 1)
        return torch.where(x_norm > 0, ratio * turned, g).to(grad.dtype)


class Round(Layer):
    """Rounds to the nearest integer, ties to even.

    Args:
        rule: Its backward pass.
    """

    def __init__(self, rule: Rule = StraightThrough) -> None:
        super().__init__()
        self.set_backward_function(rule)

    def forward(self, x: Tensor) -> Tensor:
        return x.round()


class Sign(Layer):
    """1 where the input is at least 0, and -1 where it is less.

    Args:
        rule: Its backward pass.
    """

    def __init__(self, rule: Rule = StraightThrough) -> None:
        super().__init__()
        self.set_backward_function(rule)

    def forward(self, x: Tensor) -> Tensor:
        return torch.where(x.isnan(), x, (x >= 0).to(x.dtype) * 2 - 1)


class FakeQuantize(Layer):
    """`step · round(clamp(x / step, low, high))`: integer levels, in floating point.

    Args:
        bits: The levels are -2^(bits-1) to 2^(bits-1) - 1, or 0 to 2^bits - 1 if not `signed`.
        step: The initial value of the parameter `step`: a number, or a tensor that broadcasts
            against the input for one step per channel.
        signed: Whether there are negative levels.
        rule: Its backward pass.
    """

    def __init__(
        self,
        bits: int,
        step: float | Tensor = 1.0,
        *,
        signed: bool = True,
        rule: Rule = LearnedStepSize,
    ) -> None:
        super().__init__()
        if isinstance(bits, bool) or not isinstance(bits, int) or not 1 <= bits <= 24:
            raise ValueError(f"`bits` must be an integer from 1 to 24, got {bits!r}")
        if not isinstance(step, Tensor):
            step = torch.tensor(positive("step", step))
        elif not (step.is_floating_point() and ((step > 0) & step.isfinite()).all()):
            raise ValueError(f"`step` must hold positive, finite floats, got {step}")
        self.low = -(2 ** (bits - 1)) if signed else 0
        self.high = self.low + 2**bits - 1
        self.step = nn.Parameter(step.detach().clone())
        self.set_backward_function(rule)

    def forward(self, x: Tensor) -> Tensor:
        levels = _in_steps(x, self.step).clamp(self.low, self.high).round()
        # As for `x * step`, a step without dimensions leaves a float input's dtype alone.
        keeps = x.is_floating_point() and self.step.dim() == 0 and x.dim() > 0
        dtype = x.dtype if keeps else torch.promote_types(x.dtype, self.step.dtype)
        return (levels * self.step).to(dtype)

    @torch.no_grad()
    def calibrate(self, x: Tensor) -> "FakeQuantize":
        """Set `step` to LSQ's initial value, `2 · mean|x| / √high`, and return the layer."""
        wide = torch.promote_types(self.step.dtype, torch.float32)
        total = x.abs().to(wide).sum_to_size(self.step.shape)
        step = 2 * total * self.step.numel() / (max(x.numel(), 1) * math.sqrt(max(self.high, 1)))
        self.step.copy_(torch.where(step > 0, step, self.step))
        return self

    def extra_repr(self) -> str:
        return f"low={self.low}, high={self.high}"

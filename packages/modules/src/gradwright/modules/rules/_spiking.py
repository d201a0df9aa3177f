"""Surrogate gradients for a spike. The input x is the membrane potential minus the threshold."""

import math

import torch
from torch import Tensor

from .._placing.binding import Rule
from .._placing.layer import Layer
from .._rule.base import BackwardModule
from ._arguments import positive


class FastSigmoid(BackwardModule):
    """`g / (1 + slope · |x|)²`, from SuperSpike (Zenke and Ganguli, 2018).

    Args:
        slope: The larger, the narrower the surrogate.
    """

    saves = ("inputs",)
    linear = True

    def __init__(self, slope: float = 25.0) -> None:
        super().__init__()
        self.slope = positive("slope", slope)

    def backward(self, grad: Tensor) -> Tensor:
        x: Tensor = self._operands()[0]
        return grad * (1 + self.slope * x.abs()).reciprocal().square()


class ATan(BackwardModule):
    """`g · (α/2) / (1 + (π α x / 2)²)`, the derivative of `arctan(π α x / 2) / π`.

    From Fang et al. (2021).

    Args:
        alpha: The larger, the narrower and higher the surrogate.
    """

    saves = ("inputs",)
    linear = True

    def __init__(self, alpha: float = 2.0) -> None:
        super().__init__()
        self.alpha = positive("alpha", alpha)

    def backward(self, grad: Tensor) -> Tensor:
        x: Tensor = self._operands()[0]
        return grad * (self.alpha / 2) / (1 + (math.pi / 2 * self.alpha * x).square())


class Sigmoid(BackwardModule):
    """`g · slope · σ(slope · x) · σ(-slope · x)`, the derivative of `σ(slope · x)`.

    See Neftci et al. (2019). This form does not overflow far from the threshold.

    Args:
        slope: The larger, the narrower and higher the surrogate.
    """

    saves = ("inputs",)
    linear = True

    def __init__(self, slope: float = 25.0) -> None:
        super().__init__()
        self.slope = positive("slope", slope)

    def backward(self, grad: Tensor) -> Tensor:
        scaled = self.slope * self._operands()[0]
        return grad * (self.slope * torch.sigmoid(scaled) * torch.sigmoid(-scaled))


class Triangle(BackwardModule):
    """`g · height · max(0, 1 - |x| / width)` (Esser et al., 2016; Bellec et al., 2018).

    Args:
        width: The distance from the threshold at which the surrogate reaches zero.
        height: Its value at the threshold; Bellec et al. use 0.3.
    """

    saves = ("inputs",)
    linear = True

    def __init__(self, width: float = 1.0, height: float = 1.0) -> None:
        super().__init__()
        self.width = positive("width", width)
        self.height = positive("height", height)

    def backward(self, grad: Tensor) -> Tensor:
        x: Tensor = self._operands()[0]
        return grad * (self.height * (1 - x.abs() / self.width).relu())


class Spike(Layer):
    """1 where the input is positive, else 0. Call it on the potential minus the threshold.

    Args:
        rule: The surrogate.
    """

    def __init__(self, rule: Rule = ATan) -> None:
        super().__init__()
        self.set_backward_function(rule)

    def forward(self, x: Tensor) -> Tensor:
        return (x > 0).to(x.dtype)

"""Rules that turn an input gradient into an attribution."""

from typing import Any

import torch
from torch import Tensor

from .._rule.base import BackwardModule
from ._arguments import positive


class GuidedBackprop(BackwardModule):
    """For a ReLU: `max(g, 0) · [y > 0]` (Springenberg et al., 2015)."""

    saves = ("outputs",)

    def backward(self, grad: Tensor) -> Tensor:
        y: Tensor = self.outputs
        return grad.relu() * (y > 0)


class EpsilonLRP(BackwardModule):
    """The ε-rule of layer-wise relevance propagation: `vjp(g · y / (y + ε · sign y))`.

    The rule is from Bach et al. (2015), with sign 0 = 1, in the form of a modified gradient
    (Ancona et al., 2018). Put it on the linear, convolution and pooling layers of a ReLU network;
    the relevance of an input is then its value times its gradient.

    Args:
        epsilon: The stabiliser ε.
    """

    saves = ("outputs", "vjp")
    linear = True
    _inputs_alike = True

    def __init__(self, epsilon: float = 1e-6) -> None:
        super().__init__()
        self.epsilon = positive("epsilon", epsilon)

    def backward(self, grad: Tensor) -> Any:
        size = self.outputs.abs().to(torch.promote_types(grad.dtype, torch.float32))
        return self.vjp(grad * (size / (size + self.epsilon)).to(grad.dtype))

"""Feedback alignment."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.parameter import is_lazy

from .._rule.base import BackwardModule

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


class FeedbackAlignment(BackwardModule):
    """Sends the error back through a fixed random matrix B, not the weight: `g · B`.

    From Lillicrap et al. (2016). For `nn.Linear` and `nn.Conv1d` to `nn.Conv3d`. B has the weight's
    shape, is drawn from U(-1/√fan_in, 1/√fan_in) when the rule is attached, and is saved with the
    model as `<layer>.backward_rule.feedback`. Weight and bias keep their true gradients.

    Args:
        feedback: The matrix B, to use instead of a random one.
    """

    saves = ("inputs",)
    linear = True

    def __init__(self, feedback: Tensor | None = None) -> None:
        super().__init__()
        if feedback is not None and not isinstance(feedback, Tensor):
            raise TypeError(f"`feedback` must be a tensor, got {type(feedback).__name__}")
        self.register_buffer("feedback", None if feedback is None else feedback.detach().clone())

    def set_layer(self, layer: nn.Module | None) -> "FeedbackAlignment":
        if not isinstance(layer, (nn.Linear, *_CONVOLUTIONS)):
            raise TypeError(
                "FeedbackAlignment needs an nn.Linear, Conv1d, Conv2d or Conv3d, "
                f"got {type(layer).__name__}"
            )
        weight = layer.weight
        if is_lazy(weight):
            raise ValueError("FeedbackAlignment needs the weight's shape; run the lazy layer first")
        feedback = self.feedback
        if feedback is None:
            bound = 1 / math.sqrt(max(math.prod(weight.shape[1:]), 1))
            feedback = torch.empty_like(weight).uniform_(-bound, bound)
        elif feedback.shape != weight.shape:
            raise ValueError(
                f"`feedback` must have the weight's shape {tuple(weight.shape)}, "
                f"got {tuple(feedback.shape)}"
            )
        super().set_layer(layer)
        self.register_buffer("feedback", feedback.to(weight.device, weight.dtype))
        return self

    def backward(self, grad: Tensor) -> Tensor | None:
        if not self.needs_input_grad[0]:
            return None
        feedback: Tensor = self.feedback.to(grad.dtype)
        if isinstance(self.layer, nn.Linear):
            return grad @ feedback
        return self._transposed_convolution(grad, feedback)

    def _transposed_convolution(self, grad: Tensor, feedback: Tensor) -> Tensor:
        layer: Any = self.layer
        x = self._operands()[0]
        rank = feedback.dim() - 2
        margins: list[int] = []  # as `functional.pad` takes them: last axis first
        for axis in reversed(range(rank)):
            if isinstance(layer.padding, str):
                span = layer.dilation[axis] * (layer.kernel_size[axis] - 1)
                total = span if layer.padding == "same" else 0
            else:
                total = 2 * layer.padding[axis]
            margins += [total // 2, total - total // 2]
        mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
        padded, unpad = torch.func.vjp(lambda x: functional.pad(x, margins, mode), x)[:2]
        # A stride can leave the last rows of the input unread.
        unread = [
            (padded.shape[axis - rank] - layer.dilation[axis] * (layer.kernel_size[axis] - 1) - 1)
            % layer.stride[axis]
            for axis in range(rank)
        ]
        transposed = (
            functional.conv_transpose1d,
            functional.conv_transpose2d,
            functional.conv_transpose3d,
        )[rank - 1]
        spread = transposed(
            grad, feedback, None, layer.stride, 0, unread, layer.groups, layer.dilation
        )
        gradient: Tensor = unpad(spread.to(x.dtype))[0]
        return gradient

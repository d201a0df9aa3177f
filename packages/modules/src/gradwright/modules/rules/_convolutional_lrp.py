"""Relevance propagation through convolutional networks (Montavon et al., 2019).

As with `EpsilonLRP`, relevance travels as a gradient: that of an activation is its value times its
gradient. So the relevance that reaches a layer is `R = y · g`. A rule shares it out in proportion
to the terms of some other linear map z of the input, which takes the VJP of z with `R / z`.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._rule.base import BackwardModule
from .._runtime.views import view_of
from .._shared.torch_private import layers_of
from ._arguments import non_negative, number, positive

Self = TypeVar("Self", bound="_WeightedLRP")

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


class _WeightedLRP(BackwardModule):
    """For a layer that is linear in its input, with a `weight` and perhaps a `bias`."""

    saves = ("inputs",)
    linear = True

    def __init__(self, epsilon: float, norm: nn.Module | None) -> None:
        super().__init__()
        if norm is not None and not isinstance(norm, _BATCH_NORMS):
            raise TypeError(f"`norm` must be a batch norm, got {type(norm).__name__}")
        self.epsilon, self.norm = positive("epsilon", epsilon), norm

    def set_layer(self: Self, layer: nn.Module | None) -> Self:
        name, kind = type(self).__name__, type(layer).__name__
        if not isinstance(getattr(layer, "weight", None), Tensor):
            raise TypeError(f"{name} needs a linear or convolution module, got {kind}")
        if self.norm is not None and not isinstance(layer, (nn.Linear, *CONVOLUTIONS)):
            raise TypeError(f"{name} can fold `norm` into an nn.Linear or ConvNd only, got {kind}")
        return super().set_layer(layer)

    def backward(self, grad: Tensor) -> Tensor | None:
        if not self.needs_input_grad[0]:
            return None
        x = self._operands()[0]
        wide = torch.promote_types(x.dtype, torch.float32)
        weight, bias = self.weight.to(wide), getattr(self, "bias", None)
        bias, grad = None if bias is None else bias.to(wide), grad.to(wide)
        with torch.autocast(x.device.type, enabled=False):
            self._check_linear(x.to(wide), weight)
            if (affine := self._affine(wide)) is not None:
                weight, bias, grad = _folded(weight, bias, grad, *affine)
            return self._share(x.to(wide), weight, bias, grad).to(x.dtype)

    def _share(self, x: Tensor, weight: Tensor, bias: Tensor | None, grad: Tensor) -> Tensor:
        raise NotImplementedError

    def _affine(self, dtype: torch.dtype) -> tuple[Tensor, Tensor] | None:
        """The scale and shift of each channel that follow the layer, and count as part of it."""
        norm: Any = self.norm
        if norm is None:
            return None
        if norm.training or norm.running_var is None:
            raise RuntimeError("`norm` must use its running statistics; call `model.eval()`")
        scale = (norm.running_var.to(dtype) + norm.eps).rsqrt()
        scale = scale * norm.weight if norm.affine else scale
        shift = -scale * norm.running_mean
        return scale, shift + norm.bias if getattr(norm, "bias", None) is not None else shift

    def _map(self, weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
        """The layer's forward pass with another weight and bias."""
        values = {("attribute", "weight"): weight, ("attribute", "bias"): bias}
        layer = view_of(self.layer, values, torch.compiler.is_dynamo_compiling())
        return lambda x: type(layer).forward(layer, x)

    def _check_linear(self, x: Tensor, weight: Tensor) -> None:
        """A forward pass of the user's own may standardise the weight, or add an activation."""
        kind: Any = type(self.layer)
        if kind.forward in [plain.forward for plain in (nn.Linear, *CONVOLUTIONS)]:
            return
        if torch.compiler.is_dynamo_compiling():  # Dynamo answers by running the layer eagerly
            raise RuntimeError("torch.compile cannot check the layer; pass fullgraph=False")
        x, weight = x.detach(), weight.detach()
        whole = self._map(weight, None)(x)
        parts = self._map(weight.clamp(min=0), None)(2 * x) / 2
        parts = parts - self._map(weight.clamp(max=0), None)(-x)
        apart = (whole - parts).norm() > 0.02 * whole.norm() + self.epsilon  # TF32 rounds coarsely
        if layers_of(apart)[-1].any():
            raise RuntimeError(
                "the layer must be linear in its input and in its `weight`, which this one is not; "
                "use EpsilonLRP on it"
            )

    def _stable(self, z: Tensor) -> Tensor:
        return torch.where(z >= 0, z + self.epsilon, z - self.epsilon)


def _folded(
    weight: Tensor, bias: Tensor | None, grad: Tensor, scale: Tensor, shift: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The weight, bias and cotangent of a layer and the map that follows it, taken as one layer."""
    per_channel = scale.view(-1, *[1] * (weight.dim() - 2))
    grad = grad / torch.where(per_channel == 0, 1, per_channel)
    return weight * per_channel[..., None], shift if bias is None else scale * bias + shift, grad


def _clamped(bias: Tensor | None, **bounds: float) -> Tensor | None:
    return None if bias is None else bias.clamp(**bounds)


class GammaLRP(_WeightedLRP):
    """The γ-rule, which favours the terms that agree in sign with the output.

    For positive inputs and outputs, it shares relevance by the weights `w + γ · max(w, 0)`
    (Montavon et al., 2019). Other signs follow Andéol et al. (2021).

    Args:
        gamma: γ. At 0 this is `EpsilonLRP`, and as it grows it nears `ZPlusLRP`.
        epsilon: Keeps the denominators away from zero.
        norm: The batch norm that follows the layer, to be treated as part of it.
    """

    def __init__(
        self, gamma: float = 0.25, *, epsilon: float = 1e-6, norm: nn.Module | None = None
    ) -> None:
        super().__init__(epsilon, norm)
        self.gamma = non_negative("gamma", gamma)

    def _share(self, x: Tensor, weight: Tensor, bias: Tensor | None, grad: Tensor) -> Tensor:
        y = self._map(weight, bias)(x)
        up, down = weight.clamp(min=0), weight.clamp(max=0)
        positive_terms = self._map(up, _clamped(bias, min=0))(x.clamp(min=0))
        positive_terms = positive_terms + self._map(down, None)(x.clamp(max=0))
        z = y + self.gamma * torch.where(y > 0, positive_terms, y - positive_terms)
        share = y * grad / self._stable(z)
        pull_up = torch.func.vjp(self._map(weight + self.gamma * up, None), x)[1]
        pull_down = torch.func.vjp(self._map(weight + self.gamma * down, None), x)[1]
        above, below = share * (y > 0), share * (y < 0)
        for_positive = pull_up(above)[0] + pull_down(below)[0]
        return torch.where(x >= 0, for_positive, pull_down(above)[0] + pull_up(below)[0])


class ZPlusLRP(_WeightedLRP):
    """The z⁺-rule, which shares relevance among the positive terms alone (Montavon et al., 2017).

    Args:
        epsilon: Keeps the denominators away from zero.
        norm: The batch norm that follows the layer, to be treated as part of it.
    """

    def __init__(self, *, epsilon: float = 1e-6, norm: nn.Module | None = None) -> None:
        super().__init__(epsilon, norm)

    def _share(self, x: Tensor, weight: Tensor, bias: Tensor | None, grad: Tensor) -> Tensor:
        up, down = weight.clamp(min=0), weight.clamp(max=0)
        z_up, pull_up = torch.func.vjp(self._map(up, _clamped(bias, min=0)), x.clamp(min=0))[:2]
        z_down, pull_down = torch.func.vjp(self._map(down, None), x.clamp(max=0))[:2]
        share = self._map(weight, bias)(x) * grad / self._stable(z_up + z_down)
        return torch.where(x >= 0, pull_up(share)[0], pull_down(share)[0])


class ZBoxLRP(_WeightedLRP):
    """The z^B-rule, for a first layer whose inputs lie in a box (Montavon et al., 2017).

    It shares relevance by the terms `x · w - low · max(w, 0) - high · min(w, 0)`. A pixel of value
    zero can be relevant, so the input's gradient is **the relevance itself**: do not multiply it by
    the input.

    Args:
        low: The least value of an input: a number, or a tensor that broadcasts against it.
        high: The greatest.
        epsilon: Keeps the denominators away from zero.
        norm: The batch norm that follows the layer, to be treated as part of it.
    """

    def __init__(
        self,
        low: float | Tensor,
        high: float | Tensor,
        *,
        epsilon: float = 1e-6,
        norm: nn.Module | None = None,
    ) -> None:
        super().__init__(epsilon, norm)
        self.low, self.high = (
            bound.detach()
            if isinstance(bound, Tensor)
            else torch.tensor(number(name, bound), dtype=torch.float64)
            for name, bound in (("low", low), ("high", high))
        )
        if (self.low > self.high).any():
            raise ValueError(f"`low` must be at most `high`, got {low} and {high}")

    def _share(self, x: Tensor, weight: Tensor, bias: Tensor | None, grad: Tensor) -> Tensor:
        above, below = x - self.low.to(x), x - self.high.to(x)
        z_up, pull_up = torch.func.vjp(self._map(weight.clamp(min=0), None), above)[:2]
        z_down, pull_down = torch.func.vjp(self._map(weight.clamp(max=0), None), below)[:2]
        share = self._map(weight, bias)(x) * grad / self._stable(z_up + z_down)
        relevance: Tensor = above * pull_up(share)[0] + below * pull_down(share)[0]
        return relevance

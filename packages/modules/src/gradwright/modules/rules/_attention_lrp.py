"""Attention-aware relevance propagation for transformers (Achtibat et al., 2024).

Relevance travels as a gradient: that of an activation is its value times its gradient. For linear
layers, sums and softmax, the paper's rules are then the true gradient, so they need none here.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._rule import BackwardModule
from .._state.nests import leaves, map_tensors


class IdentityLRP(BackwardModule):
    """For an elementwise function, whose input takes all its relevance: `g · y / x`, 0 at x = 0."""

    saves = ("inputs", "outputs")
    linear = True

    def backward(self, grad: Tensor) -> Tensor:
        return _times_ratio(grad, self.outputs, self._operands()[0])


def _times_ratio(grad: Tensor, y: Tensor, x: Tensor) -> Tensor:
    if y.shape != x.shape:
        raise RuntimeError(
            f"the output must have the input's shape {tuple(x.shape)}, got {tuple(y.shape)}"
        )
    return grad * torch.where(x == 0, 0, y / torch.where(x == 0, 1, x))


class UniformLRP(BackwardModule):
    """For a product of n factors that depend on the input, which share alike: `vjp(g) / n`.

    A factor counts if this pass needs its gradient and it is not a parameter, so scaling by a
    constant or a weight keeps its true gradient. `scaled_dot_product_attention` counts as its two
    products: the query and the key get a quarter each, and the value half.
    """

    saves = ("inputs", "vjp")
    linear = True

    def backward(self, grad: Tensor) -> Any:
        varies = [
            isinstance(x, Tensor) and not isinstance(x, nn.Parameter) and self.needs_grad(x)
            for x in leaves(self._operands())
        ]
        true = self.vjp(grad)
        op = getattr(self.layer, "op", None)
        if op in ("addmm", "baddbmm"):  # a sum of the first input and a product
            count = max(sum(varies[1:3]), 1)
            return true[0], *map_tensors(lambda gradient: gradient / count, true[1:])
        if op != "scaled_dot_product_attention":
            return map_tensors(lambda gradient: gradient / max(sum(varies), 1), true)
        query, key, value, *mask = varies
        outer = max((query or key or any(mask)) + value, 1)
        scores = outer * max(query + key, 1)
        shares = [scores, scores, *[outer] * (len(true) - 2)]
        return tuple(None if g is None else g / n for g, n in zip(true, shares, strict=True))


class NormalizationLRP(BackwardModule):
    """For layer norm and RMS norm: the gradient with the standard deviation held constant.

    It takes `nn.LayerNorm`, `nn.RMSNorm` and their functions. Any other module is taken for an RMS
    norm that is written out, as in most language models, for which this is `IdentityLRP`.
    """

    saves = ("inputs", "outputs")
    linear = True

    def backward(self, grad: Tensor) -> Tensor:
        layer: Any = self.layer
        x, op = self._operands()[0], getattr(layer, "op", None)
        centred = op == "layer_norm" or isinstance(layer, nn.LayerNorm)
        if op in ("layer_norm", "rms_norm"):
            names = ("input", "normalized_shape", "weight", *["bias"] * centred, "eps")
            given = dict(zip(names, self._running("inputs").positional(), strict=False))
            given.update(self.kwargs)
            shape, weight = given["normalized_shape"], given.get("weight")
            eps = given.get("eps", 1e-5 if centred else None)
        elif isinstance(layer, (nn.LayerNorm, nn.RMSNorm)):
            shape, weight, eps = layer.normalized_shape, layer.weight, layer.eps
        elif op is None and getattr(layer, "bias", None) is None:
            return _times_ratio(grad, self.outputs, x)
        else:
            raise RuntimeError("the layer must be a layer norm, or an RMS norm without a bias")
        dims = list(range(-1 if isinstance(shape, int) else -len(shape), 0))
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        grad = grad.to(wide.dtype) if weight is None else grad.to(wide.dtype) * weight
        if centred:
            wide, grad = wide - wide.mean(dims, True), grad - grad.mean(dims, True)
        eps = torch.finfo(wide.dtype).eps if eps is None else eps
        gradient: Tensor = grad * (wide.square().mean(dims, True) + eps).rsqrt()
        return gradient.to(x.dtype)


def transformer_lrp(model: nn.Module) -> dict[Any, BackwardModule]:
    """The `rules` for `override` that explain a transformer.

    Products and attention get `UniformLRP`, activations `IdentityLRP`, and layer and RMS norms
    `NormalizationLRP`. Hugging Face's activations and norms that are written out in plain ops are
    found by their classes. The relevance of an embedding is its value times its gradient.

    Args:
        model: The model, in evaluation mode.
    """
    kinds = dict.fromkeys(type(module) for module in model.modules())
    activations = [kind for kind in kinds if kind.__module__ == "transformers.activations"]
    norms = [kind for kind in kinds if kind.__name__.endswith(("RMSNorm", "T5LayerNorm"))]
    products = (torch.mul, torch.matmul, torch.mm, torch.bmm, torch.baddbmm, torch.einsum)
    elementwise = (functional.relu, functional.gelu, functional.silu, functional.mish, torch.tanh)
    return {
        (*products, functional.scaled_dot_product_attention): UniformLRP(),
        (*elementwise, *activations): IdentityLRP(),
        (functional.layer_norm, functional.rms_norm, *norms): NormalizationLRP(),
    }

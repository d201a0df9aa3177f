"""Attention-aware relevance propagation for transformers (Achtibat et al., 2024).

Relevance travels as a gradient: that of an activation is its value times its gradient. For linear
layers, sums and softmax, the paper's rules are then the true gradient, so they need none here.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .._functions.spellings import spelling_of
from .._rule.base import BackwardModule
from .._shared.nests import Placeholder, leaves, map_leaves

_NORMS = ("layer_norm", "rms_norm")
_ROOTS = ("sqrt", "rsqrt", "std", "norm", "linalg_norm", "linalg_vector_norm")
_RMS_NAMES = ("RMSNorm", "T5LayerNorm")  # how the names of classes that are RMS norms end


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

    A factor counts if this pass needs its gradient and it is not a parameter or a view of one, so
    scaling by a constant or a weight keeps its true gradient. `scaled_dot_product_attention` counts
    as its two products: the query and the key get a quarter each, and the value half.
    """

    saves = ("inputs", "vjp")
    linear = True

    def backward(self, grad: Tensor) -> Any:
        run = self._running("inputs")
        varies = [
            isinstance(x, Placeholder) and x.index not in run.call.weights and run.needs(x.index)
            for x in leaves(run.call.inputs)
        ]
        true = self.vjp(grad)
        op = getattr(self.layer, "op", None)
        if op in ("addmm", "baddbmm"):  # a sum of the first input and a product
            count = max(sum(varies[1:3]), 1)
            return true[0], *map_leaves(lambda gradient: gradient / count, true[1:])
        if op != "scaled_dot_product_attention":
            return map_leaves(lambda gradient: gradient / max(sum(varies), 1), true)
        query, key, value, *mask = varies
        outer = max((query or key or any(mask)) + value, 1)
        scores = outer * max(query + key, 1)
        shares = [scores, scores, *[outer] * (len(true) - 2)]
        return tuple(None if g is None else g / n for g, n in zip(true, shares, strict=True))


class NormalizationLRP(BackwardModule):
    """For layer norm and RMS norm: the gradient with the standard deviation held constant.

    It takes `nn.LayerNorm`, `nn.RMSNorm` and their functions, and modules that write such a norm
    out in plain ops, as most language models do. In those, every square root is held constant.
    """

    saves = ("inputs", "outputs")
    linear = True

    def backward(self, grad: Tensor) -> Tensor:
        layer: Any = self.layer
        x, op, kind = self._operands()[0], getattr(layer, "op", None), type(layer)
        run = self._running("inputs")
        if op in _NORMS:
            settings = _settings(op, run.positional(), self.kwargs)
        elif kind.forward in (nn.LayerNorm.forward, nn.RMSNorm.forward):
            op = "layer_norm" if isinstance(layer, nn.LayerNorm) else "rms_norm"
            settings = _settings(op, [x, layer.normalized_shape, layer.weight], {"eps": layer.eps})
        elif op is not None or any(self.needs_input_grad[1:]):
            raise RuntimeError("the layer must be a layer norm or an RMS norm of one input")
        elif kind.__name__.endswith(_RMS_NAMES) and getattr(layer, "bias", None) is None:
            return _times_ratio(grad, self.outputs, x)  # its forward may be a fused kernel
        else:
            return self._written_out(grad, *run.positional())
        weight = settings["weight"]
        grad = grad.to(torch.promote_types(x.dtype, torch.float32))
        # With the deviation held, normalising is a symmetric linear map, and so its own VJP.
        return _normalized(op, grad if weight is None else grad * weight, settings).to(x.dtype)

    def _written_out(self, grad: Tensor, x: Tensor, *others: Any) -> Tensor:
        holding, kwargs = _HoldingDeviations(), self.kwargs

        def forward(x: Tensor) -> Any:
            with holding:
                return self.forward(x.clone(), *others, **kwargs)

        y, pull_back = torch.func.vjp(forward, x)[:2]
        if not holding.found:
            raise RuntimeError(
                "the layer must be a layer norm or an RMS norm, but it takes no square root"
            )
        gradient: Tensor = pull_back(grad.to(y.dtype))[0]
        return gradient


def _settings(op: str, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a norm's function, by name."""
    centred = op == "layer_norm"
    names = ("input", "normalized_shape", "weight", *["bias"] * centred, "eps")
    defaults = {"weight": None, "bias": None, "eps": 1e-5 if centred else None}
    return {**defaults, **dict(zip(names, args, strict=False)), **kwargs}


def _normalized(op: Any, value: Tensor, settings: dict[str, Any]) -> Tensor:
    """`value`, centred if the norm centres, over the standard deviation of the norm's input."""
    x, shape, eps = settings["input"], settings["normalized_shape"], settings["eps"]
    dims = list(range(-1 if isinstance(shape, int) else -len(shape), 0))
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    if op == "layer_norm":
        x, value = x - x.mean(dims, True), value - value.mean(dims, True)
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    normalized: Tensor = value * (x.square().mean(dims, True) + eps).rsqrt()
    return normalized


class _HoldingDeviations(TorchFunctionMode):
    """Runs a norm's forward pass with no gradient through its standard deviation."""

    found = False

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        op, kwargs = spelling_of(func).op, kwargs or {}
        if op in _NORMS:
            self.found, given = True, _settings(op, args, kwargs)
            x = given["input"]
            y = _normalized(op, x, {**given, "input": x.detach()})
            y = y if given["weight"] is None else y * given["weight"]
            return (y if given["bias"] is None else y + given["bias"]).to(x.dtype)
        result = func(*args, **kwargs)
        halves = op == "pow" and any(type(a) is float and abs(a) == 0.5 for a in args[1:])
        if op in _ROOTS or halves:
            self.found = True
            return result.detach_() if spelling_of(func).inplace else result.detach()
        return result


def _is_written_out_norm(module: nn.Module) -> bool:
    kind = type(module)
    if kind.__name__.endswith(_RMS_NAMES):
        return True
    if "Norm" not in kind.__name__ or any(module.children()):
        return False
    code = getattr(inspect.unwrap(kind.forward), "__code__", None)
    names = set(getattr(code, "co_names", ()))
    # Without a statistic of its input, it is a frozen batch norm or the like, which is linear.
    return bool(names & {*_ROOTS, "pow"}) and bool(names & {"mean", "var", "var_mean", "std"})


def transformer_lrp(model: nn.Module) -> dict[Any, BackwardModule]:
    """The `rules` for `override` that explain a transformer.

    Products and attention get `UniformLRP`, activations `IdentityLRP`, and layer and RMS norms
    `NormalizationLRP`. Hugging Face's activations and norms that are written out in plain ops are
    found by their classes. The relevance of an embedding is its value times its gradient.

    Args:
        model: The model, in evaluation mode.
    """
    kinds = dict.fromkeys(type(module) for module in model.modules())
    activations = [
        kind
        for kind in kinds
        if kind.__module__ == "transformers.activations"
        or (kind.__module__.startswith("transformers.") and kind.__name__.lower().endswith("gelu"))
    ]
    norms = dict.fromkeys(map(type, filter(_is_written_out_norm, model.modules())))
    products = (torch.mul, torch.matmul, torch.mm, torch.bmm, torch.baddbmm, torch.einsum)
    names = ("relu", "gelu", "silu", "mish", "elu", "selu", "celu", "hardswish")
    elementwise = [torch.tanh, *[getattr(functional, name) for name in names]]
    return {
        (*products, functional.scaled_dot_product_attention): UniformLRP(),
        (*elementwise, *activations): IdentityLRP(),
        (functional.layer_norm, functional.rms_norm, *norms): NormalizationLRP(),
    }

"""Attention-aware relevance propagation for transformers (Achtibat et al., 2024).

Relevance travels as a gradient: that of an activation is its value times its gradient. For linear
layers, sums and softmax, the paper's rules are then the true gradient, so they need none here.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._functions.spellings import spelling_of
from .._rule.base import BackwardModule
from .._shared.nests import Placeholder, leaves, map_leaves
from ._relevance_graph import edge_to

_NORMS = ("layer_norm", "rms_norm", "group_norm")
_ROOTS = ("sqrt", "rsqrt", "std", "norm", "linalg_norm", "linalg_vector_norm")


class IdentityLRP(BackwardModule):
    """For an elementwise function, whose input takes all its relevance: `g · y / x`, 0 at x = 0."""

    saves = ("inputs", "outputs")
    linear = True

    def backward(self, grad: Tensor) -> Tensor:
        x, y = self._operands()[0], self.outputs
        if y.shape != x.shape:
            raise RuntimeError(
                f"the output must have the input's shape {tuple(x.shape)}, got {tuple(y.shape)}"
            )
        return grad * torch.where(x == 0, 0, y / torch.where(x == 0, 1, x))


class UniformLRP(BackwardModule):
    """For a product of n factors that depend on the input, which share alike: `vjp(g) / n`.

    A factor counts if this pass needs its gradient and it is not computed from parameters alone, so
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
        if not run.call.traced:
            pairs = zip(varies, leaves(self._operands()), strict=True)
            of_input = [counts and edge_to(x) is not None for counts, x in pairs]
            varies = of_input if any(of_input) else varies  # the input may be a parameter itself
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
    """For layer, RMS and group norm: the gradient with the standard deviation held constant.

    It takes torch's modules and functions for these, and modules that write such a norm out in
    plain ops, as most language models do. In those, every square root is held constant.
    """

    saves = ("inputs",)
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
        else:
            return self._written_out(grad, *run.positional())
        weight = _per_entry(op, settings["weight"], x)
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
    centred = op != "rms_norm"
    names = (
        "input",
        "num_groups" if op == "group_norm" else "normalized_shape",
        "weight",
        *["bias"] * centred,
        "eps",
    )
    defaults = {"weight": None, "bias": None, "eps": 1e-5 if centred else None}
    return {**defaults, **dict(zip(names, args, strict=False)), **kwargs}


def _per_entry(op: Any, values: Tensor | None, x: Tensor) -> Any:
    """A norm's weight or bias, in a shape that broadcasts against its input."""
    if op != "group_norm" or values is None:
        return values
    return values.view(-1, *[1] * (x.dim() - 2))


def _normalized(op: Any, value: Tensor, settings: dict[str, Any]) -> Tensor:
    """`value`, centred if the norm centres, over the standard deviation of the norm's input."""
    x, eps = settings["input"], settings["eps"]
    if op == "group_norm":
        groups = [len(x), settings["num_groups"], -1]
    else:
        shape = settings["normalized_shape"]
        groups = [*x.shape[: -1 if isinstance(shape, int) else -len(shape)], -1]
    if x.numel() == 0:
        return value
    rows = x.to(torch.promote_types(x.dtype, torch.float32)).reshape(groups)
    value = value.reshape(groups)
    if op != "rms_norm":
        rows, value = rows - rows.mean(-1, True), value - value.mean(-1, True)
    eps = torch.finfo(rows.dtype).eps if eps is None else eps
    normalized: Tensor = value * (rows.square().mean(-1, True) + eps).rsqrt()
    return normalized.reshape(x.shape)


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
            y = y if given["weight"] is None else y * _per_entry(op, given["weight"], x)
            return (y if given["bias"] is None else y + _per_entry(op, given["bias"], x)).to(
                x.dtype
            )
        result = func(*args, **kwargs)
        halves = op == "pow" and any(type(a) is float and abs(a) == 0.5 for a in args[1:])
        if op in _ROOTS or halves:
            self.found = True
            return result.detach_() if spelling_of(func).inplace else result.detach()
        return result

"""Ops whose higher derivatives torch gets wrong: the same in plain ops, or a refusal."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._data import sparse
from .._shared import torch_private as private


def _normalised(x: Tensor, dims: list[int], eps: float, weight: Any, bias: Any) -> Tensor:
    centred = x - x.mean(dims, keepdim=True)
    y = centred * (centred.square().mean(dims, keepdim=True) + eps).rsqrt()
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def _per_channel(x: Tensor, dims: list[int], eps: float, *affine: Tensor | None) -> Tensor:
    shape = (-1, *[1] * (x.ndim - 2))
    return _normalised(x, dims, eps, *(t if t is None else t.reshape(shape) for t in affine))


def _layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    rank = len(normalized_shape)
    if input.shape[-rank:] != tuple(normalized_shape):
        return F.layer_norm(input, normalized_shape)  # raises torch's own error
    return _normalised(input, [*range(-rank, 0)], eps, weight, bias)


# The running statistics are left alone: a residual is evaluated many times for one call.


def _batch_norm(x: Tensor, *running: Any, **options: Any) -> Tensor:
    if not options["training"]:
        return F.batch_norm(x, *running, **options)
    dims = [0, *range(2, x.ndim)]
    return _per_channel(x, dims, options["eps"], options["weight"], options["bias"])


def _instance_norm(x: Tensor, **options: Any) -> Tensor:
    if not options["use_input_stats"]:
        return F.instance_norm(x, **options)
    return _per_channel(x, [*range(2, x.ndim)], options["eps"], options["weight"], options["bias"])


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    return v * (g / torch.norm_except_dim(v, 2, dim))


def _logcumsumexp(input: Tensor, dim: int, **options: Any) -> Tensor:
    if options or not input.is_floating_point() or input.ndim == 0:
        return torch.logcumsumexp(input, dim, **options)
    sums, length = input.clone(), input.size(dim)
    for shift in (2**k for k in range((length - 1).bit_length())):  # a parallel prefix sum
        done, rest = sums.split([shift, length - shift], dim)
        pairs = torch.stack([rest, sums.narrow(dim, 0, length - shift)])
        sums = torch.cat([done, pairs.clamp(min=torch.finfo(sums.dtype).min).logsumexp(0)], dim)
    return sums.masked_fill(input.detach().logcumsumexp(dim) == -math.inf, -math.inf)


UNFUSED: dict[Any, Callable[..., Any]] = {
    F.layer_norm: _layer_norm,
    torch.layer_norm: _layer_norm,
    F.batch_norm: _batch_norm,
    F.instance_norm: _instance_norm,
    torch._weight_norm: _weight_norm,
    torch.logcumsumexp: _logcumsumexp,
    Tensor.logcumsumexp: _logcumsumexp,
    **sparse.PRODUCTS,
}


def _has_zero(name: str) -> Callable[[Any], Any]:
    return lambda node: (private.saved(node, name) == 0).any()


def _is_training(node: Any) -> Any:
    return private.saved(node, "training", "train", default=True)


def _repeats_indices(node: Any) -> Any:
    rank = int(node.name()[len("MaxUnpool")])
    return (private.saved(node, "indices").flatten(-rank).sort().values.diff() == 0).any()


# The start of a node's name -> the first order that is wrong, and when. The norms get here only
# from code that a torch function mode cannot see into, such as TorchScript.
_FAULTY: dict[str, tuple[int, Callable[[Any], Any]]] = {
    "AsStridedScatterBackward": (1, bool),
    "MaxUnpool": (1, _repeats_indices),
    "NormalBackward": (1, bool),
    "WeightNormInterfaceBackward": (2, bool),
    "LogcumsumexpBackward": (2, bool),  # wherever a cotangent is zero
    "PowBackward1": (2, _has_zero("exponent")),
    "LinalgDetBackward": (2, _has_zero("result")),
    "SpecialI1Backward": (3, _has_zero("self")),
    "NativeLayerNormBackward": (3, bool),
    **dict.fromkeys(
        ("NativeBatchNorm", "BatchNorm", "CudnnBatchNorm", "MiopenBatchNorm"), (3, _is_training)
    ),
}
_NAMES = tuple(_FAULTY)


def first_wrong_order(nodes: Sequence[Any]) -> tuple[float, str]:
    """Return the lowest order at which torch's derivative of some node is wrong, and its name."""
    suspects = [node for node in nodes if node.name().startswith(_NAMES)]
    faults = [
        (order, node.name())
        for node in suspects
        for start, (order, applies) in _FAULTY.items()
        if node.name().startswith(start) and applies(node)
    ]
    return min(faults, default=(math.inf, ""))

"""Fused ops written out in plain ones, whose rules then apply.

Each function gets a step and the operands that its row names. It may be off by a constant.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..._shared.ops.formulas import plain_attention
from .jet import NotCoveredError
from .step import Step


def _cdist(step: Step, a: Tensor, b: Tensor) -> Tensor:
    offsets = a.unsqueeze(-2) - b.unsqueeze(-3)
    distances: Tensor = torch.linalg.vector_norm(offsets, step.saved("p", default=2), -1)
    return distances


def _pdist(step: Step, x: Tensor) -> Tensor:
    rows, columns = torch.triu_indices(len(x), len(x), 1, device=x.device)
    distances: Tensor = torch.linalg.vector_norm(x[rows] - x[columns], step.saved("p"), -1)
    return distances


def _attention(step: Step, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    if step.saved("dropout_p"):
        raise NotCoveredError
    mask = step.saved("attn_mask", "attn_bias", default=None)
    return plain_attention(query, key, value, mask, step.saved("scale"), step.saved("is_causal"))


def _standardised(step: Step, x: Tensor) -> Tensor:
    """Normalise runs of elements, one for each saved factor. Only that factor knows `eps`."""
    factor = step.saved("result2").detach().reshape(-1, 1)
    rows = x.reshape(len(factor), -1)
    scaled: Tensor = (rows - rows.mean(1, keepdim=True)) * factor
    variance = (scaled * scaled).mean(1, keepdim=True)
    return (scaled * (variance - variance.detach() + 1).rsqrt()).reshape(x.shape)


def _layer_norm(step: Step, x: Tensor, weight: Tensor | None) -> Tensor:
    return _standardised(step, x) if weight is None else _standardised(step, x) * weight


def _by_channel(x: Tensor, factor: Tensor | None) -> Tensor:
    return x if factor is None else x * factor.view(-1, *[1] * (x.ndim - 2))


def _group_norm(step: Step, x: Tensor, weight: Tensor | None) -> Tensor:
    return _by_channel(_standardised(step, x), weight)


def _batch_norm(step: Step, x: Tensor) -> Tensor:
    if step.saved("training", default=False):
        raise NotCoveredError
    factor = (step.saved("running_var") + step.saved("eps")).rsqrt()
    return _by_channel(_by_channel(x, factor), step.saved("weight"))


_KERNELS = "flash_attention_for_cpu flash_attention efficient_attention cudnn_attention"

# For each op, the function, and the saved names of the node's first operands.
PLAIN: dict[str, tuple[Callable[..., Tensor], str]] = {
    "cdist": (_cdist, "x1 x2"),
    "euclidean_dist": (_cdist, "x1 x2"),
    "pdist": (_pdist, "self"),
    "native_layer_norm": (_layer_norm, "input weight"),
    "native_group_norm": (_group_norm, "input weight"),
    "native_batch_norm": (_batch_norm, "input"),
    **{f"scaled_dot_product_{k}": (_attention, "query key value") for k in _KERNELS.split()},
}

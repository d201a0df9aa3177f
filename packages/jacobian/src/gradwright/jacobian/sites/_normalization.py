"""Normalisations `y = x̂ * weight + bias`: the weight's gradient is `Σ g * x̂`, the bias's `Σ g`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._graph.ops import Arrange, Use
from .._graph.passages import leading, per_slot
from .._graph.site import Link, Site
from ._broadcast import sum_units
from ._registry import built_in

_WEIGHT, _BIAS = 1, 2


_over_samples = leading(lambda link: len(link.shape) - len(link.site.saved("normalized_shape")))


@built_in("NativeLayerNormBackward0", _over_samples)
def layer_norm(site: Site, slot: int) -> Use | None:
    def weight_rows(cotangent: Tensor, arrange: Arrange) -> Tensor:
        x, mean, rstd = (arrange(site.saved(name)) for name in ("input", "result1", "result2"))
        return sum_units((x - mean).mul_(rstd).mul_(cotangent))

    dims = range(len(site.shape) - len(site.saved("normalized_shape")))
    return {_WEIGHT: Use(dims, weight_rows), _BIAS: Use(dims, lambda g, _: sum_units(g))}.get(slot)


@built_in("FusedRmsNormBackward0", _over_samples)
def fused_rms_norm(site: Site, slot: int) -> Use | None:
    """On the CPU torch composes RMS norm of elementwise operations, and `multiply` serves it."""

    def rows(cotangent: Tensor, arrange: Arrange) -> Tensor:
        rstd = site.saved("result1").reshape(*site.shape[:outer], *[1] * trailing)
        return sum_units(arrange(site.saved("input")) * arrange(rstd) * cotangent)

    trailing = len(site.saved("normalized_shape"))
    outer = len(site.shape) - trailing
    return Use(range(outer), rows) if slot == _WEIGHT else None


@built_in("NativeGroupNormBackward0", per_slot([0]))
def group_norm(site: Site, slot: int) -> Use | None:
    def weight_rows(cotangent: Tensor, arrange: Arrange) -> Tensor:
        # Seen as one sample with everyone's channels, torch's kernel gives each its own gradient.
        channels, area = cotangent.shape[:3].numel(), math.prod(site.shape[2:])
        x = arrange(site.saved("input"))
        mean, rstd = (arrange(site.saved(name)).reshape(1, -1) for name in ("result1", "result2"))
        _, gradient, _ = torch.ops.aten.native_group_norm_backward(
            cotangent.contiguous().view(1, channels, area),
            x.contiguous().view(1, channels, area),
            mean.contiguous(),
            rstd.contiguous(),
            cotangent.new_ones(channels),
            *(1, channels, area, mean.numel()),
            [False, True, False],
        )
        return sum_units(gradient.view(cotangent.shape[:3]))

    return {_WEIGHT: Use([0], weight_rows), _BIAS: Use([0], channel_sums)}.get(slot)


def _over_channels(link: Link) -> Sequence[int | None]:
    if link.slot > 0:
        return [None, 0]
    return [None, 1] if link.site.saved("training") else range(len(link.shape))


@built_in(
    "NativeBatchNormBackward0 CudnnBatchNormBackward0 MiopenBatchNormBackward0",
    _over_channels,
    mixes=True,
)
def batch_norm(site: Site, slot: int) -> Use | None:
    """In training mode this mixes the samples below it, but its own parameters are still sums."""

    def weight_rows(cotangent: Tensor, arrange: Arrange) -> Tensor:
        if site.saved("training"):
            mean, rstd = site.saved("result1"), site.saved("result2")
        else:
            eps = site.saved("eps" if site.node.name().startswith("Native") else "epsilon")
            mean = site.saved("running_mean")
            rstd = (site.saved("running_var").to(cotangent.dtype) + eps).rsqrt()
        centred = arrange(site.saved("input")) - mean.view(-1, *[1] * (len(site.shape) - 2))
        rows: Tensor = channel_sums(centred.mul_(cotangent), arrange) * rstd
        return rows

    return {_WEIGHT: Use([0], weight_rows), _BIAS: Use([0], channel_sums)}.get(slot)


def channel_sums(terms: Tensor, arrange: Arrange) -> Tensor:
    """Sum `[m, T, channels, *space]` to `[m, channels]`."""
    return terms.sum([1, *range(3, terms.ndim)])

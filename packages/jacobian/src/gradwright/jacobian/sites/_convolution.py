"""Convolutions of any rank.

A convolution is a matrix product with the input's patches, so its weight's gradient is
`Σ g[position] ⊗ patch[position]`. A transposed convolution is its adjoint: the same holds with the
input and the cotangent exchanged.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._graph.ops import Arrange, Use
from .._graph.passages import per_slot
from .._graph.site import Site
from .._linalg.outer import Outer, form_all
from .._linalg.precision import at_least_float32
from .._linalg.products import piece_size
from ._normalization import channel_sums
from ._registry import built_in


class _Geometry(NamedTuple):
    weight: tuple[int, ...]
    groups: int
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]


@built_in("ConvolutionBackward0", per_slot([0]))
def convolution(site: Site, slot: int) -> Use | None:
    def per_axis(name: str) -> tuple[int, ...]:
        values: tuple[int, ...] = site.saved(name)
        return values * (len(site.shape) - 2) if len(values) == 1 else values

    def weight_rows(cotangent: Tensor, arrange: Arrange) -> Tensor | Outer:
        geometry = _Geometry(
            site.input_shape(1),
            site.saved("groups"),
            *map(per_axis, ("stride", "padding", "dilation")),
        )
        image = arrange(site.saved("input"))
        if site.saved("transposed"):
            return _rows(cotangent, image, geometry)
        if geometry.groups > 1 and geometry.weight[1] < 8:
            dtype = at_least_float32(cotangent.dtype)
            return _rows_as_groups(image.to(dtype), cotangent.to(dtype), geometry)
        return _rows(image, cotangent, geometry)

    if slot != 1:
        return Use([0], channel_sums) if slot == 2 else None
    outputs, *patch = site.input_shape(1)
    positions = math.prod(site.shape[2:])
    size = site.shape[0] * positions * (outputs + math.prod(patch))
    return Use([0], weight_rows, narrow=True, factor_size=size if 2 * positions < outputs else None)


def _rows(image: Tensor, response: Tensor, geometry: _Geometry) -> Tensor | Outer:
    """Return the rows, or factors if those are much smaller. Inputs are `[m, T, C, *space]`."""
    terms = response.shape[1] * response.shape[3:].numel()
    if 2 * terms < geometry.weight[0] // geometry.groups:
        return _factors(image, response, geometry)
    patch_elements = terms * geometry.groups * math.prod(geometry.weight[1:])
    step = max(1, piece_size(image.device) // patch_elements)
    pairs = zip(image.split(step), response.split(step), strict=True)
    return form_all((_factors(*pair, geometry) for pair in pairs), len(image))


def _factors(image: Tensor, response: Tensor, geometry: _Geometry) -> Outer:
    outputs, channels, *kernel = geometry.weight
    m, units, _, *positions = response.shape
    rank, groups = len(kernel), geometry.groups
    # Copying patches is fast when it moves long runs: channels if there are many, else pixels.
    by_channel = channels >= 8

    windows = image.flatten(0, 1).unflatten(1, (groups, channels))
    margins = [margin for size in reversed(geometry.padding) for margin in (size, size)]
    if by_channel:
        windows = torch.nn.functional.pad(windows.movedim(2, -1), [0, 0, *margins])
        windows = windows.contiguous().movedim(-1, 2)
    else:
        windows = torch.nn.functional.pad(windows, margins)
    for axis, (size, stride, dilation) in enumerate(
        zip(kernel, geometry.stride, geometry.dilation, strict=True)
    ):
        windows = windows.unfold(3 + axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
        windows = windows.narrow(3 + axis, 0, positions[axis])  # output padding can add windows

    space, taps = range(3, 3 + rank), range(3 + rank, 3 + 2 * rank)
    count, width = math.prod(positions), channels * math.prod(kernel)
    left = response.reshape(m, units, groups, outputs // groups, count).permute(0, 1, 4, 2, 3)
    left = left.flatten(1, 2)
    if by_channel:
        patches = windows.permute(0, *space, 1, *taps, 2).reshape(m, units * count, groups, width)
        rows = Outer(left, patches).reshape((outputs, *kernel, channels))
        return rows.permute((0, rank + 1, *range(1, rank + 1)))
    patches = windows.permute(0, 1, 2, *taps, *space).reshape(m, units, groups, width, count)
    return Outer(left, patches.permute(0, 1, 4, 2, 3).flatten(1, 2)).reshape(geometry.weight)


def _rows_as_groups(image: Tensor, cotangent: Tensor, geometry: _Geometry) -> Tensor:
    """Give each objective groups of its own in one convolution: best for depthwise layers."""
    m = len(image)
    _, rows, _ = torch.ops.aten.convolution_backward(
        cotangent.transpose(0, 1).flatten(1, 2),
        image.transpose(0, 1).flatten(1, 2),
        image.new_empty(m * geometry.weight[0], *geometry.weight[1:]),
        None,
        *(geometry.stride, geometry.padding, geometry.dilation),
        False,
        [0] * len(geometry.stride),
        m * geometry.groups,
        [False, True, False],
    )
    result: Tensor = rows.reshape(m, *geometry.weight)
    return result

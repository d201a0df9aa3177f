"""Ownership proved from the shapes and arguments of nodes whose backward is known.

A cotangent has *stride* k if its flat element `e` can only hold a contribution of member
`e // k % size` of a group of objectives. The seeds have such a stride, and each known node passes
it on to an input if the dimensions that number the objectives go through it unchanged.
"""

import contextlib
import enum
import math
from collections.abc import Callable, Sequence
from typing import Any

from torch.autograd.graph import Node

from .. import _torch_private as private
from .._graph.graph import Edge, Graph
from .._graph.objectives import FEW, Group


class Unproved(enum.Enum):
    SHARED = "objectives meet there, unless the data keeps them apart"
    UNKNOWN = "a node above it is not one whose structure is known"


Stride = int | Unproved

# (read a saved argument, slot, output's ndim, input's ndim) -> for each dimension of the output,
# the dimension of the input that it is, or None. Only dimensions of equal size count.
Saved = Callable[[str], Any]
Passage = Callable[[Saved, int, int, int], Sequence[int | None]]


def prove(graph: Graph, group: Group, nodes: set[Node]) -> dict[Edge, Stride]:
    """Return the stride of each cotangent that `group` sends through `nodes`."""
    size = len(group.members)
    strides: dict[Node, dict[int, Stride]] = {}

    def arrive(edge: Edge, stride: Stride) -> None:
        known = strides.setdefault(edge[0], {}).setdefault(edge[1], stride)
        if known != stride and known is not Unproved.SHARED:
            unknown = stride is not Unproved.SHARED and Unproved.UNKNOWN in (known, stride)
            strides[edge[0]][edge[1]] = Unproved.UNKNOWN if unknown else Unproved.SHARED

    for position, seed in group.strides.items():
        unproved = Unproved.SHARED if size <= FEW else Unproved.UNKNOWN
        arrive(graph.roots[position], seed or unproved)
    for node in graph.nodes:
        if node in nodes and node in strides:
            for slot, edge in enumerate(graph.inputs[node]):
                if edge is not None and edge[0] in nodes:
                    for number, stride in strides[node].items():
                        arrive(edge, _pass_on(graph, (node, number), slot, stride, size))
    return {(node, at): stride for node, all_ in strides.items() for at, stride in all_.items()}


def _pass_on(graph: Graph, output: Edge, slot: int, stride: Stride, size: int) -> Stride:
    node, number = output
    name = graph.names[node]
    if isinstance(stride, Unproved) or name in _RESHAPES or size == 1:
        return stride
    if name not in _PASSAGES or (number > 0 and name not in _SPLITS):
        return Unproved.UNKNOWN
    try:
        above, below = graph.shape(output), graph.shape(graph.edge_in((node, slot)))
        dims = _PASSAGES[name](lambda key: private.saved(node, key), slot, len(above), len(below))
    except private.UnreadableNodeError:
        return Unproved.UNKNOWN
    return move_stride(stride, size, above, below, dims)


def move_stride(
    stride: int, size: int, source: Sequence[int], target: Sequence[int], dims: Sequence[int | None]
) -> Stride:
    """Return the stride in shape `target`, whose dimension `dims[d]` is dimension d of `source`."""
    if size == 1:
        return 1
    period, step, moved = stride * size, 1, None
    for dim in reversed(range(len(source))):
        span = step * source[dim]
        if source[dim] > 1 and span > stride and step < period:
            to = dims[dim] if dim < len(dims) else None
            if to is None or not 0 <= to < len(target) or target[to] != source[dim]:
                return Unproved.SHARED
            # The objectives' dimensions must be whole multiples of the pattern, and stay adjacent.
            here, remainder = divmod(stride * math.prod(target[to + 1 :]), step)
            misaligned = (step < stride and stride % step) or (span > period and span % period)
            if misaligned or remainder or moved not in (None, here):
                return Unproved.UNKNOWN
            moved = here
        step = span
    return moved or Unproved.SHARED


def unflattened_shape(graph: Graph, shape: Sequence[int]) -> tuple[int, ...]:
    """Return the shape that the first output had before it was flattened or concatenated."""
    node = graph.roots[0][0]
    if len(shape) == 1 and (graph.names[node] in _RESHAPES or graph.names[node] == "CatBackward0"):
        with contextlib.suppress(private.UnreadableNodeError):
            parts = [graph.shape(edge) for edge in graph.inputs[node] if edge is not None]
            if len(set(parts)) == 1 and len(parts) * math.prod(parts[0]) == shape[0]:
                return (len(parts), *parts[0])
    return tuple(shape)


def _aligned(saved: Saved, slot: int, ndim: int, input_ndim: int) -> Sequence[int | None]:
    return range(input_ndim - ndim, input_ndim)


def _first_input(count: Callable[[Saved, int], int]) -> Passage:
    """The first `count(saved, ndim)` dimensions pass to the first input."""
    return lambda saved, slot, ndim, _: range(count(saved, ndim)) if slot == 0 else ()


def _fixed(*per_slot: Sequence[int | None]) -> Passage:
    return lambda saved, slot, *_: per_slot[slot] if slot < len(per_slot) else ()


def _all_but_dim(saved: Saved, slot: int, ndim: int, input_ndim: int) -> Sequence[int | None]:
    return [None if dim == saved("dim") % ndim else dim for dim in range(ndim)]


def _reduced(saved: Saved, slot: int, ndim: int, input_ndim: int) -> Sequence[int | None]:
    if ndim == input_ndim:  # keepdim: the sizes tell
        return range(ndim)
    dims = saved("dim")
    gone = {dim % input_ndim for dim in ((dims,) if isinstance(dims, int) else dims)}
    return [dim for dim in range(input_ndim) if dim not in gone]


def _stacked(saved: Saved, slot: int, ndim: int, input_ndim: int) -> Sequence[int | None]:
    new = saved("dim") % ndim
    return [*range(new), None, *range(new, input_ndim)]


def _transposed(saved: Saved, slot: int, ndim: int, input_ndim: int) -> Sequence[int | None]:
    first, second = saved("dim0") % ndim, saved("dim1") % ndim
    return [{first: second, second: first}.get(dim, dim) for dim in range(ndim)]


def _affine(saved: Saved, slot: int, ndim: int, input_ndim: int) -> Sequence[int | None]:
    return (_aligned(saved, slot, ndim, input_ndim), [0], [None, 1])[slot]


def _batch_norm(saved: Saved, slot: int, ndim: int, input_ndim: int) -> Sequence[int | None]:
    if slot > 0:
        return [None, 0]
    return [None, 1] if saved("training") else range(ndim)


def _named(names: str) -> list[str]:
    """Spell out node names: `Relu` is `ReluBackward0`, and `Mul:1` is `MulBackward1`."""
    parts = (name.partition(":") for name in names.split())
    return [f"{operation}Backward{overload or 0}" for operation, _, overload in parts]


_RESHAPES = set(_named("View UnsafeView ReshapeAlias Unsqueeze Squeeze Squeeze:1 Squeeze:2"))
_SPLITS = _named("Split SplitWithSizes Unbind")
_ELEMENTWISE = """
    Abs Add Add:1 Alias BinaryCrossEntropy BinaryCrossEntropyWithLogits Clamp Clamp:1 ClampMax
    ClampMin Clone Cos Div Div:1 Elu Elu:1 Erf Exp Expand Expm1 Gelu Hardsigmoid Hardswish Hardtanh
    HuberLoss LeakyRelu LeakyRelu:1 Log Log1P LogSigmoid MaskedFill Maximum Minimum Mish MseLoss Mul
    Mul:1 NativeDropout Neg Pow Pow:1 Pow:2 PreluKernel Reciprocal Relu Rsqrt Rsub Rsub:1 Sigmoid
    SigmoidBackward Silu Sin SmoothL1Loss Softplus Sqrt Sub Sub:1 Tanh TanhBackward Threshold
    ThresholdBackward ToCopy Where
"""
_ATTENTION = """
    ScaledDotProductFlashAttentionForCpu ScaledDotProductFlashAttention
    ScaledDotProductEfficientAttention ScaledDotProductCudnnAttention
"""
_TABLE: dict[str, Passage] = {
    _ELEMENTWISE: _aligned,
    "Slice Split SplitWithSizes Cat": _aligned,  # a dimension that keeps its size is untouched
    "Softmax LogSoftmax SafeSoftmax Cumsum Gather": _all_but_dim,
    "Sum:1 Mean:1 Logsumexp LinalgVectorNorm Amax Amin Max Min Select Unbind": _reduced,
    "Stack": _stacked,
    "T": lambda saved, slot, ndim, _: range(ndim)[::-1],
    "Transpose": _transposed,
    "Permute": lambda saved, slot, ndim, _: [dim % ndim for dim in saved("dims")],
    "Mm": _fixed([0], [None, 1]),
    "Bmm": _fixed([0, 1], [0, None, 2]),
    "Addmm": _affine,
    "Mv Convolution NativeGroupNorm NllLoss": _fixed([0]),
    "NllLoss2D": _fixed([0, 2, 3]),
    "Embedding": _fixed(),
    _ATTENTION: _fixed([0, 1], [0, 1], [0, 1]),
    "NativeBatchNorm CudnnBatchNorm": _batch_norm,
    "NativeLayerNorm FusedRmsNorm": _first_input(lambda s, n: n - len(s("normalized_shape"))),
    "ConstantPadNd": _first_input(lambda saved, ndim: ndim - len(saved("pad")) // 2),
    "MaxPool2DWithIndices AvgPool2D AdaptiveAvgPool2D": _first_input(lambda _, ndim: ndim - 2),
    "MaxPool3DWithIndices AvgPool3D AdaptiveAvgPool3D": _first_input(lambda _, ndim: ndim - 3),
}
_PASSAGES = {name: passage for names, passage in _TABLE.items() for name in _named(names)}

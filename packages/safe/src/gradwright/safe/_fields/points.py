"""Fields over a batch of points: their shapes, and whether the points are independent."""

import operator
import warnings
from collections.abc import Iterable, Sequence
from functools import lru_cache

import torch
from torch import Tensor
from torch.autograd.graph import Node

from ._arguments import check_tensor
from ._explain import generic_cotangent
from ._graph import op_name
from ._passes import Pullback
from ._torch_private import results_of, saved

Dims = int | Iterable[int] | None

# Ops that combine the entries along their `dim`, or all entries if they have none.
_COMBINING = frozenset(
    """
    Sum Nansum Mean Median Var Std VarMean StdMean Prod Max Min Amax Amin Aminmax Logsumexp Norm
    LinalgVectorNorm Softmax SafeSoftmax LogSoftmax Cumsum Cumprod Logcumsumexp Sort Roll Flip
    """.split()  # noqa: SIM905
)

_MIXING_CAUSES = (
    "Look for BatchNorm in training mode, or a statistic or attention across the batch."
)


def check_coordinates(x: Tensor) -> None:
    check_tensor(x, "x")
    if x.is_complex():
        raise TypeError(f"`x` must be real, got {x.dtype}")


def batch_of(y: Tensor, x: Tensor, *, scalar: bool = False, name: str = "y") -> torch.Size:
    """The shape of the batch of points, with which the shapes of `x` and `y` both begin."""
    check_coordinates(x)
    check_tensor(y, name)
    batches = [x.shape, x.shape[:-1]] if x.ndim <= 1 else [x.shape[:-1]]
    for batch in batches:
        if y.shape in (batch, (*batch, 1)):
            return batch
    if not scalar and y.shape[: len(batches[0])] == batches[0]:
        return batches[0]
    expected = "[N] or [N, 1]" if scalar else "[N] or [N, k]"
    raise ValueError(
        f"`{name}` must hold one value per point, shape {expected} for `x` of shape [N, d], got "
        f"{tuple(y.shape)} for {tuple(x.shape)}"
        + ("; for a vector field use `jacobian`, `hessian` or `laplacian`" if scalar else "")
    )


def columns_of(dims: Dims, count: int) -> list[int]:
    """The columns that `dims` names among `count`, counted from 0."""
    if dims is None:
        return list(range(count))
    try:
        given = [operator.index(dim) for dim in (dims if isinstance(dims, Iterable) else [dims])]
    except TypeError:
        raise TypeError(f"`dims` must list columns of `x` as integers, got {dims!r}") from None
    if not given or not all(-count <= dim < count for dim in given):
        raise ValueError(f"`dims` must list some of the {count} columns of `x`, got {given}")
    columns = [dim % count for dim in given]
    if len(set(columns)) != len(columns):
        raise ValueError(f"`dims` must not repeat a column of `x`, got {given}")
    return columns


def _leaking_point(pull_back: Pullback, y: Tensor, bits: Iterable[int]) -> int | None:
    """A point that influences `y` at another, whose index differs from its own in one of `bits`."""
    weights = generic_cotangent(y, torch.Generator().manual_seed(0))
    index = torch.arange(len(y), device=y.device)
    leaks = torch.zeros_like(index, dtype=torch.bool)
    for half in ((index >> bit) & 1 == side for bit in bits for side in (0, 1)):
        cotangent = weights * half.view(-1, *[1] * (y.ndim - 1))
        gradient = pull_back([cotangent], create_graph=False)[0].reshape(len(y), -1)
        # NaN here is a zero cotangent times the point's own infinite derivative.
        leaks |= (gradient.abs() > 0).any(1).to(y.device) & ~half
    return next(iter(leaks.nonzero()[:1, 0].tolist()), None)


def refuse_mixing(pull_back: Pullback, y: Tensor) -> None:
    """Raise if any point influences `y` at another, after `2 log2(N)` passes."""
    if len(y) < 2 or y.is_meta:
        return
    # Two points differ in some bit of their index.
    point = _leaking_point(pull_back, y, bits=range((len(y) - 1).bit_length()))
    if point is not None:
        raise RuntimeError(
            f"the points are not independent: `x[{point}]` influences the result at other points, "
            f"so a pointwise derivative would mix in their terms. {_MIXING_CAUSES}"
        )


@lru_cache(maxsize=1024)
def _combines(node_type: type) -> bool:
    name = node_type.__name__
    op = name.rstrip("0123456789").removesuffix("Backward")
    return op in _COMBINING or "BatchNorm" in name or "Attention" in name


def _may_mix(node: Node, count: int) -> bool:
    """Whether a node that combines entries may do so across `count` points."""
    if "BatchNorm" in node.name():
        return saved(node, "training") is not False
    source, index = node.next_functions[0]
    dims = saved(node, "dim", "dims")
    if source is None or dims is None or dims == ():
        return True
    shape = results_of(source)[index].shape
    return not shape or any(
        dim % len(shape) == 0 or shape[dim] == count
        for dim in (dims if isinstance(dims, tuple) else [dims])
    )


def warn_if_mixed(pull_back: Pullback, y: Tensor, batch: Sequence[int], stacklevel: int) -> None:
    """Warn if the graph has an op that may mix points, and two passes confirm it."""
    combining = set(filter(_combines, set(map(type, pull_back.nodes))))
    if not combining or not batch or batch[0] < 2 or y.numel() == 0 or y.is_meta:
        return
    found = [n for n in pull_back.nodes if type(n) in combining and _may_mix(n, batch[0])]
    found = [node for node in found if node in pull_back.on_path]
    if found and _leaking_point(pull_back, y, bits=[0]) is not None:
        ops = " or ".join(dict.fromkeys(f"`{op_name(node)}`" for node in found))
        warnings.warn(
            f"the points are not independent, probably because of {ops}, so each point's "
            f"derivative includes terms of the others. {_MIXING_CAUSES}",
            stacklevel=stacklevel + 1,
        )

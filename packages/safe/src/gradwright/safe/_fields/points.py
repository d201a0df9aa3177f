"""The shapes of a field over a batch of points."""

import operator
from collections.abc import Iterable

import torch
from torch import Tensor

from .._arguments import check_tensor

Dims = int | Iterable[int] | None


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

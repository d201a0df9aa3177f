"""Functions whose gradients stay finite at their singular points.

Masking a result is not enough, because the backward pass multiplies the masked-out zero by the
infinite derivative. So the singular values are also replaced before the op sees them.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._arguments import check_tensor
from .._shared.torch_private import in_transform, is_batched

Branch = Callable[[Tensor], Tensor | float]


def sqrt(x: Tensor) -> Tensor:
    """`torch.sqrt`, except that its derivatives of every order are 0 where `x` is 0.

    Negative values give NaN, as in torch; keep them out with `piecewise`.
    """
    check_tensor(x, "x")
    at_zero = x == 0
    # Not a literal 0: the square root of -0.0 is -0.0.
    return torch.where(at_zero, x.detach(), x.masked_fill(at_zero, 1).sqrt())


def norm(x: Tensor, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Tensor:
    """The Euclidean norm, with derivatives of every order 0 where the norm is 0.

    Args:
        x: A floating-point or complex tensor.
        dim: The dimension or dimensions to reduce; by default, all.
        keepdim: Keep them, with size 1.
    """
    check_tensor(x, "x")
    if not (x.is_floating_point() or x.is_complex()):
        raise TypeError(f"`x` must be floating-point or complex, got {x.dtype}")
    at_zero = torch.linalg.vector_norm(x.detach(), dim=dim, keepdim=True) == 0
    length: Tensor = torch.linalg.vector_norm(x.masked_fill(at_zero, 1), dim=dim, keepdim=keepdim)
    return length.masked_fill(at_zero.reshape(length.shape), 0)


def _branch_where(taken: Tensor, branch: Branch, name: str, x: Tensor) -> Tensor | float | None:
    """`branch(x)`, with each element that is not `taken` replaced by one that is; None if none."""
    can_look = not torch.compiler.is_compiling() and not (in_transform() and is_batched(taken))
    if can_look and taken.numel() > 0 and not taken.is_meta and not taken.any():
        return None  # No value is known to be safe.

    first_taken = taken & (taken.flatten().cumsum(0).view(taken.shape) == 1)
    stand_in = torch.where(first_taken, x.detach(), 0)
    varying = [dim - taken.ndim for dim, size in enumerate(taken.shape) if size > 1]
    if varying:
        stand_in = stand_in.sum(varying, keepdim=True, dtype=x.dtype)
    if not can_look:
        stand_in = torch.where(taken.any(), stand_in, 1)
    value = branch(torch.where(taken, x, stand_in))
    if not isinstance(value, Tensor | int | float | complex):
        raise TypeError(f"`{name}` must return a Tensor or a number, got {type(value).__name__}")
    return value


def _filler(branch: Branch, other: Tensor | float | None, mask: Tensor, x: Tensor) -> Tensor:
    """What `torch.where` gets for a `branch` that no element takes, beside the `other` value."""
    zero = x.flatten()[:0].sum().real  # An empty sum keeps the result in the graph of x.
    is_constant = not isinstance(other, Tensor) or other.ndim == 0
    if not is_constant or torch.broadcast_shapes(mask.shape, x.shape) == mask.shape:
        return zero
    # Nothing else gives the result the shape that it has when both branches are taken.
    with torch.no_grad():
        value = branch(x.clone())
    return zero.expand(value.shape) if isinstance(value, Tensor) else zero


def piecewise(
    x: Tensor, condition: Tensor | Callable[[Tensor], Tensor], if_true: Branch, if_false: Branch
) -> Tensor:
    """`torch.where(condition, if_true(x), if_false(x))`, without NaN from the branch not taken.

    Each branch gets a tensor shaped like `x` in which the other branch's elements are replaced by
    one of its own. That also protects the parameters that it uses. A branch that no element takes
    is not called, unless only it can tell the shape of the result.

    Args:
        x: The argument of both branches.
        condition: A bool tensor that broadcasts with `x`, or a function of `x` that gives one.
            With shape `[N, 1]` it picks whole rows.
        if_true: A function that treats the elements (or rows) independently. It may return a
            number.
        if_false: Likewise, for where `condition` is False.
    """
    check_tensor(x, "x")
    mask = condition(x) if callable(condition) else condition
    check_tensor(mask, "condition")
    if mask.dtype != torch.bool:
        raise TypeError(f"`condition` must have dtype torch.bool, got {mask.dtype}")
    sizes = zip(reversed(mask.shape), reversed(x.shape), strict=False)
    if any(a != b and a != 1 and b != 1 for a, b in sizes):
        raise ValueError(
            f"`condition` must broadcast with `x` of shape {tuple(x.shape)}, "
            f"got shape {tuple(mask.shape)}"
        )
    for name, branch in (("if_true", if_true), ("if_false", if_false)):
        if not callable(branch):
            raise TypeError(
                f"`{name}` must be a function of x, got {type(branch).__name__}; a value that is "
                "already computed would carry its NaN gradient with it"
            )
    when_true = _branch_where(mask, if_true, "if_true", x)
    when_false = _branch_where(~mask, if_false, "if_false", x)
    return torch.where(
        mask,
        _filler(if_true, when_false, mask, x) if when_true is None else when_true,
        _filler(if_false, when_true, mask, x) if when_false is None else when_false,
    )

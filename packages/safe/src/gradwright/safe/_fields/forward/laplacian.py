"""`forward_laplacian`: run a function once, and carry its derivatives forward through its graph."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._shared import torch_private as private
from ..._shared.graph import recording
from ..._shared.undo import Undo, interruptible
from ..independence import refuse_mixing
from ..operators import jacobian, laplacian
from ..points import Dims, check_coordinates, columns_of
from .carry import Carrier
from .jet import Jet, NotCoveredError, dense, plus
from .observer import Observer

# Up to this many coordinates, keeping track of columns costs more than it saves.
_FEW = 8


def _start(points: Tensor, columns: Sequence[int]) -> Jet:
    """The jet of the points themselves."""
    slot_of = {column: slot for slot, column in enumerate(columns)}
    slots = torch.tensor([[[slot_of.get(i, -1) for i in range(points.shape[1])]]], device="cpu")
    slots = slots.to(points.device)
    jet = Jet((slots >= 0).to(points.dtype), None, slots, len(columns))
    jet = dense(jet) if len(columns) <= _FEW or points.is_meta else jet
    return jet.fitted(points.shape, points.dtype, points.device)


def _zeros_like(y: Tensor) -> Tensor:
    """A sum of no elements gives the zeros a graph."""
    return y[..., None][..., :0].sum(-1)


def _carried(
    carrier: Carrier, y: Tensor, points: Tensor, chunks: list[list[int]]
) -> tuple[Tensor, Tensor]:
    """The Jacobian and the Laplacian."""
    slopes, curvature = [], None
    for columns in chunks:
        if (jet := carrier([_start(points, columns)])) is None:
            jet = Jet(_zeros_like(y).expand(len(columns), *y.shape), None, None, len(columns))
        slopes.append(dense(jet).slopes.movedim(0, -1))
        curvature = plus(curvature, jet.laplacian)
    whole = torch.cat(slopes, -1)
    # An infinite slope, as `sqrt` has behind a `relu` that is off, meets a zero. That does not show
    # whether an op selected it, which makes the product 0, or whether the product has another
    # limit, as in `(x**4).sqrt()`. Backward passes meet the selection last.
    parts = [] if whole.is_meta else [t for t in (whole, curvature) if t is not None]
    if any(private.anywhere(~t.isfinite()) for t in parts):
        raise NotCoveredError
    return whole, _zeros_like(y) if curvature is None else curvature


def _by_backward_passes(
    y: Tensor, points: Tensor, columns: list[int], create_graph: bool
) -> tuple[Tensor, Tensor]:
    if y.is_complex():
        real, imag = (
            _by_backward_passes(t, points, columns, create_graph) for t in (y.real, y.imag)
        )
        return torch.complex(real[0], imag[0]), torch.complex(real[1], imag[1])
    options: dict[str, Any] = {"dims": columns, "create_graph": create_graph}
    return jacobian(y, points, **options), laplacian(y, points, **options).view(y.shape)


def _derivatives(
    f: Callable[[Tensor], Tensor], x: Tensor, chunks: list[list[int]], differentiable: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The three results, at points `x` that require grad."""
    points = x.view_as(x)
    observer = Observer(points)
    with Undo() as undo:
        with observer:
            y = f(points.clone())  # `f` may change its argument.
        _check_result(y, x, observer)
        undo.set(observer, "mutes_hooks", True)
        if y.grad_fn is not None and y.numel() and chunks and not observer.needs_whole_passes:
            with suppress(NotCoveredError):
                carrier = Carrier(y, [points])
                with torch.set_grad_enabled(differentiable), private.without_autocast():
                    slopes, curvature = _carried(carrier, y, points, chunks)
                refuse_mixing(carrier.pull_back, y, y.shape[:1])
                return y, slopes, curvature
        columns = [column for chunk in chunks for column in chunk]
        return y, *_by_backward_passes(y, points, columns, differentiable)


def _check_result(y: object, x: Tensor, observer: Observer) -> None:
    if not isinstance(y, Tensor):
        raise TypeError(f"`f` must return a Tensor, got {type(y).__name__}")
    if y.shape[:1] != x.shape[:1]:
        raise ValueError(
            f"`f` must return one value per point, shape [{len(x)}, k], got {tuple(y.shape)}"
        )
    if observer.ran_without_graph and not y.requires_grad:
        raise RuntimeError(
            "`f` computes its result under torch.no_grad or inference_mode, which hides its "
            "derivatives. Put that around the call of forward_laplacian instead."
        )


@interruptible
def forward_laplacian(
    f: Callable[[Tensor], Tensor], x: Tensor, *, dims: Dims = None, chunk_size: int | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `f(x)` with its Jacobian and its Laplacian at every point, from one call of `f`.

    The derivatives are carried forward from op to op, for all fields at once. A tensor that depends
    on few coordinates holds only those. Unless grad mode is off, the results are differentiable: by
    the parameters, and by `x` if it requires grad. The call may be inside a `torch.func` transform.

    Args:
        f: A function or module from `[N, d]` to `[N, k]` that treats each point by itself. It may
            return any other shape `[N, ...]`, which then takes the place of `[N, k]` below, and
            complex values.
        x: The points, `[N, d]`. They need not require grad.
        dims: The columns of `x` to differentiate by, in order; by default, all.
        chunk_size: How many coordinates to carry at a time; by default, all. Under `no_grad` this
            bounds the memory.

    Returns:
        The value `[N, k]`, the Jacobian `[N, k, len(dims)]` and the Laplacian `[N, k]`.

    Raises:
        RuntimeError: If `f` mixes points, or has an op without a second derivative.

    Warns:
        DisconnectedGradientWarning: If the result of `f` has a graph without its argument in it.
    """
    if not callable(f):
        raise TypeError(f"`f` must be a function or a module, got {type(f).__name__}")
    check_coordinates(x)
    if not x.is_floating_point():
        raise TypeError(f"`x` must be floating-point, got {x.dtype}")
    if x.ndim != 2:
        raise ValueError(f"`x` must have shape [N, d], got {tuple(x.shape)}; reshape it")
    if chunk_size is not None and (not isinstance(chunk_size, int) or chunk_size < 1):
        raise ValueError(f"`chunk_size` must be a positive integer or None, got {chunk_size!r}")
    columns = columns_of(dims, x.shape[1])
    size = chunk_size or len(columns) or 1
    chunks = [columns[start : start + size] for start in range(0, len(columns), size)]
    differentiable = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    derivatives = partial(_derivatives, f, chunks=chunks, differentiable=differentiable)
    with recording():
        if private.in_transform():  # A level of its own records the ops as `f` sees them.
            results = torch.func.vjp(lambda x: (x, derivatives(x)), x, has_aux=True)[2]  # type: ignore[misc]
        else:
            with torch.set_grad_enabled(differentiable):
                points = x.clone()
            results = derivatives(points.requires_grad_())
    y, slopes, curvature = (t if differentiable else _without_graph(t) for t in results)
    return y, slopes.contiguous(), curvature.contiguous()


def _without_graph(tensor: Tensor) -> Tensor:
    """A copy under the caller's `no_grad`. Unlike `detach`, it keeps a forward-mode tangent."""
    return tensor.clone() if tensor.requires_grad or private.in_transform() else tensor

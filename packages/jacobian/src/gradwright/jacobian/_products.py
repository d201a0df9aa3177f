"""Inner products of rows: their precision, and the size of the pieces they are computed in."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from . import _torch_private as private

# BLAS may add a dot product's terms one by one, and float32 then drifts by 1e-4 over 1e7 of them.
_LONGEST_SUM = 2**16


def piece_size(device: torch.device) -> int:
    """Return how many elements a temporary tensor should have.

    On a CPU it should stay in cache and below the size at which the allocator maps fresh pages.
    On an accelerator it should be large enough to hide the kernel launches.
    """
    return 2**20 if device.type == "cpu" else 2**25


def row_products(rows: Tensor) -> Tensor:
    """Return `rows @ rows.T` for `rows: [m, n]`."""
    # For a few dozen long rows MKL runs at a fifth of its peak, and oneDNN at about half.
    if (
        16 <= len(rows) <= 192
        and rows.shape[1] >= 2048
        and rows.dtype == torch.float32
        and rows.is_cpu
        and rows.is_contiguous()
        and torch.backends.mkldnn.enabled
        and (linear := private.onednn_linear())
    ):
        return linear(rows, rows)
    if rows.shape[1] <= _LONGEST_SUM:
        return rows @ rows.T
    first, *others = (piece @ piece.T for piece in rows.split(_LONGEST_SUM, dim=1))
    total: Tensor = sum(others, first.double())
    return total.to(rows.dtype)


def as_real_matrix(rows: Tensor) -> Tensor:
    """Flatten `rows: [m, ...]` to `[m, n]`; a complex number counts as two real ones."""
    if rows.is_complex():
        rows = torch.view_as_real(rows.resolve_conj())
    return rows.reshape(len(rows), rows.shape[1:].numel())


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


@contextlib.contextmanager
def exact_arithmetic(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Switch off the caller's autocast and grad mode."""
    with torch.no_grad(), contextlib.ExitStack() as modes:
        for kind in {"cpu", *(tensor.device.type for tensor in tensors)}:
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                modes.enter_context(torch.autocast(kind, enabled=False))
        yield

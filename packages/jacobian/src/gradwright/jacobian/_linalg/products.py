"""Inner products of rows: their precision, and the size of the pieces they are computed in."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .. import _torch_private as private

# BLAS and `vector_norm` may add terms one by one, and float32 then drifts by 1e-4 or more over 1e7
# of them. Long rows are therefore summed in runs, which also gives each thread work of its own.
_RUN = 4096


def piece_size(device: torch.device) -> int:
    """Return how many elements a temporary tensor should have.

    On a CPU it should stay in cache and below the size at which the allocator maps fresh pages.
    On an accelerator it should be large enough to hide the kernel launches.
    """
    return 2**20 if device.type == "cpu" else 2**25


def row_products(rows: Tensor) -> Tensor:
    """Return `rows @ rows.T` for `rows: [m, n]`."""
    m, n = rows.shape
    if _suits_onednn(rows) and (linear := private.onednn_linear()):
        return linear(rows, rows)
    run = max(_RUN, 16 * m)  # which keeps the batch of products small beside the rows
    if n < 4 * run:
        return rows @ rows.T
    runs, tail = _in_runs(rows, run)
    return (runs @ runs.mT).sum(0).addmm_(tail, tail.T)


def row_squares(rows: Tensor) -> Tensor:
    """Return the diagonal of `row_products`."""
    if rows.shape[1] < _RUN:
        return _squared_lengths(rows)
    runs, tail = _in_runs(rows, _RUN)
    return _squared_lengths(runs).sum(0).add_(_squared_lengths(tail))


def _squared_lengths(vectors: Tensor) -> Tensor:
    lengths: Tensor = torch.linalg.vector_norm(vectors, dim=-1)
    return lengths.square_()


def _in_runs(rows: Tensor, run: int) -> tuple[Tensor, Tensor]:
    """Return views of the columns: `[count, m, run]`, and the `[m, n % run]` left over."""
    count, left_over = divmod(rows.shape[1], run)
    body, tail = rows.split([count * run, left_over], dim=1)
    return body.unflatten(1, (count, run)).transpose(0, 1), tail


def _suits_onednn(rows: Tensor) -> bool:
    """With AVX-512, MKL squares a few dozen long rows at a fifth of its peak and oneDNN at half."""
    return (
        16 <= len(rows) <= 192
        and 2**11 <= rows.shape[1] <= 2**19
        and rows.dtype == torch.float32
        and rows.is_cpu
        and rows.is_contiguous()
        and bool(torch.backends.mkldnn.enabled)
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
    )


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

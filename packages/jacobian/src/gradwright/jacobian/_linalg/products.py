"""Inner products of rows, and the size of the pieces they are computed in."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._shared import torch_private as private
from .precision import at_least_float32, has_short_products, has_widening_products

# BLAS and `vector_norm` may add terms one by one, and float32 then drifts by 1e-4 or more over 1e7
# of them. Long rows are therefore summed in runs, which also gives each thread work of its own.
_RUN = 4096
_STRIP = 256
_LARGE_PRODUCT = 2**22  # multiply-adds

SMALL_GRAMIAN = 1024
"""Up to this many rows, a second copy of the Gramian, or one in float64, costs little memory."""


def piece_size(device: torch.device) -> int:
    """Return how many elements a temporary tensor should have.

    On a CPU it should stay in cache and below the size at which the allocator maps fresh pages.
    On an accelerator it should be large enough to hide the kernel launches.
    """
    return 2**20 if device.type == "cpu" else 2**25


def add_row_products(total: Tensor, rows: Tensor) -> None:
    """Add `rows @ rows.T` to the lower triangle of `total`, with no second matrix of that size."""
    m = len(rows)
    if has_short_products(rows):
        for piece in rows.split(max(1024, piece_size(rows.device) // max(1, m)), dim=1):
            add_row_products(total, piece.double())
        return
    if m <= SMALL_GRAMIAN:
        total += row_products(rows).to(total.device)
        return
    for columns in rows.split(16 * m, dim=1):
        for start in range(0, m, _STRIP):
            stop = start + _STRIP
            total[start:stop, :stop] += (columns[start:stop] @ columns[:stop].T).to(total.device)


def mirror_lower_triangle(square: Tensor) -> Tensor:
    """Make `square` symmetric, in place."""
    for start in range(0, len(square), _STRIP):
        rows = slice(start, start + _STRIP)
        corner = square[rows, rows].tril()
        torch.add(corner, corner.tril(-1).T, out=square[rows, rows])
        if start:
            square[:start, rows] = square[rows, :start].T
    return square


def row_products(rows: Tensor) -> Tensor:
    """Return `rows @ rows.T` for `rows: [m, n]`."""
    m, n = rows.shape
    # With AVX-512, MKL squares a few dozen long rows at a fifth of its peak and oneDNN at half.
    if (
        16 <= m <= 192
        and 2**11 <= n <= 2**19
        and rows.is_contiguous()
        and (linear := _onednn_for(rows))
    ):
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


def exact_product(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b` with all the digits of its factors, even where TF32 is allowed."""
    return (a.double() @ b.double()).to(a.dtype) if has_short_products(a) else a @ b


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b` in float32 at least, for operands with one number of dimensions."""
    if a.dtype != b.dtype or a.dtype.itemsize < 4:
        if a.dtype == b.dtype and has_widening_products(a):
            left, right = (x.reshape(a.shape[:-2].numel(), *x.shape[-2:]) for x in (a, b))
            return torch.bmm(left, right, torch.float32).view(*a.shape[:-1], b.shape[-1])
        dtype = at_least_float32(torch.promote_types(a.dtype, b.dtype))
        a, b = a.to(dtype), b.to(dtype)
    # On AMD's processors MKL leaves AVX-512 unused, at half oneDNN's speed.
    (p, k), q = a.shape[-2:], b.shape[-1]
    is_one_large = p * k * q >= _LARGE_PRODUCT and a.numel() * b.numel() == p * k * k * q
    # oneDNN compiles for a millisecond at each new shape, so sizes that vary freely stay with MKL.
    if is_one_large and p % 16 == k % 16 == q % 16 == 0 and _is_amd():
        left, right = a.view(p, k), b.view(k, q).T
        if linear := _onednn_for(left, right):
            return linear(left, right).view(*a.shape[:-1], q)
    return a @ b


@functools.cache
def _is_amd() -> bool:
    return "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")


def _onednn_for(*matrices: Tensor) -> Callable[[Tensor, Tensor], Tensor] | None:
    suits = (
        all(x.dtype == torch.float32 and x.is_cpu for x in matrices)
        and all(x.is_contiguous() or x.T.is_contiguous() for x in matrices)
        and not torch.is_grad_enabled()
        and torch.backends.mkldnn.enabled
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
    )
    return private.onednn_linear() if suits else None


def as_real_matrix(rows: Tensor) -> Tensor:
    """Flatten `rows: [m, ...]` to `[m, n]`; a complex number counts as two real ones."""
    if rows.is_complex():
        rows = torch.view_as_real(rows.resolve_conj())
    return rows.reshape(len(rows), rows.shape[1:].numel())


def all_finite(tensors: Sequence[Tensor]) -> bool:
    """Wait for the device once, not once for each tensor."""
    flags = [tensor.to_dense().isfinite().all().to(tensors[0].device) for tensor in tensors]
    return not flags or bool(torch.stack(flags).all())


def indices_on(device: torch.device, indices: Sequence[int] | Tensor) -> Tensor:
    """Send indices from the host to `device`, without waiting for it."""
    return torch.as_tensor(indices, dtype=torch.long, device="cpu").to(device, non_blocking=True)


def any_true(flags: Sequence[Tensor]) -> bool:
    """Wait for the device once, not once for each flag."""
    return bool(flags) and bool(torch.stack([flag.to(flags[0].device) for flag in flags]).any())

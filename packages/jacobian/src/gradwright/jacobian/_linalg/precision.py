"""The precision of the arithmetic on rows."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._shared import torch_private as private


@functools.cache
def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.itemsize == 1 else torch.promote_types(dtype, torch.float32)


@contextlib.contextmanager
def plain_modes(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Switch off the caller's autocast and grad mode."""
    with torch.no_grad(), contextlib.ExitStack() as modes:
        devices = {tensor.device for tensor in tensors}
        for kind in {"cpu", *(device.type for device in devices)}:
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                modes.enter_context(torch.autocast(kind, enabled=False))
        yield


def has_short_products(tensor: Tensor) -> bool:
    """Tell whether the user lets products of `tensor` round their factors, as TF32 does."""
    backends: Any = torch.backends
    switch = backends.mkldnn.matmul if tensor.is_cpu else backends.cuda.matmul
    return tensor.dtype == torch.float32 and switch.fp32_precision not in ("ieee", "none")


def has_widening_products(tensor: Tensor) -> bool:
    """Tell whether its device multiplies tensors of this half precision into float32.

    The product of two such numbers is exact in float32, so nothing is lost against a cast.
    """
    if tensor.dtype not in (torch.bfloat16, torch.float16):
        return False
    if tensor.is_cuda and torch.cuda.get_device_capability(tensor.device) < (8, 0):
        return False
    return private.has_kernel("aten::bmm.dtype", tensor.device)

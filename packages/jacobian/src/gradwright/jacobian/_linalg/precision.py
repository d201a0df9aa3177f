"""The precision of the arithmetic on rows."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor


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

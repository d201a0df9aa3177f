"""Keeping the caller's autocast and TF32 out of the arithmetic on rows."""

import contextlib
import functools
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._interrupts import if_interrupted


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


@contextlib.contextmanager
def exact_arithmetic(tensors: Iterable[Tensor]) -> Iterator[None]:
    """As `plain_modes`, and with float32 products that keep all their digits.

    The user's own backward passes run outside this, in the precision that the user chose.
    """
    leave = functools.partial(_FULL_FLOAT32.leave, user := object())
    if_interrupted(leave)
    try:
        _FULL_FLOAT32.enter(user)
        with plain_modes(tensors):
            yield
    finally:
        leave()


class _FullFloat32:
    """torch's switches for TF32 and bfloat16 products are global, so the last to leave resets."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._users: set[object] = set()
        self._before: list[tuple[Any, str]] = []

    def enter(self, user: object) -> None:
        backends: Any = torch.backends
        switches = [backends.mkldnn.matmul, backends.mkldnn.conv]
        if torch.cuda.is_initialized():
            switches += [backends.cuda.matmul, backends.cudnn.conv]
        with self._lock:
            self._users.add(user)
            for switch in switches:
                if (precision := switch.fp32_precision) not in ("ieee", "none"):
                    self._before.append((switch, precision))
                    switch.fp32_precision = "ieee"

    def leave(self, user: object) -> None:
        with self._lock:
            self._users.discard(user)
            while self._before and not self._users:
                switch, precision = self._before[-1]
                switch.fp32_precision = "none"  # which inherits, as the switch may have done
                if switch.fp32_precision != precision:
                    switch.fp32_precision = precision
                self._before.pop()


_FULL_FLOAT32 = _FullFloat32()

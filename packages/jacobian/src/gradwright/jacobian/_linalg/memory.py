"""Refusing dense rows that cannot fit, before the operating system kills the process for them."""

import contextlib
import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

_ALWAYS_FITS = 2**27


def require_room(m: int, inputs: Iterable[Tensor], what: str, remedy: str, copies: int = 1) -> None:
    """Raise `torch.OutOfMemoryError` unless `m` rows for each of `inputs` fit in memory."""
    needed: Counter[torch.device] = Counter()
    for tensor in inputs:
        needed[tensor.device] += copies * m * tensor.numel() * tensor.element_size()
    for device, size in needed.items():
        require_bytes(size, device, f"{what} has {m:,} rows and", remedy)


def require_gramian_room(m: int, dtype: torch.dtype, device: torch.device) -> None:
    remedy = "Use fewer objectives. `row_norms` and the norm aggregators need no Gramian."
    require_bytes(m * m * dtype.itemsize, device, f"The Gramian of {m:,} objectives", remedy)


def require_bytes(size: int, device: torch.device, what: str, remedy: str) -> None:
    if size > _ALWAYS_FITS and (free := free_bytes(device)) is not None and size > free:
        raise torch.OutOfMemoryError(
            f"{what} needs {size / 2**30:,.1f} GiB of {device} memory, but "
            f"{free / 2**30:,.1f} GiB are free. {remedy}"
        )


def free_bytes(device: torch.device) -> int | None:
    """Return the memory that can still be allocated, or None where that is unknown."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type != "cpu":
        return None
    bounds = []
    with contextlib.suppress(AttributeError, OSError, ValueError):
        bounds.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(KeyError, OSError, ValueError):
        system = _counters(Path("/proc/meminfo"))
        bounds.append(1024 * (system["MemAvailable:"] + system["SwapFree:"]))
    with contextlib.suppress(KeyError, OSError, ValueError):  # a container's limit, if it has one
        container = Path("/sys/fs/cgroup")
        limit = int((container / "memory.max").read_text())
        bounds.append(limit - _counters(container / "memory.stat")["anon"])
    return min(bounds, default=None)


def _counters(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}

"""Conversion between tensors and arrays, and who owns the memory afterwards."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]
Shape = tuple[int, ...]
Like = tuple[Shape, torch.dtype, torch.device]  # a tensor without its values
Group = Sequence[Tensor | None]  # one entry per input, or per output; None is zero

CPU = torch.device("cpu")
_NUMPY_DTYPES: dict[torch.dtype, np.dtype[Any]] = {
    torch.float16: np.dtype(np.float16),
    torch.float32: np.dtype(np.float32),
    torch.float64: np.dtype(np.float64),
    torch.complex64: np.dtype(np.complex64),
    torch.complex128: np.dtype(np.complex128),
}


class Unfit(Exception):
    """User code returned something unusable. Whoever catches this knows what to call it."""


def inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def widened(dtype: torch.dtype) -> torch.dtype:
    """Return the double-precision dtype of the same kind."""
    return torch.promote_types(dtype, torch.float64) if inexact(dtype) else dtype


def precision_of(dtypes: Iterable[torch.dtype]) -> torch.dtype | None:
    """Return the real dtype that the floating and complex ones among `dtypes` promote to."""
    precision = None
    for dtype in dtypes:
        if dtype.is_complex:
            dtype = torch.float64 if dtype == torch.complex128 else torch.float32
        if dtype.is_floating_point and dtype != precision:
            precision = dtype if precision is None else torch.promote_types(precision, dtype)
    return precision


def with_precision(dtype: torch.dtype, precision: torch.dtype | None) -> torch.dtype:
    """Return the dtype of the same kind in another precision."""
    if precision is None or not inexact(dtype):
        return dtype
    if dtype.is_complex:
        return torch.complex128 if precision == torch.float64 else torch.complex64
    return precision


def zeros(like: Like, batch: Shape = ()) -> Tensor:
    shape, dtype, device = like
    return torch.zeros((*batch, *shape), dtype=dtype, device=device)


def to_array(tensor: Tensor, copy: bool = True) -> Array:
    """Return a private array of the tensor's values, or with `copy=False` a read-only view."""
    try:
        array = tensor.numpy()
    except (TypeError, RuntimeError):
        # Another device, a dtype that NumPy lacks, a conj or neg bit, or a sparse cotangent.
        dtype = tensor.dtype
        if inexact(dtype) and dtype not in _NUMPY_DTYPES:
            dtype = torch.complex64 if dtype.is_complex else torch.float32
        dense = tensor.detach() if tensor.layout is torch.strided else tensor.detach().to_dense()
        return torch.empty(tensor.shape, dtype=dtype, device=CPU).copy_(dense).numpy()
    if copy:
        return array.copy()
    array.setflags(write=False)
    return array


def likes_of(tensors: Iterable[Tensor]) -> list[Like]:
    return [(t.shape, t.dtype, t.device) for t in tensors]


def on_host(values: Sequence[Any]) -> list[Any]:
    """Move the tensors among `values` to the CPU, waiting for a device once for each dtype."""
    moved, groups = list(values), {}  # type: ignore[var-annotated]
    for i, t in enumerate(values):
        if isinstance(t, Tensor) and not (t.is_cpu or t.is_meta) and t.layout is torch.strided:
            groups.setdefault((t.device, t.dtype), []).append(i)
    for members in groups.values():
        joined = torch.cat([values[i].reshape(-1) for i in members]).to(CPU)
        for i, part in zip(
            members, joined.split([values[i].numel() for i in members]), strict=True
        ):
            moved[i] = part.reshape(values[i].shape)
    return moved


def to_view(tensor: Tensor) -> Array:
    return to_array(tensor, False)


def as_array(value: Any) -> Array:
    """Read a numeric result of user code as an array, without copying where possible."""
    if type(value) is not np.ndarray:
        if isinstance(value, np.ma.MaskedArray):
            raise Unfit("a masked array, whose mask a tensor cannot hold; call .filled() on it")
        kind = type(value).__name__
        if isinstance(value, Tensor):
            value = to_array(value, copy=False)
        elif hasattr(value, "full"):  # casadi.DM
            value = value.full()
        elif hasattr(value, "toarray"):  # scipy.sparse
            value = value.toarray()
        try:
            value = np.asarray(value)
        except ValueError:
            raise Unfit(f"a ragged {kind}; expected an array") from None
        if value.dtype.kind not in "biufc":
            raise Unfit(f"a value of type {kind}; expected numbers")
    elif value.dtype.kind not in "biufc":
        raise Unfit(f"an array of dtype {value.dtype}; expected numbers")
    array: Array = value
    return array


def to_tensor(array: Array, dtype: torch.dtype | None, device: torch.device, copy: bool) -> Tensor:
    """Return a tensor of the array's values. `dtype=None` keeps the array's own."""
    target = None if dtype is None else _NUMPY_DTYPES.get(dtype)
    if target is None:
        own = array.dtype
        if own.kind in "fc" and own.char not in "gG":
            target = own if own.isnative else own.newbyteorder("=")
        else:  # long doubles, and the aliases among NumPy's integers, are unknown to torch
            names = {"f": "f8", "c": "c16"}
            target = np.dtype(names.get(own.kind, f"{own.kind}{own.itemsize}"))
    if copy or array.dtype != target or not _shareable(array):
        array = array.astype(target, order="C")
    tensor = torch.from_numpy(array)
    if (device is not CPU and device != CPU) or (dtype is not None and tensor.dtype != dtype):
        return tensor.to(device, dtype)
    return tensor


def _shareable(array: Array) -> bool:
    # A read-only array may be a view of an input. The contiguity flags ignore the strides of
    # length-1 axes, which torch does not.
    flags = array.flags
    return flags.writeable and flags.aligned and flags.forc and min(array.strides, default=0) >= 0


def fit_shape(array: Any, shape: Shape) -> None:
    """Check that `array` has `shape`, give or take axes of length 1."""
    if [n for n in array.shape if n != 1] != [n for n in shape if n != 1]:
        hint = "; sum over the broadcast axes" if len(array.shape) > len(shape) else ""
        raise Unfit(f"shape {tuple(array.shape)}, but shape {tuple(shape)} was expected{hint}")


def to_derivative(value: Any, like: Like, batch: Shape, copy: bool) -> Tensor:
    """Turn a gradient or tangent from user code into a tensor like the one it belongs to."""
    shape, dtype, device = like
    array = as_array(value)
    if batch:
        shape = (*batch, *shape)
    if array.shape != shape:
        fit_shape(array, shape)
        array = array.reshape(shape)
    if array.dtype.kind == "c" and not dtype.is_complex:
        array = array.real
    return to_tensor(array, dtype, device, copy)


def separate(tensors: list[Any]) -> None:
    """Clone those of the uncopied results that overlap an earlier one."""
    seen: list[Array] = []
    for i, tensor in enumerate(tensors):
        if tensor is not None and tensor.device == CPU:
            array = to_array(tensor, copy=False)
            if any(np.may_share_memory(array, other) for other in seen):
                tensors[i] = tensor.clone()
            seen.append(array)

"""Evaluating the user's torch code so that its graph can be trusted."""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._calls.closures import Reads
from .._data import sparse
from .._data.arrays import inexact, widened
from .._shared import nests
from .._shared.graph import walk
from .._shared.nests import is_tensor
from .._shared.ops.correct import correct
from .._shared.ops.table import DETACHED
from .._shared.undo import Undo

# In single precision these may run in TF32, whose three digits make an exact root look wrong.
_PRODUCTS = ("mm", "mv", "matmul", "linear", "conv", "einsum", "tensordot", "attention")
_CASTS = ("to", "type", "type_as", "float", "half", "bfloat16", "cfloat")
# These read one triangle, but are differentiated as functions of the symmetric part.
_OF_SYMMETRIC = (
    "cholesky",
    "linalg_cholesky",
    "linalg_cholesky_ex",
    "linalg_eigh",
    "linalg_eigvalsh",
)
_WAYS_OUT = ("item", "numpy", "tolist", "__float__", "__array__")
_NARROW = {torch.float32, torch.float16, torch.bfloat16, torch.complex64}
_NORMS = {F.batch_norm: "training", F.instance_norm: "use_input_stats"}


class Watch(Reads):
    """Stands between a residual and torch. Enter it only inside `recorded`, which removes it.

    With `widen`, the code runs in double precision whatever dtypes it names or holds.
    """

    def __init__(self, own: Sequence[Tensor], widen: bool) -> None:
        super().__init__(own, trusts_detach=True)
        self.widen = widen
        self.intervened = False  # whether the code's values would differ without this
        self.leaves_torch = False  # whether it turned a tensor into Python's or NumPy's numbers
        self.widened = False  # whether the code held a constant of lower precision
        self.detached = ""  # the name of a function that it called, and that torch detaches

    def call(self, func: Any, args: Any, kwargs: Any, tensors: Sequence[Tensor]) -> Any:
        name = getattr(func, "__name__", "")
        if func is torch.autograd.grad:
            with Undo() as undo:
                correct(walk(t.grad_fn for t in args[0] if isinstance(t, Tensor)), undo)
                return func(*args, **kwargs)
        self.leaves_torch |= name in _WAYS_OUT
        if func in DETACHED:
            self.detached = name.removeprefix("special_")
        elif name in _OF_SYMMETRIC and args and args[0].numel():
            self.intervened, args = True, (_symmetrised(args[0]), *args[1:])
        elif func in _NORMS:
            # The running statistics are left alone: a residual is evaluated many times for a call.
            self.intervened, args, kwargs = (
                True,
                (),
                inspect.signature(func).bind(*args, **kwargs).arguments,
            )
            if kwargs[_NORMS[func]]:
                kwargs.update(running_mean=None, running_var=None)
        elif func in sparse.PRODUCTS and tensors[0].layout is not torch.strided:
            self.intervened, func = True, sparse.PRODUCTS[func]
        in_place = name.startswith("__set") or (name.endswith("_") and not name.endswith("__"))
        if not self.widen or in_place:
            return func(*args, **kwargs)
        if name not in _CASTS and any(map(_is_narrow, tensors)):
            self.intervened = True
            return self._with_narrow_operands(func, name, args, kwargs, tensors)
        result = func(*args, **kwargs)
        if not _is_narrow(result) or (name in _CASTS and _is_narrow(args[0])):
            return result
        self.intervened = True
        if name in _CASTS:
            return args[0].to(result.device, widened(result.dtype))
        with suppress(TypeError):  # it takes no dtype
            return func(*args, **{**kwargs, "dtype": widened(result.dtype)})
        return result

    def _with_narrow_operands(
        self, func: Any, name: str, args: Any, kwargs: Any, tensors: Sequence[Tensor]
    ) -> Any:
        if any(product in name for product in _PRODUCTS):
            self.widened = True
        else:
            try:
                result = func(*args, **kwargs)
                # A double without axes does not promote a single with them.
                has_doubles = any(inexact(t.dtype) and not _is_narrow(t) for t in tensors)
                if not (has_doubles and _is_narrow(result)) or result is tensors[0]:
                    return result
            except RuntimeError:  # most likely an op that refuses mixed precisions
                if name.startswith("__i"):  # it would write to a copy
                    raise
                self.widened = True
        return func(*nests.map_leaves(_widen, args), **nests.map_leaves(_widen, kwargs))


def _is_narrow(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in _NARROW


def _widen(leaf: Any) -> Any:
    return leaf.to(widened(leaf.dtype)) if is_tensor(leaf) else leaf


def _symmetrised(matrix: Tensor) -> Tensor:
    """Return the symmetric part of a matrix that is nearly that, so value and derivative agree."""
    if matrix.ndim < 2 or matrix.shape[-1] != matrix.shape[-2]:
        return matrix
    mean = (matrix + matrix.mH) / 2
    skew, size = (t.detach().abs().amax((-2, -1), keepdim=True) for t in (matrix - mean, mean))
    return mean.where(skew <= 1e-4 * size, matrix)

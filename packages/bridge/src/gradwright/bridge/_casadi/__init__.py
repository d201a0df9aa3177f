"""`from_casadi`: a `casadi.Function` as a torch op."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from .._calls.op import Op
from .._data import templates
from .._data.arrays import CPU, Shape, on_host, precision_of
from .._solve.failure import require_choice


def from_casadi(
    function: Any, *, on_failure: Literal["raise", "nan"] = "raise"
) -> Callable[..., Any]:
    """Make a torch op of a `casadi.Function`, including integrators, root finders and solvers.

    Arguments go by position or by CasADi's input names; one that is left out, or None, takes
    CasADi's default. A scalar has shape `()`, a column `(n,)` and a matrix `(n, m)`. Any further
    leading axes are batch axes, and are broadcast. CasADi computes in double precision; the outputs
    take the precision of the tensor arguments. Derivatives are of any order, or up to the second
    through an integrator. Those of an NLP or QP solver are taken as `argmin` takes them, and raise
    a RuntimeError where the solution is degenerate.

    Args:
        function: A `casadi.Function`.
        on_failure: With `"nan"`, an example whose solve fails gives NaN in all its outputs, and
            sends back a zero gradient.

    Returns:
        The op. It returns one output bare, and several as a tuple. It raises a RuntimeError if
        the function is a solver that reports failure.

    Raises:
        TypeError: If `function` is not a `casadi.Function`.
    """
    try:
        import casadi
    except ImportError as error:
        raise ImportError("from_casadi needs CasADi: install gradwright-bridge[casadi].") from error
    if tuple(map(int, casadi.__version__.split(".")[:2])) < (3, 8):
        raise ImportError(
            f"from_casadi needs CasADi 3.8 or later, but found {casadi.__version__}, with which "
            "solvers inside a map get wrong derivatives. Upgrade it."
        )
    if not isinstance(function, casadi.Function):
        raise TypeError(
            f"`function` must be a casadi.Function, but got {templates.describe(function)}."
        )
    require_choice(on_failure)
    return CasadiOp(function, on_failure)


class CasadiOp(Op):
    """Turns the caller's arguments into equally batched double matrices, and back."""

    def __init__(self, function: Any, on_failure: str) -> None:
        from .programs import build  # imports casadi

        self.__name__ = function.name()
        self._function = function
        self._names: list[str] = function.name_in()
        self._sizes: list[Shape] = [function.size_in(i) for i in range(function.n_in())]
        self._defaults: list[float] = [function.default_in(i) for i in range(function.n_in())]
        self._on_failure = on_failure
        self._matrix_op = build(function, on_failure, {})

    def __reduce__(self) -> Any:
        return CasadiOp, (self._function, self._on_failure)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        values = self._bind(args, kwargs)
        given = [value for value in values if isinstance(value, Tensor)]
        device = given[0].device if given else CPU
        dtype = precision_of([tensor.dtype for tensor in given]) or torch.float64
        tensors = [self._as_tensor(i, value) for i, value in enumerate(on_host(values))]
        matrices = {
            i: self._as_matrix(i, t) for i, t in enumerate(tensors) if self._sizes[i] != (1, 1)
        }
        rank = max([matrix.ndim - 2 for matrix in matrices.values()], default=None)
        for i, tensor in enumerate(tensors):
            if i not in matrices:
                # Beside vectors of shape [B, n], a scalar may come as [B] or as [B, 1].
                column = rank is not None and tensor.ndim > rank and tensor.shape[-1] == 1
                matrices[i] = tensor[..., None] if column else tensor[..., None, None]
        batch = self._batch([matrices[i].shape[:-2] for i in range(len(tensors))])
        outputs = self._matrix_op(
            *[matrices[i].expand(*batch, *size) for i, size in enumerate(self._sizes)]
        )
        results = tuple(_drop_unit_axes(output).to(device, dtype) for output in outputs)
        return results[0] if len(results) == 1 else results

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        names = self._names
        if len(args) > len(names):
            raise TypeError(f"`{self.__name__}` takes {names}, but got {len(args)} arguments.")
        for name in kwargs:
            if name not in names[len(args) :]:
                problem = "twice" if name in names else f"but takes {names}"
                raise TypeError(f"`{self.__name__}` got `{name}` {problem}.")
        return [*args, *[kwargs.get(name) for name in names[len(args) :]]]

    def _as_tensor(self, i: int, value: Any) -> Tensor:
        if value is None:
            value = self._defaults[i]
        if isinstance(value, (int, float)):
            return torch.full((), value, dtype=torch.float64, device=CPU)
        if isinstance(value, (tuple, list)) and any(isinstance(part, Tensor) for part in value):
            value = torch.stack([self._as_tensor(i, part) for part in value])
        if not isinstance(value, Tensor):
            array = np.array(value)
            if array.dtype.kind in "biuf":
                value = torch.from_numpy(array.astype(np.float64))
        if not isinstance(value, Tensor):
            got = templates.describe(value)
        elif value.is_complex() or value.is_meta or value.layout != torch.strided:
            got = f"a {value.layout} tensor of {value.dtype} on {value.device}"
        else:
            return value.to(CPU).to(torch.float64)
        raise TypeError(
            f"`{self.__name__}` expected dense real numbers for `{self._names[i]}`, but got {got}."
        )

    def _as_matrix(self, i: int, tensor: Tensor) -> Tensor:
        rows, columns = self._sizes[i]
        if tensor.ndim == 0 or (rows * columns == 0 and tensor.shape == (0,)):
            return tensor.sum().expand(rows, columns)
        if tensor.shape[-2:] == (rows, columns):
            return tensor
        if columns == 1 and tensor.shape[-1] == rows:
            return tensor.unsqueeze(-1)
        if rows == 1 and tensor.shape[-1] == columns:
            return tensor.unsqueeze(-2)
        expected = f"{rows}" if columns == 1 else f"{rows}, {columns}"
        raise ValueError(
            f"`{self.__name__}` expected shape (..., {expected}) for `{self._names[i]}`, "
            f"but got {tuple(tensor.shape)}."
        )

    def _batch(self, shapes: list[torch.Size]) -> Shape:
        try:
            return tuple(torch.broadcast_shapes(*shapes))
        except RuntimeError:
            axes = {name: tuple(s) for name, s in zip(self._names, shapes, strict=True) if s}
            raise ValueError(
                f"The batch axes of the arguments of `{self.__name__}` do not broadcast: {axes}."
            ) from None


def _drop_unit_axes(matrix: Tensor) -> Tensor:
    if matrix.shape[-1] != 1:
        return matrix
    return matrix[..., 0, 0] if matrix.shape[-2] == 1 else matrix[..., 0]

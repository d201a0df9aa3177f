"""`spsolve`: a sparse linear solve, factorised once for its value and all its derivatives."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ._autograd.node import untraced
from ._calls.binding import BARE, BARE_PATHS
from ._calls.results import read_outputs
from ._data import sparse, templates
from ._data.arrays import Array, inexact, on_host, to_view, widened
from ._data.vectors import as_vector
from ._op import SolverOp
from ._solve.failure import NoSolution
from ._solve.linear import SolveFailed, Solver, SparseSolver
from ._solve.solution import Solution, SolutionCall, output_space
from ._solve.system import Equations, System


def spsolve(A: Any, b: Tensor, *, on_failure: Any = "raise") -> Tensor:
    """Solve `A @ x = b` for a sparse square matrix, with SciPy's LU factorisation.

    One factorisation, in double precision, serves the solution and every derivative, in both modes
    and to any order. Nothing of size n × n is ever dense.

    Args:
        A: A sparse COO or CSR tensor, `[n, n]`, which is differentiated by its stored values. Or
            the pair `(indices, values)` of `torch.sparse_coo_tensor`, `[2, nnz]` and `[nnz]`: torch
            cannot take a sparse tensor through forward mode, `vmap` or `jacrev`, but it can these.
        b: `[n]` or `[n, k]`.
        on_failure: With `"nan"`, a singular matrix gives NaN and sends back a zero gradient.

    Returns:
        x, of the shape of `b` and the dtype that `A` and `b` promote to.

    Raises:
        RuntimeError: If `A` is singular, or holds NaN or infinity.
    """
    op = _SpsolveOp(spsolve, None, 1, on_failure)
    x: Tensor = untraced(_call, op, A, b)
    return x


def _call(op: "_SpsolveOp", matrix: Any, b: Any) -> Any:
    if not isinstance(b, Tensor) or b.layout is not torch.strided:
        raise TypeError(f"`b` must be a dense tensor, but got {templates.describe(b)}.")
    if b.ndim not in (1, 2):
        raise ValueError(f"`b` must be [n] or [n, k], but got shape {tuple(b.shape)}.")
    op._pattern, values = _parts(matrix, len(b))
    if values.device != b.device:
        raise ValueError(f"`A` is on {values.device} and `b` on {b.device}; move one of them.")
    dtype = torch.promote_types(values.dtype, b.dtype)
    dtype = dtype if inexact(dtype) else torch.get_default_dtype()
    op._rounding = np.finfo(np.float32).eps if widened(values.dtype) != values.dtype else 0
    return op(values.to(dtype), b.to(dtype))


def _parts(matrix: Any, n: int) -> tuple[sparse.Pattern, Tensor]:
    if isinstance(matrix, Tensor) and sparse.is_matrix(matrix):
        if matrix.shape != (n, n):
            raise ValueError(
                f"`A` must be square, with a row for each of the {n} rows of `b`, but has shape "
                f"{tuple(matrix.shape)}."
            )
        return sparse.split(matrix)
    if not (isinstance(matrix, (tuple, list)) and len(matrix) == 2):
        got = templates.describe(matrix)
        if isinstance(matrix, Tensor):
            got = f"a {matrix.layout} tensor of shape {tuple(matrix.shape)}"
        raise TypeError(
            f"`A` must be a sparse COO or CSR matrix, or (indices, values), but got {got}."
        )
    indices, values = (t if isinstance(t, Tensor) else torch.as_tensor(t) for t in matrix)
    if values.ndim != 1 or indices.shape != (2, len(values)) or inexact(indices.dtype):
        raise ValueError(
            "`A` as a pair must hold integer indices [2, nnz] and values [nnz], but holds "
            f"{indices.dtype} {tuple(indices.shape)} and {tuple(values.shape)}."
        )
    indices = sparse.constant(indices.to(values.device, torch.int64, copy=True))
    return sparse.Pattern(indices, (n, n), torch.sparse_coo), values


class _SpsolveOp(SolverOp):
    """The op (values, b) -> x for one pattern."""

    _pattern: sparse.Pattern
    _rounding: Any  # see `SparseSolver`

    def _new_call(self) -> "_SpsolveCall":
        return _SpsolveCall(self)


class _Factors(Solution):
    """The solution with the factors of A, which solve in the real coordinates of a `Space`."""

    def __init__(self, x: Array, factors: SparseSolver) -> None:
        super().__init__(x.reshape(-1).view(np.float64))
        self.shape, self.dtype, self.factors = x.shape, x.dtype, factors

    def solve(self, right: Array, transposed: bool) -> Array:
        b = np.ascontiguousarray(right).view(self.dtype).reshape(self.shape)
        return self.factors.solve(b, transposed).reshape(-1).view(np.float64)


class _SpsolveCall(SolutionCall):
    may_change = False

    def __init__(self, op: _SpsolveOp) -> None:
        super().__init__(op)
        self.solutions: list[_Factors] = []
        self.factorised: tuple[int, SparseSolver] | None = None

    def solve(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        values, b = (to_view(t.detach().to(widened(t.dtype))) for t in on_host(inputs))
        # Under vmap over b alone, every example's values are the same memory.
        if self.factorised is None or self.factorised[0] != inputs[0].data_ptr():
            matrix = self.op._pattern.to_scipy(values)
            try:
                factors = SparseSolver(matrix, np.finfo(np.float64).eps, self.op._rounding)
            except SolveFailed as failure:
                raise NoSolution(f"The matrix of `spsolve` {failure}.") from None
            self.factorised = inputs[0].data_ptr(), factors
        x = self.factorised[1].solve(b, False)
        self.solutions.append(_Factors(x, self.factorised[1]))
        return read_outputs(self, x)

    def blank(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        self.result, self.output_paths = BARE, BARE_PATHS
        return [torch.zeros_like(inputs[1])]

    def examine_all(self, examples: Sequence[Any], rows: Sequence[Any]) -> list[Any]:
        solutions, self.solutions, self.factorised = self.solutions, [], None
        return solutions

    def equations(self, solution: Any, outputs: Sequence[Tensor]) -> Equations:
        def equations(z: Tensor, inputs: Sequence[Tensor]) -> Tensor:
            (x,) = output_space(outputs).split(z, outputs)
            return as_vector([self.op._pattern.multiply(inputs[0], x) - inputs[1]])

        return equations

    def solver_of(self, solution: Any, system: System) -> Solver:
        factors: _Factors = solution
        return factors

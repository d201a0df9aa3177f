"""`factorized` and `spsolve`: sparse linear solves on one factorisation.

With x = A⁻¹b, the tangent is A⁻¹(db - dA·x). The gradient of b is u = A⁻ᴴ∇x, and that of the entry
Aᵢⱼ is -uᵢ·conj(xⱼ). Each is a solve again, so the same two rules give every order.
"""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ._autograd.node import Kernel, run, run_linear, untraced
from ._calls.errors import require_callable
from ._data import sparse, templates
from ._data.arrays import CPU, Array, Group, inexact, to_tensor, to_view, widened, with_precision
from ._shared import torch_private as private
from ._solve.failure import BUGS, NoSolution, SolveFailed, require_choice
from ._solve.lu import SparseFactors

_FAILED = -1  # in place of the number of a matrix that has no factors


def factorized(
    A: Any,
    *,
    solver: Callable[[Any], Any] | None = None,
    on_failure: Literal["raise", "nan"] = "raise",
) -> Callable[[Tensor], Tensor]:
    """Factor a sparse square matrix once, for any number of differentiable solves.

    The factors, in double precision, serve every solution and every derivative, in both modes and
    to any order. They are freed once the returned function and the graphs of its results are.
    Nothing of size n × n is ever dense.

    Args:
        A: A sparse COO, CSR or CSC tensor, `[n, n]`, whose stored values get a gradient.
            Or the pair `(indices, values)` of `torch.sparse_coo_tensor`, `[2, nnz]` and `[nnz]`:
            torch cannot take a sparse tensor through forward mode, `vmap` or `jacrev`, but it can
            these. Or a SciPy sparse matrix, which is a constant.
        solver: Replaces SciPy's `splu`. It gets a SciPy CSC array, and returns an object with the
            method `solve(b, trans="N" | "T")`. A symmetric matrix is only ever solved with `"N"`.
            Each solution is checked, and refined if it is only approximate.
        on_failure: With `"nan"`, a singular matrix, or a column of `b` that is not finite, gives
            NaN and sends back a zero gradient.

    Returns:
        The function `solve(b) -> x`, for a dense `b` of shape `[n]` or `[n, k]`. x has that shape,
        and the dtype that `A` and `b` promote to; with a SciPy matrix, the precision of `b`.
        It can be copied and pickled unless `A` requires grad.

    Raises:
        RuntimeError: If `A` is singular, or holds NaN or infinity.
    """
    return untraced(_Factorized, A, None, solver, on_failure)


def spsolve(
    A: Any,
    b: Tensor,
    *,
    solver: Callable[[Any], Any] | None = None,
    on_failure: Literal["raise", "nan"] = "raise",
) -> Tensor:
    """Solve `A @ x = b` for a sparse square matrix. This is `factorized(A, ...)(b)`."""
    _require_right_side(b)
    return untraced(_Factorized, A, len(b), solver, on_failure)(b)


def _require_right_side(b: Any) -> None:
    if not isinstance(b, Tensor) or b.layout is not torch.strided:
        raise TypeError(f"`b` must be a dense tensor, but got {templates.describe(b)}.")
    if b.ndim not in (1, 2):
        raise ValueError(f"`b` must be [n] or [n, k], but got shape {tuple(b.shape)}.")


def _parts(matrix: Any, n: int | None) -> tuple[sparse.Pattern, Tensor]:
    if isinstance(matrix, Tensor) and sparse.is_matrix(matrix):
        return sparse.split(matrix)
    if hasattr(matrix, "tocoo"):
        matrix = matrix.tocoo()
        indices = sparse.constant(torch.from_numpy(np.array([matrix.row, matrix.col], np.int64)))
        values = torch.from_numpy(matrix.data.astype(np.result_type(matrix.dtype, np.float32)))
        return sparse.Pattern(indices, matrix.shape, torch.sparse_coo), values
    if not (isinstance(matrix, (tuple, list)) and len(matrix) == 2):
        got = templates.describe(matrix)
        if isinstance(matrix, Tensor):
            got = f"a {matrix.layout} tensor of shape {tuple(matrix.shape)}"
        raise TypeError(
            "`A` must be a sparse COO, CSR or CSC matrix, a SciPy sparse matrix, or "
            f"(indices, values), but got {got}."
        )
    indices, values = (t if isinstance(t, Tensor) else torch.as_tensor(t) for t in matrix)
    if values.ndim != 1 or indices.shape != (2, len(values)) or inexact(indices.dtype):
        raise ValueError(
            "`A` as a pair must hold integer indices [2, nnz] and values [nnz], but holds "
            f"{indices.dtype} {tuple(indices.shape)} and {tuple(values.shape)}."
        )
    indices = sparse.constant(indices.to(values.device, torch.int64, copy=True))
    if n is None:  # a regular matrix has an entry in its last row
        n = int(indices.max()) + 1 if len(values) else 0
    # A copy, so that the values stay those that were factored.
    return sparse.Pattern(indices, (n, n), torch.sparse_coo), values.clone()


class _Factorized:
    """What `factorized` returns."""

    def __init__(self, matrix: Any, n: int | None, solver: Any, on_failure: Any) -> None:
        require_choice(on_failure)
        if solver is not None:
            require_callable("solver", solver)
        self.is_constant, self.lenient = hasattr(matrix, "tocoo"), on_failure == "nan"
        self.pattern, self.values = _parts(matrix, n)
        self._require_size(self.pattern.shape[0] if n is None else n)
        factorise = _Factorise(self.pattern, solver, self.lenient)
        (self.numbers,) = run(factorise, [self.values.detach()])
        self.factors, self.options = factorise.factors, (solver, on_failure)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy factors the matrix again, since a solver's factors can seldom be pickled."""
        if self.values.requires_grad:
            raise TypeError(
                "This result of `factorized` cannot be copied or pickled: its matrix requires "
                "grad, and the copy would lose that derivative. Keep the matrix, and factor it in "
                "`forward`."
            )
        matrix: Any = self.pattern.indices, self.values
        if self.is_constant:
            matrix = self.pattern.to_scipy(to_view(self.values))
        solver, on_failure = self.options
        return functools.partial(factorized, solver=solver, on_failure=on_failure), (matrix,)

    def _require_size(self, n: int) -> None:
        if self.pattern.shape != (n, n):
            raise ValueError(
                f"`A` must be square, with a row for each of the {n} rows of `b`, but has shape "
                f"{self.pattern.shape}."
            )

    def __call__(self, b: Tensor) -> Tensor:
        return untraced(self._solve, b)

    def _solve(self, b: Tensor) -> Tensor:
        _require_right_side(b)
        self._require_size(len(b))
        if self.values.device != b.device and not self.is_constant:
            raise ValueError(f"`A` is on {self.values.device} and `b` on {b.device}; move one.")
        dtype = torch.promote_types(self.values.dtype, b.dtype)
        if self.is_constant and inexact(b.dtype):
            dtype = with_precision(dtype, b.dtype.to_real())
        dtype = dtype if inexact(dtype) else torch.get_default_dtype()
        kernel = _Solve(self.pattern, self.factors, False, self.lenient)
        columns = (b if b.ndim == 2 else b[:, None]).to(dtype)
        x, solved = run(kernel, [self.values, self.numbers, columns])
        if self.lenient:
            x = x.where(solved.to(x.device), math.nan)
        return x if b.ndim == 2 else x.squeeze(1)


class _Factorise(Kernel):
    """Values `[*batch, nnz]` -> the number of each example's entry in `factors`."""

    def __init__(self, pattern: sparse.Pattern, solver: Any, lenient: bool) -> None:
        self.pattern, self.solver, self.lenient = pattern, solver, lenient
        self.factors: list[SparseFactors] = []

    def evaluate(self, operands: Sequence[Any]) -> Sequence[Tensor]:
        dtype = operands[0].dtype
        eps = float(np.finfo(np.float32).eps) if widened(dtype) != dtype else 0
        values, numbers = _in_double(operands[0]), np.full(self.batch, _FAILED)
        for index in np.ndindex(*self.batch):
            matrix = self.pattern.to_scipy(values[index])
            rounding = eps if eps and _may_be_rounded(values[index]) else 0
            try:
                self.factors.append(SparseFactors(matrix, rounding=rounding, solver=self.solver))
                numbers[index] = len(self.factors) - 1
            except SolveFailed as failure:
                if not self.lenient:
                    raise NoSolution(f"The sparse matrix {failure}.").at(index) from None
            except Exception as error:
                if not self.lenient or isinstance(error, BUGS):
                    raise
        return [to_tensor(numbers, None, CPU, False)]


class _Solve(Kernel):
    """(values, the number of their factors, b `[n, k]`) -> x, and which columns were solved.

    x is zero where the matrix has no factors, and if `lenient` in a column that is not finite. So
    no NaN meets a gradient that the examples share.
    """

    def __init__(
        self, pattern: sparse.Pattern, factors: list[SparseFactors], transposed: bool, lenient: bool
    ) -> None:
        self.pattern, self.factors = pattern, factors
        self.transposed, self.lenient = transposed, lenient

    def evaluate(self, operands: Sequence[Any]) -> Sequence[Tensor]:
        _, numbers, b = operands
        count, (n, k) = math.prod(self.batch), b.shape[-2:]
        numbers, right = to_view(numbers).reshape(count), _in_double(b).reshape(count, n, k)
        x = np.zeros(right.shape, right.dtype)
        for number in set(numbers.tolist()) - {_FAILED}:
            sharing = numbers == number if count > 1 else slice(None)
            sides = right[sharing]
            columns = sides.transpose(1, 0, 2).reshape(n, len(sides) * k)
            try:
                found = self.factors[number].solve(columns, self.transposed)
            except SolveFailed as failure:
                raise RuntimeError(f"The sparse matrix {failure}.") from None
            x[sharing] = found.reshape(n, len(sides), k).transpose(1, 0, 2)
        solved = np.ones((count, k), bool)
        if self.lenient:
            solved = (numbers != _FAILED)[:, None] & np.isfinite(x).all(1)
            x = np.where(solved[:, None], x, 0)
        return [
            to_tensor(x.reshape(b.shape), b.dtype, b.device, False),
            to_tensor(solved.reshape(*self.batch, k), None, CPU, False),
        ]

    def keep(self, operands: Sequence[Any], results: Sequence[Tensor]) -> Sequence[Any]:
        return operands[0], operands[1], results[0]

    def _again(self, values: Tensor, numbers: Tensor, right: Tensor, transposed: bool) -> Tensor:
        kernel = copy.copy(self)
        kernel.transposed, kernel.lenient = transposed, False
        return run_linear(kernel, [values, numbers, right])[0]

    def pullback(self, node: Any, cotangents: Group) -> Group:
        if cotangents[0] is None:
            return None, None, None
        values, numbers, x = node.saved_tensors
        u = self._again(values, numbers, cotangents[0], not self.transposed)
        if not private.backward_keeps_graph():  # the factors go with the saved tensors
            node.kernel = _Solve(self.pattern, [], False, False)
        if not node.needs_input_grad[1]:
            return None, None, u
        left, right = (x, u) if self.transposed else (u, x)
        rows, columns = self.pattern.indices
        if x.shape[-1] == 1:  # torch gathers along the last axis several times as fast
            terms = (-left).squeeze(-1).index_select(-1, rows)
            terms = terms * right.squeeze(-1).index_select(-1, columns).conj()
        else:
            terms = (-left.index_select(-2, rows) * right.index_select(-2, columns).conj()).sum(-1)
        return terms if values.is_complex() else terms.real, None, u

    def pushforward(self, saved: Sequence[Any], tangents: Group) -> Group:
        (values, numbers, x), (of_values, _, right) = saved, tangents
        if of_values is not None:
            rows, columns = self.pattern.indices
            if self.transposed:
                rows, columns, of_values = columns, rows, of_values.conj()
            terms = of_values.unsqueeze(-1) * x.index_select(-2, columns)
            change = terms.new_zeros(x.shape).index_add(-2, rows, terms)
            right = -change if right is None else right - change
        return None if right is None else self._again(values, numbers, right, self.transposed), None


def _may_be_rounded(values: Array) -> bool:
    """Entries that all leave their last bits unused, as a stencil's integers do, are exact."""
    fractions = np.frexp(np.nan_to_num([values.real, values.imag]))[0]
    return bool((fractions * 2**14 % 1).any())


def _in_double(tensor: Tensor) -> Array:
    array = to_view(tensor.detach())
    return array.astype(np.result_type(array.dtype, np.float64), copy=False)

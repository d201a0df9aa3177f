"""A CasADi function as an op of double matrices, with CasADi's own derivatives."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from .._calls.op import Op
from .._data.arrays import Array, Shape
from .._numpy_op import numpy_op
from .._solve.failure import NoSolution
from . import kinds

_NO_THIRD_ORDER = (
    "has no third derivative: beyond the second order, CasADi's derivatives of an integrator are "
    "not reliable. Write the integration steps out as an expression."
)


def matrix_op(function: Any, lenient: bool = False, outputs_at: slice | None = None) -> Any:
    """Return the op from matrices `[*batch, rows, columns]` to a tuple of such matrices.

    For the derivative of a lenient function, `outputs_at` says which inputs are its outputs.
    """
    evaluate = _Evaluate(function, lenient, outputs_at)
    if lenient and outputs_at is None:
        outputs_at = slice(function.n_in(), function.n_in() + function.n_out())
    forward, reverse = (_Sensitivity(function, flag, outputs_at) for flag in (False, True))
    options: dict[str, Any] = {"vectorized": True, "output_shapes": evaluate.output_shapes}
    if kinds.holds(function, kinds.is_optimiser):  # one that `programs.py` could not cut out
        return numpy_op(evaluate, evaluate.refuse, evaluate.refuse, **options)
    # Without a vjp rule, reverse mode is derived from forward mode, one example at a time.
    by_forward = kinds.holds(function, kinds.has_inexact_adjoint)
    op = numpy_op(evaluate, None if by_forward else reverse, forward, **options)
    if kinds.holds(function, kinds.is_integrator):
        op._order_limit = 2, _NO_THIRD_ORDER
    return functools.partial(kinds.over_batch, op) if by_forward else op


def run_solver(function: Any, arguments: Sequence[Array], where: str = "") -> list[Array]:
    """Call a function that may fail, and raise `NoSolution` if it does."""
    try:
        results = function.call(list(arguments))
    except RuntimeError as error:
        if "KeyboardInterrupt" in str(error):
            raise KeyboardInterrupt from None
        reason = str(error).strip().splitlines()[-1]
        raise NoSolution(
            f"The CasADi solver `{function.name()}` failed{where}: {reason}"
        ) from error
    try:
        stats = function.stats()
    except RuntimeError:  # CasADi keeps none for most solvers inside another function
        stats = {}
    if not stats.get("success", True):
        raise NoSolution(
            f"The CasADi solver `{function.name()}` failed{where} with status "
            f"{stats.get('return_status')!r}, so its result has no derivative."
        )
    return [result.full() for result in results]


class _Evaluate:
    def __init__(self, function: Any, lenient: bool, outputs_at: slice | None) -> None:
        self.__name__ = function.name()
        self.function, self.lenient, self.outputs_at = function, lenient, outputs_at
        self.sizes = [function.size_out(i) for i in range(function.n_out())]
        self.is_solver = kinds.holds(function, lambda part: not kinds.is_expression(part))

    def output_shapes(self, *matrices: Any) -> tuple[Shape, ...]:
        batch = matrices[0].shape[:-2] if matrices else ()
        return tuple((*batch, *size) for size in self.sizes)

    def refuse(self, *_: Any) -> Any:
        raise RuntimeError(
            f"`{self.__name__}` has no derivative: it holds an NLP or QP solver in a place where "
            "its active set cannot be examined, such as an SX expression, a conditional or another "
            "solver. Call that solver from an MX expression, or give it to from_casadi by itself."
        )

    def __call__(self, *matrices: Array) -> tuple[Array, ...]:
        batch = matrices[0].shape[:-2] if matrices else ()
        outputs = tuple(np.empty(shape) for shape in self.output_shapes(*matrices))
        # NaN marks an example that has failed: its values are NaN, and its derivatives zero.
        failed, count = np.zeros(batch, bool), int(np.prod(batch))
        if self.lenient:
            for matrix in matrices:
                failed |= np.isnan(matrix).any(axis=(-2, -1))
        elif self.outputs_at:
            failed |= np.all([np.isnan(m).all(axis=(-2, -1)) for m in matrices[self.outputs_at]], 0)
        if count > 1 and not self.is_solver:
            # One call for the batch; CasADi takes and returns the examples side by side.
            wide = [np.hstack(list(m.reshape(count, *m.shape[-2:]))) for m in matrices]
            for output, result in zip(outputs, self.function.map(count).call(wide), strict=True):
                rows, columns = output.shape[-2:]
                examples = result.full().reshape(rows, count, columns).transpose(1, 0, 2)
                output[...] = examples.reshape(output.shape)
        else:
            for index in np.ndindex(*batch):
                failed[index] = failed[index] or not self._run(matrices, outputs, index)
        for output in outputs:
            output[failed] = 0 if self.outputs_at else np.nan
        return outputs

    def _run(self, matrices: Sequence[Array], outputs: Sequence[Array], index: Shape) -> bool:
        arguments = [matrix[index] for matrix in matrices]
        try:
            if self.is_solver:
                results = run_solver(
                    self.function, arguments, f" for example {index}" * bool(index)
                )
            else:
                results = [result.full() for result in self.function.call(arguments)]
        except NoSolution:
            if self.lenient:
                return False
            raise
        for output, result in zip(outputs, results, strict=True):
            output[index] = result
        return True


class _Sensitivity(Op):
    """CasADi's forward or reverse function as a rule. Being an op, it has derivatives too."""

    def __init__(self, function: Any, reverse: bool, outputs_at: slice | None) -> None:
        self.__name__ = function.name()
        self.function, self.reverse, self.outputs_at = function, reverse, outputs_at

    @functools.cached_property
    def op(self) -> Any:
        derivative = self.function.reverse(1) if self.reverse else self.function.forward(1)
        return matrix_op(derivative, False, self.outputs_at)

    def __call__(self, seeds: Any, outputs: Any, /, *inputs: Tensor) -> Any:
        return self.op(*inputs, *outputs, *seeds)

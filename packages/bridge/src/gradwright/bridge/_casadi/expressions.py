"""A CasADi function as an op of double matrices, with CasADi's own derivatives."""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any

import casadi as ca
import numpy as np
import torch
from torch import Tensor

from .._autograd.kernels import Layout
from .._calls.call import Call, State
from .._calls.op import Op
from .._calls.rules import RuleCall
from .._data.arrays import Array, Group, Shape, to_array
from .._data.vectors import Space, inner
from .._numpy_op import numpy_op
from .._solve.failure import NoSolution
from . import fields, kinds
from .checks import Checks

_NO_THIRD_ORDER = (
    "has no third derivative: beyond the second order, CasADi's derivatives of an integrator are "
    "not reliable. Write the integration steps out as an expression."
)
_ADJOINT_COST = 3  # in forward sensitivities, with its check


def matrix_op(
    function: Any,
    lenient: bool = False,
    outputs_at: slice | None = None,
    is_derivative: bool = False,
) -> Any:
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
    # Without a vjp rule, reverse mode is derived from forward mode.
    by_forward, checks = (
        kinds.holds(function, kinds.has_inexact_adjoint),
        Checks(function, is_derivative),
    )
    op = numpy_op(evaluate, None if by_forward else reverse, forward, **options)
    if kinds.holds(function, kinds.is_integrator):
        op._order_limit = 2, _NO_THIRD_ORDER
    if not (by_forward or checks):
        return op
    adjoint = reverse if by_forward and not is_derivative else None
    op._call_type = functools.partial(_CheckedCall, checks=checks, adjoint=adjoint)
    return functools.partial(kinds.over_batch, op)


class _CheckedCall(RuleCall):
    """A call whose derivatives are checked, and so are taken one example at a time."""

    def __init__(self, op: Any, checks: Checks, adjoint: "_Sensitivity | None") -> None:
        super().__init__(op)
        self.checks, self.adjoint, self.lenient = checks, adjoint, op._function.lenient

    def forward(self, state: State, inputs: Sequence[Tensor]) -> list[Tensor]:
        outputs = super().forward(state, inputs)
        if self.lenient and self.differentiable:
            for index in np.ndindex(*outputs[0].shape[:-2]):
                try:
                    self.checks.require_simple_root(
                        *([_array(t[index]) for t in g] for g in (inputs, outputs))
                    )
                except RuntimeError:
                    for output in outputs:
                        output[index] = np.nan
        return outputs

    def differentiate(self, layout: Layout, operands: Sequence[Any], batch: Shape) -> list[Tensor]:
        return Call.differentiate(self, layout, operands, batch)

    def _check(self, state: State, inputs: Any, outputs: Any, wanted: Sequence[bool]) -> None:
        if self.checks and not any(t.isnan().any() for t in (*inputs, *outputs)):
            inputs, outputs = ([_array(t) for t in group] for group in (inputs, outputs))
            state.once("root", lambda: self.checks.require_simple_root(inputs, outputs))
            for i in np.flatnonzero(wanted).tolist():
                state.once(i, functools.partial(self.checks.require_right, inputs, i))

    def jvp(
        self, state: State, inputs: Any, outputs: Any, tangents: Group, batch: Shape = ()
    ) -> Group:
        self._check(state, inputs, outputs, [t is not None and bool(t.any()) for t in tangents])
        return super().jvp(state, inputs, outputs, tangents)

    def vjp(
        self,
        state: State,
        inputs: Any,
        outputs: Any,
        cotangents: Group,
        wanted: Any,
        batch: Shape = (),
    ) -> Group:
        self._check(state, inputs, outputs, wanted)
        # The forward sensitivities are kept, so with many cotangents they are the cheaper.
        spent = state.cache["spent"] = state.cache.get("spent", 0) + _ADJOINT_COST
        if self.adjoint is not None and spent < Space(self.input_likes, wanted).size:
            with contextlib.suppress(RuntimeError):  # CasADi has no adjoint here, or that failed
                if found := self._by_adjoint(state, inputs, outputs, cotangents, wanted):
                    return found
            state.cache["spent"] = math.inf
        return super().vjp(state, inputs, outputs, cotangents, wanted)

    def _by_adjoint(
        self, state: State, inputs: Any, outputs: Any, cotangents: Group, wanted: Any
    ) -> Group | None:
        """Return CasADi's adjoint if ⟨v, J·d⟩ = ⟨Jᵀv, d⟩ holds for a random direction d."""
        assert self.adjoint is not None
        cotangents, random = self.all_cotangents(cotangents), np.random.default_rng(0)
        with torch.no_grad():
            returned = self.adjoint(cotangents, outputs, *inputs)
        found = [g if flag else None for g, flag in zip(returned, wanted, strict=True)]
        # Each input gets the same weight in the test, whatever its units.
        sizes = [_unit(t) for t in inputs]
        pairs = zip(found, sizes, strict=True)
        norms = [0 if g is None else float((g * size).norm()) for g, size in pairs]
        unit = min(filter(None, norms), default=0)
        direction = [
            torch.from_numpy(random.standard_normal(size.shape))
            * size
            * (unit / norm if norm else 1)
            if flag
            else None
            for flag, size, norm in zip(wanted, sizes, norms, strict=True)
        ]
        miss = inner(cotangents, super().jvp(state, inputs, outputs, direction)) - inner(
            found, direction
        )
        return found if abs(miss) <= self.adjoint.tolerance * unit else None


def _unit(t: Tensor) -> Tensor:
    return t.detach().abs().nan_to_num(1, 1).clamp(min=1)


def _scale_of(seeds: Sequence[Tensor], inputs: Sequence[Tensor]) -> Tensor:
    """Return how small each example's seeds are, beside the inputs or else beside 1.

    An integrator applies `abstol` to its sensitivities too, and so does not resolve small ones.
    """
    sizes = [seed.detach().abs() for seed in seeds]
    sizes = [size / _unit(t) for size, t in zip(sizes, inputs, strict=True)] if inputs else sizes
    scale = torch.cat([size.flatten(-2) for size in sizes], -1).amax(-1)[..., None, None]
    return scale.where((scale > 0) & (scale < 1), 1)


def _array(tensor: Tensor) -> Array:
    return to_array(tensor.detach())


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

    @functools.cached_property
    def _is_computed(self) -> list[bool]:
        """For each output, whether it depends on the inputs. A QP's `lam_p` is a constant NaN."""
        inputs = [
            ca.MX.sym("input", self.function.sparsity_in(i)) for i in range(self.function.n_in())
        ]
        return [ca.depends_on(output, ca.veccat(*inputs)) for output in self.function.call(inputs)]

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
        for i, output in enumerate(outputs if self.lenient else ()):
            if (has_nan := np.isnan(output).any(axis=(-2, -1))).any() and self._is_computed[i]:
                failed |= has_nan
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
        self.is_adaptive = kinds.holds(function, kinds.has_inexact_adjoint)

    @functools.cached_property
    def op(self) -> Any:
        derivative = self.function.reverse(1) if self.reverse else self.function.forward(1)
        return matrix_op(derivative, False, self.outputs_at, True)

    @functools.cached_property
    def tolerance(self) -> float:
        """How far two sensitivities may differ. The global error is many local ones."""
        tolerances = fields.numbers(self.function, "SundialsInterface::reltol", "d")
        return float(np.clip(100 * max(tolerances, default=1e-8), 1e-10, 1e-3))

    def __call__(self, seeds: Any, outputs: Any, /, *inputs: Tensor) -> Any:
        if self.is_adaptive:
            scale = _scale_of(seeds, [] if self.reverse else inputs)
            found = self.op(*inputs, *outputs, *[seed / scale for seed in seeds])
            results = tuple(t * scale for t in found)
        else:
            results = self.op(*inputs, *outputs, *seeds)
        if self.outputs_at is None or not self.reverse:
            return results
        # An example that the loss leaves out must not send 0·∞ to a gradient that others share.
        used = torch.stack([(seed != 0).flatten(-2).any(-1) for seed in seeds]).any(0)
        return tuple(t.where(used[..., None, None] | t.isfinite(), 0) for t in results)

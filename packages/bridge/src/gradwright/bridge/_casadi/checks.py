"""Checking CasADi's derivatives wherever its structure does not show them to be right."""

import functools
from collections.abc import Sequence
from typing import Any

import casadi as ca
import numpy as np

from .._calls.differences import Unreliable, slope_of
from .._data.arrays import Array
from .._solve.failure import SolveFailed
from .._solve.lu import SparseFactors
from .._solve.roots import MULTIPLE_ROOT, require_simple
from . import fields, integrators, kinds

_JUMPS = {
    getattr(ca, f"OP_{name}")
    for name in [
        "LT",
        "LE",
        "EQ",
        "NE",
        "IF_ELSE_ZERO",
        "SIGN",
        "COPYSIGN",
        "FLOOR",
        "CEIL",
        "FMOD",
        "REMAINDER",
        "LOW",
    ]
}
_KINKS = {
    getattr(ca, f"OP_{name}")
    for name in ["FABS", "FMIN", "FMAX", "MMIN", "MMAX", "NORM1", "NORMINF", "NORMF", "HYPOT"]
}
_SOLVER_ACCURACY = 1e-9
NOT_DIFFERENTIABLE = (
    "CasADi gives zero for the coefficients of a table or spline, and for what `is_diff_in`, "
    "`is_diff_out` or `stop_diff` marks. Detach that input, or build the table with "
    '{"inline": True}'
)
_SWITCH = (
    "the right-hand side has a switch, and CasADi's sensitivities ignore that its time moves. "
    "Smooth it, as with tanh"
)


def _reaches(function: Any, ops: set[int], ignored: Sequence[int] = ()) -> bool:
    """Tell whether an input other than the `ignored` reaches one of some operations."""
    if not kinds.is_expression(function):
        parts = function.find_functions(0)
        return function.class_name() == "Switch" or any(_reaches(part, ops) for part in parts)
    reached: dict[int, bool] = {}  # for each place in the work vector
    for k in range(function.n_instructions()):
        op, sources = function.instruction_id(k), function.instruction_input(k)
        moves = sources[0] not in ignored if op == ca.OP_INPUT else any(map(reached.get, sources))
        if op == ca.OP_OUTPUT:
            continue
        if moves and op == ca.OP_CALL:
            is_mx = function.class_name() == "MXFunction"
            called = (
                [function.instruction_MX(k).which_function()]
                if is_mx
                else function.find_functions(0)
            )
            if any(_reaches(part, ops) for part in called):
                return True
        if moves and op in ops:
            return True
        reached.update(dict.fromkeys(function.instruction_output(k), moves))
    return False


def has_switch(function: Any, ops: set[int] = _JUMPS) -> bool:
    """Tell whether an integrator's equations may jump at a time that its inputs can move."""
    if not kinds.is_integrator(function):
        return False
    return bool(function.oracle().numel_out("zero")) or _reaches(function.oracle(), ops, [0])


def _drops_derivatives(function: Any) -> bool:
    if not all([*function.is_diff_in(), *function.is_diff_out()]):
        return True
    steps = range(function.n_instructions()) if function.class_name() == "MXFunction" else ()
    splines = [k for k in steps if function.instruction_id(k) == ca.OP_BSPLINE]
    return any(function.instruction_MX(k).n_dep() > 1 for k in splines)


class Checks:
    """What must be checked before a derivative of a function is taken, for one example."""

    def __init__(self, function: Any, is_derivative: bool) -> None:
        self.function, self.is_derivative = function, is_derivative
        self.is_root_finder = kinds.is_root_finder(function)
        self.doubts = []  # why CasADi's derivative may be wrong
        if kinds.holds(function, _drops_derivatives):
            self.doubts.append(NOT_DIFFERENTIABLE)
        jumps = _JUMPS | _KINKS if is_derivative else _JUMPS  # a kink is a jump of the slope
        if kinds.holds(function, lambda part: has_switch(part, jumps)):
            self.doubts.append(_SWITCH)
        if self.is_root_finder and _reaches(function.oracle(), _JUMPS | _KINKS):
            self.doubts.append("the root may be at a kink of its equations. Move it off that point")
        if kinds.holds(function, lambda part: part is not function and kinds.is_root_finder(part)):
            self.doubts.append("a root finder in it may be at a multiple root, or at a kink")

    def __bool__(self) -> bool:
        return bool(self.doubts) or self.is_root_finder

    @functools.cached_property
    def _reference(self) -> tuple[Any, Any]:
        """The function to take differences of, and its forward derivative."""
        function = self.function
        if has_switch(function) and not self.is_derivative:
            function = integrators.accurate(function, _SOLVER_ACCURACY / 10)
        return function, function.forward(1)

    def require_right(self, inputs: Sequence[Array], i: int) -> None:
        """Compare the derivative with respect to input i with finite differences."""
        if not self.doubts or not inputs[i].size:
            return
        function, forward = self._reference
        noise = np.random.default_rng(0).uniform(-1, 1, inputs[i].shape)
        sizes = np.nan_to_num(np.abs(inputs[i]), posinf=0)
        direction = (noise + np.sign(noise)) / 2 * np.where(inputs[i], sizes, sizes.max() or 1)

        def joined(results: Sequence[Any]) -> Array:
            return np.concatenate([result.full().ravel() for result in results])

        def values(h: float) -> Array:
            return joined(function.call([*inputs[:i], inputs[i] + h * direction, *inputs[i + 1 :]]))

        solves = kinds.holds(function, lambda f: kinds.is_integrator(f) or kinds.is_root_finder(f))
        seeds = [direction if k == i else np.zeros(x.shape) for k, x in enumerate(inputs)]
        try:
            found = joined(forward.call([*inputs, *function.call(list(inputs)), *seeds]))
            slope, error = slope_of(values, _SOLVER_ACCURACY if solves else np.finfo(float).eps, 1)
            scale = np.abs(slope) + 1e-2 * np.abs(slope).max(initial=0)
            rounding = (1e3 * _SOLVER_ACCURACY if solves else 1e-9) * np.abs(values(0))
            allowed = (1e-3 if solves else 1e-6) * scale + 3 * error + rounding
            if not (np.abs(found - slope) > allowed).any():
                return
            verdict = "disagrees with finite differences"
        except (Unreliable, RuntimeError):
            verdict = "cannot be confirmed by finite differences"
        raise RuntimeError(
            f"CasADi's derivative of `{self.function.name()}` with respect to "
            f"`{self.function.name_in(i)}` {verdict}: {'; or '.join(self.doubts)}."
        )

    @functools.cached_property
    def _equations(self) -> tuple[Any, ...]:
        """The places of the unknown and of the root, the residual, and its Jacobian."""
        given, returned = (
            [0, *fields.numbers(self.function, f"Rootfinder::{name}", "q")][-1]
            for name in ("iin", "iout")
        )
        oracle = self.function.oracle()
        symbols = oracle.mx_in()
        residual = ca.densify(ca.vec(oracle.call(symbols)[returned]))
        jacobian = ca.jacobian(residual, symbols[given])
        return given, returned, *(ca.Function("root", symbols, [e]) for e in (residual, jacobian))

    def require_simple_root(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        if not self.is_root_finder:
            return
        given, returned, residual, jacobian = self._equations

        def at(function: Any, x: Array) -> Any:
            return function(*inputs[:given], x.reshape(-1, 1), *inputs[given + 1 :])

        def value_at(x: Array) -> Array:
            return np.asarray(at(residual, x).full().T)

        x = outputs[returned].reshape(1, -1)
        try:
            solver, r = _OneExample(at(jacobian, x).sparse()), value_at(x)
            step = solver.solve(r, False)
            # At a double root a Newton step halves the Jacobian, however short it is.
            again = solver.solve((at(jacobian, x - step).sparse() @ step[0])[None], False)
            if np.abs(again - step).max(initial=0) > 0.1 * np.abs(step).max(initial=0):
                raise SolveFailed(MULTIPLE_ROOT)
            with np.errstate(all="ignore"):
                require_simple(x, r, solver, value_at, 1e-4, np.ones(1, bool), np.zeros(1, bool))
        except SolveFailed as failure:
            raise RuntimeError(
                f"`{self.function.name()}` has no derivative here. The Jacobian of its equations "
                f"{failure}."
            ) from None


class _OneExample:
    def __init__(self, matrix: Any) -> None:
        self.factors = SparseFactors(matrix)

    def solve(self, right: Array, transposed: bool) -> Array:
        return self.factors.solve(right[0], transposed)[None]

    def require_regular(self) -> None:
        pass

    def left_null_vectors(self) -> None:
        return None

"""CasADi's NLP and QP solvers, differentiated through the active set that `argmin` would find.

CasADi's own sensitivities read the active set off the signs of the multipliers, which is wrong
under every solver that stops at a tolerance. Here the solver only gives the starting point.
The rows of the problem are `[x; g] - upper` and then `lower - [x; g]`.
"""

import functools
from collections.abc import Sequence
from typing import Any

import casadi as ca
import numpy as np
from torch import Tensor

from .._calls.results import read_outputs
from .._data.arrays import Array, Shape, to_view
from .._op import SolverOp
from .._solve.active_set import Model, NotOptimal, find_minima
from .._solve.failure import NoDerivative, SolveFailed
from .._solve.matrices import Matrices, Pattern
from .._solve.optimum import OptimumCall
from .._solve.solution import Solutions
from .._solve.system import System
from . import fields, kinds
from .checks import NOT_DIFFERENTIABLE
from .expressions import matrix_op, run_solver

_TOLERANCE = 0.1  # the solver has reported success, by whatever tolerance the user gave it
_LARGEST_DENSE = 150  # variables and constraints together


class Optimiser:
    """Maps the solver's inputs to its outputs, as matrices `[*batch, rows, columns]`."""

    def __init__(self, solver: Any, on_failure: str) -> None:
        self.solver, name = solver, solver.name()
        inputs = [ca.MX.sym(n, solver.sparsity_in(n)) for n in solver.name_in()]
        given = dict(zip(solver.name_in(), inputs, strict=True))
        x = ca.MX.sym("x", solver.numel_out("x"))
        self.rows = "g" if "lbg" in given else "a"
        if self.rows == "g":
            f, g = solver.oracle()(x, given["p"])
        else:
            f, g = ca.bilin(given["h"], x, x) / 2 + ca.dot(given["g"], x), given["a"] @ x
        g = ca.densify(ca.vec(g))
        self.lower, self.upper = (
            ca.vertcat(ca.vec(given[f"{side}x"]), ca.vec(given[side + self.rows]))
            for side in ("lb", "ub")
        )
        both = ca.vertcat(x, g)
        c, y = ca.vertcat(both - self.upper, self.lower - both), ca.MX.sym("y", 2 * both.numel())
        net = y[: both.numel()] - y[both.numel() :]
        lagrangian = f + ca.dot(net, both)
        stationarity = ca.densify(ca.gradient(lagrangian, x))
        self.arguments, self.derivatives = [x, y, *inputs], [stationarity, c]
        self.conditions = matrix_op(ca.Function(name, self.arguments, self.derivatives))

        n = x.numel()
        results = {
            "x": x,
            "f": f,
            "cost": f,
            "g": g,
            "lam_x": net[:n, :],
            f"lam_{self.rows}": net[n:, :],
        }
        if self.rows == "g":
            results["lam_p"] = -ca.gradient(lagrangian, given["p"])
        outputs = [ca.reshape(results[n], solver.size_out(n)) for n in solver.name_out()]
        self.finish = matrix_op(ca.Function(name, self.arguments, outputs), on_failure == "nan")
        self.op = _OptimiserOp(solver, functools.partial(_shapes, n, y.numel()), 1, on_failure)
        self.op.__name__, self.op._optimiser = name, self
        self.obstacle = ""
        if self.rows == "a" and solver.nnz_in("q") + solver.nnz_in("p"):
            self.obstacle = "cone constraints are not supported. State the problem as an NLP"
        elif fields.has_integer_variables(solver):
            self.obstacle = "it has integer variables. Fix them, and solve again for the others"
        elif self.rows == "g" and kinds.holds(solver.oracle(), kinds.is_optimiser):
            self.obstacle = "its problem holds another optimiser. State the two as one problem"

    @functools.cached_property
    def model(self) -> Any:
        """The fields of a `Model`. Of the matrices it gives the entries, row by row."""
        jacobians = [ca.jacobian(part, self.arguments[0]) for part in self.derivatives]
        self.patterns = []
        for matrix in jacobians:
            columns, rows = (np.array(part, int) for part in matrix.T.sparsity().get_triplet())
            self.patterns.append(Pattern(rows, columns, matrix.shape))
        entries = [ca.vec(matrix.T.nz[:]) for matrix in jacobians]
        outputs = [*self.derivatives, *entries, self.lower == self.upper]
        return ca.Function("model", self.arguments, outputs)

    def __call__(self, *matrices: Tensor) -> Any:
        return self.finish(*kinds.over_batch(self.op, *matrices), *matrices)


def _shapes(n: int, m: int, *_: Any) -> tuple[Shape, Shape]:
    return (n, 1), (m, 1)


class _OptimiserOp(SolverOp):
    """One example's inputs -> (x, the multiplier of each row)."""

    _optimiser: Optimiser

    def _new_call(self) -> "_OptimiserCall":
        return _OptimiserCall(self)


class _OptimiserCall(OptimumCall):
    is_users = False

    def solve(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        optimiser = self.op._optimiser
        arrays = [to_view(t.detach()) for t in inputs]
        if self.lenient and any(np.isnan(array).any() for array in arrays):
            raise ValueError("an input is NaN")
        values = run_solver(optimiser.solver, arrays)
        results = dict(zip(optimiser.solver.name_out(), values, strict=True))
        net = np.concatenate([results[f"lam_{k}"].ravel("F") for k in ("x", optimiser.rows)])
        multipliers = np.maximum(np.concatenate([net, -net]), 0)
        return read_outputs(self, (results["x"].reshape(-1, 1), multipliers[:, None]))

    def cut_message(self, system: System) -> str:
        return (
            f"CasADi's derivative of `{self.name}` disagrees with finite differences: "
            f"{NOT_DIFFERENTIABLE}."
        )

    def optimality(
        self, x: Tensor, multipliers: Tensor, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        inputs = [t.expand(len(x), *t.shape[1:]) for t in inputs]
        stationarity, c = self.op._optimiser.conditions(
            x[..., None], multipliers[..., None], *inputs
        )
        return stationarity[..., 0], c[..., 0]

    def accept(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Solutions:
        optimiser, (x, y) = self.op._optimiser, (to_view(t)[..., 0] for t in outputs)
        if not self.differentiable or optimiser.obstacle:
            why = SolveFailed(optimiser.obstacle or "the call was made without one in view")
            raise NoDerivative(self.no_derivative(why), np.ones(len(x), bool))
        matrices = [[ca.DM(matrix) for matrix in to_view(t)] * (len(x) // len(t)) for t in inputs]
        # An equality is the one row on the side that its multiplier pushes against.
        on_lower = y[:, y.shape[1] // 2 :] > 0
        sides = np.hstack([~on_lower, on_lower])

        def evaluate(points: Array, multipliers: Array, last: Model | None) -> Model:
            examples = zip(points, multipliers, *matrices, strict=True)
            results = zip(
                *(optimiser.model.call(list(example)) for example in examples), strict=True
            )
            stationarity, c, *entries, equal = (
                np.array([m.full().ravel() for m in r]) for r in results
            )
            hessian, jacobian = map(Matrices, entries, optimiser.patterns)
            if y.shape[1] // 2 <= _LARGEST_DENSE:
                hessian, jacobian = hessian.dense(), jacobian.dense()
            equal = np.tile(equal > 0, 2)
            c[equal & ~sides] = -np.inf
            return Model(stationarity, hessian, c, jacobian, equal & sides)

        try:
            optimum = find_minima(x, np.nan_to_num(y), evaluate, _TOLERANCE, False)
        except NotOptimal as reason:
            self.require_isolated(reason)
            why = SolveFailed(
                f"its solution {reason}. Tighten the solver's tolerances, or start it elsewhere. "
                "If the minimum is at a kink, as of an absolute value, write that with constraints"
            )
            raise NoDerivative(self.no_derivative(why), reason.examples) from None
        return self.minima(optimum, inputs, outputs)

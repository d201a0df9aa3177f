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
from .._solve.active_set import Model, NotOptimal
from .._solve.optimum import Minimum, OptimumCall
from . import kinds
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
        self.stationarity = ca.Function(name, self.arguments, [stationarity])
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
        elif self.rows == "g" and kinds.holds(solver.oracle(), kinds.is_optimiser):
            self.obstacle = "its problem holds another optimiser. State the two as one problem"

    @functools.cached_property
    def model(self) -> Any:
        jacobians = [ca.jacobian(part, self.arguments[0]) for part in self.derivatives]
        outputs = [*self.derivatives, *jacobians, self.lower == self.upper]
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
    may_change = False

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

    def conditions(
        self, x: Tensor, multipliers: Any, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        stationarity, c = self.op._optimiser.conditions(
            x[..., None], multipliers[..., None], *inputs
        )
        return stationarity[..., 0], c[..., 0]

    def examine(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Any:
        optimiser = self.op._optimiser
        if not self.differentiable or optimiser.obstacle:
            return Minimum(None, optimiser.obstacle)
        arguments = [ca.DM(to_view(t.detach())) for t in inputs]
        x, y = (to_view(t).flatten() for t in outputs)
        # An equality is the one row on the side that its multiplier pushes against.
        on_lower = y[y.size // 2 :] > 0
        sides = np.concatenate([~on_lower, on_lower])

        def evaluate(_: Any, points: list[Array], multipliers: list[Array]) -> list[Model]:
            results = optimiser.model.call([points[0], multipliers[0], *arguments])
            stationarity, c, equal = (results[i].full().ravel() for i in (0, 1, 4))
            small = y.size // 2 <= _LARGEST_DENSE
            hessian, jacobian = (m.full() if small else _to_scipy(m) for m in results[2:4])
            equal = np.tile(equal > 0, 2)
            c[equal & ~sides] = -np.inf
            return [Model(stationarity, hessian, c, jacobian, equal & sides)]

        def stationarity(_: Any, points: list[Array], multipliers: list[Array]) -> Any:
            return optimiser.stationarity(points[0], multipliers[0], *arguments).full().T

        (end,) = self.refine([(x, np.nan_to_num(y))], evaluate, stationarity, _TOLERANCE)
        if isinstance(end, NotOptimal):
            remedy = "Tighten the solver's tolerances; integer variables have no derivative"
            end = Minimum(None, f"its solution {end}. {remedy}")
        return self.screened(end, inputs, outputs)


def _to_scipy(matrix: Any) -> Any:
    from scipy import sparse

    return sparse.csr_array(matrix.sparse())

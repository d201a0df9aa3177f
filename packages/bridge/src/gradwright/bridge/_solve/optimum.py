"""A call whose outputs are a constrained minimum: `argmin`, and CasADi's NLP and QP solvers.

Once `active_set.py` has sorted the constraints, the minimum solves equations in x and in one more
unknown y for each constraint:

    ∇f + Σ yᵢ ∇cᵢ = 0, summed over the working rows, whose y is their multiplier;
    cᵢ = 0 for a working row;  yᵢ = cᵢ for a touching row;  yᵢ = 0 for a slack row.

So the derivative of a touching row's y tells whether the row stays at zero.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._autograd.kernels import Request
from .._data.arrays import Array, Group
from .active_set import Degenerate, NotOptimal, Optimum, Unsettled
from .failure import NoDerivative, SolveFailed
from .kkt import Kkt
from .solution import SolutionCall, Solutions, first_inexact
from .system import Equations, System, largest

_LARGEST_SINGULAR = 3000  # unknowns for which a sparse singular matrix is made dense
_NOT_UNIQUE = (
    "the minimum is not unique, or has no curvature in some direction that the constraints leave "
    "free. Add a small strictly convex term to the objective. If the minimum is at a kink, as of "
    "an absolute value or a maximum, write that with constraints"
)
_DEGENERATE = (
    "the solution is degenerate. A constraint is active with a zero multiplier, or active "
    "constraints are linearly dependent, so the two one-sided derivatives differ. Move the "
    "parameters off this point, remove the redundant constraint, or detach what it depends on"
)


class _Solver:
    """Solves with the Jacobian of the equations above."""

    def __init__(self, optimum: Optimum) -> None:
        self.optimum, self.kkt, self.n = optimum, optimum.kkt, optimum.x.shape[1]

    def solve(self, right: Array, transposed: bool) -> Array:
        n, j, touching = self.n, self.kkt.jacobian, self.optimum.touching
        right = right.copy()
        if transposed and touching.any():
            right[:, :n] += j.transposed_dot(right[:, n:] * touching)
        try:
            solution = self.kkt.solve(right)
        except SolveFailed as failure:
            raise SolveFailed(_NOT_UNIQUE, failure.examples) from None
        if not transposed and touching.any():
            right[:, n:] += j.dot(solution[:, :n]) * touching
        solution[:, n:] = np.where(self.optimum.working, solution[:, n:], right[:, n:])
        return solution

    def require_regular(self) -> None:
        if self.kkt.singular.any():
            raise SolveFailed(_NOT_UNIQUE, self.kkt.singular)

    def left_null_vectors(self) -> Array | None:
        return self.kkt.null_vectors()

    def adjoint_of(self, rows: Array) -> Array:
        """Return the adjoint of a random combination of the values of some touching rows."""
        norms = self.kkt.jacobian.row_sums
        weights = np.random.default_rng(0).uniform(1, 2, rows.shape) / np.where(norms > 0, norms, 1)
        return self.solve(np.hstack([np.zeros(self.optimum.x.shape), weights * rows]), True)

    def free_rows(self) -> Array:
        """Return the touching rows whose gradient is no combination of the working rows'."""
        touching, j = self.optimum.touching, self.kkt.jacobian
        # Such a row, unlike the others, changes along a random direction that those leave free.
        forces = np.random.default_rng(0).uniform(1, 2, self.optimum.x.shape)
        kkt = self.kkt
        if kkt.singular.any():
            kkt = Kkt(kkt.hessian, j, kkt.rows, 1 + largest(kkt.hessian.row_sums))
        way = kkt.solve(np.hstack([forces, np.zeros(touching.shape)]))[:, : self.n]
        reach = largest(way) + 1e-4 / (largest(kkt.hessian.row_sums) + 1e-300)
        return np.asarray(touching & (np.abs(j.dot(way)) > 1e-7 * j.row_sums * reach[:, None]))


class OptimumCall(SolutionCall):
    """A subclass gives `optimality` and `accept`."""

    subject = "problem"
    kinks = ""  # the ops of the problem that have one somewhere

    def optimality(
        self, x: Tensor, multipliers: Tensor, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Return ∇f + Jᵀ·multipliers, `[batch, n]`, and c, `[batch, m]`."""
        raise NotImplementedError

    def minima(self, optimum: Optimum, inputs: Sequence[Tensor], outputs: Any) -> Solutions:
        kkt, point = optimum.kkt, np.hstack([optimum.x, optimum.multipliers])
        if kkt.singular.any():
            if kkt.dense is None and point.shape[1] > _LARGEST_SINGULAR:
                raise NoDerivative(self.no_derivative(SolveFailed(_NOT_UNIQUE)), kkt.singular)
            slack = max(1e-7, 8 * torch.finfo(first_inexact(outputs).dtype).eps)
            kkt = Kkt(kkt.hessian.dense(), kkt.jacobian.dense(), kkt.rows, slack=slack)
        system = self.linearise(self._equations(optimum, outputs), point, inputs, outputs)
        return Solutions(system, outputs, _Solver(optimum._replace(kkt=kkt)))

    def require_isolated(self, reason: NotOptimal) -> None:
        """Raise `NoDerivative` if `find_minima` gave up on points that may well be minima."""
        if isinstance(reason, (Unsettled, Degenerate)):
            why = _NOT_UNIQUE if isinstance(reason, Unsettled) else _DEGENERATE
            raise NoDerivative(self.no_derivative(SolveFailed(why)), reason.examples)

    def equations(self, solutions: Solutions) -> Equations:
        return self._equations(solutions.solver.optimum, solutions.outputs)

    def _equations(self, optimum: Optimum, outputs: Sequence[Tensor]) -> Equations:
        n, masks = optimum.x.shape[1], np.array([optimum.working, optimum.touching])

        def equations(z: Tensor, inputs: Sequence[Tensor]) -> Tensor:
            working, touching = torch.from_numpy(masks).to(z.device)
            y = z[:, n:]
            stationarity, c = self.optimality(z[:, :n], y * working, inputs, outputs)
            return torch.cat([stationarity, c.where(working, y - c.where(touching, 0))], 1)

        return equations

    def no_derivative(self, failure: SolveFailed) -> str:
        suspects = f" There is a kink in {self.kinks}." if self.kinks else ""
        return f"The derivative of `{self.name}` does not exist here: {failure}.{suspects}"

    def why_conditions(self, solutions: Solutions) -> str:
        return _NOT_UNIQUE if solutions.solver.kkt.singular.any() else _DEGENERATE

    def conditions(self, solutions: Solutions) -> Array | None:
        return self._conditions(solutions.solver, solutions.solver.optimum.touching)

    def conditions_that_fail(self, solutions: Solutions) -> Array | None:
        # A row that the working rows imply may well stay at zero for what is differentiated.
        solver = solutions.solver
        touching = solver.optimum.touching
        return self._conditions(solver, solver.free_rows() if touching.any() else touching)

    def _conditions(self, solver: _Solver, rows: Array) -> Array | None:
        null = solver.left_null_vectors()
        if not rows.any():
            return null
        found = solver.adjoint_of(rows)
        if null is None:
            return found
        return np.asarray(sum(w / (largest(w)[:, None] + 1e-300) for w in (found, null)))

    def tangent(self, solutions: Solutions, right: Array) -> Array:
        change, solver = super().tangent(solutions, right), solutions.solver
        if (touching := solver.optimum.touching).any():
            reach = 1e-8 * largest(change[:, : solver.n]) + 1e-12 * largest(change)
            noise = reach[:, None] * solver.kkt.jacobian.row_sums + 1e-8 * np.abs(
                right[:, solver.n :]
            )
            if (touching & (np.abs(change[:, solver.n :]) > noise)).any():
                raise SolveFailed(_DEGENERATE)
        return change

    def differentiate_again(
        self, solutions: Solutions, system: System, request: Request, wanted: Sequence[bool]
    ) -> Group:
        # A touching row must stay at zero to this order too, which only an implied one does.
        if solutions.solver.optimum.touching.any() and solutions.solver.free_rows().any():
            raise SolveFailed(_DEGENERATE)
        return super().differentiate_again(solutions, system, request, wanted)

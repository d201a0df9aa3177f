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

from .._autograd.kernels import Layout, Point, Request
from .._data.arrays import Array, Group, Shape, inexact, on_host
from .active_set import NotOptimal, Optimum, find_optima, row_sums
from .failure import NoSolution
from .linear import SolveFailed, Solver
from .solution import Solution, SolutionCall, first_inexact, output_space
from .system import Equations, System, doubles

_NOT_UNIQUE = (
    "the minimum is not unique, or has no curvature in some direction that the constraints leave "
    "free. Add a small strictly convex term to the objective. If the minimum is at a kink, as of "
    "an absolute value or a maximum, write that with constraints"
)
_NOT_SMOOTH = (
    "the minimum is at a kink of the objective or of a constraint, as of an absolute value at zero "
    "or a maximum at a tie. Write that with constraints: t in place of |x|, with x ≤ t and -x ≤ t. "
    "Or it is on a bound that only the solver knows, which belongs among the constraints"
)
_KINK = (
    "the solution is degenerate. A constraint is active with a zero multiplier, or active "
    "constraints are linearly dependent, so the two one-sided derivatives differ. Move the "
    "parameters off this point, remove the redundant constraint, or detach what it depends on"
)


class Minimum(Solution):
    """A solution with its active set; or, if it has no derivative at all, with the reason."""

    def __init__(self, optimum: Optimum | None, obstacle: str = "") -> None:
        parts = [np.zeros(0)] if optimum is None else [optimum.x, optimum.multipliers]
        super().__init__(np.concatenate(parts))
        self.optimum: Any = optimum
        if optimum is not None and optimum.kkt is None:
            obstacle = _NOT_SMOOTH if optimum.on_kink else _NOT_UNIQUE
        self.obstacle = obstacle


class OptimumCall(SolutionCall):
    """A subclass gives `conditions` and `examine_all`. Both work on a batch, `[batch, ...]`."""

    subject = "problem"

    def conditions(
        self, x: Tensor, multipliers: Any, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Return ∇f + Jᵀ·multipliers, `[batch, n]`, and c, `[batch, m]`."""
        raise NotImplementedError

    def refine(self, starts: Any, evaluate: Any, stationarity: Any, tolerance: float) -> list[Any]:
        """Return a `Minimum` or a `NotOptimal` for each start; see `find_optima`."""
        found = find_optima(
            starts, evaluate, stationarity if self.differentiable else None, tolerance
        )
        return [end if isinstance(end, NotOptimal) else Minimum(end) for end in found]

    def screened(self, minimum: Any, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Any:
        """With `on_failure="nan"`, fail an example at once if its derivative would raise."""
        if not (self.lenient and self.differentiable and isinstance(minimum, Minimum)):
            return minimum
        if minimum.obstacle:
            return NoSolution(minimum.obstacle)
        optimum = minimum.optimum
        if optimum.touching.any():
            like = first_inexact(outputs)
            system = System(self.equations(minimum, outputs), minimum.point, inputs, like)
            # A row that the working rows imply may well stay at zero for what is differentiated.
            free = [i for i in np.flatnonzero(optimum.touching) if not _is_implied(optimum, i)]
            if free and _leaves_zero(optimum, system, [inexact(t.dtype) for t in inputs], free):
                return NoSolution(_KINK)
        return minimum

    def batch_equations(self, minima: Sequence[Minimum], outputs: Sequence[Tensor]) -> Equations:
        n = minima[0].optimum.x.size
        masks = np.array([(m.optimum.working, m.optimum.touching) for m in minima])

        def equations(z: Tensor, inputs: Sequence[Tensor]) -> Tensor:
            working, touching = torch.from_numpy(masks).to(z.device).unbind(1)
            y = z[:, n:]
            stationarity, c = self.conditions(z[:, :n], y * working, inputs, outputs)
            return torch.cat([stationarity, c.where(working, y - c.where(touching, 0))], 1)

        return equations

    def equations(self, solution: Any, outputs: Sequence[Tensor]) -> Equations:
        batched = self.batch_equations([solution], [t.detach()[None] for t in outputs])
        return lambda z, inputs: batched(z[None], [t[None] for t in inputs])[0]

    def prepare(self, state: Any, inputs: Any, outputs: Any, order: int) -> tuple[System, Solver]:
        if state.saved.obstacle:
            raise SolveFailed(state.saved.obstacle)
        return super().prepare(state, inputs, outputs, order)

    def solver_of(self, solution: Any, system: System) -> Solver:
        optimum: Optimum = solution.optimum
        return optimum

    def no_derivative(self, failure: SolveFailed) -> str:
        return f"The derivative of `{self.name}` does not exist here: {failure}."

    def tangent(self, solution: Any, system: System, solver: Solver, tangents: Group) -> Array:
        optimum, right = solution.optimum, -system.push(tangents)
        change, n = solver.solve(right, False), optimum.x.size
        if optimum.touching.any():
            reach = 1e-8 * np.abs(change[:n]).max() + 1e-12 * np.abs(change).max()
            noise = reach * row_sums(optimum.jacobian) + 1e-8 * np.abs(right[n:])
            if (np.abs(change[n:]) > noise)[optimum.touching].any():
                raise SolveFailed(_KINK)
        return change

    def gradient(
        self, solution: Any, system: System, solver: Solver, v: Array, wanted: Any
    ) -> Group:
        touching = np.flatnonzero(solution.optimum.touching)
        if touching.size and v.any() and _leaves_zero(solution.optimum, system, wanted, touching):
            raise SolveFailed(_KINK)
        return super().gradient(solution, system, solver, v, wanted)

    def differentiate_again(
        self, solution: Any, system: System, solver: Solver, point: Point, request: Request
    ) -> Group:
        # A touching row must stay at zero to this order too, which only an implied one does.
        optimum, touching = solution.optimum, np.flatnonzero(solution.optimum.touching)
        if touching.size:
            groups = [[t is not None for t in direction] for direction in request.directions]
            groups += [] if request.cotangents is None else [[*request.wanted]]
            wanted = [any(flags) for flags in zip(*groups, strict=True)]
            implied = all(_is_implied(optimum, i) for i in touching)
            if not implied or _leaves_zero(optimum, system, wanted, touching):
                raise SolveFailed(_KINK)
        return super().differentiate_again(solution, system, solver, point, request)

    def differentiate(self, layout: Layout, operands: Sequence[Any], batch: Shape) -> list[Tensor]:
        """Only an optimisation: one evaluation of the equations serves a batch's gradients."""
        point, request = layout.split(operands)
        if not batch or 0 in batch or request.order > 1 or request.cotangents is None:
            return super().differentiate(layout, operands, batch)
        tickets = (
            [None] * int(np.prod(batch)) if point.ids is None else point.ids.flatten().tolist()
        )
        minima = [self.state_of(ids).saved for ids in tickets]
        if any(m is None or m.obstacle or m.optimum.touching.any() for m in minima):
            return super().differentiate(layout, operands, batch)

        def flat(group: Any) -> list[Any]:
            return [t if t is None else t.detach().flatten(0, len(batch) - 1) for t in group]

        inputs, outputs = flat(point.inputs), flat(point.outputs)
        equations, points = self.batch_equations(minima, outputs), [m.point for m in minima]
        system = System(equations, np.array(points), inputs, first_inexact(outputs))
        if self.may_change:
            self.require_unchanged(equations, system, np.array([m.fingerprint for m in minima]))
        self.require_sound(system, 1)
        space, cotangents = output_space([t[0] for t in outputs]), np.zeros(system.point.shape)
        for i, t in enumerate(on_host(flat(request.cotangents))):
            if t is not None and i in space.parts:
                cotangents[:, space.parts[i]] = doubles(t).reshape(len(minima), -1)
        u = [-m.optimum.solve(v, True) for m, v in zip(minima, cotangents, strict=True)]
        found = system.pull(np.array(u), request.wanted)
        shaped = [g if g is None else g.unflatten(0, batch) for g in found]
        return self.complete(layout, shaped, batch)


def _adjoint(optimum: Optimum, rows: Any) -> Array:
    """Return the adjoint of a random combination of the values of some touching rows."""
    v, n = np.zeros(optimum.x.size + optimum.touching.size), optimum.x.size
    norms = row_sums(optimum.jacobian)[rows]
    weights = np.random.default_rng(0).uniform(1, 2, len(rows))
    v[n:][rows] = weights / np.where(norms > 0, norms, 1)
    return optimum.solve(v, True)


def _is_implied(optimum: Optimum, i: Any) -> bool:
    """Tell whether the gradient of row i is a combination of those of the working rows."""
    weights = _adjoint(optimum, [i])[optimum.x.size :] * (1 - 2 * optimum.working)
    return bool(np.abs(optimum.jacobian.T @ weights).max(initial=0) <= 1e-7)


def _leaves_zero(optimum: Optimum, system: System, wanted: Sequence[bool], rows: Any) -> bool:
    """Tell whether some of the touching `rows` move with one of the wanted inputs."""
    u = _adjoint(optimum, rows)
    sizes = 1e-7 * np.abs(u) + 1e-11 * np.abs(u).max()
    noise = sizes * np.random.default_rng(1).uniform(1, 2, u.size)
    pairs = zip(system.pull(u, wanted), system.pull(noise, wanted), strict=True)
    moves = [
        g.abs().max() > e.abs().max()
        for g, e in pairs
        if g is not None and e is not None and g.numel()
    ]
    return any(on_host(moves))

"""A call whose outputs solve equations, differentiated by the implicit function theorem.

If r(z(p), p) = 0 for all p, then with A = ∂r/∂z and B = ∂r/∂p,

    dz = -A⁻¹ B dp    and    ∇p = -Bᵀ A⁻ᵀ ∇z.

So the solver is never looked into. The unknowns z are the outputs as one real vector, which a
subclass may follow with unknowns that the caller does not see, such as multipliers.

A singular A still gives a gradient if ∇z is in the range of Aᵀ: the loss does not see which
solution was taken. A solution then goes on existing only for those dp with wᵀB dp = 0, where
wᵀA = 0. Such a w is a *condition* on dp. The gradient is right if the inputs can only move in ways
that meet it.
"""

import itertools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._autograd.kernels import Layout, Request
from .._autograd.passes import gradients
from .._autograd.upstream import Condition, exceeds_rounding
from .._calls.higher import by_autograd
from .._data.arrays import Array, Group, Shape, inexact, likes_of, on_host, zeros
from .._data.vectors import Space, as_rows, from_rows, inner
from .._shared.graph import is_custom
from .examples import SolverCall
from .failure import NoDerivative, SolveFailed
from .linear import Solver, solve_where_possible
from .rounds import Totals, placed_in_group, rounds_of
from .smoothness import Direction, Probe, kinked_ops, random_direction
from .system import Equations, System, doubles, largest, some


class Solutions:
    """A group of solved examples, and what its derivatives share. It does not refer to the call."""

    def __init__(self, system: System, outputs: Sequence[Tensor], solver: Any = None) -> None:
        self.system, self.outputs, self.solver = system, outputs, solver
        self.unshared: System | None = None  # the system with every input copied for each example
        self.fingerprint: Array | None = None  # see `SolutionCall.fingerprint`
        self.checked: dict[tuple[bool, ...], bool] = {}  # wanted inputs -> smooth in all directions
        self.lock = threading.RLock()


class SolutionCall(SolverCall):
    """A subclass gives `equations` and `accept`."""

    max_order = math.inf
    has_quick_vjp = False
    subject = "residual"  # what the user calls the equations
    is_users = True  # whether the equations are the user's torch code, which may do anything

    def equations(self, solutions: Solutions) -> Equations:
        """Return r as a function of (z, p)."""
        raise NotImplementedError

    def accept(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Solutions:
        """Check what the solver returned for a group of examples, or raise `NoSolution`."""
        raise NotImplementedError

    def solver_of(self, solutions: Solutions) -> Solver:
        solver: Solver = solutions.solver
        return solver

    def no_derivative(self, failure: SolveFailed) -> str:
        return f"`{self.name}` has no derivative here. The Jacobian of its residual {failure}."

    # The forward pass.

    def examine(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Solutions:
        solutions = self.accept(inputs, outputs)
        if self.differentiable and self.is_users:
            solutions.fingerprint = self.fingerprint(solutions)
        if self.differentiable and self.lenient:
            try:
                self.screen(solutions)
            except SolveFailed as failure:
                raise NoDerivative(self.no_derivative(failure), failure.examples) from None
        return solutions

    def screen(self, solutions: Solutions) -> None:
        """With `on_failure="nan"`, fail at the call each example whose derivative would raise."""
        self.require_smooth(solutions, self.varied, at_call=True)
        w = self.conditions_that_fail(solutions)
        if w is not None and w.any():
            moves = np.zeros(len(w), bool)
            for g, scale in zip(
                *self._pull_condition(self.unshared(solutions), w, self.varied), strict=True
            ):
                if g is not None and scale is not None:
                    moves |= doubles(exceeds_rounding(g, scale, 1)) > 0
            if moves.any():
                raise SolveFailed(self.why_conditions(solutions), moves)

    def linearise(
        self, equations: Equations, point: Array, inputs: Sequence[Tensor], outputs: Any
    ) -> System:
        """Linearise during the forward pass, which is when a closure can be seen."""
        system = System(equations, point, inputs, first_inexact(outputs))
        if self.tracked and self.is_users:
            if system.is_leaky():
                raise RuntimeError(self.closure_message())
            self.closed_over += system.closed_over
        system.closed_over = []
        return system

    def closure_message(self) -> str:
        return (
            f"The {self.subject} of `{self.name}` uses a tensor that is being differentiated but "
            "is not among its parameters, so its derivative would be lost. Pass it as a parameter, "
            "or detach it outside the function."
        )

    # What must hold before a derivative is taken.

    def fingerprint(self, solutions: Solutions) -> Array:
        """Return the value of the equations a little way off the point, where it is not zero.

        The user's code is run again for derivatives, and a variable that it closes over may have
        changed by then. The root need not move with it: 0 solves x = k·0 for every k.
        """
        system, equations = solutions.system, self.equations(solutions)
        z, *inputs = [_nudged(t.detach(), i) for i, t in enumerate([system.z, *system.p])]
        found = system.value_at(equations, doubles(z), inputs)
        return system.value_at(equations, system.point) if np.isnan(found).all() else found

    def require_unchanged(self, solutions: Solutions) -> None:
        if (before := solutions.fingerprint) is None:
            return
        now = self.fingerprint(solutions)
        slack = 1e4 * solutions.system.eps * largest(np.nan_to_num(before, posinf=0, neginf=0))
        if (
            now.shape != before.shape
            or not np.isclose(now, before, 1e-6, slack[:, None], True).all()
        ):
            raise RuntimeError(
                f"The {self.subject} of `{self.name}` has changed since the call, or is random. "
                "Pass the values that change as parameters, and not through a closure."
            )

    def unshared(self, solutions: Solutions) -> System:
        if solutions.unshared is None:
            like = first_inexact(solutions.outputs)
            solutions.unshared = without_sharing(solutions.system, self.equations(solutions), like)
        return solutions.unshared

    def probe(self, system: System, equations: Equations, unshared: Callable[[], System]) -> Probe:
        by_rows = not (self.is_users and any(map(is_custom, system.nodes)))
        return Probe(system, equations, unshared, by_rows)

    def require_smooth(
        self, solutions: Solutions, wanted: Sequence[bool], at_call: bool = False
    ) -> bool:
        """Raise unless autograd is right about the equations wherever the solution can move.

        Return whether it is right in every other direction too.
        """
        if (key := tuple(wanted)) in solutions.checked:
            return solutions.checked[key]
        system = solutions.system
        probe = self.probe(system, self.equations(solutions), lambda: self.unshared(solutions))
        flawed, is_cut = probe.flaws(wanted)
        if is_cut.any():
            if at_call:  # a fault of the program, and no failure of an example
                return False
            raise RuntimeError(self.cut_message(system))
        if flawed.any():
            # A kink is harmless if the solution stays on it, as a ReLU's zero output does.
            tangents = random_direction(system, wanted, 2).tangents
            step = np.full(system.point.shape, np.nan)
            if probe.by_rows:
                right = -system.push(tangents) * flawed[:, None]
                step = solve_where_possible(self.solver_of(solutions), right)[0]
            lost, step = some(np.isnan(step)), np.nan_to_num(step)
            length = max(1, (largest(step) / np.maximum(largest(system.point), 1)).max())
            along = Direction(step / length, [t if t is None else t / length for t in tangents])
            if (kinked := flawed & (lost | probe.is_flawed_along(along))).any():
                raise NoDerivative(self.kink_message(system), kinked)
        solutions.checked[key] = not flawed.any()
        return solutions.checked[key]

    def cut_message(self, system: System) -> str:
        cause = "Look for item(), numpy(), detach(), no_grad or a custom backward that cuts a path."
        if system.detached:
            cause = f"torch detaches `{system.detached}`, so write that with `numpy_op`."
        elif names := kinked_ops(system):
            cause += f" Or the solution is at a kink of {names}, where torch's derivative fails."
        return (
            f"Autograd's derivative of the {self.subject} of `{self.name}` disagrees with finite "
            f"differences. {cause}"
        )

    def kink_message(self, system: System) -> str:
        suspects = f" It goes through {names}." if (names := kinked_ops(system)) else ""
        return (
            f"`{self.name}` has no derivative here: the solution is at a kink of its "
            f"{self.subject}, where the one-sided derivatives differ.{suspects} Move the "
            "parameters off this point. For a minimum that a kink holds in place, use `argmin` and "
            "write the kink with constraints: t in place of |x|, with x ≤ t and -x ≤ t."
        )

    # Conditions on the way that the inputs move.

    def conditions(self, solutions: Solutions) -> Array | None:
        """Return a random combination of each example's conditions, or None if there are none."""
        return self.solver_of(solutions).left_null_vectors()

    def conditions_that_fail(self, solutions: Solutions) -> Array | None:
        """As `conditions`, for those that make an example fail if an input can break them."""
        return self.conditions(solutions)

    def why_conditions(self, solutions: Solutions) -> str:
        raise NotImplementedError

    def _pull_condition(self, system: System, w: Array, wanted: Any) -> tuple[Group, Group]:
        """Return Bᵀw, and the same for random weights of that size, in which nothing cancels."""
        sizes = np.abs(w) + 1e-4 * largest(w)[:, None]
        weights = sizes * np.random.default_rng(1).uniform(1, 3, w.shape)
        return system.pull(w, wanted), system.pull(weights, wanted)

    # Derivatives.

    def differentiate(self, layout: Layout, operands: Sequence[Any], batch: Shape) -> list[Tensor]:
        point, request = layout.split(operands)
        count = math.prod(batch)
        likes = self.input_likes if layout.reverse else self.output_likes
        vectors = [
            [t if t is None else t.detach().reshape(count, *t.shape[len(batch) :]) for t in group]
            for group in request.vectors
        ]
        totals = Totals(count, layout.summed or [False] * len(likes))
        ids = [None] * count if point.ids is None else point.ids.flatten().tolist()
        for solutions, positions, places in rounds_of([self.state_of(i).saved for i in ids]):
            size = len(solutions.system.point)
            placed = [
                [placed_in_group(t, positions, places, size) for t in group] for group in vectors
            ]
            try:
                with solutions.lock, np.errstate(all="ignore"):
                    found, condition = self._derivative(
                        solutions, layout.request(placed), layout.summed
                    )
            except SolveFailed as failure:
                raise RuntimeError(self.no_derivative(failure)) from None
            totals.add(found, positions, places)
            if condition is not None:
                message = self.no_derivative(SolveFailed(self.why_conditions(solutions)))
                if layout.conditions is None:
                    raise RuntimeError(message)
                pulled, scales = (
                    Totals(count, totals.summed).add(g, positions, places).results(likes, batch)
                    for g in condition
                )
                layout.conditions.append(Condition(pulled, scales, message))
        pairs = zip(totals.results(likes, batch), likes, strict=True)
        found = [zeros(like, batch) if t is None else t for t, like in pairs]
        return list(itertools.compress(found, layout.wanted))

    def _derivative(
        self, solutions: Solutions, request: Request, summed: Sequence[bool]
    ) -> tuple[Group, tuple[Group, Group] | None]:
        """Return a derivative, and `_pull_condition` if it holds only under that condition."""
        flags = [[t is not None for t in direction] for direction in request.directions]
        flags += [] if request.cotangents is None else [list(request.wanted)]
        wanted = [any(column) for column in zip(*flags, strict=True)]
        if request.order > 1 or tuple(wanted) not in solutions.checked:
            self.require_unchanged(solutions)
        system, outputs = solutions.system, solutions.outputs
        if not self.require_smooth(solutions, wanted) and request.order > 1:
            raise RuntimeError(self.kink_message(system))
        sums = summed or [False] * len(wanted)
        if any(w and len(t) == 1 and not s for w, t, s in zip(wanted, system.p, sums, strict=True)):
            system = self.unshared(solutions)
        if request.order > 1:
            return self.differentiate_again(solutions, system, request, wanted), None
        if request.cotangents is None:
            change = self.tangent(solutions, -system.push(request.directions[0]))
            return from_rows(change, outputs), None
        v = np.zeros(system.point.shape)
        packed = doubles(as_rows(on_host(request.cotangents), outputs))
        v[:, : packed.shape[1]] = packed
        found = system.pull(-self.adjoint(solutions, v), wanted)
        if (w := self.conditions(solutions)) is None:
            return found, None
        return found, self._unmet(system, w * some(v)[:, None], wanted)

    def _unmet(self, system: System, w: Array, wanted: Any) -> tuple[Group, Group] | None:
        pulled, scales = self._pull_condition(system, w, wanted)
        pairs = zip(pulled, scales, strict=True)
        moves = [
            exceeds_rounding(g, s, 1).any() for g, s in pairs if g is not None and s is not None
        ]
        return (pulled, scales) if any(on_host(moves)) else None

    def tangent(self, solutions: Solutions, right: Array) -> Array:
        """Return A⁻¹·right. Nothing says what will read it, so the solution must be unique."""
        self.solver_of(solutions).require_regular()
        return self.solver_of(solutions).solve(right, False)

    def adjoint(self, solutions: Solutions, v: Array) -> Array:
        return self.solver_of(solutions).solve(v, True)

    def differentiate_again(
        self, solutions: Solutions, system: System, request: Request, wanted: Sequence[bool]
    ) -> Group:
        equations, solver = self.equations(solutions), self.solver_of(solutions)
        solver.require_regular()
        if (w := self.conditions(solutions)) is not None and self._unmet(system, w, wanted):
            raise SolveFailed(self.why_conditions(solutions))

        def form(p: Sequence[Tensor], cotangents: Group, tangents: Group) -> Tensor:
            moved = [tangent is not None for tangent in tangents]
            p = [t.clone() for t in p]
            for t in itertools.compress(p, moved):
                t.requires_grad_()
            # Newton steps with A frozen, by a residual of value zero: z stays where it is, and
            # each step makes one more order of its derivatives in p exact.
            z = system.tensor(system.point).requires_grad_()
            for _ in range(request.order):
                r = system.evaluate(equations, z, p)
                z = z - _fixed_solve(solver, False, r - r.detach()).to(z.dtype)
            v = as_rows(cotangents, solutions.outputs)
            return inner(gradients(inner([z[:, : v.shape[1]]], [v]), p, moved, True), tangents)

        results = by_autograd(system.p, solutions.outputs, request, form)
        if _has_nan(results) and not any(map(_has_nan, request.vectors)):
            raise RuntimeError(
                f"The derivative of order {request.order} of `{self.name}` is NaN, because torch's "
                f"derivative of an op in its {self.subject} is. Write that op in another way; "
                "`torch.autograd.detect_anomaly` names it."
            )
        return results


class _FixedSolve(torch.autograd.Function):
    """Multiplication by the inverse of a constant matrix, or by its transpose."""

    @staticmethod
    def forward(ctx: Any, solver: Solver, transposed: bool, right: Tensor) -> Tensor:
        ctx.solver, ctx.transposed = solver, transposed
        return torch.from_numpy(solver.solve(doubles(right), transposed)).to(right)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        return None, None, _fixed_solve(ctx.solver, not ctx.transposed, cotangent)


_fixed_solve: Callable[..., Tensor] = _FixedSolve.apply


def _has_nan(group: Group) -> bool:
    return bool(inner(group, group).isnan())


def _nudged(t: Tensor, seed: int) -> Tensor:
    """Move each entry away from zero by about 0.1%: unevenly, but alike for every example."""
    if not inexact(t.dtype):
        return t
    fractions = np.random.default_rng(seed).uniform(1e-3, 2e-3, t[0].numel())
    return t + t.where(t != 0, 1) * torch.from_numpy(fractions.reshape(t.shape[1:])).to(t)


def without_sharing(system: System, equations: Equations, like: Tensor) -> System:
    """Return the system with a copy of each input for each example."""
    size = len(system.point)
    if all(len(t) == size for t in system.p):
        return system
    inputs = [t.detach().expand(size, *t.shape[1:]) for t in system.p]
    return System(equations, system.point, inputs, like)


def first_inexact(outputs: Sequence[Tensor]) -> Tensor:
    return next(t for t in outputs if inexact(t.dtype))


def unknowns_of(z: Tensor, outputs: Sequence[Tensor]) -> list[Tensor]:
    """Return one example's outputs with the values in `z`, differentiably."""
    return Space(likes_of(outputs), [inexact(t.dtype) for t in outputs]).split(z, outputs)

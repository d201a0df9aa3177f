"""A call whose outputs solve equations, differentiated by the implicit function theorem.

If r(z(p), p) = 0 for all p, then with A = ∂r/∂z and B = ∂r/∂p,

    dz = -A⁻¹ B dp    and    ∇p = -Bᵀ A⁻ᵀ ∇z.

So the solver is never looked into. The unknowns z are the outputs as one real vector, which a
subclass may follow with unknowns that the caller does not see, such as multipliers.
"""

import inspect
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._autograd import batching
from .._autograd.kernels import Layout, Point, Request
from .._autograd.node import Guard, run
from .._autograd.passes import gradients
from .._calls.array_call import ArrayCall, is_array
from .._calls.call import State
from .._calls.higher import by_autograd
from .._calls.results import read_outputs
from .._data.arrays import Array, Group, Shape, inexact, likes_of, with_precision
from .._data.vectors import Space, as_vector, inner
from .._shared import nests
from .._shared import torch_private as private
from .failure import NoSolution, blank_outputs
from .linear import SolveFailed, Solver
from .system import Equations, System, doubles

_BUGS = (TypeError, NameError, AttributeError, ImportError, LookupError)


class Solution:
    """One example's solution. A `State` holds it as `saved`, or None if the example failed."""

    def __init__(self, point: Array, system: System | None = None) -> None:
        self.point, self.system = point, system
        self.fingerprint: Array | None = None  # see `SolutionCall.fingerprint`


class SolutionCall(ArrayCall):
    """A subclass gives `equations`, `examine` and `solver_of`."""

    max_order = math.inf
    guards_keywords = False  # the equations say how the solution depends on them
    subject = "residual"  # what the user calls the equations
    differentiable = True  # whether a derivative by the inputs may follow
    may_change = True  # whether the equations are user code, which may close over anything

    def __init__(self, op: Any) -> None:
        self.op = op
        self.name, self.function, self.workers = op.__name__, op._function, op._workers
        self.lenient = op._on_failure == "nan"
        self.transformed: list[Tensor] = []

    def equations(self, solution: Solution | None, outputs: Sequence[Tensor]) -> Equations:
        """Return r as a function of (z, p). `outputs` give the shapes, and the integer outputs."""
        raise NotImplementedError

    def examine(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Solution:
        """Check what the solver returned for one example, or raise `NoSolution`."""
        raise NotImplementedError

    def solver_of(self, solution: Solution, system: System) -> Solver:
        raise NotImplementedError

    # The forward pass.

    def apply(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        tracks = torch.is_grad_enabled() and any(
            t.requires_grad for x in inputs for t in private.layers_of(x)
        )
        self.differentiable = tracks or private.in_forward_mode()
        outputs = super().apply(inputs)
        if not self.transformed:
            return outputs
        # Only the transform knows whether it differentiates these, so let it run into a guard.
        guarded = run(Guard(self._leak_message()), self.transformed)
        self.transformed = []
        zero = torch.as_tensor(sum(t.reshape(-1)[:0].real.sum() for t in guarded))
        return [t + zero.to(t) if inexact(t.dtype) else t for t in outputs]

    def forward(self, state: State, inputs: Sequence[Tensor]) -> list[Tensor]:
        return list(self._solve_all([state], [inputs], ())[0])

    def forward_batch(self, inputs: Sequence[Tensor], ids: Tensor, batch: Shape) -> list[Tensor]:
        if not batch:
            return self.forward(self.state_of(ids), inputs)
        if 0 in batch:  # only the shapes matter, so nothing is examined
            example = batching.made_up_example(inputs, batch)
            outputs = self.blank(example) or self.solve(example)
            return [output.new_zeros((*batch, *output.shape)) for output in outputs]
        states = [self.state_of(number) for number in ids.flatten().tolist()]
        rows = self._solve_all(states, batching.examples(inputs, batch), batch)
        return batching.stack(rows, batch, self.name)

    def solve(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        result = self.call_function(inputs)
        if result is None:
            raise NoSolution(f"`{self.name}` returned None, so it found no solution.")
        outputs = read_outputs(self, result)
        if not any(inexact(t.dtype) for t in outputs):
            raise TypeError(f"`{self.name}` must return floating-point numbers, but returned none.")
        return outputs

    def stacked(self, rows: Sequence[Sequence[Tensor]]) -> list[Tensor]:
        return batching.stack(rows, (len(rows),), self.name)

    def blank(self, inputs: Sequence[Tensor]) -> list[Tensor] | None:
        return blank_outputs(self, self.op, inputs)

    def _solve_all(self, states: Sequence[State], examples: Sequence[Any], batch: Shape) -> Any:
        def attempt(inputs: Sequence[Tensor]) -> Any:
            try:
                return self.solve(inputs)
            except Exception as error:
                if isinstance(error, NoSolution) or (self.lenient and not isinstance(error, _BUGS)):
                    return error
                raise

        rows = batching.each(attempt, examples, self.workers)
        solved = [i for i, row in enumerate(rows) if isinstance(row, list)]
        verdicts = list(rows)
        found = self.examine_all([examples[i] for i in solved], [rows[i] for i in solved])
        for i, verdict in zip(solved, found, strict=True):
            verdicts[i] = verdict
        model = rows[solved[0]] if solved else None
        if self.lenient and model is not None:
            self.op._last_result = self.input_likes, self.result, likes_of(model)
        for i, (state, verdict) in enumerate(zip(states, verdicts, strict=True)):
            if isinstance(verdict, Solution):
                state.saved = verdict
                continue
            if not self.lenient:
                raise verdict.at(tuple(map(int, np.unravel_index(i, batch)))) from verdict.__cause__
            if (model := model or self.blank(examples[i])) is None:
                raise RuntimeError(
                    f"`{self.name}` failed before it had ever returned a solution, so the shape of "
                    "the NaN is not known. Declare `output_shapes`."
                ) from verdict
            rows[i] = [torch.full_like(t, math.nan if inexact(t.dtype) else 0) for t in model]
        return rows

    def examine_all(self, examples: Sequence[Any], rows: Sequence[Any]) -> list[Any]:
        """Return a `Solution` or a `NoSolution` for each example."""

        def attempt(example: Sequence[Tensor]) -> Any:
            try:
                return self.examine(example[: len(examples[0])], example[len(examples[0]) :])
            except NoSolution as failure:
                return failure

        pairs = [[*inputs, *outputs] for inputs, outputs in zip(examples, rows, strict=True)]
        return batching.each(attempt, pairs, self.workers)

    def linearise(
        self, equations: Equations, point: Array, inputs: Sequence[Tensor], outputs: Any
    ) -> System:
        """Linearise during the forward pass, which is when a leak can be seen."""
        system = System(equations, point, inputs, first_inexact(outputs))
        if self.has_example_ids:
            self.transformed = system.transformed or self.transformed
        system.transformed = []
        if self.tracked and system.is_leaky:
            raise RuntimeError(self._leak_message())
        return system

    def _leak_message(self) -> str:
        return (
            f"The {self.subject} of `{self.name}` uses a tensor that is being differentiated but "
            "is not among its parameters, so its derivative would be lost. Pass it as a parameter, "
            "or detach it."
        )

    def torch_arguments(self, inputs: Sequence[Tensor], z: Tensor) -> tuple[Any, dict[str, Any]]:
        """Return the args and kwargs for the user's torch code, which may work on them in place."""

        def convert(leaf: Any) -> Any:
            tensor = torch.from_numpy(leaf.copy())
            return tensor.to(z.device, with_precision(tensor.dtype, z.dtype))

        args, kwargs = self.unflatten([t.clone() for t in inputs])
        return (
            (args, kwargs)
            if self.arguments is None
            else nests.map_leaves(convert, (args, kwargs), is_array)
        )

    # Equations that change between the call and its derivative.

    def fingerprint(self, equations: Equations, system: System) -> Array:
        """Return the value of the equations a little way off the point, where it is not zero.

        The user's code is run again for derivatives, and a variable that it closes over may have
        changed by then. The root need not move with it: 0 solves x = k·0 for every k.
        """
        rank = system.point.ndim - 1
        nudged = [_nudged(t.detach(), rank, i) for i, t in enumerate([system.z, *system.p])]
        inputs = [t.requires_grad_(inexact(t.dtype)) for t in nudged[1:]]
        try:
            return system.value_at(equations, doubles(nudged[0]), inputs)
        except Exception:  # the nudge left the domain of the equations
            return system.value_at(equations, system.point)

    def require_unchanged(self, equations: Equations, system: System, before: Array) -> None:
        now = self.fingerprint(equations, system)
        slack = 1e4 * system.eps * np.abs(before[np.isfinite(before)]).max(initial=0)
        if now.shape != before.shape or not np.allclose(now, before, 1e-6, slack, equal_nan=True):
            raise RuntimeError(
                f"The {self.subject} of `{self.name}` has changed since the call, or is random. "
                "Pass the values that change as parameters, and not through a closure."
            )

    # Derivatives.

    def prepare(self, state: State, inputs: Any, outputs: Any, order: int) -> tuple[System, Solver]:
        """Return one example's system and its solver, if its derivative of `order` can be right."""
        solution: Solution = state.saved
        equations = self.equations(solution, outputs)
        with state.lock:
            if (kept := solution.system) is None:
                solution.system = System(equations, solution.point, inputs, first_inexact(outputs))
            system: Any = solution.system
            if solution.fingerprint is not None and (order > 1 or "checked" not in state.cache):
                try:
                    self.require_unchanged(equations, system, solution.fingerprint)
                except RuntimeError:
                    solution.system = kept  # a new one has the changed equations
                    raise
                state.cache["checked"] = True
            self.require_sound(system, order)
            return system, self.solver_of(solution, system)

    def require_sound(self, system: System, order: int) -> None:
        if order >= system.wrong_from:
            raise RuntimeError(
                f"`{self.name}` has no derivative of order {order}: its {self.subject} goes "
                f"through {system.faulty_op}, for which torch's own is wrong. Write that op out "
                "in plain ones."
            )

    def first_derivative(self, point: Point, request: Request) -> Group:
        return self._derivative(self.state_of(point.ids), point, request)

    higher_derivative = first_derivative

    def vjp(self, state: State, inputs: Any, outputs: Any, cotangents: Group, wanted: Any) -> Group:
        return self._derivative(
            state, Point(inputs, outputs, None), Request(cotangents, (), wanted)
        )

    def _derivative(self, state: State, point: Point, request: Request) -> Group:
        if state.saved is None:
            like = point.outputs if request.cotangents is None else point.inputs
            pairs = zip(like, request.wanted, strict=True)
            return [torch.zeros_like(t) if wanted else None for t, wanted in pairs]
        try:
            system, solver = self.prepare(state, point.inputs, point.outputs, request.order)
            if request.order > 1:
                return self.differentiate_again(state.saved, system, solver, point, request)
            space = output_space(point.outputs)
            if request.cotangents is None:
                change = self.tangent(state.saved, system, solver, request.directions[0])
                return space.unpack(change)
            cotangent = np.zeros(system.point.size)
            cotangent[: space.size] = space.pack(request.cotangents)
            found = self.gradient(state.saved, system, solver, cotangent, request.wanted)
            return [g if g is None else g.to(x) for g, x in zip(found, point.inputs, strict=True)]
        except SolveFailed as failure:
            raise RuntimeError(self.no_derivative(failure)) from None

    def complete(self, layout: Layout, results: Group, batch: Shape) -> list[Tensor]:
        # Autograd's gradients may be views, to which forward mode cannot attach a tangent.
        found = super().complete(layout, results, batch)
        return [t.clone(memory_format=torch.contiguous_format) for t in found]

    def no_derivative(self, failure: SolveFailed) -> str:
        return f"`{self.name}` has no derivative here. The Jacobian of its residual {failure}."

    def tangent(self, solution: Any, system: System, solver: Solver, tangents: Group) -> Array:
        return solver.solve(-system.push(tangents), False)

    def gradient(
        self, solution: Any, system: System, solver: Solver, v: Array, wanted: Any
    ) -> Group:
        return system.pull(-solver.solve(v, True), wanted)

    def differentiate_again(
        self, solution: Any, system: System, solver: Solver, point: Point, request: Request
    ) -> Group:
        equations = self.equations(solution, point.outputs)

        def form(inputs: Sequence[Tensor], outputs: Any, cotangents: Group, tangents: Group) -> Any:
            wanted = [tangent is not None for tangent in tangents]
            p = [system.cast(t) for t in inputs]
            for t in itertools.compress(p, wanted):
                t.requires_grad_()
            # Newton steps with A frozen, by a residual of value zero: z stays where it is, and
            # each step makes one more order of its derivatives by p exact.
            z = system.tensor(solution.point).requires_grad_()
            for _ in range(request.order):
                r = system.evaluate(equations, z, p)
                z = z - _fixed_solve(solver, False, r - r.detach()).to(z.dtype)
            pairs = zip(cotangents, outputs, strict=True)
            v = as_vector(
                [torch.zeros_like(y) if t is None else t for t, y in pairs if inexact(y.dtype)]
            )
            return inner(gradients(inner([z[: len(v)]], [v]), p, wanted, True), tangents)

        results = by_autograd(self, point, request, form)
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


def _nudged(t: Tensor, rank: int, offset: int) -> Tensor:
    """Move each entry away from zero by about 0.1%: unevenly, but alike for every example."""
    if not inexact(t.dtype):
        return t
    shape = t.shape[rank:]
    fractions = 1e-3 * (1 + (np.arange(math.prod(shape)) + offset) * 0.618034 % 1)
    return t + t.where(t != 0, 1) * torch.from_numpy(fractions.reshape(shape)).to(t)


def first_inexact(outputs: Sequence[Tensor]) -> Tensor:
    return next(t for t in outputs if inexact(t.dtype))


def output_space(outputs: Sequence[Tensor]) -> Space:
    return Space(likes_of(outputs), [inexact(t.dtype) for t in outputs])


def accepted(function: Callable[..., Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the keywords that a function's signature has a place for."""
    if not kwargs:
        return kwargs
    target = function.forward if isinstance(function, torch.nn.Module) else function
    parameters = inspect.signature(target).parameters
    if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return kwargs
    return {name: value for name, value in kwargs.items() if name in parameters}

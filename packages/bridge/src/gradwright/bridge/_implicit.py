"""`implicit`: a black-box solver, differentiated through the residual of its equations."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ._calls.errors import require_callable, require_positive
from ._data import templates
from ._data.arrays import Array, inexact, on_host
from ._data.vectors import as_rows, as_vector, from_rows
from ._op import SolverOp
from ._shared import nests
from ._shared.nests import is_tensor
from ._solve.examples import accepted
from ._solve.failure import NoSolution, SolveFailed
from ._solve.linear import KRYLOV_METHODS, NOT_FINITE, SINGULAR, DenseSolver, KrylovSolver, Solver
from ._solve.roots import NotARoot, Problem, nearest_root, require_simple
from ._solve.solution import SolutionCall, Solutions, first_inexact, unknowns_of, without_sharing
from ._solve.system import Equations, System, doubles, largest

_Method = Literal["auto", "dense", "krylov", "cg", "minres", "bicgstab", "gmres"]
_SMALL = 100  # unknowns for which a Newton step is cheap, even if no derivative will reuse it
_LARGEST_DENSE = 1000
_CHEAP_TO_FORM = 2**24  # examples × unknowns³, beyond which a Krylov solve is tried first


def implicit(
    solver: Callable[..., Any],
    residual: Callable[..., Any],
    *,
    tolerance: float = 1e-4,
    linear_solver: _Method | Callable[..., Any] = "auto",
    linear_tolerance: float | None = None,
    max_iterations: int = 10_000,
    preconditioner: Callable[..., Any] | None = None,
    on_failure: Literal["raise", "nan"] = "raise",
    vectorized: bool = False,
    workers: int = 1,
    output_shapes: Any = None,
) -> Callable[..., Any]:
    """Make a differentiable torch op of a black-box root finder or optimiser.

    Derivatives of every order, in both modes, come from the implicit function theorem. The op
    raises a RuntimeError if the residual is not near zero at the solution. A derivative raises one
    if the linear system is singular, or if its iterative solve does not converge.

    Args:
        solver: `solver(*params, **kwargs)` gets arrays and returns x: an array, or nested ones.
        residual: `residual(x, *params)` is written in torch, has as many entries as x, and is zero
            at the solution. It gets those keywords that its signature names; the others go to the
            solver only. For an optimiser with constraints, use `argmin`.
        tolerance: How far each entry of x may be from the root, relative to its own size.
        linear_solver: `"dense"`; one of SciPy's Krylov methods; `"krylov"` to choose among them by
            symmetry; or `"auto"`, which chooses by the sizes of the system and the batch. Or a
            function `solve(A, b)` of a SciPy `LinearOperator` and a vector. If its signature names
            them, it also gets `solution`, `params` and `transposed`, as arrays and a bool.
        linear_tolerance: The relative residual that a Krylov solve aims at; by default 4e-11.
        max_iterations: The limit for each Krylov solve.
        preconditioner: `preconditioner(x, *params)` gets arrays and returns an approximate inverse
            of ∂residual/∂x, as a matrix or a SciPy `LinearOperator` with `matvec` and `rmatvec`.
        on_failure: With `"nan"`, an example whose solver raises, or returns no root, gives NaN and
            sends back a zero gradient.
        vectorized: If true, the solver accepts leading batch axes, and runs once under `vmap`.
            Every tensor argument gets the same batch axes. The residual still sees one example.
        workers: The number of threads that share the loop over a batch under `vmap`.
        output_shapes: The shape of x, as for `numpy_op`. Keeps the op inside a compiled graph.

    Returns:
        The op `solve(*params, **kwargs) -> x`.
    """
    require_callable("solver", solver)
    require_callable("residual", residual)
    if preconditioner is not None:
        require_callable("preconditioner", preconditioner)
    choices = ("auto", "dense", "krylov", *KRYLOV_METHODS)
    if not callable(linear_solver) and linear_solver not in choices:
        raise ValueError(
            f"`linear_solver` must be a function or one of {choices}, but got {linear_solver!r}."
        )
    numbers = {"tolerance": tolerance, "max_iterations": max_iterations}
    if linear_tolerance is not None:
        numbers["linear_tolerance"] = linear_tolerance
    for name, number in numbers.items():
        require_positive(name, number)
    op = ImplicitOp(solver, output_shapes, workers, on_failure)
    op._residual, op._tolerance, op._preconditioner = residual, tolerance, preconditioner
    op._linear_solver, op._linear_tolerance = linear_solver, linear_tolerance
    op._max_iterations = math.ceil(max_iterations)
    op._vectorized = vectorized
    return op


class ImplicitOp(SolverOp):
    _residual: Callable[..., Any]
    _tolerance: float
    _preconditioner: Callable[..., Any] | None
    _linear_solver: str | Callable[..., Any]
    _linear_tolerance: float | None
    _max_iterations: int

    def _new_call(self) -> "_ImplicitCall":
        return _ImplicitCall(self)


class _Roots(Solutions):
    is_simple = False  # known to be


class _ImplicitCall(SolutionCall):
    op: ImplicitOp

    def largest_group(self) -> float:
        by_example = self.op._preconditioner is not None or callable(self.op._linear_solver)
        return 1 if by_example else math.inf

    def equations(self, solutions: Solutions) -> Equations:
        return self._equations(solutions.outputs)

    def _equations(self, outputs: Sequence[Tensor]) -> Equations:
        return lambda z, inputs: self.for_each_example(self._residual, z, inputs, outputs)

    def _residual(self, z: Tensor, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Tensor:
        returned = self.call_torch_code(self.op._residual, unknowns_of(z, outputs), inputs, z)
        parts = templates.flatten(returned, lambda leaf: leaf is not None)[0]
        if not parts or not all(is_tensor(part) and inexact(part.dtype) for part in parts):
            raise TypeError(
                f"The residual of `{self.name}` must be written in torch and return floating-point "
                f"tensors, but returned {templates.describe(returned)}."
            )
        if len(residual := as_vector(parts)) != len(z):
            raise ValueError(
                f"The residual of `{self.name}` has {len(residual)} real entries, but the "
                f"solution has {len(z)}; there must be one equation per unknown."
            )
        return residual

    def accept(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Solutions:
        equations, point = self._equations(outputs), doubles(as_rows(outputs, outputs))
        system, solvers = self.linearise(equations, point, inputs, outputs), dict[System, Solver]()

        def solver_of(system: System) -> Solver:
            if system not in solvers:
                solvers[system] = self._new_solver(system, outputs)
            return solvers[system]

        problem = Problem(
            functools.partial(system.value_at, equations),
            lambda point: self.linearise(equations, point, inputs, outputs),
            lambda system: without_sharing(system, equations, first_inexact(outputs)),
            solver_of,
            self._tolerance(outputs),
        )
        will_invert = self.differentiable and self._is_dense(*point.shape)
        try:
            system = nearest_root(system, problem, will_invert or point.shape[1] <= _SMALL)
        except NotARoot as reason:
            raise NoSolution(
                f"The residual is not near zero at the solution of `{self.name}`: {reason}. Either "
                "the solver did not converge, or it solves other equations than the residual "
                "states, or the solution is at a jump of the residual, which a kink in an "
                "objective gives. If this accuracy is enough, raise `tolerance`.",
                reason.examples,
            ) from None
        return _Roots(system, outputs, solvers.get(system))

    def _tolerance(self, outputs: Sequence[Tensor]) -> float:
        return max(self.op._tolerance, 4 * torch.finfo(first_inexact(outputs).dtype).eps)

    def why_conditions(self, solutions: Solutions) -> str:
        return SINGULAR

    def screen(self, solutions: Solutions) -> None:
        self._require_simple(solutions, None)
        super().screen(solutions)

    def tangent(self, solutions: Solutions, right: Array) -> Array:
        found = super().tangent(solutions, right)
        self._require_simple(solutions, largest(found) / largest(right))
        return found

    def adjoint(self, solutions: Solutions, v: Array) -> Array:
        found = super().adjoint(solutions, v)
        self._require_simple(solutions, largest(found) / largest(v))
        return found

    def _require_simple(self, roots: Any, gains: Array | None) -> None:
        """`gains` is by how much a solve has just magnified each example's right-hand side."""
        if roots.is_simple:
            return
        system, solver = roots.system, self.solver_of(roots)
        x, r = system.point, system.value
        if isinstance(solver, KrylovSolver):
            solver.turn_dense_unless_regular()
        dense = solver.dense if isinstance(solver, KrylovSolver) else solver
        thorough, singular = np.ones(len(x), bool), np.zeros(len(x), bool)
        if isinstance(dense, DenseSolver):
            singular = dense.singular
            if dense.broken.any():
                raise SolveFailed(NOT_FINITE, dense.broken)
        elif isinstance(solver, KrylovSolver) and gains is not None:
            # By Kantorovich's theorem a root is simple if condition² × relative residual is small.
            error = np.maximum(largest(r) / (solver.norms * largest(x)), np.finfo(float).eps)
            thorough = (gains * solver.norms) ** 2 * error > 1e-4
        value_at = functools.partial(system.value_at, self.equations(roots))
        require_simple(x, r, solver, value_at, self._tolerance(roots.outputs), thorough, singular)
        roots.is_simple = bool(thorough.all())

    def _is_dense(self, count: int, size: int) -> bool:
        is_cheap = (
            size <= (_LARGEST_DENSE if count == 1 else 32) or count * size**3 <= _CHEAP_TO_FORM
        )
        return self.op._linear_solver == "dense" or (self.op._linear_solver == "auto" and is_cheap)

    def solver_of(self, solutions: Solutions) -> Solver:
        if solutions.solver is None:
            solutions.solver = self._new_solver(solutions.system, solutions.outputs)
        return super().solver_of(solutions)

    def _new_solver(self, system: System, outputs: Sequence[Tensor]) -> Solver:
        op, shape, method = self.op, system.point.shape, self.op._linear_solver
        slack = max(1e-7, 8 * torch.finfo(first_inexact(outputs).dtype).eps)

        def dense() -> DenseSolver:
            return DenseSolver(system.jacobian(), system.eps, slack)

        if self._is_dense(*shape):
            return dense()
        preconditioner = None
        if op._preconditioner is not None or callable(method):
            pairs = zip(on_host(system.p), self.input_likes, strict=True)
            args, kwargs = self.unflatten(
                self.to_arrays([t[0].detach().to(like[1]) for t, like in pairs])
            )
            found = zip(from_rows(system.point, outputs), outputs, strict=True)
            x = nests.fill(
                self.result,
                self.to_arrays([y[0] if t is None else t[0].to(y.dtype) for t, y in found]),
            )
            if op._preconditioner is not None:
                preconditioner = op._preconditioner(
                    x, *args, **accepted(op._preconditioner, kwargs)
                )
            if callable(method):
                method = functools.partial(_call_linear_solver, method, x, tuple(args))
        return KrylovSolver(
            shape,
            *system.products(),
            system.eps,
            method="krylov" if method == "auto" else method,
            tolerance=op._linear_tolerance,
            max_iterations=op._max_iterations,
            preconditioner=preconditioner,
            dense=dense if method == "auto" and shape[1] <= _LARGEST_DENSE else None,
        )


def _call_linear_solver(
    solve: Any, x: Any, params: Any, matrix: Any, right: Array, transposed: bool
) -> Any:
    offered = {"solution": x, "params": params, "transposed": transposed}
    named = inspect.signature(solve).parameters
    return solve(matrix, right, **{key: offered[key] for key in offered if key in named})

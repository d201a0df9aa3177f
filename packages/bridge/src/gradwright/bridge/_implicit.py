"""`implicit`: a black-box solver, differentiated through the residual of its equations."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from ._calls.errors import require_callable, require_positive
from ._data import templates
from ._data.arrays import Array, inexact
from ._data.vectors import as_vector
from ._op import SolverOp
from ._shared import nests
from ._shared.nests import is_tensor
from ._solve.failure import NoSolution
from ._solve.linear import KRYLOV_METHODS, DenseSolver, KrylovSolver, SolveFailed, Solver
from ._solve.roots import NotARoot, nearest_root, require_simple
from ._solve.solution import Solution, SolutionCall, accepted, first_inexact, output_space
from ._solve.system import Equations, System

_Method = Literal["auto", "dense", "krylov", "cg", "minres", "bicgstab", "gmres"]
_SMALL = 100  # unknowns for which a Newton step is cheap, even if no derivative will reuse it
_LARGEST_DENSE = 1000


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
            symmetry; or `"auto"`, which is dense up to 1,000 unknowns and Krylov beyond. Or a
            function `solve(A, b)` of a SciPy `LinearOperator` and a vector. If its signature names
            them, it also gets `solution`, `params` and `transposed`, as arrays and a bool.
        linear_tolerance: The relative residual that a Krylov solve aims at; by default 4e-11.
        max_iterations: The limit for each Krylov solve.
        preconditioner: `preconditioner(x, *params)` gets arrays and returns an approximate inverse
            of ∂residual/∂x, as a matrix or a SciPy `LinearOperator` with `matvec` and `rmatvec`.
        on_failure: With `"nan"`, an example whose solver raises, or returns no root, gives NaN and
            sends back a zero gradient.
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


class _Root(Solution):
    """Keeps the system of the call itself, whatever becomes of the residual's closure later."""

    def __init__(self, point: Array, system: System, outputs: Sequence[Tensor]) -> None:
        super().__init__(point, system)
        self.outputs = [t.detach() for t in outputs]
        self.solvers: dict[System, Solver] = {}
        self.is_simple = False  # known to be


class _ImplicitCall(SolutionCall):
    op: ImplicitOp

    def equations(self, solution: Solution | None, outputs: Sequence[Tensor]) -> Equations:
        return functools.partial(self._residual, outputs)

    def _residual(self, outputs: Sequence[Tensor], z: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        args, kwargs = self.torch_arguments(inputs, z)
        x = nests.fill(self.result, output_space(outputs).split(z, outputs))
        returned = self.op._residual(x, *args, **accepted(self.op._residual, kwargs))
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

    def examine(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Solution:
        equations, point = self.equations(None, outputs), output_space(outputs).pack(outputs)
        system = self.linearise(equations, point, inputs, outputs)
        root = _Root(point, system, outputs)
        will_factorise = self.differentiable and self._is_dense(point.size)
        try:
            root.system = system = nearest_root(
                system,
                functools.partial(system.value_at, equations),
                lambda point: self.linearise(equations, point, inputs, outputs),
                functools.partial(self.solver_of, root),
                self._tolerance(outputs),
                thorough=will_factorise or point.size <= _SMALL,
            )
            if self.lenient and will_factorise:
                self._require_simple(root, system)
        except SolveFailed as failure:
            raise NoSolution(self.no_derivative(failure)) from None
        except NotARoot as reason:
            raise NoSolution(
                f"The residual is not near zero at the solution of `{self.name}`: {reason}. Either "
                "the solver did not converge, or it solves other equations than the residual "
                "states. If this accuracy is enough, raise `tolerance`."
            ) from None
        root.point = system.point
        root.solvers = {s: solver for s, solver in root.solvers.items() if s is system}
        if self.differentiable:
            root.fingerprint = self.fingerprint(equations, system)
        return root

    def _tolerance(self, outputs: Sequence[Tensor]) -> float:
        return max(self.op._tolerance, 4 * torch.finfo(first_inexact(outputs).dtype).eps)

    def prepare(self, state: Any, inputs: Any, outputs: Any, order: int) -> tuple[System, Solver]:
        system, solver = super().prepare(state, inputs, outputs, order)
        self._require_simple(state.saved, system)
        return system, solver

    def _require_simple(self, root: _Root, system: System) -> None:
        if not root.is_simple:
            solver, equations = self.solver_of(root, system), self.equations(root, root.outputs)
            value_at = functools.partial(system.value_at, equations)
            tolerance, thorough = self._tolerance(root.outputs), self._is_dense(system.point.size)
            require_simple(system, solver, value_at, tolerance, thorough)
            root.is_simple = True

    def _is_dense(self, size: int) -> bool:
        method = self.op._linear_solver
        return method == "dense" or (method == "auto" and size <= _LARGEST_DENSE)

    def solver_of(self, solution: Any, system: System) -> Solver:
        if system not in solution.solvers:
            solution.solvers[system] = self._new_solver(system, solution.outputs)
        solver: Solver = solution.solvers[system]
        return solver

    def _new_solver(self, system: System, outputs: Sequence[Tensor]) -> Solver:
        op, size, method = self.op, system.point.size, self.op._linear_solver
        if self._is_dense(size):
            return DenseSolver(system.jacobian(), system.eps)
        preconditioner = None
        if op._preconditioner is not None or callable(method):
            inputs = [
                t.detach().to(like[1]) for t, like in zip(system.p, self.input_likes, strict=True)
            ]
            args, kwargs = self.unflatten(self.to_arrays(inputs))
            found = zip(output_space(outputs).unpack(system.point), outputs, strict=True)
            x = nests.fill(self.result, self.to_arrays([y if t is None else t for t, y in found]))
            if op._preconditioner is not None:
                preconditioner = op._preconditioner(
                    x, *args, **accepted(op._preconditioner, kwargs)
                )
            if callable(method):
                method = functools.partial(_call_linear_solver, method, x, tuple(args))
        return KrylovSolver(
            size,
            *system.products(),
            system.eps,
            method="krylov" if method == "auto" else method,
            tolerance=op._linear_tolerance,
            max_iterations=op._max_iterations,
            preconditioner=preconditioner,
        )


def _call_linear_solver(
    solve: Any, x: Any, params: Any, matrix: Any, right: Array, transposed: bool
) -> Any:
    offered = {"solution": x, "params": params, "transposed": transposed}
    named = inspect.signature(solve).parameters
    return solve(matrix, right, **{key: offered[key] for key in offered if key in named})

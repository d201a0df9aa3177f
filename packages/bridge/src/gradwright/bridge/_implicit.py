"""Differentiating through a solver by the implicit function theorem.

If r(x(p), p) = 0 for all p, then with A = ∂r/∂x and B = ∂r/∂p,

    dx = -A⁻¹ B dp    and    ∇p = -Bᵀ A⁻ᵀ ∇x.

Products with A and B come from autograd on the residual, so the solver is never looked into.
"""

import contextlib
import functools
import inspect
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ._autograd.kernels import Point, Request
from ._autograd.node import Guard, run
from ._calls.array_call import ArrayCall
from ._calls.call import State
from ._calls.errors import require_callable
from ._calls.higher import by_autograd, gradients, recording
from ._calls.results import read_outputs
from ._data import trees
from ._data.arrays import Array, Group, inexact, is_tensor, to_array, widened, with_precision
from ._data.vectors import Space, as_vector, inner
from ._op import BlackBoxOp
from ._solve.captures import TransformedTensors, depends_on_others
from ._solve.linear import KRYLOV_METHODS, DenseSolver, KrylovSolver, SolveFailed

_LARGEST_DENSE = 1000


def implicit(
    solver: Callable[..., Any],
    residual: Callable[..., Any],
    *,
    tolerance: float = 1e-4,
    linear_solver: Literal["auto", "dense", "krylov", "cg", "minres", "bicgstab", "gmres"] = "auto",
    linear_tolerance: float | None = None,
    max_iterations: int = 10_000,
    preconditioner: Callable[..., Any] | None = None,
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
            at the solution. For an optimiser it is the gradient of the objective. It gets those
            keywords that its signature names; the others go to the solver only.
        tolerance: How far x may be from a root, relative to its size.
        linear_solver: `"dense"`; one of SciPy's Krylov methods; `"krylov"` to choose among them by
            symmetry; or `"auto"`, which is dense up to 1,000 unknowns and Krylov beyond.
        linear_tolerance: The relative residual that a Krylov solve aims at; by default 4e-11.
        max_iterations: The limit for each Krylov solve.
        preconditioner: `preconditioner(x, *params)` gets arrays and returns an approximate inverse
            of ∂residual/∂x, as a matrix or a SciPy `LinearOperator` with `matvec` and `rmatvec`.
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
    if linear_solver not in choices:
        raise ValueError(f"`linear_solver` must be one of {choices}, but got {linear_solver!r}.")
    numbers = {"tolerance": tolerance, "max_iterations": max_iterations}
    if linear_tolerance is not None:
        numbers["linear_tolerance"] = linear_tolerance
    for name, number in numbers.items():
        if not (isinstance(number, (int, float)) and number > 0):
            raise ValueError(f"`{name}` must be a positive number, but got {number!r}.")
    op = ImplicitOp(solver, output_shapes, workers)
    op._residual, op._tolerance, op._preconditioner = residual, tolerance, preconditioner
    op._linear_solver, op._linear_tolerance = linear_solver, linear_tolerance
    op._max_iterations = math.ceil(max_iterations)
    return op


class ImplicitOp(BlackBoxOp):
    _residual: Callable[..., Any]
    _tolerance: float
    _preconditioner: Callable[..., Any] | None
    _linear_solver: str
    _linear_tolerance: float | None
    _max_iterations: int

    def _new_call(self) -> "_ImplicitCall":
        return _ImplicitCall(self)


class _ImplicitCall(ArrayCall):
    max_order = math.inf
    guards_keywords = False  # the residual says how the solution depends on them

    def __init__(self, op: ImplicitOp) -> None:
        self.op = op
        self.captured: list[Tensor] = []
        self.name, self.function, self.workers = op.__name__, op._function, op._workers

    def residual(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Tensor:
        """Return the residual as one real vector."""
        x = next((t for t in outputs if inexact(t.dtype)), None)
        if x is None:
            raise TypeError(f"`{self.name}` must return floating-point numbers, but returned none.")

        def convert(leaf: Any, _: trees.Path) -> Any:
            if not isinstance(leaf, np.ndarray):
                return leaf
            tensor = torch.from_numpy(leaf.copy())
            return tensor.to(x.device, with_precision(tensor.dtype, x.real.dtype))

        # Arguments are cloned, because a residual may work in place.
        args, kwargs = trees.map_leaves(convert, self.unflatten([t.clone() for t in inputs]))
        nested = trees.fill(self.result, [t.clone() for t in outputs])
        with torch.autocast(x.device.type, enabled=False):
            returned = self.op._residual(nested, *args, **_accepted(self.op._residual, kwargs))
        parts = trees.flatten(returned, lambda leaf: leaf is not None)[0]
        if not parts or not all(is_tensor(part) and inexact(part.dtype) for part in parts):
            raise TypeError(
                f"The residual of `{self.name}` must be written in torch and return floating-point "
                f"tensors, but returned {trees.describe(returned)}."
            )
        return as_vector(parts)

    def apply(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        outputs = super().apply(inputs)
        if not self.captured:
            return outputs
        # Only the transform knows whether it differentiates these, so let it run into a guard.
        guarded = run(Guard(self._capture_message()), self.captured)
        self.captured = []
        zero = sum(t.reshape(-1)[:0].real.sum() for t in guarded)
        return [t + torch.as_tensor(zero).to(t) if inexact(t.dtype) else t for t in outputs]

    def _capture_message(self) -> str:
        return (
            f"The residual of `{self.name}` uses a tensor that is being differentiated but is not "
            "among its parameters, so its derivative would be lost. Pass it as a parameter, or "
            "detach it."
        )

    def forward(self, state: State, inputs: Sequence[Tensor]) -> list[Tensor]:
        outputs = read_outputs(self, self.call_function(inputs))
        with recording():
            # x requires grad here too, for a residual that is itself a call of autograd.grad.
            self._verify(state, _leaves(inputs), _leaves(outputs, track=True))
        return outputs

    def _verify(self, state: State, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        with TransformedTensors() if self.ticketed else contextlib.nullcontext() as watcher:
            residual = self.residual(outputs, inputs)
        if watcher is not None:
            self.captured = watcher.still_tracked() or self.captured
        if self.tracked and depends_on_others(residual, outputs):
            raise RuntimeError(self._capture_message())
        if (error := self._distance_from_root(state, inputs, outputs, residual)) is not None:
            raise RuntimeError(
                f"The residual is not near zero at the solution of `{self.name}`: {error}. Either "
                "the solver did not converge, or it solves other equations than the residual "
                "states. If this accuracy is enough, raise `tolerance`."
            )

    def _distance_from_root(
        self, state: State, inputs: Sequence[Tensor], outputs: Sequence[Tensor], residual: Tensor
    ) -> str | None:
        """Say how far `outputs` are from a root, or return None if they are near one."""
        x = as_vector([t for t in outputs if inexact(t.dtype)])
        if residual.numel() != x.numel():
            raise ValueError(
                f"The residual of `{self.name}` has {residual.numel()} real entries, but the "
                f"solution has {x.numel()}; there must be one equation per unknown."
            )
        tolerance = max(self.op._tolerance, 4 * torch.finfo(x.dtype).eps)
        r = _doubles(residual)
        size = np.linalg.norm(r)
        # A quick test that most solutions pass: scaling x by 1 + tolerance changes r by more.
        scaled = [t * (1 + tolerance) if inexact(t.dtype) else t for t in outputs]
        with np.errstate(all="ignore"):
            if size == 0 or size <= np.linalg.norm(_doubles(self.residual(scaled, inputs)) - r):
                return None
        # Otherwise a Newton step measures the distance to the root.
        detail = ""
        if np.isfinite(size):
            try:
                distance = np.abs(self._system(state, inputs, outputs).solve(r, False)).max()
            except SolveFailed as failure:
                detail = f", and its Jacobian there {failure}"
            else:
                if distance <= tolerance * max(np.abs(_doubles(x)).max(), 1):
                    return None
                detail = f", which puts the root about {distance:.1e} away"
        return f"its norm is {size:.1e}{detail}"

    def _require_same_equations(
        self, state: State, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> None:
        """A derivative evaluates the residual anew, and what that closes over may have changed."""
        with recording():
            p, x = _leaves(inputs), _leaves(outputs, track=True)
            error = self._distance_from_root(state, p, x, self.residual(x, p))
        if error is not None:
            state.cache.clear()  # it may hold the changed residual's system
            raise RuntimeError(
                f"The residual of `{self.name}` has changed since the call, and is no longer zero "
                f"at the solution: {error}. Pass the values that change as parameters."
            )

    def _linearised(
        self, state: State, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> "_System":
        state.once("checked", lambda: self._require_same_equations(state, inputs, outputs))
        return self._system(state, inputs, outputs)

    def _system(
        self, state: State, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> "_System":
        system: _System = state.once("system", lambda: _System(self, inputs, outputs))
        return system

    def _solve(self, system: "_System", right: Array, transposed: bool) -> Array:
        try:
            return system.solve(right, transposed)
        except SolveFailed as failure:
            raise RuntimeError(
                f"`{self.name}` has no derivative here. The Jacobian of its residual {failure}."
            ) from None

    def vjp(
        self,
        state: State,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        cotangents: Group,
        wanted: Sequence[bool],
    ) -> Group:
        system = self._linearised(state, inputs, outputs)
        multiplier = self._solve(system, system.unknowns.pack(cotangents), True)
        found = system.pull(-multiplier, wanted)
        return [g if g is None else g.to(x) for g, x in zip(found, inputs, strict=True)]

    def jvp(
        self, state: State, inputs: Sequence[Tensor], outputs: Sequence[Tensor], tangents: Group
    ) -> Group:
        system = self._linearised(state, inputs, outputs)
        return system.unknowns.unpack(self._solve(system, -system.push(tangents), False))

    def higher_derivative(self, point: Point, request: Request) -> Group:
        at = (self.state_of(point.ticket), point.inputs, point.outputs)
        self._require_same_equations(*at)
        system = self._system(*at)
        solve = functools.partial(self._solve, system)

        def form(
            inputs: Sequence[Tensor], outputs: Sequence[Tensor], cotangents: Group, tangents: Group
        ) -> Tensor:
            # Aliases make the gradients below partial, while the graph behind them stays total.
            p, x = _aliases(inputs), _aliases(outputs)
            residual, unknown = self.residual(x, p), [inexact(t.dtype) for t in x]
            v = _dense_vector(cotangents, x)
            u = _fixed_solve(solve, True, v)
            # u solves Aᵀu = v with A frozen. Each refinement against the live A leaves its value
            # as it is, and makes one more order of its derivatives exact.
            for _ in range(request.order - 1):
                product = gradients(inner([residual], [u]), x, unknown, create_graph=True)
                u = u + _fixed_solve(solve, True, v - _dense_vector(product, x))
            wanted = [tangent is not None for tangent in tangents]
            return -inner(gradients(inner([residual], [u]), p, wanted, create_graph=True), tangents)

        return by_autograd(self, point, request, form)


class _System:
    """The residual, linearised at a solution."""

    def __init__(
        self, call: _ImplicitCall, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> None:
        with recording():
            try:
                self.p, self.x = _leaves(inputs, True, True), _leaves(outputs, True, True)
                self.residual = call.residual(self.x, self.p)
            except (RuntimeError, TypeError):
                # It holds constants of lower precision, or the device has no doubles.
                self.p, self.x = _leaves(inputs, True), _leaves(outputs, True)
                self.residual = call.residual(self.x, self.p)
        self.is_unknown = [inexact(t.dtype) for t in self.x]
        self.unknowns = Space([(t.shape, t.dtype, t.device) for t in self.x], self.is_unknown)
        self.op, self.lock = call.op, threading.Lock()
        self.solver: DenseSolver | KrylovSolver | None = None
        self.preconditioner: Any = None
        if call.op._preconditioner is not None:
            args, kwargs = call.unflatten([call.to_array(t) for t in inputs])
            x = trees.fill(call.result, [call.to_array(t) for t in outputs])
            kwargs = _accepted(call.op._preconditioner, kwargs)
            self.preconditioner = call.op._preconditioner(x, *args, **kwargs)

    def solve(self, right: Array, transposed: bool) -> Array:
        with self.lock:
            self.solver = self.solver or self._make_solver()
        return self.solver.solve(right, transposed)

    def _make_solver(self) -> DenseSolver | KrylovSolver:
        op, size = self.op, self.unknowns.size
        eps = torch.finfo(self.residual.dtype).eps
        # The solver holds these, so they must not hold the system: that cycle would keep memory.
        pull = functools.partial(_pull, self.residual, self.x, self.is_unknown)
        unknowns = self.unknowns
        push = _Pushforward(self.residual, self.x, self.is_unknown)
        method = op._linear_solver
        if method == "dense" or (method == "auto" and size <= _LARGEST_DENSE):
            return DenseSolver(size, lambda u: unknowns.pack(pull(u)), eps)
        return KrylovSolver(
            size,
            lambda dx: push(unknowns.unpack(dx.reshape(-1))),
            lambda u: unknowns.pack(pull(u.reshape(-1))),
            eps,
            method="krylov" if method == "auto" else method,
            tolerance=op._linear_tolerance,
            max_iterations=op._max_iterations,
            preconditioner=self.preconditioner,
        )

    def pull(self, multiplier: Array, wanted: Sequence[bool]) -> Group:
        """Return Bᵀ·multiplier."""
        return _pull(self.residual, self.p, wanted, multiplier)

    def push(self, tangents: Group) -> Array:
        """Return B·tangents."""
        return _Pushforward(self.residual, self.p, [t is not None for t in tangents])(tangents)


def _pull(residual: Tensor, leaves: Sequence[Tensor], wanted: Sequence[bool], u: Array) -> Group:
    with recording():
        return gradients(residual, leaves, wanted, False, torch.tensor(u).to(residual))


class _Pushforward:
    """Jacobian products as the transpose of the transpose, which needs no forward-mode rules."""

    def __init__(self, residual: Tensor, leaves: Sequence[Tensor], wanted: Sequence[bool]) -> None:
        self.residual, self.leaves, self.wanted = residual, leaves, wanted
        self.graph: tuple[Tensor, Group] | None = None

    def __call__(self, tangents: Group) -> Array:
        with recording():
            if self.graph is None:
                u = torch.ones_like(self.residual, requires_grad=True)
                self.graph = u, gradients(self.residual, self.leaves, self.wanted, True, u)
            u, pulled = self.graph
            (product,) = gradients(inner(pulled, tangents), [u], [True], False)
        return np.zeros(u.shape) if product is None else _doubles(product)


class _FixedSolve(torch.autograd.Function):
    """Multiplication by the inverse of a constant matrix, or by its transpose."""

    @staticmethod
    def forward(ctx: Any, solve: Any, transposed: bool, right: Tensor) -> Tensor:
        ctx.solve, ctx.transposed = solve, transposed
        return torch.tensor(solve(_doubles(right), transposed)).to(right)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        return None, None, _fixed_solve(ctx.solve, not ctx.transposed, cotangent)


_fixed_solve: Callable[..., Tensor] = _FixedSolve.apply


def _doubles(tensor: Tensor) -> Array:
    return to_array(tensor.detach(), copy=False).astype(np.float64)


def _leaves(tensors: Sequence[Tensor], track: bool = False, widen: bool = False) -> list[Tensor]:
    return [
        t.detach()
        .to(widened(t.dtype) if widen else t.dtype, copy=True)
        .requires_grad_(track and inexact(t.dtype))
        for t in tensors
    ]


def _aliases(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [t.clone() if t.requires_grad else _leaves([t], True)[0] for t in tensors]


def _dense_vector(group: Group, like: Sequence[Tensor]) -> Tensor:
    pairs = zip(group, like, strict=True)
    return as_vector(
        [torch.zeros_like(x) if t is None else t for t, x in pairs if inexact(x.dtype)]
    )


def _accepted(function: Callable[..., Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the keywords that a function's signature has a place for."""
    if not kwargs:
        return kwargs
    target = function.forward if isinstance(function, torch.nn.Module) else function
    parameters = inspect.signature(target).parameters
    if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return kwargs
    return {name: value for name, value in kwargs.items() if name in parameters}

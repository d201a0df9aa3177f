"""`argmin`: a black-box constrained optimiser as a layer."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ._autograd.batching import stack
from ._autograd.passes import gradients
from ._calls.errors import require_callable, require_positive
from ._data import templates
from ._data.arrays import Array, widened
from ._data.vectors import as_rows, as_vector
from ._op import SolverOp
from ._shared.nests import is_tensor
from ._solve.active_set import Infeasible, Model, NotOptimal, Optimum, Saddle, find_minima
from ._solve.examples import select
from ._solve.failure import NoDerivative, NoSolution
from ._solve.matrices import Matrices
from ._solve.optimum import OptimumCall
from ._solve.second_solve import strays
from ._solve.smoothness import Flaws, kinked_ops
from ._solve.solution import Solutions, first_inexact, unknowns_of, without_sharing
from ._solve.sparsity import Sparsity, find_sparsity
from ._solve.system import Equations, System, doubles, largest

_LARGEST_DENSE = 100  # variables
Function = Callable[..., Any]


def argmin(
    solver: Function,
    objective: Function,
    *,
    eq: Function | None = None,
    ineq: Function | None = None,
    on_failure: Literal["raise", "nan"] = "raise",
    tolerance: float = 1e-2,
    vectorized: bool = False,
    workers: int = 1,
    output_shapes: Any = None,
) -> Function:
    """Make a differentiable torch op of any optimiser, with or without constraints.

    The solver returns the solution alone. The op finds the exact minimum next to it, with its
    active constraints and their multipliers, and takes derivatives there: in both modes and to any
    order. The call raises a RuntimeError if the solution is no minimum of the stated problem. A
    derivative raises one if it does not exist, as at a kink or a degenerate minimum.

    Args:
        solver: `solver(*params, **kwargs)` gets arrays, in double precision, and returns x: a real
            array, or nested ones.
        objective: `objective(x, *params)` is written in torch, and returns the number that is
            least at x. Like `eq` and `ineq`, it gets those keywords that its signature names.
        eq: `eq(x, *params)` returns tensors that are zero at x.
        ineq: `ineq(x, *params)` returns tensors that are at most zero at x, bounds among them.
        on_failure: With `"nan"`, an example whose solve fails, or has no derivative, gives NaN and
            sends back a zero gradient.
        tolerance: How far x may be from the minimum, relative to its largest entry or to 1. It does
            not limit the accuracy of the derivatives. Where x is off by more than 1e-6, the solver
            is run again on other parameters, to show that it solves the stated problem.
        vectorized: If true, the solver accepts leading batch axes, and runs once under `vmap`.
            Every tensor argument gets the same batch axes. The torch functions see one example.
        workers: The number of threads that run the solver over a batch under `vmap`.
        output_shapes: The shape of x, as for `numpy_op`. Keeps the op inside a compiled graph.

    Returns:
        The op `solve(*params, **kwargs) -> x`. Give it a batch through `torch.vmap`.
    """
    require_callable("solver", solver)
    require_callable("objective", objective)
    for name, constraint in (("eq", eq), ("ineq", ineq)):
        if constraint is not None:
            require_callable(name, constraint)
    require_positive("tolerance", tolerance)
    op = ArgminOp(solver, output_shapes, workers, on_failure)
    op._problem, op._tolerance = {"objective": objective, "eq": eq, "ineq": ineq}, tolerance
    op._vectorized = vectorized
    return op


class ArgminOp(SolverOp):
    _problem: dict[str, Function | None]
    _tolerance: float

    def _new_call(self) -> "_ArgminCall":
        return _ArgminCall(self)


class _ArgminCall(OptimumCall):
    equalities = 0  # how many of the constraints, known once they have been evaluated

    def to_array(self, tensor: Tensor) -> Array:
        # In single precision SLSQP and quadprog refuse to run, and BFGS stops far from the minimum.
        return super().to_array(tensor.detach().to(widened(tensor.dtype)))

    def _values(self, x: Tensor, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Tensor:
        """Return one example's objective, then its equalities, and then its inequalities."""
        vectors = []
        for name, function in self.op._problem.items():
            returned = None
            if function is not None:
                returned = self.call_torch_code(function, unknowns_of(x, outputs), inputs, x)
            parts = templates.flatten(returned, lambda leaf: leaf is not None)[0]
            if not all(is_tensor(part) and part.is_floating_point() for part in parts):
                raise TypeError(
                    f"`{name}` of `{self.name}` must be written in torch and return real "
                    f"floating-point tensors, but returned {templates.describe(returned)}."
                )
            vectors.append(as_vector(parts) if parts else x.new_zeros(0))
        if len(vectors[0]) != 1:
            raise ValueError(
                f"`objective` of `{self.name}` must return one number, but returned "
                f"{len(vectors[0])}. Sum them, or give the op a batch through torch.vmap."
            )
        self.equalities = len(vectors[1])
        return torch.cat(vectors)

    def _problem(self, outputs: Sequence[Tensor]) -> Equations:
        return lambda x, inputs: self.for_each_example(self._values, x, inputs, outputs)

    def optimality(
        self, x: Tensor, multipliers: Tensor, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        x = x.clone()  # so that the gradient below is with respect to x alone
        values = self._problem(outputs)(x, inputs)
        weights = torch.cat([multipliers.new_ones(len(x), 1), multipliers], 1)
        # The `Watch` around this corrects the pass.
        (gradient,) = gradients(values, [x], [True], True, weights.to(values.dtype), order=0)
        return torch.zeros_like(x) if gradient is None else gradient, values[:, 1:]

    def accept(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Solutions:
        if any(t.is_complex() for t in outputs):
            raise TypeError(f"`{self.name}` must return real numbers, but returned complex ones.")
        start = doubles(as_rows(outputs, outputs))
        if (wrong := ~np.isfinite(start).all(1)).any():
            raise NoSolution(f"The solution of `{self.name}` is NaN or infinite.", wrong)
        problem = self.linearise(self._problem(outputs), start, inputs, outputs)
        self.kinks = kinked_ops(problem)
        if self.differentiable:  # a term that autograd misses is in none of the later equations
            self._require_uncut(problem, outputs)
        eps = torch.finfo(first_inexact(outputs).dtype).eps
        tolerance, rows = max(self.op._tolerance, 4 * eps), problem.value.shape[1] - 1
        try:
            optimum = self._refined(start, rows, inputs, outputs, tolerance)
        except NotOptimal as reason:
            raise self._failure(reason, problem, inputs, outputs) from None
        solutions = self.minima(optimum, inputs, outputs)
        if self.differentiable:
            again = functools.partial(self._solve_again, rows)
            if (
                wrong := strays(self, solutions, start, problem.value[:, 1:], tolerance, eps, again)
            ).any():
                raise NoSolution(
                    f"`{self.name}` solves another problem than `objective`, `eq` and `ineq` "
                    "state: its solution is near their minimum, but does not follow it when the "
                    "parameters move. Look for a bound that only the solver knows, or a penalty. "
                    "If the solver just stops early, raise `tolerance`.",
                    wrong,
                )
        return solutions

    def _solve_again(self, rows: int, inputs: Sequence[Tensor]) -> tuple[Array, Array]:
        """Return the solver's answers and the minima near them, or NaN where there are none."""
        results = self.solve_each(inputs, (len(inputs[0]),), True)
        left = [i for i, result in enumerate(results) if not isinstance(result, str)]
        if not left:
            return np.full((len(results), 1), np.nan), np.full((len(results), 1), np.nan)
        outputs = stack(
            [results[left[0] if isinstance(r, str) else i] for i, r in enumerate(results)],
            (len(results),),
            self.name,
        )
        answers = doubles(as_rows(outputs, outputs))
        minima = np.full(answers.shape, np.nan)
        while left:
            try:
                at = select(inputs, left), select(outputs, left)
                minima[left] = self._refined(answers[left], rows, *at, 1).x
                break
            except NotOptimal as reason:
                left = np.array(left)[~reason.examples].tolist()
            except (RuntimeError, ValueError, AssertionError):  # outside the problem's domain
                break
        return answers, minima

    def _refined(
        self, start: Array, rows: int, inputs: Any, outputs: Any, tolerance: float
    ) -> Optimum:
        def evaluate(x: Array, multipliers: Array, last: Model | None) -> Model:
            system, n = self._system(x, multipliers, inputs, outputs), x.shape[1]
            hessian, jacobian = self._matrices(system, n, last)
            equal = np.broadcast_to(np.arange(rows) < self.equalities, multipliers.shape)
            return Model(system.value[:, :n], hessian, system.value[:, n:], jacobian, equal)

        return find_minima(start, np.zeros((len(start), rows)), evaluate, tolerance, True)

    def _all_rows(self, n: int, outputs: Sequence[Tensor]) -> Equations:
        return lambda z, p: torch.cat(self.optimality(z[:, :n], z[:, n:], p, outputs), 1)

    def _system(self, x: Array, multipliers: Array, inputs: Any, outputs: Any) -> System:
        """Linearise the optimality conditions, whose Jacobian is [[H, Jᵀ], [J, 0]]."""
        point = np.hstack([x, multipliers])
        return System(self._all_rows(x.shape[1], outputs), point, inputs, first_inexact(outputs))

    def _matrices(self, system: System, n: int, last: Model | None) -> tuple[Matrices, Matrices]:
        """Return the first H and J that fit an exact product: the last, sparse or dense ones."""
        count, size = system.point.shape
        v = np.random.default_rng(0).uniform(1, 2, n)
        (exact,) = system.combinations(np.pad(v, (0, size - n))[None]).swapaxes(0, 1)

        def fit(*matrices: Matrices) -> bool:
            found = np.hstack([m.dot(np.tile(v, (count, 1))) for m in matrices])
            sizes = np.hstack([m.row_sums for m in matrices])
            allowed = 1e4 * np.finfo(float).eps * (sizes + 1e-4 * largest(sizes)[:, None])
            agree = (np.abs(found - exact) <= allowed) | ~(np.isfinite(found) | np.isfinite(exact))
            return bool(agree.all())

        if last is not None and np.isfinite(exact).all() and fit(last.hessian, last.jacobian):
            return last.hessian, last.jacobian
        if n > _LARGEST_DENSE:
            known: Sparsity | None = self.op._sparsity
            known = known if known is not None and known.shape == (size, n) else None
            if known is None or known.is_worthwhile():
                if known is not None and fit(*(found := known.read(system.combinations))):
                    return found
                known = self.op._sparsity = find_sparsity(system.combinations, size, n, known)
                if known.is_worthwhile() and fit(*(found := known.read(system.combinations))):
                    return found
                if (wrong := ~np.isfinite(exact).all(1)).any() and known.is_worthwhile():
                    found[0].values[wrong] = np.nan
                    return found
        columns = system.combinations(np.eye(n, size))
        return Matrices(columns[:, :, :n].copy()), Matrices(columns[:, :, n:].swapaxes(1, 2).copy())

    def _flaws(self, system: System, equations: Equations, outputs: Sequence[Tensor]) -> Flaws:
        unshared = functools.partial(without_sharing, system, equations, first_inexact(outputs))
        return self.probe(system, equations, unshared).flaws([False] * len(system.p))

    def _require_uncut(self, problem: System, outputs: Sequence[Tensor]) -> None:
        if self._flaws(problem, self._problem(outputs), outputs).is_cut.any():
            raise RuntimeError(self.cut_message(problem))

    def _failure(
        self, reason: NotOptimal, problem: System, inputs: Any, outputs: Any
    ) -> NoSolution:
        """Say why Newton's method found no minimum. At a kink it fails even for an exact solver."""
        said = f"The solution of `{self.name}` {reason}."
        if isinstance(reason, Saddle):
            return NoSolution(
                f"{said} Start the solver elsewhere, or check the objective's sign.",
                reason.examples,
            )
        if not isinstance(reason, Infeasible):
            self._require_uncut(problem, outputs)
            x, y = problem.point, np.ones(problem.value[:, 1:].shape)
            kinked = self._flaws(problem, self._problem(outputs), outputs).found
            system = self._system(x, y, inputs, outputs)
            kinked |= self._flaws(system, self._all_rows(x.shape[1], outputs), outputs).found
            if (kinked & reason.examples).any():
                return NoDerivative(self.kink_message(problem), kinked & reason.examples)
            self.require_isolated(reason)
            if self.kinks:
                said += (
                    f" The problem has a kink in {self.kinks}. If the minimum lies on it, the "
                    "solver may well be right: write the kink with constraints."
                )
        return NoSolution(
            f"{said} Either the solver did not converge, or it solves another problem than "
            "`objective`, `eq` and `ineq` state; bounds belong in `ineq` too. If this accuracy is "
            "enough, raise `tolerance`.",
            reason.examples,
        )

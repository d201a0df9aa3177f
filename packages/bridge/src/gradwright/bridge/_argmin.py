"""`argmin`: a black-box constrained optimiser as a layer."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ._autograd.passes import gradients
from ._calls.errors import require_callable, require_positive
from ._data import templates
from ._data.arrays import Array, inexact, widened
from ._data.vectors import as_vector
from ._op import SolverOp
from ._shared import nests
from ._shared.nests import is_tensor
from ._solve.active_set import Model, NotOptimal
from ._solve.failure import NoSolution
from ._solve.optimum import Minimum, OptimumCall
from ._solve.solution import accepted, first_inexact, output_space
from ._solve.system import System, doubles

Function = Callable[..., Any]


def argmin(
    solver: Function,
    objective: Function,
    *,
    eq: Function | None = None,
    ineq: Function | None = None,
    on_failure: Literal["raise", "nan"] = "raise",
    tolerance: float = 1e-2,
    workers: int = 1,
    output_shapes: Any = None,
) -> Function:
    """Make a differentiable torch op of any optimiser, with or without constraints.

    The solver returns the solution alone. The op finds the exact minimum next to it, with its
    active constraints and their multipliers, and takes derivatives there: in both modes and to any
    order. The call raises a RuntimeError if the solution is infeasible or not stationary. A
    derivative raises one if it does not exist, as at a degenerate or non-unique minimum.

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
            not limit the accuracy of the derivatives.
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
    return op


class ArgminOp(SolverOp):
    _problem: dict[str, Function | None]
    _tolerance: float

    def _new_call(self) -> "_ArgminCall":
        return _ArgminCall(self)


class _ArgminCall(OptimumCall):
    equalities = 0  # how many of the constraints, known once they have been evaluated
    loops = False  # whether the user's code has turned out not to run under vmap

    def to_array(self, tensor: Tensor) -> Array:
        # In single precision SLSQP and quadprog refuse to run, and BFGS stops far from the minimum.
        return super().to_array(tensor.detach().to(widened(tensor.dtype)))

    def _values(self, x: Tensor, inputs: Any, outputs: Any) -> tuple[Tensor, Tensor]:
        """Return one example's objective, and its equalities followed by its inequalities."""
        vectors = []
        for name, function in self.op._problem.items():
            returned = x[:0]
            if function is not None:
                args, kwargs = self.torch_arguments(inputs, x)
                nested = nests.fill(self.result, output_space(outputs).split(x, outputs))
                returned = function(nested, *args, **accepted(function, kwargs))
            parts = templates.flatten(returned, lambda leaf: leaf is not None)[0]
            if not all(is_tensor(part) and part.is_floating_point() for part in parts):
                raise TypeError(
                    f"`{name}` of `{self.name}` must be written in torch and return real "
                    f"floating-point tensors, but returned {templates.describe(returned)}."
                )
            vectors.append(as_vector([x[:0], *parts]))
        if len(vectors[0]) != 1:
            raise ValueError(
                f"`objective` of `{self.name}` must return one number, but returned "
                f"{len(vectors[0])}. Sum them, or give the op a batch through torch.vmap."
            )
        self.equalities = len(vectors[1])
        return vectors[0], torch.cat(vectors[1:])

    def _batch_values(self, x: Tensor, inputs: Any, outputs: Any) -> Any:
        if len(x) > 1 and not self.loops:
            try:
                return torch.vmap(self._values)(x, [*inputs], [*outputs])
            except RuntimeError:  # it branches on values, say; an error of its own comes again
                self.loops = True
        rows = [
            self._values(x[i], [t[i] for t in inputs], [t[i] for t in outputs])
            for i in range(len(x))
        ]
        return map(torch.stack, zip(*rows, strict=True))

    def conditions(
        self, x: Tensor, multipliers: Any, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        x = x.clone()  # so that the gradient below is by x alone, whatever x depends on
        f, c = self._batch_values(x, inputs, outputs)
        weights = torch.zeros_like(c) if multipliers is None else multipliers
        weights = torch.cat([torch.ones_like(f), weights], 1)
        (gradient,) = gradients(torch.cat([f, c], 1), [x], [True], True, weights)
        return torch.zeros_like(x) if gradient is None else gradient, c

    def examine_all(self, examples: Sequence[Any], rows: Sequence[Any]) -> list[Any]:
        if not rows:
            return []
        if any(t.is_complex() for t in rows[0]):
            raise TypeError(f"`{self.name}` must return real numbers, but returned complex ones.")
        inputs = [torch.stack(column).detach() for column in zip(*examples, strict=True)]
        outputs = self.stacked(rows)
        points = doubles(torch.cat([t.reshape(len(t), -1) for t in outputs if inexact(t.dtype)], 1))
        finite = np.flatnonzero(np.isfinite(points).all(1)).tolist()
        evaluate, stationarity = (
            functools.partial(method, _select(inputs, finite), _select(outputs, finite))
            for method in (self._models, self._stationarity)
        )
        tolerance = max(self.op._tolerance, 4 * torch.finfo(first_inexact(outputs).dtype).eps)
        found = self.refine([(points[i], None) for i in finite], evaluate, stationarity, tolerance)
        ends: list[Any] = [NotOptimal("is NaN or infinite")] * len(rows)
        for i, end in zip(finite, found, strict=True):
            ends[i] = self.screened(end, examples[i], rows[i])
        good = [i for i, end in enumerate(ends) if isinstance(end, Minimum)]
        if good and self.differentiable:
            self._record([ends[i] for i in good], _select(inputs, good), _select(outputs, good))
        return [self._failure(end) if isinstance(end, NotOptimal) else end for end in ends]

    def _system(
        self, inputs: Any, outputs: Any, chosen: list[int], points: list[Array], multipliers: Any
    ) -> System:
        inputs, outputs = _select(inputs, chosen), _select(outputs, chosen)

        def equations(x: Tensor, p: Sequence[Tensor]) -> Tensor:
            y = None if multipliers[0] is None else torch.from_numpy(np.array(multipliers)).to(x)
            return torch.cat(self.conditions(x, y, p, outputs), 1)

        return self.linearise(equations, np.array(points), inputs, outputs)

    def _stationarity(self, *where: Any) -> Array:
        try:
            system = self._system(*where)
        except (RuntimeError, ValueError):  # the points are outside the domain of the problem
            return np.full(len(where[-1]), np.nan)
        return system.value[:, : system.point.shape[1]]

    def _models(self, *where: Any) -> list[Model]:
        system = self._system(*where)
        n = system.point.shape[1]
        equal = np.arange(system.value.shape[1] - n) < self.equalities
        pairs = zip(system.value, system.jacobian(), strict=True)
        return [Model(value[:n], rows[:n], value[n:], rows[n:], equal) for value, rows in pairs]

    def _record(self, minima: list[Minimum], inputs: Any, outputs: Any) -> None:
        equations = self.batch_equations(minima, outputs)
        system = self.linearise(equations, np.array([m.point for m in minima]), inputs, outputs)
        for minimum, fingerprint in zip(minima, self.fingerprint(equations, system), strict=True):
            minimum.fingerprint = fingerprint

    def _failure(self, reason: NotOptimal) -> NoSolution:
        return NoSolution(
            f"The solution of `{self.name}` {reason}. Either the solver did not converge, or it "
            "solves another problem than `objective`, `eq` and `ineq` state; bounds belong in "
            "`ineq` too. If this accuracy is enough, raise `tolerance`."
        )


def _select(tensors: Sequence[Tensor], chosen: list[int]) -> list[Tensor]:
    return [t if len(t) == len(chosen) else t[chosen] for t in tensors]

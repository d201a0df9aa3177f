"""Running a solver on each example of a batch, and keeping those that fail apart from the rest."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._autograd import batching
from .._calls.array_call import ArrayCall, is_array
from .._calls.call import State
from .._calls.results import read_outputs
from .._data.arrays import Shape, inexact, likes_of, with_precision
from .._shared import nests
from .failure import BUGS, NoDerivative, NoSolution, blank_outputs


class SolverCall(ArrayCall):
    """The forward pass of a solver. A subclass gives `examine`.

    An example's `State.saved` becomes what `examine` returned for its group, with its place in that
    group; or the reason why it has no derivative; or stays None if it failed, and gave NaN.
    Inside, every tensor has one batch axis, of length 1 if all examples share it.
    """

    guards_keywords = False  # the equations say how the solution depends on them
    loops = False  # whether the user's torch code has turned out not to run under vmap

    def __init__(self, op: Any) -> None:
        self.op = op
        self.name, self.function, self.workers = op.__name__, op._function, op._workers
        self.lenient = op._on_failure == "nan"

    def examine(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Any:
        """Check what the solver returned for a group of examples, or raise `NoSolution`."""
        raise NotImplementedError

    def largest_group(self) -> float:
        return math.inf

    def forward(self, state: State, inputs: Sequence[Tensor]) -> list[Tensor]:
        return self._forward([state], inputs, ())

    def forward_batch(self, inputs: Sequence[Tensor], ids: Tensor, batch: Shape) -> list[Tensor]:
        if 0 in batch:  # only the shapes matter, so nothing is examined
            example = batching.made_up_example(inputs, batch)
            outputs = blank_outputs(self, self.op, example) or self.solve(example)
            return [output.new_zeros((*batch, *output.shape)) for output in outputs]
        return self._forward([self.state_of(i) for i in ids.flatten().tolist()], inputs, batch)

    def solve(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        result = self.call_function(inputs)
        if result is None:
            raise NoSolution(f"`{self.name}` returned None, so it found no solution.")
        outputs = read_outputs(self, result)
        if not any(inexact(t.dtype) for t in outputs):
            raise TypeError(f"`{self.name}` must return floating-point numbers, but returned none.")
        return outputs

    def solve_each(self, inputs: Sequence[Tensor], batch: Shape, lenient: bool) -> list[Any]:
        """Return each example's outputs, or if `lenient` the reason why there are none."""

        def attempt(tensors: Sequence[Tensor], index: Shape) -> Any:
            try:
                return self.solve(tensors)
            except Exception as error:
                if lenient and not isinstance(error, BUGS):
                    return f"{type(error).__name__}: {error}"
                if isinstance(error, NoSolution):
                    raise error.at(index) from error.__cause__
                raise

        if not (batch and self.op._vectorized):
            pairs = zip(batching.examples(inputs, batch), np.ndindex(*batch), strict=True)
            work = [[*example, index] for example, index in pairs]
            return batching.each(lambda job: attempt(job[:-1], job[-1]), work, self.workers)
        if isinstance(outputs := attempt([t.detach() for t in inputs], ()), str):
            if math.prod(batch) == 1:
                return [outputs]
            alone = [[t[None] for t in example] for example in batching.examples(inputs, batch)]
            return [self.solve_each(example, (1,), lenient)[0] for example in alone]
        for output in outputs:
            if output.shape[: len(batch)] != batch:
                raise RuntimeError(
                    f"`{self.name}` is declared vectorized, but returned shape "
                    f"{tuple(output.shape)}; expected the leading batch axes {tuple(batch)}."
                )
        return batching.examples(outputs, batch)

    def _forward(self, states: list[State], inputs: Sequence[Tensor], batch: Shape) -> list[Tensor]:
        rows = self.solve_each(inputs, batch, self.lenient)
        inputs = [t.detach().reshape(len(rows), *t.shape[len(batch) :]) for t in inputs]
        solved = [i for i, row in enumerate(rows) if not isinstance(row, str)]
        model = rows[solved[0]] if solved else blank_outputs(self, self.op, [t[0] for t in inputs])
        if model is None:
            raise RuntimeError(
                f"`{self.name}` failed before it had ever returned a solution, so the shape of the "
                f"NaN is not known. Declare `output_shapes`. It failed with {rows[0]}"
            )
        if self.lenient:
            self.op._last_result = self.input_likes, self.result, likes_of(model)
        outputs = batching.stack(
            [model if isinstance(r, str) else r for r in rows], (len(rows),), self.name
        )
        inputs = [t if t.stride(0) else t[:1] for t in inputs]
        size = int(min(self.largest_group(), len(rows)))
        groups = [solved[i : i + size] for i in range(0, len(solved), size)][::-1]
        while groups:
            group = groups.pop()
            try:
                with np.errstate(all="ignore"):
                    found = self.examine(select(inputs, group), select(outputs, group))
            except NoSolution as failure:
                groups += [g for g in self._without_failures(group, failure, states, batch) if g]
            else:
                for place, i in enumerate(group):
                    states[i].saved = found, place
        if failed := [i for i, state in enumerate(states) if state.saved is None]:
            for t in outputs:
                t[failed] = math.nan if inexact(t.dtype) else 0
        return [t.reshape((*batch, *t.shape[1:])).clone() for t in outputs]

    def _without_failures(
        self, group: list[int], failure: NoSolution, states: list[State], batch: Shape
    ) -> list[list[int]]:
        """Set the examples that failed aside, and return the groups that are left to examine."""
        if failure.examples is None and len(group) > 1:  # halving finds those that it concerns
            return [group[len(group) // 2 :], group[: len(group) // 2]]
        failed = group if failure.examples is None else np.array(group)[failure.examples].tolist()
        if isinstance(failure, NoDerivative) and not (self.lenient and self.differentiable):
            for i in failed:
                states[i].saved = str(failure)
        elif not self.lenient:
            raise failure.at(tuple(map(int, np.unravel_index(failed[0], batch)))) from None
        return [sorted(set(group) - set(failed))]

    # The user's torch code.

    def call_torch_code(
        self, function: Callable[..., Any], x: Any, inputs: Sequence[Tensor], like: Tensor
    ) -> Any:
        """Call a residual, objective or constraint on copies, which it may work on in place."""

        def convert(leaf: Any) -> Any:
            tensor = torch.from_numpy(leaf.copy())
            return tensor.to(like.device, with_precision(tensor.dtype, like.dtype))

        args, kwargs = self.unflatten([t.clone() for t in inputs])
        if self.arguments is not None:
            args, kwargs = nests.map_leaves(convert, (args, kwargs), is_array)
        try:
            return function(nests.fill(self.result, x), *args, **accepted(function, kwargs))
        except Exception as error:
            if self.lenient and not isinstance(error, BUGS):
                raise NoSolution(str(error)) from error
            raise

    def for_each_example(
        self, function: Callable[..., Tensor], z: Tensor, *groups: Sequence[Tensor]
    ) -> Tensor:
        """Apply `function(z, *groups)`, which is written for one example, to the batch."""
        if len(z) > 1 and not self.loops:
            axes = [[0 if len(t) > 1 else None for t in group] for group in groups]
            tensors = [[t if len(t) > 1 else t[0] for t in group] for group in groups]
            try:
                found: Tensor = torch.vmap(function, (0, *axes))(z, *tensors)
                return found
            except RuntimeError:  # it branches on values, say; an error of its own comes again
                self.loops = True
        parts = [[t.unbind() * (len(z) // len(t)) for t in group] for group in groups]
        return torch.stack(
            [
                function(one, *[[t[i] for t in part] for part in parts])
                for i, one in enumerate(z.unbind())
            ]
        )


def select(tensors: Sequence[Tensor], chosen: Sequence[int]) -> list[Tensor]:
    """Return some examples, in ascending order. What all share stays shared."""
    return [t if len(t) in (1, len(chosen)) else t[list(chosen)] for t in tensors]


def accepted(function: Callable[..., Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the keywords that a function's signature has a place for."""
    if not kwargs:
        return kwargs
    target = function.forward if isinstance(function, torch.nn.Module) else function
    parameters = inspect.signature(target).parameters
    if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return kwargs
    return {name: value for name, value in kwargs.items() if name in parameters}

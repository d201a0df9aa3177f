"""An example whose solve fails: an error, or with `on_failure="nan"` outputs that are NaN."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._calls.binding import Binding
from .._calls.op import declared_outputs
from .._data import templates
from .._data.arrays import CPU, Shape, with_precision, zeros
from .._shared import nests
from .._shared.nests import is_tensor

BUGS = (TypeError, NameError, AttributeError, ImportError, LookupError)  # never a failed example


class ExampleError(Exception):
    """An error that concerns some examples of a batch: a mask of them, or None if not known."""

    def __init__(self, message: str, examples: Any = None) -> None:
        super().__init__(message)
        self.examples = examples


class SolveFailed(ExampleError):
    """A linear system has no reliable solution. The message says why, of its matrix."""


class NoSolution(ExampleError, RuntimeError):
    """The solver failed, or what it returned is not a solution."""

    def at(self, index: Shape) -> "NoSolution":
        """Return this error for one example of a batch, or for a lone one if `index` is empty."""
        if not index:
            return self
        said, where = str(self), f" for example {index}"
        said = (
            said.replace("` failed", f"` failed{where}", 1)
            if "` failed" in said
            else f"{said} That was{where[4:]}."
        )
        return NoSolution(f'{said} With on_failure="nan" the other examples would be kept.')


class NoDerivative(NoSolution):
    """The solution may well be right, but it has no derivative."""


def require_choice(on_failure: Any) -> None:
    if on_failure not in ("raise", "nan"):
        raise ValueError(f'`on_failure` must be "raise" or "nan", but got {on_failure!r}.')


def blank_outputs(call: Binding, op: Any, inputs: Sequence[Tensor]) -> list[Tensor] | None:
    """Return outputs of the right shapes without the solver, or None if those are not known."""
    if op._output_shapes is not None:
        args, kwargs = call.unflatten(inputs)
        examples, paths, template = templates.flatten(declared_outputs(op, args, kwargs), is_tensor)
        device = inputs[0].device if inputs else CPU
        likes = [
            (tuple(t.shape), with_precision(t.dtype, call.precision), device) for t in examples
        ]
    elif op._last_result is not None and op._last_result[0] == call.input_likes:
        _, template, likes = op._last_result
        paths = templates.flatten(template, lambda leaf: type(leaf) is nests.Placeholder)[1]
    else:
        return None
    if call.output_paths is None:
        call.result, call.output_paths = template, paths
    return [zeros(like) for like in likes]

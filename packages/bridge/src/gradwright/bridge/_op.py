"""Calling an op with tensors, eagerly or under torch.compile."""

from collections.abc import Callable
from typing import Any

import torch

from ._autograd.node import untraced
from ._calls.op import NodeOp
from ._data import templates
from ._shared import nests
from ._shared import torch_private as private
from ._solve.failure import require_choice


class BlackBoxOp(NodeOp):
    """An op around a function that neither autograd nor the compiler may look into."""

    def __init__(self, function: Callable[..., Any], output_shapes: Any, workers: int) -> None:
        if isinstance(workers, bool) or not isinstance(workers, int) or workers < 1:
            raise ValueError(f"`workers` must be a positive integer, but got {workers!r}.")
        if not (
            output_shapes is None
            or callable(output_shapes)
            or isinstance(output_shapes, (tuple, list, dict))
        ):
            raise TypeError(
                "`output_shapes` must be a shape, nested shapes, or a function that returns them, "
                f"but got {templates.describe(output_shapes)}."
            )
        self.__name__ = getattr(function, "__name__", type(function).__name__)
        self._function = function
        self._output_shapes = output_shapes
        self._workers = workers
        self._register()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            if self._output_shapes is None:
                obstacle = "declare its `output_shapes` to keep it in the graph"
            else:
                from . import _compile  # imports dynamo, which takes seconds

                obstacle = _compile.obstacle(args, kwargs)
                if not obstacle:
                    return _compile.trace(self, args, kwargs)
            private.graph_break(f"`{self.__name__}` runs outside the compiled graph: {obstacle}.")
        return untraced(self._call_eagerly, args, kwargs)

    def _call_eagerly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = self._new_call()
        outputs = call.apply(call.bind(args, kwargs))
        if call.arguments is not None:  # the caller may refill a list or a dict before backward
            call.arguments = templates.copy_containers(call.arguments)
        return nests.fill(call.result, outputs)


class SolverOp(BlackBoxOp):
    """An op whose calls are `SolutionCall`s."""

    _on_failure = "raise"
    _vectorized = False
    _last_result: Any = None  # its nesting and shapes, for a call in which every example fails
    _sparsity: Any = None  # of the last large problem of an `argmin`

    def __init__(
        self, solver: Callable[..., Any], output_shapes: Any, workers: int, on_failure: str
    ) -> None:
        super().__init__(solver, output_shapes, workers)
        require_choice(on_failure)
        self._on_failure = on_failure

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_last_result": None, "_sparsity": None}

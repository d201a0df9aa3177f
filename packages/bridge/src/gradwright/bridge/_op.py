"""What all ops share: being called with tensors, eagerly or under torch.compile."""

import uuid
import weakref
from collections.abc import Callable
from typing import Any

import torch

from . import _torch_private as private
from . import _trees as trees
from ._call import Call
from ._node import untraced

# A compiled graph can hold only plain values, so it refers to an op by key.
ops_by_key: "weakref.WeakValueDictionary[str, BlackBoxOp]" = weakref.WeakValueDictionary()


class Op:
    """A differentiable function of tensors. As a rule it is given tensors, not arrays."""

    __name__: str

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.__name__}>"


class BlackBoxOp(Op):
    """An op that is one node of the graph."""

    def __init__(self, function: Callable[..., Any], output_shapes: Any, workers: int) -> None:
        if isinstance(workers, bool) or not isinstance(workers, int) or workers < 1:
            raise ValueError(f"`workers` must be a positive integer, but got {workers!r}.")
        if not (output_shapes is None or callable(output_shapes) or trees.is_nest(output_shapes)):
            raise TypeError(
                "`output_shapes` must be a shape, nested shapes, or a function that returns them, "
                f"but got {trees.describe(output_shapes)}."
            )
        self.__name__ = getattr(function, "__name__", type(function).__name__)
        self._function = function
        self._output_shapes = output_shapes
        self._workers = workers
        self._register()

    def _register(self) -> None:
        self._key = uuid.uuid4().hex
        ops_by_key[self._key] = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._register()

    def _new_call(self) -> Call:
        raise NotImplementedError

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
            call.arguments = trees.copy_containers(call.arguments)
        return trees.fill(call.result, outputs)


def require_callable(name: str, value: Any) -> None:
    if not callable(value):
        raise TypeError(f"`{name}` must be callable, but got {trees.describe(value)}.")

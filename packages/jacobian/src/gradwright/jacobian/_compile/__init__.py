"""`compile`: torch.compile, with the ops that take a parameter left in autograd's sight."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.fx import GraphModule

from .._shared import dynamo_private
from .._shared import torch_private as private
from .._shared.undo import Undo
from .pieces import Pieces
from .placement import results, role_of
from .split import split

_Model = TypeVar("_Model", bound=Callable[..., Any])


@dataclass(frozen=True)
class _Backend:
    """A back end of Dynamo. Equal ones share their compiled code."""

    backend: Any
    mode: str | None
    options: dict[str, Any] | None
    dynamic: bool | None

    def __call__(self, graph: GraphModule, inputs: list[Any]) -> Any:
        compiler = dynamo_private.compiler_for(**vars(self))
        values = (y for node in graph.graph.nodes for y in results(node))
        if all(y.grad_fn is None for y in values):
            return compiler(graph, inputs)
        with Undo() as undo:
            undo.later(private.thread_state_restorer())
            return split(graph, list(map(role_of, inputs)), Pieces(compiler)).forward

    def __hash__(self) -> int:
        return hash((self.mode, self.dynamic))


def compile(
    model: _Model | None = None,
    *,
    backend: Any = "inductor",
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    dynamic: bool | None = None,
    **others: Any,
) -> Any:
    """Compile a module or a function as `torch.compile` does, and keep its Jacobians fast.

    The ops that take a trainable parameter, such as a linear layer's product, stay ordinary nodes
    of the autograd graph. What lies between them is compiled. Where no gradient is recorded, as
    under `no_grad`, the whole graph is.

    Args:
        model: A module or a function. Without one, the result is a decorator.
        backend: As for `torch.compile`.
        mode: As for `torch.compile`.
        options: As for `torch.compile`.
        dynamic: As for `torch.compile`.
        **others: Any other option of `torch.compile`, such as `fullgraph`.

    Returns:
        What `torch.compile` returns: for a module, one with the same parameters and `state_dict`.
    """
    if mode is not None and options is not None:
        raise ValueError("Pass `mode` or `options`, not both.")
    ours = _Backend(backend, mode, options and dict(options), dynamic)
    dynamo_private.compiler_for(**vars(ours))  # It refuses a bad option now, not at first use.
    return torch.compile(model, backend=ours, dynamic=dynamic, **others)

"""Bring rules on functions back where a custom Function's backward runs its forward pass again."""

from typing import Any

import torch
from torch.autograd.graph import Node

from .._runtime.scopes import Scope, active_scopes, within
from .._shared.graph import notes_on, op_name
from .._shared.torch_private import function_modes, in_function_forward, set_function_modes
from .spellings import spelling_of


def restore_in_backward(node: Node, scope: Any) -> None:
    """Have `scope` in force for what the backward of `node` computes with grad mode turned on."""

    def start(_: object) -> None:  # The engine puts the stack of modes back after each node.
        set_function_modes([*function_modes(), _Recomputing(scope, name)])

    def stop(*_: object) -> None:
        modes = function_modes()
        set_function_modes([mode for mode in modes if getattr(mode, "scope", None) is not scope])

    name, mark = op_name(node), ("gradwright.restored", scope.order)
    if mark not in notes_on(node):
        notes_on(node)[mark] = True
        node.register_prehook(start)
        node.register_hook(stop)


class _Recomputing(Scope):
    def __init__(self, scope: Any, name: str) -> None:
        self.scope, self.name, self.order, self.rules = scope, name, scope.order, scope.rules
        self.creates_graph = torch.is_grad_enabled()

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        op, kwargs = spelling_of(func).op, kwargs or {}
        if self.creates_graph and op in self.rules:
            raise RuntimeError(
                f"the backward of `{self.name}` calls `{op}`, as its forward did. With "
                "create_graph=True there is no telling whether it recomputes forward, and so needs "
                "the rule; use torch.utils.checkpoint, or put the rule on a module"
            )
        if self.creates_graph or not (torch.is_grad_enabled() or in_function_forward()):
            return func(*args, **kwargs)
        return within([*active_scopes(), self.scope], func, *args, **kwargs)

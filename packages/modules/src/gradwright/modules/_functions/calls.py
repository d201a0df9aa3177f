"""Rules on torch functions. Each op becomes a small module, to which the rule is attached."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from .._modes.dispatch import apply_rule
from .._placing.wrapper import Wrapper
from .._rule.base import BackwardModule
from .._runtime.checkpoints import note_scope
from .._runtime.scopes import Scope, active_scopes, within
from .._shared import nests
from .._shared.torch_private import inline_or_eager, maybe_checkpointed
from .._state.owners import differentiable
from .copies import Copies
from .spellings import Spelling, body_of, by_position, spelling_of


class _Current(threading.local):
    call: "tuple[Any, Callable[..., Any]] | None" = None  # an op, and how the model spelled it
    copies: Copies | None = None  # those of the outermost running call of a model


_current = _Current()
_READS_NO_VALUES = frozenset({"get", "size", "dim", "numel", "len"})  # `get` is any attribute


class Operation(nn.Module):
    """The layer of a rule on a function: the spelling that the model used, or else the key."""

    _is_operation = True

    def __init__(self, key: Callable[..., Any]) -> None:
        super().__init__()
        spelling = spelling_of(key)
        self.key, self.op = partial(_swapped, key) if spelling.swapped else key, spelling.op

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        current = _current.call
        function = current[1] if current is not None and current[0] == self.op else self.key
        return function(*args, **kwargs)


def _spelled(
    call: Any, results: list[Any], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Run `forward` with this spelling. Its result takes the place of a None in `results`."""
    outer = _current.call
    try:
        _current.call = call
        result = forward(*args, **kwargs)
        results[:] = [result for _ in results]
        return result
    finally:
        _current.call = outer


class FunctionRules(Wrapper):
    """The model's `forward`, which puts the scope in force for the length of each call."""

    def __init__(self, model: nn.Module, rules: dict[str, BackwardModule]) -> None:
        super().__init__(model)
        self.scope = _RuledScope(rules, self)
        self.removed = False

    def remove(self) -> None:
        self._uninstall()
        self.removed = True

    def _in_force(self) -> bool:
        return not self.removed

    def _culprit(self) -> str:
        return f"the rules on the functions {', '.join(self.scope.rules)}"

    @inline_or_eager
    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        _refuse_compile()
        if torch.is_grad_enabled() and any(isinstance(arg, torch.fx.Proxy) for arg in args):
            raise RuntimeError(
                f"torch.fx would drop {self._culprit()}; trace under torch.no_grad() to get a "
                "graph for inference"
            )
        forward = self._beneath(self._module)
        outer = _current.copies
        try:
            copies = _current.copies = outer or Copies()
            result = within([*active_scopes(), self.scope], forward, *args, **kwargs)
            if copies.partners:
                within((), copies.check, result)
            return result
        finally:
            _current.copies = outer


class _RuledScope(Scope):
    def __init__(self, rules: dict[str, BackwardModule], entry: FunctionRules) -> None:
        super().__init__()
        self.rules, self.entry = rules, entry
        self.matched: set[str] = set()

    @inline_or_eager
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        _refuse_compile()
        spelling, kwargs = spelling_of(func), kwargs or {}
        copies = _current.copies
        if copies is not None and copies.partners and spelling.op not in _READS_NO_VALUES:
            if spelling.op == "setitem":
                within((), copies.forget, args[0], args[2])
            within((), copies.check, (args, kwargs))
        if spelling.op in self.rules and any(map(differentiable, nests.leaves((args, kwargs)))):
            return self._apply(func, spelling, args, kwargs)
        if spelling.in_python:
            # torch hides the inside of its Python functions from a mode, attention's among them.
            others = active_scopes()
            if not any(spelling.op in scope.rules for scope in others):
                return within([*others, self], body_of(func), *args, **kwargs)
        return func(*args, **kwargs)

    def _apply(self, func: Any, spelling: Spelling, args: tuple[Any, ...], kwargs: Any) -> Any:
        self.matched.add(spelling.op)
        if kwargs.get("out") is not None:  # torch differentiates no such call
            return func(*args, **kwargs)
        if maybe_checkpointed():
            note_scope(self, self.entry)
        if kwargs:
            args, kwargs = by_position(func, args, kwargs)
        if spelling.swapped and len(args) > 1:
            args, func = (args[1], args[0], *args[2:]), partial(_swapped, func)
        inplace = spelling.inplace or kwargs.get("inplace") is True
        results: list[Any] = [None]
        around = partial(_spelled, (spelling.op, func), results)
        ruled = apply_rule(self.rules[spelling.op], args, kwargs, around, inplace)
        plain = results.pop()  # a replay of forward finds no place, and so keeps nothing alive
        if _current.copies is not None and not inplace and plain is not ruled:
            within((), _current.copies.note, spelling.op, (args, kwargs), plain, ruled)
        return ruled


def _swapped(function: Any, first: Any, second: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(second, first, *args, **kwargs)


def _refuse_compile() -> None:
    if is_dynamo_compiling():  # Dynamo answers an exception by running the caller eagerly
        raise RuntimeError(
            "torch.compile would drop the rules on functions; pass fullgraph=False to run eagerly"
        )

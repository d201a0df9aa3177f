"""Rules on torch functions. Each op becomes a small module, to which the rule is attached."""

import threading
from collections.abc import Callable
from functools import partial
from types import CodeType
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from .._modes.dispatch import apply_rule
from .._placing.wrapper import Wrapper
from .._rule.base import BackwardModule
from .._runtime.checkpoints import note_scope
from .._runtime.reach import nodes_of
from .._runtime.scopes import Scope, active_scopes, suspended, within
from .._shared import nests
from .._shared.torch_private import (
    enclosing_functions,
    forward_code,
    function_of,
    has_tangent,
    in_function_forward,
    inline_or_eager,
    maybe_checkpointed,
    next_sequence_number,
    without_overrides,
)
from .._state.owners import differentiable
from .copies import Copies
from .guide import Guide
from .recomputing import restore_in_backward
from .spellings import Spelling, body_of, by_position, respelled, spelling_of
from .unseen import Seen, graph_of_call, refuse_unseen


class _Current(threading.local):
    call: "tuple[Any, Callable[..., Any]] | None" = None  # an op, and how the model spelled it
    model_call: "_ModelCall | None" = None  # the outermost running one


class _ModelCall:
    def __init__(self) -> None:
        self.copies, self.seen = Copies(), Seen()
        # The code of each Function without a `ctx` that called a ruled op, with the scope.
        self.functions: set[tuple[object, Scope]] = set()


_current = _Current()
UNSEARCHED = "a function with a rule, which may call any other"  # stands among the matched ops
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

    def __init__(
        self, model: nn.Module, rules: dict[str, BackwardModule], guide: Guide | None
    ) -> None:
        super().__init__(model)
        self.scope = _RuledScope(rules, self, guide)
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
        return within((), self._call, [*active_scopes(), self.scope], args, kwargs)

    def _call(self, scopes: list[Scope], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        scope, outer = self.scope, _current.model_call
        inputs, start = nodes_of((args, kwargs)), next_sequence_number()
        if scope.guide is not None:
            scope.guide.start(inputs)
        try:
            call = _current.model_call = outer or _ModelCall()
            # Left to itself, TorchScript fuses ops into a node that cannot be looked into.
            with torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
                result = within(scopes, self._beneath(self._module), *args, **kwargs)
        finally:
            _current.model_call = outer
        if call.copies.partners:
            call.copies.check(result)
        nodes = graph_of_call(result, inputs, scope.order)
        for node in nodes if call.functions else ():
            function = function_of(node)
            if function is not None and (forward_code(function), scope) in call.functions:
                restore_in_backward(node, scope)
        if scope.guide is None:
            refuse_unseen(nodes, scope.rules, call.seen, self._module, inputs, start)
        else:  # It checks every node, whatever made it.
            scope.guide.finish(result, nodes)
        return result


class _RuledScope(Scope):
    guide: Guide | None = None

    def __init__(
        self, rules: dict[str, BackwardModule], entry: FunctionRules, guide: Guide | None
    ) -> None:
        super().__init__()
        self.rules, self.entry, self.guide = rules, entry, guide
        self.matched: set[str] = set()

    @inline_or_eager
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        _refuse_compile()
        spelling, kwargs, call = spelling_of(func), kwargs or {}, _current.model_call
        if call is not None and call.copies.partners and spelling.op not in _READS_NO_VALUES:
            if spelling.op == "setitem":
                within((), call.copies.forget, args[0], args[2])
            within((), call.copies.check, (args, kwargs))
        other = None if spelling.op in self.rules else respelled(spelling, args, kwargs)
        if other is not None and spelling_of(other[0]).op in self.rules:
            (func, args, kwargs), spelling = other, spelling_of(other[0])
        start = next_sequence_number()
        if self.guide is None or spelling.swapped or spelling.op in _READS_NO_VALUES:
            result = self._call(func, spelling, kwargs, args)
        else:
            if maybe_checkpointed():
                note_scope(self, self.entry)
            run = partial(self._call, func, spelling, kwargs)
            result = self.guide.call(spelling, args, kwargs, run)
        if call is not None:
            with without_overrides():
                call.seen.note(start, args[:1] if result is None else result)
        return result

    def _call(self, func: Any, spelling: Spelling, kwargs: Any, args: tuple[Any, ...]) -> Any:
        op = spelling.op
        if op in self.rules and any(map(differentiable, nests.leaves((args, kwargs)))):
            self.matched.add(op)
            if spelling.in_python:
                self.matched.add(UNSEARCHED)
            if not any(rule is self.rules[op] for rule in suspended.rules):
                return self._apply(func, spelling, args, kwargs)
        elif spelling.in_python:
            # torch hides the inside of its Python functions from a mode, attention's among them.
            # One that has a rule, of this `override` or another, stays whole.
            others, is_ruled = active_scopes(), _current.call is not None and _current.call[0] == op
            if not (is_ruled or any(op in scope.rules for scope in others)):
                return within([*others, self], body_of(func), *args, **kwargs)
            self.matched.add(UNSEARCHED)
        elif spelling.kernel_of:
            return self._call_kernel(func, spelling, args, kwargs)
        return func(*args, **kwargs)

    def _call_kernel(self, func: Any, spelling: Spelling, args: Any, kwargs: Any) -> Any:
        """Refuse a ruled op's kernel, which has other arguments or results than the op."""
        for op in filter(self.rules.__contains__, spelling.kernel_of):
            # The optional rules are those of a mapping, which checks the graph for itself.
            if self.rules[op]._optional or any(rule is self.rules[op] for rule in suspended.rules):
                continue
            if within((), _is_differentiated, (args, kwargs)):
                raise RuntimeError(
                    f"the rule on the function `{op}` cannot reach `{func.__name__}`, which "
                    "computes that op with other arguments or results; call the plain function, "
                    f"or give `{func.__name__}` a key of its own"
                )
            if maybe_checkpointed():  # Only the second run may record a graph.
                self._note_recomputations(_current.model_call)
        return func(*args, **kwargs)

    def _apply(self, func: Any, spelling: Spelling, args: tuple[Any, ...], kwargs: Any) -> Any:
        rule, call = self.rules[spelling.op], _current.model_call
        if kwargs.get("out") is not None:  # torch differentiates no such call
            return func(*args, **kwargs)
        if maybe_checkpointed():
            self._note_recomputations(call)
        if kwargs:
            args, kwargs = by_position(func, args, kwargs)
        if spelling.swapped and len(args) > 1:
            args, func = (args[1], args[0], *args[2:]), partial(_swapped, func)
        if not rule._acts_on(args):
            return func(*args, **kwargs)
        inplace = spelling.inplace or kwargs.get("inplace") is True
        results: list[Any] = [None]
        around = partial(_spelled, (spelling.op, func), results)
        ruled = apply_rule(rule, args, kwargs, around, inplace)
        plain = results.pop()  # a replay of forward finds no place, and so keeps nothing alive
        if call is not None and not inplace and plain is not ruled:
            within((), call.copies.note, spelling.op, (args, kwargs), plain, ruled)
        return ruled

    def _note_recomputations(self, call: _ModelCall | None) -> None:
        note_scope(self, self.entry)
        for found in (
            enclosing_functions(FunctionRules._call.__code__) if in_function_forward() else ()
        ):
            if not isinstance(found, CodeType):
                restore_in_backward(found, self)
            elif call is not None:
                call.functions.add((found, self))


def _is_differentiated(value: Any) -> bool:
    has_graph = torch.is_grad_enabled() and bool(nodes_of(value))
    return has_graph or any(map(has_tangent, filter(differentiable, nests.leaves(value))))


def _swapped(function: Any, first: Any, second: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(second, first, *args, **kwargs)


def _refuse_compile() -> None:
    if is_dynamo_compiling():  # Dynamo answers an exception by running the caller eagerly
        raise RuntimeError(
            "torch.compile would drop the rules on functions; pass fullgraph=False to run eagerly"
        )

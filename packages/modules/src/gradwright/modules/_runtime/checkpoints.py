"""Make a checkpoint recompute its region with the rules that it first ran with, or raise."""

from collections.abc import Callable
from functools import partial
from types import CodeType
from typing import Any, Protocol

from .._shared.torch_private import enclosing_checkpoints, enclosing_functions, in_function_forward
from .scopes import Scope, active_scopes, within


class Removable(Protocol):
    """Something that brings rules to a module's forward pass until it is taken off."""

    def _in_force(self) -> bool: ...
    def _culprit(self) -> str: ...


class _Recomputation:
    """Takes the place of the function that recomputes a region."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.called: set[Removable] = set()
        self.scopes: set[Scope] = set()  # those that were in force around the region

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for removable in self.called:
            _require(removable)
        return within([*active_scopes(), *self.scopes], self.function, *args, **kwargs)


def _require(removable: Removable, *_: object) -> None:
    if not removable._in_force():
        raise RuntimeError(
            f"a checkpoint would recompute its region without {removable._culprit()}, "
            "which has been removed since forward; run backward inside the `with` block"
        )


def note_call(removable: Removable) -> None:
    """Tell the checkpoints around this call that they cannot do without `removable`."""
    for node in enclosing_functions() if in_function_forward() else ():
        if not isinstance(node, CodeType):  # any Function that calls a layer may be a checkpoint
            node.register_prehook(partial(_require, removable))
    for holder, name, recomputing in enclosing_checkpoints():
        if not recomputing:
            _recomputation(holder, name).called.add(removable)
        elif removable not in _recomputation(holder, name).called:
            raise RuntimeError(
                f"a checkpoint is recomputing its region with {removable._culprit()}, which was "
                "not there in forward; run both passes inside the `with` block, or both outside"
            )


def note_scope(scope: Scope, entry: Removable) -> None:
    """Have the checkpoints inside the model, whose call `entry` noted, bring `scope` back."""
    for holder, name, recomputing in enclosing_checkpoints():
        recomputation = _recomputation(holder, name)
        if not recomputing and entry not in recomputation.called:
            recomputation.scopes.add(scope)


def _recomputation(holder: Any, name: str) -> _Recomputation:
    function = getattr(holder, name)
    found = function if isinstance(function, _Recomputation) else _Recomputation(function)
    setattr(holder, name, found)
    return found

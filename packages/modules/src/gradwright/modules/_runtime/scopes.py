"""Rules on functions, while they are in force.

A *scope* is the torch function mode through which one `override` sees the functions that its model
calls. It is on the stack for the model's own code, and off it for this package's.
"""

import itertools
import threading
from collections.abc import Callable, Iterable
from typing import Any

from torch.overrides import TorchFunctionMode

from .._shared.torch_private import function_modes, set_function_modes
from .._shared.undo import interruptible

_ages = itertools.count()


class _Suspended(threading.local):
    rules: tuple[Any, ...] = ()


suspended = _Suspended()


class Scope(TorchFunctionMode):
    def __init__(self) -> None:
        self.order = next(_ages)  # a later scope sees a call first, so its rule wraps the others


def active_scopes() -> list[Any]:
    return [mode for mode in function_modes() if isinstance(mode, Scope)]


@interruptible
def within(scopes: Iterable[Scope], function: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
    """Call `function` with just these scopes in force."""
    before = function_modes()
    others = [mode for mode in before if not isinstance(mode, Scope)]
    try:
        set_function_modes(others + sorted(set(scopes), key=lambda scope: scope.order))
        return function(*args, **kw)
    finally:
        set_function_modes(before)


def without(rules: tuple[Any, ...], function: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
    """Call `function` with these rules on functions out of force."""
    before = suspended.rules
    try:
        suspended.rules = (*before, *rules)
        return function(*args, **kw)
    finally:
        suspended.rules = before

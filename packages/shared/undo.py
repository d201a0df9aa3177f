"""Changing torch's state for a while, and putting it back even after Ctrl-C.

    @interruptible
    def public_function(...):
        with Undo() as undo:
            undo.hook(node.register_hook, hook)
            ...

A `with` block alone is not enough, since an interrupt can strike just before its `__exit__` or in
the middle of it. `interruptible` then finishes the job, for any `Undo` that is a local variable of
the function or of what it calls.
"""

import functools
import gc
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import CellType
from typing import Any, ParamSpec, TypeVar

import torch
from torch.utils.hooks import RemovableHandle

from .torch_private import inline_or_eager, restore_default_device, thread_state_restorer

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Undo(ExitStack):
    """An `ExitStack` whose steps are run again after Ctrl-C.

    So a step must be harmless if it runs twice, or before its change was made: add it first.
    """

    def __init__(self) -> None:
        super().__init__()
        self._steps: list[Callable[[], object]] = []
        self._handles: list[RemovableHandle] = []
        self.later(_clean_up, self._handles)

    def later(self, step: Callable[..., object], *args: Any) -> None:
        """Call `step(*args)` on the way out."""
        self._steps.append(functools.partial(step, *args))
        self.callback(step, *args)

    def hook(
        self, register: Callable[[Any], RemovableHandle], hook: Callable[..., Any]
    ) -> RemovableHandle:
        """Call `register(hook)` now, and remove the hook on the way out."""
        # `map` leaves no bytecode, and so no interrupt, between registering and recording.
        self._handles.extend(map(register, [hook]))
        return self._handles[-1]

    def set(self, owner: object, name: str, value: object) -> None:
        """Set an attribute now, and give it its old value on the way out."""
        self.later(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    def __exit__(self, kind: Any, error: Any, trace: Any) -> None:
        super().__exit__(kind, error, trace)
        if not isinstance(error, KeyboardInterrupt):
            self._steps.clear()

    def finish(self) -> None:
        """After Ctrl-C, run every step again. A generator, which `interruptible` misses, must."""
        super().__exit__(None, None, None)
        while self._steps:
            self._steps.pop()()


def _clean_up(handles: list[RemovableHandle]) -> None:
    for handle in handles:
        handle.remove()
    restore_default_device()


def _finish_frames(interrupt: KeyboardInterrupt) -> None:
    """Finish each `Undo` of the functions that `interrupt` has ended, from the innermost."""
    ended = [frame for frame, _ in traceback.walk_tb(interrupt.__traceback__)][1:]
    for frame in reversed(ended):
        held = gc.get_referents(frame)  # Python 3.13.0 crashes on a cleared frame's `f_locals`.
        held += gc.get_referents(*(cell for cell in held if type(cell) is CellType))
        undos = [v for v in held if type(v) is Undo and hasattr(v, "_steps")]
        # Generators that were left half open close now, not when the traceback is dropped.
        with suppress(RuntimeError):  # A frame that still runs, in another thread, is left alone.
            frame.clear()
            frame.f_locals  # noqa: B018  (before Python 3.13, this refreshes a copy of the locals)
            for undo in reversed(undos):
                undo.finish()


def interruptible(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make `function` leave no hook, mode or flag behind, wherever Ctrl-C strikes it.

    In compiled code the call is a graph break, and runs eagerly.
    """

    @functools.wraps(function)
    @inline_or_eager
    def guarded(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if torch.compiler.is_dynamo_compiling():
            result: Result = torch.compiler.disable(guarded)(*args, **kwargs)
            return result
        restore_thread = thread_state_restorer()
        try:
            return function(*args, **kwargs)
        except KeyboardInterrupt as interrupt:
            _finish_frames(interrupt)
            restore_thread()
            raise

    return guarded

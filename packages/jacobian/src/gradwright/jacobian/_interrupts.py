"""Leaving torch as it was after Ctrl-C, which can also strike inside a `finally` or `__exit__`."""

import contextlib
import functools
import gc
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

from . import _torch_private as private

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class _Pending(threading.local):
    undos: list[Callable[[], object]] | None = None


_pending = _Pending()


def if_interrupted(undo: Callable[[], object]) -> None:
    """Run `undo` if the public call in progress is interrupted. It may have been run already."""
    if _pending.undos is not None:
        _pending.undos.append(undo)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """For work that makes short-lived objects for each node of a graph.

    A collection in the middle would age them, and aged objects bring on a scan of the whole heap.
    """
    if not gc.isenabled():
        yield
        return
    if_interrupted(gc.enable)
    try:
        gc.disable()
        yield
    finally:
        gc.enable()


def interruptible(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Decorate a public function, so that it cleans up a second time after a KeyboardInterrupt."""

    @functools.wraps(function)
    def guarded(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        outer = _pending.undos
        undos: list[Callable[[], object]] = [private.thread_state_restorer()]
        try:
            _pending.undos = undos
            result = function(*args, **kwargs)
            _pending.undos = outer
        except BaseException as error:
            _pending.undos = outer
            if isinstance(error, KeyboardInterrupt):
                # Contexts that were left half open close now, not when the traceback is dropped.
                traceback.clear_frames(error.__traceback__)
                for undo in reversed(undos):
                    undo()
            raise
        return result

    return guarded

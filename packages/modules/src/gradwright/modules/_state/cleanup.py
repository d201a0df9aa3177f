"""Cleaning up so that Ctrl-C leaves nothing behind."""

from collections.abc import Callable
from typing import Any


def run_and_undo(run: Callable[[], Any], undo: Callable[[], object]) -> Any:
    """Return `run()`, and call `undo` after it, twice if the first attempt is interrupted.

    `undo` must therefore be safe to repeat, and to call however far `run` got. A context manager
    would not do, since an interrupt can arrive at the start of its `__exit__`.
    """
    try:
        try:
            return run()
        finally:
            undo()
    except KeyboardInterrupt:
        undo()
        raise

"""Ctrl-C at a chosen moment."""

import itertools
import sys
from pathlib import Path


def interrupted_runs(call, package):
    """Run `call` once for each line of `package` that it reaches, interrupting it there.

    It yields after each run, while the exception still holds the frames, as a notebook does.
    """
    folder = str(Path(package.__file__).parent)
    for target in itertools.count():
        lines = itertools.count()

        def trace(frame, event, _, lines=lines, target=target):
            if not frame.f_code.co_filename.startswith(folder):
                return None
            if event == "line" and next(lines) == target:
                raise KeyboardInterrupt
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            call()
        except KeyboardInterrupt:
            sys.settrace(before)
            yield
        else:
            if next(lines) <= target:
                return
        finally:
            sys.settrace(before)

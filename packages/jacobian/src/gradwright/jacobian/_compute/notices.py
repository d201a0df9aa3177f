"""Warnings that a training loop should see once, and not at every step."""

import inspect
import warnings
from pathlib import Path

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_PACKAGE = str(Path(__file__).parents[1])
_given = WeakIdKeyDictionary()


class SlowJacobianWarning(UserWarning):
    """Many of the parameters take a backward pass for each of many objectives."""


def warn_once(
    subject: Tensor, key: object, message: str, kind: type[Warning] = UserWarning
) -> None:
    """Warn at the caller's line, unless `key` has been warned of while `subject` has lived."""
    if key in _given.get(subject, ()):
        return
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, kind, stacklevel=level)
    _given.setdefault(subject, set()).add(key)

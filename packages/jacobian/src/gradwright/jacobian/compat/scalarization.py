"""`torchjd.scalarization`, whose names and arguments are the native ones."""

from .. import scalarization as _native
from ..scalarization import *  # noqa: F403

__all__ = _native.__all__

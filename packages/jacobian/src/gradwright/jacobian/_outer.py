"""The module that pickles of release 0.1.0 name for this class."""

from ._linalg.outer import Outer

__all__ = ["Outer"]

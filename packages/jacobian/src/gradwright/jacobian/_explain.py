"""The module that pickles of release 0.1.0 name for these classes."""

from ._api.explain import Explanation, Route

__all__ = ["Explanation", "Route"]

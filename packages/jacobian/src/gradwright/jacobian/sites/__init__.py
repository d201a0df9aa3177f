"""Teaching the package an op: how it keeps samples apart, and how to get its parameters' rows.

A *site* is a node at which a parameter meets data. The built-in ones are the files of this folder.
"""

from .._graph import known_ops  # noqa: F401
from .._graph.ops import Use
from .._graph.site import Link, Site
from .._linalg.outer import Outer
from . import _broadcast, _convolution, _embedding, _matmul, _normalization, _recurrent  # noqa: F401
from ._registry import register_passage, register_rule

__all__ = ["Link", "Outer", "Site", "Use", "register_passage", "register_rule"]

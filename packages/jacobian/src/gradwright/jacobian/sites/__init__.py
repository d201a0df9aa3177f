"""Site rules: how to get per-objective rows where a parameter meets data.

Each built-in rule is a small file in this folder. `register_rule` adds another.
"""

from .._linalg.outer import Outer
from . import _broadcast, _convolution, _embedding, _matmul, _normalization  # noqa: F401
from ._registry import Site, Use, register_rule

__all__ = ["Outer", "Site", "Use", "register_rule"]

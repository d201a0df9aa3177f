"""Rules by kind of op. Importing a module registers its rules."""

from . import layout, linalg, pointwise, reductions

__all__ = ["layout", "linalg", "pointwise", "reductions"]

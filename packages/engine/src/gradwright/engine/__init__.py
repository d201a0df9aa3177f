"""The PyTorch autograd engine, driven from C++."""

from ._backend import backend
from ._plan import Plan
from ._primitives import drop_variable, grad, grad_with_options, make_independent
from ._profile import NodeCost, Profile

__all__ = [
    "NodeCost",
    "Plan",
    "Profile",
    "backend",
    "drop_variable",
    "grad",
    "grad_with_options",
    "make_independent",
]

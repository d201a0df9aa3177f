"""The PyTorch autograd engine, driven from C++."""

from ._backend import backend
from ._compiler import get_include
from ._plan import Plan
from ._primitives import drop_variable, grad, grad_with_options, make_independent
from ._profile import NodeCost, Profile
from ._reader import Description, NodeRecord, describe
from ._shared import __version__ as __version__

__all__ = [
    "Description",
    "NodeCost",
    "NodeRecord",
    "Plan",
    "Profile",
    "backend",
    "describe",
    "drop_variable",
    "get_include",
    "grad",
    "grad_with_options",
    "make_independent",
]

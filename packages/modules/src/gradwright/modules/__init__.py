"""Custom backward passes for PyTorch modules, as objects."""

from . import _moved, rules
from ._override import override
from ._placing.attach import Attachment, attach
from ._placing.layer import Layer
from ._rule.base import BackwardModule
from ._rule.basic import BackwardFunction, BackwardIdentity, BackwardUsingForward
from ._shared import __version__ as __version__
from ._shared.moved import register_old_names as _register_old_names

__all__ = [
    "Attachment",
    "BackwardFunction",
    "BackwardIdentity",
    "BackwardModule",
    "BackwardUsingForward",
    "Layer",
    "attach",
    "override",
    "rules",
]

_register_old_names(__name__, _moved.MOVED)

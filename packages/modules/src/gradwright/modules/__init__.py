"""Custom backward passes for PyTorch modules, as objects."""

from . import rules
from ._attach import Attachment, attach
from ._basic_rules import BackwardFunction, BackwardIdentity, BackwardUsingForward
from ._layer import Layer
from ._override import override
from ._rule import BackwardModule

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

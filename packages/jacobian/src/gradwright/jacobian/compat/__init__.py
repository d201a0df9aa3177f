"""TorchJD 0.18's interface: import from here what you imported from `torchjd`."""

from . import aggregation, autogram, autojac, linalg, scalarization
from ._weighted import Stateful
from .autojac import backward, mtl_backward

__all__ = [
    "Stateful",
    "aggregation",
    "autogram",
    "autojac",
    "backward",
    "linalg",
    "mtl_backward",
    "scalarization",
]

"""Scalarisers: ways to turn a tensor of losses into one loss, without looking at gradients."""

from ._adaptive import DWA, FAMO, IMTLL, UW
from ._base import Scalarizer
from ._fixed import COSMOS, PBI, STCH, Constant, GeometricMean, Mean, Random, Sum

__all__ = [
    "COSMOS",
    "DWA",
    "FAMO",
    "IMTLL",
    "PBI",
    "STCH",
    "UW",
    "Constant",
    "GeometricMean",
    "Mean",
    "Random",
    "Scalarizer",
    "Sum",
]

"""Aggregators: ways to turn a Jacobian `[m, n]` into one update `[n]`."""

from ._base import Aggregator, ColumnAggregator, GramianAggregator, NormAggregator
from ._linear import Mean, Sum
from ._upgrad import DualProj, UPGrad

__all__ = [
    "Aggregator",
    "ColumnAggregator",
    "DualProj",
    "GramianAggregator",
    "Mean",
    "NormAggregator",
    "Sum",
    "UPGrad",
]

"""Aggregators: ways to turn a Jacobian `[m, n]` into one update `[n]`."""

from ._balancing import IMTLG, AlignedMTL, ConFIG
from ._bargaining import FairGrad, NashMTL
from ._base import Aggregator, ColumnAggregator, GramianAggregator, NormAggregator
from ._cagrad import CAGrad
from ._graddrop import GradDrop
from ._linear import ClippedMean, Constant, Mean, Random, Sum
from ._mgda import MGDA
from ._robust import Krum, TrimmedMean
from ._surgery import GradVac, PCGrad
from ._upgrad import DualProj, UPGrad

__all__ = [
    "IMTLG",
    "MGDA",
    "Aggregator",
    "AlignedMTL",
    "CAGrad",
    "ClippedMean",
    "ColumnAggregator",
    "ConFIG",
    "Constant",
    "DualProj",
    "FairGrad",
    "GradDrop",
    "GradVac",
    "GramianAggregator",
    "Krum",
    "Mean",
    "NashMTL",
    "NormAggregator",
    "PCGrad",
    "Random",
    "Sum",
    "TrimmedMean",
    "UPGrad",
]

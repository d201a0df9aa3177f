"""Aggregators: ways to turn a Jacobian `[m, n]` into one update `[n]`."""

from ._balancing import IMTLG, AlignedMTL, ConFIG
from ._bargaining import FairGrad, NashMTL
from ._base import Aggregator, ColumnAggregator, GramianAggregator, NormAggregator
from ._cagrad import CAGrad
from ._crmogm import CRMOGM
from ._double_sampling import MoDo, SDMGrad
from ._excess import ExcessMTL
from ._graddrop import GradDrop
from ._linear import ClippedMean, Constant, Mean, Random, Sum
from ._mgda import MGDA
from ._pcd import PCD
from ._robust import Krum, TrimmedMean
from ._surgery import GradVac, PCGrad
from ._upgrad import DualProj, UPGrad

__all__ = [
    "CRMOGM",
    "IMTLG",
    "MGDA",
    "PCD",
    "Aggregator",
    "AlignedMTL",
    "CAGrad",
    "ClippedMean",
    "ColumnAggregator",
    "ConFIG",
    "Constant",
    "DualProj",
    "ExcessMTL",
    "FairGrad",
    "GradDrop",
    "GradVac",
    "GramianAggregator",
    "Krum",
    "Mean",
    "MoDo",
    "NashMTL",
    "NormAggregator",
    "PCGrad",
    "Random",
    "SDMGrad",
    "Sum",
    "TrimmedMean",
    "UPGrad",
]

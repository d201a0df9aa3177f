"""A tolerant `autograd.grad` that explains itself."""

from ._constants import DisconnectedGradientWarning
from ._derivatives import check_pointwise, derivative, divergence, hvp, laplacian
from ._diagnosis import Diagnosis, Reason
from ._explain import explain
from ._grad import grad
from ._singular import norm, piecewise, sqrt

__all__ = [
    "Diagnosis",
    "DisconnectedGradientWarning",
    "Reason",
    "check_pointwise",
    "derivative",
    "divergence",
    "explain",
    "grad",
    "hvp",
    "laplacian",
    "norm",
    "piecewise",
    "sqrt",
]

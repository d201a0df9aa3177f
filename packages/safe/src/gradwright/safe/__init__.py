"""A tolerant `autograd.grad` that explains itself."""

from ._constants import DisconnectedGradientWarning
from ._derivatives import (
    check_pointwise,
    curl,
    derivative,
    divergence,
    hessian,
    hvp,
    jacobian,
    laplacian,
)
from ._diagnosis import Diagnosis, Reason
from ._explain import explain
from ._forward.carry import forward_laplacian
from ._grad import grad
from ._singular import norm, piecewise, sqrt

__all__ = [
    "Diagnosis",
    "DisconnectedGradientWarning",
    "Reason",
    "check_pointwise",
    "curl",
    "derivative",
    "divergence",
    "explain",
    "forward_laplacian",
    "grad",
    "hessian",
    "hvp",
    "jacobian",
    "laplacian",
    "norm",
    "piecewise",
    "sqrt",
]

"""A tolerant `autograd.grad` that explains itself."""

from ._diagnosis import Diagnosis, Reason
from ._diagnosis.explain import explain
from ._fields.forward.laplacian import forward_laplacian
from ._fields.operators import (
    check_pointwise,
    curl,
    derivative,
    divergence,
    hessian,
    hvp,
    jacobian,
    laplacian,
)
from ._fields.vanishing import DisconnectedGradientWarning
from ._gradients.grad import grad
from ._gradients.singular import norm, piecewise, sqrt
from ._shared import __version__ as __version__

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

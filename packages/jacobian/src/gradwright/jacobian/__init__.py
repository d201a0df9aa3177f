"""Exact Jacobians, Gramians and Jacobian descent, read from the autograd graph.

`m` is the number of objectives: all elements of the differentiated tensors, in order. The Jacobian
J is `[m, n]`.
"""

from . import aggregation, compat, scalarization, sites
from ._api.accumulate import TensorWithJac, accumulate_grads, accumulate_jacs
from ._api.descent import aggregate_backward, jac_to_grad, weighted_loss
from ._api.explain import Explanation, Route, explain
from ._api.gramians import gramian, row_norms
from ._api.jacobians import backward, jac
from ._api.linearize import Linearization, linearize
from ._api.multitask import mtl_backward
from ._api.projection import project
from ._api.stored import clear_jacs
from ._compile import compile
from ._compute.notices import SlowJacobianWarning
from ._conflicts import Conflicts
from ._moved import MOVED as _MOVED
from ._shared import __version__ as __version__
from ._shared.moved import register_old_names as _register_old_names

_register_old_names(__name__, _MOVED)

__all__ = [
    "Conflicts",
    "Explanation",
    "Linearization",
    "Route",
    "SlowJacobianWarning",
    "TensorWithJac",
    "accumulate_grads",
    "accumulate_jacs",
    "aggregate_backward",
    "aggregation",
    "backward",
    "clear_jacs",
    "compat",
    "compile",
    "explain",
    "gramian",
    "jac",
    "jac_to_grad",
    "linearize",
    "mtl_backward",
    "project",
    "row_norms",
    "scalarization",
    "sites",
    "weighted_loss",
]

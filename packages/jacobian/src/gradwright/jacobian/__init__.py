"""Exact Jacobians, Gramians and Jacobian descent, read from the autograd graph.

`m` is the number of objectives: all elements of the differentiated tensors, in order. The Jacobian
J is `[m, n]`.
"""

from . import aggregation, sites
from ._api.accumulate import TensorWithJac, accumulate_grads, accumulate_jacs
from ._api.descent import aggregate_backward, jac_to_grad
from ._api.explain import Explanation, Route, explain
from ._api.gramians import gramian, row_norms
from ._api.jacobians import backward, jac
from ._api.multitask import mtl_backward
from ._compute.notices import SlowJacobianWarning
from ._conflicts import Conflicts

__all__ = [
    "Conflicts",
    "Explanation",
    "Route",
    "SlowJacobianWarning",
    "TensorWithJac",
    "accumulate_grads",
    "accumulate_jacs",
    "aggregate_backward",
    "aggregation",
    "backward",
    "explain",
    "gramian",
    "jac",
    "jac_to_grad",
    "mtl_backward",
    "row_norms",
    "sites",
]

"""Exact Jacobians, Gramians and Jacobian descent, read from the autograd graph.

`m` is the number of objectives: all elements of the differentiated tensors, in order. The Jacobian
J is `[m, n]`.
"""

from . import aggregation, sites
from ._accumulate import TensorWithJac, accumulate_grads, accumulate_jacs
from ._conflicts import Conflicts
from ._descent import aggregate_backward, jac_to_grad
from ._explain import Explanation, Route, explain
from ._gramians import gramian, row_norms
from ._jacobians import backward, jac
from ._multitask import mtl_backward

__all__ = [
    "Conflicts",
    "Explanation",
    "Route",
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

"""NumPy, SciPy and CasADi code as torch ops."""

from ._argmin import argmin
from ._casadi import from_casadi
from ._check import check_derivatives
from ._diff_function import DiffFunction, create_autograd_function
from ._implicit import implicit
from ._numpy_op import NumpyOp, numpy_op
from ._shared import __version__ as __version__
from ._spsolve import factorized, spsolve

__all__ = [
    "DiffFunction",
    "NumpyOp",
    "argmin",
    "check_derivatives",
    "create_autograd_function",
    "factorized",
    "from_casadi",
    "implicit",
    "numpy_op",
    "spsolve",
]

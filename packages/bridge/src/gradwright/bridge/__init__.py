"""NumPy, SciPy and CasADi code as torch ops."""

from ._diff_function import DiffFunction, create_autograd_function

__all__ = ["DiffFunction", "create_autograd_function"]

"""Refuse a derivative of `cholesky` or `eigh` at a matrix that is not symmetric.

These ops read one triangle, and torch's backward spreads the gradient over both. Their nodes do not
keep the matrix, so it can be checked only where it is a leaf, or where the call is seen.
"""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.autograd.graph import Node

from .._shared import torch_private as private

# The name to report, by the name of the node.
SYMMETRIC_NODES = {
    "CholeskyBackward0": "cholesky",
    "LinalgCholeskyExBackward0": "cholesky",
    "LinalgEighBackward0": "eigh",
}
SYMMETRIC_FUNCTIONS = {
    **dict.fromkeys([torch.linalg.cholesky, torch.linalg.cholesky_ex], "cholesky"),
    **dict.fromkeys([torch.cholesky, Tensor.cholesky], "cholesky"),
    **dict.fromkeys([torch.linalg.eigh, torch.linalg.eigvalsh], "eigh"),
}
# Relative to the largest entry. It allows for a matrix that was computed in single precision.
_ROUNDING = 1e-3


def refuse_asymmetry(matrix: Tensor, op: str) -> None:
    if matrix.ndim < 2 or matrix.shape[-1] != matrix.shape[-2] or not matrix.numel():
        return
    if matrix.is_meta or private.is_fake(matrix):
        return
    with private.without_overrides(), torch.no_grad():
        largest = matrix.abs().amax((-2, -1), keepdim=True)
        if private.anywhere((matrix - matrix.mH).abs() > _ROUNDING * largest):
            raise RuntimeError(
                f"torch's derivative of `{op}` is wrong for a matrix that is not symmetric: the op "
                "reads one triangle, and the gradient goes to both. Pass (A + A.mH) / 2, or "
                "A.tril() + A.tril(-1).mH for the lower triangle."
            )


def refuse_asymmetric_leaves(nodes: Iterable[Node]) -> None:
    for node in nodes:
        if op := SYMMETRIC_NODES.get(type(node).__name__):
            leaf = getattr(node.next_functions[0][0], "variable", None)
            if isinstance(leaf, Tensor):
                refuse_asymmetry(leaf, op)

"""Sparse matrices as a fixed pattern and a dense vector of stored values.

Autograd and `torch.func` are complete only for dense tensors, so a sparse argument is taken apart
at the door, and everything inside sees its values.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._shared import torch_private as private
from .._shared.graph import notes_on, walk
from .arrays import Array, Unfit, as_array, to_view

LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)


class Pattern:
    """Where a matrix stores its entries: `indices` is `[2, nnz]`, rows and then columns."""

    def __init__(self, indices: Tensor, shape: tuple[int, ...], layout: torch.layout) -> None:
        self.indices, self.shape, self.layout = indices, tuple(shape), layout

    @functools.cached_property
    def coordinates(self) -> tuple[Array, ...]:
        return tuple(to_view(self.indices))

    def to_scipy(self, values: Array) -> Any:
        """Return a SciPy array in the format that the user's tensor had."""
        from scipy import sparse

        if values.ndim > 1:
            raise TypeError("A sparse matrix has no batch axes; drop `vectorized=True`.")
        matrix = sparse.coo_array((values, self.coordinates), self.shape, copy=True)
        return matrix.asformat(str(self.layout).removeprefix("torch.sparse_"))

    def to_torch(self, values: Tensor) -> Tensor:
        """Return a sparse tensor that is differentiable in `values`, to any order."""
        matrix = _assemble(values, self)
        vars(matrix)["_gradwright_parts"] = self, values  # for `_product`
        return matrix

    def entries_of(self, matrix: Tensor) -> Tensor:
        """Return the entries in this pattern of a tensor of any layout, differentiably."""
        return _entries(matrix, self)

    def sample(self, matrix: Any) -> Any:
        """Return the entries in this pattern of a gradient: sparse, dense, or these alone."""
        if not hasattr(matrix, "tocsr"):
            matrix = as_array(matrix)
            if matrix.ndim == 1:
                return matrix
        if matrix.shape != self.shape:
            raise Unfit(f"shape {matrix.shape}, but shape {self.shape} was expected")
        if not self.indices.numel():
            return np.zeros(0)
        return (matrix.tocsr() if hasattr(matrix, "tocsr") else matrix)[self.coordinates]

    def multiply(self, values: Tensor, dense: Tensor) -> Tensor:
        """Return matrix @ dense, `[n]` or `[n, k]`, in ops whose derivatives all stay sparse."""
        rows, columns = self.indices
        terms = (values if dense.ndim == 1 else values[:, None]) * dense.index_select(0, columns)
        return terms.new_zeros((self.shape[0], *dense.shape[1:])).index_add(0, rows, terms)


def is_matrix(tensor: Tensor) -> bool:
    if tensor.layout not in LAYOUTS or tensor.ndim != 2:
        return False
    return not tensor.is_sparse or not tensor.dense_dim()


def split(matrix: Tensor) -> tuple[Pattern, Tensor]:
    """Return the pattern of a matrix, and its values, through which gradients reach it."""
    if private.in_transform() and not private.is_wrapped(matrix):
        with private.outside_transforms():  # they would try to wrap it, and cannot wrap CSR
            return split(matrix)
    node = matrix.grad_fn if torch.is_grad_enabled() else None
    if matrix.layout is torch.sparse_coo:
        matrix = matrix.coalesce()
    pattern = Pattern(_stored(matrix)[0], matrix.shape, matrix.layout)
    if node is not None and node.name() == _CONSTRUCTORS[1] and not _is_observed(matrix):
        # The backward of `sparse_csr_tensor` makes the gradient dense, so go around it.
        return pattern, private.saved(node, "values")
    return pattern, pattern.entries_of(matrix)


def _is_observed(tensor: Tensor) -> bool:
    return tensor.retains_grad or private.has_tensor_hooks(tensor)


def constant(indices: Tensor) -> Tensor:
    """Return an integer tensor without the wrappers of `func.grad` and `func.jvp`."""
    if private.is_batched(indices):
        raise ValueError("The pattern of a sparse matrix must be the same for a whole batch.")
    return private.layers_of(indices)[-1]


def _stored(matrix: Tensor) -> tuple[Tensor, Tensor]:
    indices, values = private.stored_entries(matrix.detach())
    return constant(indices), values


class _PatternFunction(torch.autograd.Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.pattern, ctx.layout = inputs[1], inputs[0].layout

    @staticmethod
    def vmap(*_: Any) -> Any:
        raise RuntimeError(
            "torch cannot batch a sparse tensor, as vmap and jacrev need. Pass its values as a "
            "dense tensor; `spsolve` takes the pair (indices, values)."
        )


class _Entries(_PatternFunction):
    """The entries of a matrix in a pattern. It and `_Assemble` are each other's derivative."""

    @staticmethod
    def forward(matrix: Tensor, pattern: Pattern) -> Tensor:
        if matrix.layout is torch.strided:
            return matrix[tuple(pattern.indices)]
        indices, values = _stored(matrix.coalesce() if matrix.is_sparse else matrix)
        if torch.equal(indices, pattern.indices):
            return values.clone()
        have, want = (i[0] * pattern.shape[1] + i[1] for i in (indices, pattern.indices))
        have, order = torch.cat([have, have.new_full((1,), 2**62)]).sort()
        places = torch.searchsorted(have, want)
        return torch.cat([values, values.new_zeros(1)])[order[places]].where(
            have[places] == want, 0
        )

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        if ctx.layout is torch.strided:
            dense = cotangent.new_zeros(ctx.pattern.shape)
            return dense.index_put(tuple(ctx.pattern.indices), cotangent, accumulate=True), None
        if torch.is_grad_enabled():
            _make_constructors_differentiable(ctx.next_functions[0][0])
        return _assemble(cotangent, ctx.pattern), None


class _Assemble(_PatternFunction):
    @staticmethod
    def forward(values: Tensor, pattern: Pattern) -> Tensor:
        parts = pattern.indices, values.detach().clone(), pattern.shape
        matrix = torch.sparse_coo_tensor(*parts, device=values.device, check_invariants=False)
        matrix = matrix.coalesce()
        return matrix.to_sparse(layout=pattern.layout)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        return _entries(cotangent, ctx.pattern), None


_entries: Callable[..., Tensor] = _Entries.apply
_assemble: Callable[..., Tensor] = _Assemble.apply
_CONSTRUCTORS = ("SparseCooTensorWithDimsAndTensorsBackward0", "SparseCompressedTensorBackward0")


def _make_constructors_differentiable(root: Any) -> None:
    """torch's sparse constructors detach the gradient, so a second derivative would be zero."""
    for node in walk([root]):
        if node.name() in _CONSTRUCTORS and "gradwright.differentiable" not in notes_on(node):
            notes_on(node)["gradwright.differentiable"] = True
            if is_matrix(matrix := private.saved(node, "result")):
                pattern = Pattern(_stored(matrix)[0], matrix.shape, matrix.layout)
                node.register_hook(functools.partial(_differentiable_gradient, pattern))


def _differentiable_gradient(pattern: Pattern, gradients: Any, cotangents: Any) -> Any:
    if gradients[0] is None or not torch.is_grad_enabled():
        return None
    return (pattern.entries_of(cotangents[0]),)


def _product(function: Any, *args: Any, **kwargs: Any) -> Any:
    """torch's derivative of a product by its sparse factor is dense, or has none of its own."""
    if len(args) == 2 and not kwargs and hasattr(args[0], "_gradwright_parts"):
        (pattern, values), other = args[0]._gradwright_parts, args[1]
        if other.layout is torch.strided and other.ndim <= 2 and len(other) == pattern.shape[1]:
            return pattern.multiply(values, other)
    return function(*args, **kwargs)


PRODUCTS = {
    function: functools.partial(_product, function)
    for function in (
        *(torch.matmul, torch.mm, torch.mv, private.sparse_mm),
        *(Tensor.matmul, Tensor.__matmul__, Tensor.mm, Tensor.mv),
    )
}

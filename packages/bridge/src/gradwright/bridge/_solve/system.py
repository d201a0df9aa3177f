"""Equations r(z, p) = 0, linearised at a point: A = ∂r/∂z and B = ∂r/∂p.

The unknowns z are one real vector, `[n]`, and p are the inputs of the call. Products with A and B
come from autograd. A whole batch, `[batch, n]`, may be linearised at once.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from .._autograd.passes import gradients, recorded
from .._data.arrays import Array, Group, inexact, to_view, widened
from .._data.vectors import inner
from .._shared.graph import walk
from .linear import SolveFailed
from .unfused import first_wrong_order
from .watch import Watch, depends_on_others

Equations = Callable[[Tensor, Sequence[Tensor]], Tensor]
_ROWS_AT_ONCE = 64


class System:
    """The graph of one evaluation of the equations, in double precision if they allow it."""

    def __init__(
        self, equations: Equations, point: Array, inputs: Sequence[Tensor], like: Tensor
    ) -> None:
        """`like` has the device of the unknowns, and their dtype should doubles fail."""
        self.point, self.device = point, like.device
        try:
            self.dtype = torch.float64
            recorded(self._record, equations, inputs)
        except (RuntimeError, TypeError):  # the device, or a kernel of the user's, has no doubles
            self.dtype = like.real.dtype
            recorded(self._record, equations, inputs)

    def _record(self, equations: Equations, inputs: Sequence[Tensor]) -> None:
        self.z = self.tensor(self.point).requires_grad_()
        self.p = [self.cast(t.detach()).requires_grad_(inexact(t.dtype)) for t in inputs]
        with Watch(self.dtype is torch.float64) as watch:
            self.residual = equations(self.z, self.p)
        nodes = walk([self.residual.grad_fn])
        self.is_leaky = depends_on_others(self.residual, nodes, [self.z, *self.p])
        self.transformed = watch.transformed()
        order, self.faulty_op = first_wrong_order(nodes)
        self.wrong_from = order - watch.differentiates
        # Constants that were rounded to single precision make a singular matrix look regular.
        self.eps = torch.finfo(self.residual.dtype).eps
        self.eps = max(self.eps, watch.widened * torch.finfo(torch.float32).eps)

    def tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(np.array(array)).to(self.dtype).to(self.device)

    def cast(self, t: Tensor) -> Tensor:
        """Return a copy of an input in the precision of the system."""
        return t.to(widened(t.dtype) if self.dtype is torch.float64 else t.dtype, copy=True)

    @functools.cached_property
    def value(self) -> Array:
        return doubles(self.residual)

    def evaluate(self, equations: Equations, z: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        """Evaluate the equations elsewhere, in the same way. Call it inside `recorded`."""
        with Watch(self.dtype is torch.float64):
            return equations(z, inputs)

    def value_at(self, equations: Equations, point: Array, inputs: Sequence[Tensor] = ()) -> Array:
        def value() -> Array:
            # z requires grad here too, for a residual that is itself a call of autograd.grad.
            z = self.tensor(point).requires_grad_()
            return doubles(self.evaluate(equations, z, inputs or self.p))

        return recorded(value)

    def pull(self, u: Array, wanted: Sequence[bool]) -> Group:
        """Return Bᵀu."""
        return _pull(self.residual, self.p, wanted, u)

    def push(self, tangents: Group) -> Array:
        """Return B·tangents."""
        return _Pushforward(self.residual, self.p, [t is not None for t in tangents])(tangents)

    def products(self) -> tuple[Callable[[Array], Array], Callable[[Array], Array]]:
        """Return the products with A and Aᵀ. A solver keeps them, so they do not keep `self`."""
        residual, z = self.residual, self.z
        push = _Pushforward(residual, [z], [True])
        return (
            lambda v: push([torch.from_numpy(np.array(v.reshape(-1))).to(z)]),
            lambda u: _or_zeros(_pull(residual, [z], [True], u.reshape(-1))[0], z),
        )

    def jacobian(self) -> Array:
        """Return A: `[rows, n]`, or `[batch, rows, n]`."""
        r, z = self.residual, self.z
        count = r.shape[-1]
        rows = np.zeros((count, *z.shape))
        for start in range(0, count, _ROWS_AT_ONCE):
            basis = np.eye(min(_ROWS_AT_ONCE, count - start), count, start)
            basis = np.broadcast_to(basis[:, None] if r.ndim > 1 else basis, (len(basis), *r.shape))
            try:
                found = _or_zeros(_pull(r, [z], [True], basis, batched=True)[0], z)
            except RuntimeError:  # some backward cannot be batched
                found = np.array([_or_zeros(_pull(r, [z], [True], u)[0], z) for u in basis])
            rows[start : start + len(basis)] = found
        return np.moveaxis(rows, 0, -2)


def doubles(tensor: Tensor) -> Array:
    return to_view(tensor.detach()).astype(np.float64)


def _or_zeros(gradient: Tensor | None, like: Tensor) -> Array:
    return np.zeros(like.shape) if gradient is None else doubles(gradient)


def _pull(
    residual: Tensor, leaves: Group, wanted: Sequence[bool], u: Array, batched: bool = False
) -> Group:
    def pull() -> Group:
        cotangent = torch.from_numpy(np.array(u)).to(residual.dtype).to(residual.device)
        return gradients(residual, leaves, wanted, False, cotangent, batched)

    return recorded(pull)


class _Pushforward:
    """Jacobian products as the transpose of the transpose, which needs no forward-mode rules."""

    def __init__(self, residual: Tensor, leaves: Sequence[Tensor], wanted: Sequence[bool]) -> None:
        self.residual, self.leaves, self.wanted = residual, leaves, wanted
        self.graph: tuple[Tensor, Group] | None = None

    def __call__(self, tangents: Group) -> Array:
        return recorded(self._push, tangents)

    def _push(self, tangents: Group) -> Array:
        first = self.graph is None
        if self.graph is None:
            weights = np.random.default_rng(0).uniform(1, 2, self.residual.shape)
            u = torch.from_numpy(weights).to(self.residual).requires_grad_()
            self.graph = u, gradients(self.residual, self.leaves, self.wanted, True, u)
        u, pulled = self.graph
        scalar = inner(pulled, tangents)
        product = _or_zeros(gradients(scalar, [u], [True], False)[0], u)
        if first:
            # ⟨u, Bt⟩ = ⟨Bᵀu, t⟩, unless a backward in the graph has no derivative of its own.
            sizes = inner(*([t if t is None else t.abs() for t in g] for g in (pulled, tangents)))
            expected, size = doubles(torch.stack([scalar, sizes]))
            slack = torch.finfo(u.dtype).eps ** 0.25 * (size + np.abs(product).sum())
            if abs(doubles(u) @ product - expected) > slack:
                self.graph = None
                raise SolveFailed(
                    "cannot be applied to a vector, because the residual holds a custom Function "
                    "whose backward autograd cannot differentiate. Write that Function with "
                    '`numpy_op`, or use reverse mode with linear_solver="dense"'
                )
        return product

"""Equations r(z, p) = 0 for a batch of examples, linearised: A = ∂r/∂z and B = ∂r/∂p.

The unknowns z are real, `[batch, n]`, and p are the inputs of the call, `[batch, ...]`. An input
that all examples share has a batch axis of length 1. Products with A and B come from autograd.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._autograd.passes import gradients, recorded
from .._data.arrays import Array, Group, inexact, to_view, widened
from .._data.vectors import inner
from .._shared import torch_private as private
from .._shared.graph import walk
from .._shared.ops.correct import correct
from .._shared.ops.table import OPS, Op
from .._shared.undo import Undo
from .failure import SolveFailed
from .iterations import dot
from .watch import Watch

Equations = Callable[[Tensor, Sequence[Tensor]], Tensor]
_ENTRIES_AT_ONCE = 2**19  # of the cotangents of one batched pass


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
            recorded(self._record, equations, inputs, False)

    def _record(self, equations: Equations, inputs: Sequence[Tensor], widen: bool = True) -> None:
        self.widen = widen
        self.z = self.tensor(self.point).requires_grad_()
        self.p = [self.cast(t.detach()).requires_grad_(inexact(t.dtype)) for t in inputs]
        with Watch([self.z, *self.p], widen) as watch:
            self.residual = equations(self.z, self.p)
        self.nodes = walk([self.residual.grad_fn])
        with Undo() as undo:  # the hooks that correct a first derivative stay for every pass
            correct([n for n in self.nodes if OPS.get(type(n).__name__, Op()).formula], undo, 1)
        self.needs_watch, self.leaves_torch = watch.intervened, watch.leaves_torch
        self.closed_over, self.detached = watch.found(), watch.detached
        # Constants that were rounded to single precision make a singular matrix look regular.
        self.eps = torch.finfo(self.residual.dtype).eps
        self.eps = max(self.eps, watch.widened * torch.finfo(torch.float32).eps)

    def is_leaky(self) -> bool:
        """Tell whether the residual has a tangent, or its graph reaches a leaf of someone else."""
        if (
            private.in_forward_mode()
            and recorded(forward_ad.unpack_dual, self.residual)[1] is not None
        ):
            return True
        own = {id(t) for t in (self.z, *self.p)}
        return any(
            hasattr(node, "variable") and id(node.variable) not in own for node in self.nodes
        )

    def tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(np.array(array)).to(self.dtype).to(self.device)

    def cast(self, t: Tensor) -> Tensor:
        """Return a copy of an input in the precision of the system."""
        return t.to(widened(t.dtype) if self.widen else t.dtype, copy=True)

    @functools.cached_property
    def value(self) -> Array:
        return doubles(self.residual)

    def evaluate(self, equations: Equations, z: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        """Evaluate the equations elsewhere, in the same way. Call it inside `recorded`."""
        with Watch([z, *inputs], self.widen):
            return equations(z, inputs)

    def value_at(self, equations: Equations, point: Array, inputs: Sequence[Tensor] = ()) -> Array:
        """Return the value elsewhere, or NaN if that is outside the domain of the equations."""

        def value() -> Array:
            # These require grad here too, for a residual that is itself a call of autograd.grad.
            z = self.tensor(point).requires_grad_()
            p = [t.detach().requires_grad_(inexact(t.dtype)) for t in inputs] or self.p
            return doubles(self.evaluate(equations, z, p) if self.needs_watch else equations(z, p))

        try:
            return recorded(value)
        except Exception:
            return np.full(self.residual.shape, np.nan)

    def pull(self, u: Array, wanted: Sequence[bool], with_z: bool = False) -> Group:
        """Return Bᵀu, which for a shared input is summed over the batch; or Aᵀu and then that."""
        found = _pull(self.residual, [self.z, *self.p], [with_z, *wanted], u, 1)
        return found if with_z else found[1:]

    def push(self, tangents: Group, step: Array | None = None) -> Array:
        """Return B·tangents + A·step."""
        moves = [None if step is None else self.tensor(step), *tangents]
        wanted = [t is not None for t in moves]
        return _Pushforward(self.residual, [self.z, *self.p], wanted)(moves)

    def products(self) -> tuple[Callable[[Array], Array], Callable[[Array], Array]]:
        """Return the products with A and Aᵀ."""
        residual, z = self.residual, self.z
        push = _Pushforward(residual, [z], [True])
        return (
            lambda v: push([torch.from_numpy(np.array(v)).to(z)]),
            lambda u: _or_zeros(_pull(residual, [z], [True], u, 0)[0], z),
        )

    def combinations(self, weights: Array) -> Array:
        """Return weights @ A for each example: `[k, rows]` -> `[batch, k, n]`."""
        r, z = self.residual, self.z
        found = np.zeros((len(z), len(weights), z.shape[1]))
        count = math.ceil(_ENTRIES_AT_ONCE / max(r.numel(), 1))
        for start in range(0, len(weights), count):
            part = weights[start : start + count]
            u = np.broadcast_to(part[:, None], (len(part), *r.shape))
            try:
                (rows,) = _pull(r, [z], [True], u, 0, True) if len(u) > 1 else (None,)
            except RuntimeError:  # some backward cannot be batched
                rows = None
            if rows is None:
                each = [_or_zeros(_pull(r, [z], [True], one, 0)[0], z) for one in u]
                found[:, start : start + count] = np.stack(each, 1)
            else:
                found[:, start : start + count] = to_view(rows).swapaxes(0, 1)
        return found

    def jacobian(self) -> Array:
        """Return A, `[batch, rows, n]`."""
        return self.combinations(np.eye(self.residual.shape[1]))


def doubles(tensor: Tensor) -> Array:
    return to_view(tensor.detach()).astype(np.float64)


def largest(array: Array) -> Array:
    """Return the largest magnitude in each example."""
    found: Array = np.abs(array).max(axis=tuple(range(1, array.ndim)), initial=0)
    return found


def some(mask: Array) -> Array:
    """Tell for each example whether any of its entries is true, or is not zero."""
    return np.asarray(mask.any(1))


def _or_zeros(gradient: Tensor | None, like: Tensor) -> Array:
    return np.zeros(like.shape) if gradient is None else doubles(gradient)


def _pull(
    residual: Tensor,
    leaves: Group,
    wanted: Sequence[bool],
    u: Array,
    order: float,
    batched: bool = False,
) -> Group:
    def pull() -> Group:
        cotangent = torch.from_numpy(np.array(u)).to(residual.dtype).to(residual.device)
        return gradients(residual, leaves, wanted, False, cotangent, batched, order)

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
        product = _or_zeros(gradients(scalar, [u], [True], False, order=0)[0], u)
        if first:
            # ⟨u, Bt⟩ = ⟨Bᵀu, t⟩, unless a backward in the graph has no derivative of its own.
            sizes = inner(*([t if t is None else t.abs() for t in g] for g in (pulled, tangents)))
            expected, size = doubles(torch.stack([scalar, sizes]))
            slack = torch.finfo(u.dtype).eps ** 0.25 * (size + np.abs(product).sum())
            if abs(dot(doubles(u), product) - expected) > slack:
                self.graph = None
                raise SolveFailed(
                    "cannot be applied to a vector, because the residual holds a custom Function "
                    "whose backward autograd cannot differentiate. Write that Function with "
                    '`numpy_op`, or use reverse mode with linear_solver="dense"'
                )
        return product

"""`linearize`: the Jacobian as an object."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._compute.core import Differentiation, Keep, Method
from .._graph.passes import differentiating
from .._linalg.copies import copied
from .._linalg.cross import add_cross
from .._linalg.matrix import Jacobian
from .._linalg.memory import require_bytes, require_gramian_room, require_room
from .._linalg.precision import at_least_float32, plain_modes
from .._shared.undo import interruptible
from ..aggregation._base import known_gramians
from . import arguments
from .gramians import problem


@interruptible
def linearize(
    outputs: Sequence[Tensor] | Tensor,
    inputs: arguments.Tensors | None = None,
    *,
    method: Method = "auto",
) -> "Linearization":
    """Return the Jacobian of `outputs` as an object, held in factors where they serve.

    The arguments are those of `gramian`. The graph is kept, but the result does not need it.
    """
    request, objectives = problem(outputs, "outputs", inputs, method)
    with differentiating(request):
        work = Differentiation(request, objectives, method)
        work.stream(keep := Keep())
        blocks = copied(keep.blocks) | work.dense_rows()
    jacobian = Jacobian(objectives.count, request.inputs, blocks)
    return Linearization(jacobian, found_inputs=inputs is None, named=_named(inputs))


class Linearization:
    """A Jacobian `[m, n]`, made by `linearize`. It is a constant, with memory of its own.

    An optimiser step, or a write to a batch, does not change it. Norms and inner products have the
    inputs' dtype, or float32 if that is narrower.

    Attributes:
        m: The number of rows.
        inputs: The tensors whose columns it has, without frozen ones. Lists follow this order.
    """

    def __init__(
        self, jacobian: Jacobian, *, found_inputs: bool, named: Mapping[str, object]
    ) -> None:
        self.m, self.inputs = jacobian.m, tuple(jacobian.inputs)
        self._jacobian, self._found_inputs = jacobian, found_inputs
        self._dtype = at_least_float32(jacobian.dtype)
        self._forms = list(map(_form, self.inputs))
        names = {id(tensor): name for name, tensor in reversed([*named.items()])}
        self._names = [names.get(id(tensor)) for tensor in self.inputs]

    def __repr__(self) -> str:
        n = sum(self._jacobian.widths())
        return f"<Linearization [{self.m}, {n}] by {len(self.inputs)} inputs>"

    @interruptible
    def gramian(self, other: "Linearization | None" = None) -> Tensor:
        """Return `J Jᵀ`, `[m, m]`, or `J otherᵀ`, `[m, other.m]`, which forms neither square.

        `other` is by the same tensors, in any order. A parameter that the default `inputs` did not
        find in one of the two graphs has zeros there.
        """
        jacobian = self._checked()
        if other is None or other is self:
            require_gramian_room(self.m, self._dtype, jacobian.device)
            with plain_modes(self.inputs):
                square = jacobian.gramian(self._dtype)
            known_gramians[square] = True
            return square
        pairs, theirs = self._columns_shared_with(other), other._checked()
        what, remedy = f"A Gramian of {self.m:,} × {other.m:,}", "Use smaller batches."
        require_bytes(8 * self.m * other.m, jacobian.device, what, remedy)
        total = torch.zeros(self.m, other.m, dtype=torch.float64, device=jacobian.device)
        with plain_modes(self.inputs):
            dtype = torch.promote_types(self._arithmetic[0], other._arithmetic[0])
            if cancels := self._arithmetic[1] or other._arithmetic[1]:
                dtype = torch.float64
            for at, there in pairs:
                if at in jacobian.blocks and there in theirs.blocks:
                    add_cross(
                        total, jacobian.blocks[at], theirs.blocks[there], dtype, cancels=cancels
                    )
        known_gramians[total := total.to(self._dtype)] = True
        return total

    @interruptible
    def row_norms(self) -> Tensor:
        """Return the norm of each row, `[m]`."""
        with plain_modes(self.inputs):
            return self._checked().squared_norms().sqrt().to(self._dtype)

    @interruptible
    def vjp(self, weights: Tensor | Iterable[float | Tensor]) -> list[Tensor]:
        """Return `weights @ J`, a gradient for each input. It is differentiable by `weights`.

        Args:
            weights: `[m]`, or in any shape that has m elements, such as that of the outputs.
        """
        device = self._checked().device
        flat = _flattened(weights, device)
        if len(flat) != self.m:
            raise ValueError(
                f"`weights` must have one entry for each of the {self.m} rows, but has {len(flat)}."
            )
        return list(_Vjp.apply(self, flat))  # type: ignore[no-untyped-call]

    @interruptible
    def jvp(self, vectors: arguments.Tensors) -> Tensor:
        """Return `J v`, `[m]`, given a tensor like each input. It is differentiable by those.

        Args:
            vectors: In the order of `.inputs`. If `linearize` was given a module or a dict, they
                may be one too, and are then matched by name.
        """
        self._checked()
        if named := _named(vectors):
            if not all(name in named for name in self._names):
                known = "no names" if None in self._names else f"the names {self._names}"
                raise ValueError(
                    f"`vectors` has the names {list(named)}, but the inputs have {known}. Pass a "
                    "list like `.inputs`, or a module or a dict as the `inputs` of `linearize`."
                )
            vectors = {name: named[name] for name in filter(None, self._names)}
        given = arguments.tensor_list(vectors, "vectors")
        if len(given) != len(self.inputs):
            raise ValueError(
                f"`vectors` must have a tensor for each of the {len(self.inputs)} in `.inputs`, "
                f"which leaves out frozen ones, but has {len(given)}."
            )
        for at, (vector, tensor) in enumerate(zip(given, self.inputs, strict=True)):
            if vector.shape != tensor.shape or vector.is_complex() > tensor.is_complex():
                raise ValueError(
                    f"`vectors[{at}]` must be like `.inputs[{at}]`, {tuple(tensor.shape)} and "
                    f"{tensor.dtype}, but is {tuple(vector.shape)} and {vector.dtype}."
                )
            given[at] = vector.to_dense().to(tensor.device, at_least_float32(tensor.dtype))
        product: Tensor = _Jvp.apply(self, *given)  # type: ignore[no-untyped-call]
        return product

    @interruptible
    def dense(self) -> list[Tensor]:
        """Return `[m, *input.shape]` for each input, in new memory."""
        jacobian = self._checked()
        remedy = "The other methods work without forming it."
        require_room(self.m, self.inputs, "The dense Jacobian", remedy)
        with plain_modes(self.inputs):
            return Jacobian(self.m, self.inputs, copied(jacobian.blocks)).dense()

    @functools.cached_property
    def _arithmetic(self) -> tuple[torch.dtype, bool]:
        return self._jacobian.inner_products(None).arithmetic

    def _checked(self) -> Jacobian:
        for at, (tensor, form) in enumerate(zip(self.inputs, self._forms, strict=True)):
            if _form(tensor) != form:
                raise RuntimeError(
                    f"Input {at} was {form} at `linearize`, but has become {_form(tensor)}. Move "
                    "or cast the model first, and then linearize."
                )
        return self._jacobian

    def _columns_shared_with(self, other: "Linearization") -> list[tuple[int, int]]:
        """Return the positions, here and there, of each input that both have."""
        if not isinstance(other, Linearization):
            raise TypeError(
                f"`other` must be a result of `linearize`, but is {type(other).__name__}."
            )
        there = {id(tensor): at for at, tensor in enumerate(other.inputs)}
        pairs = [(at, there[id(t)]) for at, t in enumerate(self.inputs) if id(t) in there]
        if not pairs or any(
            len(pairs) < len(a.inputs) and not b._found_inputs
            for a, b in ((self, other), (other, self))
        ):
            raise ValueError(
                f"`other` must be by the same inputs, but the two have {len(self.inputs)} and "
                f"{len(other.inputs)}, of which {len(pairs)} are the same tensors. Pass the same "
                "`inputs` to both calls of `linearize`."
            )
        return pairs


def _named(tensors: arguments.Tensors | None) -> Mapping[str, Any]:
    if isinstance(tensors, nn.Module) and not isinstance(tensors, nn.ParameterList):
        return dict(tensors.named_parameters())
    return tensors if isinstance(tensors, Mapping) else {}


def _flattened(weights: Any, device: torch.device) -> Tensor:
    """Return a float64 vector. Tensors in a list keep their history, which `as_tensor` drops."""
    if isinstance(weights, Mapping):
        raise TypeError("`weights` must be in the order of the rows, but is a dict.")
    if isinstance(weights, Iterable) and not hasattr(weights, "shape"):
        weights = list(weights)
        if any(isinstance(part, Tensor) for part in weights):
            return torch.cat([_flattened(part, device) for part in weights])
    if isinstance(weights, Tensor) and weights.is_complex():
        raise ValueError(f"`weights` must be real, but is {weights.dtype}.")
    return torch.as_tensor(weights, dtype=torch.float64, device=device).reshape(-1)


def _form(tensor: Tensor) -> tuple[object, ...]:
    return tuple(tensor.shape), tensor.dtype, tensor.device


class _Vjp(torch.autograd.Function):
    """`weights @ J`. J is constant, so this and `_Jvp` are each other's backward."""

    @staticmethod
    def forward(ctx: Any, linear: Linearization, weights: Tensor) -> tuple[Tensor, ...]:
        ctx.linear = linear
        with plain_modes(linear.inputs):
            return tuple(part.detach() for part in linear._jacobian.combine(weights))

    @staticmethod
    def backward(ctx: Any, *vectors: Tensor) -> tuple[None, Tensor]:
        return None, ctx.linear.jvp(vectors)


class _Jvp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, linear: Linearization, *vectors: Tensor) -> Tensor:
        ctx.linear = linear
        with plain_modes(linear.inputs):
            products = linear._jacobian.along([vector[None] for vector in vectors])
        return products[:, 0].to(linear._dtype, copy=True)

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.linear.vjp(weights)

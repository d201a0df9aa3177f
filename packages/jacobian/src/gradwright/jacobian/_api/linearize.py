"""`linearize`: the Jacobian as an object."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, overload

import torch
from torch import Tensor, nn

from .._compute.core import Differentiation, Keep, Method
from .._graph.passes import differentiating
from .._linalg.columns import column_norms
from .._linalg.copies import copied
from .._linalg.cross import add_cross
from .._linalg.matrix import Jacobian
from .._linalg.memory import require_bytes, require_gramian_room, require_room
from .._linalg.precision import at_least_float32, plain_modes
from .._shared.torch_private import as_dense
from .._shared.undo import interruptible
from ..aggregation._base import known_gramians
from . import arguments
from .gramians import problem, require_per_input_room
from .linear_maps import Jvp, Vjp
from .projection import Projection, ranks, ranks_in_order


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
    return Linearization(
        jacobian, ranks(request), found_inputs=inputs is None, named=_named(inputs)
    )


class Linearization:
    """A Jacobian `[m, n]`, made by `linearize`. It is a constant, with memory of its own.

    An optimiser step, or a write to a batch, does not change it. Norms and inner products have the
    inputs' dtype, or float32 if that is narrower.

    One that was made from a module or a dict can be saved without the parameters' values. Once
    loaded, it goes by their names, and its `inputs` are zeros that take no memory.

    Attributes:
        m: The number of rows.
        inputs: The tensors whose columns it has, without frozen ones. Lists follow this order.
    """

    _is_loaded = False

    def __init__(
        self,
        jacobian: Jacobian,
        ranks: list[int],
        *,
        found_inputs: bool,
        named: Mapping[str, object],
    ) -> None:
        self.m, self.inputs = jacobian.m, tuple(jacobian.inputs)
        self._jacobian, self._found_inputs = jacobian, found_inputs
        self._dtype, self._ranks = at_least_float32(jacobian.dtype), ranks
        self._forms = list(map(_form, self.inputs))
        names = {id(tensor): name for name, tensor in reversed([*named.items()])}
        self._names = [names.get(id(tensor)) for tensor in self.inputs]

    def __repr__(self) -> str:
        n = sum(self._jacobian.widths())
        return f"<Linearization [{self.m}, {n}] of {len(self.inputs)} inputs>"

    def __getstate__(self) -> dict[str, Any]:
        jacobian, inputs = self._checked(), self.inputs
        if None not in self._names:
            inputs = tuple(x.new_zeros(()).expand(x.shape) for x in inputs)
        kept = {name: vars(self)[name] for name in ("m", "_found_inputs", "_names", "_ranks")}
        return {**kept, "inputs": inputs, "blocks": jacobian.blocks}

    def __setstate__(self, state: dict[str, Any]) -> None:
        blocks = state.pop("blocks") if "blocks" in state else state["_jacobian"].blocks
        vars(self).update({"_ranks": ranks_in_order(state["inputs"]), **state})
        self._jacobian = Jacobian(self.m, self.inputs, copied(blocks))  # on the tensors' new device
        self._dtype = at_least_float32(self._jacobian.dtype)
        self._forms, self._is_loaded = list(map(_form, self.inputs)), True

    @overload
    def gramian(
        self, other: "Linearization | None" = ..., *, per_input: Literal[False] = ...
    ) -> Tensor: ...

    @overload
    def gramian(
        self, other: "Linearization | None" = ..., *, per_input: Literal[True]
    ) -> list[Tensor]: ...

    @interruptible
    def gramian(
        self, other: "Linearization | None" = None, *, per_input: bool = False
    ) -> Tensor | list[Tensor]:
        """Return `J Jᵀ`, `[m, m]`, or `J otherᵀ`, `[m, other.m]`, which forms neither square.

        Args:
            other: It has the same tensors as inputs, in any order, or the same names if one of the
                two was loaded. A parameter that the default `inputs` did not find in one of the two
                graphs has zeros there.
            per_input: Whether to return a list like `.inputs`, with the term of each.
        """
        other = self if other is None else other
        places, parts = self._places_in(other), self._parts(per_input)
        if per_input:
            require_per_input_room(self._jacobian, other.m)
        with plain_modes(self.inputs):
            if other is self:
                require_gramian_room(self.m, self._dtype, self._jacobian.device)
                results = [part.gramian(self._dtype) for part in parts]
            else:
                results = [self._crossed(part, other, places) for part in parts]
        known_gramians.update(dict.fromkeys(results, True))
        return results if per_input else results[0]

    def _crossed(self, part: Jacobian, other: "Linearization", places: Mapping[int, int]) -> Tensor:
        theirs = other._checked()
        what, remedy = f"A Gramian of {self.m:,} × {other.m:,}", "Use smaller batches."
        require_bytes(8 * self.m * other.m, part.device, what, remedy)
        total = torch.zeros(self.m, other.m, dtype=torch.float64, device=part.device)
        dtype = torch.promote_types(self._arithmetic[0], other._arithmetic[0])
        if cancels := self._arithmetic[1] or other._arithmetic[1]:
            dtype = torch.float64
        for at, rows in part.blocks.items():
            if places.get(at) in theirs.blocks:
                add_cross(total, rows, theirs.blocks[places[at]], dtype, cancels=cancels)
        return total.to(self._dtype)

    @overload
    def row_norms(self, *, per_input: Literal[False] = ...) -> Tensor: ...

    @overload
    def row_norms(self, *, per_input: Literal[True]) -> list[Tensor]: ...

    @interruptible
    def row_norms(self, *, per_input: bool = False) -> Tensor | list[Tensor]:
        """Return the norm of each row, `[m]`; with `per_input`, a list like `.inputs` of such."""
        with plain_modes(self.inputs):
            norms = [part.squared_norms().sqrt().to(self._dtype) for part in self._parts(per_input)]
        return norms if per_input else norms[0]

    @interruptible
    def column_norms(self) -> list[Tensor]:
        """Return the norm of each column, as a real tensor shaped like each input.

        For rows that are gradients of log-likelihoods, the squares sum to Fisher's diagonal.
        """
        blocks, found = self._checked().blocks, {}
        with plain_modes(self.inputs):  # The largest go first, while the others take no room.
            for at, x in sorted(enumerate(self.inputs), key=lambda item: -item[1].numel()):
                zeros = torch.zeros(
                    x.shape, dtype=at_least_float32(x.dtype).to_real(), device=x.device
                )
                found[at] = column_norms(blocks[at], self.m, zeros) if at in blocks else zeros
        return [found[at] for at in range(len(found))]

    @interruptible
    def project(self, dim: int, *, seed: int = 0) -> Tensor:
        """Return `[m, dim]`, what `jacobian.project` gives for the same outputs and inputs."""
        projection = Projection(self._checked(), self._ranks, dim, seed)
        with plain_modes(self.inputs):
            for at, rows in self._jacobian.blocks.items():
                projection.add(at, slice(None), rows)
        return projection.total

    @interruptible
    def vjp(self, weights: Tensor | Iterable[float | Tensor]) -> list[Tensor]:
        """Return `weights @ J`, a gradient for each input. It is differentiable in `weights`.

        Args:
            weights: `[m]`, or in any shape that has m elements, such as that of the outputs.
        """
        device = self._checked().device
        flat = _flattened(weights, device)
        if len(flat) != self.m:
            raise ValueError(
                f"`weights` must have one entry for each of the {self.m} rows, but has {len(flat)}."
            )
        return [part[0] for part in Vjp.apply(self._jacobian, flat[None])]  # type: ignore[no-untyped-call]

    @interruptible
    def jvp(self, vectors: arguments.Tensors) -> Tensor:
        """Return `J v`, `[m]`, given a tensor like each input. It is differentiable in those.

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
            given[at] = as_dense(vector).to(tensor.device, at_least_float32(tensor.dtype))[None]
        products: Tensor = Jvp.apply(self._jacobian, *given)  # type: ignore[no-untyped-call]
        return products[0]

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

    def _parts(self, per_input: bool) -> list[Jacobian]:
        whole = self._checked()
        if not per_input:
            return [whole]
        blocks = (
            {at: whole.blocks[at]} if at in whole.blocks else {} for at in range(len(self.inputs))
        )
        return [Jacobian(self.m, self.inputs, own) for own in blocks]

    def _places_by_name(self, other: "Linearization") -> dict[int, int]:
        ours, theirs = (  # Compiling a module adds to its parameters' names.
            {str(n).replace("_orig_mod.", ""): x for n, x in zip(a._names, a.inputs, strict=True)}
            for a in (self, other)
        )
        differences = [
            *(f"only the first has {name}" for name in ours if name not in theirs),
            *(f"only `other` has {name}" for name in theirs if name not in ours),
            *(
                f"{name} is {tuple(x.shape)} on {x.device} and {tuple(y.shape)} on {y.device}"
                for name, x in ours.items()
                if ((y := theirs.get(name, x)).shape, y.device) != (x.shape, x.device)
            ),
        ]
        if differences:
            raise ValueError(f"The two Jacobians' inputs differ: {'; '.join(differences)}.")
        there = {name: at for at, name in enumerate(theirs)}
        return {at: there[name] for at, name in enumerate(ours)}

    def _places_in(self, other: "Linearization") -> dict[int, int]:
        """Return the position in `other` of each input that both have."""
        if not isinstance(other, Linearization):
            raise TypeError(
                f"`other` must be a result of `linearize`, but is {type(other).__name__}."
            )
        if (self._is_loaded or other._is_loaded) and None not in (*self._names, *other._names):
            return self._places_by_name(other)
        there = {id(tensor): at for at, tensor in enumerate(other.inputs)}
        pairs = {at: there[id(t)] for at, t in enumerate(self.inputs) if id(t) in there}
        if not pairs or any(
            len(pairs) < len(a.inputs) and not b._found_inputs
            for a, b in ((self, other), (other, self))
        ):
            raise ValueError(
                f"`other` must have the same inputs, but the two have {len(self.inputs)} and "
                f"{len(other.inputs)}, of which {len(pairs)} are the same tensors. Pass the same "
                "`inputs` to both calls of `linearize`: a module or a dict, if one is to be saved."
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

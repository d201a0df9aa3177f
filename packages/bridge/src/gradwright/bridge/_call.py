"""One call of user code: its arguments, its results, and what its derivatives need later."""

import inspect
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import _torch_private as private
from . import _trees as trees
from ._arrays import (
    CPU,
    Group,
    Like,
    Shape,
    Unfit,
    as_array,
    inexact,
    is_tensor,
    separate,
    to_derivative,
    to_tensor,
    with_precision,
    zeros,
)
from ._batching import loop, made_up_example
from ._kernels import Layout, Point, Primal, Request
from ._node import Guard, differentiating, run
from ._vectors import Space, unit_vector

_BARE = trees.Slot(0)
_BARE_PATHS: list[trees.Path] = [()]
_MAX_KEPT_ENTRIES = 2**24  # of a Jacobian built to derive one mode from the other: 128 MiB


class State:
    """What one example's forward left for its derivatives, and what they share."""

    __slots__ = ("cache", "lock", "saved")

    def __init__(self) -> None:
        self.saved: Any = None
        self.cache: dict[Any, Any] = {}
        self.lock = threading.RLock()

    def once(self, key: Any, compute: Callable[[], Any]) -> Any:
        with self.lock:
            if key not in self.cache:
                self.cache[key] = compute()
            return self.cache[key]


class Call:
    """The part of a call that does not depend on how the user wrote the derivatives.

    A subclass gives `forward`, and `vjp`, `jvp` or both. The node keeps the call alive, so the
    call must hold no tensor of the graph.
    """

    name: str
    copy = True
    workers = 1
    precision: torch.dtype | None = None  # of the outputs; None keeps NumPy's
    max_order: float = 1
    reads_values = True  # whether derivatives need the inputs and outputs, or only the state
    guards_keywords = True  # rules return gradients by position only
    tracked = False  # whether a derivative may follow
    ticketed = False
    first_ticket = 0

    # Arguments and results are templates with a slot for each tensor. `arguments` is
    # (args, kwargs), or None in the common case of positional tensors and nothing else.
    arguments: Any = None
    input_paths: list[trees.Path]
    input_likes: list[Like]
    arity: int
    result: Any = None
    output_paths: list[trees.Path] | None = None
    output_likes: list[Like]

    state: State  # of a call without tickets
    states: dict[int, State]

    # What subclasses provide.

    def forward(self, state: State, inputs: Sequence[Tensor]) -> list[Tensor]:
        raise NotImplementedError

    def vjp(
        self,
        state: State,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        cotangents: Group,
        wanted: Sequence[bool],
    ) -> Group:
        """Return a gradient or None per input; by default, from one `jvp` per input entry."""
        return transpose(
            lambda basis: self.jvp(state, inputs, outputs, basis),
            Space(self.input_likes, wanted),
            Space(self.output_likes, self.inexact_outputs),
            cotangents,
            state,
        )

    def jvp(
        self, state: State, inputs: Sequence[Tensor], outputs: Sequence[Tensor], tangents: Group
    ) -> Group:
        """Return a tangent or None per output; by default, from one `vjp` per output entry."""
        wanted = [tangent is not None for tangent in tangents]
        return transpose(
            lambda basis: self.vjp(state, inputs, outputs, basis, wanted),
            Space(self.output_likes, self.inexact_outputs),
            Space(self.input_likes, wanted),
            tangents,
            state,
        )

    def higher_derivative(self, point: Point, request: Request) -> Group:
        """Return one example's derivative of an order from 2 to `max_order`."""
        raise NotImplementedError

    def beyond_max_order(self) -> str:
        """Return the error message for a derivative of too high an order."""
        raise NotImplementedError

    def signature(self) -> inspect.Signature:
        """Return the signature that gives the arguments their names in error messages."""
        raise NotImplementedError

    # The way in.

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Tensor]:
        """Record the arguments, and return the tensors among them."""
        self.arity = len(args)
        inputs: Sequence[Tensor] = args
        plain = not kwargs
        for arg in args:
            plain = plain and isinstance(arg, Tensor)
        if not plain:
            inputs, self.input_paths, self.arguments = trees.flatten((args, kwargs), is_tensor)
        likes: list[Like] = []
        self.input_likes = likes
        for t in inputs:
            if t.layout is not torch.strided or t.is_meta or t.is_nested or t.is_quantized:
                self._refuse(t, len(likes))
            likes.append((t.shape, t.dtype, CPU if t.is_cpu else t.device))
        return inputs

    def _refuse(self, tensor: Tensor, i: int) -> None:
        kinds = {"meta": tensor.is_meta, "nested": tensor.is_nested}
        kind = next(
            (k for k in kinds if kinds[k]), "quantized" if tensor.is_quantized else "sparse"
        )
        raise TypeError(
            f"`{self.name}` got a {kind} tensor for {self.input_name(i)}; "
            "expected a dense tensor that holds its values."
        )

    def apply(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Run the call as a node of the graph, and return its outputs."""
        self.tracked = differentiating()
        if self.arguments and self.arguments[1] and self.tracked and self.guards_keywords:
            inputs = [self._guard_keyword(i, tensor) for i, tensor in enumerate(inputs)]
        if private.transforms_active():
            self.ticketed = True
        outputs = run(Primal(self), inputs)
        return outputs[:-1] if self.ticketed else outputs

    def _guard_keyword(self, i: int, tensor: Tensor) -> Tensor:
        if self.input_paths[i][0] == 0 or not inexact(tensor.dtype):
            return tensor
        message = (
            f"`{self.name}` has no derivative with respect to {self.input_name(i)}, because it "
            "was passed by keyword. Pass it by position, or detach it."
        )
        return run(Guard(message), [tensor])[0]

    # What the kernels call.

    def evaluate(self, inputs: Sequence[Tensor], batch: Shape) -> Sequence[Tensor]:
        """Return the outputs, and then the ticket if the call has one."""
        if not self.ticketed:
            self.state = state = State()
            outputs = self.forward(state, inputs)
            self.output_likes = [(t.shape, t.dtype, t.device) for t in outputs]
            return outputs
        self.states = {}
        first = self.first_ticket
        ticket = torch.arange(first, first + math.prod(batch), device=CPU).reshape(batch)
        outputs = self.forward_batch(inputs, ticket, batch)
        self.output_likes = [(t.shape[len(batch) :], t.dtype, t.device) for t in outputs]
        return [*outputs, ticket]

    def forward_batch(self, inputs: Sequence[Tensor], ticket: Tensor, batch: Shape) -> list[Tensor]:
        if not batch:
            return self.forward(self.state_of(ticket), inputs)
        if 0 in batch:
            outputs = self.forward(State(), made_up_example(inputs, batch))
            return [output.new_zeros((*batch, *output.shape)) for output in outputs]
        return loop(
            lambda example: self.forward(self.state_of(example[-1]), example[:-1]),
            [*inputs, ticket],
            batch,
            self.workers,
            self.name,
        )

    def differentiate(self, layout: Layout, operands: Sequence[Any], batch: Shape) -> list[Tensor]:
        """Return the wanted entries of a derivative."""
        if 0 in batch:
            return self.complete(layout, [None] * len(layout.wanted), batch)
        if batch:
            return loop(
                lambda example: self.differentiate(layout, example, ()),
                operands,
                batch,
                self.workers,
                self.name,
            )
        point, request = layout.split(operands)
        if request.order > 1:
            return self.complete(layout, self.higher_derivative(point, request), ())
        return self.complete(layout, self.first_derivative(point, request), ())

    def first_derivative(self, point: Point, request: Request) -> Group:
        state = self.state_of(point.ticket)
        if request.cotangents is None:
            return self.jvp(state, point.inputs, point.outputs, request.directions[0])
        return self.vjp(state, point.inputs, point.outputs, request.cotangents, request.wanted)

    def complete(self, layout: Layout, results: Group, batch: Shape) -> list[Tensor]:
        """Select the wanted results. Zeros replace None, which could not carry a graph."""
        likes = self.input_likes if layout.reverse else self.output_likes
        return [
            zeros(like, batch) if result is None else result.to(like[2], like[1])
            for result, like, wanted in zip(results, likes, layout.wanted, strict=True)
            if wanted
        ]

    def state_of(self, ticket: Tensor | int | None) -> State:
        return self.state if ticket is None else self.states.setdefault(int(ticket), State())

    @property
    def inexact_outputs(self) -> list[bool]:
        return [inexact(dtype) for _, dtype, _ in self.output_likes]

    # Between flat lists and the user's nesting.

    def unflatten(self, values: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        """Return the args and kwargs with `values` in place of the tensors."""
        if self.arguments is None:
            return values, {}
        args, kwargs = trees.fill(self.arguments, values)
        return args, kwargs

    def read_outputs(self, result: Any) -> list[Tensor]:
        """Record how forward's result is nested, and return its numeric leaves as tensors."""
        if type(result) is np.ndarray:
            leaves, paths, template = [result], _BARE_PATHS, _BARE
        else:
            leaves, paths, template = trees.flatten(result, _is_output)
        if self.output_paths is None:
            self.result, self.output_paths = template, paths
        elif paths != self.output_paths:
            leaves = self._reorder(dict(zip(paths, leaves, strict=True)), self.output_paths)
        device = self.input_likes[0][2] if self.input_likes else CPU
        precision = self.precision
        outputs: list[Tensor] = []
        for leaf in leaves:
            try:
                array = as_array(leaf)
            except Unfit as unfit:
                where = self.output_name(len(outputs))
                raise TypeError(f"For {where}, `{self.name}` returned {unfit}.") from None
            kind = array.dtype.kind
            dtype = precision if kind == "f" else None
            if kind == "c" and precision is not None:
                dtype = with_precision(torch.complex128, precision)
            outputs.append(to_tensor(array, dtype, device, self.copy))
        if not self.copy and len(outputs) > 1:
            separate(outputs)
        return outputs

    def _reorder(self, leaves: dict[trees.Path, Any], paths: list[trees.Path]) -> list[Any]:
        if leaves.keys() != set(paths):
            got, expected = (
                ", ".join(f"output{trees.subscripts(path)}" for path in group)
                for group in (leaves, paths)
            )
            raise RuntimeError(
                f"`{self.name}` returned {got}, but {expected} was expected: the result must be "
                "nested alike for every example, and as `output_shapes` says."
            )
        return [leaves[path] for path in paths]

    def per_input(self, rule: str, returned: Any, wanted: Sequence[bool]) -> Sequence[Any]:
        """Match what a rule returned, one entry per positional argument, to the tensor inputs."""
        args = None if self.arguments is None else self.arguments[0]
        if self.arity == 1 and _is_bare(returned, _BARE if args is None else args[0]):
            returned = (returned,)
        elif (
            not isinstance(returned, (tuple, list))
            or len(returned) < self.arity
            or any(extra is not None for extra in returned[self.arity :])
        ):
            names = ", ".join(self.argument_name(i) for i in range(self.arity))
            raise RuntimeError(
                f"{rule} of `{self.name}` returned {trees.describe(returned)}, but it must return "
                f"a gradient or None for each of the {self.arity} positional inputs: {names}."
            )
        if args is None:
            return returned[: self.arity]  # type: ignore[no-any-return]
        entries = [None] * len(wanted)
        for i, (by_keyword, position, *path) in enumerate(self.input_paths):
            if wanted[i] and not by_keyword:
                try:
                    entries[i] = trees.pick(returned[position], args[position], tuple(path))
                except LookupError as error:
                    raise self.misfit(rule, self.input_name(i), error) from None
        return entries

    def per_output(self, rule: str, returned: Any) -> list[Any]:
        """Match what a rule returned, nested like the result, to the outputs."""
        entries = [None] * len(self.output_likes)
        for i, path in enumerate(self.output_paths or ()):
            if inexact(self.output_likes[i][1]):
                try:
                    entries[i] = trees.pick(returned, self.result, path)
                except LookupError as error:
                    raise self.misfit(rule, self.output_name(i), error) from None
        return entries

    def read_gradients(
        self, rule: str, returned: Any, wanted: Sequence[bool], batch: Shape = ()
    ) -> Group:
        gradients: list[Tensor | None] = []
        for i, entry in enumerate(self.per_input(rule, returned, wanted)):
            if entry is None or not wanted[i]:
                gradients.append(None)
                continue
            try:
                gradients.append(to_derivative(entry, self.input_likes[i], batch, self.copy))
            except Unfit as unfit:
                raise self.misfit(rule, self.input_name(i), unfit) from None
        if not self.copy and len(gradients) > 1:
            separate(gradients)
        return gradients

    def read_tangents(self, rule: str, returned: Any, batch: Shape = ()) -> Group:
        tangents = self.per_output(rule, returned)
        for i, entry in enumerate(tangents):
            if entry is not None:
                try:
                    tangents[i] = to_derivative(entry, self.output_likes[i], batch, self.copy)
                except Unfit as unfit:
                    raise self.misfit(rule, self.output_name(i), unfit) from None
        if not self.copy and len(tangents) > 1:
            separate(tangents)
        return tangents

    def all_cotangents(self, cotangents: Group, batch: Shape = ()) -> list[Tensor]:
        """Give unused outputs a zero cotangent."""
        likes = self.output_likes
        return [zeros(likes[i], batch) if t is None else t for i, t in enumerate(cotangents)]

    # Names for error messages.

    def misfit(self, rule: str, where: str, problem: Exception) -> RuntimeError:
        return RuntimeError(f"For {where}, {rule} of `{self.name}` returned {problem}.")

    def argument_name(self, position: int) -> str:
        return argument_name(self.signature, position)

    def input_name(self, i: int) -> str:
        by_keyword, key, *path = (0, i) if self.arguments is None else self.input_paths[i]
        name = f"keyword `{key}`" if by_keyword else self.argument_name(key)
        return name + trees.subscripts(tuple(path))

    def output_name(self, i: int) -> str:
        path = (self.output_paths or _BARE_PATHS)[i]
        return f"output{trees.subscripts(path)}" if path else "the output"


def argument_name(signature: Callable[[], inspect.Signature], position: int) -> str:
    try:
        parameters = signature().parameters.values()
    except (TypeError, ValueError):  # built-in functions may have no signature
        return f"argument {position}"
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return f"argument {position}" + (f" (`{names[position]}`)" if position < len(names) else "")


def _is_output(leaf: Any) -> bool:
    return leaf is not None and not isinstance(leaf, str)


def _is_bare(returned: Any, argument: Any) -> bool:
    """Tell the gradient of a lone argument from a sequence that holds it."""
    if not isinstance(returned, (tuple, list)):
        return True
    if isinstance(argument, (tuple, list)):
        return len(returned) == len(argument)
    return isinstance(returned, list) and len(returned) != 1 and all(map(np.isscalar, returned))


def transpose(
    linear: Callable[[Group], Group], domain: Space, image: Space, vector: Group, state: State
) -> Group:
    """Apply the transpose of a linear map, which is evaluated on every basis vector."""

    def row(i: int) -> Any:
        return image.pack(linear(domain.unpack(unit_vector(domain.size, i))))

    def matrix() -> Any:
        return np.array([row(i) for i in range(domain.size)]).reshape(domain.size, image.size)

    packed = image.pack(vector)
    if domain.size * image.size > _MAX_KEPT_ENTRIES:
        return domain.unpack(np.array([row(i) @ packed for i in range(domain.size)]))
    return domain.unpack(state.once((tuple(domain.parts), tuple(image.parts)), matrix) @ packed)

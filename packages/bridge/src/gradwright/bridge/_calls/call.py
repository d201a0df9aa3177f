"""One call of user code: running it as a node, over a batch, and for its derivatives."""

import math
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._autograd.batching import loop, made_up_example
from .._autograd.kernels import Layout, Point, Primal, Request
from .._autograd.node import Guard, differentiating, run
from .._data.arrays import CPU, Group, Shape, inexact, likes_of, zeros
from .._data.vectors import Space, unit_vector
from .._shared import torch_private as private
from .binding import Binding
from .closures import call_watched, tied
from .errors import input_name, require_dense, require_visible

_MANY_CALLS = 1000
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


class Call(Binding):
    """The part of a call that does not depend on how the user wrote the derivatives.

    A subclass gives `forward`, and `vjp`, `jvp` or both. The node keeps the call alive, so the
    call must hold no tensor of the graph.
    """

    op: Any  # what outlives the call, and remembers which warnings have been given
    workers = 1
    vjp_name = "vjp"  # what the user calls it
    max_order: float = 1
    reads_values = True  # whether derivatives need the inputs and outputs, or only the state
    guards_keywords = True  # rules return gradients by position only
    has_quick_vjp = True  # whether a plain backward pass may call `vjp`, and skip `differentiate`
    tracked = False  # whether a derivative may follow, if only with respect to a closure
    differentiable = False  # whether one with respect to the inputs may
    varied: Sequence[bool]  # the inputs that are known to be differentiated
    has_example_ids = False  # whether each example has a state of its own; see `Point`
    first_example_id = 0
    closed_over: list[Tensor]  # the differentiated tensors that user code read; see `closures.py`

    state: State  # of a call without example ids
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
        entries = Space(self.output_likes, self.inexact_outputs)
        if entries.size >= _MANY_CALLS and not getattr(self.op, "_warned_of_cost", False):
            self.op._warned_of_cost = True
            warnings.warn(
                f"Forward mode through `{self.name}` calls its {self.vjp_name} {entries.size:,} "
                "times, once for each entry of the output. Give it a `jvp` rule with `numpy_op`, "
                "or use `implicit` or `spsolve`, to make that one call.",
                stacklevel=2,
            )
        return transpose(
            lambda basis: self.vjp(state, inputs, outputs, basis, wanted),
            entries,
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

    def apply(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Run the call as a node of the graph, and return its outputs."""
        for i, tensor in enumerate(inputs):
            require_dense(self, i, tensor)
        self.tracked, self.closed_over = differentiating(), []
        self.varied = [self.tracked and _is_varied(t) for t in inputs]
        self.differentiable = any(self.varied) or private.in_forward_mode()
        if self.arguments and self.tracked and self.guards_keywords:
            require_visible(self)
            if self.arguments[1]:
                inputs = [self._guard_keyword(i, tensor) for i, tensor in enumerate(inputs)]
        if private.in_transform():
            self.has_example_ids = True
        outputs = run(Primal(self), inputs)
        outputs = outputs[:-1] if self.has_example_ids else outputs
        others, self.closed_over = self.closed_over, []
        return tied(outputs, others, self.closure_message()) if others else outputs

    def call_watched(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not self.tracked:
            return function(*args, **kwargs)
        return call_watched(self.closed_over, function, args, kwargs)

    def closure_message(self) -> str:
        return (
            f"`{self.name}` reads a tensor that is being differentiated but is not among its "
            "arguments, so its derivative would be lost. Pass it as an argument. If it is meant to "
            "be a constant, detach it outside the function, or call requires_grad_(False) on it."
        )

    def _guard_keyword(self, i: int, tensor: Tensor) -> Tensor:
        if self.input_paths[i][0] == 0 or not inexact(tensor.dtype):
            return tensor
        message = (
            f"`{self.name}` has no derivative with respect to {input_name(self, i)}, because it "
            "was passed by keyword. Pass it by position, or detach it."
        )
        return run(Guard(message), [tensor])[0]

    # What the kernels call.

    def evaluate(self, inputs: Sequence[Tensor], batch: Shape) -> Sequence[Tensor]:
        """Return the outputs, and then the example ids if the call has them."""
        if not self.has_example_ids:
            self.state = state = State()
            outputs = self.forward(state, inputs)
            self.output_likes = likes_of(outputs)
            return outputs
        self.states = {}
        first = self.first_example_id
        ids = torch.arange(first, first + math.prod(batch), device=CPU).reshape(batch)
        outputs = self.forward_batch(inputs, ids, batch)
        self.output_likes = [(t.shape[len(batch) :], t.dtype, t.device) for t in outputs]
        return [*outputs, ids]

    def forward_batch(self, inputs: Sequence[Tensor], ids: Tensor, batch: Shape) -> list[Tensor]:
        if not batch:
            return self.forward(self.state_of(ids), inputs)
        if 0 in batch:
            outputs = self.forward(State(), made_up_example(inputs, batch))
            return [output.new_zeros((*batch, *output.shape)) for output in outputs]
        return loop(
            lambda example: self.forward(self.state_of(example[-1]), example[:-1]),
            [*inputs, ids],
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
        state = self.state_of(point.ids)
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

    def state_of(self, ids: Tensor | int | None) -> State:
        return self.state if ids is None else self.states.setdefault(int(ids), State())


def _is_varied(t: Tensor) -> bool:
    if torch.is_grad_enabled() and any(layer.requires_grad for layer in private.layers_of(t)):
        return True
    return private.in_forward_mode() and inexact(t.dtype) and private.has_tangent(t)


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

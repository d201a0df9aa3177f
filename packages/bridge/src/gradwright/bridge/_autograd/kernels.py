"""The kernels of a call: its value, and its derivatives of every order.

All derivatives of f at x are one multilinear form, ⟨v, Dᵏf(x)[d₁, ..., dₖ]⟩, with one vector left
*open*, that is, not given but computed: v in forward mode, a direction d in reverse mode. A
vjp, for one, is ⟨v, Df(x)[·]⟩. Differentiating with respect to a vector leaves that one open,
and differentiating with respect to x adds a direction. So two kernels serve any nesting of modes.
"""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .._data.arrays import Group, Like, Shape
from .._shared import torch_private as private
from .node import Guard, Kernel, differentiating, run, run_linear
from .upstream import Condition, require_cancelled


class Point(NamedTuple):
    """Where a derivative is taken.

    Under `vmap` one call covers many examples. The integer tensor `ids` names each example's state,
    and being a tensor it is batched along with the inputs however the transforms are nested.
    """

    inputs: Sequence[Any]
    outputs: Sequence[Any]
    ids: Tensor | None


class Request(NamedTuple):
    """Which derivative to take. With `cotangents`, the open vector is a direction."""

    cotangents: Group | None
    directions: Sequence[Group]
    wanted: Sequence[bool]  # per input with `cotangents`, per output without

    @property
    def order(self) -> int:
        return len(self.directions) + (self.cotangents is not None)

    @property
    def vectors(self) -> list[Group]:
        return (
            [*self.directions] if self.cotangents is None else [self.cotangents, *self.directions]
        )


class Differentiable(Protocol):
    """What the kernels need of a `Call`, which documents it."""

    input_likes: list[Like]
    output_likes: list[Like]
    reads_values: bool
    has_example_ids: bool
    has_quick_vjp: bool

    @property
    def max_order(self) -> float: ...
    @property
    def state(self) -> Any: ...
    @property
    def inexact_outputs(self) -> list[bool]: ...
    def evaluate(self, inputs: Sequence[Tensor], batch: Shape) -> Sequence[Tensor]: ...
    def vjp(self, state: Any, inputs: Any, outputs: Any, cotangents: Any, wanted: Any) -> Group: ...
    def differentiate(self, layout: "Layout", operands: Any, batch: Shape) -> list[Tensor]: ...
    def beyond_max_order(self) -> str: ...


class Primal(Kernel):
    """The function itself. Its results are the outputs, then any example ids."""

    def __init__(self, call: Differentiable) -> None:
        self.call = call

    def evaluate(self, operands: Sequence[Any]) -> Sequence[Tensor]:
        return self.call.evaluate(operands, self.batch)

    def keep(self, operands: Sequence[Any], results: Sequence[Tensor]) -> Sequence[Any]:
        if self.call.reads_values:
            return (*operands, *results)
        # The inputs are kept only to hang a guard on, which an inference tensor has no use for.
        inputs = [None if t.is_inference() else t for t in operands]
        return (*inputs, results[-1]) if self.call.has_example_ids else inputs

    def _point(self, saved: Sequence[Any]) -> Point:
        n = len(self.call.input_likes)
        if self.call.has_example_ids:
            return Point(saved[:n], saved[n:-1], saved[-1])
        return Point(saved[:n], saved[n:], None)

    def pullback(self, node: Any, cotangents: Group) -> Group:
        call, wanted = self.call, node.needs_input_grad[1:]
        direct = False
        for cotangent in cotangents:
            if cotangent is not None:
                direct = not private.is_legacy_batched(cotangent)
                if not direct:
                    break
        if direct and call.has_quick_vjp and not call.has_example_ids and not differentiating():
            saved, n = node.saved_tensors if call.reads_values else (), len(wanted)
            return call.vjp(call.state, saved[:n], saved[n:], cotangents, wanted)
        request = Request(cotangents[: len(call.output_likes)], (), wanted)
        point, conditions = self._point(node.saved_tensors), list[Condition]()
        gradients = derivative(call, self.batch, point, request, self.shared, conditions)
        for condition in conditions:
            require_cancelled(node, condition)
        return gradients

    def pushforward(self, saved: Sequence[Any], tangents: Group) -> Group:
        request = Request(None, [tangents], self.call.inexact_outputs)
        results = derivative(self.call, self.batch, self._point(saved), request)
        return [*results, None] if self.call.has_example_ids else results


class Replay(Primal):
    """`Primal` at a point whose results are known, to differentiate without solving again."""

    def __init__(self, call: Differentiable, results: Sequence[Tensor]) -> None:
        super().__init__(call)
        self.results = results

    def evaluate(self, operands: Sequence[Any]) -> Sequence[Tensor]:
        return [result.detach() for result in self.results]


class Layout:
    """Writes a point and a request as one list of operands, and reads them back."""

    # For the gradient of a `Primal`: the inputs for which only the sum over the batch counts, and a
    # list for any conditions under which the gradient holds.
    summed: Sequence[bool] = ()
    conditions: list[Condition] | None = None

    def __init__(self, point: Point, request: Request) -> None:
        self.lengths = [len(group) for group in (point.inputs, point.outputs, *request.vectors)]
        self.reverse = request.cotangents is not None
        self.wanted = request.wanted

    @staticmethod
    def join(point: Point, request: Request) -> list[Any]:
        groups = (point.inputs, point.outputs, *request.vectors)
        return [*(tensor for group in groups for tensor in group), point.ids]

    def groups(self, operands: Sequence[Any]) -> list[list[Any]]:
        remaining = iter(operands)
        return [[next(remaining) for _ in range(length)] for length in self.lengths]

    def request(self, vectors: Sequence[Group]) -> Request:
        if self.reverse:
            return Request(vectors[0], vectors[1:], self.wanted)
        return Request(None, vectors, self.wanted)

    def split(self, operands: Sequence[Any]) -> tuple[Point, Request]:
        inputs, outputs, *vectors = self.groups(operands)
        return Point(inputs, outputs, operands[-1]), self.request(vectors)

    def spread(self, results: Group) -> list[Tensor | None]:
        """Put the wanted results in their places, with None in the others."""
        remaining = iter(results)
        return [next(remaining) if wanted else None for wanted in self.wanted]


class Derivative(Kernel):
    """One derivative. Its results are the wanted entries of the open vector."""

    def __init__(self, call: Differentiable, batch: Shape, layout: Layout) -> None:
        self.call, self.batch, self.layout = call, batch, layout

    def evaluate(self, operands: Sequence[Any]) -> Sequence[Tensor]:
        return self.call.differentiate(self.layout, operands, self.batch)

    def mapped(self, size: int) -> "Derivative":
        layout = copy.copy(self.layout)
        layout.summed = ()  # the sums must stay apart along the new axis
        return Derivative(self.call, (size, *self.batch), layout)

    def keep(self, operands: Sequence[Any], results: Sequence[Tensor]) -> Sequence[Any]:
        return operands

    def pullback(self, node: Any, cotangents: Group) -> Group:
        call, batch, layout = self.call, self.batch, self.layout
        point, request = layout.split(node.saved_tensors)
        for_inputs, for_outputs, *for_vectors = layout.groups(node.needs_input_grad[1:])
        # The incoming cotangent fills the open vector; then each other is left open in turn.
        if request.cotangents is None:
            v, directions = layout.spread(cotangents), [*request.directions]
        else:
            v, directions = [*request.cotangents], [*request.directions, layout.spread(cotangents)]
        gradients: list[Tensor | None] = []
        if request.order < call.max_order:
            # needs_input_grad does not know what this pass asks for, and the next order is
            # costly, or may be missing further down.
            for_inputs = [
                needed and private.backward_will_reach(node.next_functions[i][0])
                for i, needed in enumerate(for_inputs)
            ]
            gradients += derivative(call, batch, point, Request(v, directions, for_inputs))
        else:
            gradients += [None] * len(for_inputs)  # the guard behind them raises if they matter
        gradients += [None] * len(for_outputs)
        if request.cotangents is not None:
            wanted = for_vectors.pop(0)
            gradients += derivative(call, batch, point, Request(None, directions, wanted))
        for i, wanted in enumerate(for_vectors):
            others = directions[:i] + directions[i + 1 :]
            gradients += derivative(call, batch, point, Request(v, others, wanted))
        return [*gradients, None]

    def pushforward(self, saved: Sequence[Any], tangents: Group) -> Group:
        point, request = self.layout.split(saved)
        of_inputs, _, *of_vectors = self.layout.groups(tangents)
        vectors = request.vectors
        terms = [[*vectors[:i], t, *vectors[i + 1 :]] for i, t in enumerate(of_vectors)]
        total: list[Tensor | None] = [None] * len(request.wanted)
        for term in [*terms, [*vectors, of_inputs]]:
            parts = derivative(self.call, self.batch, point, self.layout.request(term))
            total = [
                b if a is None else a if b is None else a + b
                for a, b in zip(total, parts, strict=True)
            ]
        return [part for part, wanted in zip(total, request.wanted, strict=True) if wanted]


def derivative(
    call: Differentiable,
    batch: Shape,
    point: Point,
    request: Request,
    summed: Sequence[bool] = (),
    conditions: list[Condition] | None = None,
) -> Group:
    """Take a derivative in a way that can itself be batched and differentiated."""
    if not any(request.wanted) or any(all(t is None for t in group) for group in request.vectors):
        return [None] * len(request.wanted)
    inputs = point.inputs
    if request.order >= call.max_order and differentiating():
        guarded = iter(run(Guard(call.beyond_max_order()), [t for t in inputs if t is not None]))
        inputs = [t if t is None else next(guarded) for t in inputs]
    elif torch.is_grad_enabled():  # `backward_will_reach` can tell for a view, but not for a leaf
        inputs = [t if t is None else t.view_as(t) for t in inputs]
    # Derivatives with respect to the inputs are total: they include the path through the outputs.
    point = Point(inputs, [output.detach() for output in point.outputs], point.ids)
    layout = Layout(point, request)
    layout.summed, layout.conditions = summed, conditions
    return layout.spread(run_linear(Derivative(call, batch, layout), Layout.join(point, request)))

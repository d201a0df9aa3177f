"""Derivatives that no rule gives directly: by finite differences, or by autograd through a rule."""

import copy
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._autograd.kernels import Point, Replay, Request
from .._autograd.node import run
from .._autograd.passes import gradients, recorded
from .._data.arrays import CPU, Group, inexact, on_host, precision_of, widened
from .._data.vectors import inner
from .call import Call

# (inputs, outputs, cotangents, tangents) -> ⟨cotangents, J·tangents⟩, as a differentiable scalar
Form = Callable[[Sequence[Tensor], Sequence[Tensor], Group, Group], Tensor]


def central_difference(
    call: Call,
    inputs: Sequence[Tensor],
    direction: Group,
    quantity: Callable[[Call, Sequence[Tensor], Sequence[Tensor]], Group],
    step: float | None,
) -> Group:
    """Differentiate `quantity(call, inputs, outputs)` along a direction, in double precision.

    No entry x of an input moves by more than `step * max(|x|, 1)`.
    """
    origin = [x.detach().to(widened(x.dtype)) for x in on_host(inputs)]
    pairs = zip(origin, on_host(direction), strict=True)
    moves = [d if d is None else d.detach().to(x) for x, d in pairs]
    sizes = [
        float((d.abs() / x.abs().clamp(min=1)).max())
        for x, d in zip(origin, moves, strict=True)
        if d is not None and d.numel()
    ]
    h = (step or _best_step(torch.float64)) / (max(sizes, default=0) or 1)
    sides = []
    for shift in (h, -h):
        shifted = [x if d is None else x + shift * d for x, d in zip(origin, moves, strict=True)]
        twin = copy.copy(call)
        twin.has_example_ids, twin.precision = False, None
        twin.input_likes = [(x.shape, x.dtype, x.device) for x in shifted]
        outputs = twin.evaluate(shifted, ())
        precision = precision_of(y.dtype for y in outputs if widened(y.dtype) != y.dtype)
        if precision is not None and step is None:  # the function rounds, whatever it is given
            return central_difference(call, inputs, direction, quantity, _best_step(precision))
        sides.append(quantity(twin, shifted, outputs))
    return [
        None if a is None and b is None else (_or_zero(a) - _or_zero(b)) / (2 * h)
        for a, b in zip(*sides, strict=True)
    ]


def _best_step(precision: torch.dtype) -> float:
    """Balance the truncation error, h², against the rounding error, eps / h."""
    return float(torch.finfo(precision).eps ** (1 / 3))


def _or_zero(tensor: Tensor | None) -> Tensor:
    if tensor is None or not inexact(tensor.dtype):
        return torch.zeros((), device=CPU)
    return tensor.to(widened(tensor.dtype))


def by_differences(call: Call, point: Point, request: Request, step: float | None) -> Group:
    """Return a second derivative as the difference of two first ones."""
    lower = request._replace(directions=request.directions[:-1])

    def first(twin: Call, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Group:
        likes = twin.input_likes if lower.cotangents is None else twin.output_likes
        vector = [
            t if t is None else t.to(device, widened(t.dtype))
            for t, (_, _, device) in zip(on_host(lower.vectors[0]), likes, strict=True)
        ]
        field = {"directions": [vector]} if lower.cotangents is None else {"cotangents": vector}
        return twin.first_derivative(Point(inputs, outputs, None), lower._replace(**field))

    return central_difference(call, point.inputs, request.directions[-1], first, step)


def by_autograd(call: Call, point: Point, request: Request, form: Form) -> Group:
    """Return a derivative of any order, by differentiating a first-order form."""
    first, *rest = [[d if d is None else d.detach() for d in ds] for ds in request.directions]
    reverse = request.cotangents is not None

    def differentiate() -> Group:
        inputs = [
            x.detach().requires_grad_(
                (reverse and request.wanted[i]) or any(d[i] is not None for d in rest)
            )
            for i, x in enumerate(point.inputs)
        ]
        known = point.outputs if point.ids is None else [*point.outputs, point.ids]
        outputs = run(Replay(call, known), inputs)[: len(point.outputs)]
        if request.cotangents is not None:
            cotangents = [v if v is None else v.detach() for v in request.cotangents]
        else:  # the form is linear in them, so their value does not matter
            cotangents = [
                torch.ones_like(y).requires_grad_() if wanted else None
                for y, wanted in zip(outputs, request.wanted, strict=True)
            ]
        scalar = form(inputs, outputs, cotangents, first)
        for direction in rest:
            wanted = [d is not None for d in direction]
            scalar = inner(gradients(scalar, inputs, wanted, create_graph=True), direction)
        return gradients(scalar, inputs if reverse else cotangents, request.wanted, False)

    return recorded(differentiate)

"""Derivatives by finite differences, which no single step can be trusted to give.

A short step is checked against a long one. If they disagree, a whole ladder of steps is tried, and
each entry is read where three neighbouring steps agree. Truncation spoils the long steps, and noise
the short ones; a staircase, such as a solver with a tolerance gives, has one slope for each.
"""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._autograd.kernels import Point, Request
from .._data.arrays import CPU, Array, Group, inexact, on_host, precision_of, widened
from .._data.vectors import Space
from .call import Call

_AGREEMENT = 1e-3  # the relative difference up to which a long step confirms a short one
_LARGEST_ERROR = 1e-2  # the relative error beyond which a derivative is refused
_LONG_STEP = 1e-2
_ROUNDED_STEP = 1e-13  # a shorter one may be lost in the rounding of the input itself


class Unreliable(Exception):
    """No step gives a slope that others confirm."""


class _Slopes(NamedTuple):
    step: float
    central: Array
    gap: Array  # the slope on the right, less that on the left
    rounding: Array


def slope_of(
    function: Callable[[float], Array], eps: float, smallest: float, step: float | None = None
) -> tuple[Array, Array]:
    """Return the derivative at 0 of a vector function of one number, and a bound on its error.

    Args:
        function: Its argument is a step relative to the inputs' sizes, or to 1 if that is more.
        eps: The precision of its values.
        smallest: The step that changes some input by its own size.
        step: The user's choice, which is then only compared with its half.
    """
    middle = function(0)

    @functools.cache
    def slopes(h: float) -> _Slopes:
        try:
            left, right = function(-h), function(h)
        except Exception:
            if step is not None:
                raise
            left = right = middle * np.nan  # the step left the function's domain
        rounding = 4 * eps * np.maximum(np.abs(left), np.abs(right)) / h
        return _Slopes(h, (right - left) / (2 * h), (right - 2 * middle + left) / h, rounding)

    with np.errstate(all="ignore"):
        if not np.isfinite(middle).all():  # NaN must reach the gradient, as it does in torch
            return slopes(step or eps ** (1 / 3)).central, middle * np.nan
        if step is not None:
            return _at_given_step(slopes(step), slopes(step / 2))
        short = slopes(eps ** (1 / 3))  # this balances truncation, h², against rounding, eps / h
        long = slopes(max(_LONG_STEP, 8 * short.step))
        error = np.abs(short.central - long.central)
        size = np.abs(short.central) + 0.1 * np.abs(short.central).max(initial=0)
        allowed = _AGREEMENT * size + long.rounding
        smooth = np.abs(short.gap) <= np.abs(long.gap) / 2 + 4 * short.rounding + allowed / 10
        # A function that does not move at all may be a coarse staircase.
        if not (long.central.any() or long.gap.any()):
            smooth &= ~_is_two_sided(slopes(16 * _LONG_STEP))
        if (smooth & (error <= allowed)).all():
            return short.central, error
        # Truncation falls with the square of the step, which nothing else does.
        shorter = slopes(long.step / 4)
        rest = np.abs((16 * shorter.central - long.central) / 15 - short.central)
        if (smooth & (rest <= allowed)).all():
            return short.central, rest
        count = math.ceil(math.log(4e9 / max(smallest, 1e-30), 4))
        return _from_ladder([slopes(64 * _LONG_STEP / 4**k) for k in range(count)])


def _is_two_sided(slopes: _Slopes) -> Array:
    return np.asarray(np.abs(slopes.gap) + 100 * slopes.rounding < np.abs(slopes.central))


def _at_given_step(whole: _Slopes, half: _Slopes) -> tuple[Array, Array]:
    error = np.abs(whole.central - half.central)
    size = np.abs(whole.central).max(initial=0) + np.abs(whole.gap)
    if not (error <= 5 * _LARGEST_ERROR * size + half.rounding).all():
        raise Unreliable("`step` and its half give different slopes")
    return whole.central, error


def _from_ladder(ladder: list[_Slopes]) -> tuple[Array, Array]:
    central, gap, rounding = (np.array(column) for column in list(zip(*ladder, strict=True))[1:])
    found, rounding, changes = central[1:-1], rounding[1:-1], np.abs(np.diff(central, axis=0))
    kink = np.abs(4 * gap[2:] - gap[1:-1]) / 6  # what is left of the gap as the step goes to zero
    error = np.nan_to_num(np.maximum(changes[:-1] / 4, changes[1:]) + kink, nan=np.inf)
    settled = error + rounding < _LARGEST_ERROR * np.abs(found)
    relative = np.where(settled, (error + rounding) / (np.abs(found) + 1e-300), np.inf)
    # A slope of zero has no relative error. It must be small beside the others, or the long steps'.
    largest = np.where(settled & (relative == relative.min(0)), np.abs(found), 0).max(initial=0)
    longest = np.nan_to_num(np.abs(central[1:4]) + np.abs(gap[1:4]), posinf=0).max(0)
    negligible = 1e-7 * np.maximum(largest, longest) + 100 * np.nan_to_num(rounding[0], posinf=0)
    vanishes = error + np.abs(found) <= negligible
    best = np.where(settled.any(0), relative.argmin(0), np.where(vanishes, error, np.inf).argmin(0))
    slope, bound = (np.take_along_axis(a, best[None], 0)[0] for a in (found, error + rounding))
    flat = vanishes & (rounding <= np.maximum(negligible, 0.1 * np.abs(slope)))
    if not (settled | flat).any(0).all():
        raise Unreliable("no steps agree on a slope, as at a jump, at a kink or in noise")
    apart = np.abs(found - slope) > 5 * _LARGEST_ERROR * np.abs(slope) + rounding + negligible
    # Far from a narrow peak the function is flat too, so flatness counts only at shorter steps.
    steps = np.array([slopes.step for slopes in ladder[1:-1]])[:, None]
    is_staircase = ~settled.any(0) & _is_two_sided(ladder[0]) & _is_two_sided(ladder[1])
    is_staircase &= np.abs(central[0] - central[1]) < np.abs(central[0]) / 2
    if (
        is_staircase.any()
        or (apart & (settled | (flat & (steps < steps[best, 0]) & (steps > _ROUNDED_STEP)))).any()
    ):
        raise Unreliable(
            "short and long steps give different slopes, as they do for a function that rounds to "
            "single precision or stops at a tolerance"
        )
    return slope, bound


def difference(
    call: Call,
    inputs: Sequence[Tensor],
    direction: Group,
    quantity: Callable[[Call, Sequence[Tensor], Sequence[Tensor]], Group],
    space: Space,
    step: float | None,
) -> tuple[Array, Array]:
    """Differentiate `quantity(call, inputs, outputs)`, which lies in `space`; see `slope_of`."""
    origin = [x.detach().to(widened(x.dtype)) for x in on_host(inputs)]
    pairs = zip(origin, on_host(direction), strict=True)
    moves = [d if d is None else d.detach().to(x) for x, d in pairs]
    moved = [(x.abs(), d.abs()) for x, d in zip(origin, moves, strict=True) if d is not None]
    moved = [(x, d) for x, d in moved if d.numel()]
    length = max((float((d / x.clamp(min=1)).max()) for x, d in moved), default=0) or 1
    reach = max((float((d / x.where(x > 0, 1)).max()) for x, d in moved), default=0) or 1
    precisions = []

    @functools.cache
    def function(h: float) -> Array:
        shifted = [
            x if d is None else x + h / length * d for x, d in zip(origin, moves, strict=True)
        ]
        twin = copy.copy(call)
        twin.has_example_ids, twin.precision, twin.tracked = False, None, False
        twin.input_likes = [(x.shape, x.dtype, x.device) for x in shifted]
        outputs = twin.evaluate(shifted, ())
        precisions.append(precision_of(y.dtype for y in outputs if widened(y.dtype) != y.dtype))
        return space.pack(quantity(twin, shifted, outputs))

    function(0)
    eps = torch.finfo(precisions[0] or torch.float64).eps  # it may round, whatever it is given
    slope, error = slope_of(function, eps, length / reach, step)
    return length * slope, length * error


def by_differences(call: Call, point: Point, request: Request, step: float | None) -> Group:
    """Return a derivative as the difference of those one order lower: values, or first ones."""
    lower = request._replace(directions=request.directions[:-1])

    def quantity(twin: Call, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Group:
        if not lower.order:
            return outputs
        vector = [t if t is None else t.to(CPU, widened(t.dtype)) for t in lower.vectors[0]]
        field = {"directions": [vector]} if lower.cotangents is None else {"cotangents": vector}
        return twin.first_derivative(Point(inputs, outputs, None), lower._replace(**field))

    likes = call.output_likes if request.cotangents is None else call.input_likes
    active = [
        wanted and inexact(like[1]) for wanted, like in zip(request.wanted, likes, strict=True)
    ]
    space = Space([(shape, widened(dtype), CPU) for shape, dtype, _ in likes], active)
    try:
        slope, _ = difference(call, point.inputs, request.directions[-1], quantity, space, step)
    except Unreliable as reason:
        raise RuntimeError(
            f"Finite differences of `{call.name}` are not reliable here: {reason}. Give it a rule, "
            "or a `step` that is well above its noise and well below its scale."
        ) from None
    return space.unpack(slope)

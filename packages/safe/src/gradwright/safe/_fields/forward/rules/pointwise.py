"""Ops that combine the elements at one position. They hold for complex values too."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...._shared.graph import op_name
from ..jet import Jet, NotCoveredError, added, aligned, inner
from ..step import RULES, Step, rule


def chained(jet: Jet, first: Tensor, second: Tensor | float | None) -> Jet:
    """The jet of a function of one element, given its two derivatives."""
    result = jet.map(lambda t: t * first)
    return result if second is None else result.curved(inner(jet.slopes, jet.slopes) * second)


def scaled(jet: Jet | None, factor: Any) -> Jet | None:
    if jet is None or (not isinstance(factor, Tensor) and factor == 1):
        return jet
    return jet.lifted(max(jet.ndim, getattr(factor, "ndim", 0))).map(lambda t: t * factor)


def _tanh(y: Tensor) -> tuple[Tensor, Tensor]:
    first = 1 - y * y
    return first, -2 * y * first


def _sigmoid(y: Tensor) -> tuple[Tensor, Tensor]:
    first = y * (1 - y)
    return first, first * (1 - 2 * y)


def _silu(x: Tensor) -> tuple[Tensor, Tensor]:
    first, second = _sigmoid(gate := x.sigmoid())
    return gate + x * first, 2 * first + x * second


# For each function: whether it saves its operand or its result, and its derivatives from that.
_DERIVATIVES: dict[str, tuple[str, Callable[[Tensor], tuple[Tensor, Tensor | None]]]] = {
    "tanh": ("result", _tanh),
    "sigmoid": ("result", _sigmoid),
    "silu": ("self", _silu),
    "relu": ("result", lambda y: (y > 0, None)),
    "exp": ("result", lambda y: (y, y)),
    "sin": ("self", lambda x: (x.cos(), -x.sin())),
    "cos": ("self", lambda x: (-x.sin(), -x.cos())),
}


def _unary(name: str, derivatives: Callable[..., Any], step: Step) -> Jet:
    return chained(step.jet, *derivatives(step.saved(name)))


RULES.update({op: partial(_unary, *row) for op, row in _DERIVATIVES.items()})


# The rules below never form a high power of a value: it leaves the range of the dtype long before
# the derivatives do, as with the amplitude of a wavefunction.


@rule("log")
def _log(step: Step) -> Jet:
    log = step.jet.map(lambda t: t / step.saved("self"))
    return log.curved(-inner(log.slopes, log.slopes))


@rule("sqrt")
def _sqrt(step: Step) -> Jet:
    y = step.saved("result")
    root = step.jet.map(lambda t: t / (2 * y))
    return root.curved(-inner(root.slopes, root.slopes / y))


@rule("rsqrt reciprocal")
def _inverse_power(step: Step) -> Jet:
    y = step.saved("result")
    n, inverse = (0.5, y * y) if op_name(step.node) == "rsqrt" else (1, y)
    log = step.jet.map(lambda t: t * inverse)
    return chained(log, -n * y, n * (n + 1) * y)


@rule("gelu")
def _gelu(step: Step) -> Jet:
    if step.saved("approximate") != "none":
        raise NotCoveredError
    x = step.saved("self")
    square = x * x
    density = (-0.5 * square).exp() / math.sqrt(2 * math.pi)
    below = 0.5 * torch.erfc(x * -math.sqrt(0.5))
    return chained(step.jet, below + x * density, density * (2 - square))


@rule("softplus")
def _softplus(step: Step) -> Jet:
    beta, x = step.saved("beta"), step.saved("beta") * step.saved("self")
    gate = x.sigmoid().masked_fill(x > step.saved("threshold"), 1)
    return chained(step.jet, gate, beta * gate * (1 - gate))


@rule("elu")
def _elu(step: Step) -> Jet:
    x, alpha, scale, rate = map(step.saved, ("self", "alpha", "scale", "input_scale"))
    first = (alpha * scale * rate) * (rate * x.clamp(max=0)).exp()
    return chained(step.jet, first.masked_fill(x > 0, scale), rate * first * (x < 0))


@rule("pow")
def _pow(step: Step) -> Jet | None:
    x, n = step.saved("self"), step.saved("exponent")
    if isinstance(n, Tensor):
        raise NotCoveredError
    if n in (0, 1):
        return step.jet if n else None
    if n == 2:
        return chained(step.jet, 2 * x, 2)
    return chained(step.jet, n * x ** (n - 1), n * (n - 1) * x ** (n - 2))


@rule("neg")
def _neg(step: Step) -> Jet:
    return step.jet.map(torch.neg)


@rule("add sub rsub")
def _add(step: Step) -> Jet:
    alpha = step.saved("alpha", default=1)
    factors = {"add": (1, alpha), "sub": (1, -alpha), "rsub": (-alpha, 1)}[op_name(step.node)]
    return added(*map(scaled, step.jets, factors))


@rule("complex")
def _complex(step: Step) -> Jet:
    return added(*map(scaled, step.jets, (1, 1j)))


@rule("mul")
def _mul(step: Step) -> Jet | None:
    a, b = (*step.jets, None)[:2]
    if a is None or b is None:
        return scaled(a or b, step.saved("self" if a is None else "other"))
    a, b = aligned(a, b)
    product = added(scaled(a, step.saved("other")), scaled(b, step.saved("self")))
    return product.curved(2 * inner(a.slopes, b.slopes))


@rule("div")
def _div(step: Step) -> Jet | None:
    if step.saved("rounding_mode", default=None) is not None:
        return None
    (a, b), divisor, ndim = (*step.jets, None)[:2], step.saved("other"), len(step.shape)
    if b is None:
        return step.jet.lifted(ndim).map(lambda t: t / divisor)
    a, b = (None, b.lifted(ndim)) if a is None else aligned(a, b)
    quotient = added(a, scaled(b, -step.saved("self") / divisor)).map(lambda t: t / divisor)
    return quotient.curved(-2 * inner(quotient.slopes, b.slopes) / divisor)


def _chosen(mask: Tensor, tensor: Tensor) -> Tensor:
    return tensor.where(mask, 0)


@rule("where masked_fill")
def _where(step: Step) -> Jet:
    """A selection, and no product: an infinite slope on the other side leaves no NaN."""
    condition, ndim = step.saved("condition", "mask"), len(step.shape)
    first = condition if op_name(step.node) == "where" else ~condition
    return added(
        *(
            jet.lifted(ndim).map(partial(_chosen, chosen))
            for jet, chosen in zip(step.jets, (first, ~first), strict=False)
            if jet is not None
        )
    )

"""What each torch function does to jets.

A *rule* is called as `rule(op, y, *args, **kwargs)`, after `y = op(*args, **kwargs)` has run, with
a jet for each argument that depends on the points. It returns the jet of `y`, or raises
`NotCovered`; so does, in effect, an argument that its signature lacks. A *formula* stands in for a
function, and is written with functions that have rules.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .jet import Jet, NotCovered, bilinear, common, elementwise, linear, only_jet, value_of

Op = Callable[..., Any]
Derivatives = tuple[Tensor | float, Tensor | float | None]

# Elementwise ops


def _unary(derivatives: Callable[..., Derivatives]) -> Op:
    """A rule from `derivatives(u, y, *options)`, which gives f'(u) and f''(u)."""

    def rule(op: Op, y: Tensor, u: Jet, *options: Any, **named: Any) -> Jet:
        only_jet(u, *options, *named.values())
        first, second = derivatives(u.value, y, *options, **named)
        return elementwise(y, [u], [first], {(0, 0): second})

    return rule


def _tanh(u: Tensor, y: Tensor) -> Derivatives:
    slope = 1 - y * y
    return slope, -2 * y * slope


def _sigmoid(u: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    slope = y * (1 - y)
    return slope, slope * (1 - 2 * y)


def _silu(u: Tensor, y: Tensor) -> Derivatives:
    gate = u.sigmoid()
    slope, curvature = _sigmoid(u, gate)
    return gate + u * slope, 2 * slope + u * curvature


def _softplus(u: Tensor, y: Tensor, beta: float = 1, threshold: float = 20) -> Derivatives:
    slope = torch.where(beta * u > threshold, 1, (beta * u).sigmoid())
    return slope, beta * slope * (1 - slope)


def _gelu(u: Tensor, y: Tensor, approximate: str = "none") -> Derivatives:
    if approximate == "none":
        density = (-0.5 * u * u).exp() / math.sqrt(2 * math.pi)
        return 0.5 + 0.5 * (u * math.sqrt(0.5)).erf() + u * density, density * (2 - u * u)
    a, b = math.sqrt(8 / math.pi), math.sqrt(8 / math.pi) * 0.044715
    gate, rate = (u * (a + b * u * u)).sigmoid(), a + 3 * b * u * u
    slope, curvature = _sigmoid(u, gate)
    return gate + u * slope * rate, slope * (2 * rate + 6 * b * u * u) + u * rate * rate * curvature


def _elu(u: Tensor, y: Tensor, alpha: float = 1) -> Derivatives:
    below = alpha * u.clamp(max=0).exp()
    return torch.where(u > 0, 1, below), torch.where(u > 0, 0, below)


def _leaky_relu(u: Tensor, y: Tensor, negative_slope: float = 0.01) -> Derivatives:
    return torch.full_like(u, negative_slope).masked_fill(u > 0, 1), None


def _power(u: Tensor, y: Tensor, exponent: float) -> Derivatives:
    if exponent in (0, 1):
        return exponent, None
    second = 2 if exponent == 2 else exponent * (exponent - 1) * u ** (exponent - 2)
    return exponent * u ** (exponent - 1), second


def _by_autograd(op: Op, y: Tensor, *args: Any, **named: Any) -> Jet:
    """Any elementwise op: its partial derivatives come from a backward pass through it alone."""
    operands = [*args, *named.values()]
    tracked = [i for i, u in enumerate(operands) if isinstance(u, Jet)]
    with torch.enable_grad():
        values = [u.value.expand_as(y) if isinstance(u, Jet) else u for u in operands]
        inputs = [values[i] for i in tracked]

        def partials(z: Tensor | None) -> Sequence[Tensor | None]:
            if z is None or not z.requires_grad:
                return [None] * len(inputs)
            ones = torch.ones_like(z)
            return torch.autograd.grad(z, inputs, ones, create_graph=True, allow_unused=True)

        again = op(*values[: len(args)], **dict(zip(named, values[len(args) :], strict=True)))
        first = partials(again)
        second = {
            (i, j): curvature
            for i, slope in enumerate(first)
            for j, curvature in enumerate(partials(slope))
            if i <= j
        }
    slopes = [0 if slope is None else slope for slope in first]
    return elementwise(y, [operands[i] for i in tracked], slopes, dict(second))


def _pow(op: Op, y: Tensor, base: Any, exponent: Any) -> Jet:
    if not isinstance(value_of(exponent), Tensor):
        return _unary(_power)(op, y, base, exponent)  # type: ignore[no-any-return]
    if all(getattr(value_of(u), "requires_grad", False) for u in (base, exponent)):
        raise NotCovered  # torch's mixed derivative needs mending.
    return _by_autograd(op, y, base, exponent)


def _add(sign: int, op: Op, y: Tensor, a: Any, b: Any, *, alpha: float = 1) -> Jet:
    return elementwise(y, [a, b], [1, sign * alpha], {})


def _mul(op: Op, y: Tensor, a: Any, b: Any) -> Jet:
    return elementwise(y, [a, b], [value_of(b), value_of(a)], {(0, 1): 1})


def _div(op: Op, y: Tensor, a: Any, b: Any) -> Jet:
    divisor = value_of(b)
    inverse = 1 / (divisor.to(y.dtype) if isinstance(divisor, Tensor) else divisor)
    if not isinstance(b, Jet):
        return elementwise(y, [a], [inverse], {})
    by_b = -y * inverse
    second = {(0, 1): -inverse * inverse, (1, 1): -2 * by_b * inverse}
    return elementwise(y, [a, b], [inverse, by_b], second)


def _where(y: Tensor, condition: Tensor, *branches: Any) -> Jet:
    """Selects, where multiplying by a mask would spread the other branch's NaN."""
    branches = tuple(u.broadcast_to(y) if isinstance(u, Jet) else u for u in branches)
    run = common(u.run for u in branches if isinstance(u, Jet))
    return linear(y, lambda a, b: torch.where(condition, a, b).expand_as(y), branches, run)


# Linear ops


def _dims(u: Jet, dim: int | Sequence[int] | None) -> tuple[int, int]:
    """The first and the last of the dimensions `dim`; none means all."""
    dims = [dim] if isinstance(dim, int) else dim or range(u.value.ndim)
    return min(d % u.value.ndim for d in dims), max(d % u.value.ndim for d in dims)


def _along(op: Op, y: Tensor, u: Jet, dim: Any = None, *options: Any, **named: Any) -> Jet:
    """A linear op whose second argument names the dimensions that it works on."""
    dim = named.pop("dims", named.pop("axis", dim))
    run = only_jet(u).run_after(*_dims(u, dim), y)
    return linear(y, lambda t: op(t, dim, *options, **named), [u], run)


def _roll(op: Op, y: Tensor, u: Jet, shifts: Any, dims: Any = None) -> Jet:
    return _along(lambda t, dim: t.roll(shifts, dim), y, u, dims)


def _reshape(op: Op, y: Tensor, u: Jet, *_: Any, **__: Any) -> Jet:
    """An op that keeps the elements and their order, and may change their dtype or device."""
    if not isinstance(u, Jet) or u.value.numel() != y.numel():
        raise NotCovered
    laplacian = None if u.laplacian is None else u.laplacian.reshape(y.shape).to(y)
    return Jet(y, u.slopes.reshape(-1, *y.shape).to(y), laplacian, u.points, u.run)


def _view(op: Op, y: Any, u: Jet, *args: Any, **named: Any) -> Jet | list[Jet]:
    """An op that returns one view or several.

    It is tried on a probe in which the elements of point `n` all lie at address `n`. The strides of
    the result then show which dimension numbers the points.
    """
    strides = [0] * only_jet(u).value.ndim
    strides[u.axis] = 1
    probe = torch.empty(u.points, device="cpu").as_strided(u.value.shape, strides)
    args = tuple(map(value_of, args))

    def views(t: Tensor) -> Any:
        found = op(t, *args, **named)
        return (found,) if isinstance(y, Tensor) else tuple(found)

    runs = []
    for view in views(probe):
        moving = [i for i, size in enumerate(view.shape) if size > 1 and view.stride(i)]
        if [(view.shape[i], view.stride(i)) for i in moving] != [(u.points, 1)]:
            raise NotCovered
        runs.append(view.shape[moving[0] + 1 :].numel())
    laplacians = [None] * len(runs) if u.laplacian is None else views(u.laplacian)
    values = [y] if isinstance(y, Tensor) else y
    parts = zip(values, torch.vmap(views)(u.slopes), laplacians, runs, strict=True)
    jets = [Jet(value, slopes, laplacian, u.points, run) for value, slopes, laplacian, run in parts]
    return jets[0] if isinstance(y, Tensor) else jets


def _index(op: Op, y: Tensor, u: Jet, index: Any) -> Jet | list[Jet]:
    items = index if isinstance(index, tuple) else (index,)
    if all(i is None or i is ... or type(i) in (int, slice) for i in items):
        return _view(op, y, u, index)
    # One list of entries, after dimensions that are taken whole: `u[:, [0, 2]]`.
    *whole, chosen = items
    if not whole or not all(i is ... or (type(i) is slice and i == slice(None)) for i in whole):
        raise NotCovered
    is_list = isinstance(chosen, list) and all(type(i) is int for i in chosen)
    if not is_list and getattr(chosen, "ndim", None) != 1:
        raise NotCovered
    dim = only_jet(u).value.ndim - 1 if ... in whole else len(whole)
    return linear(y, lambda t: t[index], [u], u.run_after(dim, dim, y))


def _join(op: Op, y: Tensor, tensors: Sequence[Any], dim: int = 0, *, axis: Any = None) -> Jet:
    dim = (dim if axis is None else axis) % y.ndim
    jets = [u for u in tensors if isinstance(u, Jet)]
    # `stack` works between two dimensions of its operands.
    run = common(u.run_after(dim, dim - (y.ndim - u.value.ndim), y) for u in jets)
    return linear(y, lambda *parts: op(parts, dim), tensors, run)


def _dense(op: Op, y: Tensor, u: Jet, weight: Tensor, bias: Tensor | None = None) -> Jet:
    last = only_jet(u, weight, bias).value.ndim - 1
    run = u.run_after(last, last, y)
    laplacian = None if u.laplacian is None else F.linear(u.laplacian, weight)
    return Jet(y, F.linear(u.slopes, weight), laplacian, u.points, run)


def _convolution(op: Op, y: Tensor, u: Jet, weight: Tensor, bias: Any = None, *a: Any) -> Jet:
    last = only_jet(u, weight, bias).value.ndim - 1
    run = u.run_after(y.ndim - weight.ndim + 1, last, y)
    return linear(y, lambda t: op(t, weight, None, *a), [u], run)


# Products


def _matmul(op: Op, y: Tensor, a: Any, b: Any) -> Jet:
    def run_of(u: Jet, other: Tensor, summed: int) -> int:
        last = u.value.ndim - 1
        if other.ndim <= 2:
            return u.run_after(summed, summed, y)
        if u.value.shape[:-2] != y.shape[:-2] or u.run % u.value.shape[-2:].numel():
            raise NotCovered
        return u.run_after(last - 1, last, y)

    runs = []
    if isinstance(a, Jet):
        runs.append(run_of(a, value_of(b), a.value.ndim - 1))
    if isinstance(b, Jet):
        runs.append(run_of(b, value_of(a), max(b.value.ndim - 2, 0)))
    return bilinear(y, torch.matmul, a, b, common(runs))


def _einsum(op: Op, y: Tensor, equation: str, a: Any, b: Any) -> Jet:
    given, _, result = equation.replace(" ", "").replace("...", "*").partition("->")
    runs = []
    for letters, u in zip(given.split(","), (a, b), strict=True):
        if isinstance(u, Jet):
            if (len(letters), len(result)) != (u.value.ndim, y.ndim):
                raise NotCovered
            if (axis := result.find(letters[u.axis])) < 0:
                raise NotCovered
            runs.append(y.shape[axis + 1 :].numel())
    return bilinear(y, partial(op, equation), a, b, common(runs))


# Formulas


def _normalised(u: Tensor, dims: list[int], eps: float, *, centre: bool = True) -> Tensor:
    wide = u.to(torch.promote_types(u.dtype, torch.float32))
    centred = wide - wide.mean(dims, keepdim=True) if centre else wide
    return (centred * (centred.square().mean(dims, keepdim=True) + eps).rsqrt()).to(u.dtype)


def _affine(u: Tensor, weight: Any, bias: Any, trailing: int = 0) -> Tensor:
    per_channel = (..., *[None] * trailing)
    u = u if weight is None else u * weight[per_channel].to(u.dtype)
    return u if bias is None else u + bias[per_channel].to(u.dtype)


def _last(u: Tensor, shape: Sequence[int]) -> list[int]:
    if tuple(u.shape[-len(shape) :]) != tuple(shape):
        raise NotCovered  # torch has the error message.
    return list(range(-len(shape), 0))


def _layer_norm(
    u: Tensor, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    return _affine(_normalised(u, _last(u, shape), eps), weight, bias)


def _rms_norm(u: Tensor, shape: Any, weight: Any = None, eps: float | None = None) -> Tensor:
    eps = torch.finfo(torch.promote_types(u.dtype, torch.float32)).eps if eps is None else eps
    return _affine(_normalised(u, _last(u, shape), eps, centre=False), weight, None)


def _group_norm(
    u: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    unit = _normalised(u.unflatten(1, (groups, -1)).flatten(2), [2], eps)
    return _affine(unit.reshape(u.shape), weight, bias, u.ndim - 2)


def _batch_norm(
    u: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    weight: Any,
    bias: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    if training:
        raise NotCovered
    scale = (variance + eps).rsqrt()
    return _affine(_affine(u, scale, -mean * scale, u.ndim - 2), weight, bias, u.ndim - 2)


def _shifted(u: Tensor, dim: int | None, dtype: object) -> Tensor:
    if dim is None or dtype is not None:
        raise NotCovered
    return u - u.detach().amax(dim, keepdim=True)


def _softmax(u: Tensor, dim: Any = None, _stacklevel: int = 3, dtype: object = None) -> Tensor:
    powers = _shifted(u, dim, dtype if isinstance(_stacklevel, int) else _stacklevel).exp()
    return powers / powers.sum(dim, keepdim=True)


def _log_softmax(u: Tensor, dim: Any = None, _stacklevel: int = 3, dtype: object = None) -> Tensor:
    shifted = _shifted(u, dim, dtype if isinstance(_stacklevel, int) else _stacklevel)
    return shifted - shifted.exp().sum(dim, keepdim=True).log()


def _logsumexp(u: Tensor, dim: Any, keepdim: bool = False) -> Tensor:
    top = u.detach().amax(dim, keepdim=True).nan_to_num(posinf=0, neginf=0)
    result = (u - top).exp().sum(dim, keepdim=True).log() + top
    return result if keepdim else result.squeeze(dim)


def _norm(u: Tensor, p: Any = 2, dim: Any = None, keepdim: bool = False, **named: Any) -> Tensor:
    if named.pop("ord", p) not in (2, "fro", None) or not isinstance(dim, int):
        raise NotCovered
    if any(option is not None for option in named.values()):
        raise NotCovered
    squares = u.square().sum(dim, keepdim=keepdim)
    at_zero = squares == 0  # There torch's norm has the gradient 0.
    return torch.where(at_zero, 0, torch.where(at_zero, 1, squares).sqrt())


def _normalize(
    u: Tensor, p: float = 2, dim: int = 1, eps: float = 1e-12, out: None = None
) -> Tensor:
    return u / _norm(u, p, dim, keepdim=True).clamp(min=eps)


def _var(
    u: Tensor, dim: Any, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None
) -> Tensor:
    if dim is None or isinstance(dim, bool):
        raise NotCovered
    squares = (u - u.mean(dim, keepdim=True)).square().sum(dim, keepdim=keepdim)
    correction = unbiased if correction is None else correction
    return squares / max(u.numel() // squares.numel() - correction, 0)


def _prod(u: Tensor, dim: int, keepdim: bool = False) -> Tensor:
    result = math.prod(u.unbind(dim)[1:], start=u.select(dim, 0).clone())
    return result.unsqueeze(dim) if keepdim else result


def _dropout(u: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    return u * F.dropout(torch.ones_like(u), p) if training else u


def _prelu(u: Tensor, weight: Tensor) -> Tensor:
    return torch.where(u > 0, u, _affine(u, weight.squeeze(), None, max(u.ndim - 2, 0)))


def _glu(u: Tensor, dim: int = -1) -> Tensor:
    values, gates = u.chunk(2, dim)
    return values * gates.sigmoid()


def _by_function(table: dict[str, Op]) -> dict[Op, Op]:
    """Key each entry by every function and method that has one of its names."""
    spaces = (torch, Tensor, F, torch.linalg, torch.special)
    found = (
        (getattr(space, name, None), entry)
        for names, entry in table.items()
        for name in names.split()
        for space in spaces
    )
    # A property, such as `T`, is intercepted as its getter. `torch.float` is no function at all.
    ops = (
        (getattr(op, "__get__", None) if inspect.isdatadescriptor(op) else op, entry)
        for op, entry in found
    )
    return {op: entry for op, entry in ops if callable(op)}


RULES = _by_function(
    {
        "tanh": _unary(_tanh),
        "sigmoid expit": _unary(_sigmoid),
        "silu": _unary(_silu),
        "softplus": _unary(_softplus),
        "gelu": _unary(_gelu),
        "elu": _unary(_elu),
        "relu": _unary(lambda u, y: _leaky_relu(u, y, 0)),
        "leaky_relu": _unary(_leaky_relu),
        "hardsigmoid": _unary(lambda u, y: ((u.abs() < 3).to(u.dtype) / 6, None)),
        "abs absolute": _unary(lambda u, y: (u.detach().sign(), None)),
        "neg negative": _unary(lambda u, y: (-1, None)),
        "sin": _unary(lambda u, y: (u.cos(), -y)),
        "cos": _unary(lambda u, y: (-u.sin(), -y)),
        "exp": _unary(lambda u, y: (y, y)),
        "log": _unary(lambda u, y: (1 / u, -(u**-2))),
        "square": _unary(partial(_power, exponent=2)),
        "sqrt": _unary(partial(_power, exponent=0.5)),
        "rsqrt": _unary(partial(_power, exponent=-0.5)),
        "reciprocal": _unary(partial(_power, exponent=-1)),
        "pow __pow__": _pow,
        "add __radd__": partial(_add, 1),
        "sub subtract": partial(_add, -1),
        "__rsub__": lambda op, y, a, b: _add(-1, op, y, b, a),
        "mul multiply __rmul__": _mul,
        "div divide true_divide": _div,
        "__rtruediv__": lambda op, y, a, b: _div(op, y, b, a),
        "tan sinh cosh asin acos atan asinh acosh atanh atan2 hypot erf erfc erfinv expm1 exp2 "
        "log1p log2 log10 logit lgamma clamp clip clamp_min clamp_max maximum minimum lerp addcmul "
        "addcdiv __rpow__ selu celu mish logsigmoid softsign tanhshrink softshrink hardshrink "
        "hardtanh hardswish relu6 sign floor ceil round remainder": _by_autograd,
        "masked_fill": lambda op, y, u, mask, fill: _where(y, mask, fill, u),
        "reshape reshape_as view view_as flatten unflatten ravel squeeze unsqueeze contiguous "
        "clone to type_as float double half bfloat16": _reshape,
        "permute transpose swapaxes movedim t T mT expand expand_as broadcast_to select narrow "
        "diagonal split chunk unbind": _view,
        "__getitem__": _index,
        "sum mean cumsum index_select": _along,
        "roll": _roll,
        "flip": lambda op, y, u, dims: _along(
            torch.flip, y, u, [dims] if type(dims) is int else dims
        ),
        "cat concat concatenate stack": _join,
        "linear": _dense,
        "conv1d conv2d conv3d": _convolution,
        "matmul mm bmm mv": _matmul,
        "einsum": _einsum,
    }
)
RULES[torch.where] = lambda op, y, condition, a, b: _where(y, condition, a, b)
RULES[Tensor.where] = lambda op, y, a, condition, b: _where(y, condition, a, b)

FORMULAS = _by_function(
    {
        "layer_norm": _layer_norm,
        "rms_norm": _rms_norm,
        "group_norm": _group_norm,
        "batch_norm": _batch_norm,
        "softmax": _softmax,
        "log_softmax": _log_softmax,
        "logsumexp": _logsumexp,
        "norm vector_norm": _norm,
        "normalize": _normalize,
        "var": _var,
        "prod": _prod,
        "dropout": _dropout,
        "prelu": _prelu,
        "glu": _glu,
    }
)

# From each function that works in place to the one that does not.
OUT_OF_PLACE: dict[Op, Op] = {
    in_place: op
    for op in RULES
    for space in (torch, Tensor, F)
    if getattr(space, name := op.__name__, None) is op
    and (in_place := getattr(space, f"{name}_", None))
}

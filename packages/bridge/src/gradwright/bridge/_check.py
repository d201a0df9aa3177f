"""`check_derivatives`: rules against finite differences, and against each other."""

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from ._autograd.passes import gradients, recorded
from ._calls.errors import argument_name, require_callable
from ._data import sparse, templates
from ._data.arrays import Array, inexact, widened
from ._data.vectors import Space, as_vector
from ._numpy_op import NumpyOp
from ._shared import nests
from ._shared.nests import is_tensor

Flat = Callable[[Sequence[Tensor]], Tensor]  # the checked tensors -> every output, as one vector

_LARGEST_EXHAUSTIVE = 100
_RANDOM_PROBES = 6
_EPS = float(np.finfo(np.float64).eps)


def check_derivatives(
    fn: Callable[..., Any],
    *args: Any,
    order: int = 1,
    kwargs: dict[str, Any] | None = None,
    rtol: float = 1e-4,
) -> None:
    """Check the derivatives of a function of tensors, in double precision.

    Each rule of a `numpy_op` is compared with finite differences and with the other rules. For any
    other function, reverse and forward mode are. Up to 100 inputs and outputs every entry of the
    Jacobian is compared; beyond that, its products with random vectors.

    Args:
        fn: An op, or any function of tensors.
        *args: Where to check. The tensors that require grad are checked; if none does, all the
            floating and complex ones. They are not modified.
        order: Check derivatives up to this order.
        kwargs: Keywords for `fn`.
        rtol: The relative error allowed, beyond the estimated error of the finite differences.

    Raises:
        AssertionError: Naming the rule, the argument and the error; or saying that the function is
            too noisy at this point for finite differences to decide.
    """
    require_callable("fn", fn)
    if not isinstance(order, int) or order < 1:
        raise ValueError(f"`order` must be a positive integer, but got {order!r}.")
    tensors, paths, template = templates.flatten(args, is_tensor)
    patterns = {}  # a sparse matrix is checked by its stored values
    for i, t in enumerate(tensors):
        if sparse.is_matrix(t):
            patterns[i], tensors[i] = sparse.split(t)
    chosen = [i for i, t in enumerate(tensors) if t.requires_grad]
    chosen = chosen or [i for i, t in enumerate(tensors) if inexact(t.dtype)]
    if not chosen:
        raise ValueError("`args` must hold a floating or complex tensor to check, but holds none.")
    name = getattr(fn, "__name__", type(fn).__name__)
    signature = functools.partial(inspect.signature, fn)
    names = [
        argument_name(signature, paths[i][0]) + templates.subscripts(paths[i][1:]) for i in chosen
    ]

    def flat(function: Callable[..., Any], values: Sequence[Tensor]) -> Tensor:
        replaced = dict(zip(chosen, values, strict=True))
        leaves = [replaced.get(i, t).clone() for i, t in enumerate(doubles)]
        leaves = [patterns[i].to_torch(t) if i in patterns else t for i, t in enumerate(leaves)]
        result = function(*nests.fill(template, leaves), **(kwargs or {}))
        outputs = templates.flatten(result, lambda leaf: is_tensor(leaf) and inexact(leaf.dtype))[0]
        if not outputs:
            raise ValueError(
                f"`{name}` must return a floating or complex tensor, but returned none."
            )
        return as_vector(outputs)

    doubles: list[Tensor] = []

    def check() -> None:
        doubles.extend(t.detach().to(widened(t.dtype), copy=True) for t in tensors)
        point = [doubles[i] for i in chosen]
        rules = fn._each_rule() if isinstance(fn, NumpyOp) else {}
        whole: Flat = functools.partial(flat, fn)
        candidates: dict[str, tuple[Flat, bool]] = {
            f"{kind} rule": (functools.partial(flat, op), kind != "jvp")
            for kind, op in rules.items()
        }
        for k in range(1, order + 1):
            if k > 1:
                whole = _gradient_of(whole, point)
            if k > 1 or not candidates:
                candidates = {"reverse mode": (whole, True), "forward mode": (whole, False)}
            subject = f"`{name}`" if k == 1 else f"`{name}` at order {k}"
            for i, argument in enumerate(names):
                _check_argument(whole, candidates, point, i, f"{subject} for {argument}", rtol)

    recorded(check)


def _gradient_of(function: Flat, point: Sequence[Tensor]) -> Flat:
    """Return the gradient of a random combination of the outputs, as a function."""
    value = function(point)
    weights = torch.tensor(np.random.default_rng(1).standard_normal(len(value))).to(value)

    def gradient(values: Sequence[Tensor]) -> Tensor:
        # Adding a zero that requires grad keeps a tangent, which detaching would drop.
        values = [t + t.new_zeros((), requires_grad=True) for t in values]
        found = gradients(function(values), values, [True] * len(values), True, weights)
        pairs = zip(found, values, strict=True)
        return as_vector([torch.zeros_like(t) if g is None else g for g, t in pairs])

    return gradient


def _check_argument(
    function: Flat,
    candidates: dict[str, tuple[Flat, bool]],
    point: Sequence[Tensor],
    i: int,
    subject: str,
    rtol: float,
) -> None:
    x, value = point[i], _numbers(function(point))
    if not x.numel() or not value.size:
        return
    space = Space([(x.shape, x.dtype, x.device)], [True])
    # Every table holds leftᵀ·J·right: a row per probe of the output, a column per direction.
    left, right = _probes(value.size), _probes(space.size)
    directions: list[Any] = [space.unpack(row)[0] for row in right]

    def at(function: Flat, moved: Tensor) -> Tensor:
        return function([*point[:i], moved, *point[i + 1 :]])

    def reverse(function: Flat) -> Array:
        leaf = x.clone().requires_grad_()
        y = at(function, leaf)
        rows = [gradients(y, [leaf], [True], False, torch.tensor(v).to(y)) for v in left]
        return np.asarray(np.dot([space.pack(row) for row in rows], right.T))

    def forward(function: Flat) -> Array:
        columns = []
        for direction in directions:
            with forward_ad.dual_level():
                y, tangent = forward_ad.unpack_dual(
                    at(function, forward_ad.make_dual(x, direction))
                )
                columns.append(_numbers(torch.zeros_like(y) if tangent is None else tangent))
        return np.asarray(left @ np.array(columns).T)

    tables = {}
    for label, (candidate, is_reverse) in candidates.items():
        if label == "forward mode" and value.size > _LARGEST_EXHAUSTIVE:
            continue  # it may be derived from reverse mode, at one pass per output
        try:
            tables[label] = reverse(candidate) if is_reverse else forward(candidate)
        except NotImplementedError:
            if label != "forward mode":  # torch's way of saying that a Function has no jvp
                raise
    reach = max(float(x.abs().max()), 1)
    size = np.abs(left) @ np.abs(value)
    estimates = [
        _slope(lambda h, d=d: left @ _numbers(at(function, x + h * d)), reach, size)  # type: ignore[misc]
        for d in directions
    ]
    reference, noise = (np.array(part).T for part in zip(*estimates, strict=True))
    scale = max(np.abs(table).max() for table in (reference, *tables.values()))
    if not np.isfinite(noise).all() or noise.max() > max(2 * rtol * scale, 1e-9 * size.max()):
        raise AssertionError(
            f"Cannot check {subject}: finite differences are uncertain by {noise.max():.1e}, in "
            f"derivatives of size {scale:.1e}. The function is noisy, or not smooth here; tighten "
            "its tolerances or check at another point."
        )
    # A solver's error spreads over the entries, so a small one is judged beside its neighbours.
    atol = _neighbourhood(4 * noise + 1e-6 * np.abs(reference)) + 1e-10 * scale
    exhaustive = max(value.size, space.size) <= _LARGEST_EXHAUSTIVE
    for label, table in tables.items():
        claim = f"The {label} of {subject} disagrees with finite differences"
        _compare(table, reference, rtol, atol, claim, exhaustive)
    for (label, table), (other, expected) in itertools.combinations(tables.items(), 2):
        claim = f"The {label} of {subject} disagrees with the {other}"
        _compare(table, expected, rtol / 2, atol, claim, exhaustive)


def _neighbourhood(table: Array) -> Array:
    """Return for each entry the lesser of its row's maximum and its column's."""
    return np.asarray(np.minimum(table.max(axis=0), table.max(axis=1, keepdims=True)))


def _numbers(vector: Tensor) -> Array:
    return vector.detach().cpu().double().numpy()


def _probes(size: int) -> Array:
    if size <= _LARGEST_EXHAUSTIVE:
        return np.eye(size)
    return np.random.default_rng(size).uniform(-1, 1, (_RANDOM_PROBES, size))


def _slope(line: Callable[[float], Array], reach: float, size: Array) -> tuple[Array, Array]:
    """Return the derivative of `line` at 0 and its uncertainty, from the best of several steps.

    Long steps suit noisy solvers and short ones small scales. Each estimate is Richardson's
    extrapolation of two central differences, and is judged by how far it is from the previous one.
    """
    best = np.full_like(size, np.nan), np.full_like(size, np.inf)
    previous = previous_estimate = best[0]
    for k in range(16):
        h = 0.01 * reach / 4**k
        rounding = 4 * _EPS * size / h
        if rounding.max() > best[1].max():
            break
        with np.errstate(all="ignore"):
            try:
                difference = (line(h) - line(-h)) / (2 * h)
            except Exception:
                if k >= 10:  # a long step may leave the function's domain, but not one this short
                    raise
                continue
            estimate = (16 * difference - previous) / 15
            uncertainty = np.abs(estimate - previous_estimate) + rounding
        # Steps below the resolution of a function that rounds agree perfectly, on zero.
        if np.isfinite(best[1]).all() and best[0].any() and not difference.any():
            break
        if uncertainty.max() < best[1].max():
            best = estimate, uncertainty
            if (uncertainty - rounding <= 1e-8 * np.abs(estimate)).all():
                break
        previous, previous_estimate = difference, estimate
    return best


def _compare(
    got: Array, expected: Array, rtol: float, atol: Any, claim: str, exhaustive: bool
) -> None:
    error = np.nan_to_num(np.abs(got - expected), nan=np.inf)
    excess = error - (rtol * np.abs(expected) + atol)
    if (excess > 0).any():
        row, column = np.unravel_index(excess.argmax(), excess.shape)
        a, b = got[row, column], expected[row, column]
        where = f"output entry {row} by entry {column}" if exhaustive else "a random direction"
        relative = f"a relative error of {abs(a - b) / abs(b):.2e}" if b else "where zero is right"
        raise AssertionError(f"{claim}: {a:.9g} against {b:.9g}, {relative} ({where}).")

"""The nodes whose recorded backward would have a wrong derivative: each is mended or refused.

A backward can give the right numbers and still hide what they depend on. Fused ops treat saved
statistics as constants or mask a special point, and a custom Function may work outside autograd.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from .. import _torch_private as private
from .._graph.graph import Graph
from .._graph.hooks import Gradients
from .._interrupts import if_interrupted
from .causes import op_name

# From a node's first cotangent to its gradients, by plain ops.
Formula = Callable[[Tensor], Sequence[Tensor]]


@contextlib.contextmanager
def twice_differentiable(graph: Graph, running: Iterable[int]) -> Iterator[None]:
    """Within this context, what `running` nodes record has a right derivative, or raises."""
    with contextlib.ExitStack() as hooks:
        if_interrupted(hooks.close)
        with private.one_recomputation():
            for number in running:
                name, node = graph.structure.names[number], graph.node(number)
                for hook in _hooks_for(name, node, hooks):
                    hooks.callback(node.register_hook(hook).remove)
        yield


def _hooks_for(name: str, node: Node, undo: contextlib.ExitStack) -> Iterator[Callable[..., Any]]:
    if name == private.COMPILED:
        _refuse("a compiled region", "torch cannot differentiate it twice. Run it uncompiled")
    if name.startswith("ScaledDotProduct") and private.is_builtin(name):
        remedy = "Run the forward pass inside `sdpa_kernel(SDPBackend.MATH)`, of torch.nn.attention"
        _refuse("fused attention", f"torch cannot differentiate it twice. {remedy}")
    if "NormBackwardBackward" in name and _uses_statistics(name, node):
        _refuse("the gradient of a fused normalisation", f"that {_THIRD}")
    if name in _SPECIAL_POINTS and _SPECIAL_POINTS[name][0](node):
        _refuse(op_name(name), f"torch's second derivative is wrong {_SPECIAL_POINTS[name][1]}")
    if name in _MENDED and (formula := _MENDED[name](node)):
        yield functools.partial(_replace, formula)
    if name in _RIGHT_TO_SECOND_ORDER or _uses_statistics(name, node):
        yield lambda gradients, _: tuple(
            None if g is None else _NoThirdOrder.apply(g, name)  # type: ignore[no-untyped-call]
            for g in gradients
        )
    if isinstance(node, BackwardCFunction):
        undo.callback(node.register_prehook(_tracked).remove)
        yield functools.partial(_check_custom, name, _hides_intermediates(node))


def _refuse(what: str, why: str) -> NoReturn:
    raise RuntimeError(f"`create_graph=True` cannot pass through {what}: {why}.")


def _replace(formula: Formula, gradients: Gradients, cotangents: Gradients) -> Gradients:
    if cotangents[0] is None:
        return gradients
    pairs = zip(gradients, formula(cotangents[0]), strict=True)
    return tuple(None if old is None else new.sum_to_size(old.shape).to(old) for old, new in pairs)


def _weight_norm(node: Node) -> Formula:
    v, g, kept = (private.saved(node, name) for name in ("v", "g", "dim"))
    shape = [size if dim == kept else 1 for dim, size in enumerate(v.shape)]
    wide = v.to(torch.promote_types(v.dtype, torch.float32))
    length = wide.square().sum_to_size(shape).sqrt()
    unit, gain = wide / length, g.reshape(shape) / length

    def gradients(cotangent: Tensor) -> Sequence[Tensor]:
        radial = (cotangent * unit).sum_to_size(shape)
        return gain * (cotangent - radial * unit), radial.reshape(g.shape)

    return gradients


def _logaddexp(rate: float, node: Node) -> Formula | None:
    lead = rate * (private.saved(node, "self") - private.saved(node, "other"))
    if lead.is_complex():
        return None
    return lambda cotangent: (cotangent * lead.sigmoid(), cotangent * (-lead).sigmoid())


def _logcumsumexp(node: Node) -> Formula | None:
    x, y, dim = (private.saved(node, name) for name in ("self", "result", "dim"))
    if x.is_complex() or not x.ndim:
        return None
    x, y = x.movedim(dim, 0), y.movedim(dim, 0)

    def gradients(cotangent: Tensor) -> Sequence[Tensor]:
        # `Σ_{i ≥ j} exp(y_j - y_i) cotangent_i`, in rounds that each double the terms of entry j.
        total = cotangent.movedim(dim, 0)
        for reach in (2**k for k in range((len(x) - 1).bit_length())):
            later = (y[:-reach] - y[reach:]).exp() * total[reach:]
            total = torch.cat([total[:-reach] + later, total[-reach:]])
        return [((x - y).exp() * total).movedim(0, dim)]

    return gradients


_MENDED: dict[str, Callable[[Node], Formula | None]] = {
    "WeightNormInterfaceBackward0": _weight_norm,
    "LogcumsumexpBackward0": _logcumsumexp,
    "LogaddexpBackward0": functools.partial(_logaddexp, 1.0),
    "Logaddexp2Backward0": functools.partial(_logaddexp, math.log(2)),
}


def _has_zero_exponent(node: Node) -> bool:
    base, exponent = private.saved(node, "self"), private.saved(node, "exponent")
    return bool(base.requires_grad and exponent.requires_grad and (exponent == 0).any())


def _is_singular(node: Node) -> bool:
    pivots = private.saved(node, "LU").detach().diagonal(dim1=-2, dim2=-1).abs()
    rounding = 100 * torch.finfo(pivots.dtype).eps
    return bool(pivots.numel() and (pivots.amin(-1) <= rounding * pivots.amax(-1)).any())


# By node name: whether it stands at a point where its second derivative is wrong, and which.
_SPECIAL_POINTS: dict[str, tuple[Callable[[Node], bool], str]] = {
    "SincBackward0": (
        lambda node: bool((private.saved(node, "self") == 0).any()),
        "at 0. Use its series there",
    ),
    "PowBackward1": (_has_zero_exponent, "where the exponent is 0. Write exp(exponent * log(x))"),
    "LinalgDetBackward0": (_is_singular, "for a singular matrix. Expand the determinant"),
}

_RIGHT_TO_SECOND_ORDER = {"SpecialI1Backward0", "LogcumsumexpBackward0"}
_THIRD = "leads to a third derivative, which torch gets wrong. Write the op with elementary ones"


def _uses_statistics(name: str, node: Node) -> bool:
    """Tell whether this is a layer norm, or a batch norm that is not in evaluation mode."""
    if not private.is_builtin(name) or not ("LayerNorm" in name or "BatchNorm" in name):
        return False
    for flag in ("training", "train", "update"):
        with contextlib.suppress(private.UnreadableNodeError):
            return bool(private.saved(node, flag))
    return "NoTraining" not in name and "NoUpdate" not in name


class _NoThirdOrder(torch.autograd.Function):
    """The identity on a gradient that may be differentiated once more, but no further."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, name: str) -> Tensor:
        ctx.culprit = name
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        if torch.is_grad_enabled():
            _refuse(f"the gradient of {op_name(ctx.culprit)}", f"that {_THIRD}")
        return cotangent, None


def _tracked(cotangents: Gradients) -> Gradients:
    """Make constant cotangents require grad, so that it shows whether a backward is recorded."""
    return tuple(
        c if c is None or c.requires_grad else c.detach().requires_grad_().clone()
        for c in cotangents
    )


def _hides_intermediates(ctx: Any) -> bool:
    """Tell whether a Function keeps more real tensors without history than it was given."""
    kept = {id(t): t for t in (*ctx.saved_tensors, *vars(ctx).values()) if isinstance(t, Tensor)}
    bare = [t for t in kept.values() if t.is_floating_point() and not t.requires_grad]
    return len(bare) > sum(node is None for node, _ in ctx.next_functions)


def _check_custom(name: str, hides: bool, gradients: Gradients, cotangents: Gradients) -> None:
    for gradient in gradients if any(c is not None for c in cotangents) else ():
        # A backward that applies a Function of its own has stated its second derivative.
        if gradient is None or isinstance(made_by := gradient.grad_fn, BackwardCFunction):
            continue
        unrecorded = not gradient.requires_grad and bool(gradient.any())
        if unrecorded or (made_by is not None and made_by.name() == private.ERROR):
            why = "its backward is once_differentiable, or works outside autograd"
        elif hides:
            why = "it keeps a tensor from its forward, which autograd takes for a constant"
        else:
            continue
        _refuse(op_name(name), f"{why}. Compute its backward from its inputs, with torch ops")

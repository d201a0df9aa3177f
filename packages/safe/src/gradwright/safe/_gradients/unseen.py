"""Check a custom backward that did some of its work where no torch call shows.

That is so in another thread, in TorchScript, in an extension, and for `Variable(x)`. The work may
be on the graph or not. So the backward is run again near the same values, and the derivative that
its graph gives is compared with finite differences.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from .._shared import torch_private as private
from .._shared.graph import recording
from .._shared.ops.formulas import Gradients
from .stored import is_inexact, is_tracked

# Rounding, curvature and kinks aside, a derivative that is off by this fraction lacks a term.
_TOLERANCE = 1e-3
# A step is the dtype's epsilon to one of these powers. Rounding inside the backward can spoil a
# short one, so each longer one must confirm it.
_STEP_POWERS = (1 / 2, 1 / 3, 1 / 4)


class _Context:
    """A Function's `ctx`, with other saved tensors."""

    def __init__(self, node: Node, saved_tensors: Gradients) -> None:
        self._node, self.saved_tensors = node, tuple(saved_tensors)
        self.saved_variables = self.saved_tensors

    def __getattr__(self, name: str) -> Any:
        return getattr(self._node, name)


def lacks_terms(
    node: Node, saved: Gradients, cotangents: Gradients, relevant: Sequence[int]
) -> bool:
    """Whether a `relevant` gradient is shown to change in a way that its graph does not know."""
    values = [*saved, *cotangents]
    tracked = [i for i, value in enumerate(values) if is_inexact(value) and is_tracked(value)]

    def backward(plain: list[Any], moving: list[int], *moved: Tensor) -> Tensor:
        changed = dict(zip(moving, moved, strict=True))
        given = [t if t is None else changed.get(i, t).clone() for i, t in enumerate(plain)]
        context = _Context(node, given[: len(saved)])
        found = private.original_function(node).backward(context, *given[len(saved) :])
        found = found if isinstance(found, tuple) else (found,)
        by_edge = [g for g, needed in zip(found, context.needs_input_grad, strict=False) if needed]
        edges = [i for i, (child, _) in enumerate(node.next_functions) if child is not None]
        sent = [g for i, g in zip(edges, by_edge, strict=True) if i in relevant and g is not None]
        return torch.cat([g.flatten() for g in sent])

    def disagrees(moving: list[int]) -> bool:
        # In single precision, rounding hides the missing terms of small or large values.
        for convert in (_in_double, lambda t: t):
            with suppress(Exception):  # It needs its own `ctx`, dtype or values.
                given = list(map(convert, plain))
                function, point = partial(backward, given, moving), [given[i] for i in moving]
                return all(_differences_disagree(function, point, power) for power in _STEP_POWERS)
        return False

    with private.without_overrides(), private.outside_transforms(), recording():
        plain: list[Any] = [t if t is None else private.layers_of(t)[-1].detach() for t in values]
        # Apart, so that a change in one does not hide that rounding swallowed the other.
        groups = [i for i in tracked if i < len(saved)], [i for i in tracked if i >= len(saved)]
        with torch.random.fork_rng({plain[i].device for i in tracked if plain[i].is_cuda}):
            return any(disagrees(group) for group in groups if group)


def _in_double(value: Any) -> Any:
    return value.to(torch.promote_types(value.dtype, torch.float64)) if is_inexact(value) else value


def _differences_disagree(function: Any, point: list[Tensor], power: float) -> bool:
    eps = max(torch.finfo(t.dtype).eps for t in point)
    generator = torch.Generator().manual_seed(0)
    # A step in proportion to each value keeps its sign, and so avoids the usual kinks and poles.
    sizes = [eps**power * torch.rand(t.shape, generator=generator, device="cpu") for t in point]
    steps = tuple(t.where(t != 0, 1) * size.to(t) for t, size in zip(point, sizes, strict=True))
    middle, change = torch.autograd.functional.jvp(function, tuple(point), steps)
    ahead = function(*(t + step for t, step in zip(point, steps, strict=True))) - middle
    behind = middle - function(*(t - step for t, step in zip(point, steps, strict=True)))
    allowed = 4 * (ahead - behind).norm() + 8 * eps * middle.norm() + _TOLERANCE * change.norm()
    return bool(ahead.any() and ((ahead + behind) / 2 - change).norm() > allowed)

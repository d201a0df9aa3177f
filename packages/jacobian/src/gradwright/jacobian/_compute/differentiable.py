"""Rows that can be differentiated again, for `create_graph`: one recorded pass for each.

The factors are read outside autograd, and under vmap some fused ops treat their saved statistics as
constants. So neither serves here.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from .._graph.hooks import Gradients
from .._graph.objectives import Objectives
from .._graph.passes import Passes, Request, differentiating
from .._linalg.memory import require_room
from .._linalg.precision import plain_modes
from .._shared import torch_private as private
from .._shared.graph import op_name
from .._shared.ops.correct import correct
from .._shared.undo import Undo
from .core import used_edges


@contextlib.contextmanager
def differentiable_rows(request: Request, objectives: Objectives) -> Iterator[list[Tensor]]:
    """Yield `[m, *input.shape]` for each input, in a context for recorded, exact arithmetic."""
    m, inputs, roots = objectives.count, request.inputs, request.graph.structure.roots
    require_room(m, inputs, "With `create_graph`, the Jacobian", "Use fewer objectives.", copies=3)
    found: list[dict[int, Tensor | None]] = []
    with differentiating(request), torch.enable_grad():
        edges = used_edges(request) if m else {}
        passes = Passes(request, list(edges.values()))
        with Undo() as undo:
            _make_twice_differentiable(map(request.graph.node, passes.running), undo)
            for row in range(m if edges else 0):
                seeds = [(roots[at], seed[0]) for at, seed in objectives.row_seeds(row, row + 1)]
                found.append(dict(zip(edges, passes.record(seeds), strict=True)))

    def stacked(at: int, like: Tensor) -> Tensor:
        if at not in edges:
            return like.new_zeros(m, *like.shape)
        zeros = like.new_zeros(()).expand(like.shape)
        parts = (row[at] for row in found)
        return torch.stack([zeros if part is None else part.to_dense() for part in parts])

    with plain_modes(inputs), torch.enable_grad():
        yield [stacked(at, tensor) for at, tensor in enumerate(inputs)]


def _make_twice_differentiable(running: Iterable[Node], undo: Undo) -> None:
    """Until `undo` ends, what these nodes record has a right derivative, or they raise."""
    with private.one_recomputation():
        correct(nodes := list(running), undo)
        for node in nodes:
            if private.is_compiled(node):
                _refuse(
                    "a compiled region", "torch cannot differentiate it twice. Run it uncompiled"
                )
            if isinstance(node, BackwardCFunction):
                check = functools.partial(_check_custom, node.name(), _hides_intermediates(node))
                undo.hook(node.register_prehook, _tracked)
                undo.hook(node.register_hook, check)


def _refuse(what: str, why: str) -> NoReturn:
    raise RuntimeError(f"`create_graph=True` cannot pass through {what}: {why}.")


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

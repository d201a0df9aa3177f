"""Rows that can be differentiated again, for `create_graph`: one recorded pass for each.

The factors are read outside autograd, and under vmap some fused ops treat their saved statistics as
constants. So neither serves here.
"""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from .._graph.objectives import Objectives
from .._graph.passes import Passes, Request, differentiating
from .._linalg.memory import require_room
from .._linalg.precision import exact_arithmetic
from .core import differentiate
from .second_order import twice_differentiable


@contextlib.contextmanager
def differentiable_rows(request: Request, objectives: Objectives) -> Iterator[list[Tensor]]:
    """Yield `[m, *input.shape]` for each input, in a context for recorded, exact arithmetic."""
    m, inputs, roots = objectives.count, request.inputs, request.graph.structure.roots
    require_room(m, inputs, "With `create_graph`, the Jacobian", "Use fewer objectives.", copies=3)
    found: list[dict[int, Tensor | None]] = []
    with differentiating(request), torch.enable_grad():
        edges = differentiate(request, objectives, "loop").remaining
        passes = Passes(request, list(edges.values()))
        with twice_differentiable(request.graph, passes.running):
            for row in range(m if edges else 0):
                seeds = [(roots[at], seed[0]) for at, seed in objectives.row_seeds(row, row + 1)]
                found.append(dict(zip(edges, passes.record(seeds), strict=True)))

    def stacked(at: int, like: Tensor) -> Tensor:
        if at not in edges:
            return like.new_zeros(m, *like.shape)
        zeros = like.new_zeros(()).expand(like.shape)
        parts = (row[at] for row in found)
        return torch.stack([zeros if part is None else part.to_dense() for part in parts])

    with exact_arithmetic(inputs), torch.enable_grad():
        yield [stacked(at, tensor) for at, tensor in enumerate(inputs)]

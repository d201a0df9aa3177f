"""The Jacobian behind every public function: read at the sites where that is exact, else dense."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch
from torch import nn

from .._graph.hooks import Seeds
from .._graph.objectives import FEW, Objectives
from .._graph.ops import only_holds_values_of
from .._graph.passes import Passes, Request
from .._graph.structure import Edge
from .._linalg.matrix import Jacobian
from .._linalg.memory import require_room
from .._linalg.products import all_finite
from .._linalg.rows import DenseRows
from .._shared import torch_private as private
from .causes import Cause, cause_of
from .dense import Chunk, batch_size, row_chunks, stack_chunks
from .fast import DENSE_REMEDY, FastPart, fast_part
from .notices import SlowJacobianWarning, warn_once

Method = Literal["auto", "loop"]

# Slow rows are worth a word from this share of the parameters, and a cause from that share of them.
_LARGE_SHARE, _NOTABLE_SHARE = 0.2, 0.02
_FEW_LAYERS = 2


class Differentiation(NamedTuple):
    """A Jacobian whose fast part is done. Use it inside `differentiating`.

    Attributes:
        fast: None if no fast path was tried.
        remaining: The edge of each input that needs dense rows, by position. An input that is in
            neither is unused.
    """

    request: Request
    objectives: Objectives
    method: Method
    chunk_size: int | None
    fast: FastPart | None
    remaining: dict[int, Edge]

    def so_far(self) -> Jacobian:
        """Return the Jacobian with zeros for the remaining inputs."""
        rows = self.fast.rows if self.fast else {}
        return Jacobian(self.objectives.count, self.request.inputs, rows)

    def finish(self) -> Jacobian:
        """Run the passes for the remaining inputs, and return the whole Jacobian."""
        m, inputs = self.objectives.count, [self.request.inputs[at] for at in self.remaining]
        require_room(m, inputs, "The part of the Jacobian that has no factors", DENSE_REMEDY)
        stacked = map(DenseRows, stack_chunks(self.dense_chunks(), m, inputs))
        dense = dict(zip(self.remaining, stacked, strict=True))
        return Jacobian(m, self.request.inputs, {**(self.fast.rows if self.fast else {}), **dense})

    def dense_chunks(self) -> Iterator[Chunk]:
        """Yield the rows of the remaining inputs, a few at a time."""
        structure, m = self.request.graph.structure, self.objectives.count
        if self.method == "auto" and m > FEW:
            self._warn()
        if not self.remaining:
            return iter(())
        passes = Passes(self.request, list(self.remaining.values()))
        batch = 1
        if self.method == "auto" and (self.chunk_size is not None or m > FEW):
            inputs = [self.request.inputs[at] for at in self.remaining]
            nodes = passes.running.union(structure.root_nodes)
            batch = batch_size(structure, inputs, nodes, self.chunk_size)

        def seeds(start: int, stop: int) -> Seeds:
            return [(structure.roots[at], s) for at, s in self.objectives.row_seeds(start, stop)]

        return row_chunks(passes, seeds, m, batch, verify=True, apart=len(structure.roots) > 1)

    def why_dense(self, position: int) -> Cause:
        if self.method == "loop":
            return Cause('method="loop" was asked for')
        if self.fast is None:
            return Cause("for a few scalar objectives, a backward pass for each costs least")
        return self.fast.obstacles.get(position) or cause_of(
            self.request.graph, self.fast.analysis, self.fast.ownership, position
        )

    def _warn(self) -> None:
        inputs, cuts = self.request.inputs, self.fast.ownership.cuts if self.fast else {}
        slow = {*self.remaining, *(at for at, cut in cuts.items() if cut.has_layers)}
        if not (slow := {at for at in slow if isinstance(inputs[at], nn.Parameter)}):
            return
        sizes = {at: x.numel() for at, x in enumerate(inputs) if isinstance(x, nn.Parameter)}
        total, size = sum(sizes.values()), sum(sizes[at] for at in slow)
        if size <= _LARGE_SHARE * total:
            # However few they are, their passes may have to go through most of a deep model.
            ends = tuple(node for at, (node, _) in self.remaining.items() if at in slow)
            running = self.request.graph.structure.above(ends)
            crossed = [
                at
                for at in sizes.keys() & cuts.keys()
                if inputs[at].ndim > 1 and any(node in running for node, _ in cuts[at].slots)
            ]
            if len(crossed) <= _FEW_LAYERS or 2 * sum(sizes[at] for at in crossed) <= total:
                return
        causes: dict[Cause, list[int]] = {}
        for at in sorted(slow):
            causes.setdefault(self.why_dense(at), []).append(at)
        for cause, positions in causes.items():
            if (part := sum(sizes[at] for at in positions)) > _NOTABLE_SHARE * size:
                share = f"{part / total:.0%}" if 100 * part >= total else "Under 1%"
                message = (
                    f"{share} of the parameters take {self.objectives.count} backward passes, "
                    f"one for each objective, because {cause}. `gradwright.jacobian.explain` "
                    "lists them."
                )
                warn_once(inputs[positions[0]], cause, message, SlowJacobianWarning)

    def overflows(self, *, scaled: bool) -> bool:
        """Tell, for the price of one pass, whether the dense rows would not all be finite.

        NaN defeats a measurement of ownership, and a loss scaler provokes it routinely. Those steps
        should not pay for m passes, nor fail for want of their memory. If the losses are `scaled`,
        an overflow of the rows' sum counts too, as it does for SGD.
        """
        objectives, m = self.objectives, self.objectives.count
        if m <= FEW or self.fast is None or not self.remaining:
            return False
        reach = max((grouping.measurable for grouping in self.fast.analysis.groupings), default=0)
        if not scaled and reach <= self.fast.ownership.size:  # No measurement has failed.
            return False
        weight = 1.0 if scaled else 0.5 ** math.ceil(math.log2(m))
        weights = torch.full((m,), weight, dtype=torch.float64, device="cpu")
        roots = self.request.graph.structure.roots
        seeds = [
            (roots[at], s) for at, s in objectives.group_seeds(objectives.everything(), weights)
        ]
        found = Passes(self.request, list(self.remaining.values())).run(seeds)
        return not all_finite([gradient for gradient in found if gradient is not None])


def differentiate(
    request: Request, objectives: Objectives, method: Method = "auto", chunk_size: int | None = None
) -> Differentiation:
    """Run the passes of the fast part. Call it inside `differentiating`."""
    graph, structure = request.graph, request.graph.structure
    edges, leaves = {}, {}
    for at, tensor in enumerate(request.inputs):
        edge = graph.edge_of(tensor)
        if edge is not None and edge in structure.used:
            edges[at] = edge
            if tensor.is_leaf:
                leaves[at] = edge[0]
        elif edge is not None and structure.names[edge[0]] == private.COMPILED:
            raise RuntimeError(
                f"Input {at} and the objectives come out of one compiled region, and autograd "
                "cannot see what depends on what inside it. Compile the parts before and after "
                "that tensor separately."
            )
        elif not tensor.is_leaf and objectives.count and only_holds_values_of(graph, tensor):
            raise ValueError(
                f"Input {at}, of shape {tuple(tensor.shape)}, is a slice, a view, a cast or a "
                "concatenation that the objectives are not computed from, so its rows would be "
                "zero. Pass the tensor that it came from, and index the result."
            )
    if not objectives.count:
        edges = {}
    fast = None
    if method == "auto" and objectives.count > 1 and edges:
        fast = fast_part(request, objectives, leaves, chunk_size)
    remaining = {at: edge for at, edge in edges.items() if not fast or at not in fast.paths}
    return Differentiation(request, objectives, method, chunk_size, fast, remaining)

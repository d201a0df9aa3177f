"""Differentiating in two stages that meet at the features: what a trunk hands to the heads."""

import functools
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from .._graph.graph import Graph
from .._graph.hooks import Seeds
from .._graph.objectives import Objectives
from .._graph.ops import only_holds_values_of
from .._graph.passes import Passes, Request
from .._graph.structure import Edge
from .._linalg.matrix import Jacobian
from .._linalg.memory import require_room
from .._linalg.rows import DenseRows
from .._shared import fsdp_private
from .._shared import torch_private as private
from .core import Method
from .dense import Chunk, dense_chunks, row_chunks, stack_chunks
from .streamed import own_gradients


class Features:
    """The tensors at which a graph is cut. Use its methods inside `differentiating`.

    One feature may be computed from another. Each then counts for its direct uses alone, so that
    no path from an objective to a parameter is taken twice.
    """

    def __init__(self, request: Request, objectives: Objectives, tensors: Sequence[Tensor]) -> None:
        self._request, self._objectives, self._tensors = request, objectives, tensors
        graph, structure = request.graph, request.graph.structure
        self._edges: dict[int, Edge] = {}
        for at, tensor in enumerate(tensors):
            for edge in behind_ddp(graph, filter(None, [graph.edge_of(tensor)])):
                if edge in structure.used and edge not in self._edges.values():
                    self._edges[at] = edge
                elif structure.names[edge[0]] == private.COMPILED:
                    raise RuntimeError(
                        f"`at[{at}]` and the objectives come out of one compiled region, which "
                        "hides what depends on what. Compile trunk and heads separately."
                    )
            is_unused = at not in self._edges and graph.edge_of(tensor) not in structure.used
            if objectives.count and is_unused and only_holds_values_of(graph, tensor):
                raise ValueError(
                    f"`losses` must be computed from `at`, but `at[{at}]` is a slice or a cast "
                    "that was taken afterwards. Pass the very tensors that the heads were given."
                )
        if objectives.count and not self._edges:
            raise ValueError(
                "`losses` must be computed from `at`, but depend on none of its tensors. Pass the "
                "very tensors that the heads were given, not a slice or a cast taken afterwards."
            )
        self._above = structure.above(tuple(node for node, _ in self._edges.values()))

    def jacobian(self, method: Method) -> Jacobian:
        """Return the Jacobian of the objectives by the features."""
        objectives, m = self._objectives, self._objectives.count
        request = self._request._replace(inputs=self._tensors)
        if not m:
            return Jacobian(0, self._tensors, {})
        used = [self._tensors[at] for at in self._edges]
        require_room(m, used, "The Jacobian with respect to the features", "Use fewer objectives.")
        if self._above.isdisjoint(node for node, _ in self._edges.values()):
            # The pass of a loss of its own runs only its own head, which a batch of them does not.
            size = 1 if len(objectives.outputs) == m or method == "loop" else None
            chunks = dense_chunks(request, objectives, list(self._edges.values()), used, size)
        else:
            chunks = self._direct_rows(request)
        rows = map(DenseRows, stack_chunks(chunks, m, used))
        return Jacobian(m, self._tensors, dict(zip(self._edges, rows, strict=True)))

    def _direct_rows(self, request: Request) -> Iterator[Chunk]:
        edges, roots = list(self._edges.values()), request.graph.structure.roots
        caught: dict[Edge, Tensor] = {}

        def catch(edge: Edge, gradient: Tensor) -> Tensor:
            caught[edge] = gradient[None]
            return torch.zeros_like(gradient)

        def seeds(start: int, stop: int) -> Seeds:
            return [(roots[at], rows) for at, rows in self._objectives.row_seeds(start, stop)]

        passes = Passes(request, edges, changes={e: functools.partial(catch, e) for e in edges})
        for row, parts in row_chunks(passes, seeds, self._objectives.count, 1):
            yield row, [caught.pop(edge, part) for edge, part in zip(edges, parts, strict=True)]

    def gradients(self, cotangents: Sequence[Tensor], weights: Tensor | None) -> list[Tensor]:
        """Return the gradients of the inputs and the `others`, given those of the features.

        Along paths that avoid the features it is that of the objectives' sum, with any `weights`.
        """
        request, objectives = self._request, self._objectives
        structure = request.graph.structure
        inputs = [*request.inputs, *request.others]
        edges = [request.graph.edge_of(tensor) for tensor in inputs]
        given = {edge: cotangents[at] for at, edge in self._edges.items()}
        totals = {at: given[edge] for at, edge in enumerate(edges) if edge and edge in given}

        def add(passes: Passes, targets: dict[int, Edge], seeds: Seeds) -> None:
            for at, found in zip(targets, passes.run(seeds), strict=True):
                if found is not None:
                    totals[at] = totals[at] + found.to_dense() if at in totals else found.to_dense()

        top = structure.below(structure.roots, given)
        heads = {at: e for at, e in enumerate(edges) if e and e[0] in top and e not in given}
        if heads and objectives.count:
            sums = objectives.group_seeds(objectives.everything(), weights)
            seeds = [(structure.roots[at], seed) for at, seed in sums]
            add(Passes(request, list(heads.values()), given), heads, seeds)

        # The cotangents have been through the features' hooks, so they enter after those.
        changes = {
            edge: cotangent.add if self._is_nested(edge) else functools.partial(_first, cotangent)
            for edge, cotangent in given.items()
        }
        bottom = structure.below(e for node, _ in given for e in structure.inputs[node] if e)
        if trunk := {at: e for at, e in enumerate(edges) if e and e[0] in bottom}:
            passes = Passes(request, list(trunk.values()), changes=changes)
            starts = [(e, torch.zeros_like(c)) for e, c in given.items() if e[0] in passes.running]
            add(passes, trunk, starts)

        found = own_gradients(inputs, dict(totals))
        return [found[at] if at in found else torch.zeros_like(x) for at, x in enumerate(inputs)]

    def _is_nested(self, edge: Edge) -> bool:
        """Tell whether another feature is computed from this one."""
        above = self._request.graph.structure.above((edge[0],))
        return any(node in above for node, _ in self._edges.values())


def _first(value: Tensor, ignored: Tensor) -> Tensor:
    return value


def behind_ddp(graph: Graph, edges: Iterable[Edge]) -> list[Edge]:
    """Return what the model computed, if DDP has passed all of its outputs through one node."""
    structure, sources = graph.structure, list[Edge | None]()
    sinks = graph.nodes_named(fsdp_private.DDP_SINK)
    for node, output in edges:
        if graph.node(node) not in sinks:
            sources.append((node, output))
        elif len(structure.inputs[node]) == structure.output_count(node):
            sources.append(structure.inputs[node][output])
        else:
            raise ValueError(
                "DDP hides where the features come from, since the model also returns values that "
                "are not tensors. Return tensors only, or with `mtl_backward` "
                "pass `shared_params` and `tasks_params`."
            )
    return list(filter(None, sources))

"""The Jacobian behind every public function: read at the sites where that is exact, else dense."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Literal, Protocol

import torch
from torch import Tensor

from .._graph.objectives import FEW, Objectives
from .._graph.ops import only_holds_values_of
from .._graph.passes import Passes, Request
from .._graph.structure import Edge
from .._linalg.matrix import Jacobian
from .._linalg.memory import require_room
from .._linalg.products import all_finite
from .._linalg.rows import DenseRows, Rows
from .._ownership.analysis import Analysis, Ownership, analyse
from .._ownership.measure import measured
from .._shared import torch_private as private
from .causes import Cause, cause_of, warn_if_slow
from .dense import Chunk, dense_chunks, stack_chunks, stack_side_by_side
from .mixes import stream_of_terms
from .stream import DENSE_REMEDY, RefutedError, Stream

Method = Literal["auto", "loop"]

# Task heads that are this many times smaller than the model get their rows with the trunk's.
_HEADS = 32


class Sink(Protocol):
    """Takes the fast rows, one input at a time, while the pass goes on."""

    def begin(self, stream: Stream) -> bool:
        """Forget all rows so far. Return whether the pass is to free the graph as it goes."""

    def add(self, position: int, rows: Rows) -> None:
        """Take all m rows of an input. They may be kept, but not written to."""


class Keep:
    """The sink that keeps all."""

    def __init__(self) -> None:
        self.blocks: dict[int, Rows] = {}

    def begin(self, stream: Stream) -> bool:
        self.blocks.clear()
        return False

    def add(self, position: int, rows: Rows) -> None:
        self.blocks[position] = rows


class Differentiation:
    """The rows of one Jacobian, to be had any number of times. Use it inside `differentiating`.

    `stream` gives those of the inputs that have a fast path, and `dense_chunks` then the others'.

    Attributes:
        edges: Of each input that the objectives use, by position.
        fast: What the last `stream` has used; None if no fast path serves.
        remaining: After `stream`, the edges of the inputs that need dense rows.
    """

    def __init__(
        self,
        request: Request,
        objectives: Objectives,
        method: Method = "auto",
        chunk_size: int | None = None,
    ) -> None:
        self.request, self.objectives = request, objectives
        self.method, self._chunk_size = method, chunk_size
        self.edges = self.remaining = used_edges(request) if objectives.count else {}
        self.fast: Stream | None = None
        self._analysis: Analysis | None = None
        self._heads: Collection[int] = ()
        self._is_settled = method == "loop" or objectives.count < 2 or not self.edges

    def stream(self, sink: Sink) -> None:
        """Run the passes of the fast part. The first call finds out which way holds."""
        for way in [self.fast] if self._is_settled else self._ways():
            if way is not None:
                try:
                    way.run(sink.add, free=sink.begin(way))
                except RefutedError:
                    continue
                self.remaining = {at: e for at, e in self.edges.items() if at not in way.paths}
            self.fast, self._is_settled = way, True
            return

    def first_way(self) -> Stream | None:
        """Return the way that needs no measuring, if it serves all inputs. It has not run."""
        for way in () if self._is_settled else self._ways(measure=False):
            return way if way and way.ownership.cuts.keys() >= self.edges.keys() else None
        return None

    def _ways(self, *, measure: bool = True) -> Iterator[Stream | None]:
        """Yield the ways to a fast part, the cheapest first. The last one cannot be refuted."""
        request, objectives, graph = self.request, self.objectives, self.request.graph
        leaves = {at: node for at, (node, _) in self.edges.items() if request.inputs[at].is_leaf}
        others = [edge[0] for edge in map(graph.edge_of, request.others) if edge is not None]
        are_tasks = objectives.count <= FEW and _are_scalars(request, objectives)

        def way(ownership: Ownership) -> Stream:
            return Stream(request, objectives, analysis, ownership, self._chunk_size)

        for share in (True, False):
            analysis = self._analysis = analyse(graph, objectives, leaves, others, share=share)
            hoped, everything = analysis.hoped, analysis.candidates.size(leaves)
            if share:
                yield from self._mixes(leaves, analysis)
            if are_tasks and not _beats_the_loop(analysis):
                self._analysis = None
                break
            measure = measure and not are_tasks
            reach = max((g.measurable for g in analysis.groupings if measure), default=0)
            if _are_scalars(request, objectives) and _HEADS * max(reach, hoped.size) < everything:
                self._heads = hoped.cuts.keys()
                break
            if hoped.size >= reach:
                yield way(hoped)
            if measure:
                best = measured(request, objectives, analysis)
                if best.size < hoped.size < reach:
                    yield way(hoped)
                yield way(best)
            if not any(grouping.proved.shared for grouping in analysis.groupings):
                break
        yield way(Ownership(analysis.candidates)) if self._analysis else None

    def _mixes(self, leaves: Mapping[int, int], analysis: Analysis) -> Iterator[Stream]:
        """Yield a stream of terms if it serves more, or spares passes for shared scalars."""
        request, hoped, candidates = self.request, analysis.hoped, analysis.candidates
        to_beat = hoped.size
        if any(math.prod(candidates.structure.shape(edge)) > 1 for edge in hoped.shared):
            to_beat -= 1
        if to_beat >= candidates.size(candidates.leaves):
            return
        if hoped.shared:
            analysis = analyse(
                request.graph, self.objectives, leaves, candidates.others, share=False
            )
        found = stream_of_terms(
            request, self.objectives, leaves, analysis, to_beat, self._chunk_size
        )
        if found is not None:
            yield found

    def dense_chunks(self) -> Iterator[Chunk]:
        """Yield the rows of the remaining inputs, a few objectives at a time."""
        if self.method == "auto" and self.objectives.count > FEW and self.fast is not None:
            fast, m = self.fast, self.objectives.count
            slow = {at: edge for at, edge in self.remaining.items() if at not in self._heads}
            warn_if_slow(self.request, m, fast.analysis, fast.ownership, slow, self.why_dense)
        inputs = [self.request.inputs[at] for at in self.remaining]
        # A batch would send zeros through the heads of all other tasks.
        size = self._chunk_size or (1 if self._heads else None)
        size, edges = 1 if self.method == "loop" else size, list(self.remaining.values())
        return dense_chunks(self.request, self.objectives, edges, inputs, size)

    def dense_rows(self, *, side_by_side: bool = False) -> dict[int, Rows]:
        """Return the rows of the remaining inputs, in one matrix or else each in its own memory."""
        m, inputs = self.objectives.count, [self.request.inputs[at] for at in self.remaining]
        require_room(m, inputs, "The part of the Jacobian that has no factors", DENSE_REMEDY)
        if side_by_side:
            stacked = stack_side_by_side(self.dense_chunks(), m, inputs)
        else:
            stacked = list(map(DenseRows, stack_chunks(self.dense_chunks(), m, inputs)))
        return dict(zip(self.remaining, stacked, strict=True))

    def jacobian(self) -> Jacobian:
        """Return the whole Jacobian. Its factors may be views of what the graph has saved."""
        self.stream(keep := Keep())
        return Jacobian(self.objectives.count, self.request.inputs, keep.blocks | self.dense_rows())

    def why_dense(self, position: int) -> Cause:
        if self.method == "loop":
            return Cause('method="loop" was asked for')
        if (fast := self.fast) is None:
            return Cause("for a few scalar objectives, a backward pass for each costs least")
        if position in self._heads:
            return Cause("the passes that the other inputs take give its rows too")
        if position in fast.obstacles:
            return fast.obstacles[position]
        if fast.mix is not None and position not in fast.ownership.candidates.leaves:
            return Cause("it takes part in mixing the objectives, where a pass is short")
        with self.request.graph.rooted_at(fast.structure):
            return cause_of(self.request.graph, fast.analysis, fast.ownership, position)

    def weighted(self, weights: Tensor, edges: list[Edge], **options: bool) -> list[Tensor | None]:
        """Return what an ordinary backward pass from the weighted objectives sends to `edges`."""
        objectives, roots = self.objectives, self.request.graph.structure.roots
        seeds = objectives.group_seeds(objectives.everything(), weights)
        return Passes(self.request, edges).run([(roots[at], s) for at, s in seeds], **options)

    def overflows(self, *, scaled: bool) -> bool:
        """Tell, for the price of one pass, whether the dense rows would not all be finite.

        NaN defeats a measurement of ownership, and a loss scaler provokes it routinely. Those steps
        should not pay for m passes, nor fail for want of their memory. If the losses are `scaled`,
        an overflow of the rows' sum counts too, as it does for SGD.
        """
        m = self.objectives.count
        if m <= FEW or self.fast is None or not self.remaining:
            return False
        reach = max((grouping.measurable for grouping in self.fast.analysis.groupings), default=0)
        if not scaled and (self._heads or reach <= self.fast.ownership.size):
            return False  # No measurement has failed.
        weight = 1.0 if scaled else 0.5 ** math.ceil(math.log2(m))
        weights = torch.full((m,), weight, dtype=torch.float64, device="cpu")
        found = self.weighted(weights, list(self.remaining.values()))
        return not all_finite([gradient for gradient in found if gradient is not None])


def used_edges(request: Request) -> dict[int, Edge]:
    """Return the edge of each input that the objectives use, by position."""
    graph, structure, edges = request.graph, request.graph.structure, {}
    for at, tensor in enumerate(request.inputs):
        edge = graph.edge_of(tensor)
        if edge is not None and edge in structure.used:
            edges[at] = edge
        elif edge is not None and structure.names[edge[0]] == private.COMPILED:
            raise RuntimeError(
                f"Input {at} and the objectives come out of one compiled region, and autograd "
                "cannot see what depends on what inside it. Compile the parts before and after "
                "that tensor separately."
            )
        elif not tensor.is_leaf and only_holds_values_of(graph, tensor):
            raise ValueError(
                f"Input {at}, of shape {tuple(tensor.shape)}, is a slice, a view, a cast or a "
                "concatenation that the objectives are not computed from, so its rows would be "
                "zero. Pass the tensor that it came from, and index the result."
            )
    return edges


def _are_scalars(request: Request, objectives: Objectives) -> bool:
    """Tell whether each objective was computed by itself, as task losses over a trunk are."""
    structure = request.graph.structure
    top = structure.roots[0][0]
    scalars = structure.inputs[top] if structure.names[top] == "StackBackward0" else structure.roots
    return objectives.cotangents is not None or len(scalars) == objectives.count


def _beats_the_loop(analysis: Analysis) -> bool:
    """A loop over a few is as good if each has its own nodes, or if most inputs need it."""
    candidates, structure = analysis.candidates, analysis.candidates.structure
    read = [at for at, cut in analysis.hoped.cuts.items() if cut.paths is not None]
    if 2 * candidates.size(read) < candidates.size(candidates.leaves):
        return False
    if len(structure.roots) == 1:
        return True
    runs = sum(len(structure.below([root]).keys() - structure.leaves) for root in structure.roots)
    return runs > 1.5 * (len(structure.order) - len(structure.leaves))

"""The Jacobian behind every public function: read at the sites where that is exact, else dense."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from .. import _torch_private as private
from .._graph.graph import Edge, Graph, Slot, edge_of
from .._graph.objectives import FEW, Objectives
from .._graph.retained import retained_grads_untouched
from .._linalg.matrix import Jacobian
from .._linalg.memory import require_room
from .._linalg.products import exact_arithmetic
from .._linalg.rows import DenseRows, Rows
from .._ownership.cuts import Candidates
from .._ownership.survey import Survey, survey
from .dense import Chunk, batch_size, row_chunks, stack_chunks
from .stretch import SiteReader

Method = Literal["auto", "loop"]
Path = Literal["factors", "rows", "pushed", "dense", "unused"]

_DENSE_REMEDY = (
    "`gradwright.jacobian.explain` says why these inputs need dense rows. Leave them out of "
    "`inputs`, or use fewer objectives."
)


class Outcome(NamedTuple):
    path: Path
    reason: str


@contextlib.contextmanager
def differentiating(graph: Graph, tensors: Sequence[Tensor]) -> Iterator[None]:
    """The context for all passes over `graph` and all arithmetic on their results."""
    with (
        retained_grads_untouched(graph.names) as retaining,
        private.ddp_kept_quiet(graph.names),
        private.compiled_passes_on_copies(graph.names),
        exact_arithmetic(tensors),
    ):
        graph.can_batch &= not retaining  # a batched gradient would escape from vmap into `.grad`
        try:
            yield
        except RuntimeError as error:
            if "donated buffer" not in str(error):
                raise
            raise RuntimeError(
                "This compiled model reuses its saved tensors' memory during backward, so it "
                "cannot be differentiated once for each objective. Set "
                "`torch._functorch.config.donated_buffer = False` before its first call."
            ) from error


class Differentiation:
    """One Jacobian in the making. Create and use it inside `differentiating`.

    Creating it does the fast part. `finish` adds the dense rows of the remaining inputs.

    Attributes:
        rows: The rows found so far, by the input's position. An input that has an outcome but no
            rows has zeros.
        outcomes: How each input that is done was served.
    """

    def __init__(
        self,
        graph: Graph,
        objectives: Objectives,
        inputs: Sequence[Tensor],
        method: Method = "auto",
        chunk_size: int | None = None,
    ) -> None:
        self.graph, self.objectives, self.inputs = graph, objectives, inputs
        self.m = objectives.count
        self.rows: dict[int, Rows] = {}
        self.outcomes: dict[int, Outcome] = {}
        self._chunk_size = 1 if method == "loop" else chunk_size
        self._obstacles: dict[int, str] = {}
        self._candidates: Candidates | None = None
        self._survey = Survey()

        for at, tensor in enumerate(inputs):
            edge = edge_of(tensor)
            if graph.hides_uses_of(edge):
                raise RuntimeError(
                    f"Input {at} and the objectives come out of one compiled region, and autograd "
                    "cannot see what depends on what inside it. Compile the parts before and "
                    "after that tensor separately."
                )
            if edge[0] not in graph.names or not self.m:
                self.outcomes[at] = Outcome("unused", "the outputs do not depend on it")
        self._loop_reason = 'method="loop" was asked for'
        if method == "auto" and _is_few_scalars(graph, objectives):
            self._loop_reason = "for a few scalar objectives, a pass for each costs least"
        elif method == "auto":
            self._candidates = Candidates(graph, inputs)
            self._survey = survey(objectives, self._candidates)
            self._read_sites(self._candidates)

    def _read_sites(self, candidates: Candidates) -> None:
        reader = SiteReader(candidates, self._survey, self.m)
        rearranged = reader.find_rearrangements(self.inputs)
        # Inputs behind the same sites, such as both halves of a weight norm, share one push.
        batches: dict[frozenset[Slot] | int, list[int]] = {}
        for at, cut in self._survey.cuts.items():
            batches.setdefault(at if at in rearranged else frozenset(cut.slots), []).append(at)

        reader.read_ahead()
        for positions in batches.values():
            cut = self._survey.cuts[positions[0]]
            sites = ", ".join(dict.fromkeys(self.graph.names[node] for node, _ in cut.slots))
            reason = f"at {sites}; ownership {self._survey.evidence}"
            if obstacle := reader.obstacle(cut):
                self._obstacles.update(dict.fromkeys(positions, obstacle))
            elif positions[0] in rearranged:
                if (rows := reader.rearranged(cut)) is not None:
                    self.rows[positions[0]] = rows
                path: Path = "rows" if isinstance(rows, DenseRows) else "factors"
                self.outcomes[positions[0]] = Outcome(path, reason)
            else:
                inputs = [self.inputs[at] for at in positions]
                require_room(self.m, inputs, "The Jacobian behind a computed weight", _DENSE_REMEDY)
                pushed = reader.pushed(cut.slots, inputs, self._chunk_size)
                self.rows.update(zip(positions, map(DenseRows, pushed), strict=True))
                self.outcomes.update(dict.fromkeys(positions, Outcome("pushed", reason)))

    @property
    def remaining(self) -> list[int]:
        return [at for at in range(len(self.inputs)) if at not in self.outcomes]

    def why_dense(self, position: int) -> str:
        if self._candidates is None:
            return self._loop_reason
        return self._obstacles.get(position) or self._candidates.obstacle(
            position, self._survey.owners
        )

    def fast_part(self) -> Jacobian:
        """Return the Jacobian with zeros for the remaining inputs."""
        return Jacobian(self.m, self.inputs, self.rows)

    def dense_chunks(self) -> Iterator[Chunk]:
        """Yield the rows of the remaining inputs, a few at a time."""
        inputs = [self.inputs[at] for at in self.remaining]
        if not inputs:
            return iter(())
        batch = 1
        if self._chunk_size is not None or self.m > FEW:
            above = self.graph.above(edge_of(tensor)[0] for tensor in inputs)
            edges = [*self.graph.roots, *((node, 0) for node in above)]
            batch = batch_size(self.graph, inputs, edges, self._chunk_size)

        def seeds(start: int, stop: int) -> list[tuple[Edge, Tensor]]:
            rows = self.objectives.row_seeds(start, stop)
            return [(self.graph.roots[position], seed) for position, seed in rows]

        return row_chunks(seeds, self.m, inputs, batch, verify=True)

    def overflows(self, *, scaled: bool) -> bool:
        """Tell, for the price of one pass, whether the dense rows would not all be finite.

        NaN defeats a measurement of ownership, and a loss scaler provokes it routinely. Those steps
        should not pay for m passes, nor fail for want of their memory. If the losses are `scaled`,
        an overflow of the rows' sum counts too, as it does for SGD.
        """
        if self.m <= FEW or self._candidates is None or not self.remaining:
            return False
        weights = torch.full((self.m,), 1.0 if scaled else 0.5 ** (self.m - 1).bit_length())
        starts = self.objectives.group_seeds(self.objectives.everything(), weights)
        positions, seeds = zip(*starts, strict=True)
        gradients = torch.autograd.grad(
            [self.objectives.outputs[at] for at in positions],
            [self.inputs[at] for at in self.remaining],
            seeds,
            retain_graph=True,
            allow_unused=True,
        )
        return not all(g is None or g.to_dense().isfinite().all() for g in gradients)

    def finish(self) -> Jacobian:
        remaining = self.remaining
        inputs = [self.inputs[at] for at in remaining]
        require_room(self.m, inputs, "The part of the Jacobian that has no factors", _DENSE_REMEDY)
        stacked = map(DenseRows, stack_chunks(self.dense_chunks(), self.m, inputs))
        return Jacobian(self.m, self.inputs, self.rows | dict(zip(remaining, stacked, strict=True)))


def _is_few_scalars(graph: Graph, objectives: Objectives) -> bool:
    """Tell whether these look like task losses over a shared trunk, which own no samples."""
    m = objectives.count
    if m <= 1 or m > FEW:
        return m <= 1
    stacked = graph.names[graph.roots[0][0]] == "StackBackward0"
    scalars = graph.inputs[graph.roots[0][0]] if stacked else objectives.outputs
    return objectives.cotangents is not None or len(scalars) == m

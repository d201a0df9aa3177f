"""Jacobian descent on a model that `fully_shard` (FSDP2) has spread over the ranks.

FSDP2 gathers each layer's parameters for its backward, and leaves in `.grad` this rank's shard of
the ranks' mean gradient. So these passes are ordinary ones, which all ranks run in step.

- Shared rows: a pass for each objective gives this rank's columns of its row.
- Sharded rows: in pass j each rank differentiates its j-th objective, and measures the gradients
  of each layer and drops them before they are averaged. A last pass applies the weights.
"""

import contextlib
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._graph.graph import Graph
from .._graph.objectives import Objectives
from .._graph.passes import Request, differentiating
from .._linalg.matrix import Jacobian
from .._linalg.memory import require_room
from .._linalg.precision import plain_modes
from .._linalg.rows import DenseRows, Rows
from .._shared import fsdp_private
from ..aggregation._apply import AnyAggregator, Needs, Update, needs
from .exchange import aggregate_apart, weigh
from .ranks import Ranks


def shards_of(
    graph: Graph, inputs: Sequence[Tensor], ranks: Ranks | None, *, everything: bool
) -> "Shards | None":
    """Return the FSDP2 model behind a graph and its inputs, or None if there is none."""
    tensors = [*inputs, *graph.leaves()] if fsdp_private.fsdp2_is_in_use() else inputs
    model = fsdp_private.Fsdp2(tensors)
    if not model.groups and fsdp_private.FSDP2 not in graph.structure.kinds:
        if any(fsdp_private.is_sharded(tensor) for tensor in inputs):
            raise RuntimeError(
                "DTensor and FSDP1 parameters are not supported, except those of FSDP2's "
                "`fully_shard`. Use that, DDP or a plain model."
            )
        return None
    if ranks is None:
        raise RuntimeError(
            "An FSDP2 (fully_shard) model is differentiated by all of its ranks together. Pass "
            "their `group`, with `rows=`."
        )
    if fault := model.unsupported(dist.get_process_group_ranks(ranks.group)):
        raise RuntimeError(f"FSDP2 is not supported with {fault}.")
    if any(fsdp_private.is_sharded(leaf) for leaf in graph.leaves()):
        raise RuntimeError(
            "FSDP2 is not supported with losses that use its sharded (DTensor) parameters, as a "
            "penalty outside the model's forward does. Use the optimiser's weight decay."
        )
    pairs = [pair for group in model.groups for pair in model.parameters(group)]
    known = {id(tensor) for pair in pairs for tensor in pair}
    if outside := [tensor for tensor in inputs if id(tensor) not in known]:
        raise RuntimeError(
            f"With FSDP2 all inputs must be sharded, but one of shape {tuple(outside[0].shape)} is "
            "not. Move it into the module that `fully_shard` wraps, or leave it out of `inputs`."
        )
    asked = known if everything else set(map(id, inputs))
    pairs = [p for p in pairs if p[0].requires_grad and not asked.isdisjoint(map(id, p))]
    return Shards(model, pairs, graph, ranks, everything)


class Shards:
    """The inputs of a call, as FSDP2 has them.

    Attributes:
        parameters: The sharded parameters, which the optimiser holds.
        gathered: The whole parameters that stand in for them in the graph.
        description: It is equal on ranks that mean the same parameters.
    """

    def __init__(
        self,
        model: fsdp_private.Fsdp2,
        pairs: Sequence[tuple[Tensor, Tensor | None]],
        graph: Graph,
        ranks: Ranks,
        everything: bool,
    ) -> None:
        self._model, self._ranks = model, ranks
        # A module that has never run has no gathered parameters, and gets no gradient.
        self.parameters = [sharded for sharded, gathered in pairs if gathered is not None]
        self.gathered = [gathered for _, gathered in pairs if gathered is not None]
        if not self.gathered:
            raise ValueError("With FSDP2, `inputs` must hold a parameter that has been used.")
        self._request = Request(graph, self.gathered, everything)
        self.description = f"{len(self.gathered)} in {len(model.groups)} groups"
        self._squares: Tensor | None = None
        self._held = [group for group in model.groups if model.is_gathered(group)]

    def check(self, aggregator: AnyAggregator) -> None:
        need = needs(aggregator)
        if need is Needs.MATRIX or (self._ranks.mode == "sharded" and need is not Needs.NORMS):
            raise TypeError(
                'With FSDP2, `aggregator` must have `.weights(G)` for rows="shared" and be a '
                f'NormAggregator for rows="sharded", with no forward hooks, but is {aggregator!r}.'
            )

    def aggregate(
        self, objectives: Objectives, aggregator: AnyAggregator, scale: float, *, combine: bool
    ) -> Update:
        """Return the update, in DTensors. Every `.grad` stays as it was."""
        ranks = self._ranks
        if ranks.mode == "sharded" and ranks.reporting:
            raise RuntimeError(
                'FSDP2 is not supported with rows="sharded" and a `report`, which needs the '
                "Gramian. Leave out the `report`."
            )
        with ranks.together():
            if combine and self._model.has_unreduced_gradients():
                raise RuntimeError(
                    "FSDP2 holds gradients of an earlier backward that it has not reduced, and "
                    "they would miss this step. Keep `set_requires_gradient_sync` on for that."
                )
        with self._model.set_aside(), differentiating(self._request), self._in_step():
            if ranks.mode == "shared":
                shard, reached = self._shard_of_rows(objectives)
                with plain_modes(shard.inputs):
                    update = aggregate_apart(ranks, shard, None, aggregator, scale, combine=combine)
                del shard
            else:
                update, reached = self._by_norms(objectives, aggregator, scale, combine)
            if not combine:  # The trainer's pass is still to come.
                with ranks.together():
                    self._gather_held()
        pairs = zip(self.parameters, update.gradients, strict=False)
        gradients = [_like(parameter, local) for parameter, local in pairs]
        if self._request.all_parameters and combine:
            # As on one process, the default inputs are those that the losses use.
            self.parameters = [self.parameters[at] for at in sorted(reached)]
            gradients = [gradients[at] for at in sorted(reached)]
        return update._replace(gradients=gradients)

    def reaching_alike(self, loss: Tensor) -> Tensor:
        """Return `loss`, such that its backward gives the same parameters a gradient on all ranks.

        FSDP2 reduces whichever have one in a single buffer, and would add one head to another.
        """
        model, here = self._model, set(map(id, self._request.graph.leaves()))
        tensors = [tensor for group in model.groups for _, tensor in model.parameters(group)]
        anywhere = self._ranks.any([id(tensor) in here for tensor in tensors])
        missing = [tensor for tensor in compress(tensors, anywhere) if id(tensor) not in here]
        joined: Tensor = _WithZeros.apply(loss, *missing) if missing else loss  # type: ignore[no-untyped-call]
        return joined

    def _locals(self) -> list[Tensor]:
        return [_local(parameter) for parameter in self.parameters]

    def _shard_of_rows(self, objectives: Objectives) -> tuple[Jacobian, set[int]]:
        ranks, layout = self._ranks, self._ranks.layout
        with ranks.together():
            shards, m = self._locals(), layout.m
            require_room(m, shards, "This rank's shard of the Jacobian", "Use fewer objectives.")
            stacked = [shard.new_zeros(m, *shard.shape) for shard in shards]
        own, reached = {row: at for at, row in enumerate(ranks.holding.places)}, set[int]()
        for row, share in enumerate(layout.shares.tolist()):
            weights = torch.zeros(objectives.count, dtype=torch.float64, device="cpu")
            if row in own:
                weights[own[row]] = share * ranks.size
            # If some ranks lack this objective, all run their whole graphs, to stay in step.
            found = self._pass(objectives, weights, whole=share != 1 / ranks.size)
            for at, gradient in found.items():
                stacked[at][row] = gradient
            reached.update(found)
            del found
        blocks: dict[int, Rows] = {at: DenseRows(x) for at, x in enumerate(stacked) if x.numel()}
        return Jacobian(m, shards, blocks), reached

    def _by_norms(
        self, objectives: Objectives, aggregator: AnyAggregator, scale: float, combine: bool
    ) -> tuple[Update, set[int]]:
        ranks, places = self._ranks, self._ranks.holding.places
        device = self.gathered[0].device
        squares = torch.zeros(ranks.layout.m, dtype=torch.float64, device=device)
        for row in range(max(len(holding.places) for holding in ranks.layout.holdings)):
            self._squares = squares[places[row]] if row < len(places) else squares.new_zeros(())
            unit = torch.arange(objectives.count, device="cpu") == row
            self._pass(objectives, unit.double(), whole=True)
        self._squares = None
        dist.all_reduce(squares, group=ranks.group)
        with plain_modes([squares]):
            weights = weigh(ranks, aggregator, squares / scale**2)
        if not combine:
            return Update([], weights, None), set()
        found = self._pass(
            objectives, ranks.holding.weights(weights).cpu() * ranks.size, whole=True
        )
        with ranks.together():
            shards = enumerate(self._locals())
            gradients = [found[at] if at in found else torch.zeros_like(x) for at, x in shards]
        return Update(gradients, weights, None), set(found)

    def _pass(self, objectives: Objectives, weights: Tensor, *, whole: bool) -> dict[int, Tensor]:
        """Back-propagate a weighted sum, and return the shards that it gave, by position."""
        with self._ranks.together():
            self._gather_held()
            parts = weights.split([output.numel() for output in objectives.outputs])
            starts = [
                (output, part.to(output).view(output.shape))
                for output, part in zip(objectives.outputs, parts, strict=True)
                if whole or part.any()
            ]
            outputs, seeds = zip(*starts, strict=True)
            torch.autograd.backward(outputs, seeds, retain_graph=True, inputs=self.gathered)
            if self._model.has_unreduced_gradients():
                raise RuntimeError(
                    "FSDP2 is not supported with an objective that uses parameters outside their "
                    "module's forward, as it does not reduce those gradients. Move that use inside."
                )
        found = {}
        for at, parameter in enumerate(self.parameters):
            if parameter.grad is not None:
                found[at], parameter.grad = _local(parameter.grad), None
        return found

    def _gather_held(self) -> None:
        """Gather what forward left gathered: the losses may have used it outside the model."""
        for group in self._held:
            self._model.gather(group)

    @contextlib.contextmanager
    def _in_step(self) -> Iterator[None]:
        """Have the ranks meet before each of FSDP2's collectives.

        A rank that has failed, or whose graph differs, is then noticed, and not waited for.
        """
        model, ranks, wanted = self._model, self._ranks, set(map(id, self.gathered))
        numbers = {id(group): number for number, group in enumerate(model.groups)}

        def before_gathering(group: Any) -> None:
            ranks.meet(1 + 3 * numbers[id(group)])

        def before_reducing(group: Any) -> None:
            tensors = [t for _, t in model.parameters(group) if t is not None and id(t) in wanted]
            if self._squares is not None:
                for tensor in tensors:
                    if (gradient := tensor.grad) is not None and gradient.numel():
                        row = Jacobian(1, [gradient], {0: DenseRows(gradient.to_dense()[None])})
                        self._squares += row.squared_norms()[0]
                    tensor.grad = None
            elif tensors:
                # All ranks must send gradients for the same parameters.
                ranks.meet(2 + 3 * numbers[id(group)])
                used = ranks.any([tensor.grad is not None for tensor in tensors])
                for tensor, is_used in zip(tensors, used, strict=True):
                    if is_used and tensor.grad is None:
                        tensor.grad = torch.zeros_like(tensor, dtype=tensor.grad_dtype)
                ranks.meet(3 + 3 * numbers[id(group)])

        with model.announcing(before_gathering, before_reducing):
            yield


class _WithZeros(torch.autograd.Function):
    """Gives tensors a gradient of zero without reading them: FSDP2 may have freed their memory."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, *tensors: Tensor) -> Tensor:
        ctx.zeros = [tensor.new_zeros(()).expand(tensor.shape) for tensor in tensors]
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return gradient, *ctx.zeros


def _local(tensor: Any) -> Tensor:
    local: Tensor = tensor.detach().to_local()
    return local


def _like(parameter: Any, local: Tensor) -> Tensor:
    from torch.distributed.tensor import DTensor  # Slow to import, and FSDP2 has done so already.

    return DTensor.from_local(
        local,
        parameter.device_mesh,
        parameter.placements,
        shape=parameter.shape,
        stride=parameter.stride(),
    )

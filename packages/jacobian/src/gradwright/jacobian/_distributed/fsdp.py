"""Jacobian descent on a model that `fully_shard` (FSDP2) has spread over the ranks.

FSDP2 gathers each layer's parameters for its backward, and leaves in `.grad` this rank's shard of
the ranks' mean gradient. All ranks run their passes in step.

Where the factors serve on every rank, a first pass reads each layer's rows while the layer is
gathered, trades them and drops them. A second, ordinary pass applies the weights. Otherwise:

- For norms of sharded rows: in pass j each rank differentiates its j-th objective, and measures
  each layer's gradients and drops them before they are averaged. As many passes again apply the
  weights, since nothing has shown that hooks and custom backwards are linear.
- For all else: a pass for each objective gives this rank's columns of its row.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._compute.core import Differentiation, Method
from .._compute.stream import RefutedError
from .._graph.objectives import Objectives
from .._graph.passes import Passes, Request, differentiating
from .._linalg.matrix import Jacobian
from .._linalg.memory import require_room
from .._linalg.rows import DenseRows, Rows
from .._shared import fsdp_private
from .._shared import torch_private as private
from .._shared.undo import Undo
from ..aggregation._apply import AnyAggregator, Needs, Update, discards_rows, needs
from .exchange import Products, Trader, aggregate_apart
from .ranks import Ranks


def shards_of(request: Request, ranks: Ranks | None) -> "Shards | None":
    """Return the FSDP2 model behind a graph and its inputs, or None if there is none."""
    graph, inputs = request.graph, request.inputs
    tensors = [*inputs, *graph.leaves()] if fsdp_private.fsdp2_is_in_use() else inputs
    model = fsdp_private.Fsdp2(tensors)
    if not model.groups and not graph.nodes_named(fsdp_private.FSDP2):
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
    asked = known if request.all_parameters else set(map(id, inputs))
    pairs = [p for p in pairs if p[0].requires_grad and not asked.isdisjoint(map(id, p))]
    return Shards(
        model, pairs, request._replace(managed=known | set(map(id, request.others))), ranks
    )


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
        request: Request,
        ranks: Ranks,
    ) -> None:
        self._model, self._ranks = model, ranks
        # A module that has never run has no gathered parameters, and gets no gradient.
        self.parameters = [sharded for sharded, gathered in pairs if gathered is not None]
        self.gathered = [gathered for _, gathered in pairs if gathered is not None]
        if not self.gathered:
            raise ValueError("With FSDP2, `inputs` must hold a parameter that has been used.")
        self._request = request._replace(inputs=self.gathered)
        self.description = f"{len(self.gathered)} in {len(model.groups)} groups"
        # While a pass measures rows: what takes the gradients, and what to do before each layer.
        self._take: Callable[[dict[int, Rows]], object] | None = None
        self._at_each_layer: Callable[[], object] | None = None
        self._factor = 1.0  # for this rank's gradients, before they are averaged
        self._held = [group for group in model.groups if model.is_gathered(group)]

    def check(self, aggregator: AnyAggregator) -> None:
        if needs(aggregator) is Needs.MATRIX:
            raise TypeError(
                "With FSDP2, `aggregator` must have `.weights(G)` and no forward hooks, but is "
                f"{aggregator!r}."
            )

    def aggregate(
        self,
        objectives: Objectives,
        aggregator: AnyAggregator,
        scale: float,
        method: Method,
        *,
        combine: bool,
        may_free: bool,
    ) -> Update:
        """Return the update, in DTensors. Every `.grad` stays as it was."""
        ranks, model, request = self._ranks, self._model, self._request
        with ranks.together():
            if combine and model.has_unreduced_gradients():
                raise RuntimeError(
                    "FSDP2 holds gradients of an earlier backward that it has not reduced, and "
                    "they would miss this step. Keep `set_requires_gradient_sync` on for that."
                )
        with model.set_aside(request.others), differentiating(request), self._in_step():
            with ranks.together():
                self._gather_on_demand()
                products = Products(ranks, aggregator, self.gathered[0].device)
            update, is_linear = None, self._by_factors(objectives, method, products)
            if is_linear or self._by_norms(objectives, products):
                update = Update([], *products.weigh(scale))
            # A weighted pass cannot leave out a row that is not finite.
            if update is None or (discards_rows(aggregator) and not _is_finite(update.gramian)):
                update, reached = self._by_rows(objectives, aggregator, scale, combine)
            elif combine:
                update, reached = self._weighted(objectives, update, is_linear, may_free)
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

    def _by_factors(self, objectives: Objectives, method: Method, products: Products) -> bool:
        """Add the rows to `products` in one pass, if that works on every rank."""
        ranks, like = self._ranks, Jacobian(objectives.count, self.gathered, {})
        with ranks.together():
            stream = Differentiation(self._request, objectives, method).first_way()
            if stream is not None:
                stream.needs_linearity = True
            is_usable = stream is not None and not stream.ownership.shared
            # A rank with at most one objective has its row in the gradient of an ordinary pass.
            passes = int(objectives.count < 2 and (ranks.mode == "sharded" or ranks.layout.m > 1))
            if stream is not None and is_usable and not stream.is_refuted_at_once():
                passes = len(stream.ownership.groups)
        counts = set(ranks.gather_json(passes))
        if len(counts) > 1 or 0 in counts:
            return False

        trader, strays = Trader(ranks, like, products), list[object]()

        def add(blocks: dict[int, Rows]) -> None:
            if not products.rows_stay:
                trader.add(blocks)
            elif blocks:
                products.add(Jacobian(like.m, like.inputs, blocks), ranks.holding)

        late = {id(self.gathered[at]) for at in stream.late_inputs()} if stream else set()
        groups = self._model.groups
        stay = ranks.any([any(id(t) in late for _, t in self._model.parameters(g)) for g in groups])
        with Undo() as undo:
            undo.set(self, "_at_each_layer", None if products.rows_stay else trader.trade)
            # In a pass that ends at the sites, a gradient has come by another way than the graph.
            undo.set(self, "_take", strays.extend if stream else add)
            self._model.keep_gathered(list(compress(groups, stay)), undo)
            with ranks.together():
                if stream is None:
                    self._pass(objectives, torch.ones(like.m, dtype=torch.float64, device="cpu"))
                else:
                    self._gather_held()
                    try:
                        stream.run(lambda at, rows: add({at: rows}))
                    except RefutedError as error:
                        strays.append(error)
        if ranks.any([bool(strays)])[0]:
            products.clear()
            return False
        if not products.rows_stay:
            trader.trade(is_done=True)
        return True

    def _by_norms(self, objectives: Objectives, products: Products) -> bool:
        """Add the norms of sharded rows to `products`, a row of each rank in each pass."""
        ranks, holding = self._ranks, self._ranks.holding
        if not products.rows_stay:
            return False

        def take(row: int, blocks: dict[int, Rows]) -> None:
            if blocks and row < objectives.count:
                one = holding._replace(places=holding.places[row : row + 1])
                products.add(Jacobian(1, self.gathered, blocks), one)

        for row, alone in enumerate(self._each_row_alone(objectives)):
            with Undo() as undo, ranks.together():
                undo.set(self, "_take", functools.partial(take, row))
                self._pass(objectives, alone)
        return True

    def _each_row_alone(self, objectives: Objectives) -> Tensor:
        """Return the objectives' weights in each pass, as many as the rank with most rows needs."""
        most = max(len(each.places) for each in self._ranks.layout.holdings)
        return torch.eye(most, objectives.count, dtype=torch.float64, device="cpu")

    def _weighted(
        self, objectives: Objectives, update: Update, is_linear: bool, free: bool
    ) -> tuple[Update, set[int]]:
        """Take the update from ordinary passes. Also return the inputs that they have reached."""
        ranks, count = self._ranks, len(self.parameters)
        assert update.weights is not None
        with ranks.together():
            weights = (ranks.holding.weights(update.weights) * ranks.size).to("cpu", torch.float64)
        # A row that has its own pass is weighted after it, so the user's code sees it as it is.
        if not is_linear:
            passes = [(row, float(row @ weights)) for row in self._each_row_alone(objectives)]
        elif objectives.count == 1:
            passes = [(torch.ones_like(weights), float(weights))]
        else:
            passes = [(weights, 1.0)]
        found: dict[int, Tensor] = {}
        for number, (seed, factor) in enumerate(passes, 1):
            with Undo() as undo, ranks.together():
                undo.set(self, "_factor", factor)
                last = number == len(passes)
                for at, part in self._pass(objectives, seed, last=last, free=free and last).items():
                    term = part if at < count else factor * part
                    found[at] = found[at].add_(term) if at in found else term
        with ranks.together():
            shards = enumerate(self._locals())
            gradients = [found[at] if at in found else torch.zeros_like(x) for at, x in shards]
        others = [(self._request.others[at - count], g) for at, g in found.items() if at >= count]
        reached = set(found).intersection(range(count))
        return update._replace(gradients=gradients, others=others), reached

    def _by_rows(
        self, objectives: Objectives, aggregator: AnyAggregator, scale: float, combine: bool
    ) -> tuple[Update, set[int]]:
        """Aggregate this rank's shard of each row. Also return the inputs that any has reached."""
        ranks, layout, count = self._ranks, self._ranks.layout, len(self.parameters)
        with ranks.together():
            tensors, m = [*self._locals(), *self._request.others], layout.m
            require_room(m, tensors, "This rank's shard of the Jacobian", "Use fewer objectives.")
            stacked = [tensor.new_zeros(m, *tensor.shape) for tensor in tensors]
        own, reached = {row: at for at, row in enumerate(ranks.holding.places)}, set[int]()
        for row, share in enumerate(layout.shares.tolist()):
            with ranks.together():
                weights = torch.zeros(objectives.count, dtype=torch.float64, device="cpu")
                if row in own:
                    weights[own[row]] = 1  # The share comes later: a hook need not be linear.
                # If some ranks lack this objective, all run their whole graphs, to stay in step.
                whole, last = share != 1 / ranks.size, combine and row == m - 1
                for at, gradient in self._pass(objectives, weights, whole=whole, last=last).items():
                    stacked[at][row] = gradient * (share * ranks.size)
                    reached.add(at)
        blocks: dict[int, Rows] = {at: DenseRows(x) for at, x in enumerate(stacked) if x.numel()}
        shard = Jacobian(m, tensors[:count], {at: x for at, x in blocks.items() if at < count})
        # With HSDP several ranks have each shard, and the sum of their Gramians counts it so often.
        scale *= math.sqrt(self._model.replicas())
        update = aggregate_apart(ranks, shard, None, aggregator, scale, combine=combine)
        assert update.weights is not None
        beyond = sorted((blocks.keys() & reached).difference(range(count)))
        others = [(tensors[at], blocks[at].combine(update.weights)) for at in beyond]
        return update._replace(others=others), reached.intersection(range(count))

    def _pass(
        self,
        objectives: Objectives,
        weights: Tensor,
        *,
        whole: bool = True,
        last: bool = False,
        free: bool = False,
    ) -> dict[int, Tensor]:
        """Back-propagate a weighted sum. Return by position the shards, then the `others`'."""
        request, graph = self._request, self._request.graph
        self._gather_held()
        parts = weights.split([output.numel() for output in objectives.outputs])
        seeds = [
            (root, part.to(output).view(output.shape))
            for root, output, part in zip(
                graph.structure.roots, objectives.outputs, parts, strict=True
            )
            if whole or part.any()
        ]
        ends = list(filter(None, map(graph.edge_of, [*self.gathered, *request.others])))
        if ends:
            Passes(request, ends).accumulate(seeds, last=last, free=free)
        if self._model.has_unreduced_gradients():
            raise RuntimeError(
                "FSDP2 is not supported with an objective that uses parameters outside their "
                "module's forward, as it does not reduce those gradients. Move that use inside."
            )
        found = {}
        for at, tensor in enumerate([*self.parameters, *request.others]):
            if (gradient := tensor.grad) is not None:
                found[at] = _local(gradient) if at < len(self.parameters) else gradient.to_dense()
                tensor.grad = None
        return found

    def _gather_on_demand(self) -> None:
        """Gather a layer for any node that needs its weights before FSDP2 would.

        FSDP2 waits for a gradient of the layer's output, which an auxiliary loss goes around.
        """
        graph, model = self._request.graph, self._model
        groups = {
            private.memory_of(gathered): group
            for group in model.groups
            for _, gathered in model.parameters(group)
            if gathered is not None
        }
        for node in graph.structure.order:
            for slot in private.saved_slots(graph.node(node)):
                is_tensor = slot.unpack_hook is None and isinstance(slot.data, Tensor)
                if is_tensor and (group := groups.get(private.memory_of(slot.data))) is not None:
                    graph.before_node[node] = functools.partial(model.enter_backward, group)

    def _gather_held(self) -> None:
        """Gather what forward left gathered: the losses may have used it outside the model."""
        for group in self._held:
            self._model.gather(group)

    @contextlib.contextmanager
    def _in_step(self) -> Iterator[None]:
        """Have the ranks meet before each of FSDP2's collectives.

        A rank that has failed, or whose graph differs, is then noticed, and not waited for.
        """
        model, ranks = self._model, self._ranks
        positions = {id(tensor): at for at, tensor in enumerate(self.gathered)}
        numbers = {id(group): number for number, group in enumerate(model.groups)}

        def entering(group: Any) -> None:
            if self._at_each_layer is not None:
                with private.without_overrides():
                    self._at_each_layer()

        def gathering(group: Any) -> None:
            ranks.meet(1 + 2 * numbers[id(group)])

        def reducing(group: Any) -> None:
            tensors = [
                t for _, t in model.parameters(group) if t is not None and id(t) in positions
            ]
            if self._take is not None:
                blocks: dict[int, Rows] = {}
                for tensor in tensors:
                    if (gradient := tensor.grad) is not None and gradient.numel():
                        blocks[positions[id(tensor)]] = DenseRows(gradient.to_dense()[None])
                    tensor.grad = None
                self._take(blocks)
            elif tensors:
                # All ranks must send gradients for the same parameters.
                ranks.meet(2 + 2 * numbers[id(group)])
                used = ranks.any([tensor.grad is not None for tensor in tensors])
                for tensor in compress(tensors, used):
                    if tensor.grad is None:
                        tensor.grad = torch.zeros_like(tensor, dtype=tensor.grad_dtype)
                    elif self._factor != 1:
                        tensor.grad = tensor.grad * self._factor

        with model.announcing(entering, gathering, reducing):
            yield


def _is_finite(gramian: Tensor | None) -> bool:
    return gramian is None or bool(gramian.diagonal().isfinite().all())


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

"""The stages that every aggregating call goes through, on one process or on several."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._compute.core import Differentiation, Method
from .._compute.features import Features
from .._compute.streamed import StreamedJacobian, finish_as_backward
from .._conflicts import Conflicts
from .._distributed import fsdp
from .._distributed.exchange import aggregate_across, aggregate_apart, check_aggregator
from .._distributed.ranks import Declaration, Ranks, agreement, refuse_collective_backward, together
from .._graph.graph import Graph
from .._graph.objectives import Objectives
from .._graph.passes import Request, differentiating
from .._linalg.matrix import Jacobian
from .._linalg.memory import require_gramian_room, require_room
from .._linalg.precision import at_least_float32, plain_modes
from ..aggregation import Aggregator, ExcessMTL, NormAggregator
from ..aggregation._apply import (
    AnyAggregator,
    Needs,
    Update,
    aggregate,
    discards_rows,
    naming,
    needs,
    works_by_column,
)
from ..aggregation._names import Names
from ..scalarization import Scalarizer
from . import arguments

Report = Callable[[Conflicts], object]
Weights = Tensor | dict[str, Tensor] | None


class Problem(NamedTuple):
    """What is to be differentiated.

    Attributes:
        losses: The objectives that are present, as the caller gave them.
        shards: The FSDP2 model that they come from, if any.
    """

    losses: list[Tensor]
    request: Request
    objectives: Objectives
    method: Method
    shards: fsdp.Shards | None

    @property
    def receivers(self) -> Sequence[Tensor]:
        """The tensors that the optimiser holds."""
        return self.request.inputs if self.shards is None else self.shards.parameters


class Step:
    """One aggregation, in the order of the methods: agreement, then the update, then its report.

    Attributes:
        names: Those of this rank's objectives, and after the agreement those of all ranks'.
    """

    def __init__(
        self, aggregator: AnyAggregator, ranks: Ranks | None, max_memory: float | None = None
    ) -> None:
        self.aggregator, self.ranks, self.max_memory = aggregator, ranks, max_memory
        self.names: Names | None = None
        self._declaration = Declaration()
        self._report: Report | None = None
        self._m, self._scale, self._dtype, self._at_features = 0, 1.0, torch.float32, False

    @contextlib.contextmanager
    def agreement(self) -> Iterator[None]:
        """The context in which arguments are checked and declared."""
        with agreement(self.ranks) as self._declaration:
            if isinstance(self.aggregator, Scalarizer):
                raise TypeError(
                    f"`aggregator` is the scalariser {self.aggregator!r}, which makes one loss: "
                    "write `scalarizer(losses).backward()`. Aggregators are in "
                    "`gradwright.jacobian.aggregation`."
                )
            yield
            self._declaration.names = self.names
        if self.ranks is not None:
            self._m, self.names = self.ranks.layout.m, self.ranks.layout.names
        if not self._m and not isinstance(self.aggregator, NormAggregator):
            raise ValueError(
                "There must be at least one objective to aggregate, but "
                f"{'no rank has any' if self.ranks else 'there are none'}. Skip this step, or use "
                "a norm aggregator such as Mean, which gives zeros."
            )

    def together(self) -> contextlib.AbstractContextManager[None]:
        return together(self.ranks)

    def located(self, tensors: list[Tensor]) -> list[Tensor]:
        if self.ranks is not None:
            self.ranks.locate(tensors)
        return tensors

    def problem(
        self,
        given: arguments.Losses,
        inputs: arguments.Tensors | None,
        method: Method,
        factor: float = 1,
        *,
        as_backward: bool = False,
    ) -> Problem:
        """Check the arguments. The objectives are the losses times `factor`.

        `as_backward` says that by default every leaf gets a gradient, as from `.backward()`.
        """
        asked = None if inputs is None else self.located(arguments.tensor_list(inputs, "inputs"))
        losses, self.names = arguments.named_losses(given, "losses")
        if not any(loss.numel() for loss in self.located(losses)):
            losses = [loss for loss in losses if loss.requires_grad]
        if not losses:
            if asked is None and (self.ranks is not None or self.names is None):
                raise ValueError(
                    "`losses` must hold at least one tensor that requires grad, or else the call "
                    "must pass `inputs`, but it is None."
                )
            losses = [torch.empty(0, requires_grad=True)]
            asked = [nn.Parameter(torch.empty(0))] if asked is None else asked
        arguments.check_options(method)
        arguments.check_max_memory(self.max_memory)
        outputs = arguments.checked_outputs(losses, "losses")
        if factor != 1:
            outputs = [loss.to(at_least_float32(loss.dtype)) * factor for loss in outputs]
        graph = Graph(outputs)
        targets = arguments.parameters_or(asked, graph)
        if self.ranks is not None:
            refuse_collective_backward(graph)
        others = []
        if as_backward and inputs is None:
            others = [leaf for leaf in graph.leaves() if not isinstance(leaf, nn.Parameter)]
        shards = fsdp.shards_of(Request(graph, targets, asked is None, others), self.ranks)
        if shards is not None:
            shards.check(self.aggregator)
            targets = shards.gathered
            self._declaration.settings["the parameters under FSDP2"] = shards.description
        elif self.ranks is not None and asked is None:
            self._declaration.describe_found("inputs", targets, self.names)
        request = Request(graph, targets, inputs is None, others)
        return Problem(losses, request, Objectives(outputs), method, shards)

    def features(self, problem: Problem, at: arguments.Tensors) -> Features:
        if problem.shards is not None:
            raise RuntimeError("`at` is not supported with FSDP2. Leave it out, or use DDP.")
        tensors = arguments.checked_outputs(at, "at", real=False)
        self._at_features = True
        if self.ranks is not None:
            self._declaration.settings["whether `at` is given"] = "it"
            if self.ranks.mode == "sharded" and problem.objectives.count:
                self._declaration.claim(
                    tensors,
                    'With rows="sharded" and `at`, each rank has features of its own, but several '
                    'have equal ones. For tasks on one batch, use rows="shared" and share out the '
                    "samples.",
                )
        return Features(problem.request, problem.objectives, tensors)

    def declare(
        self, m: int, inputs: Sequence[Tensor], loss_scale: float, report: Report | None
    ) -> None:
        """Check an aggregation's arguments, and note what the ranks must share."""
        aggregator, declaration = self.aggregator, self._declaration
        need, self._scale = needs(aggregator), arguments.checked_loss_scale(loss_scale)
        if report is not None and not callable(report):
            raise TypeError(f"`report` must be None or callable, but is {report!r}.")
        self._m, self._report, self._dtype = m, report, Jacobian(m, inputs, {}).dtype
        if m and need is Needs.MATRIX and isinstance(aggregator, nn.Module):
            for module in aggregator.modules():
                if isinstance(module, ExcessMTL):
                    module._follow(None if self._at_features else inputs)
        if self.ranks is not None:
            check_aggregator(aggregator, self.ranks, at_features=self._at_features)
            declaration.m, declaration.reports = m, report is not None
            declaration.describe("inputs", inputs)
            declaration.settings["`aggregator`"] = _description(aggregator)
            shown = "columns" if works_by_column(aggregator) else need.name.lower()
            declaration.settings["what `aggregator` is shown, which hooks change"] = shown
            declaration.settings["`loss_scale`"] = str(self._scale)
            return
        if need is Needs.MATRIX and not self._at_features:
            remedy = "An aggregator that has `.weights(G)` works without forming it."
            require_room(m, inputs, "The dense Jacobian", remedy, copies=2)
        if need is Needs.GRAMIAN or report is not None:
            require_gramian_room(m, torch.float64, inputs[0].device)

    def update(self, problem: Problem, *, combine: bool = True, may_free: bool = False) -> Update:
        """Differentiate and aggregate. Without `combine`, the weights are all that is wanted."""
        request, objectives, aggregator = problem.request, problem.objectives, self.aggregator
        if problem.shards is not None and self._m:
            with naming(aggregator, self.names):
                return problem.shards.aggregate(
                    objectives,
                    aggregator,
                    self._scale,
                    problem.method,
                    combine=combine,
                    may_free=may_free,
                )
        if problem.shards is not None:
            return self.aggregate(Jacobian(0, problem.receivers, {}), combine=combine)

        def overflows() -> bool:
            return not discards_rows(aggregator) and work.overflows(scaled=self._scale != 1)

        with differentiating(request):
            with self.together():
                work = Differentiation(request, objectives, problem.method)
                jacobian: Jacobian | StreamedJacobian
                jacobian = streamed = StreamedJacobian(
                    work,
                    combines=combine,
                    max_memory=self.max_memory,
                    may_free=may_free,
                    overflows=overflows,
                )
                if needs(aggregator) is Needs.MATRIX or not objectives.count:
                    jacobian = streamed.whole()
            update = self.aggregate(jacobian, combine=combine)
            if not combine:
                return update
            with self.together():
                return update._replace(others=finish_as_backward(work, self.own_weights(update)))

    def own_weights(self, update: Update) -> Tensor | None:
        """Return the weights of this rank's objectives in a loss whose mean over ranks is right."""
        if update.weights is None or self.ranks is None:
            return update.weights
        return self.ranks.holding.weights(update.weights) * self.ranks.size

    def update_at(self, problem: Problem, features: Features, *, combine: bool = True) -> Update:
        """As `update`, with respect to the features. The gradients are theirs."""
        with self.together(), differentiating(problem.request):
            jacobian = features.jacobian(problem.method)
        return self.aggregate(jacobian, apart=True, combine=combine)

    def aggregate(
        self, jacobian: Jacobian | StreamedJacobian, *, apart: bool = False, combine: bool = True
    ) -> Update:
        """With `apart`, each rank's Jacobian is with respect to tensors of its own."""
        ranks, aggregator, scale = self.ranks, self.aggregator, self._scale
        if not self._m:
            with self.together():
                none = torch.zeros(0, 0, dtype=torch.float64, device=jacobian.device)
                zeros = [torch.zeros_like(tensor) for tensor in jacobian.inputs if combine]
                return Update(zeros, none.diagonal(), none)
        with plain_modes(jacobian.inputs), naming(aggregator, self.names):
            if ranks is None:
                report = self._report is not None
                return aggregate(jacobian, aggregator, scale, report=report, combine=combine)
            if apart:
                assert isinstance(jacobian, Jacobian)
                holding = ranks.holding
                return aggregate_apart(ranks, jacobian, holding, aggregator, scale, combine=combine)
            return aggregate_across(ranks, jacobian, aggregator, scale, combine=combine)

    def conclude(self, update: Update) -> Weights:
        """Make the report, and return the weights in the form that the losses came in."""
        weights, names, ranks = update.weights, self.names, self.ranks
        if weights is not None:
            weights = weights.to(at_least_float32(self._dtype))
        with together(ranks if ranks is not None and ranks.reporting else None):
            if self._report is not None and update.gramian is not None:
                self._report(Conflicts(update.gramian, weights, names.present if names else None))
        if weights is None or names is None:
            return weights
        found = dict(zip(names.present, weights, strict=True))
        return {
            name: found[name] if name in found else weights.new_zeros(()) for name in names.every
        }


def _description(aggregator: AnyAggregator) -> str:
    """Return the aggregator's name and settings, without what is particular to one process."""
    if isinstance(aggregator, Aggregator):
        return re.sub(r", device='[^']*'| at 0x\w+", "", repr(aggregator))
    return str(getattr(aggregator, "__name__", type(aggregator).__name__))

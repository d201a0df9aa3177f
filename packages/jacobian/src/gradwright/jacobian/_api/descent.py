"""From objectives to one gradient: `aggregate_backward`, `weighted_loss` and `jac_to_grad`."""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import overload

import torch
import torch.distributed as dist
from torch import Tensor

from .._compute.core import Method
from .._compute.features import Features
from .._distributed.exchange import sum_over_ranks
from .._distributed.ranks import RowMode, ranks_of
from .._graph.passes import differentiating
from .._linalg.precision import at_least_float32
from .._shared.undo import interruptible
from ..aggregation._apply import AnyAggregator, Needs, Update, all_or_nothing, discards_rows, needs
from . import arguments
from .accumulate import accumulate_own_grads, check_receivers
from .step import Problem, Report, Step, Weights
from .stored import clear_jacs, stored_jacobian


@overload
def aggregate_backward(
    losses: Mapping[str, Tensor | None],
    aggregator: AnyAggregator,
    *,
    inputs: arguments.Tensors | None = ...,
    at: arguments.Tensors | None = ...,
    retain_graph: bool = ...,
    loss_scale: float = ...,
    group: "dist.ProcessGroup | None" = ...,
    rows: RowMode | None = ...,
    local: bool = ...,
    report: Report | None = ...,
    method: Method = ...,
    max_memory: float | None = ...,
) -> dict[str, Tensor] | None: ...


@overload
def aggregate_backward(
    losses: Sequence[Tensor] | Tensor,
    aggregator: AnyAggregator,
    *,
    inputs: arguments.Tensors | None = ...,
    at: arguments.Tensors | None = ...,
    retain_graph: bool = ...,
    loss_scale: float = ...,
    group: "dist.ProcessGroup | None" = ...,
    rows: RowMode | None = ...,
    local: bool = ...,
    report: Report | None = ...,
    method: Method = ...,
    max_memory: float | None = ...,
) -> Tensor | None: ...


@interruptible
def aggregate_backward(
    losses: arguments.Losses,
    aggregator: AnyAggregator,
    *,
    inputs: arguments.Tensors | None = None,
    at: arguments.Tensors | None = None,
    retain_graph: bool = False,
    loss_scale: float = 1.0,
    group: "dist.ProcessGroup | None" = None,
    rows: RowMode | None = None,
    local: bool = False,
    report: Report | None = None,
    method: Method = "auto",
    max_memory: float | None = None,
) -> Weights:
    """Add `aggregator(J)` to the inputs' `.grad`, where J is the Jacobian of `losses`.

    An aggregator that has `.weights(G)` works without J being formed.

    Args:
        losses: Each element is one objective. In a dict, None is one that is absent from this
            step. If there are none, a norm aggregator gives zeros.
        aggregator: One of `gradwright.jacobian.aggregation`, or any function `[m, n] -> [n]`.
        inputs: Tensors, a dict of them or a module; by default the graph's `nn.Parameter` leaves.
            Frozen ones are skipped. By default the other leaves stay out of J, and get the
            gradient of the weighted losses.
        at: Features that the losses are computed from. J is then with respect to these, and its
            aggregate goes down to the inputs in one pass. Along paths that avoid the features,
            the inputs get the sum of the objectives' gradients.
        retain_graph: Whether to keep the graph's saved tensors for another call.
        loss_scale: What `losses` were multiplied by. The aggregator sees `J / loss_scale`, and
            `.grad` stays scaled.
        group: The ranks over which J is spread. All of them get the same `.grad`, or under FSDP2
            their shards of it.
        rows: Required with `group`. `"shared"`: J is the mean of the ranks' Jacobians.
            `"sharded"`: J is their concatenation.
        local: In a job of several ranks, confirms that this rank aggregates on its own.
        report: Called with the step's `Conflicts`, which take no further backward pass.
        method: `"loop"` forces the reference: one backward pass for each row.
        max_memory: The bytes of rows and factors that may be kept until the weights are known. If
            they do not fit, the update takes a second pass. By default they are kept if that leaves
            the peak near that of `.backward()`.

    Returns:
        The weight of each row of J, or None if the aggregator has no weights. For a dict of
        losses it is a dict with every name, and 0 for the absent.
    """
    step = Step(aggregator, ranks_of(group, rows, local), max_memory)
    with all_or_nothing(aggregator):
        with step.agreement():
            problem = step.problem(losses, inputs, method, as_backward=True)
            _check_receivers(problem.receivers)
            features = None if at is None else step.features(problem, at)
            step.declare(problem.objectives.count, problem.receivers, loss_scale, report)
        if features is None:
            update = step.update(problem, may_free=not retain_graph)
        else:
            update = _at(step, problem, features)
        weights, request = step.conclude(update), problem.request
        pairs = [*zip(problem.receivers, update.gradients, strict=True), *update.others]
        accumulate_own_grads([x for x, _ in pairs], [g for _, g in pairs], request.graph)
    if not retain_graph:
        request.graph.release([*request.inputs, *request.others])
    return weights


def _check_receivers(inputs: Sequence[Tensor]) -> None:
    for at, tensor in enumerate(inputs):
        if not (tensor.is_leaf or tensor.retains_grad):
            raise ValueError(
                f"`inputs[{at}]` must be a leaf, but is computed from other tensors. To aggregate "
                "at features and train what lies below them, pass them as `at`. For a .grad of "
                "their own, call retain_grad()."
            )


def _at(step: Step, problem: Problem, features: Features) -> Update:
    update, ranks = step.update_at(problem, features), step.ranks
    with step.together(), differentiating(problem.request):
        shares = ranks.layout.shares[list(ranks.holding.places)] if ranks else None
        gradients = features.gradients(update.gradients, shares)
    count = len(problem.request.inputs)
    if ranks is not None:
        sum_over_ranks(ranks, gradients[:count])
    size = 1 if ranks is None else ranks.size
    others = [(x, size * g) for x, g in zip(problem.request.others, gradients[count:], strict=True)]
    return update._replace(gradients=gradients[:count], others=others)


@interruptible
def weighted_loss(
    losses: arguments.Losses,
    aggregator: AnyAggregator,
    *,
    inputs: arguments.Tensors | None = None,
    at: arguments.Tensors | None = None,
    group: "dist.ProcessGroup | None" = None,
    rows: RowMode | None = None,
    local: bool = False,
    report: Report | None = None,
    loss_scale: float = 1.0,
    method: Method = "auto",
    max_memory: float | None = None,
) -> Tensor:
    """Return `Σ wᵢ · lossᵢ`, where the constants w are the aggregator's weights for the Gramian.

    Its gradient is the aggregator's update, so any trainer can back-propagate it. No `.grad` is
    written and the graph is kept. With a `group`, the mean of the ranks' results is that sum,
    since DDP and FSDP2 average their gradients.

    The other arguments are those of `aggregate_backward`.

    Args:
        losses: The objectives, not scaled.
        aggregator: It must have `.weights(G)`.
        inputs: The Gramian is with respect to these. Other parameters get the same weighted sum.
        at: Features at which the Gramian is taken instead, with no pass through the trunk.
        loss_scale: The passes that choose the weights run on the losses times this, which keeps
            float16 gradients from underflowing. The result is not scaled.
        max_memory: It has no effect, since each layer's rows are dropped as the pass leaves it.
    """
    step = Step(aggregator, ranks_of(group, rows, local), max_memory)
    with all_or_nothing(aggregator):
        with step.agreement():
            if needs(aggregator) is Needs.MATRIX:
                raise TypeError(
                    "`aggregator` must have `.weights(G)` and no forward hooks for its update to "
                    f"be the gradient of a weighted loss, but is {aggregator!r}. Use "
                    "`aggregate_backward`."
                )
            problem = step.problem(losses, inputs, method, arguments.checked_loss_scale(loss_scale))
            if step.ranks is not None:
                _check_for_ranks(problem)
            features = None if at is None else step.features(problem, at)
            step.declare(problem.objectives.count, problem.receivers, loss_scale, report)
        if features is None:
            update = step.update(problem, combine=False)
        else:
            update = step.update_at(problem, features, combine=False)
        step.conclude(update)
        assert update.weights is not None
        if discards_rows(aggregator) and loss_scale == 1 and update.gramian is not None:
            _check_discarded(update.gramian, update.weights)
    weights, ranks = update.weights.detach(), step.ranks
    if ranks is not None:
        weights = ranks.holding.weights(weights) * ranks.size
    device = problem.losses[0].device if problem.objectives.count else weights.device
    parts = [loss.reshape(-1).to(device, at_least_float32(loss.dtype)) for loss in problem.losses]
    if not problem.objectives.count and ranks is None:  # Every input gets its zeros.
        parts += [tensor.reshape(-1)[:0].abs().to(device) for tensor in problem.receivers]
    values = torch.cat(parts)
    weights = weights.to(values, copy=True)
    total = (values.masked_fill(weights == 0, 0) * weights).sum()
    return total if problem.shards is None else problem.shards.reaching_alike(total)


def _check_for_ranks(problem: Problem) -> None:
    if not all(tensor.is_leaf for tensor in problem.request.inputs):
        raise ValueError(
            "With a `group`, `inputs` must be leaves of which every rank has a copy, but one is "
            "computed from other tensors. Pass each rank's own features as `at`."
        )
    if not problem.objectives.count and all(loss.is_leaf for loss in problem.losses):
        raise ValueError(
            "With a `group`, every rank's backward pass must go through the model, or the others "
            "wait for it, but `losses` holds nothing that the model computed. On a rank with no "
            "objectives, pass an empty slice of the model's output, `output[:0]`."
        )


def _check_discarded(gramian: Tensor, weights: Tensor) -> None:
    if weights.isfinite().all() and not gramian.diagonal().isfinite().all():
        raise RuntimeError(
            "`aggregator` has discarded an objective whose gradient is not finite, which a "
            "weighted loss cannot do: 0 times that gradient is NaN. Use `aggregate_backward`."
        )


@interruptible
def jac_to_grad(
    tensors: arguments.Tensors,
    /,
    aggregator: AnyAggregator,
    *,
    retain_jac: bool = False,
    optimize_gramian_computation: bool = False,
    loss_scale: float = 1.0,
    group: "dist.ProcessGroup | None" = None,
    rows: RowMode | None = None,
    local: bool = False,
    report: Report | None = None,
) -> Weights:
    """Aggregate the `.jac` of `tensors`, and add the result to their `.grad`.

    The other arguments and the result are those of `aggregate_backward`.

    Args:
        tensors: Each has a `.jac`, all with one number of rows unless the rows have names. Frozen
            ones are skipped, and so are the heads that `mtl_backward` has given their `.grad`.
        aggregator: One of `gradwright.jacobian.aggregation`, or any function `[m, n] -> [n]`.
        retain_jac: Whether to keep the `.jac`.
        optimize_gramian_computation: Makes it an error if the aggregator cannot work from the
            Gramian. One that can never has the Jacobians concatenated, whatever this says.
    """
    step = Step(aggregator, ranks_of(group, rows, local))
    with step.agreement():
        given = step.located(arguments.tensor_list(tensors, "tensors"))
        jacobian, step.names = stored_jacobian(given, keep_unused=step.ranks is not None)
        check_receivers(jacobian.inputs, "tensors", "grad")
        step.declare(jacobian.m, jacobian.inputs, loss_scale, report)
        if optimize_gramian_computation and needs(aggregator) is Needs.MATRIX:
            raise ValueError(
                "With `optimize_gramian_computation=True`, `aggregator` must have `.weights(G)` "
                f"and no forward hooks, but is {aggregator!r}."
            )
    with all_or_nothing(aggregator):
        update = step.aggregate(jacobian)
        weights = step.conclude(update)
        used = [at in jacobian.blocks for at in range(len(jacobian.inputs))]
        if step.ranks is not None and step.names is not None:  # as on one process, for absent heads
            used = step.ranks.any(used)
        accumulate_own_grads(
            [*compress(jacobian.inputs, used)], [*compress(update.gradients, used)]
        )
    if not retain_jac:
        clear_jacs(jacobian.inputs)
    return weights

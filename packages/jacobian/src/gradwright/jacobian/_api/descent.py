"""From a Jacobian to `.grad`: `aggregate_backward` and `jac_to_grad`."""

import re
from collections.abc import Callable, Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from .._compute.core import Method, differentiate
from .._conflicts import Conflicts
from .._distributed.exchange import aggregate_across, check_aggregator
from .._distributed.ranks import (
    Declaration,
    Ranks,
    RowMode,
    agreement,
    ranks_of,
    refuse_collective_backward,
    together,
)
from .._graph.passes import differentiating
from .._linalg.matrix import Jacobian
from .._linalg.memory import require_gramian_room, require_room
from .._linalg.precision import at_least_float32, exact_arithmetic
from .._linalg.rows import DenseRows
from ..aggregation import Aggregator
from ..aggregation._apply import (
    AnyAggregator,
    Needs,
    aggregate,
    discards_rows,
    needs,
    works_by_column,
)
from . import arguments
from .accumulate import accumulate_own_grads, check_receivers
from .gramians import problem

Report = Callable[[Conflicts], object]


def aggregate_backward(
    losses: Sequence[Tensor] | Tensor,
    aggregator: AnyAggregator,
    *,
    inputs: Iterable[Tensor] | None = None,
    retain_graph: bool = False,
    loss_scale: float = 1.0,
    group: "dist.ProcessGroup | None" = None,
    rows: RowMode | None = None,
    local: bool = False,
    report: Report | None = None,
    method: Method = "auto",
) -> Tensor | None:
    """Add `aggregator(J)` to the inputs' `.grad`, where J is the Jacobian of `losses`.

    On one process, an aggregator that has `.weights(G)` works without J being formed.

    Args:
        losses: Each element is one objective. With `rows="sharded"` a rank may have none.
        aggregator: One of `gradwright.jacobian.aggregation`, or any function `[m, n] -> [n]`.
        inputs: By default the graph's `nn.Parameter` leaves. Frozen ones are skipped.
        retain_graph: Whether to keep the graph's saved tensors for another call.
        loss_scale: What `losses` were multiplied by. The aggregator sees `J / loss_scale`, and
            `.grad` stays scaled.
        group: The ranks over which J is spread. All of them get the same `.grad`.
        rows: Required with `group`. `"shared"`: J is the mean of the ranks' Jacobians.
            `"sharded"`: J is their concatenation.
        local: In a job of several ranks, confirms that this rank aggregates on its own.
        report: Called with the step's `Conflicts`, which take no further backward pass.
        method: `"loop"` forces the reference: one backward pass for each row.

    Returns:
        The weight of each row of J, or None if the aggregator has no weights.
    """
    ranks = ranks_of(group, rows, local)
    with agreement(ranks) as declaration:
        losses = arguments.tensor_list(losses, "losses")
        if rows == "sharded" and not any(loss.numel() for loss in losses):
            losses = _idle(losses, inputs)
        request, objectives = problem(losses, "losses", inputs, method)
        graph, targets = request.graph, request.inputs
        check_receivers(targets, "inputs", "grad")
        if ranks is not None:
            refuse_collective_backward(graph)
            if inputs is None:
                declaration.describe_found("inputs", targets, graph)
        scale = _declare(
            declaration, ranks, objectives.count, targets, aggregator, loss_scale, report
        )
        with differentiating(request):
            work = differentiate(request, objectives, method)
            if not discards_rows(aggregator) and work.overflows(scaled=scale != 1):
                jacobian = Jacobian.not_finite(objectives.count, targets)
            else:
                jacobian = work.finish()
    weights = _descend(jacobian, aggregator, scale, ranks, report)
    if not retain_graph:
        graph.release(targets)
    return weights


def jac_to_grad(
    tensors: Iterable[Tensor],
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
) -> Tensor | None:
    """Aggregate the `.jac` of `tensors`, and add the result to their `.grad`.

    The other arguments and the result are those of `aggregate_backward`.

    Args:
        tensors: Each has a `.jac`, all with one number of rows. Frozen ones are skipped.
        aggregator: One of `gradwright.jacobian.aggregation`, or any function `[m, n] -> [n]`.
        retain_jac: Whether to keep the `.jac`.
        optimize_gramian_computation: Makes it an error if the aggregator cannot work from the
            Gramian. One that can never has the Jacobians concatenated, whatever this says.
    """
    ranks = ranks_of(group, rows, local)
    with agreement(ranks) as declaration:
        jacobian = _stored_jacobian(arguments.tensor_list(tensors, "tensors"))
        targets = jacobian.inputs
        scale = _declare(declaration, ranks, jacobian.m, targets, aggregator, loss_scale, report)
        if optimize_gramian_computation and needs(aggregator) is Needs.MATRIX:
            raise ValueError(
                "With `optimize_gramian_computation=True`, `aggregator` must have `.weights(G)` "
                f"and no forward hooks, but is {aggregator!r}."
            )
    weights = _descend(jacobian, aggregator, scale, ranks, report)
    if not retain_jac:
        for tensor in targets:
            delattr(tensor, "jac")
    return weights


def _idle(losses: list[Tensor], inputs: Iterable[Tensor] | None) -> list[Tensor]:
    """Return losses to go on with for a rank that has no objectives, and perhaps no graph."""
    if connected := [loss for loss in losses if loss.requires_grad]:
        return connected
    if inputs is None:
        raise ValueError("A rank without losses must pass `inputs`, but it is None.")
    return [torch.empty(0, requires_grad=True)]


def _stored_jacobian(tensors: list[Tensor]) -> Jacobian:
    arguments.refuse_fsdp(None, tensors)
    arguments.refuse_mps(tensors)
    stored: dict[int, Tensor] = {}
    for at, tensor in enumerate(tensors):
        jac = getattr(tensor, "jac", None)
        if not tensor.requires_grad:
            continue
        if not isinstance(jac, Tensor):
            raise ValueError(
                f"`tensors[{at}]` must have a .jac, but has none. Call `backward` or "
                "`mtl_backward` first, and list it in their inputs if the losses may not use it."
            )
        if jac.ndim == 0 or jac.shape[1:] != tensor.shape:
            raise ValueError(
                f"Each row of `tensors[{at}].jac` must have shape {tuple(tensor.shape)}, but the "
                f".jac has shape {tuple(jac.shape)}."
            )
        stored[id(tensor)] = jac.detach().to_dense()
    if not (targets := arguments.trainable(tensors, "tensors")):
        raise ValueError("`tensors` must hold a tensor that requires grad, but is empty or frozen.")
    check_receivers(targets, "tensors", "grad")
    jacobians = list(stored.values())
    arguments.check_same_rows(jacobians, "tensors")
    return Jacobian(len(jacobians[0]), targets, dict(enumerate(map(DenseRows, jacobians))))


def _declare(
    declaration: Declaration,
    ranks: Ranks | None,
    m: int,
    inputs: Sequence[Tensor],
    aggregator: AnyAggregator,
    loss_scale: float,
    report: Report | None,
) -> float:
    """Check an aggregation's arguments, note what the ranks must share, and return the scale."""
    need, scale = needs(aggregator), arguments.checked_loss_scale(loss_scale)
    if report is not None and not callable(report):
        raise TypeError(f"`report` must be None or callable, but is {report!r}.")
    if not m and (ranks is None or ranks.mode == "shared"):
        raise ValueError("There must be at least one objective to aggregate, but there are none.")
    if ranks is not None:
        check_aggregator(aggregator, ranks)
        declaration.m = m
        declaration.describe("inputs", inputs)
        declaration.settings["`aggregator`"] = _description(aggregator)
        shown = "columns" if works_by_column(aggregator) else need.name.lower()
        declaration.settings["what `aggregator` is shown, which hooks change"] = shown
        declaration.settings["`loss_scale`"] = str(scale)
        declaration.reports = report is not None
    elif need is Needs.MATRIX:
        remedy = "An aggregator that has `.weights(G)` works without forming it."
        require_room(m, inputs, "The dense Jacobian", remedy, copies=2)
    if ranks is None and (need is Needs.GRAMIAN or report is not None):
        require_gramian_room(m, torch.float64, inputs[0].device)
    return scale


def _description(aggregator: AnyAggregator) -> str:
    """Return the aggregator's name and settings, without what is particular to one process."""
    if isinstance(aggregator, Aggregator):
        return re.sub(r", device='[^']*'| at 0x\w+", "", repr(aggregator))
    return str(getattr(aggregator, "__name__", type(aggregator).__name__))


def _descend(
    jacobian: Jacobian,
    aggregator: AnyAggregator,
    scale: float,
    ranks: Ranks | None,
    report: Report | None,
) -> Tensor | None:
    with exact_arithmetic(jacobian.inputs):
        if ranks is None:
            update = aggregate(jacobian, aggregator, scale, report=report is not None)
        else:
            update = aggregate_across(ranks, jacobian, aggregator, scale)
    weights = update.weights
    if weights is not None:
        weights = weights.to(at_least_float32(jacobian.dtype))
    with together(ranks if ranks is not None and ranks.reporting else None):
        if report is not None and update.gramian is not None:
            report(Conflicts(update.gramian, weights))
    accumulate_own_grads(jacobian.inputs, update.gradients)
    return weights

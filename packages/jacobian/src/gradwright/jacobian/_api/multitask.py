"""`mtl_backward`: gradients for each task's head, and a Jacobian for the trunk."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._compute.core import Method
from .._compute.features import behind_ddp
from .._distributed.exchange import sum_over_ranks
from .._distributed.ranks import RowMode, agreement, ranks_of, refuse_collective_backward, together
from .._graph.graph import Graph
from .._graph.objectives import Objectives
from .._graph.passes import Passes, Request, differentiating
from .._graph.structure import Edge
from .._linalg.products import all_finite
from .._shared.undo import interruptible
from ..aggregation._names import Names
from . import arguments
from .accumulate import accumulate_own_grads, check_receivers
from .jacobians import dense_jacobians
from .stored import add_jacs, check_jac_receivers

T = TypeVar("T")
Entries = Iterable[T] | Mapping[str, T]

_EQUAL_HEADS = (
    'With rows="sharded" a task\'s parameters belong to its rank, but several ranks have equal '
    "ones. List copies that must stay equal in `replicated_params`, or pass `replicated_params=()` "
    "if they are equal by coincidence."
)


@interruptible
def mtl_backward(
    tensors: arguments.Losses,
    /,
    features: arguments.Tensors,
    *,
    grad_tensors: Entries[Tensor] | None = None,
    tasks_params: Entries[arguments.Tensors] | None = None,
    shared_params: arguments.Tensors | None = None,
    retain_graph: bool = False,
    parallel_chunk_size: int | None = None,
    group: "dist.ProcessGroup | None" = None,
    rows: RowMode | None = None,
    local: bool = False,
    replicated_params: arguments.Tensors | None = None,
    method: Method = "auto",
) -> None:
    """Add each task's gradient to its head's `.grad`, and their Jacobian to the trunk's `.jac`.

    Args:
        tensors: One loss for each task, or a dict of them in which None is an absent task. With
            `rows="sharded"` a rank may have none.
        features: What the trunk hands to the heads. It tells the two kinds of parameter apart.
        grad_tensors: A cotangent for each of `tensors`; required unless they are scalars.
        tasks_params: Each task's own parameters, in order or by name. By default the leaves
            between its loss and `features`.
        shared_params: By default the leaves below `features`.
        retain_graph: Whether to keep the graph's saved tensors for another call.
        parallel_chunk_size: How many rows the dense fallback differentiates at once.
        group: The ranks of the job. Each `.jac` keeps this rank's part: pass the same `group` and
            `rows` to `jac_to_grad`.
        rows: With `"shared"`, the heads' gradients are averaged over the ranks. With `"sharded"`,
            each rank has tasks of its own, and their heads' gradients stay on it.
        local: In a job of several ranks, confirms that this rank works on its own.
        replicated_params: With `rows="sharded"`, the head parameters of which every rank keeps a
            copy, in one order. Their gradients are summed over the ranks.
        method: `"loop"` forces the reference: one backward pass for each row.
    """
    ranks = ranks_of(group, rows, local)
    with agreement(ranks) as declaration:
        losses, names = arguments.named_losses(tensors, "tensors")
        if ranks is not None:
            ranks.locate(losses)
        arguments.check_options(method, parallel_chunk_size)
        if replicated_params is not None and rows != "sharded":
            raise ValueError(f'`replicated_params` needs rows="sharded", but rows is {rows!r}.')
        if losses or (names is None and rows != "sharded"):
            arguments.checked_outputs(losses, "tensors", real=grad_tensors is None)
        cotangents = _cotangents(losses, names, grad_tensors)
        graph = Graph(losses)
        shared, heads = _parameters(graph, names, features, shared_params, tasks_params)
        order = sorted(heads, key=str) if names else heads  # Ranks' dicts may differ in order.
        own = arguments.unique(parameter for task in order for parameter in heads[task])
        check_jac_receivers(shared, len(losses), "shared_params", names)
        arguments.refuse_fsdp(graph, [*shared, *own])

        replicated = []
        if ranks is not None:
            ranks.locate(shared)
            refuse_collective_backward(graph)
            declaration.m, declaration.names = len(losses), names
            if ranks.mode == "sharded":
                replicated = arguments.trainable(
                    () if replicated_params is None else replicated_params, "replicated_params"
                )
                check_receivers(replicated, "replicated_params", "grad")
                declaration.describe("replicated_params", replicated)
            else:
                if tasks_params is None:
                    declaration.describe_found("tasks_params", own, names)
                declaration.describe("tasks_params", own)

        tasks: Sequence[object] = names.present if names else range(len(losses))
        used = {id(parameter) for task in tasks for parameter in heads[task]}
        if rows == "sharded" and replicated_params is None:
            declaration.claim(
                [parameter for parameter in own if id(parameter) in used], _EQUAL_HEADS
            )

    shares = [1.0] * len(losses)
    if ranks is not None:
        shares = ranks.layout.shares[list(ranks.holding.places)].tolist()
    if ranks is not None and ranks.mode == "shared" and own:
        flags = ranks.any([id(parameter) in used for parameter in own])
        used = {id(parameter) for parameter, flag in zip(own, flags, strict=True) if flag}
    with together(ranks):
        receivers = arguments.unique([*(p for p in own if id(p) in used), *replicated])
        gradients = {id(parameter): torch.zeros_like(parameter) for parameter in receivers}
        request = Request(graph, [*shared, *own], shared_params is None or tasks_params is None)
        seeds = zip(graph.structure.roots, cotangents, strict=True)
        with differentiating(request):
            for task, seed, share in zip(tasks, seeds, shares, strict=True):
                _add_gradients(request, seed, share, heads[task], gradients)
        if losses:
            objectives = (
                Objectives(losses) if grad_tensors is None else _one_row_each(losses, cotangents)
            )
            jacobians = dense_jacobians(
                request._replace(inputs=shared), objectives, method, parallel_chunk_size
            )
        else:
            jacobians = [parameter.new_zeros(0, *parameter.shape) for parameter in shared]
        if rows == "sharded":
            _share_overflow(list(gradients.values()), jacobians)
        elif ranks is not None and (ranks.layout.shares != 1 / ranks.size).any():
            # Who has a task can change with each micro-batch, so `jac_to_grad` cannot know its
            # share. Every rank gets a row for it, such that their plain mean is right.
            names, holding = ranks.layout.names, ranks.holding
            jacobians = [holding.spread(jacobian).mul_(ranks.size) for jacobian in jacobians]

    if ranks is not None:
        exchanged = receivers if rows == "shared" else replicated
        sum_over_ranks(ranks, [gradients[id(parameter)] for parameter in exchanged])
    accumulate_own_grads(receivers, list(gradients.values()), graph)
    add_jacs(shared, jacobians, names, heads=[*own, *replicated])
    if not retain_graph:
        graph.release([*shared, *own])


def _add_gradients(
    request: Request,
    seed: tuple[Edge, Tensor],
    share: float,
    head: list[Tensor],
    totals: dict[int, Tensor],
) -> None:
    used = {id(p): edge for p in head if (edge := request.graph.edge_of(p)) is not None}
    if used:
        found = Passes(request, list(used.values())).run([seed])
        for key, gradient in zip(used, found, strict=True):
            if gradient is not None:
                totals[key].add_(gradient, alpha=share)


def _share_overflow(gradients: list[Tensor], jacobians: list[Tensor]) -> None:
    """Pass an overflow in this rank's heads on to the trunk, where every rank will see it.

    Otherwise this rank's GradScaler alone would skip the step.
    """
    if not all_finite(gradients) and all_finite(jacobians):
        for jacobian in jacobians:
            jacobian.fill_(torch.nan)


def _cotangents(
    losses: list[Tensor], names: Names | None, grad_tensors: Entries[Tensor] | None
) -> list[Tensor]:
    if grad_tensors is not None:
        if names is not None:
            given = _by_task(grad_tensors, "grad_tensors", names, len(losses))
            grad_tensors = [given[task] for task in names.present]
        return arguments.checked_cotangents(
            grad_tensors, "grad_tensors", losses, "tensors", batched=False
        )
    for at, loss in enumerate(losses):
        if loss.ndim > 0 and names is None:
            raise ValueError(
                f"Without `grad_tensors`, `tensors[{at}]` must be a scalar, but has shape "
                f"{tuple(loss.shape)}. Pass a list with one loss for each task."
            )
    return [torch.ones_like(loss) for loss in losses]


def _one_row_each(losses: list[Tensor], cotangents: list[Tensor]) -> Objectives:
    rows = [cotangent.new_zeros(len(losses), *cotangent.shape) for cotangent in cotangents]
    for at, cotangent in enumerate(cotangents):
        rows[at][at] = cotangent
    return Objectives(losses, rows)


def _parameters(
    graph: Graph,
    names: Names | None,
    features: arguments.Tensors,
    shared_params: arguments.Tensors | None,
    tasks_params: Entries[arguments.Tensors] | None,
) -> tuple[list[Tensor], dict[object, list[Tensor]]]:
    """Return the trunk's parameters and each head's."""
    boundary = arguments.checked_outputs(features, "features", real=False)
    roots, edges = graph.structure.roots, list(filter(None, map(graph.edge_of, boundary)))
    if shared_params is None:
        trunk = graph if len(edges) == len(boundary) else Graph(boundary)
        shared = trunk.leaves(behind_ddp(trunk, filter(None, map(trunk.edge_of, boundary))))
    else:
        shared = arguments.trainable(shared_params, "shared_params")
    if roots and not edges:
        raise ValueError("`tensors` must be computed from `features`, but depend on none of them.")

    heads: dict[object, list[Tensor]] = {}
    if tasks_params is None:
        stop = {*edges, *behind_ddp(graph, edges)}
        tasks = names.present if names else range(len(roots))
        for task, root in zip(tasks, roots, strict=True):
            heads[task] = graph.leaves([root], stop)
    else:
        for key, given in _by_task(tasks_params, "tasks_params", names, len(roots)).items():
            heads[key] = arguments.trainable(given, f"tasks_params[{key!r}]")
    in_trunk = set(map(id, shared))
    for at, head in heads.items():
        check_receivers(head, f"tasks_params[{at!r}]", "grad")
        if both := [parameter for parameter in head if id(parameter) in in_trunk]:
            raise ValueError(
                f"`tasks_params[{at!r}]` must have no tensor in common with `shared_params`, but "
                f"both hold one of shape {tuple(both[0].shape)}. If the trunk reaches this task "
                "other than through `features`, add that tensor to `features`. If one compiled "
                "region holds both trunk and head, pass `shared_params` and `tasks_params`."
            )
    return shared, heads


def _by_task(entries: Entries[T], name: str, names: Names | None, count: int) -> dict[object, T]:
    """Return each task's entry, by name or position. Absent tasks need not have one."""
    if isinstance(entries, Mapping | nn.ModuleDict):
        if names is None:
            raise TypeError(f"`{name}` goes by name, so `tensors` must be a dict too, but is not.")
        if missing := [task for task in names.present if task not in entries]:
            raise ValueError(f"`{name}` must have an entry for the task {missing[0]!r}.")
        return {task: entries[task] for task in names.every if task in entries}
    tasks, values = names.every if names else range(count), list(entries)
    if len(values) != len(tasks):
        raise ValueError(
            f"`{name}` must have one entry for each of the {len(tasks)} `tensors`, but has "
            f"{len(values)}."
        )
    return dict(zip(tasks, values, strict=True))

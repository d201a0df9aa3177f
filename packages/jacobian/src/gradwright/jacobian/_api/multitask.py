"""`mtl_backward`: gradients for each task's head, and a Jacobian for the trunk."""

from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _torch_private as private
from .._compute.core import Method
from .._distributed.exchange import reduce_gradients
from .._distributed.ranks import RowMode, agreement, checksum, ranks_of, refuse_collective_backward
from .._graph.graph import Graph
from .._graph.objectives import Objectives
from .._graph.passes import Passes, Request, differentiating
from .._graph.structure import Edge
from .._linalg.products import all_finite
from . import arguments
from .accumulate import accumulate_jacs, accumulate_own_grads, check_receivers
from .jacobians import check_jac_receivers, dense_jacobians


def mtl_backward(
    tensors: Sequence[Tensor],
    /,
    features: Sequence[Tensor] | Tensor,
    *,
    grad_tensors: Sequence[Tensor] | None = None,
    tasks_params: Sequence[Iterable[Tensor]] | None = None,
    shared_params: Iterable[Tensor] | None = None,
    retain_graph: bool = False,
    parallel_chunk_size: int | None = None,
    group: "dist.ProcessGroup | None" = None,
    rows: RowMode | None = None,
    local: bool = False,
    replicated_params: Iterable[Tensor] | None = None,
    method: Method = "auto",
) -> None:
    """Add each task's gradient to its head's `.grad`, and their Jacobian to the trunk's `.jac`.

    Args:
        tensors: One loss for each task. With `rows="sharded"` a rank may have none.
        features: What the trunk hands to the heads. It tells the two kinds of parameter apart.
        grad_tensors: A cotangent for each of `tensors`; required unless they are scalars.
        tasks_params: Each task's own parameters. By default the leaves between its loss and
            `features`.
        shared_params: By default the leaves below `features`.
        retain_graph: Whether to keep the graph's saved tensors for another call.
        parallel_chunk_size: How many rows the dense fallback differentiates at once.
        group: The ranks of the job. Each `.jac` keeps this rank's rows: pass the same `group` and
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
        arguments.check_options(method, parallel_chunk_size)
        if replicated_params is not None and rows != "sharded":
            raise ValueError(f'`replicated_params` needs rows="sharded", but rows is {rows!r}.')
        losses = arguments.tensor_list(tensors, "tensors")
        if losses or rows != "sharded":
            arguments.checked_outputs(losses, "tensors", real=grad_tensors is None)
        cotangents = _cotangents(losses, grad_tensors)
        graph = Graph(losses)
        shared, heads = _parameters(graph, features, shared_params, tasks_params)
        own = arguments.unique(parameter for head in heads for parameter in head)
        check_jac_receivers(shared, len(losses), "shared_params")
        arguments.refuse_fsdp(graph, [*shared, *own])

        exchanged = [] if ranks is None else own
        if ranks is not None:
            refuse_collective_backward(graph)
            declaration.m = len(losses)
            if ranks.mode == "sharded":
                exchanged = arguments.trainable(
                    () if replicated_params is None else replicated_params, "replicated_params"
                )
                check_receivers(exchanged, "replicated_params", "grad")
                if replicated_params is None:  # constant initial values are equal by coincidence
                    varied = (p for p in own if p.numel() and (p != p.flatten()[0]).any())
                    declaration.heads = set(map(checksum, varied))
                declaration.describe("replicated_params", exchanged)
            else:
                if tasks_params is None:
                    declaration.describe_found("tasks_params", own, graph)
                declaration.describe("tasks_params", own)

        receivers = arguments.unique([*own, *exchanged])
        gradients = {id(parameter): torch.zeros_like(parameter) for parameter in receivers}
        request = Request(graph, [*shared, *own], shared_params is None or tasks_params is None)
        with differentiating(request):
            for root, cotangent, head in zip(graph.structure.roots, cotangents, heads, strict=True):
                _add_gradients(request, (root, cotangent), head, gradients)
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

    if ranks is not None:
        reduce_gradients(ranks, [gradients[id(parameter)] for parameter in exchanged])
    accumulate_own_grads(receivers, list(gradients.values()))
    accumulate_jacs(shared, jacobians)
    if not retain_graph:
        graph.release([*shared, *own])


def _add_gradients(
    request: Request, seed: tuple[Edge, Tensor], head: list[Tensor], totals: dict[int, Tensor]
) -> None:
    used = {id(p): edge for p in head if (edge := request.graph.edge_of(p)) is not None}
    if used:
        found = Passes(request, list(used.values())).run([seed])
        for key, gradient in zip(used, found, strict=True):
            if gradient is not None:
                totals[key] += gradient


def _share_overflow(gradients: list[Tensor], jacobians: list[Tensor]) -> None:
    """Pass an overflow in this rank's heads on to the trunk, where every rank will see it.

    Otherwise this rank's GradScaler alone would skip the step.
    """
    if not all_finite(gradients) and all_finite(jacobians):
        for jacobian in jacobians:
            jacobian.fill_(torch.nan)


def _cotangents(losses: list[Tensor], grad_tensors: Sequence[Tensor] | None) -> list[Tensor]:
    if grad_tensors is not None:
        return arguments.checked_cotangents(
            grad_tensors, "grad_tensors", losses, "tensors", batched=False
        )
    for at, loss in enumerate(losses):
        if loss.ndim > 0:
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
    features: arguments.Tensors,
    shared_params: Iterable[Tensor] | None,
    tasks_params: Iterable[Iterable[Tensor]] | None,
) -> tuple[list[Tensor], list[list[Tensor]]]:
    """Return the trunk's parameters and each head's."""
    boundary = arguments.checked_outputs(features, "features", real=False)
    roots, edges = graph.structure.roots, list(filter(None, map(graph.edge_of, boundary)))
    if shared_params is None:
        trunk = graph if len(edges) == len(boundary) else Graph(boundary)
        shared = trunk.leaves(_behind_ddp(trunk, filter(None, map(trunk.edge_of, boundary))))
    else:
        shared = arguments.trainable(shared_params, "shared_params")
    if roots and not edges:
        raise ValueError("`tensors` must be computed from `features`, but depend on none of them.")

    if tasks_params is None:
        stop = {*edges, *_behind_ddp(graph, edges)}
        heads = [graph.leaves([root], stop) for root in roots]
    else:
        heads = [arguments.trainable(h, f"tasks_params[{at}]") for at, h in enumerate(tasks_params)]
    if len(heads) != len(roots):
        raise ValueError(
            f"`tasks_params` must have one entry for each of the {len(roots)} `tensors`, but "
            f"has {len(heads)}."
        )
    in_trunk = set(map(id, shared))
    for at, head in enumerate(heads):
        check_receivers(head, f"tasks_params[{at}]", "grad")
        if both := [parameter for parameter in head if id(parameter) in in_trunk]:
            raise ValueError(
                f"`tasks_params[{at}]` must have no tensor in common with `shared_params`, but "
                f"both hold one of shape {tuple(both[0].shape)}. If the trunk reaches this task "
                "other than through `features`, add that tensor to `features`. If one compiled "
                "region holds both trunk and head, pass `shared_params` and `tasks_params`."
            )
    return shared, heads


def _behind_ddp(graph: Graph, edges: Iterable[Edge]) -> list[Edge]:
    """Return what the model computed, if DDP has passed all of its outputs through one node."""
    structure, sources = graph.structure, list[Edge | None]()
    for node, output in edges:
        if structure.names[node] != private.DDP_SINK:
            sources.append((node, output))
        elif len(structure.inputs[node]) == structure.output_count(node):
            sources.append(structure.inputs[node][output])
        else:
            raise ValueError(
                "DDP hides where `features` come from, since the model also returns values that "
                "are not tensors. Return tensors only, or pass `shared_params` and `tasks_params`."
            )
    return list(filter(None, sources))

"""Dense Jacobians: `backward` and `jac`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._compute.core import Differentiation, Method
from .._compute.differentiable import differentiable_rows
from .._graph.graph import Graph
from .._graph.objectives import Objectives
from .._graph.passes import Request, differentiating
from .._linalg.memory import require_room
from .._shared.undo import interruptible
from . import arguments
from .stored import add_jacs, check_jac_receivers


@interruptible
def backward(
    tensors: arguments.Losses,
    /,
    *,
    jac_tensors: Sequence[Tensor] | Tensor | None = None,
    inputs: arguments.Tensors | None = None,
    retain_graph: bool = False,
    parallel_chunk_size: int | None = None,
    method: Method = "auto",
    create_graph: bool = False,
) -> None:
    """Add the Jacobian of `tensors` to the `.jac` of each input, `[m, *input.shape]`.

    Args:
        tensors: What to differentiate. Each element is one of the m rows, in order. A dict gives
            its rows names, by which later calls add to them; None is absent, and has no row.
        jac_tensors: One `[m, *tensor.shape]` for each tensor, to multiply the Jacobian by from the
            left. Each of their rows is then the cotangent of one objective.
        inputs: By default the leaves of the graph. Frozen ones are skipped; unused ones get zeros.
        retain_graph: Whether to keep the graph's saved tensors for another call.
        parallel_chunk_size: How many rows the dense fallback differentiates at once. By default
            as many as suit the memory.
        method: `"loop"` forces the reference: one backward pass for each row.
        create_graph: Whether the Jacobian can be differentiated. That takes a recorded pass for
            each row, and keeps the graph.
    """
    arguments.check_options(method, parallel_chunk_size)
    losses, names = arguments.named_losses(tensors, "tensors")
    if names and jac_tensors is not None:
        raise ValueError("`jac_tensors` mixes the objectives, so `tensors` must not be a dict.")
    if names and not losses:
        losses, inputs = [torch.empty(0, requires_grad=True)], () if inputs is None else inputs
    objectives = _objectives(losses, "tensors", jac_tensors, "jac_tensors", create_graph)
    graph = Graph(objectives.outputs)
    targets = graph.leaves() if inputs is None else arguments.trainable(inputs, "inputs")
    check_jac_receivers(targets, objectives.count, "inputs", names)
    request = Request(graph, targets, all_parameters=inputs is None)
    found = dense_jacobians(request, objectives, method, parallel_chunk_size, create_graph)
    with torch.set_grad_enabled(create_graph or torch.is_grad_enabled()):
        add_jacs(targets, found, names)
    if not (retain_graph or create_graph):
        graph.release(targets)


@interruptible
def jac(
    outputs: Sequence[Tensor] | Tensor,
    inputs: arguments.Tensors,
    *,
    jac_outputs: Sequence[Tensor] | Tensor | None = None,
    retain_graph: bool = False,
    parallel_chunk_size: int | None = None,
    method: Method = "auto",
    create_graph: bool = False,
) -> tuple[Tensor, ...]:
    """Return the Jacobian of `outputs` for each input, `[m, *input.shape]`.

    This is `backward` without the `.jac`, and `jac_outputs` is its `jac_tensors`. Since every input
    gets a result, a frozen one is an error.
    """
    arguments.check_options(method, parallel_chunk_size)
    objectives = _objectives(outputs, "outputs", jac_outputs, "jac_outputs", create_graph)
    asked = arguments.tensor_list(inputs, "inputs")
    for at, tensor in enumerate(asked):
        if not tensor.requires_grad:
            raise arguments.NoGradientError(f"`inputs[{at}]` must require grad, but is frozen.")
    graph, targets = Graph(objectives.outputs), arguments.unique(asked)
    request = Request(graph, targets)
    found = dense_jacobians(request, objectives, method, parallel_chunk_size, create_graph)
    if not (retain_graph or create_graph):
        graph.release(targets)
    by_input = dict(zip(map(id, targets), found, strict=True))
    return tuple(by_input[id(tensor)] for tensor in asked)


def dense_jacobians(
    request: Request,
    objectives: Objectives,
    method: Method,
    chunk_size: int | None,
    create_graph: bool = False,
) -> list[Tensor]:
    if not request.inputs:
        return []
    arguments.refuse_fsdp(request.graph, request.inputs)
    if create_graph:
        with differentiable_rows(request, objectives) as blocks:
            return blocks
    remedy = "`gramian`, `row_norms` and `aggregate_backward` work without forming it."
    require_room(objectives.count, request.inputs, "The dense Jacobian", remedy)
    with differentiating(request):
        return Differentiation(request, objectives, method, chunk_size).jacobian().dense()


def _objectives(
    tensors: arguments.Tensors,
    name: str,
    rows: arguments.Tensors | None,
    rows_name: str,
    create_graph: bool,
) -> Objectives:
    outputs = arguments.checked_outputs(tensors, name, real=rows is None)
    if rows is None:
        return Objectives(outputs)
    given = arguments.tensor_list(rows, rows_name)
    cotangents = arguments.checked_cotangents(given, rows_name, outputs, name, batched=True)
    if create_graph:  # The result then depends on them too.
        cotangents = [original.to(like) for original, like in zip(given, cotangents, strict=True)]
    return Objectives(outputs, cotangents)

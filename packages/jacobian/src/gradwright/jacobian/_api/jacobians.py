"""Dense Jacobians: `backward` and `jac`."""

from collections.abc import Iterable, Sequence

from torch import Tensor

from .._compute.core import Method, differentiate
from .._graph.graph import Graph
from .._graph.objectives import Objectives
from .._graph.passes import Request, differentiating
from .._linalg.memory import require_room
from .._linalg.precision import exact_arithmetic
from . import arguments
from .accumulate import accumulate_jacs, check_receivers, check_rows


def backward(
    tensors: Sequence[Tensor] | Tensor,
    /,
    *,
    jac_tensors: Sequence[Tensor] | Tensor | None = None,
    inputs: Iterable[Tensor] | None = None,
    retain_graph: bool = False,
    parallel_chunk_size: int | None = None,
    method: Method = "auto",
) -> None:
    """Add the Jacobian of `tensors` to the `.jac` of each input, `[m, *input.shape]`.

    Args:
        tensors: What to differentiate. Each element is one of the m rows, in order.
        jac_tensors: One `[m, *tensor.shape]` for each tensor, to multiply the Jacobian by from the
            left. Each of their rows is then the cotangent of one objective.
        inputs: By default the leaves of the graph. Frozen ones are skipped; unused ones get zeros.
        retain_graph: Whether to keep the graph's saved tensors for another call.
        parallel_chunk_size: How many rows the dense fallback differentiates at once. By default
            as many as suit the memory.
        method: `"loop"` forces the reference: one backward pass for each row.
    """
    arguments.check_options(method, parallel_chunk_size)
    objectives = _objectives(tensors, "tensors", jac_tensors, "jac_tensors")
    graph = Graph(objectives.outputs)
    targets = graph.leaves() if inputs is None else arguments.trainable(inputs, "inputs")
    check_jac_receivers(targets, objectives.count, "inputs")
    request = Request(graph, targets, all_parameters=inputs is None)
    accumulate_jacs(targets, dense_jacobians(request, objectives, method, parallel_chunk_size))
    if not retain_graph:
        graph.release(targets)


def jac(
    outputs: Sequence[Tensor] | Tensor,
    inputs: Sequence[Tensor] | Tensor,
    *,
    jac_outputs: Sequence[Tensor] | Tensor | None = None,
    retain_graph: bool = False,
    parallel_chunk_size: int | None = None,
    method: Method = "auto",
) -> tuple[Tensor, ...]:
    """Return the Jacobian of `outputs` for each input, `[m, *input.shape]`.

    This is `backward` without the `.jac`, and `jac_outputs` is its `jac_tensors`. Since every input
    gets a result, a frozen one is an error.
    """
    arguments.check_options(method, parallel_chunk_size)
    objectives = _objectives(outputs, "outputs", jac_outputs, "jac_outputs")
    asked = arguments.tensor_list(inputs, "inputs")
    for at, tensor in enumerate(asked):
        if not tensor.requires_grad:
            raise arguments.NoGradientError(f"`inputs[{at}]` must require grad, but is frozen.")
    graph, targets = Graph(objectives.outputs), arguments.unique(asked)
    found = dense_jacobians(Request(graph, targets), objectives, method, parallel_chunk_size)
    if not retain_graph:
        graph.release(targets)
    by_input = dict(zip(map(id, targets), found, strict=True))
    return tuple(by_input[id(tensor)] for tensor in asked)


def dense_jacobians(
    request: Request, objectives: Objectives, method: Method, chunk_size: int | None
) -> list[Tensor]:
    if not request.inputs:
        return []
    arguments.refuse_fsdp(request.graph, request.inputs)
    remedy = "`gramian`, `row_norms` and `aggregate_backward` work without forming it."
    require_room(objectives.count, request.inputs, "The dense Jacobian", remedy)
    with differentiating(request):
        jacobian = differentiate(request, objectives, method, chunk_size).finish()
    with exact_arithmetic(request.inputs):
        return jacobian.dense()


def check_jac_receivers(tensors: Sequence[Tensor], m: int, name: str) -> None:
    check_receivers(tensors, name, "jac")
    for at, tensor in enumerate(tensors):
        check_rows(tensor, m, f"{name}[{at}]")


def _objectives(
    tensors: arguments.Tensors, name: str, rows: arguments.Tensors | None, rows_name: str
) -> Objectives:
    outputs = arguments.checked_outputs(tensors, name, real=rows is None)
    if rows is None:
        return Objectives(outputs)
    return Objectives(
        outputs, arguments.checked_cotangents(rows, rows_name, outputs, name, batched=True)
    )

"""Inner products of the Jacobian's rows: `gramian` and `row_norms`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._compute.core import Differentiation, Method
from .._compute.differentiable import differentiable_rows
from .._compute.streamed import StreamedJacobian
from .._graph.graph import Graph
from .._graph.objectives import Objectives
from .._graph.passes import Request, differentiating
from .._linalg.matrix import Jacobian
from .._linalg.memory import require_gramian_room
from .._linalg.precision import at_least_float32
from .._linalg.products import as_real_matrix
from .._shared.undo import interruptible
from ..aggregation._base import known_gramians
from . import arguments


@interruptible
def gramian(
    outputs: Sequence[Tensor] | Tensor,
    inputs: arguments.Tensors | None = None,
    *,
    method: Method = "auto",
    create_graph: bool = False,
) -> Tensor:
    """Return `J Jᵀ`, `[m, m]`, without forming J where factors serve. The graph is kept.

    The result has the inputs' dtype, or float32 if that is narrower.

    Args:
        outputs: What to differentiate. Each element is one of the m rows, in order.
        inputs: By default the graph's `nn.Parameter` leaves. Frozen ones are skipped.
        method: `"loop"` forces the reference: one backward pass for each row.
        create_graph: Whether the result can be differentiated. That takes a recorded pass for each
            row, and forms J.
    """
    request, objectives = problem(outputs, "outputs", inputs, method)
    empty = Jacobian(objectives.count, request.inputs, {})
    require_gramian_room(empty.m, dtype := at_least_float32(empty.dtype), empty.device)
    if create_graph:
        with differentiable_rows(request, objectives) as blocks:
            matrix = _side_by_side(blocks, dtype)
            result = matrix @ matrix.T
    else:
        with differentiating(request):
            result = StreamedJacobian(Differentiation(request, objectives, method)).gramian(dtype)
    known_gramians[result] = True
    return result


@interruptible
def row_norms(
    outputs: Sequence[Tensor] | Tensor,
    inputs: arguments.Tensors | None = None,
    *,
    method: Method = "auto",
    create_graph: bool = False,
) -> Tensor:
    """Return the norm of each objective's gradient, `[m]`, in memory linear in m.

    The arguments are those of `gramian`, and the graph is kept. Rows from the dense fallback are
    dropped as soon as they are measured.
    """
    request, objectives = problem(outputs, "outputs", inputs, method)
    if create_graph:
        dtype = at_least_float32(Jacobian(objectives.count, request.inputs, {}).dtype)
        with differentiable_rows(request, objectives) as whole:
            norms: Tensor = torch.linalg.vector_norm(_side_by_side(whole, torch.float64), dim=1)
            return norms.to(dtype)
    with differentiating(request):
        jacobian = StreamedJacobian(Differentiation(request, objectives, method))
        return jacobian.squared_norms().sqrt().to(at_least_float32(jacobian.dtype))


def _side_by_side(blocks: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    return torch.cat([as_real_matrix(block).to(blocks[0].device, dtype) for block in blocks], dim=1)


def problem(
    outputs: arguments.Tensors, name: str, inputs: arguments.Tensors | None, method: Method
) -> tuple[Request, Objectives]:
    """Check the arguments of a function whose inputs default to the graph's parameters."""
    arguments.check_options(method)
    objectives = Objectives(arguments.checked_outputs(outputs, name))
    graph = Graph(objectives.outputs)
    targets = arguments.parameters_or(inputs, graph)
    arguments.refuse_fsdp(graph, targets)
    return Request(graph, targets, all_parameters=inputs is None), objectives

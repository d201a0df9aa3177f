"""Inner products of the Jacobian's rows: `gramian` and `row_norms`."""

from collections.abc import Sequence
from typing import Literal, overload

import torch
from torch import Tensor

from .._compute.core import Differentiation, Method
from .._compute.differentiable import differentiable_rows
from .._compute.streamed import StreamedJacobian, visit_rows
from .._graph.graph import Graph
from .._graph.objectives import Objectives
from .._graph.passes import Request, differentiating
from .._linalg.matrix import Jacobian
from .._linalg.memory import require_bytes, require_gramian_room
from .._linalg.precision import at_least_float32
from .._linalg.products import as_real_matrix
from .._linalg.rows import Rows
from .._shared.undo import interruptible
from ..aggregation._base import known_gramians
from . import arguments


@overload
def gramian(
    outputs: Sequence[Tensor] | Tensor,
    inputs: arguments.Tensors | None = ...,
    *,
    method: Method = ...,
    create_graph: bool = ...,
    per_input: Literal[False] = ...,
) -> Tensor: ...


@overload
def gramian(
    outputs: Sequence[Tensor] | Tensor,
    inputs: arguments.Tensors | None = ...,
    *,
    method: Method = ...,
    create_graph: bool = ...,
    per_input: Literal[True],
) -> list[Tensor]: ...


@interruptible
def gramian(
    outputs: Sequence[Tensor] | Tensor,
    inputs: arguments.Tensors | None = None,
    *,
    method: Method = "auto",
    create_graph: bool = False,
    per_input: bool = False,
) -> Tensor | list[Tensor]:
    """Return `J Jᵀ`, `[m, m]`, without forming J where factors serve. The graph is kept.

    The result has the inputs' dtype, or float32 if that is narrower.

    Args:
        outputs: What to differentiate. Each element is one of the m rows, in order.
        inputs: By default the graph's `nn.Parameter` leaves. Frozen ones are skipped.
        method: `"loop"` forces the reference: one backward pass for each row.
        create_graph: Whether the result can be differentiated. That takes a recorded pass for each
            row, and forms J.
        per_input: Whether to return a list, with the term of each input that is not frozen. That
            takes no further pass.
    """
    request, objectives = problem(outputs, "outputs", inputs, method)
    empty = Jacobian(objectives.count, request.inputs, {})
    require_gramian_room(empty.m, dtype := at_least_float32(empty.dtype), empty.device)
    if per_input:
        require_per_input_room(empty, empty.m)
    if create_graph:
        with differentiable_rows(request, objectives) as blocks:
            results = [matrix @ matrix.T for matrix in _matrices(blocks, dtype, per_input)]
    else:
        with differentiating(request):
            work = Differentiation(request, objectives, method)
            results = (
                _gramians(work, empty) if per_input else [StreamedJacobian(work).gramian(dtype)]
            )
    known_gramians.update(dict.fromkeys(results, True))
    return results if per_input else results[0]


def require_per_input_room(like: Jacobian, columns: int) -> None:
    size = len(like.inputs) * like.m * columns * at_least_float32(like.dtype).itemsize
    what = f"A Gramian for each of {len(like.inputs):,} inputs"
    require_bytes(size, like.device, what, "Use fewer objectives or inputs.")


def _gramians(work: Differentiation, like: Jacobian) -> list[Tensor]:
    found: dict[int, Tensor] = {}
    dtype, m = at_least_float32(like.dtype), like.m

    def visit(at: int, _: slice, rows: Rows) -> None:
        found[at] = Jacobian(m, like.inputs, {at: rows}).gramian(dtype)

    visit_rows(work, visit, found.clear, whole=True)
    zeros = torch.zeros((), dtype=dtype, device=like.device).expand(m, m)
    return [found[at] if at in found else zeros.clone() for at in range(len(like.inputs))]


@overload
def row_norms(
    outputs: Sequence[Tensor] | Tensor,
    inputs: arguments.Tensors | None = ...,
    *,
    method: Method = ...,
    create_graph: bool = ...,
    per_input: Literal[False] = ...,
) -> Tensor: ...


@overload
def row_norms(
    outputs: Sequence[Tensor] | Tensor,
    inputs: arguments.Tensors | None = ...,
    *,
    method: Method = ...,
    create_graph: bool = ...,
    per_input: Literal[True],
) -> list[Tensor]: ...


@interruptible
def row_norms(
    outputs: Sequence[Tensor] | Tensor,
    inputs: arguments.Tensors | None = None,
    *,
    method: Method = "auto",
    create_graph: bool = False,
    per_input: bool = False,
) -> Tensor | list[Tensor]:
    """Return the norm of each objective's gradient, `[m]`, in memory linear in m.

    The arguments are those of `gramian`, and the graph is kept. Rows from the dense fallback are
    dropped as soon as they are measured.
    """
    request, objectives = problem(outputs, "outputs", inputs, method)
    like = Jacobian(objectives.count, request.inputs, {})
    dtype = at_least_float32(like.dtype)
    if create_graph:
        with differentiable_rows(request, objectives) as blocks:
            matrices = _matrices(blocks, torch.float64, per_input)
            norms = [torch.linalg.vector_norm(matrix, dim=1).to(dtype) for matrix in matrices]
    else:
        with differentiating(request):
            work = Differentiation(request, objectives, method)
            squares = (
                _squares(work, like) if per_input else [StreamedJacobian(work).squared_norms()]
            )
            norms = [each.sqrt().to(dtype) for each in squares]
    return norms if per_input else norms[0]


def _squares(work: Differentiation, like: Jacobian) -> list[Tensor]:
    found = torch.zeros(len(like.inputs), like.m, dtype=torch.float64, device=like.device)

    def visit(at: int, chosen: slice, rows: Rows) -> None:
        target = found[at, chosen]
        target += Jacobian(len(target), like.inputs, {at: rows}).squared_norms()

    visit_rows(work, visit, found.zero_)
    return list(found)


def _matrices(blocks: Sequence[Tensor], dtype: torch.dtype, apart: bool) -> list[Tensor]:
    matrices = [as_real_matrix(block).to(blocks[0].device, dtype) for block in blocks]
    return matrices if apart else [torch.cat(matrices, dim=1)]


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

"""Inner products of the Jacobian's rows: `gramian` and `row_norms`."""

from collections.abc import Iterable, Sequence

from torch import Tensor

from .._compute.core import Differentiation, Method, differentiating
from .._graph.graph import Graph
from .._graph.objectives import Objectives
from .._linalg.matrix import Jacobian
from .._linalg.products import at_least_float32
from .._linalg.rows import DenseRows, Rows
from . import arguments


def gramian(
    outputs: Sequence[Tensor] | Tensor,
    inputs: Iterable[Tensor] | None = None,
    *,
    method: Method = "auto",
) -> Tensor:
    """Return `J Jᵀ`, `[m, m]`, without forming J where factors serve. The graph is kept.

    The result has the inputs' dtype, or float32 if that is narrower.

    Args:
        outputs: What to differentiate. Each element is one of the m rows, in order.
        inputs: By default the graph's `nn.Parameter` leaves. Frozen ones are skipped.
        method: `"loop"` forces the reference: one backward pass for each row.
    """
    graph, objectives, targets = problem(outputs, "outputs", inputs, method)
    with differentiating(graph, targets):
        jacobian = Differentiation(graph, objectives, targets, method).finish()
        return jacobian.gramian().to(at_least_float32(jacobian.dtype))


def row_norms(
    outputs: Sequence[Tensor] | Tensor,
    inputs: Iterable[Tensor] | None = None,
    *,
    method: Method = "auto",
) -> Tensor:
    """Return the norm of each objective's gradient, `[m]`, in memory linear in m.

    The arguments are those of `gramian`, and the graph is kept. Rows from the dense fallback are
    dropped as soon as they are measured.
    """
    graph, objectives, targets = problem(outputs, "outputs", inputs, method)
    with differentiating(graph, targets):
        work = Differentiation(graph, objectives, targets, method)
        jacobian = work.fast_part()
        squares = jacobian.squared_norms()
        for rows, parts in work.dense_chunks():
            blocks: dict[int, Rows] = {
                at: DenseRows(part)
                for at, part in zip(work.remaining, parts, strict=True)
                if part is not None
            }
            squares[rows] += Jacobian(rows.stop - rows.start, targets, blocks).squared_norms()
        return squares.sqrt().to(at_least_float32(jacobian.dtype))


def problem(
    outputs: arguments.Tensors, name: str, inputs: arguments.Tensors | None, method: Method
) -> tuple[Graph, Objectives, list[Tensor]]:
    """Check the arguments of a function whose inputs default to the graph's parameters."""
    arguments.check_options(method)
    objectives = Objectives(arguments.checked_outputs(outputs, name))
    graph = Graph(objectives.outputs)
    targets = arguments.parameters_or(inputs, graph)
    arguments.refuse_fsdp(graph, targets)
    return graph, objectives, targets

"""Tell a derivative that vanishes identically from one that is missing by mistake."""

import warnings
from collections.abc import Sequence

from torch import Tensor
from torch.autograd.graph import Node

from .._diagnosis import Reason
from .._diagnosis.structure import diagnose_structure
from .._gradients.constants import is_constant, refuse_lost_graphs
from .._graph import Graph, depends_on, has_graph
from .._shared.graph import edge_of, notes_on, walk

_DERIVATIVE_OF = "gradwright.safe.derivative_of"
_MAY_BE_ZERO = (Reason.NOT_IN_GRAPH, Reason.NO_GRAD, Reason.INFERENCE_MODE)


class DisconnectedGradientWarning(UserWarning):
    """A derivative is zero because the output was computed from other tensors than the input."""


def _differentiated_edges(graph: Graph) -> set[tuple[Node | None, int]]:
    """The edges in the graphs of the tensors that the derivatives in `graph` were taken of."""
    edges: set[tuple[Node | None, int]] = set()
    seen: set[Node] = set()
    nodes = set(graph.nodes)
    while nodes:
        sources = [source for node in nodes for source in notes_on(node).get(_DERIVATIVE_OF, ())]
        nodes = set(walk(sources, stop_at=seen.__contains__))
        seen |= nodes
        edges.update(edge for node in nodes for edge in node.next_functions)
    return edges


def require_dependence(
    y: Tensor, names: Sequence[str], inputs: Sequence[Tensor], strict: bool, stacklevel: int
) -> None:
    """Object unless the first derivative exists. Only after that is "no graph" a proof of zero."""
    if len(inputs) == 1 and depends_on(y, edge_of(inputs[0])):
        return
    graph = Graph([y])
    found = (diagnose_structure(n, x, [y], graph) for n, x in zip(names, inputs, strict=True))
    absent = [(problem, x) for problem, x in zip(found, inputs, strict=True) if problem]
    if not absent:
        return
    earlier = _differentiated_edges(graph)
    problems = [problem for problem, x in absent if edge_of(x) not in earlier]
    disconnected = bool(problems) and len(problems) == len(inputs)
    errors = [p for p in problems if p.reason not in _MAY_BE_ZERO or (strict and disconnected)]
    if errors:
        raise RuntimeError("\n".join(["there is no derivative for", *map(str, errors)]))
    if not has_graph(y):
        refuse_lost_graphs([y])
    elif disconnected and not is_constant(y):
        warnings.warn(
            f"returning zeros; {problems[0]}",
            DisconnectedGradientWarning,
            stacklevel=stacklevel + 1,
        )


def finished(result: Tensor, y: Tensor, x: Tensor, create_graph: bool) -> Tensor:
    """Mark `result` as a derivative of `y`, so that it is no mistake if a variable dropped out."""
    if not create_graph:
        return result.detach()
    if result.grad_fn is None:
        # A graph lets backward() work. A sum of no elements is zero, even if `x` holds NaN.
        result = result + x.flatten()[:0].sum().real
    # The node of a copy owns the graph of `y`, as a custom Function's own node object may not.
    source = y.clone().grad_fn
    if result.grad_fn is not None and source is not None:
        notes_on(result.grad_fn).setdefault(_DERIVATIVE_OF, []).append(source)
    return result

"""Read the autograd graph from Python, for the fallback and for a plan's reports."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from ._shared import graph
from ._shared.torch_private import results_of, sequence_number


def edge_of(tensor: Tensor) -> GradientEdge:
    """Where the gradient of `tensor` arrives; if nowhere, an edge that is in no graph."""
    with graph.recording():
        if tensor.grad_fn is not None:
            return get_gradient_edge(tensor)  # It keeps a custom Function's node alive.
        if edge := graph.edge_of(tensor):
            return GradientEdge(*edge)
        return get_gradient_edge(torch.empty((), dtype=tensor.dtype, requires_grad=True))


def children(node: Node) -> list[Node]:
    return [child for child, _ in node.next_functions if child is not None]


def nodes_between(roots: Sequence[GradientEdge], inputs: Sequence[GradientEdge]) -> list[Node]:
    """The nodes on any path from a root to an input, ends included, newest first."""
    parents: dict[Node, list[Node]] = defaultdict(list)
    reached = dict.fromkeys(graph.walk(root.node for root in roots))
    for node in reached:
        for child in children(node):
            parents[child].append(node)

    # A dict keeps the order of the inputs, whose leaves all have the same sequence number.
    kept = dict.fromkeys(edge.node for edge in inputs if edge.node in reached)
    unvisited = list(kept)
    while unvisited:
        for parent in parents[unvisited.pop()]:
            if parent not in kept:
                kept[parent] = None
                unvisited.append(parent)
    return sorted(kept, key=lambda node: (not node.next_functions, -sequence_number(node)))


def shapes_of(node: Node) -> str:
    """The shapes that the node's forward op returned, such as `[2, 3] [2]`."""
    shapes = [
        "nested" if result.is_nested_tensor else str(list(result.shape))
        for result in results_of(node)
    ]
    return " ".join(shapes if len(shapes) <= 4 else [*shapes[:3], f"and {len(shapes) - 3} more"])

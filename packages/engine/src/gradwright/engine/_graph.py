"""Read the autograd graph from Python, for the fallback and for a plan's reports."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from ._torch_private import forward_results, is_view, sequence_number


def is_in_no_graph(tensor: Tensor) -> bool:
    """A view taken under `no_grad` reports `requires_grad`, yet no gradient can reach it."""
    if not tensor.requires_grad:
        return True
    if tensor.grad_fn is not None or not is_view(tensor):
        return False
    with torch.inference_mode(False), torch.enable_grad():
        node = tensor.view_as(tensor).grad_fn
    return node is None or node.next_functions[0][0] is None


def edge_of(tensor: Tensor) -> GradientEdge:
    """Where the gradient of `tensor` arrives, whatever the grad mode."""
    with torch.inference_mode(False), torch.enable_grad():
        if is_in_no_graph(tensor):
            tensor = torch.empty((), dtype=tensor.dtype, requires_grad=True)
        if tensor.grad_fn is None:
            # get_gradient_edge finds a leaf's node through a view, and sparse tensors have none.
            probe = tensor.view_as(tensor) if tensor.layout == torch.strided else tensor.clone()
            return GradientEdge(probe.grad_fn.next_functions[0][0], 0)  # type: ignore[union-attr,arg-type]
        return get_gradient_edge(tensor)


def children(node: Node) -> list[Node]:
    return [child for child, _ in node.next_functions if child is not None]


def _keep_freeable(nodes: Collection[Node]) -> None:
    """Keep a long graph that Python has walked from overflowing the stack when it is freed.

    From torch 2.13 a node keeps its Python object for life, and such nodes are freed recursively.
    A node's metadata goes after its edges, so a descendant held there ends the recursion.
    """
    if len(nodes) < 2000:
        return
    longest: dict[Node | None, tuple[int, Node]] = {}  # The path to each node since a held one.
    for node in sorted(nodes, key=sequence_number, reverse=True):
        length, start = longest.get(node, (0, node))
        if length == 250:
            metadata: Any = start.metadata
            metadata.setdefault("gradwright.held", set()).add(node)
            length, start = 0, node
        for child, _ in node.next_functions:
            if child not in longest or longest[child][0] <= length:
                longest[child] = (length + 1, start)


def nodes_between(roots: Sequence[GradientEdge], inputs: Sequence[GradientEdge]) -> list[Node]:
    """The nodes on any path from a root to an input, ends included, newest first."""
    parents: dict[Node, list[Node]] = defaultdict(list)
    unvisited = list({root.node for root in roots})
    reached = set(unvisited)
    while unvisited:
        node = unvisited.pop()
        for child in children(node):
            parents[child].append(node)
            if child not in reached:
                reached.add(child)
                unvisited.append(child)
    _keep_freeable(reached)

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
        for result in forward_results(node)
    ]
    return " ".join(shapes if len(shapes) <= 4 else [*shapes[:3], f"and {len(shapes) - 3} more"])

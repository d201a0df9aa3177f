"""The graph below some outputs, and why an output may have none."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from ._arguments import Differentiable
from ._shared.graph import Edge, edge_of, is_custom, walk
from ._shared.torch_private import layers_of

HIDDEN_GRAPH = (
    "a torch.func transform (vmap, jvp, grad) hides the graph from torch.autograd. Use "
    "torch.func.grad, vjp or jacrev inside the transform, or differentiate outside it."
)


def has_graph(output: object) -> bool:
    """Whether a backward pass can start at `output`. `requires_grad` alone does not tell."""
    if not isinstance(output, Tensor):
        return isinstance(output, GradientEdge)
    return output.grad_fn is not None or edge_of(output) is not None


def hides_graph(value: object) -> bool:
    """Whether `value` has a graph underneath a transform's wrapper."""
    return isinstance(value, Tensor) and any(t.requires_grad for t in layers_of(value)[1:])


def mode_without_graph() -> str | None:
    """The name of the mode, if one is in force, that keeps ops from being recorded."""
    if torch.is_inference_mode_enabled():
        return "torch.inference_mode"
    return None if torch.is_grad_enabled() else "torch.no_grad"


def nodes_below(outputs: Iterable[Differentiable], boundary: Collection[Node] = ()) -> list[Node]:
    roots = (y.grad_fn if isinstance(y, Tensor) else y.node for y in outputs)
    return walk(roots, boundary.__contains__ if boundary else None)


def depends_on(output: Tensor, edge: Edge | None) -> bool:
    root = edge_of(output)
    if root is None or edge is None:
        return False
    return root == edge or any(edge in node.next_functions for node in walk([root[0]]))


class Graph:
    """The graph below some outputs and above the nodes of `boundary`, with its edges reversed."""

    def __init__(self, outputs: Sequence[object], boundary: Collection[Node] = ()) -> None:
        edges = (edge_of(output) for output in outputs if isinstance(output, Differentiable))
        self.roots = dict.fromkeys(edge for edge in edges if edge is not None)
        self.nodes = dict.fromkeys(nodes_below([GradientEdge(*e) for e in self.roots], boundary))
        # For each edge, who sends a gradient along it: (sender, index among the sender's edges).
        self.senders: dict[Node, dict[int, list[Edge]]] = defaultdict(lambda: defaultdict(list))
        for node in self.nodes:
            for index, (child, result) in enumerate(node.next_functions):
                if child is not None:
                    self.senders[child][result].append((node, index))

    def __contains__(self, edge: Edge | None) -> bool:
        return edge is not None and (edge in self.roots or bool(self.senders[edge[0]].get(edge[1])))

    @cached_property
    def custom_nodes(self) -> list[Node]:
        return list(filter(is_custom, self.nodes))

    def above(self, edges: Iterable[Edge]) -> dict[Node, list[int]]:
        """The nodes that a gradient passes on its way to `edges`, each with the indices of those
        of its own edges that lead there.
        """
        unvisited = [step for node, result in set(edges) for step in self.senders[node][result]]
        found: dict[Node, list[int]] = {}
        for node, index in unvisited:
            if node not in found:
                found[node] = []
                for steps in self.senders[node].values():
                    unvisited += steps
            found[node].append(index)
        return found

    def below(self, node: Node) -> set[tuple[Node | None, int]]:
        """The edges that a gradient leaving `node` travels along."""
        return {edge for sender in walk([node]) for edge in sender.next_functions}

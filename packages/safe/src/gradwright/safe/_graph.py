"""Walk the autograd graph."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Generator, Iterable, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, Node

from ._arguments import Differentiable
from ._torch_private import sequence_number

# A node, and which of its forward op's results is meant.
Edge = tuple[Node, int]


def recording() -> AbstractContextManager[object]:
    """Let autograd record, whatever mode the caller is in."""
    if torch.is_grad_enabled() and not torch.is_inference_mode_enabled():
        return nullcontext()
    return torch.inference_mode(False)  # This also turns grad mode on.


def notes_on(node: Node) -> Any:
    """The dict that a node keeps for its users."""
    return node.metadata


def edge_of(value: Differentiable) -> Edge | None:
    """Where the gradient of `value` arrives; None if nowhere."""
    if isinstance(value, GradientEdge):
        return value.node, value.output_nr
    if value.grad_fn is not None:
        return value.grad_fn, value.output_nr
    if not value.requires_grad:
        return None
    with recording():  # A leaf's node can only be found from an op that uses it.
        user = (value.view_as(value) if value.layout == torch.strided else value.clone()).grad_fn
    # A view taken under no_grad reports requires_grad, and has no node.
    node = None if user is None else user.next_functions[0][0]
    return None if node is None else (node, 0)


def has_graph(output: object) -> bool:
    """Whether a backward pass can start at `output`. `requires_grad` alone does not tell."""
    if not isinstance(output, Tensor):
        return isinstance(output, GradientEdge)
    return output.grad_fn is not None or edge_of(output) is not None


def keep_freeable(nodes: Collection[Node]) -> None:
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
            notes_on(start).setdefault("gradwright.held", set()).add(node)
            length, start = 0, node
        for child, _ in node.next_functions:
            if child not in longest or longest[child][0] <= length:
                longest[child] = (length + 1, start)


def walk(
    roots: Iterable[Node], stop_at: Callable[[Node], bool] | None = None
) -> Generator[Node, None, None]:
    """Each node that the roots reach, once, leaving out those that `stop_at` accepts.

    Close the walk if you leave it early: closed by the collector, it would swallow a Ctrl-C.
    """
    unvisited = list(dict.fromkeys(roots))
    seen = set(unvisited)
    try:
        while unvisited:
            node = unvisited.pop()
            if stop_at is not None and stop_at(node):
                continue
            yield node
            for child, _ in node.next_functions:
                if child is not None and child not in seen:
                    seen.add(child)
                    unvisited.append(child)
    finally:
        keep_freeable(seen)


def nodes_below(outputs: Iterable[Differentiable]) -> list[Node]:
    roots = (y.grad_fn if isinstance(y, Tensor) else y.node for y in outputs)
    return list(walk(root for root in roots if root is not None))


def is_custom(node: Node) -> bool:
    """Whether the node's backward is the user's code, in Python or C++."""
    return isinstance(node, BackwardCFunction) or "CppNode<" in node.name()


def hides_op(node: Node) -> bool:
    """Whether `node` wraps the real node of an in-place op on a view, which may be a custom one."""
    return type(node).__name__ == "CopySlices"


def depends_on(output: Tensor, edge: Edge | None) -> bool:
    root = edge_of(output)
    if root is None or edge is None:
        return False
    with closing(walk([root[0]])) as nodes:
        return root == edge or any(edge in node.next_functions for node in nodes)


def op_name(node: Node) -> str:
    """`leaky_relu` for `LeakyReluBackward0`; a custom Function keeps its class name."""
    name = node.name().removeprefix("torch::autograd::")
    if builtin := re.fullmatch(r"(\w+?)Backward\d+", name):
        return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", builtin[1]).lower()
    return name.removesuffix("Backward")


class Graph:
    """The graph below some outputs, with its edges reversed."""

    def __init__(self, outputs: Sequence[object]) -> None:
        edges = (edge_of(output) for output in outputs if isinstance(output, Differentiable))
        self.roots = dict.fromkeys(edge for edge in edges if edge is not None)
        in_order = list(walk(node for node, _ in self.roots))
        self.nodes = set(in_order)
        # For each edge, who sends a gradient along it: (sender, index among the sender's edges).
        self.senders: dict[Node, dict[int, list[Edge]]] = defaultdict(lambda: defaultdict(list))
        for node in in_order:
            for index, (child, result) in enumerate(node.next_functions):
                if child is not None:
                    self.senders[child][result].append((node, index))

    def __contains__(self, edge: Edge | None) -> bool:
        return edge is not None and (edge in self.roots or bool(self.senders[edge[0]].get(edge[1])))

    @cached_property
    def custom_ops(self) -> set[str]:
        return {op_name(node) for node in self.nodes if is_custom(node)}

    def above(self, edges: Iterable[Edge]) -> set[Node]:
        """The nodes that a gradient passes through on its way to `edges`."""
        unvisited = [sender for node, result in edges for sender, _ in self.senders[node][result]]
        found: set[Node] = set()
        while unvisited:
            node = unvisited.pop()
            if node not in found:
                found.add(node)
                unvisited += (s for senders in self.senders[node].values() for s, _ in senders)
        return found

    def below(self, node: Node) -> set[tuple[Node | None, int]]:
        """The edges that a gradient leaving `node` travels along."""
        return {edge for sender in walk([node]) for edge in sender.next_functions}

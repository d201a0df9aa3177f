"""The autograd graph below some outputs, walked once."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from .. import _torch_private as private

Edge = tuple[Node, int]
"""A tensor of the forward pass: the node that made it, and which of that node's outputs it is."""

Slot = tuple[Node, int]
"""A use of a tensor: the node that consumed it, and which of that node's inputs it is."""

_LONGEST_RECURSION = 250


def edge_of(tensor: Tensor) -> Edge:
    node = tensor.grad_fn
    return (get_gradient_edge(tensor).node, 0) if node is None else (node, tensor.output_nr)


def is_plain(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_complex())
    )


class Graph:
    """Nodes are "above" the nodes they consume: the losses are on top, the leaves at the bottom.

    Attributes:
        nodes: Every node, each before those below it.
        names: Each node's `name()`.
        inputs: The edge in each of a node's slots; None where that input needs no gradient.
        consumers: The slots in which any of a node's outputs are used.
        can_batch: False once it is known that a backward pass must not run under vmap.
    """

    def __init__(self, outputs: Iterable[Tensor]) -> None:
        self.roots = [edge_of(output) for output in outputs]
        self.root_nodes = dict.fromkeys(node for node, _ in self.roots)
        self.names: dict[Node, str] = {}
        self.inputs: dict[Node, list[Edge | None]] = {}
        self.consumers: dict[Node, list[Slot]] = {node: [] for node in self.root_nodes}
        self._outputs: dict[Node, list[private.Output]] = {}

        pending = list(self.root_nodes)
        while pending:
            node = pending.pop()
            self.names[node] = node.name()
            edges = self.inputs[node] = []
            for slot, (child, number) in enumerate(node.next_functions):
                edges.append(None if child is None else (child, number))
                if child is not None:
                    if child not in self.consumers:
                        self.consumers[child] = []
                        pending.append(child)
                    self.consumers[child].append((node, slot))
        self.nodes = self._top_down()
        if len(self.nodes) > 4 * _LONGEST_RECURSION:
            self._keep_freeable()

        # Under vmap, cdist's backward returns wrong values without an error.
        self.can_batch = not (self.contains(private.COMPILED) or self.contains(private.CDIST))
        if self.contains(private.REENTRANT_CHECKPOINT):
            raise RuntimeError(
                "The graph holds a reentrant checkpoint, which hides its parameters from autograd. "
                "Call torch.utils.checkpoint with use_reentrant=False."
            )

    def _top_down(self) -> list[Node]:
        waiting = {node: len(slots) for node, slots in self.consumers.items()}
        order = [node for node in self.root_nodes if not waiting[node]]
        for node in order:
            for child in self.children(node):
                waiting[child] -= 1
                if not waiting[child]:
                    order.append(child)
        return order

    def _keep_freeable(self) -> None:
        """Stop a deep graph from overflowing the C stack when its last reference goes.

        Since torch 2.13, nodes that Python has seen free the nodes below them recursively. A node's
        metadata is freed after its edges, so holding a lower node there breaks the recursion up.
        """
        runs: dict[Node, tuple[int, Node]] = {}
        for node in self.nodes:
            above = (runs[consumer] for consumer, _ in self.consumers[node])
            length, top = max(above, key=lambda run: run[0], default=(0, node))
            if length == _LONGEST_RECURSION:
                top.metadata.setdefault("gradwright.held", set()).add(node)  # type: ignore[attr-defined]
                length, top = 0, node
            runs[node] = length + 1, top

    def contains(self, name: str) -> bool:
        return name in self.names.values()

    def children(self, node: Node) -> list[Node]:
        return [edge[0] for edge in self.inputs[node] if edge is not None]

    def used_outputs(self, node: Node) -> set[int]:
        """Return which of `node`'s outputs are roots, or are consumed by another node."""
        edges = [*self.roots, *map(self.edge_in, self.consumers[node])]
        return {number for producer, number in edges if producer is node}

    def hides_uses_of(self, edge: Edge) -> bool:
        """Tell whether `edge` leaves a compiled region, and can be used only within that."""
        node, number = edge
        return self.names.get(node) == private.COMPILED and number not in self.used_outputs(node)

    def edge_in(self, slot: Slot) -> Edge:
        edge = self.inputs[slot[0]][slot[1]]
        assert edge is not None
        return edge

    def outputs(self, node: Node) -> list[private.Output]:
        if node not in self._outputs:
            self._outputs[node] = private.outputs_of(node)
        return self._outputs[node]

    def shape(self, edge: Edge) -> tuple[int, ...]:
        return self.outputs(edge[0])[edge[1]].shape

    def leaves(
        self, starts: Iterable[Edge] | None = None, stop: Iterable[Edge] = ()
    ) -> list[Tensor]:
        """Return the unfrozen leaves below `starts` (by default all), not looking past `stop`."""
        nodes = self.names if starts is None else self.below(starts, stop)
        leaves = (private.variable_of(node) for node in nodes if self.names[node] == private.LEAF)
        return [leaf for leaf in leaves if leaf.requires_grad]

    def below(self, starts: Iterable[Edge], stop: Iterable[Edge] = ()) -> dict[Node, None]:
        """Return, as an ordered set, the nodes of `starts` and those below them."""
        barred = {*stop, None}
        found: dict[Node, None] = {}
        pending: list[Edge | None] = list(starts)
        while pending:
            edge = pending.pop()
            if edge is not None and edge not in barred and edge[0] not in found:
                found[edge[0]] = None
                pending += self.inputs[edge[0]]
        return found

    def above(self, nodes: Iterable[Node]) -> set[Node]:
        """Return the nodes that a backward pass runs in order to reach `nodes`."""
        found: set[Node] = set()
        pending = list(nodes)
        while pending:
            for consumer, _ in self.consumers.get(pending.pop(), ()):
                if consumer not in found:
                    found.add(consumer)
                    pending.append(consumer)
        return found

    def release(self, inputs: Iterable[Tensor]) -> None:
        """Free the saved tensors between the outputs and `inputs`."""
        private.release_saved_tensors(self.above(edge_of(tensor)[0] for tensor in inputs))

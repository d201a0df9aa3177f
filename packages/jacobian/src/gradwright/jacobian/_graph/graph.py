"""The autograd graph of one call: its structure, its nodes, and what is known of its hooks."""

import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node
from torch.utils.hooks import RemovableHandle

from .. import _torch_private as private
from .._interrupts import if_interrupted
from . import readers
from .retained import RetainedGrads
from .structure import Edge, structure_of


def is_plain(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_complex())
    )


def _ignore(*gradients: object) -> None:
    return None


class Graph:
    """The graph below `outputs`. Nodes go by their numbers in `structure`.

    Attributes:
        native: Whether the engine read it. If not, hooks come to light only during passes.
        hooked: The nodes known to have a hook, on themselves or on a tensor that they made.
        retained: The guard on the `.grad` of tensors that called `retain_grad()`.
        can_batch: False if a backward pass must not run under vmap.
    """

    def __init__(self, outputs: Sequence[Tensor]) -> None:
        self._description = description = readers.describe(outputs)
        self.structure = structure = structure_of(description)
        self.native = not isinstance(description, readers.Walk)
        self.hooked: set[int] = set()
        self.retained = RetainedGrads(description.find)
        if self.native:
            self.hooked |= description.tensor_hooks | description.node_hooks
            self.retained.expected = bool(description.retained)
        self._handles: list[RemovableHandle] = []
        if_interrupted(self.retained.restore)
        if_interrupted(self.remove_hooks)
        self._leaves: dict[int, Tensor] = description.leaves
        self._leaf_numbers = {id(leaf): node for node, leaf in self._leaves.items()}

        # Since torch 2.13, nodes that Python has seen free the nodes below them recursively, which
        # overflows the stack. A node's metadata goes last, so a node held there ends the recursion.
        for top, bottom in structure.long_runs:
            metadata: Any = self.node(top).metadata
            metadata.setdefault("gradwright.held", set()).add(self.node(bottom))

        # Under vmap, cdist's backward returns wrong values without an error.
        self.can_batch = structure.kinds.isdisjoint([private.COMPILED, private.CDIST])
        if private.REENTRANT_CHECKPOINT in structure.kinds:
            raise RuntimeError(
                "The graph holds a reentrant checkpoint, which hides its parameters from autograd. "
                "Call torch.utils.checkpoint with use_reentrant=False."
            )

    def node(self, number: int) -> Node:
        node: Node = self._description.node(number)
        return node

    def number_of(self, node: Node) -> int | None:
        return next((at for at in self.structure.named(node.name()) if self.node(at) is node), None)

    def nodes_named(self, name: str) -> list[Node]:
        return list(map(self.node, self.structure.named(name)))

    def gradient_edges(self, edges: Iterable[Edge]) -> list[GradientEdge]:
        return [GradientEdge(self.node(node), output) for node, output in edges]

    def edge_of(self, tensor: Tensor) -> Edge | None:
        """Return the edge of `tensor`, or None if the node that made it is not in this graph."""
        if (leaf := self._leaf_numbers.get(id(tensor))) is not None:
            return leaf, 0
        return None if tensor.is_leaf else self._description.find(tensor)

    def leaf(self, node: int) -> Tensor:
        return self._leaves[node]

    def leaves(
        self, starts: Iterable[Edge] | None = None, stop: Collection[Edge] = ()
    ) -> list[Tensor]:
        """Return the unfrozen leaves below `starts` (by default all), not looking past `stop`."""
        nodes = self.structure.leaves if starts is None else self.structure.below(starts, stop)
        leaves = (self._leaves[node] for node in nodes if node in self._leaves)
        return [leaf for leaf in leaves if leaf.requires_grad]

    def add_hook(self, node: int, hook: Callable[..., Any], *, before: bool) -> bool:
        """Hook into a node until `remove_hooks`, and tell whether other hooks are in that place."""
        register = self.node(node).register_prehook if before else self.node(node).register_hook
        # `map` leaves no bytecode, and so no interrupt, between registering and recording.
        self._handles.extend(map(register, [hook]))
        return private.shares_its_place(self._handles[-1])

    def remove_hooks(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles.clear()

    def with_node_hooks(self, nodes: Iterable[int]) -> set[int]:
        """Return those of `nodes` that have a hook of their own, as opposed to a tensor's."""
        if self.native:
            return set(self._description.node_hooks.intersection(nodes))
        try:
            places = itertools.product(nodes, (True, False))
            return {node for node, before in places if self.add_hook(node, _ignore, before=before)}
        finally:
            self.remove_hooks()

    def release(self, inputs: Iterable[Tensor]) -> None:
        """Free the saved tensors between the outputs and `inputs`."""
        edges = filter(None, map(self.edge_of, inputs))
        self._description.release(self.structure.above(tuple(node for node, _ in edges)))

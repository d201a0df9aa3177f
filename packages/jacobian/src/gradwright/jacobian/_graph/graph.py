"""The autograd graph of one call: its structure, its nodes, and what is known of its hooks."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, Node

from .._shared import torch_private as private
from .._shared.graph import keep_grads
from .._shared.undo import Undo
from . import readers
from .inside import inside_of
from .structure import Edge, Structure, structure_of

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_plain(tensor: Tensor) -> bool:
    return (
        type(tensor) in _PLAIN_TYPES
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_complex())
    )


def _ignore(*gradients: object) -> None:
    return None


class Graph:
    """The graph below `outputs`. Nodes go by their numbers in `structure`.

    Attributes:
        native: Whether the engine read it. If not, hooks come to light only during passes.
        hooked: The nodes known to have a hook, on themselves or on a tensor that they made.
        retains_grads: Whether any of its tensors called `retain_grad()`; None while unknown.
        retaining: Those tensors, once they have been looked for.
        may_communicate: Whether a custom backward may call a collective.
        undo: Ends with `differentiating`, the context of all passes.
        functions: The nodes whose backward is a custom Function's, in Python.
        moved: For each tensor of the user's state that was put back, whether it had changed.
        has_advanced: Whether a pass has run after which that state was not put back.
        is_freed: Whether a pass has freed saved tensors.
        before_node: What each pass is to call before it runs some of the nodes.
        can_batch: False if a backward pass must not run under vmap.
    """

    undo: Undo

    def __init__(self, outputs: Sequence[Tensor]) -> None:
        self._description = description = readers.describe(outputs)
        self._nodes: dict[int, Node] = {}
        structure = structure_of(description)
        compiled = ((at, inside_of(self.node(at))) for at in structure.named(private.COMPILED))
        if insides := {at: inside for at, inside in compiled if inside is not None}:
            structure = structure_of(description, insides)
        self.structure = structure
        self.native = not isinstance(description, readers.Walk)
        self.hooked: set[int] = set()
        self.retains_grads: bool | None = None
        if self.native:
            self.hooked |= description.tensor_hooks | description.node_hooks
            self.retains_grads = bool(description.retained)
        self._grads_kept_by: Undo | None = None
        self.before_node: dict[int, Callable[[], object]] = {}
        self.retaining: list[Tensor] = []
        self.may_communicate = True
        self.moved: list[Tensor] = []
        self.has_advanced = self.is_freed = False
        foreign = {at: self.node(at) for at in structure.foreign}
        self.functions = frozenset(
            at
            for at, node in foreign.items()
            if isinstance(node, BackwardCFunction) and not private.is_compiled(node)
        )
        self._leaves: dict[int, Tensor] = description.leaves
        self._leaf_numbers = {id(leaf): node for node, leaf in self._leaves.items()}

        # Since torch 2.13, nodes that Python has seen free the nodes below them recursively, which
        # overflows the stack. A node's metadata goes last, so a node held there ends the recursion.
        for top, bottom in structure.long_runs:
            metadata: Any = self.node(top).metadata
            metadata.setdefault("gradwright.held", set()).add(self.node(bottom))

        # Under vmap, cdist's backward returns wrong values without an error.
        self.can_batch = structure.kinds.isdisjoint([private.COMPILED, "CdistBackward0"])
        if any(map(private.is_reentrant_checkpoint, foreign.values())):
            raise RuntimeError(
                "The graph holds a reentrant checkpoint, which hides its parameters from autograd. "
                "Call torch.utils.checkpoint with use_reentrant=False."
            )

    @contextlib.contextmanager
    def rooted_at(self, part: Structure) -> Iterator[None]:
        """Within this context the graph is a part of itself, made by `Structure.rooted_at`."""
        whole = self.structure
        try:
            self.structure = part
            yield
        finally:
            self.structure = whole

    def has_leaf_hooks(self, node: int) -> bool:
        return node in self._leaves and bool(private.tensor_hooks(self._leaves[node]))

    def node(self, number: int) -> Node:
        if (node := self._nodes.get(number)) is None:
            node = self._nodes[number] = self._description.node(number)
        return node

    def number_of(self, node: Node) -> int | None:
        return next((at for at in self.structure.named(node.name()) if self.node(at) is node), None)

    def nodes_named(self, name: str) -> list[Node]:
        """Return the nodes of one of torch's own Functions, and of no other that has its name."""
        return list(filter(private.is_torchs_function, map(self.node, self.structure.named(name))))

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

    def keep_retained_grads(self) -> bool:
        """Keep the passes out of the `.grad` of non-leaves, and tell whether any retains one."""
        if self.retains_grads is not False and self._grads_kept_by is not self.undo:
            find, self._grads_kept_by = self._description.find, self.undo
            found = keep_grads(self.undo, lambda t: t.retains_grad and not t.is_leaf and find(t))
            self.retaining, self.retains_grads = found, bool(found)
            self.take_retained_grads()
        return bool(self.retains_grads)

    def take_retained_grads(self) -> list[Tensor | None]:
        """Return what the passes since the last call have sent to each of `retaining`."""
        with private.without_overrides():
            grads = [tensor.grad for tensor in self.retaining]
            for tensor in self.retaining:
                tensor.grad = None
        return grads

    def add_hook(self, undo: Undo, node: int, hook: Callable[..., Any], before: bool) -> bool:
        """Hook into a node until `undo` ends, and tell whether other hooks are in that place."""
        register = self.node(node).register_prehook if before else self.node(node).register_hook
        return private.other_hooks_beside(undo.hook(register, hook))

    def with_node_hooks(self, nodes: Iterable[int]) -> set[int]:
        """Return those of `nodes` that have a hook of their own, as opposed to a tensor's."""
        if self.native:
            return set(self._description.node_hooks.intersection(nodes))
        with Undo() as undo:
            places = itertools.product(nodes, (True, False))
            return {at for at, before in places if self.add_hook(undo, at, _ignore, before)}

    def release(self, inputs: Iterable[Tensor]) -> None:
        """Free the saved tensors between the outputs and `inputs`."""
        edges = filter(None, map(self.edge_of, inputs))
        self._description.release(self.structure.above(tuple(node for node, _ in edges)))

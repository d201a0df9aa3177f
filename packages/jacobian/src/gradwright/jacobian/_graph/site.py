"""A node as an entry of the table of ops sees it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._shared import torch_private as private
from .graph import Graph, is_plain
from .side_effects import Peeking
from .structure import Shape


class Facts:
    """What an analysis has read besides the structure, and so what another graph must match.

    Attributes:
        read_data: Whether it read a tensor. It then holds for its own graph alone.
    """

    def __init__(self) -> None:
        self.saved: list[tuple[int, str, Any]] = []
        self.checks: list[Callable[[Graph], bool]] = []
        self.read_data = False
        self.peeking = Peeking()

    def hold_for(self, graph: Graph) -> bool:
        node, saved = graph.node, private.saved
        try:
            same = all(saved(node(at), name) == value for at, name, value in self.saved)
            return same and all(check(graph) for check in self.checks)
        except private.UnreadableNodeError:
            return False


class Site:
    """A node of the autograd graph, as a rule sees it.

    Attributes:
        node: The node. For a `torch.autograd.Function` this is its `ctx`.
        shape: The shape of the operation's first output.
    """

    def __init__(self, graph: Graph, number: int, facts: Facts | None = None) -> None:
        self.node = graph.node(number)
        self.shape = graph.structure.shape((number, 0))
        self._structure, self._number, self._facts = graph.structure, number, facts
        self._graph = graph
        self._saved: dict[object, Any] = {}

    def input_shape(self, slot: int) -> Shape:
        """Return the shape of an input that needs a gradient."""
        edges = self._structure.inputs[self._number]
        if slot >= len(edges) or (edge := edges[slot]) is None:
            raise private.UnreadableNodeError(f"{self.node.name()} has no edge in slot {slot}")
        return self._structure.shape(edge)

    def needs_grad(self, slot: int) -> bool:
        """Tell whether the input in `slot` is part of the graph, rather than a constant."""
        edges = self._structure.inputs[self._number]
        return slot < len(edges) and edges[slot] is not None

    def saved(self, name: str) -> Any:
        """Return what the node saved: `"mat1"` for `_saved_mat1`, `"tensors"` for a Function.

        Read tensors only inside `Use.rows`, since under checkpointing that recomputes them.
        """
        if name in self._saved:  # a checkpointed tensor can be unpacked only once
            return self._saved[name]
        node: Any = self.node
        if (
            self._facts
            and private.is_saved_tensor(node, name)
            and (slots := private.checkpointed_slots(node))
        ):
            value = self._facts.peeking.read(self._graph, slots, lambda: _saved(node, name))
        else:
            value = _saved(node, name)
        if isinstance(value, tuple):
            value = tuple([self._usable(v) if isinstance(v, Tensor) else v for v in value])
        elif isinstance(value, Tensor):
            value = self._usable(value)
        if self._facts is not None:
            self._facts.saved.append((self._number, name, value))
            items = value if isinstance(value, tuple) else (value,)
            self._facts.read_data |= name == "tensors" or any(isinstance(v, Tensor) for v in items)
        self._saved[name] = value
        return value

    def gradient(self, slot: int, cotangent: Tensor) -> Tensor:
        """Return what one of torch's nodes sends to an input, before it is summed to its shape."""
        gradient: Tensor | None = self.once(
            ("gradients", id(cotangent)),
            lambda: private.call_for_all_inputs(self.node, [cotangent]),
        )[slot]
        if gradient is None:
            raise private.UnreadableNodeError(f"{self.node.name()} gave no gradient")
        return self._usable(gradient)

    def once(self, key: object, compute: Callable[[], Any]) -> Any:
        """Return `compute()`, kept under `key` for the other slots of this node."""
        if (key,) not in self._saved:
            self._saved[key,] = compute()
        return self._saved[key,]

    def _usable(self, tensor: Tensor) -> Tensor:
        if not is_plain(tensor):
            raise private.UnreadableNodeError(
                f"{self.node.name()} saved a sparse, complex or subclassed tensor"
            )
        return torch.zeros_like(tensor) if private.is_zero_tensor(tensor) else tensor


def _saved(node: Any, name: str) -> Any:
    return node.saved_tensors if name == "tensors" else private.saved(node, name)


class Link(NamedTuple):
    """One output of a node, and one of its inputs.

    Attributes:
        site: The node.
        output: Which output.
        slot: Which input: a position in `site.node.next_functions`.
        shape: The output's shape.
        input_shape: The input's shape.
    """

    site: Site
    output: int
    slot: int
    shape: Shape
    input_shape: Shape

    def dim(self, name: str = "dim") -> int:
        """Return a saved dimension of the output or the input, whichever has more, from 0 up."""
        dim: int = self.site.saved(name)
        return dim % max(1, len(self.shape), len(self.input_shape))

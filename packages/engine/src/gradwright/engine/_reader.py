"""`describe`: a graph's structure and hooks, read in one call into C++."""

import functools
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor
from torch.autograd.graph import Node

from . import _backend
from ._arguments import as_list, check_flag, check_output, check_tensor


class NodeRecord(NamedTuple):
    """One node of a described graph.

    Attributes:
        name: The node's `name()`.
        edges: For each input of the forward op, the node that made it and which of that node's
            outputs it is; None for an input that needs no gradient.
        outputs: The shape and dtype of each output of the forward op. A nested tensor's shape is
            None.
    """

    name: str
    edges: tuple[tuple[int, int] | None, ...]
    outputs: tuple[tuple[tuple[int, ...] | None, torch.dtype], ...]


class Description:
    """The graph below some outputs, with its nodes numbered from 0. Made by `describe`.

    It keeps the graph alive. The hooks are those that were registered when it was made.

    Attributes:
        key: Equal for two graphs exactly if their `roots` and `nodes` are. It leaves out hooks and
            whatever the nodes saved, such as a softmax's `dim`, and holds within one process.
        roots: For each output, its node and which of that node's outputs it is.
        leaves: The leaf tensor of each `AccumulateGrad` node.
        tensor_hooks: The nodes that made a tensor with a `register_hook`. A leaf's hooks are kept
            on the leaf, and are not among these.
        node_hooks: The nodes with a `register_hook` or `register_prehook` of their own.
        retained: The nodes that made a tensor on which `retain_grad()` was called.
    """

    def __init__(self, native: Any) -> None:
        self._native = native
        self.key: bytes = native.key()
        self.roots: list[tuple[int, int]] = native.roots()
        self.leaves: dict[int, Tensor] = native.leaves()
        tensor_hooks, node_hooks, retained = native.hooks()
        self.tensor_hooks: frozenset[int] = frozenset(tensor_hooks)
        self.node_hooks: frozenset[int] = frozenset(node_hooks)
        self.retained: frozenset[int] = frozenset(retained)

    @functools.cached_property
    def nodes(self) -> list[NodeRecord]:
        """Every node, by number. A caller that knows the `key` need not pay for this list."""
        return list(map(NodeRecord._make, self._native.structure()))

    def node(self, number: int) -> Node:
        """Return torch's own object for a node, which gives what the node saved."""
        node: Node = self._native.node(number)
        return node

    def find(self, tensor: Tensor) -> tuple[int, int] | None:
        """Return the node that made `tensor` and which output it is, or None if not in here."""
        check_tensor(tensor, "tensor")
        edge: tuple[int, int] | None = self._native.find(tensor)
        return edge

    def release(self, numbers: Iterable[int]) -> None:
        """Free what those nodes saved, as a backward pass without `retain_graph` does."""
        self._native.release(list(numbers))


@overload
def describe(outputs: Tensor | Iterable[Tensor], *, build: Literal[True] = True) -> Description: ...
@overload
def describe(outputs: Tensor | Iterable[Tensor], *, build: bool) -> Description | None: ...
def describe(outputs: Tensor | Iterable[Tensor], *, build: bool = True) -> Description | None:
    """Read the graph below `outputs`: its nodes, edges, shapes, hooks and retained tensors.

    Python cannot see a tensor's hooks from its node, so only the native back end offers this.

    Args:
        outputs: Tensors that require grad.
        build: With False, never compile: return None unless the extension is already built.

    Raises:
        RuntimeError: With `build`, if the Python back end serves this process.
    """
    tensors = as_list(outputs, "outputs")
    for at, tensor in enumerate(tensors):
        check_output(tensor, f"outputs[{at}]")
    back_end = _backend.active() if check_flag(build, "build") else _backend.already_built()
    if read := getattr(back_end, "Description", None):
        return Description(read(tensors))
    if build:
        raise RuntimeError(
            "`describe` needs the native back end, but this process uses the Python one; run "
            "`python -m gradwright.engine build` to see why, and unset GRADWRIGHT_ENGINE"
        )
    return None

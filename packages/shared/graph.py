"""Walking an autograd graph."""

import gc
import re
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, Node

from .torch_private import sequence_number, without_overrides
from .undo import Undo

# A node, and which of its forward op's results is meant.
Edge = tuple[Node, int]
Instance = TypeVar("Instance")

# torch frees a chain of nodes by recursion. These many, in nodes, fit on any thread's stack.
_LONGEST_CHAIN = 250
_LARGEST_HARMLESS_GRAPH = 1000


def recording() -> AbstractContextManager[object]:
    """Let autograd record, whatever mode the caller is in."""
    if torch.is_grad_enabled() and not torch.is_inference_mode_enabled():
        return nullcontext()
    return torch.inference_mode(False)  # This also turns grad mode on.


def edge_of(value: Tensor | GradientEdge) -> Edge | None:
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


def walk(roots: Iterable[Node | None], stop_at: Callable[[Node], bool] | None = None) -> list[Node]:
    """Each node that `roots` reach, once, breadth first. Nodes that `stop_at` accepts are left out,
    and so is what lies only behind them.
    """
    found = [root for root in dict.fromkeys(roots) if root is not None]
    seen: set[Node | None] = {None, *found}
    nodes = []
    try:
        for node in found:
            if stop_at is not None and stop_at(node):
                continue
            nodes.append(node)
            for child, _ in node.next_functions:
                if child not in seen:
                    seen.add(child)
                    found.append(child)  # type: ignore[arg-type]
    finally:
        keep_freeable(found)
    return nodes


def notes_on(node: Node) -> Any:
    """The dict that a node keeps for its users."""
    return node.metadata


def keep_freeable(nodes: Collection[Node]) -> None:
    """Keep a long graph that Python has seen from overflowing the stack when it is freed.

    From torch 2.13 a node keeps its Python object for life, and such nodes are freed recursively.
    A node's metadata goes after its edges, so a descendant held there ends the recursion.
    """
    if len(nodes) <= _LARGEST_HARMLESS_GRAPH:
        return
    longest: dict[Node | None, tuple[int, Node]] = {}  # The path to each node since a held one.
    for node in sorted(nodes, key=sequence_number, reverse=True):
        length, start = longest.get(node, (0, node))
        if length == _LONGEST_CHAIN:
            notes_on(start).setdefault("gradwright.held", set()).add(node)
            length, start = 0, node
        for child, _ in node.next_functions:
            if child not in longest or longest[child][0] <= length:
                longest[child] = (length + 1, start)


def is_custom(node: Node) -> bool:
    """Whether the node's backward is the user's code, in Python or C++."""
    return isinstance(node, BackwardCFunction) or "CppNode<" in node.name()


def is_rule(node: Node) -> bool:
    """Whether `node` runs a backward rule, which may get gradients from a nested pass."""
    return hasattr(node, "inner_nodes")


def custom_nodes_inside(node: Node) -> list[Node]:
    """The custom nodes that the node of a backward rule may run, in a nested pass of its own."""
    inner = [other for other in getattr(node, "inner_nodes", ()) if is_custom(other)]
    return inner + [deeper for other in inner for deeper in custom_nodes_inside(other)]


def hides_op(node: Node) -> bool:
    """Whether `node` wraps the real node of an in-place op on a view, which may be a custom one."""
    return type(node).__name__ == "CopySlices"


def op_name(node: Node | str) -> str:
    """`leaky_relu` for a `LeakyReluBackward0` or that name. A custom Function keeps its own."""
    name = (node if isinstance(node, str) else node.name()).removeprefix("torch::autograd::")
    if builtin := re.fullmatch(r"(\w+?)Backward\d+", name):
        return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", builtin[1]).lower()
    return name.removesuffix("Backward")


def live_instances(kind: type[Instance]) -> list[Instance]:
    """Search the garbage collector, which takes tens of milliseconds."""
    classes = [kind]
    for known in classes:
        classes += type.__subclasses__(known)
    live = gc.get_referrers(*classes)  # An instance refers to its class.
    return [instance for instance in live if issubclass(type(instance), kind)]


def keep_grads(undo: Undo, select: Callable[[Tensor], object]) -> list[Tensor]:
    """Have `undo` put back the `.grad` of each live tensor that `select` accepts; return those.

    Every pass adds to the `.grad` of a tensor that called `retain_grad`, and no node leads back to
    that tensor. So this searches the garbage collector.
    """
    with without_overrides():
        tensors = list(filter(select, live_instances(Tensor)))
        before = [(tensor, tensor.grad) for tensor in tensors]
        undo.later(_put_back, before)
        for tensor, grad in before:
            if tensor.is_leaf and grad is not None:  # A leaf's is added to in place.
                tensor.grad = grad.detach().clone()
    return tensors


def _put_back(before: list[tuple[Tensor, Tensor | None]]) -> None:
    with without_overrides():
        for tensor, grad in before:
            if tensor.grad is not grad:
                tensor.grad = grad

"""Finding out whether user hooks are at work, since torch cannot list those on tensors."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node
from torch.utils.hooks import RemovableHandle

from . import _torch_private as private
from ._graph import Edge, Graph

Gradients = tuple[Tensor | None, ...]


def has_node_hooks(node: Node) -> bool:
    with node.register_hook(_ignore) as after, node.register_prehook(_ignore) as before:
        return private.has_company(after) or private.has_company(before)


def _ignore(*gradients: Gradients) -> None:
    return None


def with_tensor_hooks(graph: Graph, nodes: dict[Node, torch.device]) -> set[Node]:
    """Return those of `nodes` whose output has a hook that changes its gradient.

    No node may be below another. Asking autograd for an edge's gradient at that same edge then runs
    the hooks there and nothing else.
    """
    edges = [GradientEdge(node, 0) for node in nodes]
    marker = functools.cache(
        lambda dtype, device: torch.full((), 2.0**14, dtype=dtype, device=device)
    )
    outputs = (graph.outputs(node)[0] for node in nodes)
    sent = [
        marker(out.dtype, at).expand(out.shape)
        for out, at in zip(outputs, nodes.values(), strict=True)
    ]
    versions = [private.version_of(tensor) for tensor in sent]
    try:
        received = torch.autograd.grad(edges, edges, sent, retain_graph=True)
    except Exception:  # a hook refused the marker; the real gradient will go through it
        return set(nodes)
    return {
        node
        for node, before, after, version in zip(nodes, sent, received, versions, strict=True)
        if after is not before or private.version_of(before) != version
    }


class _Sealed(Tensor):
    """A gradient in transit. torch's own nodes ignore the class; any use from Python is counted."""

    uses: ClassVar[int] = 0

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        _Sealed.uses += 1
        with private.plain_tensor_calls():
            return func(*args, **(kwargs or {}))


def unsealed(tensor: Tensor) -> Tensor:
    return tensor.as_subclass(Tensor) if type(tensor) is _Sealed else tensor


class Watch:
    """Checks, during one backward pass, that each node receives just what the nodes above sent."""

    def __init__(self, graph: Graph, seeds: Iterable[tuple[Edge, Tensor]]) -> None:
        self._graph = graph
        self._sent: dict[Edge, list[Tensor]] = {}
        for edge, seed in seeds:
            self._sent.setdefault(edge, []).append(seed.clone())
        self._uses = _Sealed.uses
        self._tampered = False
        self._differences: dict[torch.device, list[Tensor]] = {}

    def attach(self, node: Node) -> RemovableHandle:
        handle = node.register_hook(functools.partial(self._after, node))
        self._tampered |= private.has_company(handle)
        return handle

    def _after(self, node: Node, produced: Gradients, received: Gradients) -> Gradients:
        for number, gradient in enumerate(received):
            self.check((node, number), gradient)
        sealed = list(produced)
        for slot, edge in enumerate(self._graph.inputs[node]):
            gradient = produced[slot]
            if edge is None or gradient is None:
                continue
            if type(gradient) is _Sealed or (
                type(gradient) is Tensor and gradient.layout == torch.strided
            ):
                gradient = sealed[slot] = gradient.as_subclass(_Sealed)
            self._sent.setdefault(edge, []).append(gradient)
        return tuple(sealed)

    def check(self, edge: Edge, received: Tensor | None) -> None:
        sent = self._sent.pop(edge, [])
        if received is None or not sent:
            self._tampered |= received is not None or bool(sent)
        elif len(sent) > 1 or received is not sent[0]:
            # The engine has added several gradients, in the order in which they were sent.
            expected, received = (
                functools.reduce(operator.add, map(unsealed, sent)),
                unsealed(received),
            )
            if received.layout == expected.layout == torch.strided:
                differs = (expected != received).any()
                self._differences.setdefault(differs.device, []).append(differs)
            else:
                self._tampered = True

    def saw_hooks(self) -> bool:
        return (
            self._tampered
            or _Sealed.uses != self._uses
            or any(torch.stack(flags).any() for flags in self._differences.values())
        )

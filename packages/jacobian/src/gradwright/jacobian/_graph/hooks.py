"""Finding out whether user hooks are at work, since torch cannot list those on tensors."""

import functools
import threading
from collections import Counter
from collections.abc import Callable, Container, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node
from torch.utils.hooks import RemovableHandle

from .. import _torch_private as private
from .graph import Edge, Graph, is_plain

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
    """Checks, during one backward pass, that each node receives the very tensor that was sent.

    The engine would add the gradients of a tensor that has several uses into a new one. So the
    watch holds them back, and sends their sum with the last.
    """

    def __init__(
        self, graph: Graph, seeds: Sequence[tuple[Edge, Tensor]], receivers: Container[Node]
    ) -> None:
        self._graph = graph
        self._thread = threading.get_ident()
        self._seeds = [(seed, seed.clone(), private.version_of(seed)) for _, seed in seeds]
        self._sent = dict(seeds)
        self._held: dict[Edge, Tensor] = {}
        self._summed: set[Edge] = set()  # where what is held is ours to write to
        self._awaited = Counter(
            edge
            for node in graph.below(self._sent)
            for edge in graph.inputs[node]
            if edge is not None and edge[0] in receivers
        )
        self._streams: set[torch.Stream] = set()
        self._uses = _Sealed.uses
        self._tampered = len(self._sent) < len(seeds) or any(map(self._awaited.get, self._sent))

    def attach(self, node: Node) -> RemovableHandle:
        handle = node.register_hook(functools.partial(self._after, node))
        self._tampered |= private.has_company(handle)
        return handle

    def _after(self, node: Node, produced: Gradients, received: Gradients) -> Gradients:
        if threading.get_ident() != self._thread:
            return produced
        for number, gradient in enumerate(received):
            self.check((node, number), gradient)
        return tuple(
            self._forward(edge, gradient)
            if edge is not None and edge in self._awaited
            else gradient
            for edge, gradient in zip(self._graph.inputs[node], produced, strict=True)
        )

    def _forward(self, edge: Edge, gradient: Tensor | None) -> Tensor | None:
        self._awaited[edge] -= 1
        if gradient is None or not is_plain(gradient := unsealed(gradient)):
            self._tampered |= gradient is not None
            return gradient
        if not gradient.is_cpu and (self._awaited[edge] or edge in self._held):
            self._streams.add(torch.accelerator.current_stream(gradient.device))
        if edge in self._held:
            held = self._held.pop(edge)
            gradient = held.add_(gradient) if edge in self._summed else held + gradient
            self._summed.add(edge)
        if self._awaited[edge]:
            self._held[edge] = gradient
            return None
        self._sent[edge] = gradient.as_subclass(_Sealed)
        return self._sent[edge]

    def check(self, edge: Edge, received: Tensor | None) -> None:
        self._tampered |= received is not self._sent.pop(edge, None)

    def saw_hooks(self) -> bool:
        """Tell whether the pass is void, for hooks or for a sum that only the engine can make."""
        return (
            self._tampered
            or _Sealed.uses != self._uses
            or bool(self._held)
            or len(self._streams) > 1
            or any(private.version_of(seed) != was for seed, _, was in self._seeds)
            or not all(torch.equal(seed, copy) for seed, copy, _ in self._seeds)
        )

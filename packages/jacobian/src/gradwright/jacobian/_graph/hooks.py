"""Seeing hooks from Python, for a graph that the engine has not read.

A node does not list the hooks on its tensors, nor say that one of them retains its `.grad`. So for
one pass each gradient travels *sealed*, as a tensor subclass that notices any use, and the node at
the other end checks that it has received that very object.
"""

import functools
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._shared import torch_private as private
from .._shared.nests import map_leaves
from .._shared.undo import Undo
from .graph import Graph
from .structure import Edge

Gradients = tuple[Tensor | None, ...]
Seeds = Sequence[tuple[Edge, Tensor]]


class _Sealed(Tensor):
    """A gradient in transit. Hooks reach it from Python, and `retain_grad` from C++."""

    on_use: Callable[[bool], object] | None = None

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _use(func, args, kwargs or {}, from_python=True)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _use(func, args, kwargs or {}, from_python=False)


def _use(func: Callable[..., Any], args: Any, kwargs: Any, *, from_python: bool) -> Any:
    def opened(sealed: _Sealed) -> Tensor:
        if sealed.on_use is not None:
            sealed.on_use(from_python)
        return private.without_subclass(sealed)

    args, kwargs = map_leaves(opened, (args, kwargs), lambda leaf: type(leaf) is _Sealed)
    return func(*args, **kwargs)


class Watch:
    """Adds to `graph.hooked` the nodes at which hooks act during one pass.

    The engine would add the gradients of a tensor that has several uses into a new one. So the
    watch holds them back, and sends their sum with the last.
    """

    def __init__(self, graph: Graph, edges: Iterable[Edge]) -> None:
        """`edges` lists each edge to watch once for every gradient that will be sent to it."""
        self._delivered: dict[Edge, weakref.ref[_Sealed]] = {}
        self._graph = graph
        self._thread = threading.get_ident()
        self._awaited = Counter(edges)
        self._sent: dict[Edge, tuple[_Sealed, Tensor]] = {}
        self._held: dict[Edge, Tensor] = {}
        self._summed: set[Edge] = set()  # where what is held is ours to write to
        self._streams: set[torch.Stream] = set()

    def attach(self, undo: Undo, nodes: Iterable[int]) -> None:
        """Hook into the nodes that will run."""
        add_hook = functools.partial(self._graph.add_hook, undo)
        for node in nodes:
            is_shared = add_hook(node, functools.partial(self._before, node), before=True)
            if add_hook(node, functools.partial(self._after, node), before=False) or is_shared:
                self._found_hook(node, True)

    def disarm(self) -> None:
        """A hook may have kept a gradient that never arrived, and use it later."""
        for sealed, _ in self._sent.values():
            sealed.on_use = None

    def _before(self, node: int, gradients: Gradients) -> Gradients | None:
        if threading.get_ident() != self._thread:
            return None
        return tuple([self.receive((node, at), gradient) for at, gradient in enumerate(gradients)])

    def _after(self, node: int, produced: Gradients, received: Gradients) -> Gradients | None:
        if threading.get_ident() != self._thread:
            return None
        pairs = zip(self._graph.structure.inputs[node], produced, strict=True)
        return tuple(
            [gradient if edge is None else self.send(edge, gradient) for edge, gradient in pairs]
        )

    def send(self, edge: Edge, gradient: Tensor | None) -> Tensor | None:
        """Return what to hand to the engine in place of `gradient`."""
        if not (awaited := self._awaited.get(edge)):
            return gradient
        self._awaited[edge] = awaited - 1
        if gradient is None:
            return None
        if type(gradient) is not Tensor or gradient.layout != torch.strided or gradient.is_nested:
            self._found_hook(edge[0], True)  # It cannot be sealed, so assume one.
            return gradient
        if private.is_zero_tensor(gradient):
            gradient = torch.zeros_like(gradient)
        if not gradient.is_cpu and (awaited > 1 or edge in self._held):
            self._streams.add(torch.accelerator.current_stream(gradient.device))
        if (held := self._held.pop(edge, None)) is not None:
            gradient = held.add_(gradient) if edge in self._summed else held + gradient
            self._summed.add(edge)
        if awaited > 1:
            self._held[edge] = gradient
            return None
        sealed = gradient.as_subclass(_Sealed)
        sealed.on_use = functools.partial(self._found_hook, edge[0])
        self._sent[edge] = sealed, gradient
        return sealed

    def receive(self, edge: Edge, gradient: Tensor | None) -> Tensor | None:
        """Return the plain gradient for what has arrived."""
        if (sent := self._sent.pop(edge, None)) is not None:
            self._delivered[edge] = weakref.ref(sent[0])
            sent[0].on_use = None
            if gradient is sent[0]:
                return sent[1]
            self._found_hook(edge[0], True)
        return private.without_subclass(gradient) if type(gradient) is _Sealed else gradient

    def _found_hook(self, node: int, from_python: bool) -> None:
        # This comes before the use, and so before anything is added to a retained `.grad`.
        if not self._graph.keep_retained_grads() or from_python:
            self._graph.hooked.add(node)

    def finish(self) -> set[Edge]:
        """Return the edges that were watched. A gradient that is still alive was kept by a hook."""
        self._graph.hooked.update(
            edge[0] for edge, alive in self._delivered.items() if alive() is not None
        )
        return set(self._delivered)

    def spoiled_the_pass(self) -> bool:
        """Tell whether there was a sum that only the engine could have made."""
        return bool(self._held) or len(self._streams) > 1


def look_for_hooks(graph: Graph, edges: Collection[tuple[Edge, torch.device]]) -> None:
    """Add to `graph.hooked` the nodes of those `edges` that have hooks, without running any node.

    No edge may be below another. Asking autograd for an edge's gradient at that same edge then runs
    the tensor's hooks and nothing else.
    """
    structure = graph.structure
    graph.hooked |= graph.with_node_hooks({edge[0] for edge, _ in edges})
    markers = functools.cache(
        lambda shape, dtype, device: torch.ones((), dtype=dtype, device=device).expand(shape)
    )
    watch = Watch(graph, asked := [edge for edge, _ in edges])
    sent = [watch.send(e, markers(structure.shape(e), structure.dtype(e), at)) for e, at in edges]
    try:
        # A device's thread might hold on to the markers for a moment, as a hook would.
        with torch.autograd.set_multithreading_enabled(False):
            received = private.run_backward(ends := graph.gradient_edges(asked), sent, ends)
    except Exception:  # A hook refused the marker; the real gradient will go through it.
        graph.hooked.update(node for node, _ in asked)
        return
    received = tuple(map(watch.receive, asked, received))
    del sent
    watch.finish()

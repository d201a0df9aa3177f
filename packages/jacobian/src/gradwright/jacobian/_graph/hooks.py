"""Seeing from Python where hooks are, and whether they change a gradient.

A node does not list the hooks on its tensors, nor say that one of them retains its `.grad`. So if
the engine has not read the graph, each gradient travels *sealed* for one pass, as a tensor subclass
that notices any use. The node at the other end checks that it has received that very object, with
the values that were sent.
"""

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._shared import torch_private as private
from .._shared.nests import map_leaves
from .graph import Graph, is_plain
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


class _Original(NamedTuple):
    """A gradient as it was before any hook."""

    tensor: Tensor
    values: Tensor
    version: int

    @classmethod
    def of(cls, gradient: Tensor) -> "_Original":
        return cls(gradient, gradient.clone(), private.version_of(gradient))

    def differs(self, now: Tensor | None) -> bool:
        """An equal copy counts too: a hook that made one might change a part of the gradient."""
        if now is not self.tensor or private.version_of(now) != self.version or not is_plain(now):
            return True
        # A write through `.data` or NumPy leaves the version as it was.
        return not (self.values.equal(now) or self.values.allclose(now, 0, 0, equal_nan=True))


class HookActedError(Exception):
    """A hook has changed a gradient, or may have, in a pass that relied on none doing so.

    Attributes:
        in_flight: The gradients that were on their way then, from before any hook.
    """

    def __init__(self, in_flight: dict[Edge, Tensor]) -> None:
        self.in_flight = in_flight


class HookWatch:
    """Adds to `graph.hooked` the nodes at which hooks act during one pass.

    The engine would add the gradients of a tensor that has several uses into a new one. So the
    watch holds them back, and sends their sum with the last.

    Attributes:
        nodes: Where `receive` must be called before the node runs, and `send` after it.
        has_acted: If strict, whether a hook has changed a gradient, or may have.
        spoiled_the_pass: Whether there was a sum that only the engine could have made.
    """

    def __init__(
        self,
        graph: Graph,
        edges: Iterable[Edge],
        nodes: Collection[int] = (),
        *,
        sealing: bool = True,
        strict: bool = False,
        urgent: bool = False,
    ) -> None:
        """Set up a watch.

        Args:
            graph: Whose edges these are.
            edges: Each edge to watch, once for every gradient that will be sent to it.
            nodes: The nodes that will run, and send or receive along those.
            sealing: False if all of these edges are known to have hooks.
            strict: Whether to check that the hooks only look.
            urgent: Whether to raise `HookActedError` as soon as one does more.
        """
        self.nodes, self.is_urgent = nodes, urgent
        self.spoiled_the_pass = self.has_acted = False
        self._graph, self._sealing, self._strict = graph, sealing, strict
        self._awaited = Counter(edges)
        self._delivered: dict[Edge, weakref.ref[Tensor]] = {}
        self._sent: dict[Edge, tuple[Tensor, Tensor]] = {}  # as it travels, and plain
        self._originals: dict[Edge, _Original] = {}
        self._produced: dict[int, list[_Original | None]] = {}
        self._held: dict[Edge, Tensor] = {}
        self._summed: set[Edge] = set()  # where what is held is ours to write to
        self._streams: set[torch.Stream] = set()
        self._unwatchable: set[int] = set()

    def found_hook(self, node: int) -> None:
        self._graph.hooked.add(node)
        self._graph.keep_retained_grads()

    def before_node_hooks(self, node: int, produced: Gradients) -> None:
        """Note what a node has returned, for `after_node_hooks` to compare."""
        if self._strict:
            self._produced[node] = [None if g is None else _Original.of(g) for g in produced]

    def after_node_hooks(self, node: int, produced: Gradients) -> None:
        for original, gradient in zip(self._produced.pop(node, ()), produced, strict=False):
            self.has_acted |= (
                gradient is not None if original is None else original.differs(gradient)
            )

    def disarm(self) -> None:
        """A hook may have kept a gradient that never arrived, and use it later."""
        for sealed, _ in self._sent.values():
            if type(sealed) is _Sealed:
                sealed.on_use = None

    def send(self, edge: Edge, gradient: Tensor | None) -> Tensor | None:
        """Return what to hand to the engine in place of `gradient`."""
        if not (awaited := self._awaited.get(edge)):
            return gradient
        self._awaited[edge] = awaited - 1
        if gradient is None:
            return None
        if type(gradient) is not Tensor or gradient.layout != torch.strided or gradient.is_nested:
            self.found_hook(edge[0])  # It cannot be sealed or compared, so assume the worst.
            self._unwatchable.add(edge[0])
            self._sent.setdefault(edge, (gradient, gradient))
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
        if not self._sealing:
            self._sent[edge] = gradient, gradient
            self._copy(edge)
            return gradient
        sealed = gradient.as_subclass(_Sealed)
        sealed.on_use = functools.partial(self._on_use, edge)
        self._sent[edge] = sealed, gradient
        return sealed

    def _on_use(self, edge: Edge, from_python: bool) -> None:
        # This comes before the use, and so before anything is added to a retained `.grad`.
        if not self._graph.keep_retained_grads() or from_python:
            self._graph.hooked.add(edge[0])
            self._copy(edge)

    def _copy(self, edge: Edge) -> None:
        if self._strict and edge not in self._originals:
            self._originals[edge] = _Original.of(self._sent[edge][1])

    def receive(self, edge: Edge, gradient: Tensor | None) -> Tensor | None:
        """Return the plain gradient for what has arrived."""
        self.spoiled_the_pass |= edge in self._held or len(self._streams) > 1
        sent, plain = self._sent.get(edge, (None, None))
        if self._strict:
            is_replaced = sent is not None and gradient is not sent
            is_doubtful = self.spoiled_the_pass or edge[0] in self._unwatchable
            original = self._originals.get(edge)
            if is_replaced or is_doubtful or (original and original.differs(plain)):
                self._graph.hooked.add(edge[0])
                self.has_acted = True
            if self.has_acted and self.is_urgent:
                # The pass itself still holds what it began with, and what has reached its ends.
                inner = self._delivered.keys() - self._graph.structure.roots
                self._delivered = {e: self._delivered[e] for e in inner if e[0] in self.nodes}
                self.finish()
                sent_now = {other: pair[1] for other, pair in self._sent.items()}
                originals = {other: each.values for other, each in self._originals.items()}
                raise HookActedError(self._held | sent_now | originals)
            self._originals.pop(edge, None)
        if sent is not None:
            del self._sent[edge]
        if type(sent) is _Sealed:
            self._delivered[edge], sent.on_use = weakref.ref(sent), None
            if gradient is sent:
                return plain
            self._graph.keep_retained_grads()
            self._graph.hooked.add(edge[0])
        return private.without_subclass(gradient) if type(gradient) is _Sealed else gradient

    def finish(self) -> set[Edge]:
        """Return the edges that were watched. A gradient that is still alive was kept by a hook."""
        self._graph.hooked.update(
            edge[0] for edge, alive in self._delivered.items() if alive() is not None
        )
        return set(self._delivered)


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
    watch = HookWatch(graph, asked := [edge for edge, _ in edges])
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

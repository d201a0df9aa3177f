"""Every backward pass that this package runs."""

import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._linalg.precision import plain_modes
from .._shared import fsdp_private
from .._shared import torch_private as private
from .._shared.ops.correct import correct
from .._shared.ops.table import OPS as DERIVATIVES
from .._shared.undo import Undo
from .graph import Graph
from .hooks import Gradients, Seeds, Watch
from .side_effects import GradWrites
from .structure import Edge

_WRONG_AT_FIRST_ORDER = {name for name, row in DERIVATIVES.items() if row.right_to < 1}


class Request(NamedTuple):
    """A graph, and the tensors that it is being differentiated by.

    Attributes:
        all_parameters: Whether `inputs` stands for every parameter, so that none may be hidden.
    """

    graph: Graph
    inputs: Sequence[Tensor]
    all_parameters: bool = False

    def wants(self, leaf: Tensor) -> bool:
        is_hidden = self.all_parameters and isinstance(leaf, nn.Parameter)
        return is_hidden or any(leaf is tensor for tensor in self.inputs)


@contextlib.contextmanager
def differentiating(request: Request) -> Iterator[None]:
    """The context for all passes over a graph. They leave it, and every `.grad`, as they were."""
    graph = request.graph
    with Undo() as undo, plain_modes(request.inputs):
        graph.undo = undo
        fsdp_private.keep_ddp_quiet(graph.nodes_named(fsdp_private.DDP_SINK), undo)
        compiled = filter(private.is_compiled, graph.nodes_named(private.COMPILED))
        private.compiled_passes_on_copies(list(compiled), undo.later)
        try:
            if graph.retains_grads:
                graph.keep_retained_grads()
            yield
        except RuntimeError as error:
            if "donated buffer" not in str(error):
                raise
            raise RuntimeError(
                "This compiled model reuses its saved tensors' memory during backward, so it "
                "cannot be differentiated once for each objective. Set "
                "`torch._functorch.config.donated_buffer = False` before its first call."
            ) from error


class Passes:
    """Backward passes that end at `targets`. The graph is kept.

    If the engine has not read the graph, the first gradient along each edge is watched for hooks.

    Attributes:
        running: The nodes that a pass from all outputs runs.
    """

    def __init__(
        self,
        request: Request,
        targets: Sequence[Edge],
        blocked: Collection[Edge] = (),
        changes: Mapping[Edge, Callable[[Tensor], Tensor]] | None = None,
    ) -> None:
        """No gradient goes on below the `blocked` edges; below `changes`, what those make of it."""
        self._request, self._graph = request, request.graph
        self._targets = targets
        self.running = self._graph.structure.above(tuple(node for node, _ in targets))
        every = {**dict.fromkeys(blocked, torch.zeros_like), **(changes or {})}
        self._changes = {edge: change for edge, change in every.items() if edge[0] in self.running}
        for name in _WRONG_AT_FIRST_ORDER.intersection(self._graph.structure.kinds):
            faulty = self.running.intersection(self._graph.structure.named(name))
            correct(map(self._graph.node, faulty), self._graph.undo, order=1)
        self._watched: set[Edge] = set()
        self._watchable = not self._graph.native
        if self._watchable and self._graph.structure.has_nested_tensors:  # These break node hooks.
            self._assume_hooks()

    def _assume_hooks(self) -> None:
        self._watchable = False
        self._graph.keep_retained_grads()
        self._graph.hooked |= self.running

    def can_batch(self, starts: Collection[Edge]) -> bool:
        """Tell whether a pass from `starts` may run under vmap, where it cannot be watched."""
        if not self._graph.can_batch:
            return False
        if self._watchable and not self._watched.issuperset(starts):
            self._graph.keep_retained_grads()
        return not self._graph.retains_grads  # A batched gradient would escape into `.grad`.

    def run(self, seeds: Seeds, *, watch: bool = True) -> list[Tensor | None]:
        """Return the gradient at each target; None stands for zeros."""
        return self._run(seeds, watch, None)

    def record(self, seeds: Seeds) -> list[Tensor | None]:
        """As `run`, with `create_graph`. A watch would cut the gradients off their history."""
        if self._watchable:
            self._assume_hooks()
        return self._run(seeds, False, None, True)

    def sweep(self, seeds: Seeds, collect: Callable[[Edge, Tensor], object]) -> None:
        """Hand `collect` each target's gradient as the target's node gets it, after any hooks."""
        self._run(seeds, True, collect)

    def _run(
        self,
        seeds: Seeds,
        watch: bool,
        collect: Callable[[Edge, Tensor], object] | None,
        create_graph: bool = False,
    ) -> list[Tensor | None]:
        graph, caller = self._graph, threading.get_ident()
        targets, starts = self._targets, seeds
        to_watch = (
            [e for e, _ in seeds if e not in self._watched] if watch and self._watchable else []
        )
        with Undo() as cleanup:
            watcher = self._watch(cleanup, to_watch) if to_watch else None
            if watcher:
                cleanup.later(watcher.disarm)
                sent = ((edge, watcher.send(edge, seed)) for edge, seed in seeds)
                starts = [(edge, seed) for edge, seed in sent if seed is not None]

            def before(edge: Edge, gradients: Gradients) -> Gradients | None:
                gradient = _defined(gradients[edge[1]])
                if gradient is None or threading.get_ident() != caller:
                    return None
                if edge in self._changes:
                    return (
                        *gradients[: edge[1]],
                        self._changes[edge](gradient),
                        *gradients[edge[1] + 1 :],
                    )
                assert collect is not None
                collect(edge, gradient)
                return None

            # For a node that it goes on to run, the engine returns the gradient from before the
            # tensor's hooks. A pre-hook sees it after them.
            inner = list(self._changes)
            if collect:
                inner += [edge for edge in targets if edge[0] in self.running]
                targets = [edge for edge in targets if edge[0] not in self.running]
            for edge in inner:
                graph.add_hook(cleanup, edge[0], functools.partial(before, edge), before=True)
            if watcher or inner:
                # With every node run in this thread, hooks can tell this pass from any other.
                cleanup.enter_context(torch.autograd.set_multithreading_enabled(False))
            if graph.structure.foreign or graph.hooked:
                cleanup.enter_context(GradWrites(self._request.wants, cleanup))
            found: Sequence[Tensor | None] = private.run_backward(
                graph.gradient_edges(edge for edge, _ in starts),
                [seed for _, seed in starts],
                graph.gradient_edges(targets),
                create_graph=create_graph,
                silent=private.in_transform(),  # vmap warns of each op that it loops over.
            )
            if watcher:
                found = list(map(watcher.receive, targets, found))
        if watcher:
            del starts
            self._watched |= watcher.finish()
            if watcher.spoiled_the_pass():
                self._assume_hooks()
                return self._run(seeds, False, collect)
        results = list(map(_defined, found))
        for edge, gradient in zip(targets, results, strict=True):
            if collect and gradient is not None:
                collect(edge, gradient)
        return results

    def _watch(self, undo: Undo, starts: Sequence[Edge]) -> Watch:
        structure = self._graph.structure
        nodes = [node for node in structure.below(starts, self._watched) if node in self.running]
        ends = {node for node, _ in self._targets if structure.names[node] != private.LEAF}
        edges = [*starts, *(edge for node in nodes for edge in structure.inputs[node] if edge)]
        receivers = ends.union(nodes)
        watch = Watch(
            self._graph, (e for e in edges if e[0] in receivers and e not in self._watched)
        )
        watch.attach(undo, nodes)
        return watch


def _defined(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None or private.is_zero_tensor(gradient) else gradient

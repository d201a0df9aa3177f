"""Every backward pass that this package runs."""

import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from .._linalg.precision import plain_modes
from .._shared import fsdp_private
from .._shared import torch_private as private
from .._shared.ops.correct import correct
from .._shared.ops.table import OPS as DERIVATIVES
from .._shared.undo import Undo
from .graph import Graph
from .hooks import Gradients, HookActedError, HookWatch, Seeds
from .side_effects import SideEffects, Snapshot
from .structure import Edge

_WRONG_AT_FIRST_ORDER = {name for name, row in DERIVATIVES.items() if row.right_to < 1}

Visit = Callable[[int, dict[int, Tensor]], object]
"""Is given a node, and the cotangent of each of its outputs that has one."""


class NodeTest(Protocol):
    def before(self, cotangents: Gradients, apply: Callable[[Gradients], Gradients]) -> None:
        """Is called before the node runs. `apply` runs it alone, and leaves no trace."""

    def after(self, gradients: Gradients) -> None: ...


class Request(NamedTuple):
    """A graph, and the tensors that it is being differentiated with respect to.

    Attributes:
        all_parameters: Whether `inputs` stands for every parameter, so that none may be hidden.
        others: Leaves that have no columns in the Jacobian, but get the weighted gradient.
        managed: The ids of the leaves whose `.grad` is left to FSDP2.
    """

    graph: Graph
    inputs: Sequence[Tensor]
    all_parameters: bool = False
    others: Sequence[Tensor] = ()
    managed: Collection[int] = ()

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
        except AttributeError as error:
            if str(error) != "args" and "_GeneratorContextManager" not in str(error):
                raise
            raise RuntimeError(
                "A context made by `contextlib.contextmanager` was entered a second time, as that "
                "of a checkpoint is in each backward pass. Turn off the checkpoint's `debug`, or "
                "have its `context_fn` return contexts that can be used again."
            ) from error


class Passes:
    """Backward passes that end at `targets`.

    A pass keeps the graph, and puts back what the user's code changes in it, unless it is the
    `last`: the one that stands for the user's own `.backward()`. If the engine has not read the
    graph, the first gradient along each edge is watched for hooks.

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
        self.request, self.targets, graph = request, targets, request.graph
        self.running = graph.structure.above(tuple(node for node, _ in targets))
        every = {**dict.fromkeys(blocked, torch.zeros_like), **(changes or {})}
        self.changes = {edge: change for edge, change in every.items() if edge[0] in self.running}
        for name in _WRONG_AT_FIRST_ORDER.intersection(graph.structure.kinds):
            faulty = self.running.intersection(graph.structure.named(name))
            correct(map(graph.node, faulty), graph.undo, order=1)
        self._watched: set[Edge] = set()
        self._watchable = not graph.native
        if self._watchable and graph.structure.has_nested_tensors:  # These break node hooks.
            self._assume_hooks()

    def _assume_hooks(self) -> None:
        graph, self._watchable = self.request.graph, False
        graph.keep_retained_grads()
        graph.hooked |= self.running

    def runs_user_code(self) -> bool:
        """Tell whether a custom backward or a hook is known to take part."""
        graph, ends = self.request.graph, {node for node, _ in self.targets}
        return (
            not self.running.isdisjoint(graph.structure.foreign | graph.hooked)
            or not ends.isdisjoint(graph.hooked)
            or any(map(graph.has_leaf_hooks, ends))
        )

    def may_hide_hooks(self, starts: Collection[Edge]) -> bool:
        return self._watchable and not self._watched.issuperset(starts)

    def can_batch(self) -> bool:
        """Tell whether a pass may run under vmap. No user code may see a batched gradient."""
        graph = self.request.graph
        return graph.can_batch and not graph.retains_grads and not self.runs_user_code()

    def run(self, seeds: Seeds, *, last: bool = False, free: bool = False) -> list[Tensor | None]:
        """Return the gradient at each target; None stands for zeros.

        The `last` pass is not watched, since earlier ones have found the hooks. It may `free` the
        graph.
        """
        if last:
            self._watched.update(edge for edge, _ in seeds)
        return self._run(seeds, _Pass(self, last=last, free=free))

    def accumulate(self, seeds: Seeds, *, last: bool, free: bool) -> None:
        """As `run`, but add to the targets' `.grad`. It is not watched, so it is never repeated."""
        self._watchable = False
        self._run(seeds, _Pass(self, last=last, free=free, accumulate=True))

    def record(self, seeds: Seeds) -> list[Tensor | None]:
        """As `run`, with `create_graph`. A watch would cut the gradients off their history."""
        if self._watchable:
            self._assume_hooks()
        return self._run(seeds, _Pass(self, create_graph=True))

    def sweep(
        self,
        seeds: Seeds,
        visit: Visit,
        tests: Mapping[int, NodeTest] | None = None,
        *,
        free: bool = False,
    ) -> None:
        """Call `visit` at each target's node, after any hooks and before the node itself runs.

        What the node has saved can be read there, even from a checkpoint.

        Args:
            seeds: Where to begin.
            visit: It must not write to the cotangents, and may keep them.
            tests: If given, even empty, the pass is relied on to be as the table of ops says.
            free: Whether this is the last pass, and frees each node's saved tensors as it goes.

        Raises:
            HookActedError: With `tests`, if a hook does more than look at a gradient.
        """
        self._run(seeds, _Pass(self, visit, tests, last=free, free=free))

    def _run(self, seeds: Seeds, one: "_Pass") -> list[Tensor | None]:
        graph, starts = self.request.graph, [edge for edge, _ in seeds]
        watch = None
        if self.may_hide_hooks(starts):
            watch = self._watch(starts, self._watched, None, one)
        elif one.tests is not None and graph.hooked:
            watch = self._watch(starts, (), graph.hooked, one)
        found = one.run(seeds, watch)
        if watch is not None:
            self._watched |= watch.finish().union(starts)
            if watch.spoiled_the_pass:
                self._assume_hooks()
            if watch.has_acted:
                raise HookActedError({})
            if watch.spoiled_the_pass:
                return self._run(seeds, one)
        return found

    def _watch(
        self, starts: Sequence[Edge], known: Collection[Edge], only: set[int] | None, one: "_Pass"
    ) -> HookWatch:
        """Watch the edges below `starts` that are not `known`; if `only`, those of these nodes."""
        graph, structure = self.request.graph, self.request.graph.structure
        nodes = [node for node in structure.below(starts, known) if node in self.running]
        ends = {node for node, _ in self.targets if structure.names[node] != private.LEAF}
        receivers = ends.union(nodes) if only is None else ends.union(nodes) & only
        edges = [*starts, *(edge for node in nodes for edge in structure.inputs[node] if edge)]
        edges = [edge for edge in edges if edge[0] in receivers and edge not in known]
        if only is not None:
            senders = {above for node in receivers for above, _ in structure.consumers[node]}
            nodes = [node for node in nodes if node in senders or node in receivers]
        strict = one.tests is not None
        return HookWatch(graph, edges, nodes, sealing=only is None, strict=strict, urgent=one.free)


class _Pass:
    """One pass, and all that this package's own hooks do in it.

    Each node gets at most one hook before it and one after it, so that their order is plain.
    """

    def __init__(
        self,
        passes: Passes,
        visit: Visit | None = None,
        tests: Mapping[int, NodeTest] | None = None,
        *,
        last: bool = False,
        free: bool = False,
        create_graph: bool = False,
        accumulate: bool = False,
    ) -> None:
        self._accumulate = accumulate
        self._passes, self._graph, self._visit = passes, passes.request.graph, visit
        self.tests, self._last, self.free, self._create_graph = tests, last, free, create_graph
        self._thread = threading.get_ident()
        self._visited: dict[int, list[int]] = {}
        for node, output in passes.targets if visit else ():
            if (node, output) not in passes.changes:
                self._visited.setdefault(node, []).append(output)
        self._changed = {node for node, _ in passes.changes}
        self._tested = passes.running.intersection(tests or ())
        self._guarded = frozenset() if free else passes.running & self._graph.functions
        self._snapshots: dict[int, Snapshot] = {}
        self._watch: HookWatch | None = None
        self._id = -1
        devices = {x.device for x in passes.request.inputs if x.is_cuda} if visit else ()
        self._streams = {device: torch.cuda.current_stream(device) for device in devices}

    def run(self, seeds: Seeds, watch: HookWatch | None) -> list[Tensor | None]:
        graph, passes, self._watch = self._graph, self._passes, watch
        inner = passes.running.intersection(self._visited)
        # For a node that it goes on to run, the engine would hold the gradient until the end, and
        # from before the tensor's hooks. A pre-hook sees it after them.
        ends = [edge for edge in passes.targets if edge[0] not in inner]
        after = self._tested.union(self._guarded, watch.nodes if watch else ())
        with Undo() as undo:
            undo.later(self._restore_all)
            for node in after.union(
                inner, self._changed, passes.running & graph.before_node.keys()
            ):
                self._hook_into(node, node in after, undo)
            if after or inner or self._changed or graph.before_node:
                # With every node run in this thread, hooks can tell this pass from any other.
                undo.enter_context(torch.autograd.set_multithreading_enabled(False))
            if watch is not None:
                undo.later(watch.disarm)
                sent = ((edge, watch.send(edge, seed)) for edge, seed in seeds)
                seeds = [(edge, seed) for edge, seed in sent if seed is not None]
            starts, stops = graph.gradient_edges(e for e, _ in seeds), graph.gradient_edges(ends)
            graph.has_advanced |= self._last
            graph.is_freed |= self.free
            request, kept = passes.request, {"rewind": not self._last, "refill": not self.free}
            self._effects = SideEffects(graph, request.wants, request.managed, undo, **kept)
            with self._effects:
                found = private.run_backward(
                    starts,
                    [seed for _, seed in seeds],
                    stops,
                    keep_graph=not self.free,
                    create_graph=self._create_graph,
                    accumulate=self._accumulate,
                    silent=private.in_transform(),  # vmap warns of each op that it loops over.
                )
                del seeds
                results = private.without_last_mode(self._received_at_ends, ends, found)
                del found
                if self._visit is not None:
                    self._visit_ends(ends, results)
        return results

    def _hook_into(self, node: int, also_after: bool, undo: Undo) -> None:
        graph, watch = self._graph, self._watch
        has_hooks = graph.add_hook(undo, node, functools.partial(self._before, node), True)
        if also_after and graph.add_hook(undo, node, functools.partial(self._after, node), False):
            has_hooks = True
            hook = functools.partial(self._before_other_hooks, node)
            private.run_first(undo.hook(graph.node(node).register_hook, hook))
        if has_hooks and watch is not None:
            watch.found_hook(node)
            if self.tests is not None:  # They may yet call for another pass.
                self.free = self._last = watch.is_urgent = False

    def _before_other_hooks(self, node: int, produced: Gradients, received: Gradients) -> None:
        if self._watch is not None and threading.get_ident() == self._thread:
            private.without_last_mode(self._watch.before_node_hooks, node, produced)

    def _received_at_ends(self, ends: Sequence[Edge], found: Gradients) -> list[Tensor | None]:
        return list(map(_defined, map(self._watch.receive, ends, found) if self._watch else found))

    def _visit_ends(self, ends: Sequence[Edge], gradients: list[Tensor | None]) -> None:
        """Visit the nodes that have not run, with what the pass has recomputed for them."""
        by_node: dict[int, dict[int, Tensor]] = {}
        for (node, output), gradient in zip(ends, gradients, strict=True):
            if gradient is not None:
                by_node.setdefault(node, {})[output] = gradient
        gradients.clear()
        with private.recomputations_of(self._id):
            while by_node:
                node, cotangents = by_node.popitem()
                self._at_node(self._hand_over, node, cotangents, done=True)
                del cotangents

    def _at_node(
        self, work: Callable[..., Any], node: int, given: object, done: bool = False
    ) -> Any:
        """Do our own work where the node's saved tensors can be read, and `SideEffects` is off."""
        if slots := private.checkpointed_slots(self._graph.node(node)):
            self._id = self._id if done else private.running_backward_id()
            with private.rereading(slots, done=done):
                return private.without_last_mode(work, node, given)
        return private.without_last_mode(work, node, given)

    def _hand_over(self, node: int, cotangents: dict[int, Tensor]) -> None:
        assert self._visit is not None
        if self.tests is None and self._graph.hooked:  # A hook further down may write to them.
            cotangents = {output: cotangent.clone() for output, cotangent in cotangents.items()}
        if self._streams:
            self._visit_on_callers_stream(node, cotangents)
        else:
            self._visit(node, cotangents)

    def _visit_on_callers_stream(self, node: int, cotangents: dict[int, Tensor]) -> None:
        """A node runs on the CUDA stream of its forward, but what a visit adds to is on one."""
        assert self._visit is not None
        device = next(iter(cotangents.values())).device
        if (ours := self._streams.get(device)) is None:
            self._visit(node, cotangents)
            return
        for tensor in (*cotangents.values(), *private.resident_tensors(self._graph.node(node))):
            if tensor.device == device and tensor.layout == torch.strided:
                tensor.record_stream(ours)  # It may be kept, and is then read and freed there.
        if (theirs := torch.cuda.current_stream(device)) == ours:
            self._visit(node, cotangents)
            return
        ours.wait_stream(theirs)
        with torch.cuda.stream(ours):
            self._visit(node, cotangents)
        theirs.wait_stream(ours)

    def _before(self, node: int, given: Gradients) -> Gradients | None:
        if threading.get_ident() != self._thread:
            return None
        if node in self._graph.before_node:
            self._graph.before_node[node]()
        gradients = given
        if self._watch is not None or node in self._changed:
            gradients = private.without_last_mode(self._all_received, node, given)
        if node in self._visited or node in self._tested or node in self._guarded:
            gradients = self._at_node(self._work_at, node, gradients)
        return None if gradients is given else gradients

    def _all_received(self, node: int, gradients: Gradients) -> Gradients:
        return tuple([self._received((node, at), g) for at, g in enumerate(gradients)])

    def _received(self, edge: Edge, gradient: Tensor | None) -> Tensor | None:
        if self._watch is not None:
            gradient = self._watch.receive(edge, gradient)
        change = self._passes.changes.get(edge)
        return gradient if change is None or _defined(gradient) is None else change(gradient)  # type: ignore[arg-type]

    def _work_at(self, node: int, gradients: Gradients) -> Gradients:
        outputs = self._visited.get(node, ())
        if cotangents := {at: g for at in outputs if (g := _defined(gradients[at])) is not None}:
            self._hand_over(node, cotangents)
        if node in self._guarded:
            self._snapshots[node] = Snapshot(self._graph.node(node), advancing=self._last)
            if not (self._graph.may_communicate or self._passes.request.managed):
                self._effects.running = self._graph.structure.names[node]
        if self.tests is not None and node in self._tested:
            self.tests[node].before(gradients, functools.partial(self._apply_alone, node))
        if node in self._guarded:  # Fused kernels overwrite their cotangents too.
            return tuple(None if g is None else g.clone() for g in gradients)
        return gradients

    def _apply_alone(self, node: int, cotangents: Gradients) -> Gradients:
        snapshot = self._snapshots.get(node)
        with self._effects.again():
            gradients = private.call_node(self._graph.node(node), cotangents)
        return gradients if snapshot is None else snapshot.restore(gradients)

    def _after(self, node: int, produced: Gradients, received: Gradients) -> Gradients | None:
        if threading.get_ident() != self._thread:
            return None
        return private.without_last_mode(self._sent_on, node, produced)

    def _sent_on(self, node: int, produced: Gradients) -> Gradients:
        if self._watch is not None:
            self._watch.after_node_hooks(node, produced)
        if (snapshot := self._snapshots.pop(node, None)) is not None:
            self._effects.running = None
            self._graph.moved += snapshot.moved()
            produced = snapshot.restore(produced)
        if self.tests is not None and node in self._tested:
            self.tests[node].after(produced)
        if (watch := self._watch) is None:
            return produced
        pairs = zip(self._graph.structure.inputs[node], produced, strict=True)
        return tuple([g if edge is None else watch.send(edge, g) for edge, g in pairs])

    def _restore_all(self) -> None:
        while self._snapshots:
            self._snapshots.popitem()[1].restore(())


def _defined(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None or private.is_zero_tensor(gradient) else gradient

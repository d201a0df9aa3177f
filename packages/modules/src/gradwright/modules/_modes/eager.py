"""A ruled forward pass under plain autograd."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from torch import Tensor
from torch.autograd import Function
from torch.autograd.graph import Node, get_gradient_edge

from .._runtime.backward import BackwardPass
from .._runtime.call import BoundRule, Call, blind_to_twins, describe, freed
from .._runtime.reach import Stops, reached, stops_at
from .._runtime.recomputed import SharedReads
from .._runtime.true_vjp import KeptGraph, stand_in
from .._shared import torch_private as private
from .._shared.graph import is_custom
from .._shared.ops.correct import may_be_wrong
from .._state.owners import differentiable, memo_of
from .._state.templates import indices_in, object_hiding_tensors
from .forward import Forward, named, refuse_stray


class EagerForward(Forward):
    def prepare(self) -> None:
        # The first call in training, and in evaluation, gets copies, to see if it changes them.
        memo = self.memo = memo_of(self.rule)
        self.training = getattr(self.layer, "training", True)
        may_mutate = memo.mutates or self.training not in memo.modes_seen
        # A selective checkpoint, which is a dispatch mode, must see the same ops in both its runs.
        selective = private.dispatch_mode_count() and private.in_recomputation()
        if may_mutate or self.inplace or selective:
            self.copy_arguments()
        self.versions = [private.version_of(tensor) for tensor in self.tensors]
        self.entries: dict[int, Any] = {}  # the edge at which each true gradient is taken
        for index in self.sources:
            tensor = self.tensors[index]
            twins = (i for i in self.entries if i < self.arguments and self.tensors[i] is tensor)
            twin = next(twins, None) if index < self.arguments else None
            if twin is not None and not blind_to_twins(self.rule):
                self.used[index] = self.used[twin]  # which takes the true gradient of both
            elif index in self.copies:
                if any(self.used[other] is self.used[index] for other in self.entries):
                    self.used[index] = tensor.clone()
                self.entries[index] = get_gradient_edge(self.used[index])
            else:
                self.used[index] = stand_in(tensor)
                self.entries[index] = None
        # A true gradient stops at forward's own alias or copy, so nothing may go around that.
        ends = [self.used[i] if i in self.entries else t for i, t in enumerate(self.tensors)]
        self.stops = stops_at({index: end for index, end in enumerate(ends) if end.requires_grad})

    def forward(self) -> tuple[Any, Any]:
        self.reads = SharedReads() if self.sources and private.in_recomputation() else None
        with nullcontext() if self.reads is None else self.reads.saving():
            return super().forward()

    def kept_index(self, tensor: Tensor) -> int:
        index = self.indices[tensor]
        if private.version_of(tensor) != self.versions[index] and not tensor.requires_grad:
            return self.add(tensor.clone())  # the next call will change it again
        return index

    def mutated(self) -> list[int]:
        mutated = super().mutated()
        self.memo.modes_seen.add(self.training)
        self.memo.mutates |= bool(mutated)
        for index in range(self.arguments):
            tensor = self.tensors[index]
            # An op may update statistics that it is given, as instance norm does.
            matters = differentiable(tensor) if self.known_inplace is None else self.varies(index)
            if matters and private.version_of(tensor) != self.versions[index]:
                if self.known_inplace is None:
                    raise late_mutation(self.rule, self.layer)
                raise RuntimeError(
                    f"the op under {describe(self.rule, self.layer)} changes an argument in place "
                    "that it does not return, so it cannot take a rule; put the rule on a module"
                )
        return mutated

    def edges(self, outputs: list[Tensor]) -> list[int]:
        tensors = self.tensors
        candidates = [index for index in range(len(self.used)) if self.varies(index)]
        # A tensor with a history may be left over from an earlier step whose graph is gone.
        doubtful = {s for p, s in self.places if p[1] != "parametrized" and not tensors[s].is_leaf}
        doubtful -= {index for place, index in self.places if place[1] == private.PARAMETERS}
        found: set[int] = set()
        self.doubtful_nodes: list[Node] = []
        # Without `attach`, what the rule cannot reach gets no gradient, but an argument must.
        strict = self.attached or object_hiding_tensors([self.args, self.kwargs]) is not None
        if strict or doubtful or self.defaults or self.sources:
            found, stray, nodes = reached(outputs, self.stops)
            if stray is not None:
                found, stray, nodes = reached(outputs, self.current_stops())
            self.doubtful_nodes = [
                node for node in nodes if is_custom(node) or may_be_wrong(type(node).__name__)
            ]
            refuse_stray(self.rule, self.layer, stray if strict else None)
        unused = doubtful - found
        self.defaults = [
            index for index in self.defaults if index in found or index < self.arguments
        ]
        self.values = [v for v in self.values if not (unused and unused & {*indices_in(v[1])})]
        return [index for index in candidates if index not in unused]

    def current_stops(self) -> Stops:
        """A weight that forward changed under no_grad has given its alias a new node."""
        moved = {i: self.used[i] for i in self.entries if self.tensors[i].is_leaf}
        moved = {i: alias for i, alias in moved.items() if i not in self.copies}
        kept = {key: at for key, at in self.stops.items() if moved.keys().isdisjoint(at)}
        return kept | stops_at(moved)

    def connect(self, edges: list[int], outputs: list[Tensor]) -> Sequence[Tensor]:
        tensors = self.tensors
        for index, entry in self.entries.items():
            if entry is None:
                used = self.used[index]
                if index >= self.arguments and not private.share_memory(used, tensors[index]):
                    tensors[index].data = used.data  # forward assigned to `.data`
                self.entries[index] = get_gradient_edge(used)
        true_vjp = None
        if (self.defaults and self.rule.needs_true_grad) or "vjp" in self.saves:
            true_vjp = KeptGraph(outputs, self.entries, self.reads, self.doubtful_nodes)
        state = {index for _, template in self.values for index in indices_in(template)}
        held = [(index, tensors[index], private.version_of(tensors[index])) for index in state]
        saved = [
            *(range(self.arguments) if "inputs" in self.saves else ()),
            *(range(self.first, len(tensors)) if "outputs" in self.saves else ()),
        ]
        call = self.record(edges, true_vjp, saved, held)
        table = list(tensors)
        taken = self.originals + tensors[self.arguments : len(self.used)]
        for index, output in zip(self.outputs, outputs, strict=True):
            table[index] = unshared(output, taken)
            taken.append(output)
        node = named(_Node, type(self.layer).__name__)
        # The caller gets copies of saved outputs, and is free to change them in place.
        returned = [table[i].clone() if "outputs" in self.saves else table[i] for i in self.outputs]
        ruled: Sequence[Tensor] = node.apply((call, table, returned), *[taken[i] for i in edges])
        return ruled[: len(outputs)]


class _Node(Function):
    """Takes the call and its table, then the tensors of `call.edges`. Forward has already run."""

    @staticmethod
    def forward(ctx: Any, record: tuple[Call, list[Tensor], list[Tensor]], *inputs: Tensor) -> Any:
        call, tensors, returned = record
        ctx.call = call
        ctx.inner_nodes = getattr(call.true_vjp, "doubtful_nodes", ())  # see `custom_nodes_inside`
        ctx.set_materialize_grads(False)
        if call.saved:
            ctx.save_for_backward(*[tensors[index] for index in call.saved])
        # Saved outputs are results of the node too, so that a second derivative comes back here.
        return *returned, *[tensors[index] for index in call.outputs if "outputs" in call.saves]

    @staticmethod
    @private.inline_or_eager
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        if cotangents[0] is None and all(cotangent is None for cotangent in cotangents):
            return (None,) * len(ctx.needs_input_grad)
        call = ctx.call
        if call is None:
            raise freed(ctx.culprit)
        if "outputs" in call.saves:
            count = len(call.outputs)
            cotangents = tuple(map(_sum, cotangents[:count], cotangents[count:]))
        run = BackwardPass(call, call.table(ctx.saved_tensors), ctx.needs_input_grad[1:], ctx)
        reads = call.true_vjp and call.true_vjp.reads
        with reads.reading() if reads else nullcontext():
            gradients = run.run(cotangents)
        holds_tensors = call.held or call.true_vjp or call.containers or call.inner
        if holds_tensors and not private.backward_keeps_graph():
            ctx.call, ctx.culprit = None, call.culprit()  # autograd frees only what it saved
            ctx.inner_nodes = ()
        return None, *gradients


def _sum(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return b if a is None else a if b is None else a + b


def unshared(output: Tensor, taken: Sequence[Tensor]) -> Tensor:
    """`output` without its history, and in memory of its own if it is a view of one of `taken`."""
    output = output.detach()
    return (
        output.clone() if any(private.share_memory(output, tensor) for tensor in taken) else output
    )


def late_mutation(rule: BoundRule, layer: object) -> RuntimeError:
    memo_of(rule).mutates = True
    return RuntimeError(
        f"the forward pass under {describe(rule, layer)} changed an input in place, which it did "
        "not do on its first call; set `inplace = True` on the layer"
    )

"""A ruled forward pass under plain autograd."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from . import _nests, _nodes
from ._call import describe
from ._forward import Forward, refuse_stray
from ._nests import Slot
from ._reach import reached, stops_at
from ._shortcut import Shortcut
from ._state import differentiable, memo_of
from ._torch_private import (
    PARAMETERS,
    share_memory,
    version,
)
from ._true_vjp import KeptGraph, stand_in

if TYPE_CHECKING:
    from ._rule import BackwardModule


class EagerForward(Forward):
    def prepare(self, used: Tensor | None = None) -> None:
        """`used` is what forward got for its one argument, if it has run already."""
        probe = used is None
        # The first call in each mode gets copies, to learn whether forward works in place.
        memo = self.memo = memo_of(self.rule)
        self.training = getattr(self.layer, "training", True)
        if probe and (memo.mutates or self.training not in memo.probed or self.declares_inplace()):
            self.copy_arguments(
                [s for s in range(self.arguments) if differentiable(self.tensors[s])]
            )
        self.versions = [version(tensor) for tensor in self.tensors]
        self.entries: dict[int, Any] = {}
        for slot in self.sources:
            tensor = self.tensors[slot]
            if slot in self.copies:
                if any(self.used[other] is self.used[slot] for other in self.entries):
                    self.used[slot] = tensor.clone()
                self.entries[slot] = get_gradient_edge(self.used[slot])
            else:
                self.used[slot] = stand_in(tensor) if used is None else used
                self.entries[slot] = None
        # A true gradient stops at forward's own alias or copy, so nothing may go around that.
        self.stops = stops_at(
            {
                slot: self.used[slot] if slot in self.entries else tensor
                for slot, tensor in enumerate(self.tensors)
                if tensor.requires_grad
            }
        )

    def kept_slot(self, tensor: Tensor) -> int:
        slot = self.slots[tensor]
        if version(tensor) != self.versions[slot] and not tensor.requires_grad:
            return self.add(tensor.clone())  # the next call will change it again
        return slot

    def mutated(self) -> list[int]:
        mutated = super().mutated()
        self.memo.probed.add(self.training)
        self.memo.mutates |= bool(mutated)
        for slot in range(self.arguments):
            tensor = self.tensors[slot]
            if differentiable(tensor) and version(tensor) != self.versions[slot]:
                raise late_mutation(self.rule, self.layer)
        return mutated

    def edges(self, outputs: list[Tensor]) -> list[int]:
        call, tensors = self.call, self.tensors
        candidates = [slot for slot in range(len(self.used)) if self.varies(slot)]
        # A tensor with a history may be left over from an earlier step whose graph is gone.
        doubtful = {s for p, s in self.places if p[1] != "parametrized" and not tensors[s].is_leaf}
        doubtful -= {slot for place, slot in self.places if place[1] == PARAMETERS}
        found: set[int] = set()
        if self.rule._link is not None or doubtful or self.sources:
            found, stray = reached(outputs, self.stops)
            refuse_stray(self.rule, self.layer, stray)
        unused = doubtful - found
        call.defaults = [slot for slot in call.defaults if slot in found or slot < self.arguments]
        if unused:
            call.values = [
                (p, t) for p, t in call.values if not unused.intersection(_nests.slots(t))
            ]
        return [slot for slot in candidates if slot not in unused]

    def connect(self, outputs: list[Tensor], first: int) -> Sequence[Tensor]:
        call, tensors = self.call, self.tensors
        for slot, entry in self.entries.items():
            if entry is None:
                used = self.used[slot]
                if slot >= self.arguments and not share_memory(used, tensors[slot]):
                    tensors[slot].data = used.data  # forward assigned to `.data`
                self.entries[slot] = get_gradient_edge(used)
        if call.defaults or "vjp" in call.saves:
            call.true_vjp = KeptGraph(outputs, self.entries, outputs[0].device.type)
        state = {slot for _, template in call.values for slot in _nests.slots(template)}
        call.held = [(slot, tensors[slot], version(tensors[slot])) for slot in state]
        call.saved = [
            *(range(self.arguments) if "inputs" in call.saves else ()),
            *(range(first, call.size) if "outputs" in call.saves else ()),
        ]
        table = list(tensors)
        taken = self.originals + tensors[self.arguments : len(self.used)]
        for slot, output in zip(call.outputs, outputs, strict=True):
            table[slot] = unshared(output, taken)
            taken.append(output)
        inputs = [taken[slot] for slot in call.edges]
        self.leave_shortcut()
        node = _nodes.named(_nodes.Eager, type(self.layer).__name__)
        ruled: Sequence[Tensor] = node.apply((call, table), *inputs)
        return ruled

    def leave_shortcut(self) -> None:
        call, layer = self.call, self.layer
        one_to_one = len(call.args) == 1 and type(call.args[0]) is type(call.result) is Slot
        if (
            one_to_one
            and call.size == 2
            and layer is not None
            and not (call.kwargs or call.values or call.containers or call.autocast)
            and not (self.memo.mutates or self.declares_inplace())
            and self.rule._state is None
            and "_inputs" not in vars(layer)  # AnalogVNN's `Layer` needs a view
        ):
            self.memo.shortcut = Shortcut(call, self.owners)


def unshared(output: Tensor, taken: Sequence[Tensor]) -> Tensor:
    """`output` without its history, and in memory of its own if it is a view of one of `taken`."""
    output = output.detach()
    for tensor in taken:
        if share_memory(output, tensor):
            return output.clone()
    return output


def late_mutation(rule: "BackwardModule", layer: object) -> RuntimeError:
    memo = memo_of(rule)
    memo.mutates, memo.shortcut = True, None
    return RuntimeError(
        f"the forward pass under {describe(rule, layer)} changed an input in place, which it did "
        "not do on its first call; set `inplace = True` on the layer"
    )

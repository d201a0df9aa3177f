"""A ruled forward pass under `torch.compile`."""

from collections.abc import Sequence

from torch import Tensor

from . import _nodes
from ._call import describe
from ._forward import Forward, refuse_stray
from ._nests import Slot
from ._reach import stray_among
from ._state import differentiable
from ._torch_private import (
    ask_of_fakes,
    version,
)
from ._true_vjp import TracedGraph, alias


class TracedForward(Forward):
    """Under Dynamo, which traces backward at once: the owners still hold this call's state."""

    traced = True

    def prepare(self) -> None:
        self.inplace = self.declares_inplace()
        arguments = [s for s in range(self.arguments) if differentiable(self.tensors[s])]
        for slot in arguments:
            if self.varies(slot) or self.inplace:
                # The node may not take one tensor twice. The compiler drops unneeded copies.
                self.tensors[slot] = self.tensors[slot].clone()
                self.used[slot] = self.tensors[slot].clone()
        for slot in self.sources:
            # A node that is still there if forward changes the argument in place.
            self.used[slot] = alias(self.tensors[slot])
        self.entries = {slot: self.used[slot] for slot in self.sources}
        for slot in self.sources:
            if slot < self.arguments:
                self.used[slot] = self.used[slot].clone()
        copied = [slot for slot in arguments if self.varies(slot) or self.inplace]
        self.versions = {slot: ask_of_fakes(_versions, [self.used[slot]], []) for slot in copied}

    def record_state(self) -> None:
        self.call.values = [(place, Slot(self.slot(value))) for place, value in self.evaluated]

    def mutated(self) -> list[int]:
        now = {slot: ask_of_fakes(_versions, [self.used[slot]], []) for slot in self.versions}
        return [slot for slot, was in self.versions.items() if now[slot] != was]

    def edges(self, outputs: list[Tensor]) -> list[int]:
        if self.rule._link is not None:
            sources = [self.entries.get(s, self.tensors[s]) for s in range(len(self.used))]
            refuse_stray(self.rule, self.layer, ask_of_fakes(stray_among, outputs, sources))
        replaced = [
            slot
            for (owner, store, name), slot in self.places
            if store == "attribute" and getattr(owner, name) is not self.tensors[slot]
        ]
        if any(slot in self.call.defaults for slot in replaced):
            raise RuntimeError(
                f"torch.compile cannot tell whether {describe(self.rule, self.layer)} depends on "
                "an attribute that forward replaces; pass fullgraph=False to run it eagerly"
            )
        return [s for s in range(len(self.used)) if self.varies(s) and s not in replaced]

    def connect(self, outputs: list[Tensor], first: int) -> Sequence[Tensor]:
        call = self.call
        call.true_vjp = TracedGraph(outputs, self.entries)
        table = list(self.tensors)
        for slot in call.outputs:
            table[slot] = table[slot].detach()
        ruled: Sequence[Tensor] = _nodes.Traced.apply(  # type: ignore[no-untyped-call]
            (call, table), *[table[s] for s in call.edges]
        )
        return ruled


def _versions(*groups: list[Tensor]) -> str:
    return str([version(tensor) for group in groups for tensor in group])

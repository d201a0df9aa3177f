"""A ruled forward pass under `torch.compile`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.autograd import Function

from .._runtime.backward import BackwardPass
from .._runtime.call import Call, describe
from .._runtime.reach import stray_among
from .._runtime.true_vjp import TracedGraph, alias
from .._shared.torch_private import version_of
from .._state.owners import differentiable
from .._state.tracing import ask_of_fakes
from .forward import Forward, refuse_stray


class TracedForward(Forward):
    """Under Dynamo, which traces backward at once: the owners still hold this call's state."""

    traced = True

    def prepare(self) -> None:
        arguments = [s for s in range(self.arguments) if differentiable(self.tensors[s])]
        for index in arguments:
            if self.varies(index) or self.inplace:
                # The node may not take one tensor twice. The compiler drops unneeded copies.
                self.tensors[index] = self.tensors[index].clone()
                self.used[index] = self.tensors[index].clone()
        for index in self.sources:
            # A node that is still there if forward changes the argument in place.
            self.used[index] = alias(self.tensors[index])
        self.entries = {index: self.used[index] for index in self.sources}
        for index in self.sources:
            if index < self.arguments:
                self.used[index] = self.used[index].clone()
        copied = [index for index in arguments if self.varies(index) or self.inplace]
        self.versions = {index: ask_of_fakes(_versions, [self.used[index]], []) for index in copied}

    def mutated(self) -> list[int]:
        now = {index: ask_of_fakes(_versions, [self.used[index]], []) for index in self.versions}
        return [index for index, was in self.versions.items() if now[index] != was]

    def edges(self, outputs: list[Tensor]) -> list[int]:
        if self.attached:
            sources = [self.entries.get(s, self.tensors[s]) for s in range(len(self.used))]
            refuse_stray(self.rule, self.layer, ask_of_fakes(stray_among, outputs, sources))
        replaced = [
            index
            for (owner, store, name), index in self.places
            if store == "attribute" and getattr(owner, name) is not self.tensors[index]
        ]
        if any(index in self.defaults for index in replaced):
            raise RuntimeError(
                f"torch.compile cannot tell whether {describe(self.rule, self.layer)} depends on "
                "an attribute that forward replaces; pass fullgraph=False to run it eagerly"
            )
        return [s for s in range(len(self.used)) if self.varies(s) and s not in replaced]

    def connect(self, edges: list[int], outputs: list[Tensor]) -> Sequence[Tensor]:
        call = self.record(edges, TracedGraph(outputs, self.entries))
        table = list(self.tensors)
        for index in call.outputs:
            table[index] = table[index].detach()
        ruled: Sequence[Tensor] = _Node.apply(  # type: ignore[no-untyped-call]
            (call, table), *[table[s] for s in call.edges]
        )
        return ruled


class _Node(Function):
    """As the eager node. Dynamo itself saves the tensors that backward turns out to read."""

    @staticmethod
    def forward(ctx: Any, record: tuple[Call, list[Tensor]], *inputs: Tensor) -> Any:
        call, tensors = record
        ctx.call = call
        ctx.tensors = tensors
        return tuple([tensors[index].clone() for index in call.outputs])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        call = ctx.call
        run = BackwardPass(call, ctx.tensors, [True] * len(call.edges))
        # A copy, since Dynamo takes no graph whose outputs alias its inputs or each other.
        return None, *[None if g is None else g.clone() for g in run.run(cotangents)]


def _versions(*groups: list[Tensor]) -> str:
    return str([version_of(tensor) for group in groups for tensor in group])

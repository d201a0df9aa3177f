"""A ruled forward pass under `torch.func` or forward mode."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import _nests, _nodes
from ._call import describe
from ._forward import Forward, refuse_stray
from ._reach import UNHELD, Stops, reached, stops_at
from ._state import SETTINGS, differentiable
from ._torch_private import (
    BUFFERS,
    func_levels,
    has_tangent,
    in_forward_mode,
)
from ._true_vjp import Replay, stand_in


class TransformedForward(Forward):
    """Under `torch.func` or forward mode, where `requires_grad` does not tell what varies."""

    def varies(self, slot: int) -> bool:
        return differentiable(self.tensors[slot])

    def prepare(self) -> None:
        self.copy_arguments([slot for slot in range(self.arguments) if self.varies(slot)])
        self.replay = None
        self.initial: dict[int, Tensor] = {}
        self.stops: Stops = {}
        attached = self.rule._link is not None
        if attached:
            for slot in self.sources:
                tensor = self.tensors[slot]
                if slot >= self.arguments and any(t.requires_grad for t in func_levels(tensor)):
                    self.used[slot] = stand_in(tensor)  # to tell it from a use through a closure
            self.stops = stops_at(dict(enumerate(self.used)))
        if self.sources or (attached and in_forward_mode()):
            arguments = (self.call.args, self.call.kwargs)
            devices = [self.tensors[slot].device for slot in (*self.sources, *self.copies)]
            device = devices[0] if devices else torch.device("cpu")
            forward = self.rule._replayable()._call_impl_forward
            self.replay = Replay(forward, arguments, self.owners, self.places, device)
            self.replay.settings = [(p, v) for p, v in self.before if type(v) in SETTINGS]
            self.initial = {s: self.tensors[s].clone() for p, s in self.places if p[1] == BUFFERS}

    def kept_slot(self, tensor: Tensor) -> int:
        slot = self.slots[tensor]
        is_buffer = any(s == slot and place[1] == BUFFERS for place, s in self.places)
        if is_buffer:
            self.initial.setdefault(slot, tensor.clone())
            return self.add(tensor.clone())
        return slot

    def edges(self, outputs: list[Tensor]) -> list[int]:
        if self.rule._link is not None:
            refuse_stray(self.rule, self.layer, reached(outputs, self.stops)[1])
            refuse_stray(self.rule, self.layer, self.stray_tangent(outputs))
        state = {slot for _, template in self.call.values for slot in _nests.slots(template)}
        self.needed = {*range(self.arguments), *state}
        if self.replay is not None:
            self.needed.update(range(len(self.used)))
        return [slot for slot in range(len(self.used)) if slot in self.needed and self.varies(slot)]

    def stray_tangent(self, outputs: list[Tensor]) -> str | None:
        """Tangents leave no graph, so see if one is left when forward is given none."""
        if self.replay is None or not in_forward_mode() or not any(map(has_tangent, outputs)):
            return None
        table = [self.initial.get(s, self.tensors[s]).detach() for s in range(len(self.used))]
        results = _nests.leaves(self.replay.run(table))
        if any(differentiable(result) and has_tangent(result) for result in results):
            return f"a tensor that has a tangent, but {UNHELD}"
        return None

    def connect(self, outputs: list[Tensor], first: int) -> Sequence[Tensor]:
        call = self.call
        if self.replay is not None:
            self.replay.culprit, self.replay.first = describe(self.rule, self.layer), first
            self.replay.outputs = [slot - first for slot in call.outputs]
            call.true_vjp = self.replay
        table = [self.initial.get(slot, tensor) for slot, tensor in enumerate(self.tensors)]
        for slot in range(call.size):
            if slot >= first:
                table[slot] = table[slot].detach()
            elif slot not in self.needed:
                table[slot] = torch.empty(0)
            elif slot < self.arguments:
                table[slot] = self.originals[slot].clone()  # the caller's may be written back to
        call.saved = range(call.size)
        ruled = _nodes.named(_nodes.Transformed, type(self.layer).__name__).apply(call, *table)
        return [output.clone() for output in ruled]  # free to be changed in place

"""The steps of a ruled forward pass that are the same however torch is running."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from . import _nests
from ._call import Call, describe
from ._containers import Container
from ._nests import Slot
from ._state import SETTINGS, Place, differentiable, owners_of, parametrized, survey
from ._substitution import Substitution
from ._torch_private import (
    func_levels,
    in_any_autocast,
    version,
)

if TYPE_CHECKING:
    from ._rule import BackwardModule


class Forward:
    """The steps of one call. Subclasses fill in those that depend on how torch is running."""

    traced = False

    def __init__(
        self,
        rule: "BackwardModule",
        layer: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        before: list[tuple[Place, Any]] | None = None,
    ) -> None:
        self.rule = rule
        self.layer = layer
        self.given = (args, kwargs)
        self.tensors: list[Tensor] = []  # by slot
        call = self.call = Call()
        call.rule, call.layer, call.saves, call.traced = rule, layer, rule._kept, self.traced
        call.args = [_nests.extract(arg, self.tensors) for arg in args]
        self.positional = len(self.tensors)
        call.kwargs = _nests.extract(kwargs, self.tensors)
        self.arguments = len(self.tensors)
        self.originals = list(self.tensors)

        self.owners = owners_of(rule, layer)
        self.evaluated = parametrized(self.owners)
        self.before = survey(self.owners, self.traced) if before is None else before
        self.slots: dict[Tensor, int] = {}  # of the state; tied tensors share one
        self.places = [
            (place, self.slot(value))
            for place, value in self.evaluated + self.before
            if isinstance(value, Tensor)
        ]
        self.used = list(self.tensors)  # by slot, what forward gets
        self.copies: dict[int, int] = {}  # the version of each argument that forward gets a copy of

        # Unless the rule sets it, a keyword gets its true gradient, and so does attached state.
        end = len(self.tensors) if rule._link is not None else self.arguments
        call.defaults = [slot for slot in range(self.positional, end) if self.varies(slot)]
        self.sources = list(call.defaults)  # the slots of which a true gradient may be asked
        if "vjp" in call.saves:
            self.sources += [slot for slot in range(self.positional) if self.varies(slot)]

    def slot(self, tensor: Tensor) -> int:
        if tensor not in self.slots:
            self.slots[tensor] = len(self.tensors)
            self.tensors.append(tensor)
        return self.slots[tensor]

    def varies(self, slot: int) -> bool:
        return self.tensors[slot].requires_grad

    def declares_inplace(self) -> bool:
        return any(owner.__dict__.get("inplace") is True for owner in self.owners)

    def copy_arguments(self, slots: Sequence[int]) -> None:
        """Give forward copies, so that a change in place spares the value and the history."""
        copies: dict[Tensor, Tensor] = {}  # attention tests `query is key`
        for slot in slots:
            tensor = self.tensors[slot]
            if tensor not in copies:
                copies[tensor] = tensor.clone()
            self.used[slot] = copies[tensor]
            self.copies[slot] = 0 if self.traced else _changes(copies[tensor])

    def run(self) -> Any:
        self.prepare()
        return self.finish(self.forward())

    def finish(self, result: Any) -> Any:
        call = self.call
        self.record_state()
        first = len(self.tensors)
        call.shapes = [tensor.shape for tensor in self.tensors]
        call.result = _nests.extract(result, self.tensors)
        call.size = len(self.tensors)
        call.outputs = [s for s in range(first, call.size) if differentiable(self.tensors[s])]
        outputs = [self.tensors[slot] for slot in call.outputs]
        results = self.tensors[first:]
        mutated = self.mutated()
        call.edges = self.edges(outputs) if outputs else []
        if call.edges:
            if len(outputs) > 1:
                call.blanks = [(y.shape, y.dtype, y.device) for y in outputs]
            device = outputs[0].device.type
            if in_any_autocast() and device != "meta" and torch.is_autocast_enabled(device):
                call.autocast = (device, torch.get_autocast_dtype(device))
            if "inputs" in call.saves:
                for slot in mutated:
                    self.tensors[slot] = self.tensors[slot].clone()
            ruled = self.connect(outputs, first)
        else:
            self.check_transparent(result)
            ruled = outputs
        table = list(self.tensors)
        for slot, tensor in zip(call.outputs, ruled, strict=True):
            table[slot] = tensor
        for slot in mutated:
            self.write_back(slot, results, table, first)
        return _nests.fill(call.result, table) if call.edges or mutated else result

    def forward(self) -> Any:
        args, kwargs = self.given
        changed = [
            slot for slot in range(self.arguments) if self.used[slot] is not self.tensors[slot]
        ]
        if changed:
            args = tuple(_nests.fill(arg, self.used) for arg in self.call.args)
            kwargs = _nests.fill(self.call.kwargs, self.used)
        substitution = Substitution(self.traced)
        try:
            for place, slot in self.places:
                if place[1] == "parametrized" or self.used[slot] is not self.tensors[slot]:
                    substitution.put(place, self.used[slot])
            return self.rule._call_impl_forward(*args, **kwargs)
        finally:
            substitution.undo()

    def write_back(self, slot: int, results: list[Tensor], table: list[Tensor], first: int) -> None:
        """Repeat on the caller's tensor what forward did to its copy."""
        original = self.originals[slot]
        if original.is_leaf and original.requires_grad:
            return
        for index, tensor in enumerate(results):
            if tensor is self.used[slot]:
                table[first + index] = original.copy_(table[first + index])
                return
        original.copy_(self.used[slot])

    def check_transparent(self, result: Any) -> None:
        """A result that hides its tensors would go back by their true gradient, unnoticed."""
        if self.call.outputs:
            return
        for leaf in _nests.leaves(result):
            if isinstance(leaf, torch.fx.Proxy):
                raise RuntimeError(
                    f"torch.fx would drop {describe(self.rule, self.layer)}; trace the layer as "
                    "a leaf module, or under torch.no_grad() to get a graph for inference"
                )
            if any(isinstance(v, Tensor) and v.requires_grad for v in _fields(leaf)):
                raise TypeError(
                    f"{describe(self.rule, self.layer)} needs a result made of tensors, tuples, "
                    f"lists, dicts and dataclasses, got a {type(leaf).__name__}"
                )

    def record_state(self) -> None:
        """Note what backward is to find on `self`: this call's tensors, writes and settings."""
        before = {(id(owner), store, name): value for (owner, store, name), value in self.before}
        values: list[tuple[Place, Any]] = [(p, Slot(self.slot(v))) for p, v in self.evaluated]
        settings: dict[Any, dict[str, Any]] = {}
        containers = []
        for place, value in survey(self.owners, traced=False):
            owner, store, name = place
            if before.get((id(owner), store, name), before) is not value:
                values.append((place, _nests.extract(value, self.tensors)))
            elif isinstance(value, Tensor):
                values.append((place, Slot(self.kept_slot(value))))
            elif type(value) in SETTINGS:
                settings.setdefault(owner, {})[name] = value
            elif type(value) in (list, dict) and self.rule._stateless_backward() is None:
                containers.append(Container(owner, name, value))
        self.call.values, self.call.containers = values, containers
        self.call.settings = list(settings.items())

    def kept_slot(self, tensor: Tensor) -> int:
        """The slot from which backward reads a tensor that forward left on its owner."""
        return self.slots[tensor]

    def add(self, tensor: Tensor) -> int:
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def prepare(self) -> None:
        """Choose the tensors that forward gets."""
        raise NotImplementedError

    def mutated(self) -> list[int]:
        """The slots of the arguments whose copies forward changed in place."""
        return [slot for slot, was in self.copies.items() if _changes(self.used[slot]) != was]

    def edges(self, outputs: list[Tensor]) -> list[int]:
        """The slots that the node takes as inputs."""
        raise NotImplementedError

    def connect(self, outputs: list[Tensor], first: int) -> Sequence[Tensor]:
        """Apply the node. `first` is the first slot of the result."""
        raise NotImplementedError


def _changes(tensor: Tensor) -> int:
    return version(func_levels(tensor)[-1])  # a batched tensor leaves the count to what it wraps


def _fields(value: object) -> list[Any]:
    return (
        []
        if isinstance(value, (Tensor, nn.Module))
        else list(getattr(value, "__dict__", {}).values())
    )


def refuse_stray(rule: "BackwardModule", layer: object, stray: str | None) -> None:
    """An attached rule promises true gradients, which its node can give to its inputs only."""
    if stray is not None and rule._link is not None:
        raise RuntimeError(f"the forward pass under {describe(rule, layer)} uses {stray}")

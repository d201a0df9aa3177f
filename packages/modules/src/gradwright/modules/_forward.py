"""Run a layer's forward pass, and put its rule in the graph."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.compiler import is_dynamo_compiling

from . import _nests, _nodes
from ._call import Call, describe
from ._containers import Container
from ._nests import Slot
from ._reach import UNHELD, Stops, only_from, reached, stops_at, stray_among
from ._shortcut import Shortcut
from ._state import SETTINGS, Place, differentiable, memo_of, owners_of, parametrized, survey
from ._substitution import Substitution
from ._torch_private import (
    BUFFERS,
    PARAMETERS,
    ask_of_fakes,
    func_levels,
    has_tangent,
    in_any_autocast,
    in_forward_mode,
    in_func_transform,
    inline_or_eager,
    is_exporting,
    is_func_wrapper,
    jit_tracing_state,
    share_memory,
    version,
)
from ._true_vjp import KeptGraph, Replay, TracedGraph, alias, stand_in

if TYPE_CHECKING:
    from ._rule import BackwardModule


@inline_or_eager
def apply_rule(rule: "BackwardModule", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return what forward returns, with `rule` in place of its derivative."""
    traced = is_dynamo_compiling()
    transformed = in_func_transform() or in_forward_mode()
    if not (torch.is_grad_enabled() or transformed):
        return rule._call_impl_forward(*args, **kwargs)
    exporting = is_exporting() or (not traced and jit_tracing_state())
    if not (traced or transformed or exporting or kwargs) and len(args) == 1:
        x = args[0]
        shortcut: Any = getattr(rule.__dict__.get("_memo"), "shortcut", None)
        plain = type(x) is Tensor and x.requires_grad and not is_func_wrapper(x)
        # A shallow copy of a rule shares its memo, but not its shortcut.
        mine = shortcut is not None and shortcut.call.rule is rule
        if plain and mine and not in_any_autocast() and shortcut.holds():
            return _take_shortcut(rule, shortcut, x)
    layer = rule.get_layer()
    if exporting:
        raise RuntimeError(
            f"torch.export and torch.jit.trace would drop {describe(rule, layer)}; do it under "
            "torch.no_grad() to get a program for inference, or use torch.compile"
        )
    if not args and kwargs:
        args, kwargs = rule._first_as_positional(kwargs)
    if traced and transformed:
        # Dynamo answers an exception by running this function eagerly, where the rule holds.
        raise RuntimeError(
            f"torch.compile would drop {describe(rule, layer)} inside a torch.func transform; "
            "pass fullgraph=False to run it eagerly"
        )
    kind = _TracedForward if traced else _TransformedForward if transformed else _EagerForward
    return kind(rule, layer, args, kwargs).run()


def _take_shortcut(rule: "BackwardModule", shortcut: Shortcut, x: Tensor) -> Any:
    pure = shortcut.elementary  # it changes neither its input nor its layer
    was = pure or version(x)
    source = stand_in(x) if shortcut.needs_alias else x
    y = shortcut.forward(source)
    call = shortcut.call_for(x)
    if not pure and version(x) != was:
        raise late_mutation(rule, call.layer)
    if type(y) is Tensor and y.is_floating_point() and (pure or shortcut.holds()):
        if rule._link is not None and y is not source and not only_from(y, source):
            refuse_stray(rule, call.layer, stray_among([y], [source]))
        true_vjp = shortcut.true_vjp(y, source) if shortcut.keeps_vjp else None
        y = y.detach().clone() if y is x or share_memory(y, x) else y.detach()
        return shortcut.apply((shortcut, call, y, true_vjp), x)
    # Forward did something new: finish as the general path would have.
    memo_of(rule).shortcut = None
    before = [
        ((owner, "attribute", name), value)
        for owner, _, then in shortcut.attributes
        for name, value in then.items()
    ]
    general = _EagerForward(rule, call.layer, (x,), {}, before)
    general.prepare(used=source)
    return general.finish(y)


class _Forward:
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


class _EagerForward(_Forward):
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


class _TransformedForward(_Forward):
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


class _TracedForward(_Forward):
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


def _changes(tensor: Tensor) -> int:
    return version(func_levels(tensor)[-1])  # a batched tensor leaves the count to what it wraps


def _versions(*groups: list[Tensor]) -> str:
    return str([version(tensor) for group in groups for tensor in group])


def _fields(value: object) -> list[Any]:
    return (
        []
        if isinstance(value, (Tensor, nn.Module))
        else list(getattr(value, "__dict__", {}).values())
    )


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


def refuse_stray(rule: "BackwardModule", layer: object, stray: str | None) -> None:
    """An attached rule promises true gradients, which its node can give to its inputs only."""
    if stray is not None and rule._link is not None:
        raise RuntimeError(f"the forward pass under {describe(rule, layer)} uses {stray}")

"""The steps of a ruled forward pass that are the same however torch is running."""

import weakref
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .._runtime.aliases import LostAlias
from .._runtime.call import BoundRule, Call, TrueVjp, describe
from .._runtime.true_vjp import is_weight
from .._shared import nests
from .._shared.nests import Placeholder
from .._shared.torch_private import (
    has_tangent,
    in_any_autocast,
    layers_of,
    outside_transforms,
    share_memory,
    version_of,
)
from .._state.arguments import Swaps, lend, take_back
from .._state.containers import Container, Entry, inner_entries
from .._state.owners import (
    SETTINGS,
    Place,
    differentiable,
    holdings,
    memo_of,
    owners_of,
    parametrized,
)
from .._state.substitution import substituted
from .._state.templates import indices_in, object_hiding_tensors

# Called as `around(forward, *args, **kwargs)`, to run forward in a context of its own.
Around = Callable[..., Any]


class Forward:
    """Runs forward on stand-ins for its tensors, and then puts one node behind the result.

    The steps are `prepare`, `forward` and `finish`; a subclass fills in what depends on the mode.
    """

    traced = False

    def __init__(
        self,
        rule: BoundRule,
        layer: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        around: Around | None = None,
        inplace: bool | None = None,
    ) -> None:
        self.rule, self.layer, self.given = rule, layer, (args, kwargs)
        self.attached, self.around = rule._is_attached(), around
        self.saves = tuple([kind for kind in rule._kept if rule.needs_true_grad or kind != "vjp"])
        self.tensors: list[Tensor] = []  # the call's table
        self.args = [nests.extract(arg, self.tensors) for arg in args]
        positional = len(self.tensors)
        self.kwargs = nests.extract(kwargs, self.tensors)
        self.arguments = len(self.tensors)
        self.originals = list(self.tensors)
        self.inputs = self.args
        if rule._ready_made:  # however the inputs after the first were passed, it treats them alike
            self.inputs = self.args + [t for t in self.kwargs.values() if indices_in(t)]
            positional = len(indices_in(self.inputs[:1]))

        self.owners = owners_of(rule, layer)
        self.known_inplace = inplace
        self.inplace = inplace or any(
            owner.__dict__.get("inplace") is True for owner in self.owners
        )
        # A parametrization is the model's code, in which rules on functions hold.
        if around is not None and inplace is None:
            self.evaluated = around(parametrized, self.owners)
        else:
            self.evaluated = parametrized(self.owners)
        self.before = holdings(self.owners, self.traced)
        self.indices: dict[Tensor, int] = {}  # of the owners' tensors; tied ones share an index
        self.places = [
            (place, self.index_of(value))
            for place, value in self.evaluated + self.before
            if isinstance(value, Tensor)
        ]
        self.values: list[Any] = [(p, Placeholder(self.indices[v])) for p, v in self.evaluated]
        self.settings: dict[Any, dict[str, Any]] = {}
        self.containers: list[Container] = []
        self.inner: list[Entry] = []
        self.reads_self = not (self.traced or rule._ready_made)
        self.inner_before = self.inner_entries(self.before) if self.reads_self else {}
        self.used = list(self.tensors)  # by index, what forward gets
        self.copies: dict[int, int] = {}  # the version of each argument that forward gets a copy of

        # Unless the rule sets it, a keyword gets its true gradient, and so does attached state.
        end = len(self.tensors) if self.attached else self.arguments
        self.defaults = [index for index in range(positional, end) if self.varies(index)]
        # The tensors of which a true gradient may be asked.
        self.sources = list(self.defaults if rule.needs_true_grad else ())
        if "vjp" in self.saves:
            self.sources += [index for index in range(positional) if self.varies(index)]

    def index_of(self, tensor: Tensor) -> int:
        if tensor not in self.indices:
            self.indices[tensor] = self.add(tensor)
        return self.indices[tensor]

    def varies(self, index: int) -> bool:
        return self.tensors[index].requires_grad

    def copy_arguments(self) -> None:
        """Give forward copies, so that a change in place spares the value and the history."""
        copies: dict[Tensor, Tensor] = {}  # attention tests `query is key`
        # An op's other arguments are not copied: batch norm updates its own without a trace.
        changed = indices_in(self.args[:1]) if self.known_inplace else []
        for index, tensor in enumerate(self.originals):
            may_change = self.known_inplace is None or index in changed or tensor in copies
            if may_change and differentiable(tensor):
                if tensor not in copies:
                    copies[tensor] = tensor.clone()
                    copies[tensor].__dict__.update(_attributes(tensor))
                self.used[index], self.copies[index] = copies[tensor], _changes(copies[tensor])

    def run(self) -> Any:
        self.prepare()
        return self.finish(*self.forward())

    def finish(self, result: Any, snapshot: Any) -> Any:
        if not self.traced:  # Dynamo traces backward at once, so the owners still hold it all
            self.note_state()
        first = self.first = len(self.tensors)
        self.result = nests.extract(snapshot, self.tensors)
        results = self.tensors[first:]
        self.outputs = [first + at for at, y in enumerate(results) if differentiable(y)]
        outputs = [self.tensors[index] for index in self.outputs]
        mutated = self.mutated()
        edges = self.edges(outputs) if outputs else []
        self.check_transparent(result)
        if not outputs and self.arguments:
            self.check_idle(results)
        if edges:
            if "inputs" in self.saves:
                for index in mutated:
                    self.tensors[index] = self.tensors[index].clone()
            ruled = self.connect(edges, outputs)
        else:
            ruled = outputs
        table = list(self.tensors)
        for index, tensor in zip(self.outputs, ruled, strict=True):
            if not self.traced and type(tensor) is Tensor:
                tensor.__dict__.update(_attributes(table[index]))
            table[index] = tensor
        for index in mutated:
            self.write_back(index, results, table)
        if edges and not self.traced and self.known_inplace is None:
            self.note_aliases(outputs, table)
        return nests.fill(self.result, table) if edges or mutated else result

    def note_aliases(self, outputs: list[Tensor], table: list[Tensor]) -> None:
        """Watch each result that the layer made as a view of an argument or of another result."""
        earlier = list(zip(self.used, self.originals, strict=False))
        for index, output in zip(self.outputs, outputs, strict=True):
            copy, memory = table[index], layers_of(output)[-1]
            # Two results count only if they are one: the parts of a split have no entry in common.
            same = [pair for pair in earlier[self.arguments :] if pair[0] is output]
            for plain, source in earlier[: self.arguments] + same:
                has_graphs = source.grad_fn is not None and copy.grad_fn is not None
                if has_graphs and source is not copy and _overlap(memory, layers_of(plain)[-1]):
                    lost = LostAlias(describe(self.rule, self.layer), source, copy)
                    alive = memo_of(self.rule).lost_aliases
                    alive.add(weakref.ref(lost, alive.discard))
            earlier.append((output, copy))

    def record(
        self,
        edges: list[int],
        true_vjp: TrueVjp | None,
        saved: Sequence[int] = (),
        held: Sequence[tuple[int, Tensor, int]] = (),
    ) -> Call:
        outputs = [self.tensors[index] for index in self.outputs]
        device = outputs[0].device.type
        casts = in_any_autocast() and device != "meta" and torch.is_autocast_enabled(device)
        return Call(
            rule=self.rule,
            layer=self.layer,
            saves=self.saves,
            traced=self.traced,
            autocast=(device, torch.get_autocast_dtype(device)) if casts else None,
            in_scope=self.around if self.known_inplace is None else None,  # only ops know that
            size=len(self.tensors),
            shapes=[tensor.shape for tensor in self.tensors[: self.first]],
            args=self.args,
            kwargs=self.kwargs,
            inputs=self.inputs,
            weights=[i for i, t in enumerate(self.originals) if is_weight(t, self.traced)],
            result=self.result,
            edges=edges,
            outputs=self.outputs,
            output_specs=[(y.shape, y.dtype, y.device) for y in outputs] if outputs[1:] else (),
            defaults=self.defaults,
            true_vjp=true_vjp,
            saved=saved,
            held=held,
            values=self.values,
            settings=self.settings,
            containers=self.containers,
            inner=self.inner,
        )

    def forward(self) -> tuple[Any, Any]:
        """What the layer returns, and a copy of the containers in that."""
        substitutes = [
            (place, self.used[index])
            for place, index in self.places
            if place[1] == "parametrized" or self.used[index] is not self.tensors[index]
        ]
        forward, (args, kwargs) = self.forward_of(self.rule), self.given
        swaps: Swaps = []
        try:
            args = tuple(
                lend(*pair, self.used, swaps) for pair in zip(args, self.args, strict=True)
            )
            kwargs = {key: lend(kwargs[key], self.kwargs[key], self.used, swaps) for key in kwargs}
            result = substituted(substitutes, lambda: forward(*args, **kwargs), self.traced)
            # The result may hold a container that is about to get the caller's tensors back.
            return result, nests.map_leaves(lambda tensor: tensor, result)
        finally:
            for value in (*self.given[0], *self.given[1].values()):
                if swaps and not isinstance(value, Tensor):
                    take_back(value, swaps)

    def forward_of(self, rule: BoundRule) -> Callable[..., Any]:
        forward = rule._call_impl_forward
        return forward if self.around is None else partial(self.around, forward)

    def write_back(self, index: int, results: list[Tensor], table: list[Tensor]) -> None:
        """Repeat on the caller's tensor what forward did to its copy."""
        original = self.originals[index]
        if original.is_leaf and original.requires_grad and not self.known_inplace:
            return
        others = [] if self.traced or self.known_inplace else self.originals
        if any(other is not original and _have_common_entry(original, other) for other in others):
            raise RuntimeError(
                f"the forward pass under {describe(self.rule, self.layer)} changed an input in "
                "place that overlaps another, but gets a copy of each; change it out of place"
            )
        if self.used[index].shape != original.shape:
            self.reshape(original, self.used[index].shape)
        for position, tensor in enumerate(results):
            if tensor is self.used[index]:
                table[self.first + position] = original.copy_(table[self.first + position])
                return
        original.copy_(self.used[index])

    def reshape(self, original: Tensor, shape: torch.Size) -> None:
        """Repeat a `squeeze_` or an `unsqueeze_`."""
        if [n for n in original.shape if n != 1] != [n for n in shape if n != 1]:
            raise RuntimeError(
                f"the forward pass under {describe(self.rule, self.layer)} changed the shape of an "
                "input in place; use the op that returns a new tensor, as `t` for `t_`"
            )
        original.squeeze_()
        for axis in [axis for axis, n in enumerate(shape) if n == 1]:
            original.unsqueeze_(axis)

    def check_transparent(self, result: Any) -> None:
        """A result that hides its tensors would go back by their true gradient, unnoticed."""
        if type(self.result) is Placeholder or (self.traced and self.outputs):
            return
        if any(isinstance(leaf, torch.fx.Proxy) for leaf in nests.leaves(result)):
            raise RuntimeError(
                f"torch.fx would drop {describe(self.rule, self.layer)}; trace the layer as "
                "a leaf module, or under torch.no_grad() to get a graph for inference"
            )
        hiding = object_hiding_tensors(result)
        if hiding is not None:
            raise TypeError(
                f"{describe(self.rule, self.layer)} needs a result made of tensors, tuples, "
                f"lists, dicts and dataclasses, got a {type(hiding).__name__}"
            )

    def check_idle(self, results: list[Tensor]) -> None:
        """A rule has no say in an integer or a boolean, which autograd takes for a constant."""
        levels = (t for x in self.originals for t in ([x] if self.traced else layers_of(x)))
        varies = any(level.requires_grad for level in levels)
        varies = varies or (not self.traced and any(map(has_tangent, self.originals)))
        # On a module, one that only adjusts the true gradient is right to leave none.
        adjusts = self.known_inplace is None and self.rule._ready_made and "vjp" in self.saves
        if results and varies and not adjusts:
            raise RuntimeError(
                f"{describe(self.rule, self.layer)} cannot act: a result of dtype "
                f"{results[0].dtype} is not differentiable. Put the rule on a module that returns "
                "floating-point numbers, such as `(x > 0).to(x.dtype)` or `rules.Spike`"
            )

    def note_state(self) -> None:
        """Note what backward is to find on `self`: this call's tensors, writes and settings."""
        before = {(id(owner), store, name): value for (owner, store, name), value in self.before}
        after = holdings(self.owners, traced=False)
        for place, value in after:
            owner, store, name = place
            if before.get((id(owner), store, name), before) is not value:
                self.values.append((place, nests.extract(value, self.tensors)))
            elif isinstance(value, Tensor):
                self.values.append((place, Placeholder(self.kept_index(value))))
            elif type(value) in SETTINGS:
                self.settings.setdefault(owner, {})[name] = value
            elif type(value) in (list, dict) and self.reads_self:
                self.containers.append(Container(owner, name, value))
        if self.reads_self:
            written = memo_of(self.rule).written_inside
            for key, entry in self.inner_entries(after).items():
                if key not in self.inner_before or self.inner_before[key][2] is not entry[2]:
                    written.add(key)
                if key in written:
                    self.inner.append(entry)

    def inner_entries(self, held: list[tuple[Place, Any]]) -> dict[Any, Entry]:
        values = [value for _, value in held if type(value) not in SETTINGS]
        return {(id(e[0]), e[1]): e for value in values for e in inner_entries(value)}

    def kept_index(self, tensor: Tensor) -> int:
        """The index from which backward reads a tensor that forward left on its owner."""
        return self.indices[tensor]

    def add(self, tensor: Tensor) -> int:
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def prepare(self) -> None:
        """Choose the tensors that forward gets."""
        raise NotImplementedError

    def mutated(self) -> list[int]:
        """The indices of the arguments whose copies forward changed in place."""
        return [index for index, was in self.copies.items() if _changes(self.used[index]) != was]

    def edges(self, outputs: list[Tensor]) -> list[int]:
        """The indices that the node takes as inputs."""
        raise NotImplementedError

    def connect(self, edges: list[int], outputs: list[Tensor]) -> Sequence[Tensor]:
        """Record the call, and return its outputs with the node behind them."""
        raise NotImplementedError


def _overlap(a: Tensor, b: Tensor) -> bool:
    is_dense = type(a) is Tensor and a.layout is torch.strided and not a.is_nested
    return is_dense and share_memory(a, b)


def _have_common_entry(a: Tensor, b: Tensor) -> bool:
    a, b = layers_of(a)[-1], layers_of(b)[-1]
    if not _overlap(a, b) or a.dtype != b.dtype:
        return False
    size = a.untyped_storage().nbytes() // a.element_size()
    with outside_transforms():
        marks = torch.zeros(size, dtype=torch.bool, device="cpu")
        of_a, of_b = (marks.as_strided(t.shape, t.stride(), t.storage_offset()) for t in (a, b))
        of_a.fill_(True)
        return bool(of_b.any())


def _attributes(tensor: Tensor) -> dict[str, Any]:
    """What the user has set on a tensor. That of a subclass may hold its data."""
    return tensor.__dict__ if type(tensor) in (Tensor, torch.nn.Parameter) else {}


def _changes(tensor: Tensor) -> int:
    return version_of(layers_of(tensor)[-1])  # a batched tensor leaves the count to what it wraps


@cache
def named(function: type[Function], layer_name: str) -> Any:
    """A subclass of `function` whose nodes are named after the layer's class."""
    return type(f"{layer_name}AutoGrad", (function,), {})


def refuse_stray(rule: BoundRule, layer: object, stray: str | None) -> None:
    """The node can give gradients to its inputs only, so forward may use nothing else."""
    if stray is not None:
        raise RuntimeError(f"the forward pass under {describe(rule, layer)} uses {stray}")

"""One run of a rule's `backward` or `jvp`, on views that hold the state of one call."""

import threading
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from . import _nests
from ._call import Call, Gradients, describe
from ._containers import Container
from ._nests import Slot
from ._state import Stale, contents, memo_of, view_of
from ._torch_private import BUFFERS, CHILDREN, backward_will_reach, version


class _Running(threading.local):
    backward: "BackwardPass | None" = None


running = _Running()


class BackwardPass:
    """What a rule sees as `self`, and what it hands back.

    `tensors` has an entry per slot of the call, None where the tensor was not kept. `wanted` says
    which of the node's inputs require a gradient. `node`, if given, tells which of those the
    running pass will use.
    """

    cotangents: Gradients = ()
    shown: tuple[tuple[Container, Any, Any], ...] = ()  # what backward got of each, and its entries

    def __init__(
        self, call: Call, tensors: list[Any], wanted: Sequence[bool], node: Any = None
    ) -> None:
        self.call = call
        self.tensors = tensors
        self.wanted = wanted
        self.node = node
        self.collected: dict[int, Tensor] = {}
        self.true_gradients: dict[int, Tensor | None] = {}
        self.views: dict[Any, Any] = {}
        self.initial: list[tuple[Any, Any, dict[tuple[str, str], Any]]] = []

    def culprit(self) -> str:
        return describe(self.call.rule, self.call.layer)

    def run(self, cotangents: Gradients) -> list[Tensor | None]:
        """Given a cotangent or None per output of the node, return a gradient per input."""
        call = self.call
        self.cotangents = cotangents
        arguments = self._per_result(cotangents)
        gradients = self.invoke(self._gradients, arguments)
        return [
            gradients.get(slot) if wanted else None
            for slot, wanted in zip(call.edges, self.wanted, strict=True)
        ]

    def invoke(self, method: Callable[[Any, Any], Any], argument: Any) -> Any:
        """Call `method(view of the rule, argument)` under the call's autocast state."""
        call = self.call
        if call.traced:
            return self._under_autocast(method, argument)
        outer, running.backward = running.backward, self
        try:
            result = self._under_autocast(method, argument)
            self._keep_writes()
            return result
        finally:
            running.backward = outer
            # Break the cycles, so that the call's tensors are freed without the collector.
            for view in self.views.values():
                view.__dict__.pop("forward", None)
            self.views, self.initial, self.shown = {}, [], ()

    def _under_autocast(self, method: Callable[[Any, Any], Any], argument: Any) -> Any:
        rule = self.view(self.call.rule)
        if self.call.autocast is None:
            return method(rule, argument)
        with torch.autocast(self.call.autocast[0], self.call.autocast[1]):
            return method(rule, argument)

    def _gradients(self, rule: Any, cotangents: Sequence[Any]) -> dict[int, Any]:
        gradients = self.collected
        self.take(rule._call_impl_backward(*cotangents))
        unset = [slot for slot in self.call.defaults if slot not in gradients and self.needs(slot)]
        missing = [slot for slot in unset if slot not in self.true_gradients]
        self.true_gradients.update(self._true(missing, self.cotangents))
        for slot in unset:
            gradient = self.true_gradients[slot]
            if gradient is not None:
                gradients[slot] = gradient
        return gradients

    # The result, entry by entry

    def result_entries(self) -> list[int | None]:
        """Per argument of `backward`, the index of the node's output, or None if it has none."""
        result = self.call.result
        entries: list[Any] = []
        for item in result if isinstance(result, (tuple, list)) else [result]:
            entries += _nests.slots(item) or [None]
        outputs = list(self.call.outputs)
        return [outputs.index(slot) if slot in outputs else None for slot in entries]

    def _per_result(self, cotangents: Gradients) -> Gradients:
        if type(self.call.result) is Slot:
            return cotangents
        filled = list(cotangents)
        for index, (shape, dtype, device) in enumerate(self.call.blanks):
            if filled[index] is None:
                filled[index] = torch.zeros(shape, dtype=dtype, device=device)
        self.cotangents = filled
        return [None if index is None else filled[index] for index in self.result_entries()]

    def per_output(self, given: Sequence[Any], what: str) -> list[Tensor | None]:
        """Turn one value per entry of the result into one per output of the node."""
        entries = self.result_entries()
        if len(given) != len(entries):
            raise RuntimeError(
                f"{self.culprit()} gave {len(given)} {what} for {len(entries)} outputs; "
                "give one per output, or None"
            )
        return [value for value, index in zip(given, entries, strict=True) if index is not None]

    # What backward returns

    def take(self, returned: Any) -> None:
        args = self.call.args
        given = list(returned) if isinstance(returned, (tuple, list)) else [returned]
        if len(args) == 1 and isinstance(args[0], (tuple, list)) and len(given) == len(args[0]):
            bare = len(given) > 1 or not isinstance(given[0], (tuple, list))
            given = [given] if bare else given
        too_many = any(gradient is not None for gradient in given[len(args) :])
        too_few = any(
            slot in self.call.edges for arg in args[len(given) :] for slot in _nests.slots(arg)
        )
        if too_many or too_few:
            raise RuntimeError(
                f"{self.culprit()} returned {len(given)} gradients for {len(args)} positional "
                "inputs; return a gradient or None for each"
            )
        for position, (template, gradient) in enumerate(zip(args, given, strict=False)):
            self._take_nested(template, gradient, f"input {position}")

    def _take_nested(self, template: Any, gradient: Any, label: str) -> None:
        if gradient is None:
            return
        if isinstance(template, Slot):
            self._collect(template.index, gradient, label)
            return
        keys: Any = None
        if isinstance(template, (tuple, list)) and isinstance(gradient, (tuple, list)):
            keys = range(len(template)) if len(gradient) == len(template) else None
        elif isinstance(template, dict) and isinstance(gradient, dict):
            keys = list(gradient) if all(key in template for key in gradient) else None
        if keys is not None:
            for key in keys:
                self._take_nested(template[key], gradient[key], f"{label}[{key!r}]")
            return
        parts, parts_given = _nests.leaves(template), _nests.leaves(gradient)
        if (
            type(gradient) is type(template)
            and _nests.slots(template)
            and not (isinstance(template, (tuple, list, dict)))
        ):  # a dataclass
            for part, given in zip(parts, parts_given, strict=True):
                if isinstance(part, Slot):
                    self._take_nested(part, given, label)
            return
        raise RuntimeError(
            f"{self.culprit()} returned a {type(gradient).__name__} for {label}, which is a "
            f"{type(template).__name__}; return None, or gradients nested as that input is"
        )

    def _collect(self, slot: int, gradient: Any, label: str) -> None:
        shape = self.call.shapes[slot]
        if not isinstance(gradient, Tensor):
            raise RuntimeError(
                f"{self.culprit()} gave a {type(gradient).__name__} as the gradient of {label}; "
                "give a tensor or None"
            )
        if gradient.shape != shape:
            raise RuntimeError(
                f"{self.culprit()} gave a gradient of shape {tuple(gradient.shape)} for {label}, "
                f"which has shape {tuple(shape)}; sum over broadcast axes, or reshape it"
            )
        earlier = self.collected.get(slot)
        self.collected[slot] = gradient if earlier is None else earlier + gradient

    # What a rule may ask for

    def needs(self, slot: int) -> bool:
        if slot not in self.call.edges:
            return False
        index = self.call.edges.index(slot)
        if not self.wanted[index]:
            return False
        return self.node is None or backward_will_reach(self.node.next_functions[index][0])

    def needs_input_grad(self) -> tuple[bool, ...]:
        return tuple(any(self.needs(slot) for slot in _nests.slots(arg)) for arg in self.call.args)

    def slot_of(self, tensor: Tensor) -> int | None:
        # From the end, so that a parameter that is also an argument counts as the parameter.
        for slot in reversed(self.call.edges):
            if self.tensors[slot] is tensor:
                return slot
        return None

    def set_grad_of(self, tensor: Tensor | None, grad: Tensor | None) -> Tensor | None:
        if tensor is None or grad is None:
            return None
        slot = self.slot_of(tensor)
        if slot is not None:
            self._collect(slot, grad, "the tensor passed to `set_grad_of`")
            return self.collected[slot]
        if tensor.requires_grad:
            raise RuntimeError(
                f"{self.culprit()} called `set_grad_of` on a tensor of shape "
                f"{tuple(tensor.shape)} that its node cannot reach; pass an argument of the call, "
                "or a parameter read from `self`"
            )
        return None

    def vjp(self, given: Sequence[Any]) -> Any:
        call = self.call
        self.require("vjp")
        cotangents = self.per_output(given, "cotangents to `vjp`")
        slots = _nests.slots(call.args)
        if (
            all(a is b for a, b in zip(cotangents, self.cotangents, strict=False))
            and self.cotangents
        ):
            slots = slots + [slot for slot in call.defaults if slot not in self.collected]
        gradients = self._true([slot for slot in slots if self.needs(slot)], cotangents)
        self.true_gradients.update({s: g for s, g in gradients.items() if s in call.defaults})
        table: list[Tensor | None] = [None] * call.size
        like = next((cotangent for cotangent in cotangents if cotangent is not None), None)
        for slot in _nests.slots(call.args):
            if slot in gradients and like is not None:
                gradient = gradients[slot]
                table[slot] = like.new_zeros(call.shapes[slot]) if gradient is None else gradient
        nested = [_nests.fill(arg, table) if _nests.slots(arg) else None for arg in call.args]
        return nested[0] if len(nested) == 1 else tuple(nested)

    def _true(self, slots: list[int], cotangents: Gradients) -> dict[int, Tensor | None]:
        if not slots or self.call.true_vjp is None:
            return dict.fromkeys(slots)
        return dict(zip(slots, self.call.true_vjp(self.tensors, slots, cotangents), strict=True))

    def require(self, kind: str) -> None:
        if kind not in self.call.saves:
            raise RuntimeError(
                f"{self.culprit()} used `{kind}`, which was not kept for it; add {kind!r} to its "
                f"class attribute `saves`, now {self.call.saves}"
            )

    def read(self, name: str) -> Any:
        """The value of `inputs`, `outputs`, `kwargs` or `needs_input_grad`."""
        call = self.call
        if name == "needs_input_grad":
            return self.needs_input_grad()
        if name == "kwargs":
            if _nests.slots(call.kwargs):
                self.require("inputs")
            return dict(_nests.fill(call.kwargs, self.tensors) or {})
        if name == "outputs":
            self.require(name)
            return _nests.fill(call.result, self.tensors)
        args = self.positional()
        return args[0] if len(args) == 1 else args or None

    def positional(self) -> list[Any]:
        self.require("inputs")
        return [_nests.fill(arg, self.tensors) for arg in self.call.args]

    # Views

    def view(self, owner: Any) -> Any:
        """The stand-in for the rule, the layer or one of its descendants."""
        if owner in self.views:
            return self.views[owner]
        call = self.call
        view = self.views[owner] = view_of(owner, self._values(owner), call.traced)
        if not call.traced:
            self.initial.append((owner, view, dict(contents(view))))
        put = object.__setattr__
        if owner is call.rule or owner is call.layer:
            put(view, "_pass", self)
        if isinstance(owner, nn.Module):
            children = getattr(owner, CHILDREN).items()
            put(view, CHILDREN, {name: self._child(name, child) for name, child in children})
            self._rebind_rules(owner, view)
        elif not call.traced:
            view.__dict__.pop("_layer", None)  # made when first asked for
        else:
            put(view, "_layer", None if call.layer is None else self.view(call.layer))
        if owner is call.rule and call.traced:
            put(view, "set_grad_of", self.set_grad_of)
        if owner is call.rule and owner is not call.layer and owner._state is not None:
            put(view, "_state", self.view(owner._state))
        if owner is call.layer and "_inputs" in owner.__dict__:
            self._serve_host(view)
        return view

    def _child(self, name: str, child: Any) -> Any:
        return child if child is None or name == "parametrizations" else self.view(child)

    def _rebind_rules(self, module: Any, view: Any) -> None:
        """Make the rules on `module` run on its view, and this call's own rule not at all."""
        own = module.__dict__.get("_backward_module")
        if own is not None:
            bound = self.view(own) if own is self.call.rule else own._bound_to(view)
            object.__setattr__(view, "_backward_module", bound)
        attached = module.__dict__.get("forward")
        if hasattr(attached, "_rebound"):
            object.__setattr__(view, "forward", attached._rebound(view, module is self.call.layer))

    def _serve_host(self, view: Any) -> None:
        """AnalogVNN's `Layer` serves `inputs` and `outputs` from attributes of its own."""
        if "inputs" in self.call.saves:
            view._inputs = SimpleNamespace(args=self.positional(), kwargs={})
        view._outputs = self.read("outputs") if "outputs" in self.call.saves else None

    def _values(self, owner: Any) -> dict[tuple[str, str], Any]:
        call = self.call
        live = set() if call.traced else memo_of(call.rule).written_by_backward
        values: dict[tuple[str, str], Any] = {}
        for holder, settings in call.settings:
            if holder is owner:
                values = {("attribute", k): v for k, v in settings.items() if k not in live}
        for container in call.containers:
            if container.owner is owner and not (
                container.name in live and vars(owner).get(container.name) is not container.original
            ):
                shown = values["attribute", container.name] = container.for_backward(live)
                self.shown += ((container, shown, shown.copy()),)
        table = list(self.tensors)
        for slot, tensor, expected in call.held:
            if version(tensor) != expected:
                table[slot] = Stale(
                    f"a tensor of shape {tuple(tensor.shape)} that {self.culprit()} reads from "
                    "`self` has been modified by an inplace operation since forward; "
                    "change it after backward"
                )
        for (holder, store, name), template in call.values:
            if holder is owner and not (store == BUFFERS and name in live):
                values[store, name] = _nests.fill(template, table)
        return values

    def _keep_writes(self) -> None:
        """What backward assigned on a view goes on the object that it stands for."""
        for container, shown, before in self.shown:
            container.keep_writes(shown, before, memo_of(self.call.rule).written_by_backward)
        for owner, view, initial in self.initial:
            for key, value in contents(view):
                if key not in initial or initial[key] is not value:
                    store, name = key
                    (vars(owner) if store == "attribute" else vars(owner)[store])[name] = value
                    memo_of(self.call.rule).written_by_backward.add(name)
                elif key[0] == BUFFERS and isinstance(value, Tensor):
                    held = (v for _, tensor, v in self.call.held if tensor is value)
                    if any(version(value) != expected for expected in held):
                        memo_of(self.call.rule).written_by_backward.add(key[1])

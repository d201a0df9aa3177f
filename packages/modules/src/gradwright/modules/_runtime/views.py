"""What backward sees as `self`.

A *view* of a rule or a module is a shallow copy that holds the state of one call, so backward finds
`self.weight` as that call's forward did, whatever has happened to the layer since.
"""

from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._shared import nests
from .._shared.torch_private import BUFFERS, CHILDREN, PARAMETERS, version_of
from .._state.containers import Container
from .._state.owners import INTERNALS, STATE_NAME, memo_of
from .._state.tracing import traced_attributes
from .call import Call


class Views:
    """The views for one run of backward, made on demand. `backward` is that run."""

    def __init__(self, call: Call, tensors: list[Any], backward: Any) -> None:
        self.call, self.tensors, self.backward = call, tensors, backward
        self.made: dict[Any, Any] = {}
        self.initial: list[tuple[Any, Any, dict[tuple[str, str], Any]]] = []  # owner, view, entries
        self.shown: list[tuple[Container, Any, Any]] = []  # what backward got, and its entries

    def of(self, owner: Any) -> Any:
        """The view of the rule, the layer or one of its descendants."""
        if owner in self.made:
            return self.made[owner]
        call, put = self.call, object.__setattr__
        view = self.made[owner] = view_of(owner, self._values(owner), call.traced)
        if not call.traced:
            self.initial.append((owner, view, dict(_contents(view))))
        if owner is call.rule or owner is call.layer:
            put(view, "_pass", self.backward)
        if isinstance(owner, nn.Module):
            children = dict(getattr(owner, CHILDREN).items())
            named = [n for n in children if children[n] is not None and n != "parametrizations"]
            put(view, CHILDREN, {**children, **{name: self.of(children[name]) for name in named}})
            self._rebind_rules(owner, view)
        elif not call.traced:
            view.__dict__.pop("_layer", None)  # made when first asked for
        else:
            put(view, "_layer", None if call.layer is None else self.of(call.layer))
        if owner is call.rule and call.traced:
            put(view, "set_grad_of", self.backward.set_grad_of)
        if owner is call.rule and owner is not call.layer and owner._state is not None:
            put(view, "_state", self.of(owner._state))
        if owner is call.layer and "_inputs" in owner.__dict__:
            self._serve_analogvnn(view)
        if call.in_scope is not None and not call.rule._ready_made:
            # A backward that runs the layer again, as a reversible one does, meets the same rules.
            put(view, "forward", partial(call.in_scope, view.forward))
        return view

    def _rebind_rules(self, module: Any, view: Any) -> None:
        """Make the rules on `module` run on its view, and this call's own rule not at all."""
        own = module.__dict__.get("_backward_module")
        if own is not None:
            bound = self.of(own) if own is self.call.rule else bound_to(own, view)
            object.__setattr__(view, "_backward_module", bound)
        attached = module.__dict__.get("forward")
        if hasattr(attached, "_rebound"):
            object.__setattr__(view, "forward", attached._rebound(view, module is self.call.layer))

    def _serve_analogvnn(self, view: Any) -> None:
        """AnalogVNN's `Layer` serves `inputs` and `outputs` from attributes of its own."""
        if "inputs" in self.call.saves:
            view._inputs = SimpleNamespace(args=self.backward.positional(), kwargs={})
        view._outputs = self.backward.read("outputs") if "outputs" in self.call.saves else None

    def _values(self, owner: Any) -> dict[tuple[str, str], Any]:
        call = self.call
        live = set() if call.traced else memo_of(call.rule).written_by_backward
        settings = {} if call.traced else call.settings.get(owner, {})
        values = {("attribute", name): v for name, v in settings.items() if name not in live}
        for container in call.containers:
            if container.owner is owner and not (
                container.name in live and vars(owner).get(container.name) is not container.original
            ):
                shown = values["attribute", container.name] = container.for_backward(live)
                self.shown.append((container, shown, shown.copy()))
        table = list(self.tensors)
        for index, tensor, expected in call.held:
            if version_of(tensor) != expected:
                table[index] = Stale(
                    f"a tensor of shape {tuple(tensor.shape)} that {call.culprit()} reads from "
                    "`self` has been modified by an inplace operation since forward; "
                    "change it after backward"
                )
        for (holder, store, name), template in call.values:
            if holder is owner and not (store == BUFFERS and name in live):
                values[store, name] = nests.fill(template, table)
        return values

    def keep_writes(self) -> None:
        """What backward assigned on a view goes on the object that it stands for."""
        for container, shown, before in self.shown:
            container.keep_writes(shown, before, memo_of(self.call.rule).written_by_backward)
        for owner, view, initial in self.initial:
            for key, value in _contents(view):
                if key not in initial or initial[key] is not value:
                    store, name = key
                    (vars(owner) if store == "attribute" else vars(owner)[store])[name] = value
                    memo_of(self.call.rule).written_by_backward.add(name)
                elif key[0] == BUFFERS and isinstance(value, Tensor):
                    held = (v for _, tensor, v in self.call.held if tensor is value)
                    if any(version_of(value) != expected for expected in held):
                        memo_of(self.call.rule).written_by_backward.add(key[1])

    def close(self) -> None:
        """Break the cycles, so that the call's tensors are freed without the collector."""
        for view in self.made.values():
            view.__dict__.pop("forward", None)


def bound_to(rule: Any, layer: nn.Module) -> Any:
    """A shallow copy of `rule` that runs on `layer`, which is its own layer or a view of that."""
    bound = view_of(rule, {}, is_dynamo_compiling())
    object.__setattr__(bound, "_layer", layer)
    if rule._state is not None:
        object.__setattr__(bound, "_state", getattr(layer, STATE_NAME))
    return bound


class Stale(RuntimeError):
    """Takes the place of what has changed since forward, and is raised when backward reads it."""


def _checked(value: Any) -> Any:
    for leaf in nests.leaves(value):
        if isinstance(leaf, Stale):
            raise RuntimeError(*leaf.args)
    return value


class _Registry(dict[str, Any]):
    """A view's parameters or buffers. Only reading a stale one is an error, not having it."""

    def __getitem__(self, name: str) -> Any:
        return _checked(super().__getitem__(name))

    def items(self) -> Any:
        return [(name, self[name]) for name in self]

    def values(self) -> Any:
        return [self[name] for name in self]


def view_of(owner: Any, values: dict[tuple[str, str], Any], traced: bool) -> Any:
    """A shallow copy of `owner` that holds `values`, keyed by store and name."""
    attributes = traced_attributes(owner) if traced else owner.__dict__.copy()
    kind = type(owner)
    if isinstance(owner, nn.Module):
        for store in (PARAMETERS, BUFFERS):
            attributes[store] = (dict if traced else _Registry)(attributes[store].items())
        # A view keeps the child, but has the plain class already.
        if "parametrizations" in attributes[CHILDREN] and _evaluates_parametrizations(owner):
            kind = kind.__bases__[0]  # without the properties that would evaluate them again
    for (store, name), value in values.items():
        if store in (PARAMETERS, BUFFERS):
            attributes[store][name] = value
        elif traced or not any(isinstance(leaf, Stale) for leaf in nests.leaves(value)):
            attributes[name] = value
        else:
            attributes.pop(name, None)
            attributes.setdefault(BUFFERS, _Registry())[name] = value
    view = object.__new__(kind)
    if traced:
        for name, value in attributes.items():
            object.__setattr__(view, name, value)
    else:
        view.__dict__.update(attributes)
    return view


def _evaluates_parametrizations(module: nn.Module) -> bool:
    names = getattr(getattr(module, CHILDREN)["parametrizations"], CHILDREN)
    return any(isinstance(type(module).__dict__.get(name), property) for name in names)


def _contents(view: object) -> Iterator[tuple[tuple[str, str], Any]]:
    """What a view holds that backward may assign to, keyed by store and name."""
    for name, value in vars(view).items():
        if name not in INTERNALS:
            yield ("attribute", name), value
    if isinstance(view, nn.Module):
        for name, value in dict.items(vars(view)[BUFFERS]):
            yield (BUFFERS, name), value

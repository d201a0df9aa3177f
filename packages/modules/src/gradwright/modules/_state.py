"""What a layer and its rule hold at one call, and the stand-ins that show it to backward."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from . import _nests
from ._torch_private import BUFFERS, CHILDREN, MODULE_INTERNALS, PARAMETERS, traced_attributes

# (owner, store, name), where store is PARAMETERS, BUFFERS, "attribute" or "parametrized".
Place = tuple[Any, str, str]

SETTINGS = frozenset({bool, int, float, complex, str, type(None)})

# Bookkeeping of torch, of this package and of AnalogVNN's `Layer`.
INTERNALS = MODULE_INTERNALS | {
    *("forward", "_layer", "_link", "_state", "_memo", "_pass", "_kept", "_backward_module"),
    *("_inputs", "_outputs"),
}


class Memo:
    """What earlier calls have shown about a rule and its layer. A copy starts afresh."""

    def __init__(self) -> None:
        self.probed: set[bool] = set()  # the values of `training` that forward has run with
        self.mutates = False  # whether forward changes an argument in place
        self.written_by_backward: set[Any] = set()
        self.shortcut: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()


def memo_of(rule: object) -> Memo:
    memo = rule.__dict__.get("_memo")
    if type(memo) is not Memo:
        memo = rule.__dict__["_memo"] = Memo()
    return memo


def owners_of(rule: Any, layer: nn.Module | None) -> list[Any]:
    """The objects whose state belongs to a call: the layer, its descendants, and the rule."""
    owners: list[Any] = [] if layer is None else [layer]
    if rule is not layer and rule._state is not None:
        owners.append(rule._state)
    seen = set(owners)
    for module in owners:
        for name, child in getattr(module, CHILDREN).items():
            if child is not None and child not in seen and name != "parametrizations":
                seen.add(child)
                owners.append(child)
    return owners if rule is layer else [*owners, rule]


def parametrized(owners: list[Any]) -> list[tuple[Place, Any]]:
    """Evaluate every parametrization, once."""
    return [
        ((owner, "parametrized", name), getattr(owner, name))
        for owner in owners
        if isinstance(owner, nn.Module) and "parametrizations" in getattr(owner, CHILDREN)
        for name in getattr(owner.parametrizations, CHILDREN)
    ]


def survey(owners: list[Any], traced: bool) -> list[tuple[Place, Any]]:
    """The parameters, buffers and plain attributes of `owners`, as they are now."""
    found: list[tuple[Place, Any]] = []
    for owner in owners:
        for name, value in (traced_attributes(owner) if traced else owner.__dict__.copy()).items():
            if name not in INTERNALS:
                found.append(((owner, "attribute", name), value))
        if isinstance(owner, nn.Module):
            for store in (PARAMETERS, BUFFERS):
                for name, value in getattr(owner, store).items():
                    if value is not None and (traced or not is_lazy(value)):
                        found.append(((owner, store, name), value))
    return found


class Stale:
    """Marks a tensor of the call that has been changed in place since."""

    def __init__(self, message: str) -> None:
        self.message = message


def _checked(value: Any) -> Any:
    for leaf in _nests.leaves(value):
        if isinstance(leaf, Stale):
            raise RuntimeError(leaf.message)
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
        if "parametrizations" in attributes[CHILDREN]:
            kind = kind.__bases__[0]  # without the properties that would evaluate them again
    for (store, name), value in values.items():
        if store in (PARAMETERS, BUFFERS):
            attributes[store][name] = value
        elif traced or not any(isinstance(leaf, Stale) for leaf in _nests.leaves(value)):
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


def contents(view: object) -> Iterator[tuple[tuple[str, str], Any]]:
    """What a view holds that backward may assign to, keyed by store and name."""
    for name, value in vars(view).items():
        if name not in INTERNALS:
            yield ("attribute", name), value
    if isinstance(view, nn.Module):
        for name, value in dict.items(vars(view)[BUFFERS]):
            yield (BUFFERS, name), value


def differentiable(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())

"""What the *owners* of a call hold: its layer, the layer's descendants, and its rule."""

from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .._shared.torch_private import BUFFERS, CHILDREN, MODULE_INTERNALS, PARAMETERS
from .tracing import traced_attributes

# (owner, store, name), where store is PARAMETERS, BUFFERS, "attribute" or "parametrized".
Place = tuple[Any, str, str]

STATE_NAME = "backward_rule"  # the child of a layer that holds its rule's parameters and buffers

# The types of the attributes that a call remembers by value.
SETTINGS = frozenset({bool, int, float, complex, str, type(None)})

# Bookkeeping of torch, of this package and of AnalogVNN's `Layer`.
INTERNALS = MODULE_INTERNALS | {
    *("forward", "_layer", "_link", "_state", "_memo", "_pass", "_kept", "_backward_module"),
    *("_inputs", "_outputs", "_location", "_replaces"),
}


class Memo:
    """What earlier calls have shown about a rule and its layer. A copy starts afresh."""

    def __init__(self) -> None:
        self.modes_seen: set[bool] = set()  # the values of `training` that forward has run with
        self.mutates = False  # whether forward changes an argument in place
        self.lost_aliases: set[Any] = set()  # weak references, for the calls whose graphs are alive
        self.written_by_backward: set[Any] = set()
        self.written_inside: set[Any] = set()  # the inner entries that forward has assigned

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


def holdings(owners: list[Any], traced: bool) -> list[tuple[Place, Any]]:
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


def differentiable(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())

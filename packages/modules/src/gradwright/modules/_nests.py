"""Take the tensors out of nested arguments and results, and put others in their place."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor


class Slot:
    """Stands for a tensor in a template, by its index in a flat list."""

    def __init__(self, index: int) -> None:
        self.index = index


def _is_record(value: Any) -> bool:
    return hasattr(type(value), "__dataclass_fields__")


def _items(value: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(value, (Tensor, Slot)):
        return None
    if isinstance(value, (tuple, list)):
        return list(enumerate(value))
    if isinstance(value, dict):
        return list(value.items())
    if _is_record(value):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    return None


def leaves(value: Any) -> list[Any]:
    """Everything in `value` that is not a tuple, list, dict or dataclass, in order."""
    items = _items(value)
    if items is None:
        return [value]
    return [leaf for _, item in items for leaf in leaves(item)]


def _replace(value: Any, kind: type, replacement: Callable[[Any], Any]) -> Any:
    """Replace the leaves of type `kind`. A container that holds none is returned itself."""
    if isinstance(value, kind):
        return replacement(value)
    items = _items(value)
    if items is None or not any(isinstance(leaf, kind) for leaf in leaves(value)):
        return value
    items = [(key, _replace(item, kind, replacement)) for key, item in items]
    if isinstance(value, (tuple, list)):
        members = [item for _, item in items]
        return _sequence_like(value, members)
    if type(value) is dict:
        return dict(items)
    rebuilt = copy.copy(value)
    for key, item in items:
        if isinstance(value, dict):
            rebuilt[key] = item
        else:
            object.__setattr__(rebuilt, key, item)
    return rebuilt


def _sequence_like(value: Any, members: list[Any]) -> Any:
    # `_make` skips a named tuple's own checks, such as PackedSequence's, which slots would fail.
    return type(value)._make(members) if hasattr(value, "_make") else type(value)(members)


def extract(value: Any, tensors: list[Tensor]) -> Any:
    """Append the tensors of `value` to `tensors`; return a template with slots in their place."""

    def take(tensor: Tensor) -> Slot:
        tensors.append(tensor)
        return Slot(len(tensors) - 1)

    return _replace(value, Tensor, take)


def fill(template: Any, tensors: Sequence[Any] | dict[int, Any]) -> Any:
    """Undo `extract`, with the entries of `tensors`."""
    if type(template) is Slot:
        return tensors[template.index]
    return _replace(template, Slot, lambda slot: tensors[slot.index])


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """`value` with `function` applied to each of its tensors."""
    return _replace(value, Tensor, function)


def slots(template: Any) -> list[int]:
    """The indices that `template` refers to."""
    return [leaf.index for leaf in leaves(template) if isinstance(leaf, Slot)]

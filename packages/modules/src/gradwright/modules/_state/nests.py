"""Take the tensors out of nested arguments and results, and put others in their place.

Extracting `{"x": x, "n": 3}` appends `x` to a list, say at index 2, and leaves the *template*
`{"x": Placeholder(2), "n": 3}`.
"""

import copy
import dataclasses
from collections import UserDict, deque
from collections.abc import Callable, Sequence
from types import MappingProxyType
from typing import Any

from torch import Tensor


class Placeholder:
    """Stands for a tensor in a template, by its index in a flat list."""

    def __init__(self, index: int) -> None:
        self.index = index


def members(value: Any) -> list[tuple[Any, Any]] | None:
    """The keys and entries of a container, or None for anything else."""
    if isinstance(value, (Tensor, Placeholder)):
        return None
    if isinstance(value, (tuple, list, deque)):
        return list(enumerate(value))
    if isinstance(value, (dict, UserDict)):
        return list(value.items())
    if hasattr(type(value), "__dataclass_fields__"):
        names = [field.name for field in dataclasses.fields(value)]
        return [(name, getattr(value, name)) for name in names if hasattr(value, name)]
    return None


def leaves(value: Any) -> list[Any]:
    """Everything in `value` that is not a container, in order."""
    items = members(value)
    if items is None:
        return [value]
    return [leaf for _, item in items for leaf in leaves(item)]


def _replace(value: Any, kind: type, replacement: Callable[[Any], Any]) -> Any:
    """Replace the leaves of type `kind`. A container that holds none is returned itself."""
    if isinstance(value, kind):
        return replacement(value)
    items = members(value)
    if items is None or not any(isinstance(leaf, kind) for leaf in leaves(value)):
        return value
    items = [(key, _replace(item, kind, replacement)) for key, item in items]
    if isinstance(value, tuple) or type(value) is list:
        return _sequence_like(value, [item for _, item in items])
    if type(value) is dict:
        return dict(items)
    rebuilt = copy.copy(value)
    for key, item in items:
        if isinstance(value, (dict, UserDict, list, deque)):
            rebuilt[key] = item
        else:
            object.__setattr__(rebuilt, key, item)
    return rebuilt


def _sequence_like(value: Any, items: list[Any]) -> Any:
    kind = type(value)
    if hasattr(value, "_make"):  # skips a named tuple's own checks, such as PackedSequence's
        return kind._make(items)
    if kind in (tuple, list) or kind.__module__ == "torch.return_types":
        return kind(items)
    rebuilt = tuple.__new__(kind, items)  # a subclass's constructor may take anything
    for name, attribute in getattr(value, "__dict__", {}).items():
        object.__setattr__(rebuilt, name, attribute)
    return rebuilt


def extract(value: Any, tensors: list[Tensor]) -> Any:
    """Append the tensors of `value` to `tensors`; return a template with placeholders for them."""

    def take(tensor: Tensor) -> Placeholder:
        tensors.append(tensor)
        return Placeholder(len(tensors) - 1)

    return _replace(value, Tensor, take)


def fill(template: Any, tensors: Sequence[Any] | dict[int, Any]) -> Any:
    """Undo `extract`, with the entries of `tensors`."""
    if type(template) is Placeholder:
        return tensors[template.index]
    return _replace(template, Placeholder, lambda found: tensors[found.index])


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """`value` with `function` applied to each of its tensors."""
    return _replace(value, Tensor, function)


def indices(template: Any) -> list[int]:
    """The indices that `template` refers to."""
    return [leaf.index for leaf in leaves(template) if isinstance(leaf, Placeholder)]


def hidden(value: Any) -> Any:
    """An object in `value` that is no container to us, but holds a tensor that needs a gradient."""
    for leaf in leaves(value):
        if isinstance(leaf, (set, frozenset, MappingProxyType)):
            held = list(leaf.values() if isinstance(leaf, MappingProxyType) else leaf)
        elif isinstance(leaf, (Tensor, Placeholder)) or callable(leaf):
            continue
        else:
            names = [*getattr(leaf, "__dict__", ()), *getattr(leaf, "__slots__", ())]
            held = [getattr(leaf, name, None) for name in names]
        if any(isinstance(item, Tensor) and item.requires_grad for item in leaves(held)):
            return leaf
    return None

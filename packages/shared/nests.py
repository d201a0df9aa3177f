"""Nests of tuples, lists, dicts and dataclasses: taking them apart and putting them together.

Extracting the tensors of `{"x": x, "n": 3}` appends `x` to a list, say at index 2, and leaves the
*template* `{"x": Placeholder(2), "n": 3}`. Dynamo can trace all of this.
"""

import copy
import dataclasses
from collections import UserDict, deque
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

# The keys that lead from a nest to one of its leaves.
Path = tuple[Any, ...]


class Placeholder:
    """Stands for a leaf in a template, by its index in a flat list."""

    def __init__(self, index: int) -> None:
        self.index = index


def is_tensor(value: object) -> bool:
    return isinstance(value, Tensor)


def is_placeholder(value: object) -> bool:
    return isinstance(value, Placeholder)


def children(value: Any) -> list[tuple[Any, Any]] | None:
    """The keys and entries of a container, or None for a leaf."""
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


def rebuild(container: Any, items: Sequence[tuple[Any, Any]]) -> Any:
    """A container of the same class and keys as `container`, with the entries of `items`."""
    kind = type(container)
    if kind is dict:
        return dict(items)
    if isinstance(container, tuple) or kind is list:
        return _sequence_like(container, [item for _, item in items])
    twin = copy.copy(container)
    for key, item in items:
        if isinstance(container, (dict, UserDict, list, deque)):
            twin[key] = item
        else:
            object.__setattr__(twin, key, item)
    return twin


def _sequence_like(sequence: Any, items: list[Any]) -> Any:
    kind = type(sequence)
    if hasattr(sequence, "_make"):  # skips a named tuple's own checks, such as PackedSequence's
        return kind._make(items)
    if kind in (tuple, list) or kind.__module__ == "torch.return_types":
        return kind(items)
    twin = tuple.__new__(kind, items)  # a subclass's constructor may take anything
    for name, attribute in getattr(sequence, "__dict__", {}).items():
        object.__setattr__(twin, name, attribute)
    return twin


def leaves_with_paths(nest: Any, path: Path = ()) -> list[tuple[Path, Any]]:
    """Everything in `nest` that is no container, in order, each after its path."""
    items = children(nest)
    if items is None:
        return [(path, nest)]
    return [pair for key, item in items for pair in leaves_with_paths(item, (*path, key))]


def leaves(nest: Any) -> list[Any]:
    return [leaf for _, leaf in leaves_with_paths(nest)]


def map_leaves(
    function: Callable[[Any], Any], nest: Any, select: Callable[[Any], bool] = is_tensor
) -> Any:
    """`nest` with `function` applied to the selected leaves. A container with none is reused."""
    return _mapped(function, nest, select)[0]


def _mapped(
    function: Callable[[Any], Any], nest: Any, select: Callable[[Any], bool]
) -> tuple[Any, bool]:
    items = children(nest)
    if items is None:
        return (function(nest), True) if select(nest) else (nest, False)
    mapped = [(key, _mapped(function, item, select)) for key, item in items]
    if not any(changed for _, (_, changed) in mapped):
        return nest, False
    return rebuild(nest, [(key, item) for key, (item, _) in mapped]), True


def extract(nest: Any, found: list[Any], select: Callable[[Any], bool] = is_tensor) -> Any:
    """Append the selected leaves to `found`, and return the template that is left."""

    def take(leaf: Any) -> Placeholder:
        found.append(leaf)
        return Placeholder(len(found) - 1)

    return map_leaves(take, nest, select)


def fill(template: Any, values: Sequence[Any] | dict[int, Any]) -> Any:
    """Undo `extract`, with the entries of `values`."""
    return map_leaves(lambda place: values[place.index], template, is_placeholder)

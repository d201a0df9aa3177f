"""Remembering the contents of a ctx, so that reusing it cannot disturb an earlier backward."""

import copy
import types
from typing import Any

import numpy as np

from .._shared import nests

_MAX_DEPTH = 8  # a ctx may link to its predecessor, and that one to its own
_SMALL = 4096  # entries of an array that is quickest compared as bytes
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})


class Snapshot:
    """The contents of an array, container or plain object, at the time of construction."""

    __slots__ = ("array", "attributes", "entries", "original")

    def __init__(self, original: Any, seen: dict[int, "Snapshot"], depth: int = 0) -> None:
        self.original = original
        seen[id(original)] = self
        self.array = original.copy(order="K") if isinstance(original, np.ndarray) else None
        if self.array is None:
            self.entries, self.attributes = _entries(original), _attributes(original)
            for fields in (self.entries, self.attributes):
                for key, value in fields.items():
                    if type(value) not in _ATOMS and depth < _MAX_DEPTH and _is_data(value):
                        fields[key] = seen.get(id(value)) or Snapshot(value, seen, depth + 1)

    def intact(self, seen: set[int]) -> bool:
        """Tell whether the original still has these contents."""
        now = self.original
        if self.array is not None:
            return now.shape == self.array.shape and _same_bits(now, self.array)
        if id(self) in seen:
            return True
        seen.add(id(self))
        for old, new in ((self.entries, _entries(now)), (self.attributes, _attributes(now))):
            if old.keys() != new.keys():
                return False
            for key, value in old.items():
                if type(value) is not Snapshot:
                    if value is not new[key]:
                        return False
                elif value.original is not new[key] or not value.intact(seen):
                    return False
        return True

    def restore(self, made: dict[int, Any]) -> Any:
        """Return a new object with these contents."""
        if id(self) in made:
            return made[id(self)]
        if self.array is not None:
            return made.setdefault(id(self), self.array.copy(order="K"))

        def restored(fields: dict[Any, Any]) -> dict[Any, Any]:
            return {k: v.restore(made) if type(v) is Snapshot else v for k, v in fields.items()}

        if isinstance(self.original, tuple):
            return nests.rebuild(self.original, [*restored(self.entries).items()])
        if not (self.attributes or _is_data(self.original)):
            return self.original
        twin = made[id(self)] = _blank(self.original)
        if isinstance(twin, dict):
            twin.clear()
            twin.update(restored(self.entries))
        elif isinstance(twin, list):
            twin[:] = restored(self.entries).values()
        for name, value in restored(self.attributes).items():
            object.__setattr__(twin, name, value)
        return twin


def _same_bits(a: Any, b: Any) -> bool:
    if a.size > _SMALL and a.dtype.kind in "fiu" and a.itemsize <= 8:  # saves two large copies
        return bool(np.array_equal(a.view(f"u{a.itemsize}"), b.view(f"u{a.itemsize}")))
    return bool(a.tobytes() == b.tobytes())


def _is_data(value: Any) -> bool:
    """Tell data from functions and from handles to resources, which are shared and not copied."""
    if isinstance(value, (np.ndarray, dict, list, tuple, types.SimpleNamespace)):
        return True
    kind: Any = type(value)
    if kind is object or kind.__new__ is not object.__new__:
        return False
    return not callable(value) and not hasattr(kind, "__del__")


def _entries(value: Any) -> dict[Any, Any]:
    if isinstance(value, dict):
        return dict(value)
    return dict(enumerate(value)) if isinstance(value, (list, tuple)) else {}


def _attributes(value: Any) -> dict[Any, Any]:
    attributes = dict(getattr(value, "__dict__", ()))
    if hasattr(type(value), "__slots__"):
        for kind in type(value).__mro__:
            for name, member in vars(kind).items():
                if isinstance(member, types.MemberDescriptorType) and hasattr(value, name):
                    attributes[name] = getattr(value, name)
    return attributes


def _blank(original: Any) -> Any:
    kind: Any = type(original)
    if isinstance(original, (dict, list)):
        return copy.copy(original)
    if hasattr(kind, "__del__"):  # the twin must not release what the original owns
        kind = type(kind.__name__, (kind,), {"__del__": lambda self: None})
    return kind.__new__(kind)

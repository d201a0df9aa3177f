"""Containers and objects on `self`, which a later call may refill without assigning to `self`."""

from operator import is_
from typing import Any

from torch import Tensor

# A dict, a list or an object's `__dict__`; a key; and the value there.
Entry = tuple[Any, Any, Any]

_DEEPEST, _LARGEST = 4, 1000  # so that a data set or a trainer on `self` is not searched whole


def _same(first: Any, second: Any) -> bool:
    if len(first) != len(second) or not all(map(is_, first, second)):
        return False
    return type(first) is list or all(map(is_, first.values(), second.values()))


class Container:
    """A list or dict attribute, and the entries that one call's forward left in it.

    What backward writes, such as a log or a count, belongs to no call. `live` names that: a whole
    list by its attribute, an entry of a dict by attribute and key.
    """

    def __init__(self, owner: Any, name: str, original: Any) -> None:
        self.owner, self.name, self.original, self.entries = owner, name, original, original.copy()

    def for_backward(self, live: set[Any]) -> Any:
        """The container itself if it is as forward left it, else a copy that is."""
        if self.name in live or _same(self.original, self.entries):
            return self.original
        shown = self.entries.copy()
        if type(shown) is dict:
            shown.update({k: v for k, v in self.original.items() if (self.name, k) in live})
        return shown

    def keep_writes(self, shown: Any, before: Any, live: set[Any]) -> None:
        """Repeat on the container what backward did to `shown`, which then held `before`."""
        if _same(shown, before):
            return
        if type(shown) is list:
            live.add(self.name)
            if shown is not self.original and _same(shown[: len(before)], before):
                self.original.extend(shown[len(before) :])
            return
        for key, value in list(shown.items()):
            if key not in before or before[key] is not value:
                live.add((self.name, key))
                self.original[key] = value
        for key in before.keys() - shown.keys():
            if self.original.get(key) is before[key]:
                self.original.pop(key, None)


def inner_entries(value: Any, depth: int = 0) -> list[Entry]:
    """What lies inside an attribute, other than the entries that a `Container` remembers."""
    if isinstance(value, Tensor) or callable(value) or depth == _DEEPEST:
        return []
    holder = value if isinstance(value, (dict, list, tuple)) else getattr(value, "__dict__", ())
    if len(holder) > _LARGEST:
        return []
    items = list(holder.items() if isinstance(holder, dict) else enumerate(holder))
    covered = isinstance(holder, tuple) or (depth == 0 and type(value) in (list, dict))
    own = [] if covered else [(holder, key, item) for key, item in items]
    return own + [entry for _, item in items for entry in inner_entries(item, depth + 1)]


def exchange(entries: list[Entry], replacing: list[Entry]) -> None:
    """Store each of `entries`, if its place still holds what `replacing` says."""
    for (holder, key, value), (_, _, expected) in zip(entries, replacing, strict=True):
        if _has(holder, key) and holder[key] is expected:
            holder[key] = value


def displaced(entries: list[Entry]) -> tuple[list[Entry], list[Entry]]:
    """Those of `entries` whose place holds something else by now, and what it holds."""
    then = [(h, key, value) for h, key, value in entries if _has(h, key) and h[key] is not value]
    return then, [(holder, key, holder[key]) for holder, key, _ in then]


def _has(holder: Any, key: Any) -> bool:
    return key in holder if isinstance(holder, dict) else key < len(holder)

"""Lists and dicts on `self`, which a later call may refill without assigning to `self`."""

from operator import is_
from typing import Any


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

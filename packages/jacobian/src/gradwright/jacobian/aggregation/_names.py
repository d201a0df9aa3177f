"""Objectives that go by name, some of which may be absent from a step."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class Names(NamedTuple):
    """For `{"a": x, "b": None, "c": y}`, `every` is a, b, c and `present` is a, c.

    Attributes:
        present: The name of each row of the Jacobian, in the order of `every`.
    """

    every: tuple[str, ...]
    present: tuple[str, ...]

    def select(self, entries: Sequence[T]) -> list[T]:
        """Given an entry for every name, return those of the present ones."""
        present = set(self.present)
        return [entry for name, entry in zip(self.every, entries, strict=True) if name in present]

    def places_of(self, names: Iterable[str]) -> list[int]:
        """Return the row of each of `names`."""
        rows = {name: row for row, name in enumerate(self.present)}
        return [rows[name] for name in names]


def merged(parts: Sequence[Names]) -> Names:
    """Return all names in the order first seen, each present if it is so in any part."""
    every = tuple(dict.fromkeys(name for part in parts for name in part.every))
    present = {name for part in parts for name in part.present}
    return Names(every, tuple(name for name in every if name in present))

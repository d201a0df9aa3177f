"""Make a module use other tensors for the length of one forward pass, in this thread only."""

import threading
from typing import Any

from torch import Tensor, nn

from .._torch_private import CHILDREN, parametrization_cache
from .owners import Place

_lock = threading.Lock()


class _PerThread(dict[str, Any]):
    """Takes the place of a module's dict of parameters while any thread has substitutes in it."""

    def __init__(self, original: dict[str, Any]) -> None:
        super().__init__(original)
        self.original = original
        self.users = 0
        self.local = threading.local()

    def __getitem__(self, name: str) -> Any:
        mine = vars(self.local)
        return mine[name] if name in mine else super().__getitem__(name)

    def __setitem__(self, name: str, value: Any) -> None:
        if name in vars(self.local):
            vars(self.local)[name] = value
        else:
            super().__setitem__(name, value)
            self.original[name] = value

    def __delitem__(self, name: str) -> None:
        super().__delitem__(name)
        del self.original[name]

    def items(self) -> Any:
        return {name: self[name] for name in self}.items()

    def values(self) -> Any:
        return [self[name] for name in self]


class _Evaluated(nn.Module):
    """Takes the place of a parametrization that has been evaluated already."""

    def __init__(self, value: Tensor) -> None:
        super().__init__()
        self.value = [value]  # in a list, so that a parameter is not registered again

    def forward(self) -> Tensor:
        return self.value[0]


class Substitution:
    """A set of substitutes, in force from each `put` until `undo`."""

    def __init__(self, traced: bool = False) -> None:
        self.traced = traced
        self.entries: list[tuple[Any, Any, Any, Any]] = []
        self.shared: list[tuple[object, str]] = []

    def put(self, place: Place, value: Tensor) -> None:
        owner, store, name = place
        if store == "attribute":
            self._swap(owner.__dict__, name, value)
        elif store != "parametrized":
            self._register(owner, store, name, value)
        elif not self.traced and (id(owner), name) in parametrization_cache():
            self._swap(parametrization_cache(), (id(owner), name), value)
        else:
            stand_in = (lambda: value) if self.traced else _Evaluated(value)
            self._register(owner.parametrizations, CHILDREN, name, stand_in)

    def _swap(self, store: Any, key: Any, value: Any) -> None:
        self.entries.append((store, key, store[key], value))
        store[key] = value

    def _register(self, owner: object, store: str, name: str, value: Any) -> None:
        if self.traced:
            self._swap(getattr(owner, store), name, value)
            return
        with _lock:
            registry = vars(owner)[store]
            if not isinstance(registry, _PerThread):
                registry = vars(owner)[store] = _PerThread(registry)
            registry.users += 1
        self.shared.append((owner, store))
        mine = vars(registry.local)
        self.entries.append((mine, name, mine.get(name, _ABSENT), value))
        mine[name] = value

    def undo(self, keep_writes: bool = True) -> None:
        """Put back what was there; where forward stored something else, that stays."""
        written = []
        for store, key, before, value in reversed(self.entries):
            after = store[key]
            if before is _ABSENT:
                del store[key]
                if keep_writes and after is not value:
                    written.append((store, key, after))
            elif after is value or not keep_writes:
                store[key] = before
        for owner, name in self.shared:
            with _lock:
                registry = vars(owner)[name]
                for store, key, after in written:
                    if store is vars(registry.local):
                        registry[key] = after
                registry.users -= 1
                if not registry.users:
                    vars(owner)[name] = registry.original


_ABSENT = object()

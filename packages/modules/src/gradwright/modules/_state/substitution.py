"""Make a module use other tensors for the length of one forward pass, in this thread only."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from .._shared.torch_private import CHILDREN, parametrization_cache
from .._shared.undo import Undo
from .owners import Place

_lock = threading.RLock()
_ABSENT = object()


class _PerThread(dict[str, Any]):
    """Takes the place of a module's dict of parameters while any thread has substitutes in it."""

    def __init__(self, original: dict[str, Any]) -> None:
        super().__init__(original)
        self.original = original
        self.users: set[object] = set()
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


def substituted(
    substitutes: list[tuple[Place, Tensor]],
    run: Callable[[], Any],
    traced: bool = False,
    keep_writes: bool = True,
) -> Any:
    """Return `run()`, with each tensor in its place meanwhile.

    With `keep_writes`, what `run` itself stores in one of those places stays there.
    """
    if not substitutes:
        return run()
    substitution = _Substitution(traced, keep_writes)
    if traced:  # Dynamo cannot trace an `Undo`
        try:
            return substitution.around(substitutes, run)
        finally:
            substitution.undo()
    try:
        with Undo() as undo:
            undo.later(substitution.undo)
            return substitution.around(substitutes, run)
    except KeyboardInterrupt:
        # It can strike just before `with _lock` ends, which would block other threads for good.
        with suppress(RuntimeError):  # this thread does not hold it
            _lock.release()
        raise


class _Substitution:
    """Each change is noted before it is made, so that `undo` can follow an interrupt."""

    def __init__(self, traced: bool, keep_writes: bool) -> None:
        self.traced, self.keep_writes = traced, keep_writes
        self.entries: list[tuple[Any, Any, Any, Any, Any]] = []
        self.shared: list[tuple[object, str]] = []

    def around(self, substitutes: list[tuple[Place, Tensor]], run: Callable[[], Any]) -> Any:
        for place, value in substitutes:
            self.put(place, value)
        return run()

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
        self.entries.append((store, key, store[key], value, None))
        store[key] = value

    def _register(self, owner: object, store: str, name: str, value: Any) -> None:
        if self.traced:
            self._swap(getattr(owner, store), name, value)
            return
        self.shared.append((owner, store))
        with _lock:
            registry = vars(owner)[store]
            if not isinstance(registry, _PerThread):
                registry = vars(owner)[store] = _PerThread(registry)
            registry.users.add(self)
        mine = vars(registry.local)
        self.entries.append((mine, name, mine.get(name, _ABSENT), value, registry))
        mine[name] = value

    def undo(self) -> None:
        for store, key, before, value, registry in reversed(self.entries):
            after = store.get(key, value)
            written = self.keep_writes and after is not value
            if registry is not None and before is _ABSENT:
                store.pop(key, None)
                if written:
                    registry[key] = after
            elif not written:
                store[key] = before
        for owner, name in self.shared:
            with _lock:
                registry = vars(owner)[name]
                if isinstance(registry, _PerThread):
                    registry.users.discard(self)
                    if not registry.users:
                        vars(owner)[name] = registry.original

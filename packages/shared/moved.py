"""Opening pickles whose classes have moved since."""

import sys
from collections.abc import Iterable
from importlib import import_module
from types import ModuleType


def register_old_names(package: str, moved: Iterable[tuple[str, str, str]]) -> None:
    """Let `pickle` find each name in the module that it was stored under.

    A row has the module that a pickle names, the module that has those names today, and the names.
    """
    for old, new, names in moved:
        home, path = import_module(f"{package}.{new}"), f"{package}.{old}"
        module = sys.modules.setdefault(path, ModuleType(path))
        for name in names.split():
            setattr(module, name, getattr(home, name))

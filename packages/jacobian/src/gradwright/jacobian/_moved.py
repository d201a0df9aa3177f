"""Where the classes that earlier releases pickled are now."""

import sys
from importlib import import_module
from types import ModuleType

# The module that a pickle names, the module that has those names today, and the names.
_MOVED = [
    ("_explain", "_api.explain", "Explanation Route"),
    ("_outer", "_linalg.outer", "Outer"),
]


def register_old_names() -> None:
    """Let `pickle` find each name in the module that it was stored under."""
    for old, new, names in _MOVED:
        home, path = import_module(f"{__package__}.{new}"), f"{__package__}.{old}"
        module = sys.modules.setdefault(path, ModuleType(path))
        for name in names.split():
            setattr(module, name, getattr(home, name))

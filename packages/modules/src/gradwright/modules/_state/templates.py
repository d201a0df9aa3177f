"""Questions about nests of arguments and results, and about their templates."""

from types import MappingProxyType
from typing import Any

from torch import Tensor

from .._shared.nests import Placeholder, leaves


def indices_in(template: Any) -> list[int]:
    """The indices that `template` refers to."""
    return [leaf.index for leaf in leaves(template) if isinstance(leaf, Placeholder)]


def object_hiding_tensors(value: Any) -> Any:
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

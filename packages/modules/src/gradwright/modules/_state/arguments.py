"""Hand a layer the caller's own lists and dicts, with stand-ins for the tensors in them."""

from collections import UserDict, deque
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._shared import nests

Swaps = list[tuple[Any, Any]]  # what was put in, and what was there before


def twins_among(tensors: Sequence[Tensor]) -> dict[int, int]:
    """From the position of each tensor that has come before, to where it first came."""
    firsts: dict[Tensor, int] = {}
    return {at: firsts[t] for at, t in enumerate(tensors) if firsts.setdefault(t, at) != at}


def lend(value: Any, template: Any, tensors: Sequence[Tensor], swaps: Swaps) -> Any:
    """As `nests.fill(template, tensors)`, but it changes the containers of `value` in place."""
    if isinstance(template, nests.Placeholder):
        lent = tensors[template.index]
    elif template is value:  # it holds no tensor
        return value
    else:
        pairs = zip(nests.children(value) or (), nests.children(template) or (), strict=True)
        lent = _holding(value, [lend(item, part, tensors, swaps) for (_, item), (_, part) in pairs])
    if lent is not value:
        swaps.append((lent, value))
    return lent


def take_back(value: Any, swaps: Swaps) -> Any:
    """Undo `lend`, wherever in `value` forward has left the stand-ins, and keep its changes."""
    for lent, original in swaps[::-1]:
        value = original if value is lent else value
    items = nests.children(value)
    return value if not items else _holding(value, [take_back(item, swaps) for _, item in items])


def _holding(container: Any, entries: list[Any]) -> Any:
    """`container` with these entries: itself, unless it is a tuple that they change."""
    items = list(zip(nests.children(container) or (), entries, strict=True))
    changed = [(key, new) for (key, old), new in items if new is not old]
    if changed and isinstance(container, tuple):
        return nests.rebuild(container, list(enumerate(entries)))
    for key, new in changed:
        if isinstance(container, (list, deque, dict, UserDict)):
            container[key] = new
        else:
            object.__setattr__(container, key, new)
    return container

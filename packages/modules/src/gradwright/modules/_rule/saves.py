"""What a call keeps for a rule's backward."""

from typing import Any

KINDS = ("inputs", "outputs", "vjp")


def declared(saves: Any, owner: str) -> tuple[str, ...]:
    """Check a `saves` attribute, and return it as a tuple."""
    if saves is None:
        return KINDS
    kinds = tuple(saves) if isinstance(saves, (tuple, list, set, frozenset)) else (saves,)
    if not all(kind in KINDS for kind in kinds):
        raise ValueError(f"`saves` of {owner} must hold only names from {KINDS}, got {saves!r}")
    return kinds


def kept_by(kind: type) -> tuple[str, ...]:
    """What `saves` declares. It says nothing of a `backward` that a subclass defines later."""
    for base in kind.__mro__:
        members = vars(base)
        if members.get("saves") is not None:
            return declared(members["saves"], f"rule `{kind.__name__}`")
        if "backward" in members or "_call_impl_backward" in members:
            break
    return KINDS

"""Decide what a call keeps for a rule's backward."""

import dis
from collections.abc import Iterable, Iterator
from functools import cache, partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch import nn

KINDS = ("inputs", "outputs", "vjp")
_FORWARDS = ("forward", "_plain_forward")


def declared(saves: Any, owner: str) -> tuple[str, ...]:
    """Check a `saves` attribute, and return it as a tuple."""
    kinds = tuple(saves) if isinstance(saves, (tuple, list, set, frozenset)) else (saves,)
    if not all(kind in KINDS for kind in kinds):
        raise ValueError(f"`saves` of {owner} must hold only names from {KINDS}, got {saves!r}")
    return kinds


def kept_by(kind: type, root: type) -> tuple[str, ...]:
    """What `saves` declares; a `backward` that is newer than the declaration adds its mentions."""
    newer: list[Any] = []
    overridden = False
    for base in kind.__mro__:
        members = vars(base)
        if members.get("saves") is not None:
            saves = declared(members["saves"], f"rule `{kind.__name__}`")
            if not overridden:
                return saves
            return tuple({"inputs", *saves, *mentioned(newer)})
        # Not the machinery of this package, of torch or of AnalogVNN's `Layer`.
        if not (base in root.__mro__ or base is nn.Module or "set_backward_function" in members):
            overridden |= "backward" in members or "_call_impl_backward" in members
            newer += [member for name, member in members.items() if name not in _FORWARDS]
    return tuple({"inputs", *mentioned(newer)})


def mentioned(callables: Iterable[Any]) -> tuple[str, ...]:
    """The kinds whose names occur in the code of `callables`, or of the helpers that they name.

    A miss cannot give a wrong gradient: reading what was not kept raises.
    """
    names: set[str] = set()
    seen: set[FunctionType] = set()
    pending = [function for item in callables for function in _functions(item)]
    while pending:
        function = pending.pop()
        if function in seen or (function.__module__ or "").partition(".")[0] == "torch":
            continue
        seen.add(function)
        own = set(_names(function.__code__))
        names |= own
        for helper in (*map(function.__globals__.get, own), *_closure(function)):
            if isinstance(helper, FunctionType):
                pending.append(helper)
    return tuple(kind for kind in KINDS if kind in names or f"_{kind}" in names)


@cache
def ignores_self(method: Any) -> bool:
    """Whether `method` is a plain function that never touches its first argument."""
    if not isinstance(method, FunctionType) or not method.__code__.co_argcount:
        return False
    code = method.__code__
    operands = [step.argval for step in dis.get_instructions(code)]
    names = [n for operand in operands for n in (operand if type(operand) is tuple else [operand])]
    return not code.co_freevars and code.co_varnames[0] not in (*names, *code.co_cellvars)


def _functions(item: Any) -> Iterator[FunctionType]:
    if isinstance(item, FunctionType):
        yield item
        yield from _functions(getattr(item, "__wrapped__", None))
    elif isinstance(item, (MethodType, staticmethod, classmethod)):
        yield from _functions(item.__func__)
    elif isinstance(item, property):
        yield from _functions(item.fget)
    elif isinstance(item, partial):
        yield from _functions(item.func)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
        elif isinstance(constant, str):
            yield constant


def _closure(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not assigned yet
            continue

"""Refuse a model that can do a ruled module's work without calling the module."""

import gc
import sys
import threading
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._rule.base import BackwardModule
from .._runtime.reach import nodes_of
from .._shared import nests
from .._shared.graph import live_instances, walk
from .._shared.torch_private import (
    COMPILED_ORIGIN,
    FORWARD_HOOKS,
    MODULE_INTERNALS,
    base_of,
    is_compiled,
    saved_slots,
)

Named = list[tuple[str, nn.Module]]
_DEPTH = 3  # of the containers, objects and closures in which a method is looked for


def refuse_stored_forwards(modules: Named, ruled: Collection[nn.Module], owner: str) -> None:
    """A bound `forward` that was taken before the rule came runs without it."""
    seen: set[int] = set()  # objects, such as a configuration that every layer holds
    for name, holder in modules if ruled else ():
        for attribute, value in vars(holder).items():
            is_torchs = attribute in MODULE_INTERNALS or attribute == COMPILED_ORIGIN
            for method in () if is_torchs else _methods_in(value, _DEPTH, seen):
                layer = method.__self__
                is_ruled = layer is not holder and isinstance(layer, nn.Module) and layer in ruled
                if is_ruled and method.__func__ is getattr(type(layer), "forward", None):
                    raise ValueError(
                        f"{f'{name}.{attribute}'.lstrip('.')!r} of {owner} holds a reference "
                        f"to the `forward` of a `{type(layer).__name__}`, which would run "
                        "without its rule; store the module itself, and call that"
                    )


def refuse_stored_forward_anywhere(layer: nn.Module) -> None:
    """The same for `attach`, which knows no model, and so looks at all modules that exist.

    That takes a pass over the heap, which a count of references mostly spares: a bound method
    refers to its function, so none exists while `forward` has no more than an unused method has.
    """
    if _references_to_forward(type(layer)) <= _references_to_forward(_Unused):
        return
    methods = [found for found in gc.get_referrers(layer) if type(found) is MethodType]
    if any(method.__func__ is type(layer).forward for method in methods):
        modules = live_instances(nn.Module)
        refuse_stored_forwards([(type(m).__name__, m) for m in modules], [layer], "a model")


class _Unused:
    def forward(self) -> None: ...


def _references_to_forward(kind: Any) -> int:
    return sys.getrefcount(kind.forward)


def _methods_in(value: Any, depth: int, seen: set[int]) -> Iterator[MethodType]:
    parts: list[Any] = []
    if isinstance(value, MethodType):
        yield value
        parts = [value.__self__]
    elif isinstance(value, partial):
        parts = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, FunctionType):
        parts = list(value.__defaults__ or ())
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # it is empty
                parts.append(cell.cell_contents)
    elif (items := nests.children(value)) is not None:
        parts = [item for _, item in items]
    elif id(value) not in seen and not isinstance(value, nn.Module | type | ModuleType):
        seen.add(id(value))
        parts = list(getattr(value, "__dict__", {}).values())
    for part in parts if depth else ():
        yield from _methods_in(part, depth - 1, seen)


def refuse_scripted(modules: Named, kinds: tuple[type, ...]) -> None:
    """Of a module's class, TorchScript keeps the name alone."""
    for name, module in modules:
        is_scripted = isinstance(module, getattr(torch.jit, "ScriptModule", ()))
        if is_scripted and getattr(module, "original_name", None) in [k.__name__ for k in kinds]:
            raise ValueError(
                f"`rules` matches {name!r}, which is TorchScript and cannot take a rule; use "
                "the Python module, or give the other modules their rules by name"
            )


class BypassCheck:
    """A forward hook that looks at the model's graph for a use such as `F.linear(x, w)`.

    It also checks at once the copies that rules have made, for which `attach` must await backward.
    """

    all_rules: Sequence[BackwardModule] = ()

    def __init__(self, model: nn.Module, ruled: dict[str, BackwardModule]) -> None:
        self.model, self.ruled, self.all_rules = model, ruled, list(ruled.values())

    def install(self) -> None:
        if self.ruled:
            self.model.register_forward_hook(self)

    def remove(self) -> None:
        hooks = getattr(self.model, FORWARD_HOOKS)
        for key in [key for key, hook in hooks.items() if hook is self]:
            del hooks[key]

    def __call__(self, model: nn.Module, args: object, result: Any) -> None:
        if not is_dynamo_compiling():
            self._check_copies(args, result)
            self._check_parameters(args, result)

    def _check_copies(self, args: object, result: Any) -> None:
        memos = (vars(rule).get("_memo") for rule in self.all_rules)
        references = [r for memo in memos for r in list(getattr(memo, "lost_aliases", ()))]
        copies = [lost for reference in references if (lost := reference()) is not None]
        # Another thread's call has its own graph.
        changed = [c for c in copies if c.thread == threading.get_ident() and c.has_changed()]
        if changed:
            nodes = walk(nodes_of(result), set(nodes_of(args)).__contains__)
            for lost in changed:
                lost.check(nodes, list(filter(nests.is_tensor, nests.leaves(result))))

    def _check_parameters(self, args: object, result: Any) -> None:
        # A rule gets its memo in its first call outside torch.compile.
        self.ruled = {name: rule for name, rule in self.ruled.items() if "_memo" not in vars(rule)}
        owners = self._owners_of_unused_parameters() if self.ruled else {}
        if not owners:
            return
        ends = set(nodes_of(args))
        has_frozen = not all(parameter.requires_grad for parameter in owners)
        for node in walk(nodes_of(result), lambda node: node in ends or is_compiled(node)):
            # A frozen weight has no node, but the op that it is a factor of has saved it.
            saved = [slot.data for slot in saved_slots(node)] if has_frozen else []
            for tensor in [getattr(node, "variable", None), *saved]:
                if isinstance(tensor, Tensor):
                    rule = owners.get(tensor) or owners.get(base_of(tensor))
                    if rule is not None:
                        raise RuntimeError(
                            f"rule `{rule._name()}` of {rule._location} does not act: the model "
                            "uses that layer's parameters without calling it. Put the rule on the "
                            "function that reads them, such as F.linear, or leave the layer out"
                        )

    def _owners_of_unused_parameters(self) -> dict[Any, BackwardModule]:
        """The rules that have not run, by their layers' parameters. Tied ones have other uses."""
        layers = [
            (rule, layer) for rule in self.ruled.values() if (layer := rule.get_layer()) is not None
        ]
        holders = [(rule, _holders(layer)) for rule, layer in layers]
        overall = _holders(self.model) if any(counts for _, counts in holders) else {}
        return {p: rule for rule, counts in holders for p in counts if counts[p] == overall.get(p)}


def _holders(root: nn.Module) -> dict[Tensor, int]:
    """For each parameter, how many modules hold it."""
    return Counter(p for module in root.modules() for p in module.parameters(recurse=False))

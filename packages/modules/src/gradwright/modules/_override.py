"""Put rules throughout a model, on its modules and on the functions that it calls."""

import copy
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from ._functions.calls import UNSEARCHED, FunctionRules, Operation
from ._functions.fast_path import FastPath
from ._functions.guide import Guide
from ._functions.spellings import is_torch_function, spelling_of
from ._placing.attach import install, refuse_out_proj
from ._placing.attention import ProjectingForward, is_never_called
from ._placing.binding import Rule
from ._placing.bypass import BypassCheck, refuse_scripted, refuse_stored_forwards
from ._placing.wrapper import Wrapper
from ._rule.base import BackwardModule
from ._rule.state import RuleState
from ._shared.torch_private import next_sequence_number
from ._shared.undo import Undo

Named = list[tuple[str, nn.Module]]


@contextmanager
def override(model: nn.Module, rules: Mapping[Any, Any]) -> Iterator[dict[Any, BackwardModule]]:
    """Attach rules throughout `model` for the length of a `with` block.

    Args:
        model: The model. It can be matched itself, by type or by the name `""`.
        rules: Maps keys to rules. A key is a module type, a pattern for the names of
            `named_modules`, a torch function, or a tuple of these. In a pattern `*` matches any
            text, dots included. A function matches its op however that is spelled, within calls of
            `model`. Each module and each function gets a copy of its rule, and where several keys
            match one, the last wins.

    Yields:
        The rules in force, by module name or by function.

    Raises:
        ValueError: If a key without a function matches nothing, or matches a module that the model
            can run without calling it.
        RuntimeError: At the end of a block that recorded a graph, if a key with a function has
            matched nothing. It is a warning if a function that has a rule may have called it.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be an nn.Module, got {type(model).__name__}")
    if not isinstance(rules, Mapping):
        raise TypeError(f"`rules` must be a dict, got {type(rules).__name__}")
    named = model.named_modules(remove_duplicate=False)
    modules = [(name, module) for name, module in named if not isinstance(module, RuleState)]
    on_modules: dict[nn.Module, tuple[str, Rule]] = {}
    on_ops: dict[str, tuple[Any, Rule]] = {}
    ops_of_key: dict[nn.Module, list[str]] = {}  # the functions in the key that matched a module
    awaited = []  # for each key that only a call can match, its ops
    guide = next((value for value in rules.values() if isinstance(value, Guide)), None)
    for key, rule in rules.items():
        if isinstance(rule, Guide):
            continue
        matches, functions = _matches(key, modules)
        ops = [spelling_of(function).op for function in functions]
        on_modules.update({module: (name, rule) for name, module in reversed(matches)})
        on_ops.update({op: (function, rule) for op, function in zip(ops, functions, strict=True)})
        ops_of_key.update({module: ops for _, module in matches})
        if not matches and not (isinstance(rule, BackwardModule) and rule._optional):
            awaited.append(ops)
    refuse_stored_forwards(modules, on_modules, "`model`")

    undo, start = Undo(), next_sequence_number()
    try:
        with undo:
            in_force: dict[Any, BackwardModule] = {}
            _put_on_modules(model, modules, on_modules, in_force, undo)
            # These come last, so that they are in force around a rule on the model itself.
            matched = _put_on_functions(model, on_ops, guide, in_force, undo)
            for module, (name, _) in on_modules.items():
                # One call gets one rule. A plain layer of torch's is just a call of its function.
                ops = list(on_ops) if _is_plain_layer(module) else ops_of_key[module]
                in_force[name]._replaces = tuple(in_force[on_ops[op][0]] for op in ops)
            yield in_force
    except KeyboardInterrupt:
        undo.finish()
        raise
    for ops in awaited if next_sequence_number() > start else ():
        if matched.isdisjoint(ops):
            message = (
                f"the key for {', '.join(dict.fromkeys(ops))} in `rules` never matched: no call of "
                "`model` in this block used it. A fused op, such as scaled_dot_product_attention, "
                "hides its parts, and needs a key of its own. Functions of which the model may use "
                "only some go in one tuple"
            )
            if UNSEARCHED not in matched:
                raise RuntimeError(message)
            warnings.warn(message, stacklevel=3)  # It may lie under another function's rule.


def _is_plain_layer(module: nn.Module) -> bool:
    is_torchs = getattr(type(module).forward, "__module__", "").startswith("torch.nn.modules.")
    return is_torchs and all(isinstance(child, RuleState) for child in module.children())


def _matches(key: Any, modules: Named) -> tuple[Named, list[Any]]:
    """The modules that `key` matches, and the functions in it."""
    parts = key if isinstance(key, tuple) else (key,)
    kinds = tuple(part for part in parts if isinstance(part, type))
    patterns = [part for part in parts if isinstance(part, str)]
    functions = [part for part in parts if is_torch_function(part)]
    if len(kinds) + len(patterns) + len(functions) < len(parts):
        raise TypeError(
            "a key of `rules` must be a module type, a name pattern or a torch function, "
            f"got {key!r}"
        )
    refuse_scripted(modules, kinds)
    matches = [
        (name, module)
        for name, module in modules
        if isinstance(module, kinds)
        or any(name == pattern or (name and fnmatchcase(name, pattern)) for pattern in patterns)
    ]
    if not matches and not functions:
        names = ", ".join(f"{name!r} ({type(module).__name__})" for name, module in modules[:12])
        raise ValueError(
            f"{key!r} in `rules` matches no module of the model, which has {names}"
            + (", ..." if len(modules) > 12 else "")
        )
    return matches, functions


def _put_on_functions(
    model: nn.Module,
    chosen: dict[str, Any],
    guide: Guide | None,
    in_force: dict[Any, BackwardModule],
    undo: Undo,
) -> set[str]:
    """Returns the ops that have matched, as a set that grows."""
    if not chosen and guide is None:
        return set()
    for op, (function, rule) in chosen.items():
        # It stays attached to its own small module, for a checkpoint that recomputes later.
        in_force[function] = install(Operation(function), _copy(rule)).rule
        in_force[function]._location = f"function `{op}`"
    for module in model.modules():
        if type(module).forward is nn.TransformerEncoder.forward:
            fast_path = FastPath(module)
            undo.later(fast_path._uninstall)
            fast_path._install()
    by_op = {op: in_force[function] for op, (function, _) in chosen.items()}
    entry = FunctionRules(model, by_op, guide)
    undo.later(entry.remove)
    entry._install()
    return entry.scope.matched


def _put_on_modules(
    model: nn.Module,
    modules: Named,
    chosen: dict[nn.Module, tuple[str, Rule]],
    in_force: dict[Any, BackwardModule],
    undo: Undo,
) -> None:
    called = set()
    for name, module in modules:
        if isinstance(module, nn.MultiheadAttention) and module.out_proj in chosen:
            _project(name, module, undo)
            called.add(module.out_proj)
    ruled = {}
    for name, module in modules:
        if module in chosen and chosen[module][0] == name:
            if module not in called:
                refuse_out_proj(module)
            rule = ruled[name] = install(module, _copy(chosen[module][1]), undo).rule
            rule._location = f"layer `{type(module).__name__}` at {name!r}" if name else ""
    in_force.update(ruled)
    check = BypassCheck(model, ruled)
    undo.later(check.remove)
    check.install()


def _project(name: str, attention: nn.MultiheadAttention, undo: Undo) -> None:
    """Have `attention` call its `out_proj`, beneath any rules that it has itself."""
    store, key = _beneath_all(attention)
    if type(attention).forward is nn.MultiheadAttention.forward and store.get(key) is None:
        projection = _Projection(attention)
        undo.later(projection.remove)
        store[key] = projection.forward
    elif not isinstance(store.get(key), ProjectingForward) and is_never_called(attention.out_proj):
        raise ValueError(
            f"`rules` matches the `out_proj` of {name!r}, an attention with a forward pass of its "
            "own that may never call it; leave it out, or make it an nn.Linear that forward calls"
        )


class _Projection:
    def __init__(self, attention: nn.MultiheadAttention) -> None:
        self.forward = ProjectingForward(attention)

    def remove(self) -> None:
        store, key = _beneath_all(self.forward.attention)
        if store.get(key) is self.forward and key == "forward":
            del store[key]
        elif store.get(key) is self.forward:
            store[key] = None


def _beneath_all(module: nn.Module) -> tuple[dict[str, Any], str]:
    """Where the instance's own `forward` is kept, or would be, under its wrappers."""
    store, key = vars(module), "forward"
    while isinstance(store.get(key), Wrapper):
        store, key = vars(store[key]), "_previous"
    return store, key


def _copy(rule: Rule) -> Rule:
    """A rule with state of its own. The functions and modules that it calls are not copied."""
    if not isinstance(rule, BackwardModule) or rule.get_layer() is not None:
        return rule  # binding makes an instance, or says why it cannot
    called = [v for v in vars(rule).values() if callable(v) and not isinstance(v, RuleState)]
    shared = [vars(rule).get(name) for name in rule._shared]
    return copy.deepcopy(rule, {id(value): value for value in called + shared})

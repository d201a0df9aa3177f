"""Put rules on modules that were not written for them."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import nn

from ._attention import ProjectingForward, is_never_called
from ._binding import Rule, bind
from ._rule import BackwardModule, RuleState
from ._runtime.views import bound_to


class Attachment:
    """What `attach` returns. While it is in force, it is the module's `forward`.

    It is also a context manager that removes the rule on exit.

    Attributes:
        rule: The rule, as an instance.
    """

    def __init__(self, module: nn.Module, rule: BackwardModule) -> None:
        self.rule = rule
        self._module = module
        # The instance's own `forward`, if it had one, which may be an earlier attachment.
        self._previous: Callable[..., Any] | None = vars(module).get("forward")
        self._is_method = isinstance(inspect.getattr_static(type(module), "forward"), FunctionType)

    def remove(self) -> None:
        """Take the rule off. Calls already made keep it for their backward pass."""
        if self.rule._link is not self:
            return
        above = vars(self._module).get("forward")
        if above is self and self._previous is None:
            del self._module.forward
        elif above is self:
            vars(self._module)["forward"] = self._previous
        while isinstance(above, Attachment) and above is not self:
            if above._previous is self:
                above._previous = self._previous
                break
            above = above._previous
        self.rule._unbind()

    def __enter__(self) -> "Attachment":
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.rule._link is not self:  # removed, but something else has wrapped `forward` since
            return self._beneath(self._module)(*args, **kwargs)
        return self.rule._apply_rule(args, kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        signature = inspect.signature(self._previous or type(self._module).forward)
        bound = self._previous is None and self._is_method
        return signature.replace(parameters=list(signature.parameters.values())[bound:])

    def _beneath(self, module: Any) -> Callable[..., Any]:
        """The forward pass that the module had before this attachment, for it or a view of it."""
        if isinstance(self._previous, ProjectingForward):
            return ProjectingForward(module)
        if self._previous is not None:
            return self._previous
        function: Callable[..., Any] = type(module).forward
        return partial(function, module) if self._is_method else function

    def _rebound(self, view: nn.Module, unruled: bool) -> Callable[..., Any]:
        """A `forward` for a view of the module."""
        if unruled:
            return self._beneath(view)
        return lambda *args, **kwargs: bound_to(self.rule, view)._apply_rule(args, kwargs)


def attach(module: nn.Module, rule: Rule) -> Attachment:
    """Give `module` another backward pass, leaving its class, keys and forward values alone.

    A parameter for which the rule sets no gradient gets its true one. A rule attached on top of
    another sees that one as the layer's true gradient.

    Args:
        module: Any module.
        rule: A `BackwardModule` subclass or instance, or a function of the cotangents.

    Returns:
        A handle, whose `remove()` leaves the module as it was.

    Raises:
        ValueError: For the `out_proj` of an `nn.MultiheadAttention`, which needs `override`.
    """
    if is_never_called(module):
        raise ValueError(
            "`module` is the `out_proj` of an nn.MultiheadAttention, which never calls it, so the "
            "rule would not act; use `override(attention, {'out_proj': rule})`, or attach the rule "
            "to the attention"
        )
    return _attach(module, rule)


def _attach(module: nn.Module, rule: Rule) -> Attachment:
    if not isinstance(module, nn.Module):
        raise TypeError(f"`module` must be an nn.Module, got {type(module).__name__}")
    if isinstance(module, getattr(torch.jit, "ScriptModule", ())):
        raise TypeError("`module` must be a Python module, got a ScriptModule; wrap it in one")
    if type(module).forward is nn.Module.forward and "forward" not in vars(module):
        raise TypeError(
            f"`module` must have a forward pass, but `{type(module).__name__}` has none; "
            "attach the rule to its members"
        )
    attachment = Attachment(module, bind(rule, module))
    attachment.rule._link = attachment
    vars(module)["forward"] = attachment
    return attachment


@contextmanager
def override(model: nn.Module, rules: Mapping[Any, Rule]) -> Iterator[dict[str, BackwardModule]]:
    """Attach rules throughout `model` for the length of a `with` block.

    Args:
        model: The model. It can be matched itself, by type or by the name `""`.
        rules: Maps a module type, a tuple of types, or a pattern for the names of `named_modules`
            to a rule, of which each match gets a copy. In a pattern `*` matches any text, dots
            included. Where several keys match one module, the last wins.

    Yields:
        The rules in force, by module name.

    Raises:
        ValueError: If a key matches nothing, or an `out_proj` that its attention may never call.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be an nn.Module, got {type(model).__name__}")
    if not isinstance(rules, Mapping):
        raise TypeError(f"`rules` must be a dict of types or names, got {type(rules).__name__}")
    modules = [
        (name, module)
        for name, module in model.named_modules(remove_duplicate=False)
        if not isinstance(module, RuleState)
    ]
    chosen: dict[nn.Module, tuple[str, Rule]] = {}
    for key, rule in rules.items():
        matches = [(name, module) for name, module in modules if _matches(key, name, module)]
        if not matches:
            names = ", ".join(f"{name!r} ({type(m).__name__})" for name, m in modules[:12])
            raise ValueError(
                f"{key!r} in `rules` matches no module of the model, which has {names}"
                + (", ..." if len(modules) > 12 else "")
            )
        chosen.update({module: (name, rule) for name, module in reversed(matches)})
    with ExitStack() as stack:
        called = set()
        for name, module in modules:
            if isinstance(module, nn.MultiheadAttention) and module.out_proj in chosen:
                stack.enter_context(_projecting(name, module))
                called.add(module.out_proj)
        yield {
            name: stack.enter_context(
                (_attach if module in called else attach)(module, _copy(chosen[module][1]))
            ).rule
            for name, module in modules
            if module in chosen and chosen[module][0] == name
        }


@contextmanager
def _projecting(name: str, attention: nn.MultiheadAttention) -> Iterator[None]:
    """Have `attention` call its `out_proj`, beneath any rules that it has itself."""
    store, key = _beneath_all(attention)
    if isinstance(store.get(key), ProjectingForward):
        yield
        return
    if type(attention).forward is not nn.MultiheadAttention.forward or store.get(key) is not None:
        if is_never_called(attention.out_proj):
            raise ValueError(
                f"`rules` matches the `out_proj` of {name!r}, an attention with a forward pass of "
                "its own that may never call it; leave it out, or make it an nn.Linear that "
                "forward calls"
            )
        yield
        return
    projecting = store[key] = ProjectingForward(attention)
    try:
        yield
    finally:
        store, key = _beneath_all(attention)
        if store.get(key) is projecting:
            store[key] = None
            if store is vars(attention):
                del store[key]


def _beneath_all(module: nn.Module) -> tuple[dict[str, Any], str]:
    """Where the instance's own `forward` is kept, or would be, under its attachments."""
    store, key = vars(module), "forward"
    while isinstance(store.get(key), Attachment):
        store, key = vars(store[key]), "_previous"
    return store, key


def _matches(key: Any, name: str, module: nn.Module) -> bool:
    if isinstance(key, str):
        return name == key or (name != "" and fnmatchcase(name, key))
    kinds = key if isinstance(key, tuple) else (key,)
    if not all(isinstance(kind, type) for kind in kinds):
        raise TypeError(f"a key of `rules` must be a module type or a name pattern, got {key!r}")
    return isinstance(module, kinds)


def _copy(rule: Rule) -> Rule:
    """A rule with state of its own. The functions and modules that it calls are not copied."""
    if not isinstance(rule, BackwardModule) or rule.get_layer() is not None:
        return rule  # binding makes an instance, or says why it cannot
    called = [v for v in vars(rule).values() if callable(v) and not isinstance(v, RuleState)]
    shared = [vars(rule).get(name) for name in rule._shared]
    return copy.deepcopy(rule, {id(value): value for value in called + shared})

"""Turn a class, an instance or a function into a rule that belongs to a layer."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from .._rule.base import BackwardModule
from .._rule.basic import BackwardFunction
from .._runtime.backward import PerCall

Rule = type[BackwardModule] | BackwardModule | Callable[..., Any]


def as_rule(rule: Rule) -> BackwardModule:
    """Turn a class, an instance or a function into an instance."""
    if isinstance(rule, type) and issubclass(rule, BackwardModule):
        return rule()
    if isinstance(rule, BackwardModule):
        return rule
    if isinstance(rule, type) or not callable(rule):
        raise TypeError(
            "`rule` must be a BackwardModule, a subclass of it or a function of the cotangents, "
            f"got {rule!r}"
        )
    return BackwardFunction(rule)


def instance_for(rule: Rule, layer: nn.Module) -> BackwardModule:
    """As `as_rule`, but give `layer` to a class that takes one."""
    if isinstance(rule, type) and issubclass(rule, BackwardModule):
        first = next(iter(inspect.signature(rule).parameters.values()), None)
        # AnalogVNN builds a class as `rule(layer)`.
        takes_layer = first is not None and (
            first.name == "layer"
            or first.kind is first.VAR_POSITIONAL
            or (first.default is first.empty and first.kind is first.POSITIONAL_OR_KEYWORD)
        )
        rule = rule(layer) if takes_layer and not rule._is_mixin else rule()
    instance = as_rule(rule)
    if instance is not rule and type(instance) is BackwardFunction:
        # A bare function can learn of the call only from a layer that shows it, as `Layer` does.
        shows_call = isinstance(getattr(type(layer), "inputs", None), (PerCall, property))
        instance.saves = ("inputs", "outputs") if shows_call else ()
    return instance


def bind(rule: Rule, layer: nn.Module, attachment: object = None) -> BackwardModule:
    """Return `rule` as an instance that belongs to `layer`, perhaps through `attachment`."""
    instance = instance_for(rule, layer)
    unbound = instance.get_layer() is None
    try:
        if instance.get_layer() is not layer or instance._is_attached() or instance._is_mixin:
            instance.set_layer(layer)
        if attachment is not None:
            instance._link = attachment
    except BaseException:
        if unbound:
            instance._unbind()
        raise
    return instance

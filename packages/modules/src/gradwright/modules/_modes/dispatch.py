"""Choose how to run a layer's forward pass so that its rule ends up in the graph."""

import inspect
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from .. import _torch_private as private
from .._runtime.call import BoundRule, describe
from .eager import EagerForward
from .shortcut import leave_shortcut, shortcut_of
from .traced import TracedForward
from .transformed import TransformedForward


@private.inline_or_eager
def apply_rule(rule: BoundRule, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return what forward returns, with `rule` in place of its derivative."""
    traced = is_dynamo_compiling()
    transformed = private.in_func_transform() or private.in_forward_mode()
    if not (torch.is_grad_enabled() or transformed):
        return rule._call_impl_forward(*args, **kwargs)
    exporting = private.is_exporting() or (not traced and private.jit_tracing_state())
    if not (traced or transformed or exporting or kwargs) and len(args) == 1:
        shortcut = shortcut_of(rule)
        if shortcut is not None:
            return shortcut.run(args[0])
    layer = rule.get_layer()
    if exporting:
        raise RuntimeError(
            f"torch.export and torch.jit.trace would drop {describe(rule, layer)}; do it under "
            "torch.no_grad() to get a program for inference, or use torch.compile"
        )
    if not args and kwargs:
        args, kwargs = _first_as_positional(rule, kwargs)
    if traced and transformed:
        # Dynamo answers an exception by running this function eagerly, where the rule holds.
        raise RuntimeError(
            f"torch.compile would drop {describe(rule, layer)} inside a torch.func transform; "
            "pass fullgraph=False to run it eagerly"
        )
    if traced or transformed:
        return (TracedForward if traced else TransformedForward)(rule, layer, args, kwargs).run()
    eager = EagerForward(rule, layer, args, kwargs)
    result = eager.run()
    leave_shortcut(eager)
    return result


def _first_as_positional(
    rule: BoundRule, kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Treat `layer(input=x)` as `layer(x)`, or the rule would have no input to speak for."""
    layer = rule.get_layer()
    owner: Any = rule if rule.has_forward() or layer is None else layer
    function = inspect.unwrap(type(owner).forward)
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    for name in names[:2]:
        if name in kwargs:
            return (kwargs[name],), {key: kwargs[key] for key in kwargs if key != name}
        if name not in ("self", "cls"):
            break
    return (), kwargs

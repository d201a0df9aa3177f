"""Choose how to run a layer's forward pass so that its rule ends up in the graph."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ._call import describe
from ._forward import refuse_stray
from ._forward_eager import EagerForward, late_mutation
from ._forward_traced import TracedForward
from ._forward_transformed import TransformedForward
from ._reach import only_from, stray_among
from ._shortcut import Shortcut
from ._state import memo_of
from ._torch_private import (
    in_any_autocast,
    in_forward_mode,
    in_func_transform,
    inline_or_eager,
    is_exporting,
    is_func_wrapper,
    jit_tracing_state,
    share_memory,
    version,
)
from ._true_vjp import stand_in

if TYPE_CHECKING:
    from ._rule import BackwardModule


@inline_or_eager
def apply_rule(rule: "BackwardModule", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return what forward returns, with `rule` in place of its derivative."""
    traced = is_dynamo_compiling()
    transformed = in_func_transform() or in_forward_mode()
    if not (torch.is_grad_enabled() or transformed):
        return rule._call_impl_forward(*args, **kwargs)
    exporting = is_exporting() or (not traced and jit_tracing_state())
    if not (traced or transformed or exporting or kwargs) and len(args) == 1:
        x = args[0]
        shortcut: Any = getattr(rule.__dict__.get("_memo"), "shortcut", None)
        plain = type(x) is Tensor and x.requires_grad and not is_func_wrapper(x)
        # A shallow copy of a rule shares its memo, but not its shortcut.
        mine = shortcut is not None and shortcut.call.rule is rule
        if plain and mine and not in_any_autocast() and shortcut.holds():
            return _take_shortcut(rule, shortcut, x)
    layer = rule.get_layer()
    if exporting:
        raise RuntimeError(
            f"torch.export and torch.jit.trace would drop {describe(rule, layer)}; do it under "
            "torch.no_grad() to get a program for inference, or use torch.compile"
        )
    if not args and kwargs:
        args, kwargs = rule._first_as_positional(kwargs)
    if traced and transformed:
        # Dynamo answers an exception by running this function eagerly, where the rule holds.
        raise RuntimeError(
            f"torch.compile would drop {describe(rule, layer)} inside a torch.func transform; "
            "pass fullgraph=False to run it eagerly"
        )
    kind = TracedForward if traced else TransformedForward if transformed else EagerForward
    return kind(rule, layer, args, kwargs).run()


def _take_shortcut(rule: "BackwardModule", shortcut: Shortcut, x: Tensor) -> Any:
    pure = shortcut.elementary  # it changes neither its input nor its layer
    was = pure or version(x)
    source = stand_in(x) if shortcut.needs_alias else x
    y = shortcut.forward(source)
    call = shortcut.call_for(x)
    if not pure and version(x) != was:
        raise late_mutation(rule, call.layer)
    if type(y) is Tensor and y.is_floating_point() and (pure or shortcut.holds()):
        if rule._link is not None and y is not source and not only_from(y, source):
            refuse_stray(rule, call.layer, stray_among([y], [source]))
        true_vjp = shortcut.true_vjp(y, source) if shortcut.keeps_vjp else None
        y = y.detach().clone() if y is x or share_memory(y, x) else y.detach()
        return shortcut.apply((shortcut, call, y, true_vjp), x)
    # Forward did something new: finish as the general path would have.
    memo_of(rule).shortcut = None
    before = [
        ((owner, "attribute", name), value)
        for owner, _, then in shortcut.attributes
        for name, value in then.items()
    ]
    general = EagerForward(rule, call.layer, (x,), {}, before)
    general.prepare(used=source)
    return general.finish(y)

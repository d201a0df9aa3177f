"""Choose how to run a layer's forward pass so that its rule ends up in the graph."""

import inspect
from functools import partial
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from .._runtime.call import BoundRule, blind_to_twins, describe
from .._runtime.scopes import active_scopes, within, without
from .._shared import nests
from .._shared import torch_private as private
from .._shared.undo import interruptible
from .._state.arguments import twins_among
from .._state.owners import memo_of
from .eager import EagerForward
from .forward import Around, Forward
from .traced import TracedForward
from .transformed import TransformedForward


@private.inline_or_eager
def apply_rule(
    rule: BoundRule,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    around: Around | None = None,
    inplace: bool | None = None,
) -> Any:
    """Return what forward returns, with `rule` in place of its derivative.

    `inplace`, where it is known, says whether forward changes its first argument, and only that.
    """
    traced = is_dynamo_compiling()
    transformed = private.in_transform() or private.in_forward_mode()
    if rule._replaces and around is None and not traced:
        around = partial(without, rule._replaces)
    if not (torch.is_grad_enabled() or transformed):
        if not traced:
            memo_of(rule)  # shows that the layer has been called
        forward = rule._call_impl_forward
        return forward(*args, **kwargs) if around is None else around(forward, *args, **kwargs)
    if not traced and private.function_mode_count() and (scopes := active_scopes()):
        around = partial(within, scopes) if around is None else partial(within, scopes, around)
        return within((), apply_rule, rule, args, kwargs, around, inplace)
    exporting = private.is_exporting() or (not traced and private.jit_tracing_state())
    layer = rule.get_layer()
    if exporting:
        raise RuntimeError(
            f"torch.export and torch.jit.trace would drop {describe(rule, layer)}; do it under "
            "torch.no_grad() to get a program for inference, or use torch.compile"
        )
    if kwargs and (rule._ready_made or not args):
        args, kwargs = _in_order(rule, args, kwargs)
    if traced and transformed:
        # Dynamo answers an exception by running this function eagerly, where the rule holds.
        raise RuntimeError(
            f"torch.compile would drop {describe(rule, layer)} inside a torch.func transform; "
            "pass fullgraph=False to run it eagerly"
        )
    has_twins = _has_twins(args, kwargs) and not blind_to_twins(rule)
    if traced and has_twins:
        raise RuntimeError(
            f"torch.compile would hide from the layer under {describe(rule, layer)} that two of "
            "its arguments are one tensor; pass fullgraph=False to run it eagerly"
        )
    if traced:
        return TracedForward(rule, layer, args, kwargs, around, inplace).run()
    # The layer must see twins as one, so its graph cannot tell their true gradients apart.
    replays = has_twins and rule.needs_true_grad and not (rule._ready_made and rule._inputs_alike)
    mode = TransformedForward if transformed or replays else EagerForward
    return _run(mode(rule, layer, args, kwargs, around, inplace))


@interruptible
def _run(forward: Forward) -> Any:
    return forward.run()


def _has_twins(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a tensor that needs a gradient is passed twice."""
    if len(args) == 1 and not kwargs and isinstance(args[0], torch.Tensor):
        return False
    tensors = filter(nests.is_tensor, nests.leaves((args, kwargs)))
    return bool(twins_among([tensor for tensor in tensors if tensor.requires_grad]))


def _in_order(
    rule: BoundRule, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Sort the keywords as forward's signature does, and treat `layer(input=x)` as `layer(x)`."""
    layer = rule.get_layer()
    owner: Any = rule if rule.has_forward() or layer is None else layer
    code = inspect.unwrap(type(owner).forward).__code__  # Dynamo cannot trace `inspect.signature`
    names = [name for name in code.co_varnames[: code.co_argcount] if name not in ("self", "cls")]
    kwargs = {**{name: kwargs[name] for name in names if name in kwargs}, **kwargs}
    if not args and names and names[0] in kwargs:
        args = (kwargs.pop(names[0]),)
    return args, kwargs

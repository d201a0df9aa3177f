"""Put rules on modules that were not written for them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._rule.base import BackwardModule
from .._runtime.call import describe
from .._runtime.views import bound_to
from .._shared.undo import Undo, interruptible
from .attention import is_never_called
from .binding import Rule, bind, instance_for
from .bypass import refuse_stored_forward_anywhere
from .wrapper import Wrapper


class Attachment(Wrapper):
    """What `attach` returns. While it is in force, it is the module's `forward`.

    It is also a context manager that removes the rule on exit.

    Attributes:
        rule: The rule, as an instance.
    """

    def __init__(self, module: nn.Module, rule: BackwardModule) -> None:
        super().__init__(module)
        self.rule = rule

    def remove(self) -> None:
        """Take the rule off. Calls already made keep it for their backward pass."""
        self._uninstall()
        if self.rule._link is self:
            self.rule._unbind()

    def __enter__(self) -> "Attachment":
        return self

    @interruptible
    def __exit__(self, *exception: object) -> None:
        with Undo() as undo:
            undo.later(self.remove)

    def _in_force(self) -> bool:
        return self.rule._link is self

    def _culprit(self) -> str:
        return describe(self.rule, self._module)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.rule._apply_rule(args, kwargs)

    def _rebound(self, view: nn.Module, unruled: bool) -> Callable[..., Any]:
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
        ValueError: For the `out_proj` of an `nn.MultiheadAttention`, which needs `override`, and
            for a module whose bound `forward` another module has stored.
    """
    refuse_out_proj(module)
    if isinstance(module, nn.Module):
        refuse_stored_forward_anywhere(module)
    undo = Undo()
    try:
        return install(module, rule, undo)
    except BaseException:
        undo.finish()
        raise


def refuse_out_proj(module: nn.Module) -> None:
    if is_never_called(module):
        raise ValueError(
            "`module` is the `out_proj` of an nn.MultiheadAttention, which never calls it, so the "
            "rule would not act; use `override(attention, {'out_proj': rule})`, or attach the rule "
            "to the attention"
        )


def install(module: nn.Module, rule: Rule, undo: Undo | None = None) -> Attachment:
    """Attach `rule`. `undo` learns of it first, so that an interrupt cannot lose it."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"`module` must be an nn.Module, got {type(module).__name__}")
    if isinstance(module, getattr(torch.jit, "ScriptModule", ())):
        raise TypeError("`module` must be a Python module, got a ScriptModule; wrap it in one")
    if type(module).forward is nn.Module.forward and "forward" not in vars(module):
        raise TypeError(
            f"`module` must have a forward pass, but `{type(module).__name__}` has none; "
            "attach the rule to its members"
        )
    attachment = Attachment(module, instance_for(rule, module))
    if undo is not None:
        undo.later(attachment.remove)
    bind(attachment.rule, module, attachment)
    attachment._install()
    return attachment

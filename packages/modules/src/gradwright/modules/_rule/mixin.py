"""Make a module class that is a rule too, or a `Layer`, run `forward` with its rule in force.

The rule wraps `forward` rather than `__call__`, so that hooks stay outside it.
"""

import functools
import inspect
from typing import Any

from torch import nn


def behave_as_module(kind: type, rule_bases: tuple[type, ...]) -> None:
    """Prefer a module's methods to those of `rule_bases`, whatever the order of the bases."""
    for name in ("__call__", "__getattr__", "__setattr__", "register_parameter", "register_buffer"):
        owners = [base for base in kind.__mro__ if name in vars(base)]
        if owners[0] in rule_bases:
            setattr(kind, name, vars(owners[1])[name])
    intercept_forward(kind)


def intercept_forward(kind: Any) -> None:
    """Wrap `kind.forward`, and leave the unwrapped one in `kind._plain_forward`."""
    # AnalogVNN's `Layer`, known by its `_forward_wrapper`, does this itself.
    if "_plain_forward" in vars(kind) or hasattr(kind, "_forward_wrapper"):
        return
    own = vars(kind).get("forward")

    def inherited(self: Any, *args: Any, **kwargs: Any) -> Any:
        return super(kind, self).forward(*args, **kwargs)

    definition: Any = inherited if own is None else own
    is_static = isinstance(definition, staticmethod)
    plain = definition.__func__ if is_static else definition

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # Not when reached through `super()`, and not inside this layer's own backward.
        if getattr(type(self), "_intercepted", None) is kind and "_pass" not in self.__dict__:
            rule = self._rule_in_force()
            if rule is not None:
                return rule._apply_rule(args, kwargs)
        if is_static and isinstance(self, kind):
            return plain(*args, **kwargs)
        return plain(self, *args, **kwargs)

    if isinstance(definition, classmethod):
        definition = staticmethod(plain := definition.__get__(None, kind))
        is_static = True
    _present_as(forward, kind)
    kind._plain_forward = definition
    kind._intercepted = kind
    kind.forward = forward


def _present_as(forward: Any, kind: Any) -> None:
    """Give the wrapper the name, the docstring and the signature of what it wraps."""
    definitions = [vars(base)["forward"] for base in kind.__mro__ if "forward" in vars(base)]
    stubs = ("BackwardModule.forward", nn.Module.forward.__qualname__)
    shown = next(
        (d for d in definitions if getattr(d, "__qualname__", "") not in stubs), definitions[0]
    )
    is_static = isinstance(shown, staticmethod)
    functools.update_wrapper(forward, getattr(shown, "__func__", shown))
    if is_static:
        signature = inspect.signature(shown.__func__)
        first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        forward.__signature__ = signature.replace(
            parameters=[first, *signature.parameters.values()]
        )
    # Dynamo limits the recompilations of each code object, so every class gets its own.
    forward.__code__ = forward.__code__.replace(co_name=f"{kind.__name__}_forward")

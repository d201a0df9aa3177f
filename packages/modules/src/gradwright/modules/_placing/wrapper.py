"""Taking the place of one module's `forward`, without changing its class."""

import inspect
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from .._runtime.checkpoints import note_call
from .._shared.torch_private import FORWARD_HOOKS, maybe_checkpointed
from .attention import ProjectingForward


class Wrapper:
    """An instance's `forward`, around the one that it had. Wrappers come off in any order.

    Other libraries wrap `forward` too, and some later put back the one that they found, which
    drops whatever came after. So a forward hook checks that each call came through here.
    """

    _unchecked = 0  # the calls that came through another wrapper, which the hook has yet to see

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        # The instance's own `forward`, if it had one, which may be an earlier wrapper.
        self._previous: Callable[..., Any] | None = vars(module).get("forward")
        self._is_method = isinstance(inspect.getattr_static(type(module), "forward"), FunctionType)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self._in_force():  # removed, but something else has wrapped `forward` since
            return self._beneath(self._module)(*args, **kwargs)
        if self._module.forward is not self and not self._is_visible():
            self._unchecked += 1
        if not is_dynamo_compiling() and maybe_checkpointed():
            note_call(self)
        return self._run(args, kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        signature = inspect.signature(self._previous or type(self._module).forward)
        bound = self._previous is None and self._is_method
        return signature.replace(parameters=list(signature.parameters.values())[bound:])

    @property
    def __code__(self) -> Any:  # `torch.export` reads it from the root module's `forward`
        return type(self._module).forward.__code__

    def _beneath(self, module: Any) -> Callable[..., Any]:
        """The forward pass that the module had before this wrapper, for it or a view of it."""
        if isinstance(self._previous, ProjectingForward):
            return ProjectingForward(module)
        if self._previous is not None:
            return self._previous
        function: Callable[..., Any] = type(module).forward
        return partial(function, module) if self._is_method else function

    def _install(self) -> None:
        vars(self._module)["forward"] = self
        self._module.register_forward_hook(self._check)

    def _uninstall(self) -> None:
        hooks = getattr(self._module, FORWARD_HOOKS)
        for key in [key for key, hook in hooks.items() if getattr(hook, "__self__", None) is self]:
            del hooks[key]
        store, key = vars(self._module), "forward"
        while isinstance(store.get(key), Wrapper) and store[key] is not self:
            store, key = vars(store[key]), "_previous"
        if store.get(key) is self and key == "forward" and self._previous is None:
            del store[key]
        elif store.get(key) is self:
            store[key] = self._previous

    def _is_visible(self) -> bool:
        """Whether nothing but this package's wrappers lies between the module and this one."""
        above: Any = self._module.forward
        while above is not self and isinstance(above, Wrapper):
            above = above._previous
        return above is self

    def _check(self, module: nn.Module, args: object, result: object) -> None:
        if module is not self._module:
            self._check_copy(module)
        elif module.forward is self or self._is_visible():
            return
        elif self._unchecked:
            self._unchecked -= 1
        elif torch.is_grad_enabled():
            raise RuntimeError(
                f"this call ran without {self._culprit()}, because other code has replaced the "
                "module's `forward`; remove the rule, and attach it again after that code has run"
            )

    def _check_copy(self, twin: nn.Module) -> None:
        """A shallow copy runs the original's forward, which is right only while they are alike."""
        if not is_dynamo_compiling() and vars(twin).get("forward") is self:
            own = vars(self._module)
            if any(value is not own.get(name) for name, value in vars(twin).items()):
                raise RuntimeError(
                    f"{self._culprit()} ran on the original of a module that copy.copy or "
                    "nn.DataParallel has copied; use copy.deepcopy or DistributedDataParallel"
                )

    def _in_force(self) -> bool:
        raise NotImplementedError

    def _culprit(self) -> str:
        raise NotImplementedError

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def _rebound(self, view: nn.Module, unruled: bool) -> Callable[..., Any]:
        """A `forward` for a view of the module."""
        return self._beneath(view)

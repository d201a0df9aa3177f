"""The private names of torch that a back end of Dynamo needs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from .torch_private import outside_transforms, suspend_callers_settings, without_overrides
from .undo import Undo


def is_plain_traced(tensor: Tensor) -> bool:
    """Whether a traced tensor stands for one of no subclass."""
    return type(tensor) is FakeTensor


def compiler_for(backend: Any, mode: Any, options: Any, dynamic: bool | None) -> Any:
    """What torch.compile makes of these arguments, and calls with each graph and its inputs."""
    if backend == "inductor":
        return torch._TorchCompileInductorWrapper(mode, options, dynamic)
    return torch._TorchCompileWrapper(backend, mode, options, dynamic)


def is_module_state(tensor: Tensor) -> bool:
    """Whether Dynamo has met `tensor` as a parameter or a buffer of a module."""
    return getattr(tensor, "_dynamo_static_input_type", None) is not None


def is_higher_order(target: object) -> bool:
    """Whether an op of an FX graph takes graphs as arguments."""
    return isinstance(target, torch._ops.HigherOrderOperator)


def checkpoint_context(body: torch.fx.GraphModule) -> dict[str, Any]:
    """The `context_fn` of a checkpoint whose function Dynamo has traced, as a keyword argument."""
    context = body.meta.get("_checkpoint_context_fn")
    return {} if context is None else {"context_fn": context}


def inputs_for_backend(values: Sequence[Any]) -> list[Any]:
    """Values that Dynamo has traced, as new leaves of the mode in which its back end runs."""
    with torch._guards.TracingContext.get().fake_mode:  # type: ignore[union-attr]
        return [
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device).requires_grad_(
                x.requires_grad
            )
            if isinstance(x, Tensor)
            else x
            for x in values
        ]


@contextmanager
def on_fake_tensors(autocast: Sequence[tuple[str, torch.dtype]]) -> Iterator[None]:
    """Record ops on tensors that have no memory, out of sight of the caller's modes and hooks."""
    with Undo() as undo:
        suspend_callers_settings(undo.later)
        undo.enter_context(outside_transforms())
        undo.enter_context(torch.utils._python_dispatch._disable_current_modes())
        undo.enter_context(without_overrides())
        undo.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        for kind, dtype in autocast:
            undo.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
        yield

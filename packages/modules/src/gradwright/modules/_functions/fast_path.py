"""Keep rules on functions from changing what torch's encoder computes in inference."""

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from .._placing.wrapper import Wrapper
from .._runtime.scopes import active_scopes, within
from .._shared import nests
from .._shared.torch_private import in_forward_mode, in_function_forward, in_transform


class FastPath(Wrapper):
    """The `forward` of torch's encoder, which zeroes padding in inference if it meets no mode."""

    def _in_force(self) -> bool:
        return True  # Without scopes it does nothing.

    def _culprit(self) -> str:
        return "the rules on functions"

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        forward = self._beneath(self._module)
        if is_dynamo_compiling() or in_transform() or in_forward_mode() or in_function_forward():
            return forward(*args, **kwargs)
        values = [*nests.leaves((args, kwargs)), *self._module.parameters()]
        if torch.is_grad_enabled() and any(getattr(v, "requires_grad", False) for v in values):
            return forward(*args, **kwargs)
        needed = [s for s in active_scopes() if any(r.has_forward() for r in s.rules.values())]
        return within(needed, forward, *args, **kwargs)

"""Make `nn.MultiheadAttention` call its `out_proj`, of which it only reads the weights."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._runtime.views import view_of
from .._shared.torch_private import CHILDREN


def is_never_called(module: nn.Module) -> bool:
    """Whether `module` is of the class that torch keeps for an attention's `out_proj`."""
    return isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear)


class _Projection(NamedTuple):
    weight: Tensor
    bias: Tensor


class ProjectingForward:
    """An attention's forward pass: it attends with an identity projection, then projects."""

    def __init__(self, attention: nn.MultiheadAttention) -> None:
        self.attention = attention

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        attention, size = self.attention, self.attention.embed_dim
        like = (
            attention.q_proj_weight
            if attention.in_proj_weight is None
            else attention.in_proj_weight
        )
        identity = torch.eye(size, dtype=like.dtype, device=like.device)
        projection = _Projection(identity, identity.new_zeros(size))
        view = view_of(attention, {}, is_dynamo_compiling())
        object.__setattr__(view, CHILDREN, {"out_proj": projection})
        for name in getattr(getattr(attention, "parametrizations", None), CHILDREN, ()):
            object.__setattr__(view, name, getattr(attention, name))
        heads, weights = nn.MultiheadAttention.forward(view, query, key, value, *args, **kwargs)
        return attention.out_proj.forward(heads), weights  # without its hooks, as before

    def _rebound(self, view: Any, unruled: bool) -> Callable[..., Any]:
        return ProjectingForward(view)

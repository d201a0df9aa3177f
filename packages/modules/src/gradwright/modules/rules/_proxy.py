"""A rule that borrows the derivative of another function."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._rule.base import BackwardModule
from .._shared import nests
from .._state.owners import differentiable
from .._state.templates import indices_in


class Proxy(BackwardModule):
    """Uses the VJP of `fn` at the layer's inputs: `gᵀ · ∂fn/∂x`.

    This is the backward pass differentiable approximation of Athalye et al. (2018).

    Args:
        fn: Takes the layer's arguments, and returns tensors of the shapes that the layer does. It
            runs during backward, under `torch.func.vjp`. Its own parameters get no gradient.
    """

    saves = ("inputs",)
    linear = True

    def __init__(self, fn: Callable[..., Any]) -> None:
        super().__init__()
        if not callable(fn):
            raise TypeError(f"`fn` must be callable, got {type(fn).__name__}")
        self.fn = fn

    def backward(self, *grad_outputs: Tensor | None) -> Any:
        tensors: list[Tensor] = []
        args = [nests.extract(arg, tensors) for arg in self._running("inputs").positional()]
        kwargs = nests.extract(self.kwargs, tensors)
        varied = [index for index, tensor in enumerate(tensors) if differentiable(tensor)]
        cotangents = [grad for grad in grad_outputs if grad is not None]

        def proxy(*values: Tensor) -> list[Tensor]:
            table = list(tensors)
            for index, value in zip(varied, values, strict=True):
                table[index] = value.clone()  # `fn` may work in place
            result = self.fn(*[nests.fill(arg, table) for arg in args], **nests.fill(kwargs, table))
            return [leaf for leaf in nests.leaves(result) if differentiable(leaf)]

        outputs, pull_back = torch.func.vjp(proxy, *[tensors[index] for index in varied])[:2]
        if [y.shape for y in outputs] != [grad.shape for grad in cotangents]:
            raise RuntimeError(
                f"`fn` of {self._running('fn').call.culprit()} returned shapes "
                f"{[tuple(y.shape) for y in outputs]}, but the layer returned "
                f"{[tuple(grad.shape) for grad in cotangents]}"
            )
        pulled = pull_back([grad.to(y.dtype) for grad, y in zip(cotangents, outputs, strict=True)])
        table: list[Tensor | None] = [None] * len(tensors)
        for index, gradient in zip(varied, pulled, strict=True):
            table[index] = gradient
        inputs = args + [value for value in kwargs.values() if indices_in(value)]
        return tuple([nests.fill(arg, table) if indices_in(arg) else None for arg in inputs])

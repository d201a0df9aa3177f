"""The one autograd node behind every op of this package, under every transform.

A `Kernel` computes on plain tensors and states its derivatives as further kernels. `run` makes it
visible to autograd, forward mode, `torch.func` and `is_grads_batched`.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from .._data.arrays import Group, Shape, inexact, zeros
from .._shared import torch_private as private

T = TypeVar("T")


class Kernel:
    """A function of tensors that all have the leading axes `batch`."""

    batch: Shape = ()
    shared: Sequence[bool] = ()  # for each operand, whether vmap has only broadcast it

    def evaluate(self, operands: Sequence[Any]) -> Sequence[Tensor]:
        """Compute the results. No transform is active here and no operand is wrapped."""
        raise NotImplementedError

    def keep(self, operands: Sequence[Any], results: Sequence[Tensor]) -> Sequence[Any]:
        """Return what the derivatives will find in `node.saved_tensors`."""
        return ()

    def pullback(self, node: Any, cotangents: Group) -> Group:
        """Return a gradient or None per operand."""
        raise NotImplementedError

    def pushforward(self, saved: Sequence[Any], tangents: Group) -> Group:
        """Return a tangent or None per result."""
        raise NotImplementedError

    def mapped(self, size: int) -> "Kernel":
        """Return this kernel with one more batch axis in front."""
        kernel = copy.copy(self)
        kernel.batch = (size, *self.batch)
        return kernel


class Guard(Kernel):
    """The identity, with derivatives that raise.

    The engine runs a node only if a gradient that was asked for depends on it. So a missing
    derivative raises exactly when it is taken, and all the others stay available.
    """

    def __init__(self, message: str) -> None:
        self.message = message

    def evaluate(self, operands: Sequence[Any]) -> Sequence[Tensor]:
        return [operand.detach() for operand in operands]

    def pullback(self, node: Any, cotangents: Group) -> Group:
        raise RuntimeError(self.message)

    def pushforward(self, saved: Sequence[Any], tangents: Group) -> Group:
        raise RuntimeError(self.message)


def differentiating() -> bool:
    """Tell whether what is computed now could be differentiated."""
    return torch.is_grad_enabled() or private.in_transform() or private.in_forward_mode()


def untraced(function: Callable[..., T], *args: Any) -> T:
    """Call `function` out of sight of torch.compile, which would rewrite the user's NumPy code."""
    if is_dynamo_compiling() or private.frame_callback():
        function = torch.compiler.disable(function)
    return function(*args)


def run(kernel: Kernel, operands: Sequence[Any]) -> Sequence[Tensor]:
    """Evaluate a kernel so that every mode of differentiation and batching sees it."""
    node: Any = TransformedNode if private.in_transform() or private.in_forward_mode() else Node
    results: Sequence[Tensor] = node.apply(kernel, *operands)
    return results


def run_linear(kernel: Kernel, operands: Sequence[Any]) -> Sequence[Tensor]:
    """`run`, for operands that may include the batched vectors of `is_grads_batched`.

    That batching predates `torch.func` and does not consult a Function's `vmap` method.
    """
    batches = [
        private.innermost_legacy_batch(operand)
        for operand in operands
        if operand is not None and private.is_legacy_batched(operand)
    ]
    if not batches:
        return run(kernel, operands)
    level, size = max(batches)
    operands = [t if t is None else private.remove_legacy_batch(t, level, size) for t in operands]
    return [private.add_legacy_batch(t, level) for t in run_linear(kernel.mapped(size), operands)]


def _backward(ctx: Any, *cotangents: Tensor | None) -> Any:
    return None, *untraced(ctx.kernel.pullback, ctx, cotangents)


class Node(torch.autograd.Function):
    """Serves plain autograd, which need not pay for `setup_context`."""

    @staticmethod
    def forward(ctx: Any, kernel: Kernel, *operands: Any) -> tuple[Tensor, ...]:
        results = kernel.evaluate(operands)
        ctx.kernel = kernel
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*kernel.keep(operands, results))
        return tuple(results)

    backward = staticmethod(_backward)


class TransformedNode(torch.autograd.Function):
    """Serves `torch.func` and forward mode."""

    @staticmethod
    def forward(kernel: Kernel, *operands: Any) -> tuple[Tensor, ...]:
        return tuple(kernel.evaluate(operands))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.kernel = inputs[0]
        ctx.likes = [(t.shape, t.dtype, t.device) if inexact(t.dtype) else None for t in output]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(t for t in output if not inexact(t.dtype)))
        kept = ctx.kernel.keep(inputs[1:], output)
        ctx.save_for_backward(*kept)
        ctx.save_for_forward(*kept)

    backward = staticmethod(_backward)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Any:
        # torch turns forward mode off here, which would make jvp(jvp(f)) a silent zero. Turn it on
        # for the outer levels, and take this level's tangents off the saved tensors.
        with private.enable_forward_mode():
            saved = [
                t
                if t is None or not inexact(t.dtype)
                else forward_ad.unpack_dual(t, level=0).primal
                for t in ctx.saved_tensors
            ]
            results = ctx.kernel.pushforward(saved, tangents)
        return tuple(
            zeros(like) if result is None and like is not None else result
            for result, like in zip(results, ctx.likes, strict=True)
        )

    @staticmethod
    def vmap(info: Any, in_dims: Any, kernel: Kernel, *operands: Any) -> Any:
        size = info.batch_size
        batched = [
            t if t is None else t.expand(size, *t.shape) if dim is None else t.movedim(dim, 0)
            for t, dim in zip(operands, in_dims[1:], strict=True)
        ]
        mapped = kernel.mapped(size)
        before = kernel.shared if kernel.batch else [True] * len(operands)
        mapped.shared = [a and dim is None for a, dim in zip(before, in_dims[1:], strict=False)]
        return run(mapped, batched), 0

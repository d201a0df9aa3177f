"""Products with a constant Jacobian, for k vectors at once. Each is the other's backward."""

from typing import Any

import torch
from torch import Tensor

from .._linalg.matrix import Jacobian
from .._linalg.precision import at_least_float32, plain_modes


def _merged(tensor: Tensor, dim: int | None, size: int) -> Tensor:
    """Merge the batch of a vmap into the k vectors."""
    return (tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)).flatten(
        0, 1
    )


class Vjp(torch.autograd.Function):
    """From weights `[k, m]` to `[k, *input.shape]` for each input."""

    @staticmethod
    def forward(jacobian: Jacobian, weights: Tensor) -> tuple[Tensor, ...]:
        with plain_modes(jacobian.inputs):
            if len(weights) == 1:
                return tuple(part[None].detach() for part in jacobian.combine(weights[0]))
            results = tuple(x.new_empty(len(weights), *x.shape) for x in jacobian.inputs)
            for at, row in enumerate(weights):
                for result, part in zip(results, jacobian.combine(row), strict=True):
                    result[at] = part
            return results

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.jacobian = inputs[0]

    @staticmethod
    def backward(ctx: Any, *vectors: Tensor) -> Any:
        return None, Jvp.apply(ctx.jacobian, *vectors)  # type: ignore[no-untyped-call]

    @staticmethod
    def vmap(info: Any, dims: Any, jacobian: Jacobian, weights: Tensor) -> Any:
        parts = Vjp.apply(jacobian, _merged(weights, dims[1], info.batch_size))  # type: ignore[no-untyped-call]
        return tuple(part.unflatten(0, (info.batch_size, -1)) for part in parts), (0,) * len(parts)


class Jvp(torch.autograd.Function):
    """From `[k, *input.shape]` for each input to `[k, m]`."""

    @staticmethod
    def forward(jacobian: Jacobian, *vectors: Tensor) -> Tensor:
        with plain_modes(jacobian.inputs):
            return jacobian.along(vectors).T.to(at_least_float32(jacobian.dtype), copy=True)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.jacobian = inputs[0]

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> Any:
        return None, *Vjp.apply(ctx.jacobian, weights.double())  # type: ignore[no-untyped-call]

    @staticmethod
    def vmap(info: Any, dims: Any, jacobian: Jacobian, *vectors: Tensor) -> Any:
        merged = (
            _merged(v, dim, info.batch_size) for v, dim in zip(vectors, dims[1:], strict=True)
        )
        return Jvp.apply(jacobian, *merged).unflatten(0, (info.batch_size, -1)), 0  # type: ignore[no-untyped-call]

"""Outputs without a graph, and the zeros that are their gradient."""

import warnings
from collections.abc import Sequence
from contextlib import closing

import torch
from torch import Tensor

from ._arguments import Differentiable, describe, needs_gradient
from ._graph import edge_of, notes_on, recording, walk
from ._torch_private import in_transform, layers_of

_ZERO = "gradwright.safe.zero"

HIDDEN_GRAPH = (
    "a torch.func transform (vmap, jvp, grad) hides the graph from torch.autograd. Use "
    "torch.func.grad, vjp or jacrev inside the transform, or differentiate outside it."
)


class DisconnectedGradientWarning(UserWarning):
    """Zeros were returned for an output that may only look constant."""


def hides_graph(value: object) -> bool:
    """Whether `value` has a graph underneath a transform's wrapper."""
    return isinstance(value, Tensor) and any(t.requires_grad for t in layers_of(value)[1:])


def mode_without_graph() -> str | None:
    """The name of the mode, if one is in force, that keeps ops from being recorded."""
    if torch.is_inference_mode_enabled():
        return "torch.inference_mode"
    return None if torch.is_grad_enabled() else "torch.no_grad"


def vet_constants(constants: Sequence[object], stacklevel: int) -> None:
    """Object if the outputs in `constants` may have lost their graph rather than never had one."""
    tensors = [output for output in constants if isinstance(output, Tensor)]
    if any(map(hides_graph, tensors)):
        raise RuntimeError(f"cannot differentiate: {HIDDEN_GRAPH}")
    if tensors and (mode := mode_without_graph()):
        cause = f"{mode} is in force. Compute the output outside it, or under torch.enable_grad."
    elif any(len(layers_of(tensor)) > 1 for tensor in tensors):
        cause = HIDDEN_GRAPH
    else:
        return
    warnings.warn(
        f"an output has no graph and counts as a constant, with gradient zero, but {cause}",
        DisconnectedGradientWarning,
        stacklevel=stacklevel + 1,
    )


def zeros_for(value: Differentiable, batch: tuple[int, ...], create_graph: bool) -> Tensor:
    """A zero gradient. With `create_graph` it has a graph of its own, which leads to no input."""
    like = describe(value)
    differentiable = like.dtype.is_floating_point or like.dtype.is_complex
    with recording():
        if isinstance(value, Tensor) and not batch:
            zeros = torch.zeros_like(value)
        else:
            zeros = torch.zeros((*batch, *like.shape), dtype=like.dtype, device=like.device)
        if not (create_graph and differentiable) or in_transform():
            return zeros
        zeros = zeros.requires_grad_().clone()  # A leaf could not be changed in place.
    assert zeros.grad_fn is not None
    notes_on(zeros.grad_fn)[_ZERO] = True
    return zeros


def is_constant(output: object) -> bool:
    """Whether `output` has no graph, or one that leads to nothing but results of `zeros_for`."""
    if not needs_gradient(output):
        return True
    assert isinstance(output, Differentiable)
    root = edge_of(output)
    nodes = walk([root[0]] if root else [], stop_at=lambda node: _ZERO in notes_on(node))
    with closing(nodes):
        return all(node.next_functions for node in nodes)

"""Outputs without a graph, and the zeros that are their gradient."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._arguments import Differentiable, describe, needs_gradient
from .._graph import HIDDEN_GRAPH, hides_graph, mode_without_graph
from .._shared.graph import edge_of, notes_on, recording, walk
from .._shared.torch_private import in_grad_transform, in_transform, is_wrapped

_ZERO = "gradwright.safe.zero"


def _may_hide_graph(tensor: Tensor) -> bool:
    """Inside `torch.func.grad`, a tensor shows its graph. Inside `vmap` or `jvp`, none does."""
    return is_wrapped(tensor) and (hides_graph(tensor) or not in_grad_transform())


def refuse_lost_graphs(constants: Sequence[object]) -> None:
    """Raise if the outputs in `constants` may have lost their graph rather than never had one."""
    tensors = [output for output in constants if isinstance(output, Tensor)]
    if any(map(_may_hide_graph, tensors)):
        raise RuntimeError(f"cannot differentiate: {HIDDEN_GRAPH}")
    if tensors and (mode := mode_without_graph()):
        raise RuntimeError(
            f"an output has no graph, and {mode} is in force, so a gradient of zero may be wrong. "
            "Compute the output and its derivative under torch.enable_grad, or "
            "torch.inference_mode(False)."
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
    return all(node.next_functions for node in nodes)

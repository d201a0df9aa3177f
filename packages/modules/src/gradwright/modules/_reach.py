"""Check that forward drew gradients only from tensors that the rule's node takes as inputs."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor


def reached(outputs: Sequence[Tensor], sources: dict[int, Tensor]) -> tuple[set[int], str | None]:
    """Walk back from `outputs` as far as `sources`, which are keyed by slot.

    Returns the slots that were met, and a description of anything else that was.
    """
    stops: dict[Any, list[int]] = {}
    for slot, tensor in sources.items():
        stops.setdefault(_key(tensor), []).append(slot)
    found: set[int] = set()
    stray = None
    seen = set()
    pending = [_key(output) for output in outputs if output.requires_grad]
    while pending:
        key = pending.pop()
        if key in stops:
            found.update(stops[key])
        elif isinstance(key, Tensor):
            stray = (
                f"a tensor of shape {tuple(key.shape)} that requires a gradient, but that is "
                "neither an argument nor held by the layer; pass it as an argument or register "
                "it (lazy modules must be initialised first)"
            )
        elif key[0] not in seen:
            seen.add(key[0])
            if key[0].name() == "CheckpointFunctionBackward":
                stray = (
                    "reentrant checkpointing, which hides its gradients; pass use_reentrant=False"
                )
            for edge in key[0].next_functions:
                if edge[0] is not None:
                    is_leaf = type(edge[0]).__name__ == "AccumulateGrad"
                    pending.append(edge[0].variable if is_leaf else edge)
    return found, stray


def only_from(y: Tensor, x: Tensor) -> bool:
    """Whether `y` is constant, or one unary operation away from `x`. Quicker than `reached`."""
    if y.grad_fn is None:
        return y is x or not y.requires_grad
    edges = y.grad_fn.next_functions
    if len(edges) != 1:
        return False
    node = edges[0][0]
    return node is x.grad_fn or getattr(node, "variable", None) is x


def _key(tensor: Tensor) -> Any:
    return tensor if tensor.grad_fn is None else (tensor.grad_fn, tensor.output_nr)

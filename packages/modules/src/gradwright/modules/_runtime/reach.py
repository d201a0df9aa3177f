"""Check that forward drew gradients only from tensors that the rule's node takes as inputs."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node
from torch.utils.checkpoint import CheckpointFunction

from .._shared import nests
from .._shared.graph import edge_of, keep_freeable
from .._shared.torch_private import function_of, layers_of
from .call import Call

# From a leaf, or a node and its output number, to the indices of the tensors that stand there.
Stops = dict[Any, list[int]]

UNHELD = (
    "that is neither an argument nor held by the layer; pass it as an argument or register it "
    "(lazy modules must be initialised first)"
)


def nodes_of(value: Any) -> list[Node]:
    """Where the gradients of the tensors in `value` arrive, at each level of `torch.func`."""
    tensors = [leaf for leaf in nests.leaves(value) if isinstance(leaf, Tensor)]
    edges = [edge_of(level) for tensor in tensors for level in layers_of(tensor)]
    return [edge[0] for edge in edges if edge is not None]


def call_of(node: Node) -> Call | None:
    """The ruled call whose node this is, if it is one."""
    call = getattr(node, "call", None)
    return call if isinstance(call, Call) else None


def stops_at(sources: dict[int, Tensor]) -> Stops:
    """Note where `sources`, keyed by index, stand now: a change in place would move them."""
    stops: Stops = {}
    for index, tensor in sources.items():
        for level in layers_of(tensor):
            stops.setdefault(_key(level), []).append(index)
    return stops


def reached(outputs: Sequence[Tensor], stops: Stops) -> tuple[set[int], str | None, set[Any]]:
    """Walk back from `outputs` as far as `stops`, in the graph of each `torch.func` level.

    Returns the indices that were met, a description of anything else that was, and the nodes on
    the way.
    """
    found: set[int] = set()
    stray = None
    seen = set()
    pending = [_key(y) for output in outputs for y in layers_of(output) if y.requires_grad]
    while pending:
        key = pending.pop()
        if key in stops:
            found.update(stops[key])
        elif isinstance(key, Tensor):
            stray = f"a tensor of shape {tuple(key.shape)} that requires a gradient, but {UNHELD}"
        elif key[0] not in seen:
            seen.add(key[0])
            if function_of(key[0]) is CheckpointFunction:
                stray = (
                    "reentrant checkpointing, which hides its gradients; pass use_reentrant=False"
                )
            for edge in key[0].next_functions:
                if edge[0] is not None:
                    is_leaf = type(edge[0]).__name__ == "AccumulateGrad"
                    pending.append(edge[0].variable if is_leaf else edge)
    keep_freeable(seen)
    return found, stray, seen


def stray_among(outputs: list[Tensor], sources: list[Tensor]) -> str | None:
    """What `reached` finds besides `sources`."""
    return reached(outputs, stops_at(dict(enumerate(sources))))[1]


def _key(tensor: Tensor) -> Any:
    return tensor if tensor.grad_fn is None else (tensor.grad_fn, tensor.output_nr)

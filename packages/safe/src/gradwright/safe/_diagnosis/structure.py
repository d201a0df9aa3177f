"""Diagnoses that need only the shape of the graph, and no backward pass."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.utils.checkpoint import CheckpointFunction

from .._arguments import Differentiable
from .._graph import HIDDEN_GRAPH, Graph, hides_graph, mode_without_graph
from .._shared.graph import Edge, edge_of, keep_freeable, op_name
from .._shared.torch_private import base_of, function_of, in_transform, layers_of
from . import Diagnosis, Reason

_KIND_OF_OP = {
    op: kind
    for kind, ops in {
        "slice": "slice select index index_select split split_with_sizes unbind diagonal",
        "view": "view unsafe_view reshape_alias alias as_strided expand squeeze unsqueeze t "
        "transpose permute unfold view_as_real view_as_complex",
        "cast": "to_copy",
        "copy": "clone",
    }.items()
    for op in ops.split()
}

_BREAKS = (
    "detach(), .data, item(), numpy() or torch.tensor(...) on the way, a step under "
    "torch.no_grad, an op with an integer or bool result (argmax, a comparison), or a reentrant "
    "checkpoint none of whose arguments requires grad (pass use_reentrant=False)"
)


def _derivation(tensor: Differentiable, edge: Edge | None, graph: Graph) -> str | None:
    """How `tensor` was made from one that is in the graph: "slice", "cast of a view" and so on."""
    kinds: dict[Node, str] = {}
    # Of the pieces of one split, some may be used and others not; that is no mistake.
    while edge and edge[0] not in graph.nodes and (kind := _KIND_OF_OP.get(op_name(edge[0]))):
        kinds[edge[0]] = kind
        source, result = edge[0].next_functions[0]
        edge = None if source is None else (source, result)
    keep_freeable(kinds)
    if kinds and edge in graph:
        return " of a ".join(dict.fromkeys(kinds.values()))
    # A view taken under no_grad has no node, but it does know its base.
    if isinstance(tensor, Tensor) and tensor.grad_fn is None:
        base = base_of(tensor)
        if base is not None and edge_of(base) in graph:
            return "slice or view"
    return None


def _is_hidden(tensor: Tensor, outputs: Sequence[object]) -> bool:
    """Whether `tensor` is tracked beneath a transform, where the outputs have a graph too."""
    if not (in_transform() and any(map(hides_graph, outputs))):
        return False
    layers = layers_of(tensor)
    tracked_by_transform = len(layers) > 1 and tensor.requires_grad
    return not tracked_by_transform and any(layer.requires_grad for layer in layers)


def _without_graph(name: str, outputs: Sequence[object]) -> Diagnosis:
    if any(isinstance(output, Tensor) and output.is_inference() for output in outputs):
        return Diagnosis(
            name,
            Reason.INFERENCE_MODE,
            "the output was made under torch.inference_mode, which records no graph. Run the "
            "forward pass outside it, or under torch.inference_mode(False).",
        )
    if mode := mode_without_graph():
        message = (
            f"the output has no graph, and {mode} is in force. If the forward pass ran under it "
            "too, run that under torch.enable_grad."
        )
    else:
        message = (
            "the output has no graph, and nothing records why. It may be a true constant. "
            "Otherwise it was computed under torch.no_grad, or before the input required grad, "
            f"or the graph was cut: look for {_BREAKS}."
        )
    return Diagnosis(name, Reason.NO_GRAD, message)


def _not_in_graph(name: str, graph: Graph) -> Diagnosis:
    message = (
        "is not in the graph of the outputs, and nothing records why. It may be unused. Otherwise "
        "the forward pass used another tensor with the same values, or ran before this one "
        "required grad or was changed in place, or the path from it was cut: look for "
        f"{_BREAKS}."
    )
    if CheckpointFunction in map(function_of, graph.custom_nodes):
        message += (
            " The graph also has a reentrant checkpoint, which hides the parameters inside it; "
            "pass use_reentrant=False."
        )
    elif names := sorted(set(map(op_name, graph.custom_nodes))):
        message += (
            f" A custom Function ({', '.join(names)}) also hides any tensor "
            "that it uses without taking it as an argument, even if its backward writes .grad. "
            "The activations inside a module with a backward rule are off the graph too; put the "
            "rule on the module's children."
        )
    return Diagnosis(name, Reason.NOT_IN_GRAPH, message)


def diagnose_structure(
    name: str, value: object, outputs: Sequence[object], graph: Graph
) -> Diagnosis | None:
    """Why no gradient can reach `value`; None if the graph leads to it."""
    if not isinstance(value, Differentiable):
        message = f"is {type(value).__name__}, not a Tensor, so it has no gradient."
        return Diagnosis(name, Reason.NOT_A_TENSOR, message)
    edge = edge_of(value)
    if edge in graph:
        return None

    if isinstance(value, Tensor) and not (value.is_floating_point() or value.is_complex()):
        return Diagnosis(
            name,
            Reason.NOT_FLOATING_POINT,
            f"has dtype {value.dtype}, and only floating-point and complex tensors have gradients. "
            "Convert it, and call requires_grad_(), before the forward pass.",
        )
    if isinstance(value, Tensor) and _is_hidden(value, outputs):
        return Diagnosis(name, Reason.HIDDEN_BY_TRANSFORM, HIDDEN_GRAPH)
    if kind := _derivation(value, edge, graph):
        return Diagnosis(
            name,
            Reason.DERIVED_FROM_USED,
            f"is a {kind} of a tensor that the outputs depend on, but they were not computed from "
            "it: each slice, view or cast is a new tensor. Differentiate with respect to the "
            "original and index or cast the result, or make this tensor first and use it in the "
            "forward pass.",
        )
    if isinstance(value, Tensor) and not value.requires_grad:
        if value.is_inference() and torch.is_inference_mode_enabled() and not graph.roots:
            return _without_graph(name, [value])
        return Diagnosis(
            name,
            Reason.FROZEN,
            "is frozen: it does not require grad. Call requires_grad_() on it, or on the tensor "
            "that it is computed from, and then run the forward pass again.",
        )
    return _not_in_graph(name, graph) if graph.roots else _without_graph(name, outputs)

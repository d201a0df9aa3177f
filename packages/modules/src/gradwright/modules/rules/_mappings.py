"""The rules that explain a whole model, and the check of the graph that it makes under them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.nn import functional

from .._functions.spellings import Spelling, spelling_of
from .._runtime.reach import call_of, nodes_of
from .._shared import torch_private as private
from .._shared.graph import hides_op, is_custom, notes_on, op_name, walk
from .._shared.nests import leaves
from . import _relevance_graph as graph
from ._attention_lrp import IdentityLRP, NormalizationLRP, UniformLRP

_PRODUCTS = (
    *(torch.mul, torch.matmul, torch.mm, torch.bmm, torch.addmm, torch.baddbmm, torch.einsum),
    functional.scaled_dot_product_attention,
)
_ACTIVATIONS = (
    *(torch.tanh, torch.sigmoid, torch.erf, torch.square, torch.pow, torch.clamp),
    *(functional.gelu, functional.silu, functional.mish, functional.softplus),
    *(functional.elu, functional.selu, functional.celu),
    *(functional.hardswish, functional.hardsigmoid, functional.hardtanh, functional.relu6),
)
_NORMS = (functional.layer_norm, functional.rms_norm, functional.group_norm)
_RULED = {spelling_of(function).op for function in (*_PRODUCTS, *_ACTIVATIONS)}
_SOFTMAXES = ("softmax", "logsoftmax", "safesoftmax")  # the paper's rule is their true gradient


class _ProductLRP(UniformLRP):
    _optional = True

    def _acts_on(self, args: tuple[Any, ...]) -> bool:
        count = sum(graph.edge_to(arg) is not None for arg in leaves(args))
        return count > (0 if self.op == "scaled_dot_product_attention" else 1)


class _ActivationLRP(IdentityLRP):
    _optional = True

    def _acts_on(self, args: tuple[Any, ...]) -> bool:
        return [at for at, arg in enumerate(args) if graph.edge_to(arg) is not None] == [0]


class _NormLRP(NormalizationLRP):
    _optional = True

    def _acts_on(self, args: tuple[Any, ...]) -> bool:
        return graph.edge_to(args[0]) is not None


def refuse(node: Node, message: str, outputs: Sequence[int] | None = None) -> None:
    """Raise if relevance comes to `node`. A model may compute a loss, say, that nobody explains."""

    def check(cotangents: Sequence[Tensor | None]) -> None:
        if any(cotangents[at] is not None for at in outputs or range(len(cotangents))):
            raise RuntimeError(message)

    node.register_prehook(check)


class Audit:
    """Holds gates constant, and refuses each nonlinear node that lies under no rule."""

    def __init__(self, name: str) -> None:
        self.name = name

    def start(self, inputs: list[Node]) -> None:
        if private.in_forward_mode():
            raise RuntimeError(f"`{self.name}` reads the model's graph, so it has no forward mode")
        for node in inputs:
            graph.mark_as_input(node)

    def call(
        self, spelling: Spelling, args: tuple[Any, ...], kwargs: Any, run: Callable[..., Any]
    ) -> Any:
        op = spelling.op
        inplace = spelling.inplace or op == "setitem" or kwargs.get("inplace") is True
        if op in ("mul", "div") and len(args) == 2:
            first, second = map(graph.edge_to, args)
            if first is not None and second is not None:
                gate = 1 if op == "div" else graph.gate_among(first, second)
                if gate == 1 or (gate == 0 and not inplace):
                    args = tuple(arg.detach() if at == gate else arg for at, arg in enumerate(args))
        result = run(args)
        for changed in filter(torch.is_tensor, args[:1] if inplace else ()):
            for node in filter(hides_op, nodes_of([changed, private.base_of(changed)])):
                # In place on a view, a node does not show its op. A rule's result is copied in.
                name = "copy" if op in _RULED or op == "div" else op.replace("_", "")
                notes_on(node).setdefault(graph.HIDDEN_OP, name)
        return result

    def finish(self, result: Any, nodes: list[Node]) -> None:
        made = set(nodes)
        for node in walk(nodes_of(result), lambda node: node not in made):
            name = graph.name_of(node)
            if call_of(node) is not None or name in _SOFTMAXES or not graph.varies(node):
                continue
            outputs = range(len(private.results_of(node)))
            if bare := [output for output in outputs if not graph.conserves(node, output)]:
                refuse(node, self._no_rule_for(node, name), bare)

    def _no_rule_for(self, node: Node, name: str) -> str:
        remedy = "add a key for that function, or for its module, to the mapping"
        if name == "batchnorm":
            remedy = "a norm must use its running statistics, so call `model.eval()`, or " + remedy
        elif is_custom(node):
            remedy = (
                "give its module a rule, such as IdentityLRP for an activation or an RMS norm; for "
                "a checkpoint, pass use_reentrant=False"
            )
        shown = name if hides_op(node) else op_name(node)
        return f"`{self.name}` has no rule for `{shown}`, which may be nonlinear: {remedy}"


def for_any_model(audit: Audit) -> dict[Any, Any]:
    return {
        _PRODUCTS: _ProductLRP(),
        _ACTIVATIONS: _ActivationLRP(),
        _NORMS: _NormLRP(),
        Audit: audit,
    }


def transformer_lrp(model: nn.Module) -> dict[Any, Any]:
    """The `rules` for `override` that explain a transformer.

    Products and attention get `UniformLRP`, activations `IdentityLRP`, and norms
    `NormalizationLRP`. An activation or a norm that is written out in plain ops gets the same
    relevance. A backward pass raises if it meets a nonlinear op that has no rule. The relevance of
    an embedding is its value times its gradient.

    Args:
        model: The model, in evaluation mode.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be an nn.Module, got {type(model).__name__}")
    return for_any_model(Audit("transformer_lrp"))

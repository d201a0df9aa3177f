"""Backward passes whose results are differentiated again."""

import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from functools import lru_cache, partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from ._graph import Graph, edge_of, has_graph, op_name, walk
from ._torch_private import in_transform, is_zeroth_power

# Nodes whose backward is known to run under vmap, and without vmap's slow per-sample fallback.
# Not Sgn, ThresholdBackward or LeakyReluBackward: they send on batched zeros that have no graph,
# which `_keeps_gradients` could not follow.
_BATCHABLE = frozenset(
    """
    AccumulateGrad Abs Add Addmm Alias Atan Bmm Cat Clone Cos Cosh Div Elu EluBackward Erf Exp
    Expand Gelu GeluBackward LeakyRelu Log Log1P Mean Mm Mul Mv Neg Permute Pow
    Reciprocal Relu Rsqrt Rsub Select SelectBackward Sigmoid SigmoidBackward Sin Sinh Slice
    SliceBackward Softplus SoftplusBackward Split Sqrt Squeeze Stack Sub Sum T Tanh TanhBackward
    ToCopy Transpose Unbind UnsafeView Unsqueeze View Where Silu
    """.split()  # noqa: SIM905
)

# What once_differentiable and torch.compile put behind a gradient. These nodes raise when they run,
# but need not lead to the inputs, and then a second pass skips them.
_DEAD_ENDS = ("torch::autograd::Error", "CompiledFunctionBackwardBackward")


@lru_cache(maxsize=1024)
def _is_batchable(node_type: type) -> bool:
    op = node_type.__name__.rstrip("0123456789").removesuffix("Backward")
    return op in _BATCHABLE and not issubclass(node_type, BackwardCFunction)


class _NoSecondDerivative(torch.autograd.Function):
    """Passes a gradient on, tied to all that `outputs` depends on, and raises if differentiated."""

    generate_vmap_rule = True

    @staticmethod
    def forward(gradient: Tensor, culprit: str, *outputs: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.culprit = inputs[1]

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> NoReturn:
        if ctx.culprit == "CompiledFunction":
            raise RuntimeError(
                "torch.compile has no second derivative (double backward), and the result would "
                "silently lack its terms. Call the model without compiling it."
            )
        raise RuntimeError(
            f"`{ctx.culprit}` has no second derivative: its backward is once_differentiable or "
            "leaves torch, and the result would silently lack its terms. Write that backward with "
            "torch ops, returning None for a gradient that is zero."
        )


def _tracked(cotangents: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    # A copy, because a backward may change its cotangent in place, which a leaf would refuse.
    return tuple(
        c if c is None or c.requires_grad else c.detach().requires_grad_().clone()
        for c in cotangents
    )


def _note_if_opaque(
    node: Node,
    relevant: Sequence[int],
    opaque: list[Node],
    gradients: Sequence[Tensor | None],
    cotangents: Sequence[Tensor | None],
) -> None:
    # A gradient is linear in the cotangent, so once that has a graph the gradient must have one.
    if all(cotangent is None for cotangent in cotangents):
        return
    for gradient in (gradients[i] for i in relevant):
        if gradient is None:
            continue
        source = gradient.grad_fn
        if not gradient.requires_grad or (source and source.name() in _DEAD_ENDS):
            opaque.append(node)


class Pullback:
    """Backward passes from `outputs`, any of which may be constant, to `inputs`.

    `source` is the pullback that computed `outputs`, if one did.
    """

    def __init__(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], source: "Pullback | None" = None
    ) -> None:
        self._live = [i for i, output in enumerate(outputs) if has_graph(output)]
        self._outputs = [outputs[i] for i in self._live]
        self._inputs = inputs
        self._custom: list[Node] = []
        self._source = source
        # Batchable built-in ops have batchable built-in derivatives, so that walk can be saved.
        self._batchable: bool = source is not None and source._batchable
        if not self._batchable:
            nodes = list(walk(y.grad_fn for y in self._outputs if y.grad_fn is not None))
            node_types: set[type] = set(map(type, nodes))
            self._batchable = (
                source is None
                and all(map(_is_batchable, node_types))
                and not any(map(is_zeroth_power, nodes))  # Like Sgn, it drops its cotangent.
            )
            if not self._batchable:
                self._custom = [node for node in nodes if isinstance(node, BackwardCFunction)]

    def can_batch(self) -> bool:
        """Whether a pass may run under vmap. Finding out can take a pass of its own."""
        if in_transform() or not self._batchable:
            return False
        # The nodes that `source` added are out of the user's reach, and its graph is the smaller.
        return not (self._source or self)._keeps_gradients()

    def _keeps_gradients(self) -> bool:
        """Whether `retain_grad` or a hook keeps a gradient, which must not outlive a vmap.

        No node tells. But a kept gradient keeps its graph, and with it the cotangent that it came
        from. The cotangents are zeros, so that they add nothing where they are kept.
        """
        cotangents = [torch.zeros_like(y, requires_grad=True) for y in self._outputs]
        references = [weakref.ref(cotangent) for cotangent in cotangents]
        if cotangents:
            torch.autograd.grad(
                self._outputs, self._inputs, cotangents, create_graph=True, allow_unused=True
            )
        del cotangents
        return any(reference() is not None for reference in references)

    def __call__(self, cotangents: Sequence[Tensor], create_graph: bool) -> list[Tensor]:
        """One gradient per input; zeros where the outputs do not depend on it."""
        gradients: Sequence[Tensor | None] = [None] * len(self._inputs)
        opaque: list[Node] = []
        if self._outputs:
            with ExitStack() as hooks:
                if create_graph:
                    self._watch_custom_nodes(hooks, opaque)
                gradients = torch.autograd.grad(
                    self._outputs,
                    self._inputs,
                    [cotangents[i] for i in self._live],
                    retain_graph=True,
                    create_graph=create_graph,
                    allow_unused=True,
                )
        results = []
        for x, gradient in zip(self._inputs, gradients, strict=True):
            if gradient is None:
                gradient = torch.zeros_like(x)
            elif opaque:
                gradient = _NoSecondDerivative.apply(  # type: ignore[no-untyped-call]
                    gradient, op_name(opaque[0]), *self._outputs
                )
            results.append(gradient)
        return results

    def _watch_custom_nodes(self, hooks: ExitStack, opaque: list[Node]) -> None:
        """Catch Functions whose backward has no graph, which torch would take for a constant."""
        if not self._custom or in_transform():
            return
        edges = [edge for x in self._inputs if (edge := edge_of(x))]
        on_path = Graph(self._outputs).above(edges)
        for node in on_path.intersection(self._custom):
            relevant = [
                i
                for i, edge in enumerate(node.next_functions)
                if edge[0] in on_path or edge in edges
            ]
            hooks.callback(node.register_prehook(_tracked).remove)
            hooks.callback(
                node.register_hook(partial(_note_if_opaque, node, relevant, opaque)).remove
            )

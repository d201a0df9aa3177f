"""Backward passes whose results can be differentiated again, or raise if they are."""

import warnings
import weakref
from collections.abc import Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, Node

from ._arguments import Differentiable
from ._cleanup import Changes, with_changes
from ._faulty import MENDED, REFUSED, Gradients, refuse_if_wrong, replace_gradients
from ._graph import Graph, edge_of, has_graph, hides_op, is_custom, nodes_below
from ._off_graph import Fault, Watch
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


@lru_cache(maxsize=1024)
def may_need_care(node_type: type) -> bool:
    """Whether a gradient that passes such a node may have wrong derivatives."""
    name = node_type.__name__
    # C++ Functions have the type CppFunction, and CopySlices may wrap a custom node.
    is_foreign = issubclass(node_type, BackwardCFunction) or name in ("CppFunction", "CopySlices")
    return is_foreign or name in MENDED or name in REFUSED


@lru_cache(maxsize=1024)
def _is_batchable(node_type: type) -> bool:
    op = node_type.__name__.rstrip("0123456789").removesuffix("Backward")
    return op in _BATCHABLE and not may_need_care(node_type)


class _Guarded(torch.autograd.Function):
    """Passes a gradient on, tied to all that `outputs` depends on. Its backward reports `fault`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(gradient: Tensor, fault: Fault, *outputs: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.fault = inputs[1]

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Gradients:
        if ctx.fault.certain:
            raise RuntimeError(ctx.fault.message)
        warnings.warn(ctx.fault.message, stacklevel=1)
        return cotangent, *[None] * (len(ctx.needs_input_grad) - 1)


def _as_edge(value: Differentiable) -> Differentiable:
    if not isinstance(value, Tensor) or value.is_nested or (edge := edge_of(value)) is None:
        return value
    return GradientEdge(*edge)


class Pullback:
    """Backward passes from `outputs`, any of which may be constant, to `inputs`.

    `source` is the pullback that computed `outputs`, if one did.
    """

    def __init__(
        self,
        outputs: Sequence[Differentiable],
        inputs: Sequence[Differentiable],
        source: "Pullback | None" = None,
    ) -> None:
        self._live = [i for i, output in enumerate(outputs) if has_graph(output)]
        self._outputs = [outputs[i] for i in self._live]
        self._inputs = inputs
        self._source = source
        self._ran_python = False
        # Batchable built-in ops have batchable built-in derivatives, so that walk can be saved.
        self._batchable: bool = source is not None and source._batchable
        self.nodes = [] if self._batchable else nodes_below(self._outputs)
        node_types: set[type] = set(map(type, self.nodes))
        if source is None:
            # Like Sgn, a zeroth power drops its cotangent.
            self._batchable = all(map(_is_batchable, node_types)) and not any(
                map(is_zeroth_power, self.nodes)
            )
        careful = set(filter(may_need_care, node_types))
        self._careful = [node for node in self.nodes if type(node) in careful] if careful else []

    def refuse_wrong_ops(self) -> None:
        """Raise if the graph has an op whose first derivative torch gets wrong."""
        for node in self._careful:
            if type(node).__name__ in REFUSED:
                refuse_if_wrong(node)

    @cached_property
    def on_path(self) -> set[Node]:
        """The nodes that a pass runs."""
        return Graph(self._outputs).above(edge for x in self._inputs if (edge := edge_of(x)))

    def can_batch(self) -> bool:
        """Whether a pass may run under vmap. Finding out can take a pass of its own."""
        if in_transform() or not self._batchable:
            return False
        # The nodes that `source` added are out of the user's reach, and its graph is the smaller.
        return not (self._source or self)._keeps_gradients

    @cached_property
    def _keeps_gradients(self) -> bool:
        """Whether `retain_grad` or a hook may keep a gradient, which must not outlive a vmap.

        No node tells. But a hook that works on its gradient makes torch calls, and a gradient that
        is kept as it is keeps its graph, and with it the cotangent that it came from. The
        cotangents are zeros, so that they add nothing where they are kept.
        """
        if self._ran_python:
            return True
        cotangents = [
            torch.zeros_like(y, requires_grad=True) for y in self._outputs if isinstance(y, Tensor)
        ]
        references = [weakref.ref(cotangent) for cotangent in cotangents]
        if cotangents:
            self.gradients(cotangents, create_graph=True)
        del cotangents
        return self._ran_python or any(reference() is not None for reference in references)

    def __call__(self, cotangents: Sequence[Tensor], create_graph: bool) -> list[Tensor]:
        """One gradient per input, which must be tensors; zeros where there is none."""
        gradients: Gradients = [None] * len(self._inputs)
        if self._outputs:
            gradients = self.gradients([cotangents[i] for i in self._live], create_graph)
        return [
            torch.zeros_like(x) if gradient is None else gradient  # type: ignore[arg-type]
            for x, gradient in zip(self._inputs, gradients, strict=True)
        ]

    def gradients(
        self,
        cotangents: Gradients | None,
        create_graph: bool,
        retain_graph: bool | None = True,
        is_grads_batched: bool = False,
    ) -> Gradients:
        """`torch.autograd.grad`, with one cotangent for each output that has a graph."""

        def backward(outputs: Any, inputs: Any) -> Gradients:
            # A device's thread would hold on to the cotangents for a while, and number the new
            # nodes apart from the old, so that a later pass would not take them first.
            with torch.autograd.set_multithreading_enabled(False):
                gradients: Gradients = torch.autograd.grad(
                    outputs,
                    inputs,
                    cotangents,
                    retain_graph,
                    create_graph,
                    allow_unused=True,
                    is_grads_batched=is_grads_batched,
                )
            return gradients

        if self._source is not None and self._batchable and not self._source._ran_python:
            return backward(self._outputs, self._inputs)  # The source's pass met no hook here.
        # Under a transform, `requires_grad` does not say what has a graph.
        watched = (create_graph or self._careful) and not (is_grads_batched or in_transform())

        def run(changes: Changes) -> Gradients:
            watch = Watch(changes) if watched else None
            if create_graph:
                self._prepare(changes, watch)
            if watch is None:
                return backward(self._outputs, self._inputs)
            # Given tensors, `grad` would itself go to the mode, which is off while it handles that.
            outputs, inputs = list(map(_as_edge, self._outputs)), list(map(_as_edge, self._inputs))
            with watch:
                gradients = backward(outputs, inputs)
            self._ran_python |= watch.saw_calls
            watch.check_hooked("an input", gradients)
            return self._guarded(gradients, watch.faults) if create_graph else gradients

        return with_changes(run)

    def _prepare(self, changes: Changes, watch: Watch | None) -> None:
        """Hook the nodes that need it. Saved tensors are read here, as a checkpoint lets a pass
        read each only once.
        """
        if not self._careful:
            return
        targets = set(map(edge_of, self._inputs))
        for node in self.on_path.intersection(self._careful):
            if (mend := MENDED.get(type(node).__name__)) and (backward := mend(node)):
                changes.hook(node.register_hook, partial(replace_gradients, backward))
            elif watch is not None and (is_custom(node) or hides_op(node)):
                edges = enumerate(node.next_functions)
                watch.follow(node, [i for i, e in edges if e[0] in self.on_path or e in targets])

    def _guarded(self, gradients: Gradients, faults: Sequence[Fault]) -> Gradients:
        if not faults:
            return gradients
        fault = max(faults, key=lambda fault: fault.certain)
        ties = [t for t in (*self._outputs, *self._inputs) if isinstance(t, Tensor)]
        return [
            None if g is None else _Guarded.apply(g, fault, *ties)  # type: ignore[no-untyped-call]
            for g in gradients
        ]

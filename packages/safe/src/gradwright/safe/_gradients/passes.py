"""Backward passes whose results can be differentiated again, or raise if they are."""

import math
import weakref
from collections.abc import Callable, Collection, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, Node

from .._arguments import Differentiable, batch_shape
from .._graph import Graph, has_graph, nodes_below
from .._shared import torch_private as private
from .._shared.graph import custom_nodes_inside, edge_of, hides_op, is_custom
from .._shared.nests import leaves
from .._shared.ops.correct import correct, may_be_wrong
from .._shared.ops.formulas import Gradients
from .._shared.undo import Undo, interruptible
from .absolute import ABS, operands_with_zeros, restore_curvature
from .off_graph import Fault, Watch
from .overwrites import WRITES, refuse_overwrites
from .symmetry import SYMMETRIC_NODES, refuse_asymmetric_leaves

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


_FREED = (
    "there is no second derivative: the first backward pass freed the model's weights, as FSDP "
    "does when it shards them again. Use DistributedDataParallel for a loss on derivatives, or "
    "pass create_graph=False."
)


@lru_cache(maxsize=1024)
def _may_need_care(node_type: type) -> bool:
    """Whether a gradient that passes such a node may be wrong, or have wrong derivatives."""
    name = node_type.__name__  # C++ Functions have the type CppFunction.
    is_foreign = issubclass(node_type, BackwardCFunction) or name == "CppFunction"
    return is_foreign or may_be_wrong(name) or name in WRITES or name in SYMMETRIC_NODES


@lru_cache(maxsize=1024)
def _is_batchable(node_type: type) -> bool:
    op = node_type.__name__.rstrip("0123456789").removesuffix("Backward")
    return op in _BATCHABLE and not _may_need_care(node_type)


def _is_zeroth_power(node: Node) -> bool:
    return type(node).__name__ == "PowBackward0" and private.saved(node, "exponent") == 0


def _holds_freed_memory(node: Node) -> bool:
    """Whether the node's leaf or a tensor that it saved has lost its memory. Reading it crashes."""
    held = [getattr(node, "variable", None), *(slot.data for slot in private.saved_slots(node))]
    return any(isinstance(t, Tensor) and private.is_freed(t) for t in leaves(held))


class _Guarded(torch.autograd.Function):
    """Passes a gradient on, tied to all that `ties` depend on. Its backward raises for a fault."""

    generate_vmap_rule = True

    @staticmethod
    def forward(gradient: Tensor, check: Callable[[], None], *ties: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.check = inputs[1]

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Gradients:
        ctx.check()
        return cotangent, *[None] * (len(ctx.needs_input_grad) - 1)


def _raise_unless_cleared(faults: Sequence[Fault]) -> None:
    for fault in faults:
        if not fault.is_cleared():
            raise RuntimeError(fault.message)


def _as_edge(value: Differentiable) -> Differentiable:
    if not isinstance(value, Tensor) or value.is_nested or (edge := edge_of(value)) is None:
        return value
    return GradientEdge(*edge)


class Pullback:
    """Backward passes from `outputs`, any of which may be constant, to `inputs`.

    `source` is the pullback that computed `outputs`, if one did. The passes are known to end at
    the nodes of `boundary`, so the graph below those is not looked at.
    """

    def __init__(
        self,
        outputs: Sequence[Differentiable],
        inputs: Sequence[Differentiable],
        source: "Pullback | None" = None,
        boundary: Collection[Node] = (),
    ) -> None:
        self._boundary = boundary
        self._live = [i for i, output in enumerate(outputs) if has_graph(output)]
        self._outputs = [outputs[i] for i in self._live]
        self._inputs = inputs
        self._source = source
        self._ran_python = False
        self._hooked: set[Node] = set()  # Nodes with a hook that may return a detached gradient.
        # Batchable built-in ops have batchable built-in derivatives, so that walk can be saved.
        self._batchable: bool = source is not None and source._batchable and not source._kinks
        self.nodes = [] if self._batchable else nodes_below(self._outputs, boundary)
        node_types: set[type] = set(map(type, self.nodes))
        if source is None:
            # Like Sgn, a zeroth power drops its cotangent.
            self._batchable = all(map(_is_batchable, node_types)) and not any(
                map(_is_zeroth_power, self.nodes)
            )
        careful = set(filter(_may_need_care, node_types))
        self._careful = [node for node in self.nodes if type(node) in careful] if careful else []
        self._has_abs = ABS in [node_type.__name__ for node_type in node_types]

    @cached_property
    def on_path(self) -> dict[Node, list[int]]:
        """The nodes that a pass runs, each with the indices of its edges that lead to an input."""
        graph = Graph(self._outputs, self._boundary)
        return graph.above(edge for x in self._inputs if (edge := edge_of(x)))

    @cached_property
    def _kinks(self) -> dict[Node, Tensor]:
        """The `abs` nodes that a pass runs at a zero, with their operands."""
        return operands_with_zeros(self.on_path) if self._has_abs else {}

    def can_batch(self) -> bool:
        """Whether a pass may run under vmap. Finding out can take a pass of its own."""
        if private.in_transform() or not self._batchable or self._kinks:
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

    @interruptible
    def gradients(
        self,
        cotangents: Gradients | None,
        create_graph: bool,
        retain_graph: bool | None = True,
        is_grads_batched: bool = False,
    ) -> Gradients:
        """`torch.autograd.grad`, with one cotangent for each output that has a graph."""
        careful = [node for node in self._careful if node in self.on_path]
        backward = partial(self._backward, careful, create_graph)
        if not create_graph:
            return backward(cotangents, retain_graph, is_grads_batched, watched=bool(careful))[0]
        if is_grads_batched:  # Batched tensors hide their graph, so one row alone is watched.
            assert cotangents is not None
            if self._kinks and (count := batch_shape(cotangents)[0]):
                rows = ([None if c is None else c[i] for c in cotangents] for i in range(count))
                found = zip(*(self.gradients(row, True) for row in rows), strict=True)
                with torch.enable_grad():
                    return [None if parts[0] is None else torch.stack(parts) for parts in found]
            row = [None if c is None else c[:1].sum(0) for c in cotangents]
            _, faults = backward(row, True, False, watched=True)
            gradients, _ = backward(cotangents, retain_graph, True, watched=False)
        else:
            source = self._source
            is_plain = source is not None and self._batchable and not source._ran_python
            gradients, faults = backward(cotangents, retain_graph, False, watched=not is_plain)
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            with private.without_overrides():
                if any(map(_holds_freed_memory, self.nodes)):
                    faults.insert(0, Fault(_FREED))
        if not faults:
            return gradients
        check = partial(_raise_unless_cleared, faults)
        given = (*self._outputs, *self._inputs, *(() if is_grads_batched else cotangents or ()))
        ties = [t for t in given if isinstance(t, Tensor)]
        with torch.enable_grad():  # `create_graph` holds under no_grad too.
            return [None if g is None else _Guarded.apply(g, check, *ties) for g in gradients]  # type: ignore[no-untyped-call]

    def _backward(
        self,
        careful: Sequence[Node],
        create_graph: bool,
        cotangents: Gradients | None,
        retain_graph: bool | None,
        is_grads_batched: bool,
        *,
        watched: bool,
    ) -> tuple[Gradients, list[Fault]]:
        """One pass, and the reasons that it found why its gradients have no derivative."""
        run = partial(
            torch.autograd.grad,
            grad_outputs=cotangents,
            retain_graph=retain_graph,
            create_graph=create_graph,
            allow_unused=True,
            is_grads_batched=is_grads_batched,
        )
        # A device's thread would hold on to the cotangents for a while, and number the new nodes
        # apart from the old, so that a later pass would not take them first.
        with Undo() as undo, torch.autograd.set_multithreading_enabled(False):
            if careful:
                correct(careful, undo, math.inf if create_graph else 1)
                refuse_asymmetric_leaves(careful)
                if not is_grads_batched:  # Python cannot read batched cotangents.
                    refuse_overwrites(careful, undo)
            if not watched:
                return run(self._outputs, self._inputs), []
            watch = Watch(undo)
            for node in careful if create_graph else ():
                if is_custom(node) or hides_op(node):
                    watch.follow(node, self.on_path[node])
                for inner in custom_nodes_inside(node):
                    edges = enumerate(inner.next_functions)
                    watch.follow(inner, [at for at, (child, _) in edges if child is not None])
            if create_graph and self._has_abs:
                restore_curvature(self._kinks, self.on_path, undo, watch.faults)
            for node in self._hooked:
                undo.hook(node.register_hook, partial(watch.check_hooked, node))
            # Given tensors, `grad` would itself go to the mode, which is off while it handles that.
            outputs, inputs = list(map(_as_edge, self._outputs)), list(map(_as_edge, self._inputs))
            with watch:
                gradients: Gradients = run(outputs, inputs)
        self._ran_python |= watch.saw_calls
        if not (create_graph and watch.hooked):
            return gradients, watch.faults
        for edge, gradient in zip(map(edge_of, self._inputs), gradients, strict=True):
            if edge is not None:
                watch.check_hooked(edge[0], [gradient])
        # What a node's own hook returns shows only to a hook that was there before the node ran.
        if unchecked := set(filter(private.has_hooks, watch.hooked - self._hooked)):
            self._hooked |= unchecked
            return self._backward(careful, True, cotangents, retain_graph, False, watched=True)
        return gradients, watch.faults

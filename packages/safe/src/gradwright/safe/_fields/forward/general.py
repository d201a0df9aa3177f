"""A rule for any op, from backward passes through its node alone.

The node maps a cotangent c to g = Jᵀc. That is linear in c, so a pass from g to c with the
cotangent v gives Jv. A pass from g to the operands gives (cᵀH)v, and one from there to c, vᵀHv.
"""

import math
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from ..._gradients.passes import Pullback
from ..._shared import torch_private as private
from ..._shared.graph import Edge, is_custom, op_name
from ..._shared.undo import Undo
from ..independence import is_pointwise
from .jet import Jet, NotCoveredError, aligned, dense, plus, widened
from .rules.pointwise import chained
from .step import Step

# Ops that combine elements only along the dims that they save.
_ALONG_DIMS = frozenset(
    """prod var std amax amin max min logsumexp linalg_vector_norm cumprod logcumsumexp cummax
    cummin sort topk roll glu""".split()  # noqa: SIM905
)
# Ops whose result is sparse, so that slopes in its shape could be far larger than it is.
_SPARSE = ("to_sparse", "sparse_coo", "sparse_compressed", "sparse_mask", "sparse_sampled")


class _Passes:
    """Passes that end at the operands of one node, so that their derivatives are partial ones."""

    def __init__(self, step: Step, edges: Sequence[Edge], starts: Collection[Node]) -> None:
        self.inputs = [GradientEdge(*edge) for edge in edges]
        self._children = {node for node, _ in edges}
        self._step, self._edges, self._starts = step, edges, starts

    def first(self, cotangents: dict[int, Tensor]) -> list[Tensor | None]:
        outputs = [GradientEdge(self._step.node, index) for index in cotangents]
        pull_back = Pullback(outputs, self.inputs, boundary=self._children)
        return list(pull_back.gradients(list(cotangents.values()), create_graph=True))

    def __call__(
        self,
        outputs: Sequence[Tensor | None],
        inputs: Sequence[Any],
        rows: Sequence[Tensor],
        create_graph: bool,
        known: Sequence[Tensor] = (),
    ) -> list[Tensor | None]:
        """One pass for each of the stacked `rows` of cotangents. No pass goes into `known`."""
        live = [
            (y, row)
            for y, row in zip(outputs, rows, strict=True)
            if y is not None and y.requires_grad
        ]
        boundary = {*self._children, *(t.grad_fn for t in known if t.grad_fn is not None)}
        pull_back = Pullback([y for y, _ in live], inputs, boundary=boundary)
        if inputs is self.inputs:
            self._refuse_other_paths([y for y, _ in live], pull_back.nodes)
        if not live:
            return [None] * len(inputs)
        rows = [row for _, row in live]
        run = partial(pull_back.gradients, create_graph=create_graph)
        if len(rows[0]) > 1 and not (
            private.in_transform() or any(map(is_custom, pull_back.nodes))
        ):
            with suppress(RuntimeError):  # Some backward has no batched form.
                return list(run(rows, is_grads_batched=True))
        found = zip(*map(run, zip(*rows, strict=True)), strict=True)
        with torch.set_grad_enabled(create_graph):
            return [None if parts[0] is None else torch.stack(parts) for parts in found]

    def require_linear(self, cotangents: dict[int, Tensor], gradients: Sequence[Any]) -> None:
        """A backward that clips or masks its cotangent has no forward form."""
        largest = min(torch.finfo(c.dtype).max for c in cotangents.values())
        scale = -(2.0 ** min(int(math.log2(largest)) // 2, 40))
        scaled = self.first({index: c.detach() * scale for index, c in cotangents.items()})
        for found, gradient in zip(scaled, gradients, strict=True):
            if found is None or gradient is None:
                continue
            bound = torch.finfo(found.dtype).eps ** 0.5 * gradient.abs().amax()
            if not found.is_meta and private.anywhere((found / scale - gradient).abs() > bound):
                raise NotCoveredError

    def _refuse_other_paths(self, outputs: Sequence[Tensor], nodes: Sequence[Node]) -> None:
        """A custom backward may use a tensor that depends on the points and is no operand."""
        edges = [(y.grad_fn, y.output_nr) for y in outputs]
        for child, index in (*edges, *(edge for node in nodes for edge in node.next_functions)):
            is_end = child in self._children or child in self._starts
            if is_end and (child, index) not in self._edges:
                raise NotCoveredError


def _with_shared_columns(step: Step, jets: list[Jet]) -> tuple[list[Jet], bool]:
    """Jets whose slots can pass through the op one by one, and whether it is pointwise."""
    if not is_custom(step.node) and op_name(step.node) in _ALONG_DIMS and jets[0].ndim:
        return [widened(step.jet, step.dims())], False
    if is_pointwise(step.node) and all(list(jet.shape) == step.shape for jet in jets):
        return aligned(*jets), True
    return list(map(dense, jets)), False


def general_rule(step: Step, starts: Collection[Node], y: Tensor, undo: Undo) -> list[Jet | None]:
    """The jets of a node's results, in the graph of `y` that the points enter at `starts`."""
    if op_name(step.node).startswith(_SPARSE):
        raise NotCoveredError
    pairs = zip(step.node.next_functions, step.jets, strict=True)
    by_edge: dict[Any, Jet] = {edge: jet for edge, jet in pairs if jet is not None}
    jets, pointwise = _with_shared_columns(step, list(by_edge.values()))
    passes, keep = _Passes(step, list(by_edge), starts), torch.is_grad_enabled()
    for child in {node for node, _ in by_edge}:  # One operand may be computed from another.
        undo.hook(child.register_prehook, lambda cotangents: (None,) * len(cotangents))
    ones = {  # Batched as `y` is under vmap, since a backward may write into a copy of them.
        index: y.new_ones(result.shape, dtype=result.dtype, device=result.device)
        for index, result in enumerate(step.results)
        if step.is_wanted(index)
    }
    is_real = not any(t.is_complex() for t in (*ones.values(), jets[0].slopes))
    if pointwise and is_real and len(jets) == len(step.results) == 1:
        (first,) = passes.first(ones)
        if first is None:
            return [None]
        (second,) = passes([first], passes.inputs, [torch.ones_like(first)[None]], keep)
        return [chained(jets[0], first, None if second is None else second.squeeze(0))]

    cotangents = {index: private.as_tracked(c) for index, c in ones.items()}
    gradients, dummies = passes.first(cotangents), list(cotangents.values())
    if is_custom(step.node):
        passes.require_linear(cotangents, gradients)
    slopes = [jet.slopes for jet in jets]
    new_slopes = passes(gradients, dummies, slopes, keep)
    bends = passes(gradients, passes.inputs, slopes, True)
    curvatures = passes(bends, dummies, [s[None] for s in slopes], keep, known=slopes)
    curved = [g if j.laplacian is not None else None for g, j in zip(gradients, jets, strict=True)]
    laplacians = [j.slopes if j.laplacian is None else j.laplacian[None] for j in jets]
    carried = passes(curved, dummies, laplacians, keep)

    results: list[Jet | None] = [None] * len(step.results)
    for index, slope, *terms in zip(cotangents, new_slopes, curvatures, carried, strict=True):
        if slope is not None:
            laplacian = plus(*terms)
            laplacian = None if laplacian is None else laplacian.squeeze(0)
            results[index] = Jet(slope, laplacian, _columns(step, jets[0], slope), jets[0].width)
    return results


def _columns(step: Step, jet: Jet, slopes: Tensor) -> Tensor | None:
    """The columns of the operand, without the dims that a reduction has dropped."""
    if jet.columns is None or jet.columns.ndim == slopes.ndim:
        return jet.columns
    return jet.columns.squeeze(step.dims())

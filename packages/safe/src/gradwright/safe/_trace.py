"""Diagnoses that come from watching one backward pass."""

import gc
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from enum import Enum, auto
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import Node

from ._arguments import Differentiable
from ._diagnosis import Diagnosis, Reason
from ._graph import Edge, Graph, op_name
from ._torch_private import forward_stack, sequence_number, without_overrides

_STEP = (
    "It is piecewise constant, so its derivative is zero. Use a smooth stand-in or a "
    "straight-through estimator."
)
_CLAMPED = "Every value that matters is outside its limits. Rescale them, or use a soft limit."
_DEAD = "Every unit that matters is dead (at or below the threshold). Try a leaky activation."
_SATURATED = "It is saturated, or its derivative underflows. Rescale its input."
_PRODUCT = "The other operand is zero, or the terms cancel."
_ROOT = (
    "Its derivative is infinite at 0 and NaN below. gradwright.safe.sqrt is finite at 0; "
    "gradwright.safe.piecewise keeps negative values out."
)
_MASKED = (
    "A torch.where or mask after it does not help, as 0 * NaN and 0 * inf are NaN; use "
    "gradwright.safe.piecewise."
)
_WHY_ZERO = {
    op: why
    for ops, why in {
        "round floor ceil trunc sign sgn": _STEP,
        "clamp clamp_min clamp_max hardtanh hardsigmoid": _CLAMPED,
        "relu threshold": _DEAD,
        "sigmoid tanh softmax exp": _SATURATED,
        "mul mm addmm bmm mv dot convolution": _PRODUCT,
    }.items()
    for op in ops.split()
}
_WHY_NON_FINITE = {
    "sqrt": _ROOT,
    "rsqrt": "Its derivative is not finite at or below 0.",
    "pow": "A power has no finite derivative at 0 if the exponent is below 1, nor at a negative "
    "base if the exponent is fractional or is itself differentiated.",
    "log": "Its derivative is infinite at 0.",
    "div": "The divisor may be zero or tiny.",
    "exp": "It may have overflowed.",
    "acos": "Its derivative is not finite at or beyond ±1.",
    "asin": "Its derivative is not finite at or beyond ±1.",
}


class _Flow(Enum):
    NOTHING = auto()  # None, or all zeros.
    FINITE = auto()
    NON_FINITE = auto()


def _entries(gradient: Tensor) -> Tensor:
    gradient = gradient.detach()
    if gradient.is_sparse:
        return gradient.coalesce().values()
    return gradient.values() if gradient.is_nested else gradient.to_dense()


def _flow(gradient: Tensor | None) -> _Flow:
    if gradient is None:
        return _Flow.NOTHING
    entries = _entries(gradient)
    if not entries.isfinite().all():
        return _Flow.NON_FINITE
    return _Flow.FINITE if entries.any() else _Flow.NOTHING


@contextmanager
def _retained_grads_restored() -> Iterator[None]:
    """Even `autograd.grad` writes to tensors that called `retain_grad`, and no node lists them."""
    tensors = (item for item in gc.get_objects() if issubclass(type(item), Tensor))
    with without_overrides():
        before = [(tensor, tensor.grad) for tensor in tensors if tensor.retains_grad]
    try:
        yield
    finally:
        for tensor, gradient in before:
            if tensor.grad is not gradient:
                tensor.grad = gradient


def _located(node: Node) -> str:
    """The op's name, and the user's line that called it if anomaly mode recorded one."""
    where = f"`{op_name(node)}` ({node.name()})"
    libraries = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(__file__) + os.sep)
    frames = [f for f in forward_stack(node) if not any(folder in f for folder in libraries)]
    if not frames:
        return where
    return f"{where}, called at {': '.join(line.strip() for line in frames[-1].splitlines()[:2])}"


class Trace:
    """One backward pass to `inputs`, with a record of what entered and left each node.

    If the pass raised, `error` is the exception, and `failed_at` the node that was running.
    """

    def __init__(
        self,
        graph: Graph,
        outputs: Sequence[Differentiable],
        cotangents: Sequence[Tensor],
        inputs: Sequence[Differentiable],
        edges: Sequence[Edge],
    ) -> None:
        self._graph = graph
        self._received: dict[Node, list[_Flow]] = {}
        self._sent: dict[Node, list[_Flow]] = {}
        self._forward_is_finite = all(
            _flow(output) is not _Flow.NON_FINITE
            for output in outputs
            if isinstance(output, Tensor)
        )
        self.gradients: Sequence[Tensor | None] = ()
        self.error: Exception | None = None
        with ExitStack() as stack:
            stack.enter_context(_retained_grads_restored())
            if torch.is_anomaly_enabled():  # It would stop the pass at the first NaN.
                stack.enter_context(torch.autograd.set_detect_anomaly(False))
            for node in graph.above(edges):
                stack.callback(node.register_prehook(partial(self._enter, node)).remove)
                stack.callback(node.register_hook(partial(self._leave, node)).remove)
            try:
                self.gradients = torch.autograd.grad(
                    outputs,  # type: ignore[arg-type]
                    inputs,  # type: ignore[arg-type]
                    cotangents,
                    retain_graph=True,
                    allow_unused=True,
                )
            except Exception as error:
                self.error = error
        self.failed_at = next((node for node in self._received if node not in self._sent), None)

    def _enter(self, node: Node, received: Sequence[Tensor | None]) -> None:
        self._received[node] = [_flow(gradient) for gradient in received]

    def _leave(self, node: Node, sent: Sequence[Tensor | None], _: object) -> None:
        self._sent[node] = [_flow(gradient) for gradient in sent]

    def diagnose_failure(self, name: str) -> Diagnosis:
        node, text = self.failed_at, str(self.error)
        where = "a hook" if node is None else _located(node)
        if "backward through the graph a second time" in text:
            reason = Reason.GRAPH_FREED
            message = (
                f"the graph was already freed: an earlier backward pass released what {where} "
                "had saved. Give that pass retain_graph=True, or run the forward pass again."
            )
        elif "modified by an inplace operation" in text:
            reason = Reason.MODIFIED_IN_PLACE
            message = (
                f"a tensor saved by {where} was changed in place after the forward pass used it. "
                "Use the out-of-place op or clone() first, and step the optimiser after backward."
            )
        else:
            reason = Reason.BACKWARD_FAILS
            message = f"the backward pass fails in {where}: {type(self.error).__name__}: {text}"
        return Diagnosis(name, reason, message, None if node is None else op_name(node))

    def diagnose(self, name: str, edge: Edge, gradient: Tensor | None) -> Diagnosis:
        flow = _flow(gradient)
        if gradient is not None and (flow is _Flow.FINITE or gradient.numel() == 0):
            zeros = gradient.numel() - int((_entries(gradient) != 0).sum())
            note = f" ({zeros} of its {gradient.numel()} entries are zero)" if zeros else ""
            return Diagnosis(name, Reason.OK, f"the gradient is fine{note}.")

        ops, junctions = self._origins(edge, flow)
        if flow is _Flow.NOTHING:
            reason = Reason.VANISHES
            message = self._vanishing(ops, junctions, gradient is None)
        else:
            reason = Reason.NON_FINITE
            message = self._blowing_up(ops, junctions)
        return Diagnosis(name, reason, message, op_name(ops[0]) if ops else None)

    def _origins(self, start: Edge, flow: _Flow) -> tuple[list[Node], list[list[Node]]]:
        """Follow `flow` upstream from `start` to where it begins.

        That is either an op, which received something else, or a junction, where the senders sent
        something else and their sum or a tensor hook made the difference. Ops come in running
        order; a junction is given by its senders, and has none if it is an output.
        """
        ops: set[Node] = set()
        junctions: list[list[Node]] = []
        unvisited, seen = [start], {start}
        while unvisited:
            node, slot = edge = unvisited.pop()
            senders = self._graph.senders[node][slot]
            alike = [s for s, index in senders if self._sent[s][index] is flow]
            # A sum is zero through its terms only if all are; it is non-finite if any is.
            if flow is _Flow.NOTHING:
                if len(alike) < len(senders) or edge in self._graph.roots:
                    junctions.append([s for s, i in senders if self._sent[s][i] is not flow])
                    continue
            elif not alike:
                junctions.append([sender for sender, _ in senders])
            for sender in alike:
                received = self._received[sender]
                inherited = all if flow is _Flow.NOTHING else any
                if not inherited(state is flow for state in received):
                    ops.add(sender)
                    continue
                for upstream in ((sender, i) for i, state in enumerate(received) if state is flow):
                    if upstream not in seen and upstream in self._graph:
                        seen.add(upstream)
                        unvisited.append(upstream)
        return sorted(ops, key=sequence_number, reverse=True), junctions

    def _vanishing(self, ops: list[Node], junctions: list[list[Node]], is_none: bool) -> str:
        if not ops:
            senders = max(junctions, key=len, default=[])
            if len(senders) > 1:
                names = " and ".join(dict.fromkeys(f"`{op_name(node)}`" for node in senders))
                return (
                    f"the gradient is zero: the terms from {names} cancel, or a hook zeroes them."
                )
            if senders:
                return f"the gradient is zero: a hook zeroes it after {_located(senders[0])}."
            return (
                "the gradient is zero from the start: `grad_outputs` is zero, or a hook zeroes it."
            )
        why = _WHY_ZERO.get(
            op_name(ops[0]),
            "Its derivative is zero at these values, or the gradient that reaches it is zero on "
            "the elements that come from this input.",
        )
        if is_none:
            why = "Its backward, or one after it, returns None for this input."
        others = dict.fromkeys(f"`{op_name(node)}`" for node in ops[1:])
        also = f" On other paths it vanishes at {', '.join(others)}." if others else ""
        return f"the gradient vanishes at {_located(ops[0])}. {why}{also}"

    def _blowing_up(self, ops: list[Node], junctions: list[list[Node]]) -> str:
        if not ops:
            senders = max(junctions, key=len, default=[])
            if not senders:
                return "the gradient is NaN or inf from the start: check `grad_outputs` and hooks."
            return (
                f"the gradient first turns NaN or inf after {_located(senders[0])}, in a hook or "
                "because a sum overflows."
            )
        parts = [f"the gradient first turns NaN or inf at {_located(ops[0])}."]
        if why := _WHY_NON_FINITE.get(op_name(ops[0])):
            parts.append(why)
        if self._forward_is_finite:
            parts.append(_MASKED)
        else:
            parts.append(
                "The output is not finite either, so the cause may be a value computed earlier in "
                "the forward pass."
            )
        if not forward_stack(ops[0]):
            parts.append(
                "Run the forward pass under torch.autograd.detect_anomaly to get the line."
            )
        return " ".join(parts)

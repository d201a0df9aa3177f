"""Diagnoses that come from watching one backward pass."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from enum import Enum
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from .._arguments import Differentiable
from .._graph import Graph
from .._shared.graph import Edge, keep_grads, op_name
from .._shared.torch_private import forward_stack, sequence_number
from .._shared.undo import Undo
from . import Diagnosis, Reason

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
    NOTHING = 0  # None, or all zeros.
    FINITE = 1
    NON_FINITE = 2


class _Origins(NamedTuple):
    """Where the zeros, or the NaNs, that reach some point of the graph begin.

    That is either an op, which received something else, or a junction, where the senders sent
    something else and their sum or a tensor hook made the difference.
    """

    ops: dict[str, Node]  # For each kind of op, the first to run.
    junction: Sequence[Node]  # The senders of the widest one; none if it is an output.


def _merged(parts: Iterable[_Origins]) -> _Origins:
    ops: dict[str, Node] = {}
    junction: Sequence[Node] = ()
    for part in parts:
        junction = max(junction, part.junction, key=len)
        for name, node in part.ops.items():
            ops[name] = max(ops.get(name, node), node, key=sequence_number)
    return _Origins(ops, junction)


def _entries(gradient: Tensor) -> Tensor:
    gradient = gradient.detach()
    if gradient.is_sparse:
        return gradient.coalesce().values()
    return gradient.values() if gradient.is_nested else gradient.to_dense()


def _measure(gradient: Tensor | None) -> Tensor | None:
    """How many entries are not zero, or -1 if one is not finite. It stays on the device."""
    if gradient is None:
        return None
    entries = _entries(gradient)
    if entries.element_size() == 1:  # 8-bit floats have few kernels.
        entries = entries.float()
    return torch.where(entries.isfinite().all(), entries.count_nonzero(), -1)


def _read(groups: Sequence[Sequence[Tensor | None]]) -> list[list[int]]:
    """The values of results of `_measure`, waiting once for each device. None counts as 0."""
    by_device = defaultdict(list)
    for measure in (m for group in groups for m in group if m is not None):
        by_device[measure.device].append(measure)
    values = {device: iter(torch.stack(found).tolist()) for device, found in by_device.items()}
    return [[0 if m is None else next(values[m.device]) for m in group] for group in groups]


def _flow(count: int) -> _Flow:
    return _Flow.NON_FINITE if count < 0 else _Flow.FINITE if count else _Flow.NOTHING


def _located(node: Node) -> str:
    """The op's name, and the user's line that called it if anomaly mode recorded one."""
    where = f"`{op_name(node)}` ({node.name()})"
    libraries = (
        os.path.dirname(torch.__file__) + os.sep,
        os.path.dirname(os.path.dirname(__file__)) + os.sep,
    )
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
        self._gradients: Sequence[Tensor | None] = ()
        self.error: Exception | None = None
        received: dict[Node, list[Tensor | None]] = {}
        sent: dict[Node, list[Tensor | None]] = {}

        def enter(node: Node, gradients: Sequence[Tensor | None]) -> None:
            received[node] = list(map(_measure, gradients))

        def leave(node: Node, gradients: Sequence[Tensor | None], _: object) -> None:
            sent[node] = list(map(_measure, gradients))

        with Undo() as undo:
            # A custom backward may call `backward()`, and so reach leaves outside the graph.
            leaves = bool(graph.custom_nodes)
            keep_grads(undo, lambda t: t.retains_grad or (leaves and t.requires_grad and t.is_leaf))
            if torch.is_anomaly_enabled():  # It would stop the pass at the first NaN.
                checks_nan = torch.is_anomaly_check_nan_enabled()
                undo.later(torch.set_anomaly_enabled, True, checks_nan)
                torch.set_anomaly_enabled(False, checks_nan)
            for node in graph.above(edges):
                undo.hook(node.register_prehook, partial(enter, node))
                undo.hook(node.register_hook, partial(leave, node))
            try:
                self._gradients = torch.autograd.grad(
                    outputs,  # type: ignore[arg-type]
                    inputs,  # type: ignore[arg-type]
                    cotangents,
                    retain_graph=True,
                    allow_unused=True,
                )
            except Exception as error:
                self.error = error

        self.failed_at = next((node for node in received if node not in sent), None)
        ends = [y for y in outputs if isinstance(y, Tensor)], self._gradients
        forward, self._counts, *counts = _read(
            [*(list(map(_measure, end)) for end in ends), *received.values(), *sent.values()]
        )
        self._forward_is_finite = min(forward, default=0) >= 0
        flows = [list(map(_flow, group)) for group in counts]
        self._received = dict(zip(received, flows, strict=False))
        self._sent = dict(zip(sent, flows[len(received) :], strict=True))
        self._origins_by_node: dict[_Flow, dict[Node, _Origins]] = {}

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

    def diagnose(self, index: int, name: str, edge: Edge) -> Diagnosis:
        """The verdict on input number `index`, whose gradient arrives along `edge`."""
        gradient, flow = self._gradients[index], _flow(self._counts[index])
        if gradient is not None and (flow is _Flow.FINITE or gradient.numel() == 0):
            zeros = gradient.numel() - self._counts[index]
            note = f" ({zeros} of its {gradient.numel()} entries are zero)" if zeros else ""
            return Diagnosis(name, Reason.OK, f"the gradient is fine{note}.")

        if flow not in self._origins_by_node:
            self._find_origins(flow)
        origins = self._origins_at(edge, flow)
        ops = sorted(origins.ops.values(), key=sequence_number, reverse=True)
        if flow is _Flow.NOTHING:
            reason = Reason.VANISHES
            message = self._vanishing(ops, origins.junction, gradient is None)
        else:
            reason = Reason.NON_FINITE
            message = self._blowing_up(ops, origins.junction)
        return Diagnosis(name, reason, message, op_name(ops[0]) if ops else None)

    def _find_origins(self, flow: _Flow) -> None:
        """Carry the origins of `flow` down the graph, once for all inputs, in running order."""
        found = self._origins_by_node[flow] = {}
        # A sum is zero through its terms only if all are; it is non-finite if any is.
        inherited = all if flow is _Flow.NOTHING else any
        for node, received in self._received.items():
            if inherited(state is flow for state in received):
                edges = ((node, i) for i, state in enumerate(received) if state is flow)
                found[node] = _merged(self._origins_at(e, flow) for e in edges if e in self._graph)
            elif flow in self._sent[node]:
                found[node] = _Origins({op_name(node): node}, ())

    def _origins_at(self, edge: Edge, flow: _Flow) -> _Origins:
        senders = self._graph.senders[edge[0]][edge[1]]
        alike = [sender for sender, i in senders if self._sent[sender][i] is flow]
        others = [sender for sender, i in senders if self._sent[sender][i] is not flow]
        if not alike or (flow is _Flow.NOTHING and (others or edge in self._graph.roots)):
            return _Origins({}, others)
        return _merged(self._origins_by_node[flow][sender] for sender in alike)

    def _vanishing(self, ops: list[Node], senders: Sequence[Node], is_none: bool) -> str:
        if not ops:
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

    def _blowing_up(self, ops: list[Node], senders: Sequence[Node]) -> str:
        if not ops:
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

"""Why an input takes a backward pass for each objective, in the user's terms, and what to do."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import nn

from .._graph.graph import Graph
from .._graph.objectives import FEW
from .._graph.ops import OPS
from .._graph.passes import Request
from .._graph.structure import Edge, Slot
from .._ownership.analysis import Analysis, Ownership
from .._ownership.proof import Mixed, Mixing
from .._shared import torch_private as private
from .notices import SlowJacobianWarning, warn_once

# Slow rows are worth a word from this share of the parameters, and a cause from that share of them.
_LARGE_SHARE, _NOTABLE_SHARE = 0.2, 0.02
_FEW_LAYERS = 2


class Cause(NamedTuple):
    reason: str
    remedy: str = ""

    def __str__(self) -> str:
        return f"{self.reason}. {self.remedy}" if self.remedy else self.reason


_FEWER = "Use fewer objectives, or leave these parameters out of `inputs`"
_COMPILED = Cause(
    "a compiled region (torch.compile) hides its operations from autograd",
    "Compile it with `gradwright.jacobian.compile` instead, which takes the same options",
)
TALKING_HOOKS = Cause(
    "a hook or custom Function on the parameter's gradient may read what another one has seen",
    "Remove the hooks for this step, or apply their change to `.grad` afterwards",
)
_FAMILIAR = {
    r"(Add|Badd)?(Mm|Bmm|Mv|mm|bmm|mv)": "matmul",
    r"\w*BatchNorm": "BatchNorm",
    r"\w*Attention\w*": "attention",
    r"\w*Rnn\w*": "a fused RNN, LSTM or GRU",
    r"Trilinear": "bilinear",
}


def op_name(node_name: str) -> str:
    """Turn a node's name into what the user called: `NativeLayerNormBackward0` is `layer_norm`."""
    stem = re.sub(r"Backward\d*$", "", node_name)
    if not private.is_builtin(node_name):
        return "an in-place op on a view" if stem.endswith("CopySlices") else stem
    for pattern, name in _FAMILIAR.items():
        if re.fullmatch(pattern, stem):
            return name
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", stem.removeprefix("Native")).lower()


def cause_of(graph: Graph, analysis: Analysis, ownership: Ownership, position: int) -> Cause:
    """Name the first obstacle on the way up from an input that has no cut."""
    structure, candidates = graph.structure, analysis.candidates
    if position not in candidates.leaves:
        return Cause("it is computed from other tensors, and only leaves have a fast path")
    mixed = min((grouping.mixed for grouping in analysis.groupings), key=len, default={})
    doubtful = min((grouping.doubtful for grouping in analysis.groupings), key=len, default={})
    mixed = mixed | doubtful  # An unknown node is not to blame for what would mix anyway.
    nodes = [candidates.leaves[position]]
    for below in nodes:
        for slot in structure.consumers[below]:
            node, name = slot[0], structure.names[slot[0]]
            if node in ownership.cut_off or any(slot in owners for owners in ownership.owners):
                continue
            if slot in candidates.slots and slot not in candidates.undivided:
                if slot in mixed or graph.hooked:
                    return _why_mixed(graph, mixed.get(slot))
            elif node in candidates.declined:
                return Cause(f"its {op_name(name)} {candidates.declined[node]}", _FEWER)
            elif not OPS[name].moves:
                return _why_no_rule(name, slot)
            elif node not in nodes:
                nodes.append(node)
    return Cause("it reaches the objectives without meeting a batch of samples", _FEWER)


def _why_no_rule(name: str, slot: Slot) -> Cause:
    if name == private.COMPILED:
        return _COMPILED
    if "Rnn" in name:
        return Cause(
            f"{op_name(name)} hides its time steps when it has dropout or packed sequences",
            "Stack single layers with nn.Dropout between them, on padded sequences, or call it "
            "inside `torch.backends.cudnn.flags(enabled=False)`",
        )
    return Cause(
        f"there is no fast rule for how {op_name(name)} uses it (input {slot[1]} of {name})",
        "Write that step in other operations, or add a rule with `sites.register_rule`",
    )


def _why_mixed(graph: Graph, mixed: Mixed | None) -> Cause:
    if mixed is None or (mixed.mixing is Mixing.UNKNOWN and graph.hooked):
        return Cause(
            "a gradient hook mixes the samples, or is not linear in the gradient",
            "Remove the hook for this step, or apply its change to `.grad` afterwards",
        )
    name = mixed.inner or graph.structure.names[mixed.node]
    op = op_name(name)
    if name == private.COMPILED:
        return _COMPILED
    if mixed.by_uses:
        return Cause(
            f"several objectives depend on the same samples, from the output of {op} down",
            "For tasks on one trunk, pass its output as `at=features` to `aggregate_backward`, "
            f"which resolves conflicts there in one pass. Otherwise {_FEWER.lower()}",
        )
    if op == "BatchNorm":
        return Cause(
            "BatchNorm in training mode makes every sample's output depend on the whole batch",
            "Use GroupNorm or LayerNorm, or put the BatchNorm layers in eval mode",
        )
    if mixed.mixing is Mixing.UNKNOWN:
        return Cause(
            f"{op} mixes the samples, or its backward is not linear or not finite",
            f"Apply it to each sample alone. Otherwise {_FEWER.lower()}",
        )
    if op == "attention" or "RNN" in op:
        return Cause(
            f"{op} makes an objective depend on the positions of others",
            f"Sum the objectives of each sequence. Otherwise {_FEWER.lower()}",
        )
    example = ", as a contrastive loss does" if op == "matmul" else ""
    return Cause(
        f"{op} combines different samples{example}",
        f"Detach the other samples if that suits the method. Otherwise {_FEWER.lower()}",
    )


def warn_if_slow(
    request: Request,
    m: int,
    analysis: Analysis,
    ownership: Ownership,
    remaining: Mapping[int, Edge],
    why: Callable[[int], Cause],
) -> None:
    """Say once for each cause if many of the parameters take many passes."""
    inputs, cuts, graph = request.inputs, ownership.cuts, request.graph
    candidates = analysis.candidates
    at_weights = (
        mixed
        for slot, mixed in analysis.obstacles.items()
        if candidates.structure.edge_in(slot)[0] in candidates.rearranged
    )
    if len(ownership.groups) > FEW and (blamed := Counter(at_weights).most_common(1)):
        cause = _why_mixed(graph, blamed[0][0])
        message = (
            f"The {m} objectives take {len(ownership.groups)} backward passes, and memory that "
            f"grows with their number, because {cause}."
        )
        warn_once(inputs[0], cause, message, SlowJacobianWarning)
    slow = {*remaining, *(at for at, cut in cuts.items() if cut.has_layers)}
    if not (slow := {at for at in slow if isinstance(inputs[at], nn.Parameter)}):
        return
    sizes = {at: x.numel() for at, x in enumerate(inputs) if isinstance(x, nn.Parameter)}
    total, size = sum(sizes.values()), sum(sizes[at] for at in slow)
    if size <= _LARGE_SHARE * total:
        # However few they are, their passes may have to go through most of a deep model.
        ends = tuple(node for at, (node, _) in remaining.items() if at in slow)
        running = graph.structure.above(ends)
        crossed = [
            at
            for at in sizes.keys() & cuts.keys()
            if inputs[at].ndim > 1 and any(node in running for node, _ in cuts[at].slots)
        ]
        if len(crossed) <= _FEW_LAYERS or 2 * sum(sizes[at] for at in crossed) <= total:
            return
    causes: dict[Cause, list[int]] = {}
    for at in sorted(slow):
        causes.setdefault(why(at), []).append(at)
    for cause, positions in causes.items():
        if (part := sum(sizes[at] for at in positions)) > _NOTABLE_SHARE * size:
            share = f"{part / total:.0%}" if 100 * part >= total else "Under 1%"
            message = (
                f"{share} of the parameters take {m} backward passes, one for each objective, "
                f"because {cause}. `gradwright.jacobian.explain` lists them."
            )
            warn_once(inputs[positions[0]], cause, message, SlowJacobianWarning)

"""Why an input takes a backward pass for each objective, in the user's terms, and what to do."""

import re
from typing import NamedTuple

from .._graph.graph import Graph
from .._graph.ops import OPS
from .._graph.structure import Slot
from .._ownership.analysis import Analysis, Ownership
from .._ownership.proof import Mixed, Mixing
from .._shared import torch_private as private


class Cause(NamedTuple):
    reason: str
    remedy: str = ""

    def __str__(self) -> str:
        return f"{self.reason}. {self.remedy}" if self.remedy else self.reason


_FEWER = "Use fewer objectives, or leave these parameters out of `inputs`"
_COMPILED = Cause(
    "a compiled region (torch.compile) hides its operations from autograd",
    "Call the model without torch.compile in this step, or compile only parts without parameters",
)
TALKING_HOOKS = Cause(
    "a hook or custom Function on the parameter's gradient may read what another one has seen",
    "Remove the hooks for this step, or apply their change to `.grad` afterwards",
)
_TRAINABLE_NORM = re.compile(r"(Native|Cudnn|Miopen)BatchNormBackward0")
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
    nodes = [candidates.leaves[position]]
    for below in nodes:
        for slot in structure.consumers[below]:
            node, name = slot[0], structure.names[slot[0]]
            if node in ownership.cut_off or any(slot in owners for owners in ownership.owners):
                continue
            if slot in candidates.slots and slot not in candidates.undivided:
                if slot in mixed or graph.hooked:
                    return _why_mixed(graph, _unmasked(graph, node, mixed.get(slot)))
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


def _unmasked(graph: Graph, site: int, mixed: Mixed | None) -> Mixed | None:
    """The proof stops at an opaque node, which is seldom to blame if a BatchNorm lies below it."""
    if mixed is None or mixed.mixing is Mixing.UNKNOWN:
        norms = [
            node
            for name in graph.structure.kinds
            if _TRAINABLE_NORM.fullmatch(name)
            for node in graph.structure.named(name)
        ]
        for node in norms and graph.structure.above((site,)).intersection(norms):
            if private.saved(graph.node(node), "training"):
                return Mixed(Mixing.CERTAIN, node)
    return mixed


def _why_mixed(graph: Graph, mixed: Mixed | None) -> Cause:
    if mixed is None or (mixed.mixing is Mixing.UNKNOWN and graph.hooked):
        return Cause(
            "a gradient hook mixes the samples, or is not linear in the gradient",
            "Remove the hook for this step, or apply its change to `.grad` afterwards",
        )
    name = graph.structure.names[mixed.node]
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
    example = ", as a contrastive loss does" if op == "matmul" else ""
    return Cause(
        f"{op} combines different samples{example}",
        f"Detach the other samples if that suits the method. Otherwise {_FEWER.lower()}",
    )

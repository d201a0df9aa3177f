"""What an autograd graph says about relevance: what depends on the input, and how.

Input times gradient is conserved by an op that is linear, or linear in pieces that meet at zero,
as ReLU is. What a bias absorbs aside, every other op needs a rule.
"""

from functools import lru_cache
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import Node

from .._runtime.reach import call_of
from .._shared import torch_private as private
from .._shared.graph import Edge, edge_of, is_custom, notes_on, op_name


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Ops are named as `name_of` names their nodes. These keep each entry, or add entries up.
KEEPS = _names("alias clone copy tocopy")
_RESHAPES = KEEPS | _names("expand reshapealias squeeze unsafeview unsqueeze view")
MOVES = _RESHAPES | _names(
    """
    accumulategrad adaptiveavgpool2d adaptiveavgpool3d adaptivemaxpool2d adaptivemaxpool3d amax amin
    asstrided avgpool2d avgpool3d cat channelshuffle col2im constantpadnd diagembed diagonal
    embedding flip gather hook im2col index indexcopy indexput indexselect maskedfill maskedscatter
    maskedselect max maximum maxpool2d maxpool3d mean median min minimum permute pixelshuffle
    pixelunshuffle reflectionpad1d reflectionpad2d reflectionpad3d repeat replicationpad1d
    replicationpad2d replicationpad3d roll rot90 scatter select selectscatter setitem slice
    slicescatter sort split splitwithsizes stack t take topk transpose tril triu unbind unfold
    unsafesplit unsafesplitwithsizes upsamplebicubic2d upsamplebicubic2daa upsamplebilinear2d
    upsamplebilinear2daa upsamplelinear1d upsamplenearest1d upsamplenearest2d upsamplenearest3d
    upsamplenearestexact1d upsamplenearestexact2d upsamplenearestexact3d upsampletrilinear3d where
    """
)
_SUMS = _names("add mean neg rsub sub sum")
_CONSERVES = (
    MOVES
    | _SUMS
    | _names(
        """
    abs complex cumsum dropout fftc2c fftc2r fftr2c fill indexadd indexfill leakyrelu relu
    scatteradd trace viewascomplex viewasreal zero
    """
    )
)
# The edges that are factors of a product, which is linear if one of them at most varies.
_FACTORS = {
    **dict.fromkeys(_names("bmm convolution dot groupedmm linear matmul mm mul mv"), (0, 1)),
    **dict.fromkeys(_names("addbmm addcmul addmm addmv addr baddbmm"), (1, 2)),
}
# Those that are linear in their first input, if no other varies.
_FIRST_ONLY = _names("batchnorm div lerp prelukernel")
# Nonlinear functions of each entry, and statistics: what a gate is made of.
_GATE_PARTS = _names(
    """
    abs celu clamp clampmax clampmin div elu erf erfc exp gelu hardsigmoid hardswish hardtanh
    linalgvectornorm log log1p maximum minimum mish mul norm pow reciprocal relu relu6 rsqrt selu
    sigmoid silu softplus sqrt square std stdmean tanh var varmean
    """
)
_VARIES, HIDDEN_OP = "gradwright.varies", "gradwright.hidden_op"


def name_of(node: Node) -> str:
    """`maxpool2d` for that op's node, with or without a rule; empty for the user's code."""
    if (call := call_of(node)) is not None:
        return (call.op or "").replace("_", "")
    if is_custom(node):
        return "hook" if private.is_module_hook(node) else ""
    return str(notes_on(node).get(HIDDEN_OP, "")) or _builtin_name(node.name())


@lru_cache(maxsize=1024)
def _builtin_name(node_name: str) -> str:
    name = op_name(node_name).replace("_", "").lower().removesuffix("backwards")
    for prefix in ("native", "cudnn", "miopen"):
        name = name.removeprefix(prefix)
    return name.removesuffix("withindices").removesuffix("legitnotraining")


def edge_to(value: Any) -> Edge | None:
    """The edge of `value`, if it is a tensor that depends on the input."""
    levels = private.layers_of(value) if isinstance(value, Tensor) else []
    edge = next((edge_of(level) for level in levels if level.requires_grad), None)
    return edge if edge is not None and varies(edge[0]) else None


def mark_as_input(node: Node) -> None:
    notes_on(node)[_VARIES] = True


def varies(root: Node | None) -> bool:
    """Whether the node depends on an input, an embedding or a leaf that is no parameter."""
    pending = [] if root is None else [root]
    while pending:
        node = pending[-1]
        notes = notes_on(node)
        if _VARIES not in notes:
            children = [child for child, _ in node.next_functions if child is not None]
            if unknown := [child for child in children if _VARIES not in notes_on(child)]:
                pending += unknown
                continue
            if hasattr(node, "variable"):
                notes[_VARIES] = not isinstance(node.variable, nn.Parameter)
            else:
                is_input = name_of(node) == "embedding"
                notes[_VARIES] = is_input or any(notes_on(child)[_VARIES] for child in children)
        pending.pop()
    return root is not None and bool(notes_on(root)[_VARIES])


def varying_edges(node: Node) -> dict[int, Any]:
    return {at: edge for at, edge in enumerate(node.next_functions) if varies(edge[0])}


def conserves(node: Node, output: int = 0) -> bool:
    """Whether the true gradient of this output of a built-in node conserves relevance."""
    name, varying = name_of(node), varying_edges(node)
    if name in _FACTORS:
        return not all(at in varying for at in _FACTORS[name])
    if name == "batchnorm" and private.saved(node, "training", default=False):
        return False
    if name in _FIRST_ONLY:
        return set(varying) <= ({0, 1} if name == "lerp" else {0})
    return name in _CONSERVES or (name in ("varmean", "stdmean") and output == 1)


def gate_among(first: Edge, second: Edge) -> int | None:
    """Which of two factors is a gate on the other: 1 for `x * sigmoid(x)`, and for `x * rsqrt(v)`.

    Both must be computed from one tensor, entry by entry or by its statistics: the gate in a
    nonlinear way, and the other in a linear one. An activation or a norm is written out so.
    """
    frontier: dict[Edge, set[int]] = {first: {0}}
    frontier.setdefault(second, set()).add(1)
    nonlinear: set[int] = set()
    while len(frontier) > 1:
        edge = max(frontier, key=_age)
        (node, output), sides = edge, frontier.pop(edge)
        name, inputs = name_of(node), varying_edges(node).values()
        if name not in _GATE_PARTS and name not in _SUMS and name not in _RESHAPES:
            return None
        is_scaling = name in ("mul", "div") or output == 1
        is_linear = is_scaling and call_of(node) is None and conserves(node, output)
        if name in _GATE_PARTS and not is_linear:
            nonlinear |= sides
        for child in inputs:
            frontier.setdefault(child, set()).update(sides)
    return nonlinear.pop() if len(nonlinear) == 1 else None


def _age(edge: Edge) -> int:
    """Larger for what was computed later."""
    return -1 if hasattr(edge[0], "variable") else private.sequence_number(edge[0])

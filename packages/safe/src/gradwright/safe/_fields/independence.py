"""Whether each point's value depends on that point alone.

A pointwise derivative takes one backward pass for all points. If `y[m]` depended on `x[n]`, that
term would be added to point `n`'s. The graph proves most models free of that, and the rest are
tested by passes.
"""

from functools import lru_cache

import torch
from torch import Tensor
from torch.autograd.graph import Node

from .._diagnosis.explain import generic_cotangent
from .._gradients.passes import Pullback
from .._shared.graph import is_custom, op_name
from .._shared.torch_private import anywhere, as_dense, layers_of, results_of, saved

# Ops by the dimensions that they work along, leaving those before them alone.
_KEEP_ORDER = """view unsafe_view reshape_alias squeeze unsqueeze clone alias to_copy conj
view_as_real view_as_complex"""
_ELEMENTWISE = """expand log1_p log_sigmoid softplus gelu elu mish hardtanh prelu_kernel masked_fill
complex"""
_ALONG_SAVED_DIMS = """sum mean prod var std amax amin max min logsumexp linalg_vector_norm softmax
safe_softmax log_softmax cumsum cumprod roll flip cat stack slice select split split_with_sizes
unbind transpose index_select glu slice_backward select_backward"""
# For products and layers: the first such dimension of each operand. 0 mixes all.
_FIRST_DIMS = {
    "mm": (1, 0),
    "mv": (1, 0),
    "addmm": (None, 1, 0),
    "bmm": (2, 1),
    "convolution": (1, 0, 0),
    "native_group_norm": (1, 0, 0),
    **dict.fromkeys(["linalg_slogdet", "linalg_det", "linalg_inv_ex"], (-2,)),
    "scaled_dot_product_flash_attention_for_cpu": (1, 1, 1),
}
_KINDS = {
    op: kind for kind in (_KEEP_ORDER, _ELEMENTWISE, _ALONG_SAVED_DIMS) for op in kind.split()
}


@lru_cache(maxsize=1024)
def _op_and_kind(node_name: str) -> tuple[str, str | None]:
    op = op_name(node_name)
    for name in (op, op.removesuffix("_backward")):
        packet = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
        overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
        if any(torch.Tag.pointwise in overload.tags for overload in overloads):
            return op, _KINDS.get(op, _ELEMENTWISE)
    return op, _KINDS.get(op)


def is_pointwise(node: Node) -> bool:
    """Whether each element of the result comes from the operands' elements at its position."""
    op, kind = _op_and_kind(node.name())
    return kind is _ELEMENTWISE and not is_custom(node) and op != "prelu_kernel"


def _keeps_apart(node: Node, slot: int, points: int) -> bool:
    """Whether, with an operand and the result each cut into `points` consecutive blocks, a block of
    the result depends on the same block of the operand alone.
    """
    child, index = node.next_functions[slot]
    assert child is not None
    ends = results_of(child)[index], results_of(node)[0]
    if is_custom(node) or any(end.is_nested_tensor for end in ends):
        return False
    before, after = (end.shape for end in ends)
    op, kind = _op_and_kind(node.name())
    if kind is _KEEP_ORDER or (op == "slice" and before == after):
        return True
    first: int | None
    if kind is _ALONG_SAVED_DIMS:
        dims = [saved(node, name, default=None) for name in ("dim", "dims", "dim0", "dim1")]
        dims = [
            d for dim in dims if dim is not None for d in (dim if type(dim) is tuple else [dim])
        ]
        first = min((dim % max(len(before), len(after), 1) for dim in dims), default=0)
    elif op == "native_layer_norm" and slot == 0:
        first = len(before) - len(saved(node, "normalized_shape"))
    elif op.endswith("batch_norm") and slot == 0:
        first = int(saved(node, "training") is False)
    elif op in _FIRST_DIMS:
        first = _FIRST_DIMS[op][slot]
        if op == "convolution" and len(before) != len(saved(node, "stride")) + 2:
            return False
    elif kind is _ELEMENTWISE:
        first = None
    else:
        return False
    if first is None:  # The operand is broadcast.
        before = [1] * (len(after) - len(before)) + list(before)
    shared = 1
    for a, b in zip(before[:first], after, strict=False):
        if a != b:
            break
        shared *= a
    return shared % points == 0


def _gradient_by_point(
    pull_back: Pullback, cotangent: Tensor, scales: Tensor | None, batch: torch.Size
) -> Tensor:
    """`[points, d]`, with each point's part of the cotangent multiplied by its scale."""
    if scales is not None:
        cotangent = cotangent * scales.to(cotangent).view(
            *batch, *[1] * (cotangent.ndim - len(batch))
        )
    return as_dense(pull_back([cotangent], create_graph=False)[0]).reshape(batch.numel(), -1)


def _scales_alike(pull_back: Pullback, y: Tensor, batch: torch.Size) -> bool:
    """Whether scaling each point's cotangent scales its gradient by as much.

    Zeros on some points would miss an influence between two points that both have one, or neither.
    So the scales are 0, or ± a power of two, which rounds nothing. Each pass takes them from one
    digit of the points' indices, and any two points differ in some digit.
    """
    cotangent = generic_cotangent(y, torch.Generator().manual_seed(0))
    plain = _gradient_by_point(pull_back, cotangent, None, batch)
    # A device may add a point's own terms in another order each time.
    rounding = 0 if plain.is_cpu else 4 * torch.finfo(plain.dtype).eps
    base, place = 8 if y.dtype == torch.float16 else 32, 1
    while place < batch.numel():
        digits = torch.arange(batch.numel(), device="cpu") // place % base
        scales = ((-1.0) ** digits * 0.5 ** (digits // 2)).masked_fill(digits == 0, 0)
        expected = plain * scales.to(plain)[:, None]
        error = (_gradient_by_point(pull_back, cotangent, scales, batch) - expected).abs()
        if anywhere(error > rounding * expected.abs().amax(1, keepdim=True)):
            return False
        place *= base
    return True


def refuse_any_mixing(pull_back: Pullback, y: Tensor, batch: torch.Size) -> None:
    """Raise if any point influences `y` at another, however weakly, after `2 log2(N)` passes."""
    if y.is_meta:
        return
    cotangent = generic_cotangent(y, torch.Generator().manual_seed(0))
    index = torch.arange(batch.numel(), device=y.device)
    leaks = torch.zeros_like(index, dtype=torch.bool)
    # Two points differ in some bit of their index.
    for bit in range((len(index) - 1).bit_length()):
        for half in ((index >> bit) & 1 == side for side in (0, 1)):
            gradient = _gradient_by_point(pull_back, cotangent, half, batch)
            # NaN here is a zero cotangent times the point's own infinite derivative.
            leaks = leaks | ((gradient.abs() > 0).any(1).to(y.device) & ~half)
    if anywhere(leaks):
        point = next((i for i in range(len(index)) if anywhere(leaks[i])), 0)
        position = ", ".join(str(int(i)) for i in torch.unravel_index(index[point], batch))
        raise RuntimeError(
            f"the points are not independent: `x[{position}]` influences the result at other "
            "points, so a pointwise derivative would mix in their terms. Look for BatchNorm in "
            "training mode, or a statistic, a product or attention across the batch."
        )


def refuse_mixing(pull_back: Pullback, y: Tensor, batch: torch.Size) -> None:
    """Raise if the points are not independent, at the least cost that tells."""
    points = batch.numel()
    if points < 2 or y.numel() == 0 or layers_of(y)[-1].is_meta:
        return
    steps = ((node, slot) for node, slots in pull_back.on_path.items() for slot in slots)
    is_proved = all(_keeps_apart(node, slot, points) for node, slot in steps)
    # A backward that clips, or a gradient that underflows, also fails to scale.
    if not is_proved and not _scales_alike(pull_back, y, batch):
        refuse_any_mixing(pull_back, y, batch)

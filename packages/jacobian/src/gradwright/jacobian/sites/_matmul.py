"""Matrix products, which also serve `linear`, `matmul` and `einsum`.

For `y = a @ b` with cotangent g, the gradient of b is `Σ_r a[r] ⊗ g[r]` over the rows of y, and
that of a is `Σ_c g[:, c] ⊗ b[:, c]` over its columns.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._graph import routes
from .._graph.ops import Arrange, Use
from .._graph.passages import aligned, per_slot
from .._graph.site import Link, Site
from .._linalg.outer import Outer
from ._broadcast import broadcast_use, scaled, stack_aware
from ._registry import built_in

# The dimensions that `torch.bilinear` adds to its three operands, and those that it sums over.
_BILINEAR = {"expand1": (1, 3), "expand2": (0,), "expand3": (1, 2), "sumdim": (2, 3)}
_VECTOR_SUMS = {"route": routes.vector_sums, "routes_if": routes.sums_a_vector, "reads_data": True}


@built_in("MmBackward0", per_slot([0], [None, 1]), **_VECTOR_SUMS)
@built_in("BmmBackward0", per_slot([0, 1], [0, None, 2]), **_VECTOR_SUMS)
def product(site: Site, slot: int) -> Use:
    return _operand(site, slot, on_right=slot == 1, other=("mat2", "self")[slot])


@built_in("AddmmBackward0", per_slot(aligned, [0], [None, 1]))
@built_in("BaddbmmBackward0", per_slot(aligned, [0, 1], [0, None, 2]))
def affine(site: Site, slot: int) -> Use | None:
    is_batched = len(site.shape) == 3
    if slot == 0:
        dims = None if is_batched else [0]
        return broadcast_use(site, slot, scale=lambda: site.saved("beta"), dims=dims)
    other = f"{'batch' if is_batched else 'mat'}{3 - slot}"
    return _operand(site, slot, on_right=slot == 2, other=other, scale="alpha")


@built_in(
    "MvBackward0",
    per_slot([0]),
    route=routes.weighted_sums("vec", "self"),
    reads_data=True,
)
def matrix_vector(site: Site, slot: int) -> Use:
    return _vector_operand(site, is_vector=slot == 1, matrix="self")


@built_in("AddmvBackward0", per_slot(aligned, [0]))
def affine_vector(site: Site, slot: int) -> Use | None:
    if slot > 0:
        return _vector_operand(site, is_vector=slot == 2, matrix="mat", scale="alpha")
    dims: list[int] | None = [] if site.input_shape(0) == site.shape else None
    return broadcast_use(site, slot, scale=lambda: site.saved("beta"), dims=dims)


def _grouped_rows(link: Link) -> Sequence[int]:
    is_ragged = len(link.shape) == len(link.input_shape) == 2  # [rows, p] @ [groups, p, q]
    return (
        [0] if link.slot == 0 and is_ragged and len(link.site.saved("mat2_sym_sizes")) == 3 else ()
    )


@built_in("GroupedMmBackward0", _grouped_rows)
def grouped_product(site: Site, slot: int) -> Use | None:
    """Consecutive rows meet one matrix of a stack, as the tokens of an expert do."""
    if slot != 1 or len(site.shape) != 2 or len(stack := site.input_shape(1)) != 3:
        return None
    if site.shape[1] != stack[2] or len(site.saved("self_sym_sizes")) != 2:
        return None

    def blocks() -> tuple[int, Tensor]:
        positions = torch.arange(site.shape[0], device="cpu")
        return stack[0], torch.bucketize(positions, site.saved("offs").cpu(), right=True)

    def rows(cotangent: Tensor, arrange: Arrange) -> Outer:
        return Outer(arrange(site.saved("self")), cotangent).reshape(stack)

    size = 2 * site.shape[0] * sum(stack[1:])  # Blocks are padded.
    return Use([0], rows, blocks=blocks, narrow=True, factor_size=size)


def _is_bilinear(site: Site) -> bool:
    return all(site.saved(name) == dims for name, dims in _BILINEAR.items())


@built_in(
    "TrilinearBackward0",
    lambda link: [0] if link.slot != 1 and _is_bilinear(link.site) else (),
)
def bilinear(site: Site, slot: int) -> Use | None:
    def rows(cotangent: Tensor, arrange: Arrange) -> Outer:
        first, second = arrange(site.saved("i1")), arrange(site.saved("i3"))
        left = (cotangent[..., None] * first[:, :, None]).flatten(2)
        return Outer(left[:, :, None], second[:, :, None]).reshape(site.input_shape(1))

    return Use([0], rows) if slot == 1 and _is_bilinear(site) else None


def _operand(site: Site, slot: int, *, on_right: bool, other: str, scale: str = "") -> Use:
    def rows(cotangent: Tensor, arrange: Arrange) -> Outer:
        activation = arrange(site.saved(other))
        cotangent = scaled(cotangent, site.saved(scale)) if scale else cotangent
        if len(site.shape) == 2:
            cotangent, activation = cotangent.unsqueeze(2), activation.unsqueeze(2)
        outer = Outer(activation, cotangent) if on_right else Outer(cotangent, activation)
        return outer if len(site.shape) == 2 else outer.reshape(site.input_shape(slot))

    dim = len(site.shape) - (2 if on_right else 1)
    size = math.prod(site.shape[:-2]) * site.shape[dim] * sum(site.input_shape(slot)[-2:])
    return stack_aware(site, slot, Use([dim], rows, narrow=True, factor_size=size))


def _vector_operand(site: Site, *, is_vector: bool, matrix: str, scale: str = "") -> Use:
    """A vector of weights meets the rows of a batch. A matrix of weights meets a single sample."""

    def rows(cotangent: Tensor, arrange: Arrange) -> Tensor | Outer:
        cotangent = scaled(cotangent, site.saved(scale)) if scale else cotangent
        if is_vector:
            return (cotangent[:, None] @ arrange(site.saved(matrix)))[:, 0]
        return Outer(cotangent[:, :, None], arrange(site.saved("vec"))[:, :, None])

    return Use([0] if is_vector else [], rows)

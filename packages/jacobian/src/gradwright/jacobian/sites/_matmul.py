"""Matrix products, which also serve `linear`, `matmul` and `einsum`.

For `y = a @ b` with cotangent g, the gradient of b is `Σ_r a[r] ⊗ g[r]` over the rows of y, and
that of a is `Σ_c g[:, c] ⊗ b[:, c]` over its columns.
"""

from torch import Tensor

from .._linalg.outer import Outer
from ._broadcast import broadcast_use, scaled
from ._registry import Arrange, Site, Use, register_rule


@register_rule("MmBackward0", "BmmBackward0")
def product(site: Site, slot: int) -> Use:
    return _operand(site, slot, on_right=slot == 1, other=("mat2", "self")[slot])


@register_rule("AddmmBackward0")
def affine(site: Site, slot: int) -> Use | None:
    if slot == 0:
        return broadcast_use(site, slot, site.saved("beta"), dims=[0])
    other = "mat1" if slot == 2 else "mat2"
    return _operand(site, slot, on_right=slot == 2, other=other, scale=site.saved("alpha"))


@register_rule("MvBackward0")
def matrix_vector(site: Site, slot: int) -> Use | None:
    def rows(cotangent: Tensor, arrange: Arrange) -> Tensor:
        return (cotangent[:, None] @ arrange(site.saved("self")))[:, 0]

    return Use([0], rows) if slot == 1 else None


def _operand(site: Site, slot: int, *, on_right: bool, other: str, scale: float = 1) -> Use:
    def rows(cotangent: Tensor, arrange: Arrange) -> Outer:
        cotangent, activation = scaled(cotangent, scale), arrange(site.saved(other))
        if len(site.shape) == 2:
            cotangent, activation = cotangent[:, :, None], activation[:, :, None]
        outer = Outer(activation, cotangent) if on_right else Outer(cotangent, activation)
        return outer.reshape(site.input_shape(slot))

    return Use([len(site.shape) - (2 if on_right else 1)], rows)

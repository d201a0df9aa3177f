"""Table look-ups: the gradient is `Σ_t one_hot(index[t]) ⊗ g[t]`."""

import math

from torch import Tensor

from .._outer import Outer
from ._registry import Arrange, Site, Use, register_rule


@register_rule("EmbeddingBackward0")
def embedding(site: Site, slot: int) -> Use | None:
    if site.saved("scale_grad_by_freq"):
        return None

    def rows(cotangent: Tensor, arrange: Arrange) -> Outer:
        indices = arrange(site.saved("indices"))
        if (padding := site.saved("padding_idx")) >= 0:
            cotangent = cotangent.masked_fill((indices == padding)[..., None], 0)
        return _looked_up(indices, cotangent, site.input_shape(0))

    return Use(range(len(site.shape) - 1), rows)


@register_rule("IndexSelectBackward0")
def index_select(site: Site, slot: int) -> Use | None:
    if not site.shape or site.saved("dim") % len(site.shape) != 0:
        return None

    def rows(cotangent: Tensor, arrange: Arrange) -> Outer:
        return _looked_up(arrange(site.saved("index").reshape(-1)), cotangent, site.input_shape(0))

    return Use([0], rows)


def _looked_up(indices: Tensor, cotangent: Tensor, table: tuple[int, ...]) -> Outer:
    m, terms = indices.shape
    right = cotangent.reshape(m, terms, 1, math.prod(table[1:]))
    return Outer(indices.long().reshape(m, terms, 1, 1), right, one_hot=table[0]).reshape(table)

"""Table look-ups: the gradient is `Σ_t one_hot(index[t]) ⊗ g[t]`."""

import math

import torch
from torch import Tensor

from .._linalg.outer import Outer
from .._torch_private import UnreadableNodeError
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


@register_rule("IndexBackward0")
def index(site: Site, slot: int) -> Use | None:
    """`table[indices]`, with one integer tensor on the first dimension."""
    table = site.input_shape(0)
    leading = len(site.shape) - len(table) + 1

    def rows(cotangent: Tensor, arrange: Arrange) -> Outer:
        first, *others = site.saved("indices")
        if others or first is None or first.dtype not in (torch.int32, torch.int64):
            raise UnreadableNodeError(
                "IndexBackward0 has a mask, or indices past the first dimension"
            )
        return _looked_up(arrange(first.to(cotangent.device)) % table[0], cotangent, table)

    return Use(range(leading), rows) if leading > 0 and site.shape[leading:] == table[1:] else None


def _looked_up(indices: Tensor, cotangent: Tensor, table: tuple[int, ...]) -> Outer:
    m, terms = indices.shape
    right = cotangent.reshape(m, terms, 1, math.prod(table[1:]))
    return Outer(indices.long().reshape(m, terms, 1, 1), right, one_hot=table[0]).reshape(table)

"""Table look-ups: the gradient is `Σ_t one_hot(index[t]) ⊗ g[t]`."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .._graph import routes
from .._graph.ops import Arrange, Use, is_weight
from .._graph.passages import all_but, per_slot
from .._graph.site import Site
from .._linalg.outer import Outer
from .._shared.torch_private import UnreadableNodeError
from ._registry import built_in

_MAX = 2  # EmbeddingBag's modes are sum, mean and max


@built_in("EmbeddingBackward0", per_slot())
def embedding(site: Site, slot: int) -> Use | None:
    if site.saved("scale_grad_by_freq"):
        return None

    def rows(cotangent: Tensor, arrange: Arrange) -> Outer:
        indices = arrange(site.saved("indices"))
        if (padding := site.saved("padding_idx")) >= 0:
            cotangent = cotangent.masked_fill((indices == padding)[..., None], 0)
        return _looked_up(indices, cotangent, site.input_shape(0))

    return Use(range(len(site.shape) - 1), rows, narrow=True, factor_size=math.prod(site.shape))


@built_in("IndexSelectBackward0", all_but("dim"), route=routes.taken_at("index"), reads_data=True)
def index_select(site: Site, slot: int) -> Use | None:
    if not site.shape:
        return None
    if dim := site.saved("dim") % len(site.shape):
        picked = _by_element(site, lambda places: places.index_select(dim, site.saved("index")))
        return Use([dim], picked) if is_weight(site, slot) else None

    def rows(cotangent: Tensor, arrange: Arrange) -> Outer:
        return _looked_up(arrange(site.saved("index").reshape(-1)), cotangent, site.input_shape(0))

    return Use([0], rows, factor_size=math.prod(site.shape))


@built_in("IndexBackward0", route=routes.index, reads_data=True)
def index(site: Site, slot: int) -> Use | None:
    """`table[indices]` looks up whole rows if that is one integer tensor, and else elements."""
    table = site.input_shape(0)
    leading = len(site.shape) - len(table) + 1
    picked = _by_element(site, lambda places: torch.ops.aten.index(places, site.saved("indices")))

    def rows(cotangent: Tensor, arrange: Arrange) -> Outer:
        first, *others = site.saved("indices")
        if others or first is None or first.dtype not in (torch.int32, torch.int64):
            return picked(cotangent, arrange)
        return _looked_up(arrange(first.to(cotangent.device)) % table[0], cotangent, table)

    if leading > 0 and site.shape[leading:] == table[1:]:
        return Use(range(leading), rows, factor_size=math.prod(site.shape))
    return Use(range(len(site.shape)), picked) if site.shape and is_weight(site, slot) else None


@built_in("GatherBackward0", all_but("dim"), route=routes.taken_at("index"), reads_data=True)
def gather(site: Site, slot: int) -> Use | None:
    picked = _by_element(site, lambda places: places.gather(site.saved("dim"), site.saved("index")))
    return Use(range(len(site.shape)), picked) if site.shape else None


def _by_element(site: Site, op: Callable[[Tensor], Tensor]) -> Callable[[Tensor, Arrange], Outer]:
    """Return the rows of an `op` that picks elements: each is a look-up in the flattened input."""
    table = site.input_shape(0)

    def rows(cotangent: Tensor, arrange: Arrange) -> Outer:
        places = torch.arange(math.prod(table), device=cotangent.device).view(table)
        taken = arrange(op(places)).flatten(1)
        return _looked_up(taken, cotangent, (math.prod(table),)).reshape(table)

    return rows


@built_in("EmbeddingBagBackward0", per_slot())
def embedding_bag(site: Site, slot: int) -> Use | None:
    """A unit is a bag, which looks up each of its members, or for "max" one for each column."""
    if slot != 0 or site.saved("scale_grad_by_freq"):
        return None
    table, (bags, width) = site.input_shape(0), site.shape

    def rows_of_maxima(cotangent: Tensor, arrange: Arrange) -> Outer:
        winners, sizes = arrange(site.saved("result3")[:bags]), site.saved("result2")[:bags]
        cotangent = cotangent.masked_fill((arrange(sizes)[..., None] == 0) | (winners < 0), 0)
        places = winners.clamp(0, table[0] - 1) * width + torch.arange(width, device=winners.device)
        return _looked_up(places.flatten(1), cotangent, (math.prod(table),)).reshape(table)

    def rows(cotangent: Tensor, arrange: Arrange) -> Outer:
        members, weights = map(arrange, site.once("bags", lambda: _padded_bags(site)))
        terms = cotangent[:, :, None] * weights[..., None].to(cotangent.dtype)
        terms.masked_fill_(members[..., None] < 0, 0)
        return _looked_up(members.clamp_min(0).flatten(1), terms, table)

    return Use([0], rows_of_maxima if site.saved("mode") == _MAX else rows)


def _padded_bags(site: Site) -> tuple[Tensor, Tensor]:
    """Return each bag's members, with -1 for none, and their weights: `[bags, longest]` each."""
    indices, scales = site.saved("indices"), site.saved("per_sample_weights")
    bounds = torch.nn.functional.pad(site.saved("offsets"), (0, 1), value=len(indices))
    starts, stops = bounds[: site.shape[0], None], bounds[1 : site.shape[0] + 1, None]
    longest, end = torch.stack([(stops - starts).max(), stops[-1, 0]]).tolist()
    if end != len(indices):  # What autograd makes of the rest depends on the kernel.
        raise UnreadableNodeError("the last offset of embedding_bag is not the number of indices")
    places = starts + torch.arange(max(1, longest), device=indices.device)
    places = places.masked_fill(places >= stops, len(indices))
    members = torch.nn.functional.pad(indices, (0, 1), value=-1)[places]
    members = members.masked_fill(members == site.saved("padding_idx"), -1)
    if scales is not None:
        return members, torch.nn.functional.pad(scales, (0, 1))[places]
    weights = (members >= 0).double()
    return members, weights / weights.sum(1, True).clamp_min(1) if site.saved("mode") else weights


def _looked_up(indices: Tensor, cotangent: Tensor, table: tuple[int, ...]) -> Outer:
    m, terms = indices.shape
    right = cotangent.reshape(m, terms, 1, math.prod(table[1:]))
    return Outer(indices.long().reshape(m, terms, 1, 1), right, one_hot=table[0]).reshape(table)

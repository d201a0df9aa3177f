"""The passages that several ops have in common."""

import math
from collections.abc import Callable, Sequence

from .._shared.torch_private import UnreadableNodeError
from .ops import Passage
from .site import Link

Dims = Sequence[int | None]


def aligned(link: Link) -> Dims:
    """For elementwise ops with broadcasting, and those that leave a full dimension untouched."""
    return range(len(link.input_shape) - len(link.shape), len(link.input_shape))


def leading(count: Callable[[Link], int], slots: Sequence[int] = (0,)) -> Passage:
    """The first `count(link)` dimensions pass to the inputs in `slots`."""
    return lambda link: range(count(link)) if link.slot in slots else ()


def all_but_last(count: int) -> Passage:
    return leading(lambda link: len(link.shape) - count)


def per_slot(*dims: Dims | Passage) -> Passage:
    """Each input has dimensions, or a passage, of its own. Nothing passes to further inputs."""

    def passage(link: Link) -> Dims:
        own = dims[link.slot] if link.slot < len(dims) else ()
        return own(link) if callable(own) else own

    return passage


def all_but(name: str) -> Passage:
    """Every dimension passes but those saved under `name`."""

    def passage(link: Link) -> Dims:
        mixed = _saved_dims(link, name)
        return [None if dim in mixed else dim for dim in range(len(link.shape))]

    return passage


def reduced(link: Link) -> Dims:
    if len(link.shape) == len(link.input_shape):  # keepdim: the sizes tell
        return range(len(link.shape))
    gone = _saved_dims(link, "dim")
    return [dim for dim in range(len(link.input_shape)) if dim not in gone]


def stacked(link: Link) -> Dims:
    return [*range(link.dim()), None, *range(link.dim(), len(link.input_shape))]


def transposed(link: Link) -> Dims:
    first, second = link.dim("dim0"), link.dim("dim1")
    return [{first: second, second: first}.get(dim, dim) for dim in range(len(link.shape))]


def restrided_mean(link: Link) -> Dims:
    """Pooling to 1 × 1 in channels-last restrides a mean, which is contiguous, and moves nothing.

    What `as_strided` does to any other tensor depends on strides that its node does not show.
    """
    site, shape = link.site, link.shape
    source = site._structure.names[site._structure.edge_in((site._number, 0))[0]]
    strides = enumerate(site.saved("stride"))
    is_same = shape == link.input_shape and not site.saved("storage_offset")
    is_same &= all(shape[dim] == 1 or step == math.prod(shape[dim + 1 :]) for dim, step in strides)
    if not (is_same and source == "MeanBackward1"):
        raise UnreadableNodeError("as_strided hides the strides of its input")
    return range(len(shape))


def _saved_dims(link: Link, name: str) -> set[int]:
    """Return the dimensions saved under `name`, where none at all stands for every one."""
    dims, ndim = link.site.saved(name), max(1, len(link.shape), len(link.input_shape))
    return {dim % ndim for dim in ((dims,) if isinstance(dims, int) else dims or range(ndim))}

"""Where slices, indices and masks send each sample. Each takes and returns a grid of labels."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .labels import NOBODY, carried_grid, check_size, scattered
from .ops import Route
from .site import Link

_LARGEST_MASK = 2**16


def sliced(link: Link) -> tuple[int, range]:
    dim, saved = link.dim(), link.site.saved
    return dim, range(link.input_shape[dim])[saved("start") : saved("end") : saved("step")]


def selected(link: Link) -> tuple[int, range]:
    index = link.site.saved("index") % link.input_shape[link.dim()]
    return link.dim(), range(index, index + 1)


def unbound(link: Link) -> tuple[int, range]:
    return link.dim(), range(link.output, link.output + 1)


def split(link: Link) -> tuple[int, range]:
    start = link.output * link.site.saved("split_size")
    return link.dim(), range(start, start + link.shape[link.dim()])


def split_by_sizes(link: Link) -> tuple[int, range]:
    start = sum(link.site.saved("split_sizes")[: link.output])
    return link.dim(), range(start, start + link.shape[link.dim()])


def through(window: Callable[[Link], tuple[int, range]]) -> Route:
    """Return the route of an op that takes a slice."""

    def route(link: Link, grid: Tensor) -> Tensor:
        dim, taken = window(link)
        grid = grid if grid.ndim == len(link.input_shape) else grid.unsqueeze(dim)
        shape = [*grid.shape[:dim], link.input_shape[dim], *grid.shape[dim + 1 :]]
        check_size(shape)
        whole = grid.new_full(shape, NOBODY)
        whole[(*[slice(None)] * dim, slice(taken.start, taken.stop, taken.step))] = grid
        return whole

    return route


def stack(link: Link, grid: Tensor) -> Tensor:
    return grid.select(link.dim(), link.slot % grid.shape[link.dim()])


def concatenate(link: Link, grid: Tensor) -> Tensor | None:
    """A constant part has no edge to tell its size, so all such must be on one side of this."""
    site, dim = link.site, link.dim()
    if grid.shape[dim] == 1:
        return grid

    def lengths() -> list[int | None]:
        slots = range(len(site.node.next_functions))
        shapes = [site.input_shape(slot) if site.needs_grad(slot) else None for slot in slots]
        return [shape and (shape[dim] if math.prod(shape) else 0) for shape in shapes]  # type: ignore[misc]

    sizes = site.once("lengths", lengths)
    before, after = sizes[: link.slot], sizes[link.slot :]
    if None in before and None in after:
        return None
    start = link.shape[dim] - sum(after) if None in before else sum(before)
    return grid.narrow(dim, start, link.input_shape[dim])


def flip(link: Link, grid: Tensor) -> Tensor:
    return grid.flip(link.site.saved("dims"))


def roll(link: Link, grid: Tensor) -> Tensor | None:
    dims = link.site.saved("dims")
    return grid.roll([-shift for shift in link.site.saved("shifts")], dims) if dims else None


def taken_at(name: str) -> Route:
    """Return the route of an op that reads its input along `dim` at the saved indices `name`."""

    def route(link: Link, grid: Tensor) -> Tensor | None:
        dim, shape, source = link.dim(), link.shape, link.input_shape
        if not shape or not source or source != (*shape[:dim], source[dim], *shape[dim + 1 :]):
            return None
        return scattered(grid, dim, _positions(link, name), source[dim])

    return route


def put_at(link: Link, grid: Tensor) -> Tensor | None:
    """For ops that write or add their second input into their first, along `dim` at `index`."""
    if link.slot == 0 or grid.numel() == 1 or not link.input_shape:
        return grid if link.slot == 0 else None
    dim, positions = link.dim(), _positions(link, "index")
    whole = [*link.shape[:dim], *link.input_shape[dim : dim + 1], *link.shape[dim + 1 :]]
    if whole != list(link.input_shape) or positions.shape[dim] not in (1, whole[dim]):
        return None
    check_size([max(pair) for pair in zip(grid.shape, positions.shape, strict=True)])
    return grid if grid.shape[dim] == 1 else grid.take_along_dim(positions, dim)


def _positions(link: Link, name: str) -> Tensor:
    """Return saved indices with as many dimensions as the output, and without their repeats."""
    index, dim = link.site.saved(name), link.dim()
    if index.ndim != len(link.shape):
        index = index.reshape([-1 if at == dim else 1 for at in range(len(link.shape))])
    for at, stride in enumerate(index.stride()):
        index = index.narrow(at, 0, 1) if stride == 0 else index
    check_size(index.shape)
    positions: Tensor = index.to("cpu", torch.long)
    return positions


def index(link: Link, grid: Tensor) -> Tensor:
    """For `x[indices]`."""
    return _indexed(link, grid, link.site.saved("indices"))


def masked_select(link: Link, grid: Tensor) -> Tensor | None:
    mask = link.site.saved("mask")
    return _indexed(link, grid, [mask]) if mask.ndim and mask.shape == link.input_shape else None


def _indexed(link: Link, grid: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    dims, positions, place = _linear_indices(indices, link.input_shape)
    picked, sizes = list(range(place, place + positions.ndim)), [link.input_shape[d] for d in dims]
    grid = grid.movedim(picked, list(range(positions.ndim)))
    rest = grid.shape[positions.ndim :]
    if grid.numel() == rest.numel() > 1:  # The objectives lie along the other dimensions.
        grid = grid.reshape(*[1] * len(dims), *rest)
    else:
        check_size([*positions.shape, *rest])
        flat = grid.expand((*positions.shape, *rest)).reshape(-1, *rest)
        grid = scattered(flat, 0, positions.reshape(-1, *[1] * len(rest)), math.prod(sizes))
        grid = grid.view(*sizes, *rest)
    return grid.movedim(list(range(len(dims))), dims)


def index_put(link: Link, grid: Tensor) -> Tensor:
    """For `x[indices] = values`."""
    if link.slot == 0:
        return grid
    dims, positions, place = _linear_indices(link.site.saved("indices"), link.shape)
    grid = grid.movedim(dims, list(range(len(dims))))
    rest = grid.shape[len(dims) :]
    check_size(whole := [*(link.shape[dim] for dim in dims), *rest])
    check_size([*positions.shape, *rest])
    picked = grid.expand(whole).flatten(0, len(dims) - 1)[positions]
    count = positions.ndim
    return _unbroadcast(picked.movedim([*range(count)], [*range(place, place + count)]), link)


def _linear_indices(
    indices: Sequence[Tensor | None], shape: Sequence[int]
) -> tuple[list[int], Tensor, int]:
    """Return the indexed dimensions, flat positions in them, and where those go in the result."""
    columns: list[Tensor | None] = []
    for entry in indices:
        if entry is not None:
            check_size(entry.shape)
        if entry is not None and entry.dtype in (torch.bool, torch.uint8):
            columns += entry.cpu().nonzero().unbind(1)
        else:
            columns.append(None if entry is None else entry.to("cpu", torch.long))
    present = {dim: column for dim, column in enumerate(columns) if column is not None}
    check_size(torch.broadcast_shapes(*(column.shape for column in present.values())))
    positions = torch.zeros((), dtype=torch.long, device="cpu")
    for dim, column in present.items():
        positions = positions * shape[dim] + column % shape[dim]
    dims = list(present)
    return dims, positions, dims[0] if dims[-1] - dims[0] < len(dims) else 0


def masked(keeps: Callable[[Link], Tensor | None]) -> Route:
    """Return the route of an elementwise op whose gradient is zero where `keeps(link)` is."""

    def route(link: Link, grid: Tensor) -> Tensor | None:
        mask = keeps(link)
        if mask is None or not 1 < mask.numel() <= _LARGEST_MASK:
            return None
        check_size(torch.broadcast_shapes(grid.shape, mask.shape))
        return _unbroadcast(grid.where((mask != 0).cpu(), NOBODY), link)

    return route


def constant_factor(*names: str) -> Callable[[Link], Tensor | None]:
    """For a product of two, whose node saves the other factor of slot k under `names[k]`."""
    return lambda link: (
        None if link.site.needs_grad(1 - link.slot) else link.site.saved(names[link.slot])
    )


def weighted_sums(*names: str) -> Route:
    """Return the route of `matrix @ vector` and `vector @ vector`, with one of them constant."""
    by_weights = masked(constant_factor(*names))
    return lambda link, grid: by_weights(link, grid[..., None])


def sums_a_vector(link: Link) -> bool:
    """Tell whether a constant matrix meets one row or column, as in `losses @ one_hot`."""
    return link.input_shape[link.slot - 2] == 1 and not link.site.needs_grad(1 - link.slot)


def vector_sums(link: Link, grid: Tensor) -> Tensor | None:
    """For a matrix product that `sums_a_vector`."""
    return masked(lambda link: link.site.saved(("mat2", "self")[link.slot]).mT)(link, grid.mT)


def _unbroadcast(grid: Tensor, link: Link) -> Tensor:
    shape = link.input_shape
    dims = range(len(shape) - grid.ndim, len(shape))
    kept = [to if to >= 0 and shape[to] > 1 else None for to in dims]
    return carried_grid(grid, kept, len(shape))

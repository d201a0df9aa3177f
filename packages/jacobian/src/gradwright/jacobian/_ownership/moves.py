"""Nodes that only rearrange a weight, through which its rows can stay in factors."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from .._graph.ops import OPS
from .._graph.site import Link, Site
from .._graph.structure import Edge, Shape, Slot, Structure
from .._linalg.composite import Region
from .._linalg.outer import Outer


class Move(NamedTuple):
    """What a node does to one input: take a `window`, or permute by `dims`, and then reshape."""

    before: Shape
    after: Shape
    dims: tuple[int, ...] | None = None
    window: tuple[int, range] | None = None

    def backward(self, rows: Tensor | Outer) -> Tensor | Outer:
        """Return the rows of the input, given those of the output. There is no window."""
        if self.dims is None:
            shape = self.before if isinstance(rows, Outer) else (len(rows), *self.before)
            return rows.reshape(shape)
        back = (1, 0) if self.dims == (1, 0) else [*map(self.dims.index, range(len(self.dims)))]
        return rows.permute(back if isinstance(rows, Outer) else [0, *(d + 1 for d in back)])

    def forward(self, view: Tensor) -> Tensor:
        if self.window is not None:
            dim, taken = self.window
            view = view[(*[slice(None)] * dim, slice(taken.start, taken.stop, taken.step))]
        return view.view(self.after) if self.dims is None else view.permute(self.dims)


class Path(NamedTuple):
    """The way from a slot down to a leaf: `moves`, which end in `region` of the leaf, or in all."""

    moves: list[Move]
    region: Region | None


def move_at(structure: Structure, site: Site, edge: Edge) -> Move | None:
    op, source = OPS[structure.names[edge[0]]], structure.edge_in((edge[0], 0))
    link = Link(site, edge[1], 0, structure.shape(edge), structure.shape(source))
    dtypes = structure.dtype(edge), structure.dtype(source)
    # Autograd rounds a gradient to the dtype of a cast, which in 8 bits is no small change.
    if not all(dtype.is_floating_point and dtype.itemsize > 1 for dtype in dtypes):
        return None
    if op.window is not None:
        return Move(link.input_shape, link.shape, window=op.window(link))
    if op.moves == "permute" and op.passage is not None and link.shape:
        return Move(link.input_shape, link.shape, tuple(dim or 0 for dim in op.passage(link)))
    same_elements = math.prod(link.shape) == math.prod(link.input_shape)
    return Move(link.input_shape, link.shape) if same_elements else None


def paths_to(
    structure: Structure, moves: Mapping[Edge, Move], leaf: int, slots: Sequence[Slot]
) -> list[Path] | None:
    """Return the path from each slot, or None unless all rearrange and no two regions overlap."""
    chains = []
    for slot in slots:
        chain, edge = [], structure.edge_in(slot)
        while edge[0] != leaf:
            if (move := moves.get(edge)) is None:
                return None
            is_slice = math.prod(move.before) != math.prod(move.after)
            if move.dims is not None or move.before != move.after:
                chain.append(move if is_slice else move._replace(window=None))
            edge = structure.edge_in((edge[0], 0))
        top = next((at for at, move in enumerate(chain) if move.window), len(chain))
        chains.append((chain[:top], tuple(chain[top:][::-1])))
    views = {view for _, view in chains}
    if views <= {()}:
        return [Path(chain, None) for chain, _ in chains]
    try:
        regions = {view: _region(structure.shape((leaf, 0)), view) for view in views}
    except RuntimeError:  # a reshape that had to copy
        return None
    return [Path(chain, regions[view]) for chain, view in chains] if _apart(views) else None


def _region(shape: Shape, moves: Sequence[Move]) -> Region:
    view = torch.empty(shape, device="meta")
    for move in moves:
        view = move.forward(view)
    return Region(tuple(view.shape), view.stride(), int(view.storage_offset()))


def _apart(views: set[tuple[Move, ...]]) -> bool:
    """Tell whether any two of these views first differ in windows that do not overlap."""
    if len(views) == 1:
        return True
    if () in views:
        return False
    branches: dict[Move, set[tuple[Move, ...]]] = {}
    for first, *rest in views:
        branches.setdefault(first, set()).add(tuple(rest))
    if len(branches) > 1:
        windows = [move.window for move in branches if move.window is not None]
        if len(windows) < len(branches) or len({dim for dim, _ in windows}) > 1:
            return False
        spans = sorted((taken.start, taken.stop) for _, taken in windows)
        if any(stop > start for (_, stop), (start, _) in pairwise(spans)):
            return False
    return all(map(_apart, branches.values()))

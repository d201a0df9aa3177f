"""The exact fallback: a backward pass for each row, in batches where that is possible and pays."""

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from .._graph.hooks import Seeds
from .._graph.objectives import FEW, Objectives
from .._graph.passes import Passes, Request
from .._graph.structure import Edge, Structure
from .._linalg.memory import free_bytes
from .._linalg.rows import DenseRows
from .._shared import torch_private as private

RowSeeds = Callable[[int, int], Seeds]
"""Given `start` and `stop`, returns where to begin, with `[stop - start, ...]` cotangents each."""

Chunk = tuple[slice, Sequence[Tensor | None]]
"""Some consecutive rows for each input; None stands for zeros."""

# On a CPU, batching pays while a node's call costs more than its arithmetic. Under vmap, a
# convolution's backward takes a slower kernel, and the gain ends sooner.
_SMALL_NODE, _SMALL_CONVOLUTION = 2**14, 2**10


def dense_chunks(
    request: Request,
    objectives: Objectives,
    edges: Sequence[Edge],
    likes: Sequence[Tensor],
    chunk_size: int | None = None,
) -> Iterator[Chunk]:
    """Yield the objectives' rows at `edges`, whose tensors are like `likes`."""
    structure, m = request.graph.structure, objectives.count
    if not edges:
        return iter(())
    passes, batch = Passes(request, edges), 1
    if chunk_size is not None or m > FEW:
        batch = batch_size(structure, likes, passes.running.union(structure.root_nodes), chunk_size)

    def seeds(start: int, stop: int) -> Seeds:
        return [(structure.roots[at], rows) for at, rows in objectives.row_seeds(start, stop)]

    return row_chunks(passes, seeds, m, batch, verify=True, apart=len(structure.roots) > 1)


def row_chunks(
    passes: Passes,
    seeds: RowSeeds,
    m: int,
    batch: int,
    *,
    verify: bool = False,
    apart: bool = False,
) -> Iterator[Chunk]:
    """Yield all `m` rows, at most `batch` at a time.

    With `verify`, one batched row is compared with an ordinary pass, since vmap can be wrong.
    `apart` says that rows may begin at different edges. A batch then sends zeros where a row's own
    pass would not go, which serves only if nothing comes of them.
    """
    start = 0
    while start < m:
        # The first row goes alone, so that an error of the user's is never taken for one of vmap's.
        stop = min(m, start + (batch if start else 1))
        starts = seeds(start, stop)
        if stop - start == 1 or not starts:
            row = one_row(passes, [(edge, rows[0]) for edge, rows in starts])
            yield slice(start, stop), [None if part is None else part[None] for part in row]
        elif (rows := _batch_of_rows(passes, starts, apart)) is not None and (
            not verify
            or agree(
                [None if part is None else part[-1] for part in rows],
                one_row(passes, [(edge, rows[-1]) for edge, rows in starts]),
            )
        ):
            verify = False
            yield slice(start, stop), rows
        else:
            batch = 1
            continue
        start = stop


def stack_chunks(chunks: Iterable[Chunk], m: int, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Return `[m, *input.shape]` for each input, in memory of its own."""
    stacked = [torch.empty(m, *x.shape, dtype=x.dtype, device=x.device) for x in inputs]
    _write(chunks, stacked, cleared=set())
    return stacked


def stack_side_by_side(
    chunks: Iterable[Chunk], m: int, inputs: Sequence[Tensor]
) -> list[DenseRows]:
    """As `stack_chunks`, in one matrix if the inputs are of one kind, which saves calls."""
    if len({(x.dtype, x.device) for x in inputs}) != 1 or inputs[0].is_complex():
        return list(map(DenseRows, stack_chunks(chunks, m, inputs)))
    widths = [tensor.numel() for tensor in inputs]
    matrix = torch.zeros(m, sum(widths), dtype=inputs[0].dtype, device=inputs[0].device)
    parts = zip(matrix.split(widths, dim=1), inputs, strict=True)
    _write(
        chunks,
        stacked := [part.view(m, *tensor.shape) for part, tensor in parts],
        set(range(len(inputs))),
    )
    return [DenseRows(rows, part_of=matrix) for rows in stacked]


def _write(chunks: Iterable[Chunk], stacked: Sequence[Tensor], cleared: set[int]) -> None:
    """`cleared` has the positions of those that hold zeros where nothing has been written."""
    for rows, parts in chunks:
        for at, part in enumerate(parts):
            if part is None and at not in cleared:  # as for a head, in all rows but its task's
                stacked[at][rows.start :] = 0
                cleared.add(at)
        pairs = [
            (x[rows], part) for x, part in zip(stacked, parts, strict=True) if part is not None
        ]
        if pairs:
            private.copy_each(*zip(*pairs, strict=True))


def batch_size(
    structure: Structure, inputs: Sequence[Tensor], nodes: Collection[int], asked: int | None
) -> int:
    """Return how many rows to differentiate at once, if their cotangents pass through `nodes`."""
    if asked is not None:
        return asked
    shapes = [structure.outputs(node)[0][0] for node in nodes]
    if None in shapes or not shapes:
        return 1
    sizes = [math.prod(shape or ()) for shape in shapes]
    row = inputs[0].element_size() * (3 * max(sizes) + sum(tensor.numel() for tensor in inputs))
    if (device := inputs[0].device).type == "cpu":
        is_convolutional = any(structure.names[node].startswith("Convolution") for node in nodes)
        if sum(sizes) > len(sizes) * (_SMALL_CONVOLUTION if is_convolutional else _SMALL_NODE):
            return 1
    # On a CPU the gain also ends where the tensors leave the cache.
    budget = 2**25 if device.type == "cpu" else (free_bytes(device) or 2**30) // 8
    size = min(1024, budget // max(1, row))
    return size if size >= 4 else 1


def one_row(passes: Passes, seeds: Seeds) -> list[Tensor | None]:
    parts = passes.run(seeds)
    return [x if x is None or x.layout == torch.strided else x.to_dense() for x in parts]


def agree(ours: Sequence[Tensor | None], true: Sequence[Tensor | None]) -> bool:
    """Tell whether two rows are equal up to rounding, with one wait for the device."""
    zero = functools.cache(lambda dtype, device: torch.zeros((), dtype=dtype, device=device))
    kinds: dict[object, list[tuple[Tensor, Tensor]]] = {}
    for a, b in zip(ours, true, strict=True):
        if (like := b if a is None else a) is not None and like.numel():
            zeros = zero(like.dtype, like.device).expand(like.numel())
            a, b = (zeros if x is None else x.reshape(-1) for x in (a, b))
            kinds.setdefault((b.dtype, b.device), []).append((a, b))
    measures = []
    for pairs in kinds.values():
        a, b = map(torch.cat, zip(*pairs, strict=True))
        rounding = torch.finfo(b.dtype).eps ** 0.5
        error, size = (a - b).abs().max().double(), b.abs().max().double()
        measures.append(torch.stack([error / rounding, size]))
    if not measures:
        return True
    errors, sizes = torch.stack([pair.to(measures[0].device) for pair in measures]).cpu().T
    return bool(errors.max() <= sizes.max())


def _batch_of_rows(passes: Passes, seeds: Seeds, apart: bool) -> list[Tensor | None] | None:
    """Return the rows, or None if the graph cannot be batched. The loop then tells the truth."""
    edges, count = [edge for edge, _ in seeds], 0

    def defined_parts(*cotangents: Tensor) -> dict[int, Tensor]:
        nonlocal count
        count = len(row := one_row(passes, list(zip(edges, cotangents, strict=True))))
        return {at: part for at, part in enumerate(row) if part is not None}

    if passes.can_batch() and passes.may_hide_hooks(edges):
        passes.run([(edge, rows.sum(0)) for edge, rows in seeds])
    if not passes.can_batch():
        return None
    with contextlib.suppress(Exception):
        batch = [rows for _, rows in seeds]
        if apart:
            batch = [torch.cat([torch.zeros_like(rows[:1]), rows]) for rows in batch]
        parts = torch.vmap(defined_parts)(*batch)
        if apart:
            if not agree([part[0] for part in parts.values()], [None] * len(parts)):
                return None
            parts = {at: part[1:] for at, part in parts.items()}
        return [parts.get(at) for at in range(count)]
    return None

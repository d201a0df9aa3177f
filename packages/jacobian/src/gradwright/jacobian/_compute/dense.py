"""The exact fallback: a backward pass for each row, in batches where the graph allows."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from .. import _torch_private as private
from .._graph.graph import Edge, Graph
from .._linalg.memory import free_bytes

RowSeeds = Callable[[int, int], list[tuple[Edge, Tensor]]]
"""Given `start` and `stop`, returns where to begin, with `[stop - start, ...]` cotangents each."""

Chunk = tuple[slice, Sequence[Tensor | None]]
"""Some consecutive rows for each input; None stands for zeros."""


def row_chunks(
    seeds: RowSeeds, m: int, inputs: Sequence[Tensor], batch: int, *, verify: bool = False
) -> Iterator[Chunk]:
    """Yield all `m` rows, at most `batch` at a time. The graph is kept.

    With `verify`, one batched row is compared with an ordinary pass, since vmap can be wrong.
    """
    start = 0
    while start < m:
        # The first row goes alone, so that an error of the user's is never taken for one of vmap's.
        stop = min(m, start + (batch if start else 1))
        starts = seeds(start, stop)
        edges, cotangents = [GradientEdge(*edge) for edge, _ in starts], [c for _, c in starts]
        if stop - start == 1:
            row = _pull(edges, inputs, [cotangent[0] for cotangent in cotangents])
            yield slice(start, stop), [None if part is None else part[None] for part in row]
        elif (rows := _pull_batch(edges, inputs, cotangents)) is not None and (
            not verify or _ends_with(rows, _pull(edges, inputs, [c[-1] for c in cotangents]))
        ):
            verify = False
            yield slice(start, stop), rows
        else:
            batch = 1
            continue
        start = stop


def stack_chunks(chunks: Iterable[Chunk], m: int, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Return `[m, *input.shape]` for each input, in memory of its own."""
    stacked = [tensor.new_empty(m, *tensor.shape) for tensor in inputs]
    for rows, parts in chunks:
        for target, part in zip(stacked, parts, strict=True):
            target[rows] = 0 if part is None else part
    return stacked


def batch_size(
    graph: Graph, inputs: Sequence[Tensor], edges: Iterable[Edge], asked: int | None
) -> int:
    """Return how many rows to differentiate at once, if their cotangents pass through `edges`."""
    if not graph.can_batch:
        return 1
    if asked is not None:
        return asked
    try:
        largest = max(torch.Size(graph.shape(edge)).numel() for edge in edges)
    except private.UnreadableNodeError:
        return 1
    row = inputs[0].element_size() * (3 * largest + sum(tensor.numel() for tensor in inputs))
    # Batching saves launch overhead. On a CPU that gain ends where the tensors leave the cache.
    device = inputs[0].device
    budget = 2**25 if device.type == "cpu" else (free_bytes(device) or 2**30) // 8
    size = min(1024, budget // max(1, row))
    return size if size >= 4 else 1


def _pull(
    edges: list[GradientEdge], inputs: Sequence[Tensor], cotangents: Sequence[Tensor]
) -> list[Tensor | None]:
    row = torch.autograd.grad(edges, inputs, cotangents, retain_graph=True, allow_unused=True)
    return [None if part is None else part.to_dense() for part in row]


def _ends_with(rows: Sequence[Tensor | None], last: Sequence[Tensor | None]) -> bool:
    errors, sizes = [torch.zeros(())], [torch.zeros(())]
    for batched, single in zip(rows, last, strict=True):
        if batched is None or single is None:
            if batched is not single:
                return False
        elif single.numel():
            rounding = torch.finfo(single.dtype).eps ** 0.5
            errors.append((batched[-1] - single).abs().max().double().cpu() / rounding)
            sizes.append(single.abs().max().double().cpu())
    return bool(max(errors) <= max(sizes))


def _pull_batch(
    edges: list[GradientEdge], inputs: Sequence[Tensor], cotangents: Sequence[Tensor]
) -> list[Tensor | None] | None:
    """Return the rows, or None if the graph cannot be batched. The loop then tells the truth."""

    def defined_parts(*seeds: Tensor) -> dict[int, Tensor]:
        return {at: part for at, part in enumerate(_pull(edges, inputs, seeds)) if part is not None}

    with contextlib.suppress(Exception), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="There is a performance drop")
        parts = torch.vmap(defined_parts)(*cotangents)
        return [parts.get(at) for at in range(len(inputs))]
    return None

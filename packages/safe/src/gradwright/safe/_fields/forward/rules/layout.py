"""Ops that only move elements about, and so move their derivatives the same way."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from ...._shared.nests import leaves
from ...._shared.torch_private import apply_node, is_batched, running_backward_id
from ..jet import Jet, compact, dense, reshaped
from ..step import Step, from_end, rule


@rule("clone alias to_copy expand")
def _same(step: Step) -> Jet:
    return step.jet


@rule("view unsafe_view reshape_alias squeeze unsqueeze")
def _reshape(step: Step) -> Jet:
    return reshaped(step.jet, step.shape)


@rule("t")
def _t(step: Step) -> Jet:
    return step.jet.moved(lambda t: t.mT) if step.jet.ndim == 2 else step.jet


@rule("transpose")
def _transpose(step: Step) -> Jet:
    return step.jet.moved(lambda t: t.transpose(step.dim("dim0"), step.dim("dim1")))


@rule("permute")
def _permute(step: Step) -> Jet:
    dims = tuple(step.dims())
    return step.jet.moved(lambda t: t.movedim(dims, tuple(sorted(dims))))


@rule("select")
def _select(step: Step) -> Jet:
    return step.jet.moved(lambda t: t.select(step.dim(), step.saved("index")))


@rule("slice")
def _slice(step: Step) -> Jet:
    index: list[Any] = [..., *[slice(None)] * -step.dim()]
    index[1] = slice(*map(step.saved, ("start", "end", "step")))
    return step.jet.moved(lambda t: t[tuple(index)])


@rule("flip")
def _flip(step: Step) -> Jet:
    return step.jet.moved(lambda t: t.flip(step.dims())) if step.saved("dims") else step.jet


@rule("diagonal")
def _diagonal(step: Step) -> Jet:
    offset, dims = step.saved("offset"), (step.dim("dim1"), step.dim("dim2"))
    return step.jet.moved(lambda t: t.diagonal(offset, *dims))


@rule("split split_with_sizes unbind")
def _split(step: Step) -> list[Jet | None]:
    jet, dim = step.jet, step.dim()
    sizes = [r.shape[dim] if len(r.shape) == jet.ndim else 1 for r in step.results]
    columns = None if jet.columns is None else jet.columns.expand_as(jet.slopes)
    parts = [[None] * len(sizes) if t is None else t.split(sizes, dim) for t in (*jet[:2], columns)]
    return [
        reshaped(Jet(s, lap, c if c is None else compact(c), jet.width), result.shape)
        if 0 not in result.shape
        else None
        for s, lap, c, result in zip(*parts, step.results, strict=True)
    ]


def _for_indexing(jet: Jet, indices: object) -> Jet:
    """Columns are read in Python, so they must not differ between the members of a vmap."""
    return dense(jet) if any(is_batched(i) for i in leaves(indices) if i is not None) else jet


@rule("index")
def _index(step: Step) -> Jet:
    indices = step.saved("indices")
    index = tuple(slice(None) if i is None else i for i in indices)

    def move(t: Tensor) -> Tensor:  # Indices that are apart put their dims first of all.
        return t[index] if t.ndim == step.jet.ndim else t.movedim(0, -1)[index].movedim(-1, 0)

    return _for_indexing(step.jet, indices).moved(move)


@rule("index_select")
def _index_select(step: Step) -> Jet:
    index = step.saved("index")
    return _for_indexing(step.jet, index).moved(lambda t: t.index_select(step.dim(), index))


def _pieces(step: Step) -> tuple[Any, ...]:
    """Tensors shaped like the operands of a `cat`. Only its backward knows the constant ones."""
    like = step.results[0]
    probe = torch.empty((), dtype=like.dtype, device=like.device).expand(step.shape)
    return apply_node(step.node, probe)


@rule("cat")
def _cat(step: Step) -> Jet:
    (dim,) = from_end([step.saved("dim")], len(step.shape))
    if running_backward_id() == -1:
        shaped = _pieces(step)
    else:  # In the thread of a pass, a node computes only what that pass needs.
        with ThreadPoolExecutor(1) as thread:
            shaped = thread.submit(_pieces, step).result()
    pieces = zip(step.jets, shaped, strict=True)
    return _joined([(jet, piece.shape[dim]) for jet, piece in pieces if piece.numel()], dim, step)


@rule("stack")
def _stack(step: Step) -> Jet:
    (dim,), shape = from_end([step.saved("dim")], len(step.shape)), step.shape
    shape[dim] = 1
    return _joined([(jet and reshaped(jet, shape), 1) for jet in step.jets], dim, step)


def _joined(pieces: list[tuple[Jet | None, int]], dim: int, step: Step) -> Jet:
    """Concatenate pieces, each given with its size along `dim`."""
    if any(jet is not None and jet.columns is None for jet, _ in pieces):
        pieces = [(jet and dense(jet), size) for jet, size in pieces]
    jets = [jet for jet, _ in pieces if jet is not None]
    slots = max(len(jet.slopes) for jet in jets)

    def join(field: int, shape: list[int], fill: int) -> Tensor | None:
        given = [jet[field] for jet in jets if jet[field] is not None]
        if not given:
            return None
        filler, parts = given[0].new_full((), fill), []  # type: ignore[union-attr]
        for jet, size in pieces:
            shape[dim] = size
            part: Tensor = filler if jet is None or jet[field] is None else jet[field]  # type: ignore[assignment]
            if part.ndim > len(step.shape) and len(part) < slots:
                part = torch.cat([part, filler.expand(slots - len(part), *part.shape[1:])])
            parts.append(part.expand(shape))
        return torch.cat(parts, dim)

    slopes, columns = join(0, [slots, *step.shape], 0), None
    if shapes := [jet.columns.shape for jet in jets if jet.columns is not None]:
        columns = join(2, [max(sizes) for sizes in zip(*shapes, strict=True)], -1)
    assert slopes is not None
    columns = None if columns is None else compact(columns)
    return Jet(slopes, join(1, step.shape, 0), columns, jets[0].width)


@rule("conj conj_physical")
def _conj(step: Step) -> Jet:
    return step.jet.map(torch.conj_physical)


@rule("view_as_real")
def _view_as_real(step: Step) -> Jet:
    jet = step.jet.map(lambda t: torch.view_as_real(t.resolve_conj()))
    return jet if jet.columns is None else jet._replace(columns=jet.columns[..., None])

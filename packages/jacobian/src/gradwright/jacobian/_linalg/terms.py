"""Adding up what each use of a tensor adds to its rows."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import outer
from .bands import BandedRows
from .outer import Outer
from .products import indices_on, piece_size
from .rows import DenseRows, FactoredRows, Rows


class Term(NamedTuple):
    """What one use of a tensor adds to its rows.

    Attributes:
        members: The objective of each of these rows; None if they are all m, in order.
    """

    members: Sequence[int] | None
    rows: Tensor | Outer

    def compact(self) -> "Term":
        """Return the same in the smaller of its two forms."""
        if isinstance(self.rows, Tensor) or outer.is_worth_keeping(self.rows):
            return self
        return Term(self.members, outer.form(self.rows))


def add_terms(terms: Sequence[Term], m: int) -> Rows:
    """Add up the rows from each use of one tensor, as factors if that is possible and pays."""
    if len(terms) == 1 and terms[0].members is None:
        rows = terms[0].compact().rows
        return DenseRows(rows) if isinstance(rows, Tensor) else FactoredRows([rows])
    if all(members is None for members, _ in terms) or len((bands := _bands(terms, m))[0]) == m:
        return _sum(terms, m)
    parts = [(band, _sum(list(_within(terms, band, m)), len(band))) for band in bands]
    if all(isinstance(part, DenseRows) for _, part in parts):
        return DenseRows(_dense_sum([(band, part.dense()) for band, part in parts], m))
    return BandedRows(m, [(torch.tensor(band, device="cpu"), part) for band, part in parts])


def _bands(terms: Sequence[Term], m: int) -> list[list[int]]:
    """Return sets of objectives, in each of which padding to the longest wastes at most half.

    Those whose rows are formed, such as a penalty's, make a band of their own.
    """
    lengths, formed = [0] * m, set[int]()
    for members, rows in terms:
        if isinstance(rows, Tensor):
            formed.update(members or range(m))
        else:
            length, like = rows.right.shape[1], rows
            for member in members or range(m):
                lengths[member] += length
    if len(formed) == m or not any(lengths):
        return [list(range(m))]
    if not outer.is_worth_keeping(like, 2 * sum(lengths) // m + 1):  # The rows are little larger.
        return [list(range(m))]
    bands: list[list[int]] = []
    held = 0
    for member in sorted(range(m), key=lengths.__getitem__, reverse=True):
        if member in formed or not outer.is_worth_keeping(like, lengths[member] or 1):
            formed.add(member)
            continue
        held += lengths[member]
        if not bands or lengths[bands[-1][0]] * (len(bands[-1]) + 1) > 2 * held:
            bands.append([])
            held = lengths[member]
        bands[-1].append(member)
    if bands and not lengths[bands[-1][0]]:  # Rows of zeros need no band.
        bands.pop()
    return [sorted(band) for band in (*bands, formed) if band]


def _within(terms: Sequence[Term], band: Sequence[int], m: int) -> Iterator[Term]:
    """Yield the terms of the objectives in `band`, numbered within it."""
    numbers = {member: at for at, member in enumerate(band)}
    for members, rows in terms:
        members = members or range(m)
        if not (places := [at for at, member in enumerate(members) if member in numbers]):
            continue
        if len(places) < len(members):
            index = indices_on((rows if isinstance(rows, Tensor) else rows.right).device, places)
            rows = rows[index] if isinstance(rows, Tensor) else outer.select(rows, index)
        own = [numbers[members[at]] for at in places]
        yield Term(None if len(own) == len(band) else own, rows)


def _sum(terms: Sequence[Term], m: int) -> Rows:
    dense = [(members, rows) for members, rows in terms if isinstance(rows, Tensor)]
    alike: dict[tuple[object, int | None], list[tuple[Sequence[int] | None, Outer]]] = {}
    for members, rows in terms:
        if isinstance(rows, Outer):
            alike.setdefault((outer.layout(rows), rows.one_hot), []).append((members, rows))
    parts: list[Outer] = []
    for found in alike.values():
        if all(members is None for members, _ in found):
            parts.append(outer.join([rows for _, rows in found]))
        elif packed := outer.pack([(members or range(m), rows) for members, rows in found], m):
            parts.append(packed)
        else:
            dense += [(members, outer.form(rows)) for members, rows in found]
    one_layout = len({layout for layout, _ in alike}) == 1
    if not dense and one_layout and all(map(outer.is_worth_keeping, parts)):
        return FactoredRows(parts)
    formed = [outer.form(*parts)] if one_layout and parts else map(outer.form, parts)
    return DenseRows(_dense_sum([*dense, *((None, rows) for rows in formed)], m))


def _dense_sum(terms: list[tuple[Sequence[int] | None, Tensor]], m: int) -> Tensor:
    device = terms[0][1].device
    whole = [rows.to(device) for members, rows in terms if members is None]
    if partial := [(members, rows.to(device)) for members, rows in terms if members is not None]:
        whole.append(_placed(partial, m))
    # A rule may return a view of a cotangent that other sites read too, so never add in place.
    return sum(whole[1:], whole[0])


def _placed(parts: list[tuple[Sequence[int], Tensor]], m: int) -> Tensor:
    """Return the sum of rows that are each for some of the m objectives."""
    owners, first = [member for members, _ in parts for member in members], parts[0][1]
    is_small = len(owners) * first.shape[1:].numel() <= piece_size(first.device) // 8
    if is_small or owners == list(range(m)):  # One call for all, at the price of a copy.
        parts = [(owners, torch.cat([rows for _, rows in parts]) if parts[1:] else first)]
        if owners == list(range(m)):
            return parts[0][1]
    dtype = functools.reduce(torch.promote_types, {rows.dtype for _, rows in parts})
    total = first.new_zeros(m, *first.shape[1:], dtype=dtype)
    for members, rows in parts:
        total.index_add_(0, indices_on(first.device, members), rows.to(dtype))
    return total

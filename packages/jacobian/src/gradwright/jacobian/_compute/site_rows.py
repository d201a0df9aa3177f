"""Applying a site's rule to its cotangent."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from .._graph.graph import Graph, is_plain
from .._graph.labels import NOBODY, Labels
from .._graph.ops import OPS, Use
from .._graph.site import Site
from .._graph.structure import Slot
from .._linalg.memory import free_bytes, require_bytes
from .._linalg.outer import Outer
from .._linalg.precision import at_least_float32
from .._linalg.terms import Term
from .._ownership.analysis import Ownership
from .._ownership.arrangement import Arrangement, arrangements, stacked_arrangements
from .._ownership.cuts import UnitsByOutput, undivided, units_of
from .._shared import torch_private as private

# Padding is checked against the free memory from this many elements, at so many bytes for each.
_NOTABLE_PADDING, _BYTES_PER_PADDING = 2**24, 32
_PACKAGE = __name__.rsplit(".", 2)[0]


class SiteReader:
    """Turns cotangents into what each slot adds to the rows of the tensor in it.

    Attributes:
        terms: By slot, from all groups so far.
        unreadable: Why the rule of some slots could not be used. Their node was run once for each
            objective instead.
    """

    def __init__(self, graph: Graph, ownership: Ownership, m: int) -> None:
        self._graph, self._ownership, self._m = graph, ownership, m
        self.terms: dict[Slot, list[Term]] = {}
        self.unreadable: dict[Slot, str] = {}

    def read(
        self,
        node: int,
        slots: Mapping[Slot, UnitsByOutput],
        group: int,
        cotangents: Mapping[int, Tensor],
    ) -> None:
        ownership, site = self._ownership, Site(self._graph, node)
        members = ownership.groups[group].members
        for slot, units in slots.items():
            if (labels := ownership.owners[group].get(slot)) is None:
                continue
            try:
                terms = self._by_rule(site, slot, units, members, labels, cotangents)
            except private.UnreadableNodeError as error:
                self.unreadable[slot] = str(error)
                terms = self._by_running(site, slot, units, members, labels, cotangents)
            if len(ownership.groups) > 1:  # These wait for the other groups' passes.
                terms = [term.compact() for term in terms]
            self.terms.setdefault(slot, []).extend(terms)

    def _by_rule(
        self,
        site: Site,
        slot: Slot,
        units: UnitsByOutput,
        members: Sequence[int],
        labels: Labels,
        cotangents: Mapping[int, Tensor],
    ) -> list[Term]:
        structure, m = self._graph.structure, self._m
        name = structure.names[slot[0]]
        rule = undivided if slot in self._ownership.candidates.undivided else OPS[name].rule
        use = rule and rule(site, slot[1])
        is_users = not getattr(rule, "__module__", "").startswith(_PACKAGE)
        if use is None or (is_users and units_of(structure, slot[0], use) != units):
            structure.analyses.clear()
            raise private.UnreadableNodeError(f"the rule for {name} has changed its units")
        if not all(map(is_plain, cotangents.values())):
            raise private.UnreadableNodeError(f"{name} gets a sparse or subclassed cotangent")

        found, first = self._arrangements(use, units, members, labels), units[0]
        cotangent = use.derive(cotangents) if use.derive else cotangents[0]
        if use.view is not None:
            cotangent = cotangent.reshape(first.view)
        terms = []
        for arrangement in found:
            if arrangement.gaps:
                _require_room_to_pad(
                    arrangement.gaps * cotangent.numel() // first.number, cotangent
                )
            arrange = arrangement if use.narrow else arrangement.in_float32
            rows = use.rows(arrange(cotangent), arrange)
            if is_users:
                _check_shape(rows, len(arrangement.members or range(m)), site, slot[1])
            terms.append(Term(arrangement.members, rows))
        return terms

    def _arrangements(
        self, use: Use, units: UnitsByOutput, members: Sequence[int], labels: Labels
    ) -> list[Arrangement]:
        if use.blocks is not None:
            return arrangements(units[0], members, labels, self._m, use.blocks())
        table = labels.table if isinstance(labels.table, range) else id(labels.table)
        key = units[0], use.stacked, id(members), labels.run, table
        if (found := self._ownership.arranged.get(key)) is None:
            arranger = stacked_arrangements if use.stacked else arrangements
            found = self._ownership.arranged[key] = arranger(units[0], members, labels, self._m)
        return found

    def _by_running(
        self,
        site: Site,
        slot: Slot,
        units: UnitsByOutput,
        members: Sequence[int],
        labels: Labels,
        cotangents: Mapping[int, Tensor],
    ) -> list[Term]:
        """Run the node alone for each objective, on that objective's part of the cotangent."""
        structure = self._graph.structure
        owners, edge = labels.first(units[0].number), structure.edge_in(slot)
        present = [owner for owner in owners.unique().tolist() if owner != NOBODY]
        shape, dtype = structure.shape(edge), at_least_float32(structure.dtype(edge))
        device = next(iter(cotangents.values())).device
        what = f"{structure.names[slot[0]]} has {len(present):,} rows without factors, and"
        size = len(present) * math.prod(shape) * dtype.itemsize
        require_bytes(size, device, what, "Use fewer objectives.")
        rows = torch.zeros(len(present), *shape, dtype=dtype, device=device)
        for row, owner in zip(rows, present, strict=True):
            parts: list[Tensor | None] = [None] * structure.output_count(slot[0])
            for output, cotangent in cotangents.items():
                view, dims = units[output]
                sizes = [size if dim in dims else 1 for dim, size in enumerate(view)]
                is_own = (owners == owner).view(sizes).to(device)
                parts[output] = (
                    cotangent.to_dense().reshape(view).where(is_own, 0).view(cotangent.shape)
                )
            if (gradient := private.call_for_all_inputs(site.node, parts)[slot[1]]) is not None:
                row += gradient.to_dense().sum_to_size(shape)
        return [Term([members[owner] for owner in present], rows)] if present else []


def _require_room_to_pad(elements: int, like: Tensor) -> None:
    """With blocks, an objective is padded in every block that it does not use."""
    if elements <= _NOTABLE_PADDING:
        return
    if _BYTES_PER_PADDING * elements > (free_bytes(like.device) or math.inf):
        raise private.UnreadableNodeError("sorting its samples by objective needs too much memory")


def _check_shape(rows: Tensor | Outer, count: int, site: Site, slot: int) -> None:
    shape = (rows.right.shape[0], *rows.shape) if isinstance(rows, Outer) else tuple(rows.shape)
    if shape != (expected := (count, *site.input_shape(slot))):
        raise RuntimeError(
            f"The site rule for {site.node.name()} returned rows of shape {shape} for input "
            f"{slot}; expected {expected}, one row for each objective."
        )

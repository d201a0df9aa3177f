"""Applying the site rules to the cotangents of a survey."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from .._graph.graph import Graph
from .._graph.ops import OPS
from .._graph.site import Site
from .._graph.structure import Slot
from .._linalg.memory import free_bytes
from .._linalg.outer import Outer
from .._linalg.rows import Term
from .._ownership.analysis import Ownership
from .._ownership.arrangement import arrangements, stacked_arrangements
from .._ownership.cuts import UnitsByOutput, undivided, units_of
from .._ownership.survey import Survey
from .._shared import torch_private as private

_MUCH, _BYTES_EACH = 2**24, 32  # elements, and the room that each needs while a rule runs


class SiteRows(NamedTuple):
    """What each slot adds to the rows of the tensor in it, or else why that could not be read."""

    terms: dict[Slot, list[Term]]
    unreadable: dict[Slot, str]


def read_sites(graph: Graph, survey: Survey, m: int) -> SiteRows:
    """Read every slot that is needed, and let go of each cotangent when done with it."""
    found = SiteRows({}, {})
    with private.one_recomputation():
        for node, slots in survey.ownership.sites.items():
            if cotangents := survey.cotangents.pop(node, None):
                site = Site(graph, node)
                for slot, units in slots.items():
                    try:
                        found.terms[slot] = _read(
                            graph, survey.ownership, site, slot, units, cotangents, m
                        )
                    except private.UnreadableNodeError as error:
                        found.unreadable[slot] = str(error)
    survey.cotangents.clear()
    return found


def _read(
    graph: Graph,
    ownership: Ownership,
    site: Site,
    slot: Slot,
    units: UnitsByOutput,
    cotangents: Mapping[int, Mapping[int, Tensor]],
    m: int,
) -> list[Term]:
    structure = graph.structure
    name = structure.names[slot[0]]
    rule = undivided if slot in ownership.candidates.undivided else OPS[name].rule
    use = rule and rule(site, slot[1])
    if use is None or units_of(structure, slot[0], use) != units:
        structure.analyses.clear()
        raise private.UnreadableNodeError(f"the rule for {name} has changed its units")
    if not (reached := [at for at in cotangents if slot in ownership.owners[at]]):
        return []

    owners = [(ownership.groups[at].members, ownership.owners[at][slot]) for at in reached]
    first = units[0]
    tables = [(run, t if isinstance(t, range) else id(t)) for _, (run, t) in owners]
    key = first, use.stacked, *reached, *tables
    if use.blocks is not None:
        found = arrangements(first, owners, m, use.blocks())
    elif (known := ownership.arranged.get(key)) is not None:
        found = known
    else:
        arranger = stacked_arrangements if use.stacked else arrangements
        found = ownership.arranged[key] = arranger(first, owners, m)

    tensors = [use.derive(cotangents[at]) if use.derive else cotangents[at][0] for at in reached]
    if use.view is not None:
        tensors = [tensor.reshape(first.view) for tensor in tensors]
    # With blocks, an objective is padded in every block that it does not use.
    padding = sum(each.gaps for each in found) * math.prod(first.view) // first.number
    if padding > _MUCH and _BYTES_EACH * padding > (free_bytes(tensors[0].device) or math.inf):
        raise private.UnreadableNodeError("sorting its samples by objective needs too much memory")
    terms, input_shape = [], structure.shape(structure.edge_in(slot))
    for arrange in found:
        rows = use.rows(arrange.cotangent(tensors), arrange)
        shape = (rows.right.shape[0], *rows.shape) if isinstance(rows, Outer) else rows.shape
        if shape != (expected := (len(arrange.members or range(m)), *input_shape)):
            raise RuntimeError(
                f"The site rule for {name} returned rows of shape {tuple(shape)} for input "
                f"{slot[1]}; expected {expected}, one row for each objective."
            )
        terms.append(Term(arrange.members, rows))
    return terms

"""The fast part of a Jacobian: the rows that can be read at the sites."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import torch

from .._graph.objectives import FEW, Objectives
from .._graph.passes import Passes, Request
from .._graph.structure import Slot
from .._linalg.composite import SharedRows
from .._linalg.matrix import Jacobian
from .._linalg.memory import require_room
from .._linalg.precision import plain_modes
from .._linalg.rows import DenseRows, Rows
from .._ownership.analysis import Analysis, Ownership, analyse
from .._ownership.survey import survey
from . import stretch
from .causes import TALKING_HOOKS, Cause
from .dense import agree, one_row
from .shared import shared_part
from .site_rows import read_sites

Path = Literal["factors", "rows", "pushed"]

DENSE_REMEDY = (
    "`gradwright.jacobian.explain` says why these inputs need dense rows. Leave them out of "
    "`inputs`, or use fewer objectives."
)


class FastPart(NamedTuple):
    """By the input's position. An input that has a path but no rows has zeros.

    Attributes:
        obstacles: Why some inputs that have a cut were not served.
    """

    analysis: Analysis
    ownership: Ownership
    paths: dict[int, Path]
    rows: dict[int, Rows]
    obstacles: dict[int, Cause]


def fast_part(
    request: Request, objectives: Objectives, leaves: Mapping[int, int], chunk_size: int | None
) -> FastPart | None:
    """Run the passes and read the sites. None means that a plain loop costs less."""
    graph, m = request.graph, objectives.count
    are_tasks = _are_few_scalars(request, objectives)
    for share in (True, False):
        analysis = analyse(graph, objectives, leaves, share=share)
        if are_tasks and not _beats_the_loop(request, analysis):
            return None
        found = survey(request, objectives, analysis, measure=not are_tasks)
        ownership = found.ownership
        with plain_modes(request.inputs):
            read = read_sites(graph, found, m)
        part = FastPart(analysis, ownership, {}, {}, {})
        for at, cut in ownership.cuts.items() if read.unreadable else ():
            if reasons := [read.unreadable[slot] for slot in cut.slots if slot in read.unreadable]:
                part.obstacles[at] = Cause(reasons[0])
        served = [at for at in ownership.cuts if at not in part.obstacles]
        if not ownership.shared:
            shared = None
            break
        if shared := shared_part(request, objectives, ownership, read, served):
            break

    stretch.find_hooks(request, ownership.cuts)
    # Inputs behind the same sites, such as both halves of a weight norm, share one push.
    pushes: dict[frozenset[Slot], list[int]] = {}
    with plain_modes(request.inputs):
        for at in served:
            cut = ownership.cuts[at]
            if cut.paths is None or stretch.is_hooked(request, at, cut):
                pushes.setdefault(frozenset(cut.slots), []).append(at)
                continue
            rows = stretch.rearranged(cut, read.terms, request.inputs[at].shape, m)
            part.paths[at] = "rows" if isinstance(rows, DenseRows) else "factors"
            if rows is not None:
                part.rows[at] = rows
    for positions in pushes.values():
        inputs = [request.inputs[at] for at in positions]
        require_room(m, inputs, "The Jacobian behind a computed weight", DENSE_REMEDY)
        part.paths.update(dict.fromkeys(positions, "pushed"))
        pushed = stretch.pushed(request, objectives, ownership, positions, read.terms, chunk_size)
        part.rows.update(zip(positions, map(DenseRows, pushed), strict=True))
    if shared:
        shares, gradients = shared
        part.rows.update(
            {at: SharedRows(part.rows.get(at), shares, g) for at, g in gradients.items()}
        )
    for at in _out_of_turn(request, objectives, part) if pushes else ():
        del part.paths[at]
        part.rows.pop(at, None)
        part.obstacles[at] = TALKING_HOOKS
    return part


def _are_few_scalars(request: Request, objectives: Objectives) -> bool:
    """Tell whether these look like task losses over a shared trunk, which own no samples."""
    structure, m = request.graph.structure, objectives.count
    top = structure.roots[0][0]
    scalars = structure.inputs[top] if structure.names[top] == "StackBackward0" else structure.roots
    return m <= FEW and (objectives.cotangents is not None or len(scalars) == m)


def _beats_the_loop(request: Request, analysis: Analysis) -> bool:
    """A loop over a few is as good if each has its own nodes, or if most inputs need it."""
    structure, candidates = request.graph.structure, analysis.candidates
    read = [at for at, cut in analysis.proved.cuts.items() if cut.paths is not None]
    if 2 * candidates.size(read) < candidates.size(candidates.leaves):
        return False
    if len(structure.roots) == 1:
        return True
    runs = sum(len(structure.below([root]).keys() - structure.leaves) for root in structure.roots)
    return runs > 1.5 * (len(structure.order) - len(structure.leaves))


def _out_of_turn(request: Request, objectives: Objectives, part: FastPart) -> list[int]:
    """Return the pushed inputs whose hooks or Functions may depend on running in a row's own pass.

    A push runs them apart from everything above the cut, so what they read there would be stale.
    """
    graph, cuts = request.graph, part.ownership.cuts
    pushed = [at for at, path in part.paths.items() if path == "pushed"]
    hooked = [at for at in pushed if stretch.is_hooked(request, at, cuts[at])]
    low = {node for cut in cuts.values() for node in cut.stretch}.union(graph.structure.leaves)
    if hooked and not graph.hooked <= low:
        return hooked
    foreign = graph.structure.foreign
    suspects = [at for at in pushed if at in hooked or not foreign.isdisjoint(cuts[at].stretch)]
    if not suspects or len(hooked) + len(foreign | graph.hooked - low) < 2:
        return []

    # Those that may only hear each other are put to the test, on the longest row.
    m, inputs = objectives.count, [request.inputs[at] for at in suspects]
    ours = Jacobian(m, inputs, dict(enumerate(part.rows[at] for at in suspects)))
    row = int(ours.squared_norms().nan_to_num().argmax())
    seeds = [
        (graph.structure.roots[at], seed[0]) for at, seed in objectives.row_seeds(row, row + 1)
    ]
    true = one_row(Passes(request, stretch.leaf_edges(part.ownership, suspects)), seeds)
    with torch.no_grad():
        rows = [part.rows[at][row : row + 1].dense()[0] for at in suspects]
    return [] if agree(rows, true) else suspects

"""The fast part of a Jacobian: each input's rows, handed on as soon as the pass has left it."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Literal

import torch
from torch import Tensor

from .._graph.hooks import HookActedError
from .._graph.labels import NOBODY, Labels, to_grid
from .._graph.objectives import Objectives
from .._graph.passes import Passes, Request, Visit
from .._graph.structure import Edge, Slot
from .._linalg.composite import SharedRows
from .._linalg.matrix import Jacobian
from .._linalg.memory import require_room
from .._linalg.mixes import mixed
from .._linalg.products import indices_on
from .._linalg.rows import DenseRows, Rows
from .._ownership.analysis import Analysis, Ownership
from .._ownership.measure import edges_of
from .._ownership.node_tests import any_failed, tests_for
from .._shared import torch_private as private
from . import weights
from .causes import TALKING_HOOKS, Cause
from .dense import agree, one_row, row_chunks, stack_chunks
from .shared import shared_part
from .site_rows import SiteReader

Path = Literal["factors", "rows", "pushed"]
Add = Callable[[int, Rows], object]
"""Is given an input's position and its rows. An input that it is not given has zeros."""

DENSE_REMEDY = (
    "`gradwright.jacobian.explain` says why these inputs need dense rows. Leave them out of "
    "`inputs`, or use fewer objectives."
)


class RefutedError(Exception):
    """A pass has shown that an ownership does not hold. The rows that it handed on are void."""


def _came_too_late(what: str) -> RuntimeError:
    return RuntimeError(
        f"{what} came to light when the graph had been freed, and it calls for another pass. Pass "
        "`retain_graph=True`, or install gradwright-engine, which sees hooks beforehand."
    )


class Stream:
    """One way to read rows at the sites. It can be run again while the graph is kept.

    Attributes:
        mix: `[m, k]`, if the objectives are that mix of k terms. `objectives` are then the terms.
        paths: After a run, by position, how each input was served.
        obstacles: After a run, why some inputs that have a cut were not served, or were slow.
        sharing: After a run, the inputs that a shared scalar depends on.
        needs_linearity: Whether the rows will be weighted on their way through the user's code.
        is_verified: Whether a run has ended, so that its ownership holds.
    """

    def __init__(
        self,
        request: Request,
        objectives: Objectives,
        analysis: Analysis,
        ownership: Ownership,
        chunk_size: int | None,
        mix: Tensor | None = None,
    ) -> None:
        self.request, self.objectives, self.mix = request, objectives, mix
        self.analysis, self.ownership, self._chunk_size = analysis, ownership, chunk_size
        self.structure = ownership.candidates.structure
        self.paths: dict[int, Path] = {}
        self.obstacles: dict[int, Cause] = {}
        self.sharing: set[int] = set()
        self.is_verified = False
        self.needs_linearity = mix is not None
        self._shared: tuple[Tensor, dict[int, Tensor]] | None = None
        self._other_cotangents: dict[int, list[tuple[int, Tensor]]] = {}
        self._rest: dict[int, Tensor] = {}
        self._other_rows: dict[int, Tensor] = {}

        graph, cuts = request.graph, ownership.cuts
        with graph.rooted_at(self.structure):
            weights.find_hooks(request, cuts)
            self._others = [
                leaf for leaf in ownership.owned_others if not graph.has_leaf_hooks(leaf)
            ]
            targets = [*ownership.site_edges, *((leaf, 0) for leaf in self._others)]
            self.passes = Passes(request, targets, ownership.shared)
        hooked = (at for at in cuts if private.tensor_hooks(request.inputs[at]))
        self._pushed = ownership.computed.union(
            filter(self._is_hooked, cuts) if graph.hooked else hooked
        )

    def _is_hooked(self, position: int) -> bool:
        return weights.is_hooked(self.request, position, self.ownership.cuts[position])

    def _has_user_code(self, position: int) -> bool:
        """Tell whether there is any between an input and its sites."""
        between = self.ownership.cuts[position].between
        return self._is_hooked(position) or not self.structure.foreign.isdisjoint(between)

    def runs_user_code(self) -> bool:
        return self.passes.runs_user_code() or any(map(self._has_user_code, self._pushed))

    def is_refuted_at_once(self) -> bool:
        """Tell whether it takes no pass to see that this way does not hold."""
        graph, sites = self.request.graph, self.ownership.sites
        if self.is_verified or self.ownership.evidence == "measured":
            return False
        # A site's own hooks may change what it sends to its weight.
        if hooked := graph.with_node_hooks(sites):
            graph.hooked |= hooked
            return True
        return self.needs_linearity and any(map(self._has_user_code, self._pushed))

    def late_inputs(self) -> set[int]:
        """Return the inputs whose rows are finished only after the pass."""
        ownership = self.ownership
        ends = ownership.sites.keys() - self.passes.running
        return {*self._pushed, *(at for node in ends for at in ownership.inputs_at[node])}

    def serves_others(self) -> bool:
        """Tell whether `other_gradients` has all that the request's `others` get."""
        return len(self._others) == len(self.request.others)

    def can_free(self) -> bool:
        """Tell whether a run can free the graph as it goes: nothing can call for another pass."""
        ownership, graph = self.ownership, self.request.graph
        if ownership.evidence != "proved" or self.runs_user_code():
            return False
        if not self.serves_others() or graph.retains_grads:
            return False
        if not graph.native and (len(ownership.groups) > 1 or ownership.shared):
            return False  # `_rest_by_rows` could not make up for a hook that comes to light.
        between = {node for at in self._pushed for node in ownership.cuts[at].between}
        # A push comes after the pass, and would recompute a checkpoint from state that has moved.
        slots = (slot for node in between for slot in private.saved_slots(graph.node(node)))
        recomputes = any(map(private.checkpoint_of, slots))
        return not recomputes and self.passes.running.isdisjoint(between)

    def run(self, add: Add, *, free: bool = False) -> None:
        """Hand `add` the rows of each input that has a cut.

        Raises:
            RefutedError: Never once the graph has been freed, nor after a run that has ended.
        """
        self.paths.clear()
        with self.request.graph.rooted_at(self.structure):
            try:
                self._run(add, free)
            except HookActedError:
                raise RefutedError from None
        self.is_verified = True

    def _run(self, add: Add, free: bool) -> None:
        graph, ownership, m = self.request.graph, self.ownership, self.objectives.count
        if self.is_refuted_at_once():
            raise RefutedError
        if ownership.shared and self._shared is None:
            self._shared = self._shared_part()

        reader, waiting = SiteReader(graph, ownership, m), ownership.site_counts.copy()
        self._other_cotangents = {leaf: [] for leaf in self._others}

        def finish(at: int) -> None:
            cut = ownership.cuts[at]
            rows = weights.rearranged(cut, reader.terms, self.request.inputs[at].shape, m)
            self._hand_on(add, at, rows, None)

        def visit(group: int, node: int, cotangents: dict[int, Tensor]) -> None:
            if node in self._other_cotangents:
                self._other_cotangents[node].append((group, cotangents[0]))
                return
            reader.read(node, ownership.sites[node], group, cotangents)
            for at in ownership.inputs_at[node] if group == len(ownership.groups) - 1 else ():
                waiting[at] -= 1
                if not waiting[at] and at not in self._pushed:
                    finish(at)

        try:
            for group in range(len(ownership.groups) if self.passes.targets else 0):
                is_last = group == len(ownership.groups) - 1
                self._sweep(self.passes, group, functools.partial(visit, group), free and is_last)
        except HookActedError as error:
            if not graph.is_freed:
                raise
            below = self.structure.below(error.in_flight)
            if not graph.hooked <= below.keys():  # A later hook may use what those have seen.
                raise _came_too_late("A hook that changes a gradient, after another,") from None
            self._rest = self._rest_by_rows(error.in_flight)
        for at in ownership.cuts:
            if at not in self.paths and at not in self._pushed:
                finish(at)
        self._push(add, reader, graph.is_freed)
        for at, cut in ownership.cuts.items() if reader.unreadable else ():
            if reasons := [reader.unreadable[s] for s in cut.slots if s in reader.unreadable]:
                self.obstacles[at] = Cause(reasons[0])

    def _sweep(self, passes: Passes, group: int, visit: Visit, free: bool = False) -> None:
        ownership, members = self.ownership, self.ownership.groups[group]
        seeds = [(self.structure.roots[at], s) for at, s in self.objectives.group_seeds(members)]
        if ownership.evidence == "measured" or self.is_verified:
            passes.sweep(seeds, visit, free=free)
            return
        wanted = passes.running.union(node for node, _ in passes.targets).__contains__
        proof, size = ownership.proofs[group], len(members.members)
        tests = proof.assumed and tests_for(
            self.structure, proof, wanted, size, self.needs_linearity or bool(ownership.shared)
        )
        passes.sweep(seeds, visit, tests or {}, free=free)
        if tests and any_failed(tests):
            raise RefutedError

    def _hand_on(self, add: Add, at: int, rows: Rows | None, path: Path | None) -> None:
        self.paths[at] = path or ("rows" if isinstance(rows, DenseRows) else "factors")
        if self._shared is not None and at in self._shared[1]:
            self.sharing.add(at)
            rows = SharedRows(rows, self._shared[0], self._shared[1][at])
        if rows is not None and self.mix is not None:
            rows = mixed(self.mix, rows)
        if (rest := self._rest.pop(at, None)) is not None:
            rows = DenseRows(rest if rows is None else rows.dense() + rest)
        if rows is not None:
            add(at, rows)

    def _shared_part(self) -> tuple[Tensor, dict[int, Tensor]]:
        """Read the shares by a pass that ends where the shared scalars are used."""
        ownership, graph = self.ownership, self.request.graph
        uses = {slot: units for each in ownership.shared.values() for slot, units in each.items()}
        sites, reader = ownership.by_node(uses), SiteReader(graph, ownership, self.objectives.count)
        if graph.with_node_hooks(sites):
            raise RefutedError
        slots = (item for of_node in sites.values() for item in of_node.items())
        passes = Passes(self.request, edges_of(slots), ownership.shared)

        def visit(group: int, node: int, cotangents: dict[int, Tensor]) -> None:
            reader.read(node, sites[node], group, cotangents)

        for group in range(len(ownership.groups)):
            self._sweep(passes, group, functools.partial(visit, group))
        if (found := shared_part(self.request, self.objectives, ownership, reader.terms)) is None:
            raise RefutedError
        return found

    def _push(self, add: Add, reader: SiteReader, is_freed: bool) -> None:
        """Serve the inputs that autograd has to carry the rows down to."""
        request, cuts, m = self.request, self.ownership.cuts, self.objectives.count
        # Inputs behind the same sites, such as both halves of a weight norm, share one push.
        pushes: dict[frozenset[Slot], list[int]] = {}
        for at in sorted(self._pushed):
            pushes.setdefault(frozenset(cuts[at].slots), []).append(at)
        uses = Counter(slot for slots in pushes for slot in slots)
        suspects: dict[int, Rows] = {}
        for slots, positions in pushes.items():
            inputs = [request.inputs[at] for at in positions]
            require_room(m, inputs, "The Jacobian behind a computed weight", DENSE_REMEDY)
            found = weights.pushed(
                request, self.objectives, self.ownership, positions, reader.terms, self._chunk_size
            )
            uses.subtract(slots)
            for slot in slots:
                if not uses[slot]:
                    reader.terms.pop(slot, None)
            for at, rows in zip(positions, map(DenseRows, found), strict=True):
                if self._has_user_code(at):
                    suspects[at] = rows
                else:
                    self._hand_on(add, at, rows, "pushed")
        if suspects and is_freed and (self.mix is not None or len(request.graph.hooked) > 1):
            raise _came_too_late("A hook on a computed weight")
        if suspects and self.mix is not None:
            raise RefutedError
        late = self._out_of_turn(suspects) if suspects and not is_freed else ()
        for at, block in suspects.items():
            if at in late:
                self.obstacles[at] = TALKING_HOOKS
            else:
                self._hand_on(add, at, block, "pushed")

    def _out_of_turn(self, suspects: Mapping[int, Rows]) -> Iterable[int]:
        """Return the pushed inputs whose hooks or Functions may need a row's own pass.

        A push runs them apart from everything above the cut, so what they read there is stale.
        """
        request, graph, cuts = self.request, self.request.graph, self.ownership.cuts
        hooked = list(filter(self._is_hooked, suspects))
        low = {node for cut in cuts.values() for node in cut.between}.union(self.structure.leaves)
        if hooked and not graph.hooked <= low:
            return hooked
        if len(hooked) + len(self.structure.foreign | graph.hooked - low) < 2:
            return ()

        # Those that may only hear each other are put to the test, on the longest row.
        objectives, inputs = self.objectives, [request.inputs[at] for at in suspects]
        blocks = dict(enumerate(suspects.values()))
        for place, at in enumerate(suspects):
            if self._shared is not None and at in self._shared[1]:
                blocks[place] = SharedRows(blocks[place], self._shared[0], self._shared[1][at])
        row = int(Jacobian(objectives.count, inputs, blocks).squared_norms().nan_to_num().argmax())
        seeds = [(self.structure.roots[at], s[0]) for at, s in objectives.row_seeds(row, row + 1)]
        true = one_row(Passes(request, weights.leaf_edges(self.ownership, suspects)), seeds)
        ours = [block[row : row + 1].dense()[0] for block in blocks.values()]
        return () if agree(ours, true) else suspects

    def _rest_by_rows(self, in_flight: Mapping[Edge, Tensor]) -> dict[int, Tensor]:
        """Go on from where a hook has stopped a pass that was freeing the graph.

        The gradients that were on their way have owners. So each objective's own pass can begin
        there, from its parts of them.
        """
        request, (proof,), mix = self.request, self.ownership.proofs, self.mix
        m = self.objectives.count if mix is None else len(mix)
        below, leaves = self.structure.below(in_flight), self.ownership.candidates.leaves
        positions = [at for at, leaf in leaves.items() if leaf in below]
        others = [leaf for leaf in self._others if leaf in below]
        inputs = [*(request.inputs[at] for at in positions), *map(request.graph.leaf, others)]
        require_room(m, inputs, "The part of the Jacobian below a hook", DENSE_REMEDY)
        grids = {}
        for (node, output), gradient in in_flight.items():
            labels = proof.arrived.get(node, {}).get(output)
            labels = labels if isinstance(labels, Labels) else Labels(1, range(NOBODY, 0))
            grids[node, output] = to_grid(labels, gradient.shape).to(gradient.device)

        def seeds(row: int, _: int) -> list[tuple[Edge, Tensor]]:
            parts = []
            for edge, gradient in in_flight.items():
                grid, whole = grids[edge], gradient.to_dense()
                if mix is None:
                    parts.append((edge, whole.where(grid == row, 0)[None]))
                else:
                    shares = mix[row].to(whole.device)[grid].where(grid != NOBODY, 0)
                    parts.append(
                        (edge, (whole * shares).to(whole.dtype).where(shares != 0, 0)[None])
                    )
            return parts

        ends = [*weights.leaf_edges(self.ownership, positions), *((leaf, 0) for leaf in others)]
        found = stack_chunks(row_chunks(Passes(request, ends), seeds, m, 1), m, inputs)
        self._other_rows = dict(zip(others, found[len(positions) :], strict=True))
        return dict(zip(positions, found, strict=False))

    def other_gradients(self, row_weights: Tensor) -> dict[int, Tensor | None]:
        """Return by node the weighted gradients of those `others` that a run has collected."""
        found = {}
        for leaf, cotangents in self._other_cotangents.items():
            parts = (
                self.weighted(group, (leaf, 0), each, row_weights) for group, each in cotangents
            )
            terms = [part for part in parts if part is not None]
            if (rows := self._other_rows.get(leaf)) is not None:
                terms.append(DenseRows(rows).combine(row_weights))
            found[leaf] = sum(terms[1:], terms[0]) if terms else None
        return found

    def weighted(self, group: int, edge: Edge, cotangent: Tensor, weights: Tensor) -> Tensor | None:
        """Weight each element of a group's cotangent as its owner is; None if it has no owners."""
        labels = self.ownership.proofs[group].arrived.get(edge[0], {}).get(edge[1])
        if not isinstance(labels, Labels):
            return None
        weights = weights if self.mix is None else weights.to(self.mix) @ self.mix
        members = torch.as_tensor(self.ownership.groups[group].members, device="cpu")
        owners = indices_on(weights.device, members[to_grid(labels, cotangent.shape)])
        return cotangent * weights[owners].to(cotangent.device, cotangent.real.dtype)

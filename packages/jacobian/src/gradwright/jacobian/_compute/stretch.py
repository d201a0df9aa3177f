"""From the rows at a parameter's sites to the parameter's own rows."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from .. import _torch_private as private
from .._graph.graph import Edge, Graph, Slot
from .._graph.hooks import has_node_hooks, with_tensor_hooks
from .._linalg.outer import Outer
from .._linalg.rows import Rows, add_uses
from .._ownership.arrangement import Arrangement
from .._ownership.cuts import Candidates, Cut
from .._ownership.survey import Survey
from .dense import batch_size, row_chunks, stack_chunks

# Padding every objective to the one with most units may take this many elements, or this multiple
# of the cotangent, whichever is more.
_PADDING_ELEMENTS, _PADDING_FACTOR = 2**24, 8

_RESHAPES = {f"{name}Backward0" for name in ("View", "UnsafeView", "ReshapeAlias", "Unsqueeze")}
_RESHAPES |= {f"SqueezeBackward{overload}" for overload in range(3)}
_COPIES = {"CloneBackward0", "AliasBackward0", "ToCopyBackward0", "ExpandBackward0"}
_PERMUTES = {"TBackward0", "TransposeBackward0", "PermuteBackward0"}


class Move(NamedTuple):
    """The backward of a node that only rearranges: a permutation, if any, then a reshape."""

    dims: Sequence[int] | None
    shape: tuple[int, ...]


class SiteReader:
    """Applies the site rules to the cotangents of a survey."""

    def __init__(self, candidates: Candidates, survey: Survey, m: int) -> None:
        self._candidates, self._survey, self._m = candidates, survey, m
        self._graph = candidates.graph
        self._moves: dict[Node, Move] = {}
        self._uses: dict[Slot, Tensor | Outer | None] = {}
        self._obstacles: dict[Slot, str] = {}

    def read_ahead(self) -> None:
        """Apply the rule of every slot in a cut, and let go of each cotangent when done with it."""
        slots: dict[Node, dict[Slot, None]] = {}
        for cut in self._survey.cuts.values():
            for slot in cut.slots:
                slots.setdefault(slot[0], {})[slot] = None
        with private.one_recomputation():
            for node, of_node in slots.items():
                for slot in of_node:
                    try:
                        self._uses[slot] = self._read(slot)
                    except private.UnreadableNodeError as error:
                        self._obstacles[slot] = str(error)
                self._survey.cotangents.pop(node, None)
        self._survey.cotangents.clear()

    def obstacle(self, cut: Cut) -> str | None:
        """Say why one of the cut's sites could not be read, if so."""
        return next((self._obstacles[slot] for slot in cut.slots if slot in self._obstacles), None)

    def find_rearrangements(self, inputs: Sequence[Tensor]) -> set[int]:
        """Return the inputs whose stretch only rearranges and casts, with no hook on the way."""
        graph, cuts = self._graph, self._survey.cuts
        levels: dict[int, dict[Node, torch.device]] = {}
        plain = set()
        for at, cut in cuts.items():
            moves = {node: _move(graph, node) for node in cut.stretch}
            if private.has_tensor_hooks(inputs[at]) or not all(moves.values()):
                continue
            plain.add(at)
            height = {self._candidates.leaves[at]: 0}
            for node, move in moves.items():
                assert move is not None
                self._moves[node] = move
                height[node] = height[graph.children(node)[0]] + 1
                levels.setdefault(height[node], {})[node] = inputs[at].device
        hooked = set().union(*(with_tensor_hooks(graph, nodes) for nodes in levels.values()))
        return {at for at in plain if hooked.isdisjoint(cuts[at].stretch)}

    def rearranged(self, cut: Cut) -> Rows | None:
        """Return the rows of a parameter that `find_rearrangements` listed; None for zeros."""
        uses: list[Tensor | Outer] = []
        for slot in cut.slots:
            if (use := self._uses[slot]) is not None:
                node = self._graph.edge_in(slot)[0]
                while node in self._moves:
                    use = _moved(use, self._moves[node])
                    node = self._graph.children(node)[0]
                uses.append(use)
        return add_uses(uses) if uses else None

    def pushed(
        self, slots: list[Slot], inputs: Sequence[Tensor], batch: int | None
    ) -> list[Tensor]:
        """Form the rows at `slots`, and let autograd carry them down to `inputs`."""
        graph = self._graph
        uses: dict[Edge, list[Tensor | Outer]] = {}
        for slot in slots:
            if (use := self._uses[slot]) is not None:
                uses.setdefault(graph.edge_in(slot), []).append(use)
        if not uses:
            return [tensor.new_zeros(self._m, *tensor.shape) for tensor in inputs]
        rows = {edge: add_uses(found) for edge, found in uses.items()}

        def seeds(start: int, stop: int) -> list[tuple[Edge, Tensor]]:
            # Copied, because a hook may work in place, and a rule may have returned a view.
            return [
                (
                    edge,
                    block[start:stop].dense().to(graph.outputs(edge[0])[edge[1]].dtype, copy=True),
                )
                for edge, block in rows.items()
            ]

        chunks = row_chunks(seeds, self._m, inputs, batch_size(graph, inputs, rows, batch))
        return stack_chunks(chunks, self._m, inputs)

    def _read(self, slot: Slot) -> Tensor | Outer | None:
        """Return the rows of the tensor in `slot`, or None if no objective reaches it."""
        site, use, units = self._candidates.slots[slot]
        cotangents = self._survey.cotangents.get(slot[0], {})
        owners = {at: own for at, own in self._survey.owners[slot].items() if at in cotangents}
        if not owners:
            return None
        name = self._graph.names[slot[0]]
        groups = [(self._survey.groups[at].members, found) for at, found in owners.items()]
        arrange = Arrangement(units, groups, self._m)
        tensors = [cotangents[at] for at in owners]
        padded = self._m * arrange.terms * (tensors[0].numel() // units.number)
        if padded > max(_PADDING_ELEMENTS, _PADDING_FACTOR * len(tensors) * tensors[0].numel()):
            raise private.UnreadableNodeError(f"a few objectives own most units at {name}")

        rows = use.rows(arrange.cotangent(tensors), arrange)
        shape = (len(rows.right), *rows.shape) if isinstance(rows, Outer) else tuple(rows.shape)
        if shape != (expected := (self._m, *site.input_shape(slot[1]))):
            raise RuntimeError(
                f"The site rule for {name} returned rows of shape {shape} for input {slot[1]}; "
                f"expected {expected}, one row for each objective."
            )
        return rows


def _move(graph: Graph, node: Node) -> Move | None:
    name = graph.names[node]
    if name not in _RESHAPES and name not in _COPIES and name not in _PERMUTES:
        return None
    try:
        (after,), edge = graph.outputs(node), graph.edge_in((node, 0))
        before = graph.outputs(edge[0])[edge[1]]
        ndim = len(before.shape)
        dims = None
        if name == "TBackward0":
            dims = list(range(ndim))[::-1]
        elif name == "TransposeBackward0" and ndim:
            dims = list(range(ndim))
            first, second = private.saved(node, "dim0"), private.saved(node, "dim1")
            dims[first], dims[second] = dims[second], dims[first]
        elif name == "PermuteBackward0":
            forward = [dim % ndim for dim in private.saved(node, "dims")]
            dims = [forward.index(dim) for dim in range(ndim)]
    except private.UnreadableNodeError:
        return None
    same_elements = torch.Size(after.shape).numel() == torch.Size(before.shape).numel()
    if not same_elements or not before.dtype.is_floating_point or has_node_hooks(node):
        return None
    return Move(dims, before.shape)


def _moved(use: Tensor | Outer, move: Move) -> Tensor | Outer:
    if isinstance(use, Outer):
        return (use if move.dims is None else use.permute(move.dims)).reshape(move.shape)
    if move.dims is not None:
        use = use.permute(0, *(dim + 1 for dim in move.dims))
    return use.reshape(len(use), *move.shape)

"""Testing a node that is not in the table of ops, alone, while a pass is at it.

The node is given the real cotangent with some owners' parts zeroed. What it returns must be exactly
zero outside the other owners' parts, and the parts must add up to what it returns for the whole.
That exposes a backward that mixes samples, gates on the whole batch or makes something of zeros.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from .._graph.hooks import Gradients
from .._graph.labels import Labels, to_grid
from .._graph.structure import Structure
from .._linalg.precision import at_least_float32
from .._linalg.products import any_true
from .._shared import torch_private as private
from .proof import Proof


@functools.lru_cache(maxsize=32)
def masks_for(size: int) -> Tensor:
    """Return the fewest masks `[n, size]` such that for any i and j, one keeps i and drops j.

    Each objective is kept by another half of the masks, so 8 objectives take 5 and 252 take 10.
    """
    count = next(n for n in itertools.count(1) if math.comb(n, n // 2) >= size)
    masks = torch.zeros(count, size, dtype=torch.bool, device="cpu")
    halves = itertools.islice(itertools.combinations(range(count), count // 2), size)
    places = torch.tensor(list(halves), dtype=torch.long, device="cpu")
    return masks.scatter_(0, places.T, True) if size > 1 else torch.cat([~masks, masks])


class NodeTest:
    """The test of one node in one pass.

    Attributes:
        failures: True for each way in which it has failed. They are on the node's device, so that
            the host need not wait for each node.
    """

    def __init__(
        self,
        structure: Structure,
        node: int,
        outputs: Mapping[int, Labels],
        slots: Mapping[int, Labels],
        size: int,
        linear: bool,
    ) -> None:
        """`linear` says that the node must also scale as its cotangent does."""
        self._outputs, self._slots, self._size, self._linear = outputs, slots, size, linear
        self._shapes = {slot: structure.shape(structure.edge_in((node, slot))) for slot in slots}
        self._sums: dict[int, Tensor] = {}
        self._count = 0
        self.failures: list[Tensor] = []

    def before(self, cotangents: Gradients, apply: Callable[[Gradients], Gradients]) -> None:
        try:
            self._apply_to_parts(cotangents, apply)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # If the error is the user's to see, the real call raises it too.
            self.failures.append(torch.tensor(True, device="cpu"))

    def _apply_to_parts(
        self, cotangents: Gradients, apply: Callable[[Gradients], Gradients]
    ) -> None:
        # Only the objectives that have a part here need telling apart. Nobody's parts are dropped.
        tables = [_table(labels) for labels in self._outputs.values()]
        present = torch.cat(tables).unique()
        present = present[present >= 0]
        kept = masks_for(max(1, len(present)))
        masks = torch.zeros(len(kept), self._size + 1, dtype=torch.bool, device="cpu")
        masks[:, present] = kept[:, : len(present)]
        self._count = int(kept[:, 0].sum()) + self._linear

        def masks_like(labels: Labels | None, like: Tensor) -> Tensor:
            grid = to_grid(labels, like.shape) if labels else present.new_tensor(-1)
            return masks[:, grid].to(like.device, non_blocking=True)

        given = {at: g for at, g in enumerate(cotangents) if g is not None}
        ours = {at: masks_like(self._outputs.get(at), g) for at, g in given.items()}
        theirs: dict[int, Tensor] = {}
        for turn in range(len(masks)):
            parts = {at: g.where(ours[at][turn], 0) for at, g in given.items()}
            for slot, part in self._results(apply, parts, len(cotangents)).items():
                if slot not in theirs:
                    theirs[slot] = masks_like(self._slots[slot], part)
                self.failures.append(part.masked_fill(theirs[slot][turn], 0).abs().max() != 0)
                self._add(slot, part, 1)
        if self._linear:
            parts = {at: g / -8 for at, g in given.items()}
            for slot, part in self._results(apply, parts, len(cotangents)).items():
                self._add(slot, part, -8)

    def _results(
        self, apply: Callable[[Gradients], Gradients], parts: Mapping[int, Tensor], count: int
    ) -> dict[int, Tensor]:
        found = apply(tuple(map(parts.get, range(count))))
        return {
            slot: part.to_dense().sum_to_size(shape)
            for slot, shape in self._shapes.items()
            if (part := found[slot]) is not None and not private.is_zero_tensor(part)
        }

    def _add(self, slot: int, part: Tensor, factor: int) -> None:
        if slot in self._sums:
            self._sums[slot].add_(part, alpha=factor)
        else:
            self._sums[slot] = part.to(at_least_float32(part.dtype)) * factor

    def after(self, gradients: Gradients) -> None:
        for slot in self._slots:
            whole, total = gradients[slot], self._sums.pop(slot, None)
            if whole is None or total is None:
                self.failures += [x.to_dense().any() for x in (whole, total) if x is not None]
                continue
            # Additions in another order round differently, as those of atomics do.
            info = torch.finfo(whole.dtype)
            tolerance = 4 * info.eps if info.bits <= 16 else info.eps**0.5
            whole = whole.to_dense().to(total).nan_to_num(0, 0, 0)
            error = total.div_(self._count).nan_to_num_(0, 0, 0).sub_(whole).abs().max()
            self.failures.append(error > tolerance * whole.abs().max() + 8 * info.tiny)


def _table(labels: Labels) -> Tensor:
    return Labels(1, labels.table).first(labels.entries)


def tests_for(
    structure: Structure, proof: Proof, wanted: Callable[[int], bool], size: int, linear: bool
) -> dict[int, NodeTest]:
    """Return a test for each node that `proof` has trusted, as far as it leads to `wanted` ones."""
    tests = {}
    for node, assumed in proof.assumed.items():
        slots = {
            slot: labels
            for slot, labels in assumed.items()
            if isinstance(labels, Labels) and wanted(structure.edge_in((node, slot))[0])
        }
        outputs = {at: v for at, v in proof.arrived[node].items() if isinstance(v, Labels)}
        if slots and len(outputs) == len(proof.arrived[node]):
            tests[node] = NodeTest(structure, node, outputs, slots, size, linear)
    return tests


def any_failed(tests: Mapping[int, NodeTest]) -> bool:
    failures = [failure for test in tests.values() for failure in test.failures]
    return any_true(failures)

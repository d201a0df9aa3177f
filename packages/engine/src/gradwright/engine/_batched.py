"""Many rows of a Jacobian in one pass under vmap. Only an optimisation: the loop gives the same."""

from collections.abc import Callable, Sequence, Set

import torch
from torch import Tensor

from ._backend import PlanRunner
from ._shared.torch_private import in_transform, is_zero_tensor

Kind = tuple[torch.Size, torch.dtype, torch.device]

# No gradient inside a batched pass has more elements than this.
_MOST_ELEMENTS = 2**25
# With fewer rows in a pass, entering vmap costs more than it saves.
_FEWEST_ROWS = 3
# Given a batch of cotangents, these nodes return wrong values without an error.
_WRONG_UNDER_VMAP = ("CdistBackward0",)


def _rows(runner: PlanRunner, output: int, kind: Kind, rows: range) -> dict[int, Tensor]:
    """Those rows of one output's Jacobian, by the number of each input that it depends on."""
    shape, dtype, device = kind
    one_hots = torch.zeros(len(rows), shape.numel(), dtype=dtype, device=device)
    one_hots.diagonal(rows.start).fill_(1)
    used: list[int] = []

    def pull_back(one_hot: Tensor) -> tuple[Tensor, ...]:
        gradients = {i: g for i, g in enumerate(runner.vjp_of(output, one_hot)) if g is not None}
        used.extend(gradients)
        return one_hot, *gradients.values()  # vmap wants at least one result.

    _, *found = torch.vmap(pull_back)(one_hots.view(len(rows), *shape))
    return dict(zip(used, found, strict=True))


def batched_jacobian(
    runner: PlanRunner, outputs: Sequence[Kind], input_count: int, ops: Callable[[], Set[str]]
) -> list[Tensor | None] | None:
    """What `runner.jacobian()` returns, or None if the graph does not allow batching.

    `ops()` gives the names of the graph's nodes.
    """
    counts = [shape.numel() for shape, _, _ in outputs]
    total = sum(counts)
    if total < _FEWEST_ROWS * len(counts) or in_transform():
        return None
    if (width := runner.elements_per_row()) is None or width * _FEWEST_ROWS > _MOST_ELEMENTS:
        return None
    if not ops().isdisjoint(_WRONG_UNDER_VMAP):
        return None
    step = _MOST_ELEMENTS // max(width, 1)

    jacobians: dict[int, Tensor] = {}
    taken: set[int] = set()
    at = 0
    for output, count in enumerate(counts):
        for start in range(0, count, step):
            rows = range(start, min(start + step, count))
            try:
                blocks = _rows(runner, output, outputs[output], rows)
            except RuntimeError:  # The loop raises any error that is not about batching.
                return None
            for i, block in blocks.items():
                if len(rows) == total and _can_hand_over(block, taken):
                    jacobians[i] = block.detach()
                    continue
                if i not in jacobians:
                    jacobians[i] = block.new_zeros(total, *block.shape[1:])
                jacobians[i][at : at + len(rows)] = block.detach()
            at += len(rows)
    return [jacobians.get(i) for i in range(input_count)]


def _can_hand_over(block: Tensor, taken: set[int]) -> bool:
    """Whether `block` is plain memory at an address not yet `taken`, which it then takes."""
    if is_zero_tensor(block) or block.is_conj() or block.is_neg() or not block.is_contiguous():
        return False
    address = block.untyped_storage().data_ptr()
    is_free = address not in taken
    taken.add(address)
    return is_free

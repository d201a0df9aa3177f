"""Carry jets through a recorded graph, from the points to a result."""

import heapq
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from graphlib import TopologicalSorter
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from ..._gradients.absolute import ABS
from ..._gradients.passes import Pullback
from ..._shared import torch_private as private
from ..._shared.graph import Edge, edge_of, is_custom, op_name
from ..._shared.undo import Undo
from . import rules as rules
from .general import general_rule
from .jet import Jet, NotCoveredError
from .plain import PLAIN
from .step import RULES, Step

_op_name = lru_cache(maxsize=1024)(op_name)


def _in_order(operands: Mapping[Node, Sequence[Any]]) -> Iterator[Node]:
    """The nodes as `f` made them. Their numbers alone do not tell if it used threads."""
    sorter = TopologicalSorter(
        {node: [e[0] for e in edges if e and e[0] in operands] for node, edges in operands.items()}
    )
    sorter.prepare()
    ready: list[tuple[int, int, Node]] = []
    while sorter.is_active():
        for node in sorter.get_ready():
            heapq.heappush(ready, (private.sequence_number(node), id(node), node))
        yield (node := heapq.heappop(ready)[2])
        sorter.done(node)


class Carrier:
    """The ops between some tensors and a result, which can be run on jets any number of times.

    Attributes:
        pull_back: Backward passes through the same ops.
    """

    def __init__(self, result: Tensor, starts: Sequence[Tensor]) -> None:
        self._result, self._starts = edge_of(result), list(filter(None, map(edge_of, starts)))
        self._y, self._start_nodes = result, {node for node, _ in self._starts}
        self.pull_back = Pullback([result], starts, boundary=self._start_nodes)
        self._operands: dict[Node, list[Any]] = {
            node: [edge if slot in slots else None for slot, edge in enumerate(node.next_functions)]
            for node, slots in self.pull_back.on_path.items()
        }
        if not self._operands and self._result not in self._starts:
            raise NotCoveredError  # A backward pass says why the result is cut off.
        self._order = list(_in_order(self._operands))
        self._uses = Counter(edge for edges in self._operands.values() for edge in edges if edge)
        self._uses[self._result] += 1
        checkpoints = private.one_recomputation()

        @cache
        def read(node: Node, name: str) -> Any:
            with private.recomputing_under(checkpoints):
                return private.saved(node, name)

        self._read = read

    def __call__(self, starts: Sequence[Jet]) -> Jet | None:
        """The jet of the result; None if it is constant.

        Raises:
            NotCoveredError: If an op cannot be differentiated by itself.
        """
        jets: dict[Edge | None, Jet] = dict(zip(self._starts, starts, strict=True))
        uses = self._uses.copy()
        for node in self._order:
            edges = self._operands[node]
            operands = [jets.get(edge) for edge in edges]
            for edge in filter(None, edges):
                uses[edge] -= 1
                if not uses[edge]:
                    jets.pop(edge, None)
            if any(operands):
                jets.update(self._through(Step(node, operands, self._read, self._uses)))
        return jets.get(self._result)

    def _through(self, step: Step) -> Iterator[tuple[Edge, Jet]]:
        if any(result.is_nested_tensor for result in step.results):
            raise NotCoveredError
        if not any(map(step.is_wanted, range(len(step.results)))):
            return
        if step.node.name() == ABS and _crosses_zero(step):
            raise NotCoveredError  # The curvature there depends on the ops that follow.
        found = self._apply_rule(step)
        for index, jet in enumerate(found if isinstance(found, list) else [found]):
            if jet is not None and step.is_wanted(index):
                like = step.results[index]
                yield (step.node, index), jet.fitted(like.shape, like.dtype, like.device)

    def _apply_rule(self, step: Step) -> Jet | list[Jet | None] | None:
        op = None if is_custom(step.node) else _op_name(step.node.name())
        with suppress(NotCoveredError):
            if op in RULES:
                return RULES[op](step)
            if op in PLAIN and not any(map(step.is_wanted, range(1, len(step.results)))):
                return _written_out(step, *PLAIN[op])
        try:
            with Undo() as undo:
                return general_rule(step, self._start_nodes, self._y, undo)
        except (
            RuntimeError
        ) as error:  # Passes through all of `f` ask less of an op, or say why not.
            raise NotCoveredError from error


def _crosses_zero(step: Step) -> bool:
    """Whether the operand is 0 at an element where it has a slope."""
    zeros = step.saved("self") == 0
    if zeros.is_meta or not private.anywhere(zeros):
        return False
    return private.anywhere(zeros & (step.jet.slopes != 0))


def _written_out(step: Step, formula: Any, names: str) -> Jet | None:
    operands = list(map(step.saved, names.split()))
    moving = {slot: jet for slot, jet in enumerate(step.jets) if jet is not None}
    if max(moving) >= len(operands):
        raise NotCoveredError
    with torch.enable_grad():
        operands = [u.view_as(u) if slot in moving else u for slot, u in enumerate(operands)]
        result = formula(step, *operands)
    return Carrier(result, [operands[slot] for slot in moving])(list(moving.values()))

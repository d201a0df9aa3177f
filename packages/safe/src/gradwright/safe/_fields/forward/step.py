"""What a rule sees of one op: its node, the jets of its operands, and the values that it saved."""

from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from ..._shared import torch_private as private
from ..._shared.graph import Edge
from .jet import Jet, NotCoveredError


class Step:
    """One node of the graph of `f`.

    Attributes:
        jets: One for each edge of the node; None where the operand is constant.
        results: The `shape`, `dtype` and `device` of each result.
    """

    def __init__(
        self,
        node: Node,
        jets: list[Jet | None],
        read: Callable[[Node, str], Any],
        used: Container[Edge],
    ) -> None:
        self.node, self.jets, self._read, self._used = node, jets, read, used
        self.results = private.results_of(node)

    def is_wanted(self, index: int) -> bool:
        """Whether this result has elements, and leads to the result of `f`."""
        return (self.node, index) in self._used and 0 not in self.results[index].shape

    @property
    def jet(self) -> Jet:
        """The jet of the first operand, which must be the only one with a jet."""
        if self.jets[0] is None or any(jet is not None for jet in self.jets[1:]):
            raise NotCoveredError
        return self.jets[0]

    @property
    def shape(self) -> list[int]:
        return list(self.results[0].shape)

    def saved(self, *names: str, **default: Any) -> Any:
        """What the node saved under the first of `names` that it has. Tensors have their graph."""
        for name in names:
            with suppress(private.UnreadableNodeError):
                value = self._read(self.node, name)
                if isinstance(value, Tensor) and value.layout != torch.strided:
                    raise NotCoveredError
                return value
        if not default:
            raise NotCoveredError
        return default["default"]

    def dim(self, name: str = "dim", ndim: int | None = None) -> int:
        """A saved dim, counted from the end, so that it also holds for slopes."""
        return from_end([self.saved(name)], self.jet.ndim if ndim is None else ndim)[0]

    def dims(self) -> list[int]:
        """The dims that the op works along, counted from the end; all, if it names none."""
        dims = self.saved("dim", "dims", default=None)
        dims = [dims] if isinstance(dims, int) else dims
        return from_end(dims or range(self.jet.ndim), self.jet.ndim)


def from_end(dims: Sequence[int], ndim: int) -> list[int]:
    if ndim == 0:
        raise NotCoveredError
    return [dim % ndim - ndim for dim in dims]


# A rule returns a jet for the first result, or one for each. None stands for a constant.
Rule = Callable[[Step], Jet | list[Jet | None] | None]
RULES: dict[str, Rule] = {}


def rule(names: str) -> Callable[[Rule], Rule]:
    """Register a rule for ops, named as `op_name` names their nodes."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register

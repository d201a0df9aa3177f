"""The table of ops: all that is known of a kind of node stands in its one entry."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from .._linalg.outer import Outer
from .graph import Graph
from .site import Link, Site

Arrange = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Use:
    """How one input's gradient is a sum over *units*, such as samples or tokens.

    Attributes:
        dims: The dimensions of the cotangent that number the units, in rising order.
        rows: `rows(cotangent, arrange)` returns the input's rows, `[m, *input.shape]` or an
            `Outer`. `cotangent` is `[m, T, *other dimensions]`: each objective's T units, padded
            with zeros. `arrange` brings another tensor with the same units in `dims` into that
            form. Both are at least float32, and neither may be written to. It may be called
            several times, for some of the objectives each; m is then their number.
        view: A shape to give the cotangent before `dims` is applied.
        other_outputs: For a node of several outputs, the dimensions that number the same units in
            each but the first. `derive` is then required.
        derive: Given the cotangent of each output that has one, by position, returns the tensor
            that is arranged for `rows`. It has the units in `dims`, and keeps them apart.
        blocks: Returns a number of blocks G, and on the CPU the block of each unit, or G for
            none. Arranged tensors are then `[m, T, G, *other dimensions]`.
        stacked: Whether the first of `dims` is 0 and numbers such blocks, as it does the experts of
            a batched product.
        narrow: Whether `rows` takes tensors of half precision as they are, since it only makes
            factors of them.
        factor_size: If `rows` returns an `Outer`, the elements of its factors for all units. It
            tells how much a step has to keep.
    """

    dims: Sequence[int]
    rows: Callable[[Tensor, Arrange], Tensor | Outer]
    view: Sequence[int] | None = None
    other_outputs: Mapping[int, Sequence[int]] | None = field(default=None, kw_only=True)
    derive: Callable[[Mapping[int, Tensor]], Tensor] | None = field(default=None, kw_only=True)
    blocks: Callable[[], tuple[int, Tensor]] | None = field(default=None, kw_only=True)
    stacked: bool = field(default=False, kw_only=True)
    narrow: bool = field(default=False, kw_only=True)
    factor_size: int | None = field(default=None, kw_only=True)


Rule = Callable[[Site, int], Use | None]
"""Given a node and one of its slots, says how to get that input's rows; None if it cannot."""

Passage = Callable[[Link], Sequence[int | None]]
"""Gives for each dimension of the output the dimension of the input that it is, or None.

Dimension d passes to e if index i along e of the input's gradient depends on index i along d of the
cotangent, and on no other index. Only dimensions of equal size count.
"""

Route = Callable[[Link, Tensor], Tensor | None]
"""Turns the grid of labels at the output into that at the input; None if it has nothing to add."""


@dataclass(frozen=True)
class Op:
    """What is known of one kind of node.

    Attributes:
        passage: How it keeps samples apart.
        route: Where samples go if they lie along a dimension that does not pass.
        window: For a slice, the dimension of the input and the positions in it that are taken.
        moves: How it rearranges one input, if that is all that it does. The rows of a weight stay
            in factors through such a node. A reshape needs no passage.
        rule: How to get the rows of its inputs.
        routes_if: Tells from the structure alone whether `route` can be of any use.
        reads_data: Whether `route` reads indices or masks, which change from step to step.
        mixes: Whether it surely mixes the dimensions that do not pass. A matrix product does not,
            since zeros in the data may keep samples apart, and so measuring is worth a try.
        every_output: Whether `passage` and `route` hold for the outputs after the first.
        identity: Whether it hands output k's cotangent to slot k, if the Function is torch's own.
        declared: Whether `passage` is a user's, and may depend on what the cache cannot see.
    """

    passage: Passage | None = None
    route: Route | None = None
    window: Callable[[Link], tuple[int, range]] | None = None
    moves: Literal["reshape", "copy", "permute", "slice"] | None = None
    rule: Rule | None = None
    routes_if: Callable[[Link], bool] | None = None
    reads_data: bool = False
    mixes: bool = False
    every_output: bool = False
    identity: bool = False
    declared: bool = False


UNKNOWN = Op()


class Table:
    """The entries by node name.

    Attributes:
        version: Changes with every entry, and so retires what was worked out before.
    """

    def __init__(self) -> None:
        self.entries: dict[str, Op] = {}
        self.version = object()

    def __getitem__(self, name: str) -> Op:
        return self.entries.get(name, UNKNOWN)

    def add(self, names: str, op: Op) -> None:
        """Enter `op` for each of the node names that `names` holds, separated by white space."""
        self.update(dict.fromkeys(names.split(), op))

    def update(self, entries: Mapping[str, Op]) -> None:
        self.entries.update(entries)
        self.version = object()


OPS = Table()
_SELECTIONS = ("CatBackward0", "StackBackward0", "IndexBackward0", "IndexSelectBackward0")


def is_weight(site: Site, slot: int) -> bool:
    """Tell whether the input in `slot` is a leaf, or only rearranges one."""
    structure = site._structure
    node = structure.edge_in((site._number, slot))[0]
    while OPS[structure.names[node]].moves:
        node = structure.edge_in((node, 0))[0]
    return not structure.inputs[node]


def only_holds_values_of(graph: Graph, tensor: Tensor) -> bool:
    """Tell whether `tensor` is a slice, cast or concatenation of tensors that `graph` uses.

    The objectives then depend on its values, but not through it.
    """
    pending = [get_gradient_edge(tensor).node]
    for node in pending:
        if not (OPS[node.name()].moves or node.name() in _SELECTIONS):
            continue
        for below, output in node.next_functions:
            if below is not None and (graph.number_of(below), output) in graph.structure.used:
                return True
            if below is not None and below not in pending:
                pending.append(below)
    return False

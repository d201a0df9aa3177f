"""What a site rule is given, what it returns, and the table of rules."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor
from torch.autograd.graph import Node

from .. import _torch_private as private
from .._graph.graph import Graph, is_plain
from .._linalg.outer import Outer

Arrange = Callable[[Tensor], Tensor]


class Site:
    """A node of the autograd graph, as a rule sees it.

    Attributes:
        node: The node. For a `torch.autograd.Function` this is its `ctx`.
        shape: The shape of the operation's output.
    """

    def __init__(self, graph: Graph, node: Node) -> None:
        self.node = node
        self.shape = graph.outputs(node)[0].shape
        self._graph = graph
        self._saved: dict[str, Any] = {}

    def input_shape(self, slot: int) -> tuple[int, ...]:
        """Return the shape of an input that needs a gradient."""
        if slot >= len(self._graph.inputs[self.node]) or not self._graph.inputs[self.node][slot]:
            raise private.UnreadableNodeError(f"{self.node.name()} has no edge in slot {slot}")
        return self._graph.shape(self._graph.edge_in((self.node, slot)))

    def saved(self, name: str) -> Any:
        """Return what the node saved: `"mat1"` for `_saved_mat1`, `"tensors"` for a Function.

        Read tensors only inside `Use.rows`, since under checkpointing that recomputes them.
        """
        if name not in self._saved:  # a checkpointed tensor can be unpacked only once
            node: Any = self.node
            value = node.saved_tensors if name == "tensors" else private.saved(node, name)
            for item in value if isinstance(value, tuple) else (value,):
                if isinstance(item, Tensor) and not is_plain(item):
                    raise private.UnreadableNodeError(
                        f"{self.node.name()} saved a sparse, complex or subclassed tensor"
                    )
            self._saved[name] = value
        return self._saved[name]


@dataclass(frozen=True)
class Use:
    """How one input's gradient is a sum over *units*, such as samples or tokens.

    Attributes:
        dims: The dimensions of the cotangent that number the units, in rising order.
        rows: `rows(cotangent, arrange)` returns the input's rows, `[m, *input.shape]` or an
            `Outer`. `cotangent` is `[m, T, *other dimensions]`: each objective's T units, padded
            with zeros. `arrange` brings another tensor with the same units in `dims` into that
            form. Both are at least float32, and neither may be written to.
        view: A shape to give the cotangent before `dims` is applied.
    """

    dims: Sequence[int]
    rows: Callable[[Tensor, Arrange], Tensor | Outer]
    view: Sequence[int] | None = None


Rule = Callable[[Site, int], Use | None]
_Rule = TypeVar("_Rule", bound=Rule)

RULES: dict[str, Rule] = {}


def register_rule(*node_names: str) -> Callable[[_Rule], _Rule]:
    """Return a decorator that makes `rule(site, slot)` the rule for nodes of these names.

    `slot` is a position in `site.node.next_functions`. The rule returns a `Use`, or None if it
    does not cover that input. A later rule for the same name replaces the earlier one.

    Args:
        *node_names: Values of `tensor.grad_fn.name()`, such as `"AddmmBackward0"`.
    """
    if not node_names or not all(isinstance(name, str) for name in node_names):
        raise TypeError(
            f"`node_names` must be one or more values of grad_fn.name(), but got {node_names!r}."
        )

    def register(rule: _Rule) -> _Rule:
        RULES.update(dict.fromkeys(node_names, rule))
        return rule

    return register

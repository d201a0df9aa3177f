"""Which ops of a traced graph must stay ordinary nodes, judged by the values that Dynamo traced."""

import enum
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from .._graph.ops import OPS
from .._graph.side_effects import NORMS
from .._shared import dynamo_private
from .._shared import torch_private as private
from .._shared.graph import walk
from .._shared.nests import leaves
from .._shared.ops.correct import may_be_wrong

_INDICES = (torch.int32, torch.int64)
_NOT_IN_PLACE = (operator.and_, operator.or_)


class Role(enum.IntEnum):
    """What a value is computed from. An op's result has the highest role of its operands."""

    CONSTANT = 0  # buffers, frozen parameters and numbers
    WEIGHT = 1  # and trainable parameters
    LEAF = 2  # an input with a gradient, which may be a weight or data, or a view or cast of one
    DATA = 3


def role_of(value: object) -> Role:
    """The role of a graph's input."""
    if not isinstance(value, Tensor):
        return Role.CONSTANT
    if isinstance(value, nn.Parameter) or dynamo_private.is_module_state(value):
        return Role.WEIGHT if value.requires_grad else Role.CONSTANT
    # Dynamo does not guard on a tensor's history, and a checkpoint must get the same split twice.
    return Role.LEAF if value.requires_grad else Role.DATA


def role_after(node: Node, roles: Mapping[Node, Role]) -> Role:
    if not results(node):
        return Role.CONSTANT
    role = max((roles[operand] for operand in node.all_input_nodes), default=Role.CONSTANT)
    if role is Role.LEAF and not all(OPS[name].moves for name in _node_names(node)):
        return Role.DATA
    return role


def value_of(node: Node) -> Any:
    return node.meta.get("example_value")


def results(node: Node) -> list[Tensor]:
    return [value for value in leaves(value_of(node)) if isinstance(value, Tensor)]


def operands(node: Node) -> list[Tensor]:
    return [tensor for operand in node.all_input_nodes for tensor in results(operand)]


def symbols_in(value: Any) -> set[Any]:
    """The sizes that vary in a traced tensor or number."""
    is_traced = isinstance(value, Tensor | torch.SymInt)
    return set(torch.fx.experimental.symbolic_shapes.free_symbols(value)) if is_traced else set()


def is_view(node: Node) -> bool:
    """Whether the op returns its operand's memory. A compiled piece would hide how."""
    return any(private.share_memory(y, x) for y in results(node) for x in operands(node))


def unpacks(node: Node) -> bool:
    """Whether the op takes an item of a tuple."""
    return any(isinstance(value_of(x), tuple | list) for x in node.all_input_nodes)


def is_barrier(node: Node) -> bool:
    """Whether the op is there for its effect, as one that enters autocast is."""
    if value_of(node) is None or any(map(_is_unusual, (*operands(node), *results(node)))):
        return True
    values = leaves([value_of(x) for x in (node, *node.all_input_nodes)])
    return any(map(_depends_on_data, values))


def _depends_on_data(value: Any) -> bool:
    """Whether a size or a number is read from a tensor's elements, as `nonzero` and `item` do."""
    if isinstance(value, torch.SymFloat | torch.SymBool):
        return True
    shapes = torch.fx.experimental.symbolic_shapes
    return bool(symbols_in(value)) and shapes.has_free_unbacked_symbols(value)


def _is_unusual(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return not is_dense or private.is_wrapped(tensor) or not dynamo_private.is_plain_traced(tensor)


def _node_names(node: Node) -> list[str]:
    """The autograd nodes that the op made."""
    before = {x.grad_fn for x in operands(node)}
    made = walk((y.grad_fn for y in results(node)), stop_at=before.__contains__)
    return [name for each in made if (name := each.name()) != private.LEAF]


def can_be_fused(nodes: Sequence[Node]) -> bool:
    """Whether these ops are more than one kernel. `cross_entropy` alone is two."""
    names = (name for node in nodes for name in _node_names(node))
    return len(nodes) > 1 or sum(not OPS[name].moves for name in names) > 1


def memory_written(nodes: Iterable[Node]) -> set[int]:
    """The memory that these ops write to. No counter shows a write to `.data` or by a norm."""
    found = set()
    for node in nodes:
        name = str(getattr(node.target, "__name__", node.target)) if "call" in node.op else ""
        given: Any = ()
        if node.target in NORMS:
            given = node.args[NORMS[node.target]], node.kwargs
        elif name == "setitem" or (name.endswith("_") and node.target not in _NOT_IN_PLACE):
            given = node.args[:1]
        targets = (x for x in leaves(given) if isinstance(x, Node))
        found |= {private.memory_of(y) for x in targets for y in results(x)}
        found |= {private.memory_of(y) for y in results(node) if private.version_of(y)}
    return found


def stays_eager(node: Node, roles: Mapping[Node, Role], written: set[int]) -> bool:
    """Whether the op is to run as it would without compiling."""
    if not results(node):
        return False
    if any(roles[operand] in (Role.WEIGHT, Role.LEAF) for operand in node.all_input_nodes):
        return True
    if not isinstance(value_of(node), Tensor) and not is_view(node):  # Pieces return tensors.
        return True
    # A piece may save any tensor that it sees for its backward, so none may be written to later.
    if not written.isdisjoint(map(private.memory_of, (*operands(node), *results(node)))):
        return True
    # Losses are stacked, mixed and grouped in ops on vectors. The fast path needs to see how.
    tracked = [x for x in operands(node) if x.requires_grad]
    if tracked and all(x.ndim <= 1 for x in tracked):
        return True
    # Indices may move samples about, as for experts, and a proof has to read them.
    names, has_indices = _node_names(node), any(x.dtype in _INDICES for x in operands(node))
    return not all(map(_is_provable, names)) or (
        has_indices and any(OPS[n].reads_data for n in names)
    )


def _is_provable(name: str) -> bool:
    """Whether the table tells from shapes alone how such a node keeps samples apart."""
    op = OPS[name]
    is_known = bool(op.passage or op.moves or (op.route and not op.reads_data))
    return is_known and private.is_builtin(name) and not may_be_wrong(name, order=1)

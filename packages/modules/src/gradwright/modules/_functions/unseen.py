"""Find in a model's graph a ruled op that ran where no torch function mode can see it.

That is in another thread, in TorchScript, or in C++.
"""

from collections.abc import Collection
from functools import lru_cache
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import Node

from .._runtime.reach import call_of, nodes_of
from .._shared.graph import is_custom, notes_on, op_name, walk
from .._shared.torch_private import in_transform, next_sequence_number, sequence_number
from .._state.owners import holdings

_PRODUCTS = ("mm", "bmm", "addmm", "mv", "dot")
# The nodes that an op leaves, where they do not have its name.
_NODES = {
    **dict.fromkeys(("matmul", "linear", "einsum", "tensordot"), _PRODUCTS),
    **{f"conv{kind}{n}d": ("convolution",) for kind in ("", "_transpose") for n in (1, 2, 3)},
    "clamp": ("clamp", "clampmin", "clampmax"),
    "dropout": ("dropout", "mul"),
    "instance_norm": ("batchnorm",),
    "max_pool1d": ("maxpool2d",),
    "prelu": ("prelukernel",),
    "relu6": ("hardtanh",),
    "scaled_dot_product_attention": ("scaleddotproduct", "safesoftmax"),
    "selu": ("elu",),
    "square": ("pow",),
    "sub": ("sub", "rsub"),
    # A rule on a module leaves such nodes itself.
    **dict.fromkeys(("clone", "squeeze", "unsqueeze"), ()),
}
_CHECKED = "gradwright.checked"


class Seen:
    """The calls that the scopes saw during one call of a model."""

    def __init__(self) -> None:
        self.calls: list[tuple[int, list[Node]]] = []  # the first node's number, and the results

    def note(self, start: int, result: Any) -> None:
        if next_sequence_number() > start:
            plain = type(result) is Tensor and result.grad_fn is not None and not in_transform()
            self.calls.append((start, [result.grad_fn] if plain else nodes_of(result)))

    def nodes(self) -> set[Node]:
        found = set()
        for start, results in self.calls:
            pending = [node for node in results if sequence_number(node) >= start]
            for node in pending:
                if node not in found:
                    found.add(node)
                    inputs = (child for child, _ in node.next_functions if child is not None)
                    last = sequence_number(node)
                    pending += [c for c in inputs if start <= sequence_number(c) < last]
        return found


def graph_of_call(result: Any, inputs: list[Node], key: object) -> list[Node]:
    """The nodes between `inputs` and `result`, inside ruled modules too, that are new to `key`."""
    ends, mark = set(inputs), (_CHECKED, key)
    nodes: list[Node] = []
    roots = nodes_of(result)
    while roots:
        found = walk(roots, lambda node: node in ends or mark in notes_on(node))
        nodes += found
        roots = []
        for node in found:
            notes_on(node)[mark] = True
            call = call_of(node)
            if call is not None and call.op is None:
                edges = getattr(call.true_vjp, "roots", ())
                roots += [edge.node for edge in edges if edge is not None]
    return nodes


def refuse_unseen(
    nodes: list[Node],
    ops: Collection[str],
    seen: Seen,
    model: nn.Module,
    inputs: list[Node],
    start: int,
) -> None:
    """Raise if one of `nodes` is a ruled op of this call of the model that no scope has seen."""
    names = {name: op for op in ops for name in _NODES.get(op, [op.replace("_", "")])}
    names["differentiablegraph"] = next(iter(ops))  # TorchScript has fused what it holds
    suspects = [node for node in nodes if _plain_name(node.name()) in names and not is_custom(node)]
    known, end = seen.nodes() if suspects else (), next_sequence_number()
    for node in (node for node in suspects if node not in known):
        # What was computed before the call, and is only read by it, is none of its business. Each
        # thread numbers its own nodes, so one that follows from a parameter alone may be either.
        earlier = walk([node])
        held = [value for _, value in holdings(list(model.modules()), traced=False)]
        sources = {
            *inputs,
            *(() if node in walk(nodes_of(held)) else nodes_of([*model.parameters()])),
        }
        if any(other in sources or start <= sequence_number(other) < end for other in earlier):
            raise RuntimeError(
                f"the rule on the function `{names[_plain_name(node.name())]}` cannot reach a part "
                f"of the model ({op_name(node).rpartition(':')[2]}) that runs in another thread or "
                "in TorchScript; run that part as Python in the calling thread, or put a rule on "
                "its module"
            )


@lru_cache(maxsize=1024)
def _plain_name(node_name: str) -> str:
    name = op_name(node_name).rpartition(":")[2].replace("_", "").lower()
    name = name.removeprefix("native").removeprefix("cudnn").removesuffix("withindices")
    return "scaleddotproduct" if name.startswith("scaleddotproduct") else name

"""Cut a traced graph into compiled pieces, with the ops that stay eager between them."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx
from torch.utils.checkpoint import checkpoint

from .._shared import dynamo_private
from . import placement
from .pieces import Pieces
from .placement import Role


class _Splitter:
    """Builds the new graph. Ops wait in `pending` until something eager needs one of them."""

    def __init__(self, module: fx.GraphModule, pieces: Pieces) -> None:
        self._module, self._pieces = module, pieces
        self._modes: dict[fx.Node, Any] = {}
        self.graph = fx.Graph()
        self.new: dict[fx.Node, fx.Node] = {}
        self.pending: dict[fx.Node, None] = {}

    def eager(self, node: fx.Node) -> None:
        self.new[node] = self.graph.node_copy(node, self.new.__getitem__)

    def call(self, function: Callable[..., Any], arguments: Sequence[Any]) -> fx.Node:
        def piece(*given: Any) -> Any:  # FX names a target by its function.
            return function(*given)

        return self.graph.call_function(piece, fx.map_arg(tuple(arguments), self.new.__getitem__))

    def flush(self, *, is_known: bool = True) -> None:
        """Put the pending ops into the graph."""
        nodes, self.pending = self.pending, {}
        real = [n for n in nodes if isinstance(placement.value_of(n), Tensor)]
        real = [n for n in real if not (is_known and placement.is_view(n))]
        if is_known and not placement.can_be_fused(real):
            for node in nodes:
                self.eager(node)
            return
        # A view that is needed outside is taken there. So is a number, which has no gradient.
        outside, inside, outputs = set[fx.Node](), set[fx.Node](), []
        for node in reversed(nodes):
            if any(user not in nodes or user in outside for user in node.users):
                if node in real:
                    outputs.append(node)
                else:
                    outside.add(node)
            if node in outputs or not inside.isdisjoint(node.users):
                inside.add(node)
        if outputs:
            members = list(filter(inside.__contains__, nodes))
            call = self.call(*self._pieces.make(self._module, members, outputs, is_known))
            for at, node in enumerate(outputs):
                self.new[node] = self.graph.call_function(operator.getitem, (call, at))
        for node in filter(outside.__contains__, nodes):
            self.eager(node)

    def follow_mode(self, node: fx.Node) -> None:
        """Run an op that enters or leaves a mode, such as autocast, for the pieces within it."""
        if node.op == "call_function" and all(x in self._modes for x in node.all_input_nodes):
            args, kwargs = fx.map_arg((node.args, node.kwargs), self._modes.__getitem__)
            self._modes[node] = node.target(*args, **kwargs)  # type: ignore[operator]
            self._pieces.modes_changed()

    def checkpoint(self, node: fx.Node, roles: dict[fx.Node, Role]) -> None:
        """The compiler would do the recomputing for a whole graph. For pieces, torch's own does."""
        holder, *arguments = node.args
        body = getattr(self._module, holder.target)  # type: ignore[union-attr, arg-type]
        given = [roles[x] if isinstance(x, fx.Node) else Role.CONSTANT for x in arguments]
        context = dynamo_private.checkpoint_context(body)  # A selective one has to see every op.
        function = (body if context else split(body, given, self._pieces)).forward
        options = {**node.kwargs, **context, "use_reentrant": False}
        self.new[node] = self.call(functools.partial(checkpoint, function, **options), arguments)


def split(module: fx.GraphModule, inputs: Sequence[Role], pieces: Pieces) -> fx.GraphModule:
    """Return a module that computes the same, for inputs of these roles.

    The order of the ops changes only where none of them has an effect.
    """
    splitter, placeholders = _Splitter(module, pieces), module.graph.find_nodes(op="placeholder")
    roles = dict(zip(placeholders, inputs, strict=True))
    written = placement.memory_written(module.graph.nodes)
    for node in module.graph.nodes:
        if node.op in ("placeholder", "get_attr"):
            roles.setdefault(node, Role.CONSTANT)
            splitter.eager(node)
            continue
        is_needed = not splitter.pending.keys().isdisjoint(node.all_input_nodes)
        name = node.target.name() if dynamo_private.is_higher_order(node.target) else None
        if node in splitter.new:
            pass
        elif name or placement.is_barrier(node):
            splitter.flush()
            if name == "tag_activation_checkpoint":
                splitter.checkpoint(node, roles)
            elif name in ("flex_attention", "cond"):  # Without a compiler these are far slower.
                items = filter(placement.unpacks, node.users)  # Pieces return tensors.
                splitter.pending = dict.fromkeys([node, *items])
                splitter.flush(is_known=False)
            else:
                splitter.eager(node)
                if placement.value_of(node) is None:
                    splitter.follow_mode(node)
        elif placement.stays_eager(node, roles, written):
            if is_needed:
                splitter.flush()
            splitter.eager(node)
        elif is_needed or (placement.results(node) and not placement.unpacks(node)):
            splitter.pending[node] = None
            # The caller may ask for a gradient with respect to any result.
            if any(user.op == "output" for user in node.users) and len(node.users) > 1:
                splitter.flush()
        else:
            splitter.eager(node)
        roles[node] = placement.role_after(node, roles)
    return fx.GraphModule(module, splitter.graph)

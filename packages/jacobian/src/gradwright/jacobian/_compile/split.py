"""Cut a traced graph into compiled pieces, with the ops that stay eager between them."""

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import checkpoint

from .._graph.inside import note_call
from .._shared import torch_private as private
from . import placement
from .placement import Role

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]


class Piece:
    """Some ops without parameters, compiled at their first call, in that call's modes."""

    def __init__(
        self, module: fx.GraphModule, examples: Sequence[Any], compiler: Compiler, is_known: bool
    ) -> None:
        self._ops, self._compiled, self._is_known = module.forward, compiler(module.forward), is_known
        self._dynamic = {at: dims for at, x in enumerate(examples) if (dims := _varying(x))}

    def run(self, *arguments: Any) -> Any:
        if self._dynamic:  # Sizes that vary in the whole graph are to vary here from the start.
            dims, self._dynamic = self._dynamic, {}
            arguments = tuple(
                private.as_dynamic(x, dims[at]) if at in dims else x for at, x in enumerate(arguments)
            )
        results = self._compiled(*arguments)
        if self._is_known:
            note_call(self._ops, arguments, results)
        return results


def _varying(value: Any) -> list[int]:
    sizes = value.shape if isinstance(value, torch.Tensor) else [value]
    return [dim for dim, size in enumerate(sizes) if isinstance(size, torch.SymInt)]


def _kind(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        return str(value.shape), str(value.stride()), value.dtype, value.device, value.requires_grad
    return str(value)


class _Splitter:
    """Builds the new graph. Ops wait in `pending` until something eager needs one of them."""

    def __init__(
        self, module: fx.GraphModule, compiler: Compiler, pieces: dict[Hashable, Piece]
    ) -> None:
        self._module, self._compiler, self._pieces = module, compiler, pieces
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
        real = [n for n in nodes if placement.results(n) and not placement.is_view(n)]
        if is_known and len(real) < 2:  # There is nothing to fuse.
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
            piece, inputs = self._piece([n for n in nodes if n in inside], outputs, is_known)
            call = self.call(piece.run, inputs)
            for at, node in enumerate(outputs):
                self.new[node] = self.graph.call_function(operator.getitem, (call, at))
        for node in filter(outside.__contains__, nodes):
            self.eager(node)

    def _piece(
        self, nodes: list[fx.Node], outputs: list[fx.Node], is_known: bool
    ) -> tuple[Piece, list[fx.Node]]:
        """Return the piece for these ops and its inputs. Layers that are alike share one piece."""
        graph, members = fx.Graph(), set(nodes)
        used = dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in members)
        inputs = [x for x in used if x.op != "get_attr"]
        copies = {x: graph.placeholder(f"x{at}") for at, x in enumerate(inputs)}
        for at, node in enumerate([*(x for x in used if x not in copies), *nodes]):
            args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = graph.create_node(node.op, node.target, args, kwargs, f"y{at}")
        graph.output(tuple(copies[node] for node in outputs))
        examples = list(map(placement.value_of, inputs))
        ops = tuple((n.target, repr(n.args), repr(n.kwargs)) for n in graph.nodes)
        key = ops, tuple(map(_kind, examples)), len(used) > len(inputs) and id(self._module)
        if key not in self._pieces:
            module = fx.GraphModule(self._module, graph)
            self._pieces[key] = Piece(module, examples, self._compiler, is_known)
        return self._pieces[key], inputs

    def checkpoint(self, node: fx.Node, roles: dict[fx.Node, Role]) -> None:
        """The compiler would do the recomputing for a whole graph. For pieces, torch's own does."""
        holder, *arguments = node.args
        body = getattr(self._module, holder.target)  # type: ignore[union-attr, arg-type]
        given = [roles[x] if isinstance(x, fx.Node) else Role.CONSTANT for x in arguments]
        function = split(body, given, self._compiler, self._pieces).forward
        options = {**node.kwargs, **private.checkpoint_context(body), "use_reentrant": False}
        self.new[node] = self.call(functools.partial(checkpoint, function, **options), arguments)


def split(
    module: fx.GraphModule, inputs: Sequence[Role], compiler: Compiler, pieces: dict[Hashable, Piece]
) -> fx.GraphModule:
    """Return a module that computes the same, for inputs of these roles.

    The order of the ops changes only where none of them has an effect.
    """
    splitter, placeholders = _Splitter(module, compiler, pieces), module.graph.find_nodes(op="placeholder")
    roles = dict(zip(placeholders, inputs, strict=True))
    for node in module.graph.nodes:
        if node.op in ("placeholder", "get_attr"):
            roles.setdefault(node, Role.CONSTANT)
            splitter.eager(node)
            continue
        is_needed = not splitter.pending.keys().isdisjoint(node.all_input_nodes)
        name = node.target.name() if private.is_higher_order(node.target) else None
        if name or placement.is_barrier(node):
            splitter.flush()
            if name == "tag_activation_checkpoint":
                splitter.checkpoint(node, roles)
            elif name in ("flex_attention", "cond"):  # Without a compiler these are far slower.
                splitter.pending[node] = None
                splitter.flush(is_known=False)
            else:
                splitter.eager(node)
        elif placement.stays_eager(node, roles):
            if is_needed:
                splitter.flush()
            splitter.eager(node)
        elif is_needed or placement.results(node):
            splitter.pending[node] = None
            # The caller may ask for a gradient with respect to any result.
            if any(user.op == "output" for user in node.users) and len(node.users) > 1:
                splitter.flush()
        else:
            splitter.eager(node)
        roles[node] = placement.role_after(node, roles)
    return fx.GraphModule(module, splitter.graph)

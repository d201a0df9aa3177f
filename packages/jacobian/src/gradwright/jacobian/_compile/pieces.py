"""Compile runs of ops that take no parameter, each as a graph of its own."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor, fx

from .._graph.inside import note_call
from .._shared import dynamo_private
from .placement import symbols_in, value_of

Compiler = Callable[[fx.GraphModule, list[Any]], Callable[..., Any]]


def _kind(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return str(value.shape), str(value.stride()), value.dtype, value.device, value.requires_grad
    return str(value)


class Pieces:
    """The pieces of one traced graph. Layers that are alike share theirs."""

    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler
        self._known: dict[Hashable, Callable[..., Any]] = {}

    def modes_changed(self) -> None:
        """The same ops may compile to other code from here on."""
        self._known.clear()

    def make(
        self, module: fx.GraphModule, nodes: list[fx.Node], outputs: list[fx.Node], is_known: bool
    ) -> tuple[Callable[..., Any], list[fx.Node]]:
        """Return a function that gives `outputs`, and the nodes of its arguments.

        If the ops are `is_known` to the table, each call leaves a note of them on its node.
        """
        members = set(nodes)
        used = dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in members)
        held = [x for x in used if x.op == "get_attr"]
        inputs = [x for x in used if x.op != "get_attr"]
        inputs = list(dict.fromkeys([*_size_inputs(module, inputs), *inputs]))

        graph = fx.Graph()
        copies = {x: graph.placeholder(f"x{at}") for at, x in enumerate(inputs)}
        for at, node in enumerate([*held, *nodes]):
            args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = graph.create_node(node.op, node.target, args, kwargs, f"y{at}")
        for node, copy in copies.items():
            copy.meta = {
                k: v for k, v in node.meta.items() if k in ("example_value", "stack_trace")
            }
        graph.output(tuple(copies[node] for node in outputs))

        values = list(map(value_of, inputs))
        ops = tuple((n.target, repr(n.args), repr(n.kwargs)) for n in graph.nodes)
        key = ops, tuple(map(_kind, values)), bool(held) and module
        if key not in self._known:
            plain = fx.GraphModule(module, graph)
            twin = fx.GraphModule(module, graph.__deepcopy__())  # A back end may rewrite its graph.
            compiled = self._compiler(twin, dynamo_private.inputs_for_backend(values))
            self._known[key] = _noting(compiled, plain.forward) if is_known else compiled
        return self._known[key], inputs


def _size_inputs(module: fx.GraphModule, inputs: Sequence[fx.Node]) -> list[fx.Node]:
    """The graph's inputs that hold the sizes which vary. A piece may see only their products."""
    wanted = {symbol for x in inputs for symbol in symbols_in(value_of(x))}
    sizes = (x for x in module.graph.find_nodes(op="placeholder"))
    return [
        x for x in sizes if not isinstance(value_of(x), Tensor) and symbols_in(value_of(x)) & wanted
    ]


def _noting(compiled: Callable[..., Any], plain: Callable[..., Any]) -> Callable[..., Any]:
    def run(*arguments: Any) -> Any:
        results = compiled(*arguments)
        note_call(plain, arguments, results)
        return results

    return run

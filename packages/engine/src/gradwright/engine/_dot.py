"""Draw a plan's graph in Graphviz's DOT language."""

import shutil
import subprocess
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, Node

from ._arguments import check_tensor
from ._graph import children, edge_of, nodes_between, shapes_of

Names = nn.Module | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]] | None

_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;", "\n": "\\n"})
_SKIPPED = "color=gray55, fontcolor=gray45"


class _DotSource(str):
    """A string that notebooks show as a picture, or as text where `dot` is missing."""

    def _repr_svg_(self) -> str | None:
        program = shutil.which("dot")
        if program is None:
            return None
        try:
            drawn = subprocess.run(
                [program, "-Tsvg"], input=self.encode(), capture_output=True, check=True, timeout=60
            )
        except (OSError, subprocess.SubprocessError):
            return None
        return drawn.stdout.decode()


def _quoted(lines: Sequence[str]) -> str:
    text = "".join(c if c.isprintable() or c == "\n" else " " for c in "\n".join(lines))
    return f'"{text.translate(_ESCAPES)}"'


def _named_edges(names: Names) -> list[tuple[str, GradientEdge]]:
    if names is None:
        return []
    if isinstance(names, nn.Module):
        names = names.named_parameters()
    pairs = names.items() if isinstance(names, Mapping) else names
    expected = "`names` must be a module, a dict from name to Tensor or (name, Tensor) pairs"
    if not isinstance(pairs, Iterable):
        raise TypeError(f"{expected}, got {type(names).__name__}")
    edges = []
    for pair in pairs:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"{expected}, got an entry of type {type(pair).__name__}")
        name, tensor = pair
        check_tensor(tensor, f"names[{name!r}]")
        if tensor.requires_grad:
            edges.append((str(name), edge_of(tensor)))
    return edges


def draw(roots: Sequence[GradientEdge], inputs: Sequence[GradientEdge], names: Names) -> str:
    named = _named_edges(names)
    titles: dict[Node, list[str]] = defaultdict(list)
    for name, edge in named:
        titles[edge.node].append(name)
    for i, edge in enumerate(inputs):
        if not any(edge[:2] == other[:2] for _, other in named):
            titles[edge.node].append(f"inputs[{i}]")

    planned = set(nodes_between(roots, inputs))
    input_nodes = {edge.node for edge in inputs}
    shown = nodes_between(roots, [*inputs, *(edge for _, edge in named)])
    ids = {node: f"n{i}" for i, node in enumerate(shown)}

    lines = ["digraph plan {", '  node [shape=box, fontname="Helvetica", fontsize=11, height=0.3];']
    for node in shown:
        op = [node.name()] if node.next_functions else []
        label = _quoted([*titles[node], *op, shapes_of(node)])
        if node not in planned:
            style = f"style=dashed, {_SKIPPED}"
        else:
            style = f"style=filled, fillcolor={'lightblue' if node in input_nodes else 'gray95'}"
        lines.append(f"  {ids[node]} [label={label}, {style}];")
        # Arrows follow the gradient.
        for child in children(node):
            if child in ids:
                look = "" if child in planned else f" [style=dashed, {_SKIPPED}]"
                lines.append(f"  {ids[node]} -> {ids[child]}{look};")
    for i, root in enumerate(roots):
        lines.append(f'  out{i} [label="outputs[{i}]", style=filled, fillcolor=palegreen];')
        if root.node in ids:
            lines.append(f"  out{i} -> {ids[root.node]};")
    return _DotSource("\n".join([*lines, "}", ""]))

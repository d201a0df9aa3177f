"""`explain`: the path that each input takes, and why."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from .._compute.causes import op_name
from .._compute.core import Differentiation
from .._compute.stream import Stream
from .._graph.passes import differentiating
from .._linalg.rows import Rows
from .._shared.undo import interruptible
from .arguments import tensor_list
from .gramians import problem

_EVIDENCE = {"proved": "proved", "tested": "measured node by node", "measured": "measured"}


class Route(NamedTuple):
    """How one input's rows are computed.

    Attributes:
        name: The parameter's name if it is known, or else its position.
        shape: The input's shape.
        path: `"factors"`, `"rows"` or `"pushed"`, which are fast; `"dense"`, which takes a backward
            pass for each objective; `"unused"` or `"frozen"`.
        reason: The operations that serve it, or what stands in the way and what to do about it.
    """

    name: str
    shape: tuple[int, ...]
    path: str
    reason: str


class Explanation(tuple[Route, ...]):
    """One `Route` for each input. It prints as a table.

    Attributes:
        reader: `"native"` if gradwright.engine read the graph, and `"python"` otherwise.
    """

    reader: str = "python"

    def __repr__(self) -> str:
        table = [("input", "shape", "path", "why")]
        table += [(name, str(list(shape)), path, reason) for name, shape, path, reason in self]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        return "\n".join([*lines, f"graph reader: {self.reader}"])


@interruptible
def explain(
    outputs: Sequence[Tensor] | Tensor,
    inputs: Iterable[Tensor] | Mapping[str, Tensor] | nn.Module | None = None,
) -> Explanation:
    """Return the path that each input would take in `gramian` or `aggregate_backward`, and why.

    It runs the fast part only, writes no `.grad` or `.jac`, and keeps the graph.

    Args:
        outputs: What to differentiate.
        inputs: As for `gramian`. Pass a module or a dict to see names in the table.
    """
    if isinstance(inputs, nn.Module):
        inputs = dict(inputs.named_parameters())
    names = list(map(str, inputs)) if isinstance(inputs, Mapping) else None
    values = inputs.values() if isinstance(inputs, Mapping) else inputs
    asked = None if values is None else tensor_list(values, "inputs")
    request, objectives = problem(outputs, "outputs", asked, "auto")
    with differentiating(request):
        work = Differentiation(request, objectives)
        work.stream(_Discard())
    outcomes = {id(tensor): _outcome(work, at) for at, tensor in enumerate(request.inputs)}
    explanation = Explanation(
        Route(
            names[at] if names else f"#{at}",
            tuple(tensor.shape),
            *outcomes.get(id(tensor), ("frozen", "it does not require grad")),
        )
        for at, tensor in enumerate(asked or request.inputs)
    )
    explanation.reader = "native" if request.graph.native else "python"
    return explanation


class _Discard:
    def begin(self, stream: Stream) -> bool:
        return False

    def add(self, position: int, rows: Rows) -> None:
        pass


def _outcome(work: Differentiation, position: int) -> tuple[str, str]:
    fast = work.fast
    if position in work.remaining or (fast is not None and position in fast.obstacles):
        return "dense", str(work.why_dense(position))
    if fast is None or position not in fast.paths:
        return "unused", "the outputs do not depend on it"
    names, cut = work.request.graph.structure.names, fast.ownership.cuts[position]
    if cut.has_layers:
        return fast.paths[position], str(work.why_dense(position))
    uses = list({op_name(names[node]): None for node, _ in cut.slots})
    if position in fast.sharing:
        uses.append("a term that all objectives share")
    # Rows are pushed down from where objectives stay apart, whatever happens below.
    apart = "samples stay apart" if cut.paths is not None else "objectives stay apart there"
    reason = f"used in {', '.join(uses)}; {_EVIDENCE[fast.ownership.evidence]} that {apart}"
    if fast.mix is not None:
        reason += f", in the {fast.objectives.count} terms that the objectives mix"
    return fast.paths[position], reason

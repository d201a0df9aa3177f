"""`explain`: the path that each input takes, and why."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from .._compute.core import Differentiation, Outcome, differentiating
from .arguments import tensor_list
from .gramians import problem


class Route(NamedTuple):
    """How one input's rows are computed.

    Attributes:
        name: The parameter's name if it is known, or else its position.
        shape: The input's shape.
        path: `"factors"`, `"rows"` or `"pushed"`, which are fast; `"dense"`, which takes a backward
            pass for each objective; `"unused"` or `"frozen"`.
        reason: The sites that serve it, or what stands in the way.
    """

    name: str
    shape: tuple[int, ...]
    path: str
    reason: str


class Explanation(tuple[Route, ...]):
    """One `Route` for each input. It prints as a table."""

    __slots__ = ()

    def __repr__(self) -> str:
        table = [("input", "shape", "path", "why")]
        table += [(name, str(list(shape)), path, reason) for name, shape, path, reason in self]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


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
    graph, objectives, targets = problem(outputs, "outputs", asked, "auto")
    with differentiating(graph, targets):
        work = Differentiation(graph, objectives, targets)
    outcomes: dict[int, tuple[str, str]] = {
        id(tensor): work.outcomes.get(at) or Outcome("dense", work.why_dense(at))
        for at, tensor in enumerate(targets)
    }
    return Explanation(
        Route(
            names[at] if names else f"#{at}",
            tuple(tensor.shape),
            *outcomes.get(id(tensor), ("frozen", "it does not require grad")),
        )
        for at, tensor in enumerate(asked or targets)
    )

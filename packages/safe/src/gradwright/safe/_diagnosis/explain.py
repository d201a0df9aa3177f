"""Say, per input, whether its gradient is fine, and if not, why."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar, overload

import torch
from torch import Tensor, nn

from .._arguments import (
    Cotangents,
    Differentiable,
    Outputs,
    check_cotangent_shapes,
    cotangent_list,
    describe,
    input_list,
    input_names,
    output_list,
)
from .._graph import Graph
from .._shared.graph import Edge, edge_of
from .._shared.torch_private import is_batched, outside_transforms
from .._shared.undo import interruptible
from . import Diagnosis
from .structure import diagnose_structure
from .trace import Trace

Key = TypeVar("Key")


def generic_cotangent(output: Differentiable, generator: torch.Generator) -> Tensor:
    """Unequal weights: with ones, the gradient of a softmax or a normalisation would cancel."""
    like = describe(output)
    if isinstance(output, Tensor) and (output.layout != torch.strided or output.is_nested):
        return torch.ones_like(output)
    if torch.Size(like.shape).numel() == 1 and not like.dtype.is_complex:
        return torch.ones(like.shape, dtype=like.dtype, device=like.device)
    dtype = torch.complex64 if like.dtype.is_complex else torch.float32
    with outside_transforms():  # vmap refuses random ops.
        weights = torch.rand(like.shape, generator=generator, dtype=dtype, device="cpu") + 0.5
    weights = weights.to(like.device, like.dtype)
    # Under vmap, a backward may write batched values into a copy of its cotangent.
    is_mapped = isinstance(output, Tensor) and is_batched(output)
    return weights * torch.ones_like(output) if is_mapped else weights  # type: ignore[arg-type]


@interruptible
def diagnose(
    outputs: Sequence[Any],
    cotangents: Sequence[Tensor | None],
    names: Sequence[str],
    inputs: Sequence[Any],
) -> list[Diagnosis]:
    graph = Graph(outputs)
    verdicts: dict[int, Diagnosis] = {}
    pending: dict[int, Edge] = {}
    for i, (name, value) in enumerate(zip(names, inputs, strict=True)):
        if verdict := diagnose_structure(name, value, outputs, graph):
            verdicts[i] = verdict
        elif edge := edge_of(value):
            pending[i] = edge

    generator = torch.Generator().manual_seed(0)  # Leaves the user's random stream alone.
    live = [k for k, out in enumerate(outputs) if isinstance(out, Differentiable) and edge_of(out)]
    roots = [outputs[k] for k in live]
    seeds = [
        generic_cotangent(outputs[k], generator) if (given := cotangents[k]) is None else given
        for k in live
    ]
    groups = [list(pending)] if pending else []
    while groups:
        group = groups.pop()
        trace = Trace(graph, roots, seeds, [inputs[i] for i in group], [pending[i] for i in group])
        if trace.error is None:
            for index, i in enumerate(group):
                verdicts[i] = trace.diagnose(index, names[i], pending[i])
        elif len(group) == 1:
            verdicts[group[0]] = trace.diagnose_failure(names[group[0]])
        elif trace.failed_at is None:  # A hook raised, on an unknown tensor.
            groups += ([i] for i in group)
        else:
            # The inputs that the failing node does not feed may still be fine.
            blocked = graph.below(trace.failed_at)
            for i in group:
                if pending[i] in blocked:
                    verdicts[i] = trace.diagnose_failure(names[i])
            rest = [i for i in group if i not in verdicts]
            groups += [[i] for i in rest] if len(rest) in (0, len(group)) else [rest]
    return [verdicts[i] for i in range(len(inputs))]


@overload
def explain(  # type: ignore[overload-overlap]
    outputs: Outputs, inputs: Mapping[Key, Any], *, grad_outputs: Cotangents = None
) -> dict[Key, Diagnosis]: ...
@overload
def explain(
    outputs: Outputs, inputs: nn.Module, *, grad_outputs: Cotangents = None
) -> dict[str, Diagnosis]: ...
@overload
def explain(
    outputs: Outputs, inputs: Differentiable | Iterable[Any], *, grad_outputs: Cotangents = None
) -> list[Diagnosis]: ...
def explain(outputs: Outputs, inputs: Any, *, grad_outputs: Cotangents = None) -> Any:
    """Say for each input whether its gradient is fine, and if not, why and what to do.

    It reads the graph and watches a backward pass through it, so hooks run. It keeps the graph and
    changes no `.grad`. Where the graph does not show the cause, the message lists the candidates.

    Args:
        outputs: One tensor or several, of any shape.
        inputs: One tensor or several, a dict of them, or a module (meaning its parameters).
        grad_outputs: The cotangents. By default 1 for a scalar, and otherwise fixed, unequal
            positive weights, so that the verdict is about the whole output and not its sum.

    Returns:
        One `Diagnosis` per input: a list, or a dict for a dict or a module.
    """
    if isinstance(inputs, nn.Module):
        inputs = dict(inputs.named_parameters())
    keys, values = input_list(inputs)
    outputs = output_list(outputs)
    cotangents = cotangent_list(grad_outputs, len(outputs))
    check_cotangent_shapes(outputs, cotangents, ())
    verdicts = diagnose(outputs, cotangents, input_names(keys, len(values)), values)
    return verdicts if keys is None else dict(zip(keys, verdicts, strict=True))

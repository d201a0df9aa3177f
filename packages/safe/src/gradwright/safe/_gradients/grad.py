"""`torch.autograd.grad`, tolerant of constants and of inputs that have no gradient."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar, overload

from torch import Tensor

from .._arguments import (
    Cotangents,
    Differentiable,
    Outputs,
    batch_shape,
    check_cotangent_shapes,
    cotangent_list,
    input_list,
    input_names,
    needs_gradient,
    output_list,
)
from .._diagnosis import Reason
from .._diagnosis.explain import diagnose
from .._diagnosis.structure import diagnose_structure
from .._graph import Graph, has_graph
from .._shared.torch_private import in_transform
from .constants import is_constant, refuse_lost_graphs, zeros_for
from .passes import Pullback

Key = TypeVar("Key")


def _missing_gradients(
    outputs: Sequence[Any], keys: Sequence[Any] | None, inputs: Sequence[Any], which: Sequence[int]
) -> RuntimeError:
    names = input_names(keys, len(inputs))
    verdicts = diagnose(
        outputs, [None] * len(outputs), [names[i] for i in which], [inputs[i] for i in which]
    )
    return RuntimeError("\n".join(["there is no gradient for", *map(str, verdicts)]))


def _refuse_hidden(outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
    """Inside a transform, an input from outside looks unused even when it is not."""
    graph = Graph(outputs)
    for value in inputs:
        verdict = diagnose_structure("an input", value, outputs, graph)
        if verdict is not None and verdict.reason is Reason.HIDDEN_BY_TRANSFORM:
            raise RuntimeError(f"cannot differentiate: {verdict.message}")


@overload
def grad(  # type: ignore[overload-overlap]
    outputs: Outputs,
    inputs: Mapping[Key, Any],
    grad_outputs: Cotangents = ...,
    retain_graph: bool | None = ...,
    create_graph: bool = ...,
    only_inputs: bool = ...,
    is_grads_batched: bool = ...,
    materialize_grads: bool = ...,
    remove_no_grad_outputs: bool = ...,
    *,
    allow_unused: bool = ...,
    strict: bool = ...,
) -> dict[Key, Tensor | None]: ...
@overload
def grad(
    outputs: Outputs,
    inputs: Differentiable | Iterable[Any] | None,
    grad_outputs: Cotangents = ...,
    retain_graph: bool | None = ...,
    create_graph: bool = ...,
    only_inputs: bool = ...,
    is_grads_batched: bool = ...,
    materialize_grads: bool = ...,
    remove_no_grad_outputs: bool = ...,
    *,
    allow_unused: bool = ...,
    strict: bool = ...,
) -> list[Tensor | None]: ...
def grad(
    outputs: Outputs,
    inputs: Any,
    grad_outputs: Cotangents = None,
    retain_graph: bool | None = True,
    create_graph: bool = True,
    only_inputs: bool = True,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
    remove_no_grad_outputs: bool = True,
    *,
    allow_unused: bool = True,
    strict: bool = False,
) -> Any:
    """Differentiate the sum of `outputs`, accepting constants and inputs without a gradient.

    Unlike torch's, the defaults keep the graph and make the result differentiable. Its
    derivatives are right through the fused ops where torch's are not, and raise through a custom
    backward that works off the graph.

    Args:
        outputs: One tensor or `GradientEdge`, or several. Those that need no gradient are dropped
            with their cotangents; if none is left, every tensor input gets zeros.
        inputs: One tensor or `GradientEdge`, several, or a dict of them. Anything else gives None.
        grad_outputs: One cotangent per output. None stands for 1, for a scalar.
        retain_graph: Keep the graph for another pass.
        create_graph: Make the gradients differentiable.
        only_inputs: Ignored, as in torch.
        is_grads_batched: Take the cotangents' first dimension as a batch, which each gradient gets.
        materialize_grads: Give zeros, not None, for a frozen or unused input.
        remove_no_grad_outputs: If False, an output that needs no gradient is an error.
        allow_unused: If False, a frozen or unused input is an error.
        strict: Make it an error if no input gets a gradient, because every output is constant.

    Returns:
        One gradient or None per input: a list (also for a lone tensor), or a dict for a dict.

    Raises:
        RuntimeError: For `strict` and `allow_unused=False`, with the text of `explain`. For an op
            whose derivative torch gets wrong. For an output without a graph while grad mode is off
            or a `torch.func` transform hides graphs; elsewhere that counts as a constant.
    """
    keys, values = input_list(inputs)
    outputs = output_list(outputs)
    cotangents = cotangent_list(grad_outputs, len(outputs))
    batch = batch_shape(cotangents) if is_grads_batched else ()
    if materialize_grads and not allow_unused:
        raise ValueError("`materialize_grads=True` needs `allow_unused=True`, got False")

    live, live_cotangents = outputs, cotangents
    if not all(map(has_graph, outputs)):
        # torch checks the cotangents that it is given, and would never see these.
        check_cotangent_shapes(outputs, cotangents, batch)
        live = [output for output in outputs if has_graph(output)]
        live_cotangents = [c for y, c in zip(outputs, cotangents, strict=True) if has_graph(y)]
        if not remove_no_grad_outputs:
            first = [has_graph(output) for output in outputs].index(False)
            raise RuntimeError(
                f"`outputs[{first}]` does not require grad, and remove_no_grad_outputs is False"
            )
        if values and (live or (allow_unused and not strict)):
            refuse_lost_graphs([y for y in outputs if not has_graph(y)])

    wanted = list(filter(needs_gradient, values))
    gradients: list[Tensor | None]
    if live and wanted:
        given = None if grad_outputs is None else live_cotangents
        pull_back = Pullback(live, wanted)
        gradients = list(pull_back.gradients(given, create_graph, retain_graph, is_grads_batched))
        if len(wanted) < len(values):
            found = iter(gradients)
            gradients = [next(found) if needs_gradient(value) else None for value in values]
    else:
        check_cotangent_shapes(outputs, cotangents, batch)
        gradients = [None] * len(values)

    missing = [i for i, g in enumerate(gradients) if g is None]
    if missing:
        none_found = len(missing) == len(values)
        missing = [i for i in missing if isinstance(values[i], Differentiable)]
        if strict and none_found:
            raise _missing_gradients(outputs, keys, values, range(len(values)))
        if missing and not allow_unused:
            raise _missing_gradients(outputs, keys, values, missing)
        if live and in_transform():
            _refuse_hidden(outputs, [values[i] for i in missing])
        if materialize_grads or (none_found and all(map(is_constant, live))):
            for i in missing:
                gradients[i] = zeros_for(values[i], batch, create_graph)
    return gradients if keys is None else dict(zip(keys, gradients, strict=True))

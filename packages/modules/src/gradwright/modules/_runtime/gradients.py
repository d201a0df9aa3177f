"""Match what a rule returns with the tensors of its call, and check it."""

import inspect
from collections import UserDict, deque
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._shared import nests
from .._shared.nests import Placeholder
from .._state.templates import indices_in
from .call import Call

Match = tuple[int, Any, str]  # a tensor's index, its gradient, and its name in an error message


def result_entries(call: Call) -> list[int | None]:
    """Per argument of `backward`, the position of the node's output, or None if it has none."""
    entries: list[Any] = []
    for item in call.result if isinstance(call.result, (tuple, list)) else [call.result]:
        entries += indices_in(item) or [None]
    outputs = list(call.outputs)
    return [outputs.index(index) if index in outputs else None for index in entries]


def check_arity(call: Call, entries: int) -> None:
    """A ready-made rule that is written for one output says so, before it meets several."""
    if call.rule._ready_made and type(call.result) is not Placeholder:
        code = type(call.rule).backward.__code__  # type: ignore[attr-defined]
        if not code.co_flags & inspect.CO_VARARGS and (entries > 1 or "outputs" in call.saves):
            raise RuntimeError(
                f"{call.culprit()} needs a layer that returns one tensor, but got a "
                f"{type(call.result).__name__} with {entries} entries; put the rule on the part of "
                "the layer that computes the one you mean"
            )


def per_output(call: Call, given: Sequence[Any], what: str) -> list[Tensor | None]:
    """Turn one value per entry of the result into one per output of the node."""
    entries = result_entries(call)
    if len(given) != len(entries):
        raise RuntimeError(
            f"{call.culprit()} gave {len(given)} {what} for {len(entries)} outputs; "
            "give one per output, or None"
        )
    return [value for value, position in zip(given, entries, strict=True) if position is not None]


def matched(call: Call, returned: Any) -> list[Match]:
    """The gradients in what `backward` returned, each with the tensor that it is for."""
    args = call.inputs
    given = list(returned) if isinstance(returned, (tuple, list)) else [returned]
    if len(args) == 1 and isinstance(args[0], (tuple, list)) and len(given) == len(args[0]):
        bare = len(given) > 1 or not isinstance(given[0], (tuple, list))
        given = [given] if bare else given
    too_many = any(gradient is not None for gradient in given[len(args) :])
    too_few = any(index in call.edges for arg in args[len(given) :] for index in indices_in(arg))
    if too_many or (too_few and not call.rule._ready_made):
        raise RuntimeError(
            f"{call.culprit()} returned {len(given)} gradients for {len(args)} positional "
            "inputs; return a gradient or None for each"
        )
    return [
        match
        for position, (template, gradient) in enumerate(zip(args, given, strict=False))
        for match in _nested(call, template, gradient, f"input {position}")
    ]


def _nested(call: Call, template: Any, gradient: Any, label: str) -> list[Match]:
    if gradient is None:
        return [(index, None, label) for index in indices_in(template)]
    if isinstance(template, Placeholder):
        return [(template.index, gradient, label)]
    parts, given = dict(nests.children(template) or ()), dict(nests.children(gradient) or ())
    if isinstance(template, (tuple, list, deque)):
        fits = isinstance(gradient, (tuple, list, deque)) and len(gradient) == len(template)
    elif isinstance(template, (dict, UserDict)):
        fits = isinstance(gradient, (dict, UserDict)) and all(key in parts for key in given)
    else:  # a dataclass
        fits = type(gradient) is type(template) and bool(indices_in(template))
        given = {key: given[key] for key in given if key in parts}
    if not fits:
        raise RuntimeError(
            f"{call.culprit()} returned a {type(gradient).__name__} for {label}, which is a "
            f"{type(template).__name__}; return None, or gradients nested as that input is"
        )
    # An entry that holds no tensor may keep its value, as in what `vjp` returns.
    keys = [key for key in given if indices_in(parts[key]) or isinstance(given[key], Tensor)]
    return [m for key in keys for m in _nested(call, parts[key], given[key], f"{label}[{key!r}]")]


def check_gradient(call: Call, index: int, gradient: Any, label: str) -> None:
    if not isinstance(gradient, Tensor):
        raise RuntimeError(
            f"{call.culprit()} gave a {type(gradient).__name__} as the gradient of {label}; "
            "give a tensor or None"
        )
    if gradient.shape != call.shapes[index]:
        raise RuntimeError(
            f"{call.culprit()} gave a gradient of shape {tuple(gradient.shape)} for {label}, "
            f"which has shape {tuple(call.shapes[index])}; sum over broadcast axes, or reshape it"
        )

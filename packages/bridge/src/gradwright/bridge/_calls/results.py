"""Checking what user code returned, and turning it into flat lists of tensors.

`source` names the user's function in error messages: "vjp", "backward" and so on.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._data import arrays, templates
from .._data.arrays import CPU, Group, Shape, Unfit, inexact
from .._shared import nests
from .binding import BARE, BARE_PATHS, Binding
from .errors import argument_name, input_name, misfit, output_name


def read_outputs(call: Binding, result: Any) -> list[Tensor]:
    """Record how forward's result is nested, and return its numeric leaves as tensors."""
    if type(result) is np.ndarray:
        leaves, paths, template = [result], BARE_PATHS, BARE
    else:
        leaves, paths, template = templates.flatten(result, _is_output)
    if call.output_paths is None:
        call.result, call.output_paths = template, paths
    elif paths != call.output_paths:
        leaves = _reorder(call, dict(zip(paths, leaves, strict=True)), call.output_paths)
    device = call.input_likes[0][2] if call.input_likes else CPU
    precision = call.precision
    outputs: list[Tensor] = []
    for leaf in leaves:
        try:
            array = arrays.as_array(leaf)
        except Unfit as unfit:
            where = output_name(call, len(outputs))
            raise TypeError(f"For {where}, `{call.name}` returned {unfit}.") from None
        kind = array.dtype.kind
        dtype = precision if kind == "f" else None
        if kind == "c" and precision is not None:
            dtype = arrays.with_precision(torch.complex128, precision)
        outputs.append(arrays.to_tensor(array, dtype, device, call.copy))
    if not call.copy and len(outputs) > 1:
        arrays.separate(outputs)
    return outputs


def _reorder(call: Binding, leaves: dict[nests.Path, Any], paths: list[nests.Path]) -> list[Any]:
    if leaves.keys() != set(paths):
        got, expected = (
            ", ".join(f"output{templates.subscripts(path)}" for path in group)
            for group in (leaves, paths)
        )
        raise RuntimeError(
            f"`{call.name}` returned {got}, but {expected} was expected: the result must be "
            "nested alike for every example, and as `output_shapes` says."
        )
    return [leaves[path] for path in paths]


def per_input(call: Binding, source: str, returned: Any, wanted: Sequence[bool]) -> Sequence[Any]:
    """Match what a rule returned, one entry per positional argument, to the tensor inputs."""
    args = None if call.arguments is None else call.arguments[0]
    if call.arity == 1 and _is_bare(returned, BARE if args is None else args[0]):
        returned = (returned,)
    elif (
        not isinstance(returned, (tuple, list))
        or len(returned) < call.arity
        or any(extra is not None for extra in returned[call.arity :])
    ):
        names = ", ".join(argument_name(call.signature, i) for i in range(call.arity))
        raise RuntimeError(
            f"{source} of `{call.name}` returned {templates.describe(returned)}, but it must "
            f"return a gradient or None for each of the {call.arity} positional inputs: {names}."
        )
    if args is None:
        return returned[: call.arity]  # type: ignore[no-any-return]
    entries = [None] * len(wanted)
    for i, (by_keyword, position, *path) in enumerate(call.input_paths):
        if wanted[i] and not by_keyword:
            try:
                entries[i] = templates.pick(returned[position], args[position], tuple(path))
            except LookupError as error:
                raise misfit(call, source, input_name(call, i), error) from None
    return entries


def per_output(call: Binding, source: str, returned: Any) -> list[Any]:
    """Match what a rule returned, nested like the result, to the outputs."""
    entries = [None] * len(call.output_likes)
    for i, path in enumerate(call.output_paths or ()):
        if inexact(call.output_likes[i][1]):
            try:
                entries[i] = templates.pick(returned, call.result, path)
            except LookupError as error:
                raise misfit(call, source, output_name(call, i), error) from None
    return entries


def read_gradients(
    call: Binding, source: str, returned: Any, wanted: Sequence[bool], batch: Shape = ()
) -> Group:
    gradients: list[Tensor | None] = []
    for i, entry in enumerate(per_input(call, source, returned, wanted)):
        if entry is None or not wanted[i]:
            gradients.append(None)
            continue
        try:
            if i in call.patterns:
                entry = call.patterns[i].sample(entry)
            gradients.append(arrays.to_derivative(entry, call.input_likes[i], batch, call.copy))
        except Unfit as unfit:
            raise misfit(call, source, input_name(call, i), unfit) from None
    if not call.copy and len(gradients) > 1:
        arrays.separate(gradients)
    return gradients


def read_tangents(call: Binding, source: str, returned: Any, batch: Shape = ()) -> Group:
    tangents = per_output(call, source, returned)
    for i, entry in enumerate(tangents):
        if entry is not None:
            try:
                tangents[i] = arrays.to_derivative(entry, call.output_likes[i], batch, call.copy)
            except Unfit as unfit:
                raise misfit(call, source, output_name(call, i), unfit) from None
    if not call.copy and len(tangents) > 1:
        arrays.separate(tangents)
    return tangents


def _is_output(leaf: Any) -> bool:
    return leaf is not None and not isinstance(leaf, str)


def _is_bare(returned: Any, argument: Any) -> bool:
    """Tell the gradient of a lone argument from a sequence that holds it."""
    if not isinstance(returned, (tuple, list)):
        return True
    if isinstance(argument, (tuple, list)):
        return len(returned) == len(argument)
    return isinstance(returned, list) and len(returned) != 1 and all(map(np.isscalar, returned))

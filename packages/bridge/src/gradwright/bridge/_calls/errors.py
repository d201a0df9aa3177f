"""Naming the culprit in an error message."""

import inspect
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from .._data import templates
from .._shared import nests
from .binding import BARE_PATHS, Binding

_ATOMS = frozenset({nests.Placeholder, type(None), bool, int, float, str})


def require_callable(name: str, value: Any) -> None:
    if not callable(value):
        raise TypeError(f"`{name}` must be callable, but got {templates.describe(value)}.")


def require_positive(name: str, number: Any) -> None:
    if not (isinstance(number, (int, float)) and number > 0):
        raise ValueError(f"`{name}` must be a positive number, but got {number!r}.")


def require_dense(call: Binding, i: int, t: Tensor) -> None:
    if t.layout is not torch.strided or t.is_meta or t.is_nested or t.is_quantized:
        kinds = {"meta": t.is_meta, "nested": t.is_nested, "quantized": t.is_quantized}
        raise TypeError(
            f"`{call.name}` got a {next((k for k in kinds if kinds[k]), 'sparse')} tensor for "
            f"{input_name(call, i)}; expected a dense tensor that holds its values, "
            "or a sparse COO, CSR or CSC matrix."
        )


def require_visible(call: Binding) -> None:
    """Refuse a trainable tensor in a container that `templates` does not open."""
    args, kwargs = call.arguments
    if _ATOMS.issuperset(map(type, (*args, *kwargs.values()))):
        return
    leaves, paths, _ = templates.flatten(call.arguments, lambda leaf: type(leaf) not in _ATOMS)
    for leaf, path in zip(leaves, paths, strict=True):
        if isinstance(leaf, (set, frozenset, Mapping, SimpleNamespace)):
            held = vars(leaf) if isinstance(leaf, SimpleNamespace) else leaf
            values = list(held.values() if isinstance(held, Mapping) else held)
            if templates.flatten(values, lambda t: isinstance(t, Tensor) and t.requires_grad)[0]:
                raise TypeError(
                    f"`{call.name}` got a trainable tensor inside a {type(leaf).__name__}, "
                    f"in {_place(call, path)}. Use a tuple, list, dict or dataclass, or detach it."
                )


def misfit(call: Binding, source: str, where: str, problem: Exception) -> RuntimeError:
    return RuntimeError(f"For {where}, {source} of `{call.name}` returned {problem}.")


def input_name(call: Binding, i: int) -> str:
    return _place(call, (0, i) if call.arguments is None else call.input_paths[i])


def _place(call: Binding, where: nests.Path) -> str:
    by_keyword, key, *path = where
    name = f"keyword `{key}`" if by_keyword else argument_name(call.signature, key)
    return name + templates.subscripts(tuple(path))


def output_name(call: Binding, i: int) -> str:
    path = (call.output_paths or BARE_PATHS)[i]
    return f"output{templates.subscripts(path)}" if path else "the output"


def argument_name(signature: Callable[[], inspect.Signature], position: int) -> str:
    try:
        parameters = signature().parameters.values()
    except (TypeError, ValueError):  # built-in functions may have no signature
        return f"argument {position}"
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return f"argument {position}" + (f" (`{names[position]}`)" if position < len(names) else "")

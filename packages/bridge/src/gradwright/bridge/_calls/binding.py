"""How the tensors of a call, which autograd sees as flat lists, are nested for the user."""

import inspect
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from .._data import sparse, templates
from .._data.arrays import CPU, Group, Like, Shape, inexact, zeros
from .._shared import nests
from .._shared.nests import is_tensor

BARE = nests.Placeholder(0)  # the template of a lone array
BARE_PATHS: list[nests.Path] = [()]


class Binding:
    """The nesting, shapes and dtypes of a call's arguments and result. It holds no tensor."""

    name: str
    copy = True
    precision: torch.dtype | None = None  # of the outputs; None keeps NumPy's

    arguments: Any = None  # the template of (args, kwargs); None if all are positional tensors
    input_paths: list[nests.Path]
    input_likes: list[Like]
    patterns: Mapping[int, sparse.Pattern] = MappingProxyType({})  # of the sparse inputs
    arity: int
    result: Any = None  # the template of the result, known once the function has returned
    output_paths: list[nests.Path] | None = None
    output_likes: list[Like]

    def signature(self) -> inspect.Signature:
        """Return the signature that gives the arguments their names in error messages."""
        raise NotImplementedError

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Tensor]:
        """Record the arguments, and return the tensors among them."""
        self.arity = len(args)
        inputs: Sequence[Tensor] = args
        plain = not kwargs
        for arg in args:
            plain = plain and isinstance(arg, Tensor)
        if not plain:
            inputs, self.input_paths, self.arguments = templates.flatten((args, kwargs), is_tensor)
        for i, t in enumerate(inputs):
            if t.layout is not torch.strided and sparse.is_matrix(t):
                pattern, values = sparse.split(t)
                inputs = [*inputs[:i], values, *inputs[i + 1 :]]
                self.patterns = {**self.patterns, i: pattern}
        self.input_likes = [
            (() if t.is_nested else t.shape, t.dtype, CPU if t.is_cpu else t.device) for t in inputs
        ]
        return inputs

    def unflatten(self, values: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        """Return the args and kwargs with `values` in place of the tensors."""
        if self.patterns:
            values = self.with_patterns(values)
        if self.arguments is None:
            return values, {}
        args, kwargs = nests.fill(self.own(self.arguments), values)
        return args, kwargs

    def own(self, tree: Any) -> Any:
        """Return the arguments other than tensors as user code is to get them."""
        return tree

    def with_patterns(self, values: Sequence[Any]) -> list[Any]:
        """Put the sparse inputs together again: an array for SciPy, or a tensor for torch."""
        values = list(values)
        for i, pattern in self.patterns.items():
            values[i] = (pattern.to_torch if is_tensor(values[i]) else pattern.to_scipy)(values[i])
        return values

    def all_cotangents(self, cotangents: Group, batch: Shape = ()) -> list[Tensor]:
        """Give unused outputs a zero cotangent."""
        likes = self.output_likes
        return [zeros(likes[i], batch) if t is None else t for i, t in enumerate(cotangents)]

    @property
    def inexact_outputs(self) -> list[bool]:
        return [inexact(dtype) for _, dtype, _ in self.output_likes]

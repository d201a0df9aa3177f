"""How the tensors of a call, which autograd sees as flat lists, are nested for the user."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._data import trees
from .._data.arrays import CPU, Group, Like, Shape, inexact, is_tensor, zeros

BARE = trees.Placeholder(0)  # the template of a lone array
BARE_PATHS: list[trees.Path] = [()]


class Binding:
    """The nesting, shapes and dtypes of a call's arguments and result. It holds no tensor."""

    name: str
    copy = True
    precision: torch.dtype | None = None  # of the outputs; None keeps NumPy's

    arguments: Any = None  # the template of (args, kwargs); None if all are positional tensors
    input_paths: list[trees.Path]
    input_likes: list[Like]
    arity: int
    result: Any = None  # the template of the result, known once the function has returned
    output_paths: list[trees.Path] | None = None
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
            inputs, self.input_paths, self.arguments = trees.flatten((args, kwargs), is_tensor)
        self.input_likes = [
            (() if t.is_nested else t.shape, t.dtype, CPU if t.is_cpu else t.device) for t in inputs
        ]
        return inputs

    def unflatten(self, values: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        """Return the args and kwargs with `values` in place of the tensors."""
        if self.arguments is None:
            return values, {}
        args, kwargs = trees.fill(self.arguments, values)
        return args, kwargs

    def all_cotangents(self, cotangents: Group, batch: Shape = ()) -> list[Tensor]:
        """Give unused outputs a zero cotangent."""
        likes = self.output_likes
        return [zeros(likes[i], batch) if t is None else t for i, t in enumerate(cotangents)]

    @property
    def inexact_outputs(self) -> list[bool]:
        return [inexact(dtype) for _, dtype, _ in self.output_likes]

"""A call of a NumPy function whose outputs take the precision of its inputs."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._data.arrays import Array, on_host, precision_of, to_array
from .._shared import nests
from .call import Call


class ArrayCall(Call):
    function: Callable[..., Any]

    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Tensor]:
        inputs = Call.bind(self, args, kwargs)
        self.precision = precision_of([like[1] for like in self.input_likes])
        if self.arguments is not None:
            self.arguments = self.own(self.arguments)
        return inputs

    def own(self, tree: Any) -> Any:
        """Copy the arrays in a tree, unless the user opted out of copies."""
        return (
            nests.map_leaves(lambda array: array.copy("K"), tree, is_array) if self.copy else tree
        )

    def to_array(self, tensor: Tensor) -> Array:
        if tensor.dtype is torch.float16:  # LAPACK and most of SciPy refuse half precision
            tensor = tensor.float()
        return to_array(tensor, self.copy)

    def to_arrays(self, tensors: Sequence[Tensor]) -> list[Array]:
        return [self.to_array(tensor) for tensor in on_host(tensors)]

    def call_function(self, inputs: Sequence[Tensor]) -> Any:
        args, kwargs = self.unflatten(self.to_arrays(inputs))
        return self.function(*args, **kwargs)


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray)

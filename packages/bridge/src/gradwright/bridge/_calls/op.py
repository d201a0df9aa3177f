"""What a call, and a compiled graph, need to know about ops."""

import uuid
import weakref
from typing import Any

import torch
from torch import Tensor

from .._data.arrays import CPU
from .._shared import nests
from .._shared.nests import is_tensor
from .call import Call

# A compiled graph can hold only plain values, so it refers to an op by key.
ops_by_key: "weakref.WeakValueDictionary[str, NodeOp]" = weakref.WeakValueDictionary()


class Op:
    """A differentiable function of tensors. Used as a rule, it is given tensors, not arrays."""

    __name__: str

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.__name__}>"


class NodeOp(Op):
    """An op of which each call is one node of the graph."""

    _output_shapes: Any

    def _register(self) -> None:
        self._key = uuid.uuid4().hex
        ops_by_key[self._key] = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._register()

    def _new_call(self) -> Call:
        raise NotImplementedError


def declared_outputs(op: NodeOp, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return empty tensors nested like the result, as `output_shapes` declares it."""
    shapes = op._output_shapes
    shapes = shapes(*args, **kwargs) if callable(shapes) else shapes
    inputs = [leaf for leaf in plain_leaves((tuple(args), kwargs)) if is_tensor(leaf)]
    is_complex = any(t.is_complex() for t in inputs)
    return _as_tensors(shapes, torch.complex128 if is_complex else torch.float64)


def plain_leaves(node: Any) -> list[Any]:
    if type(node) not in (tuple, list, dict):
        return [node]
    children = node.values() if isinstance(node, dict) else node
    return [leaf for child in children for leaf in plain_leaves(child)]


def _as_tensors(shapes: Any, dtype: torch.dtype) -> Any:
    if shapes is None or isinstance(shapes, Tensor):
        return shapes
    if isinstance(shapes, dict):
        return {key: _as_tensors(child, dtype) for key, child in shapes.items()}
    if not isinstance(shapes, (tuple, list)):
        raise TypeError(f"`output_shapes` must hold shapes or tensors, but holds {shapes!r}.")
    if all(isinstance(n, (int, torch.SymInt)) for n in shapes):
        return torch.empty(tuple(shapes), dtype=dtype, device=CPU)
    return nests.rebuild(shapes, [(i, _as_tensors(part, dtype)) for i, part in enumerate(shapes)])

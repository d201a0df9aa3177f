"""What a call, and a compiled graph, need to know about ops."""

import uuid
import weakref
from typing import Any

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

"""Noticing a tensor that is being differentiated, and that user code reads without being passed it.

No derivative can reach such a tensor. So the op's outputs are tied to it by a node that raises,
which autograd runs only if a derivative with respect to that tensor is asked for.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._autograd.node import Guard, run
from .._data.arrays import CPU, inexact
from .._shared import torch_private as private
from .._shared.undo import interruptible

# Of their other tensor arguments, these take only the shape or the dtype.
_READ_FIRST_ONLY = ("to", "type_as", "expand_as", "view_as", "reshape_as")
_DETACH = (torch.detach, Tensor.detach, Tensor.data.__get__)  # type: ignore[attr-defined]


class Reads(TorchFunctionMode):
    """Notes the differentiated tensors whose values the code reads, but which it did not make.

    With `trusts_detach`, a detached tensor counts only once its values leave torch.
    """

    def __init__(self, own: Sequence[Tensor] = (), trusts_detach: bool = False) -> None:
        super().__init__()
        self.trusts_detach = trusts_detach
        self._made = {id(t) for t in own}  # an older tensor is alive throughout, so has another id
        self._first_node = private.next_sequence_number()
        self._read: dict[int, weakref.ref[Tensor]] = {}
        self._detached: dict[int, tuple[Tensor, list[Tensor]]] = {}  # each with its origins

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name == "__get__" and not isinstance(attribute := func(*args), Tensor):
            return attribute
        tensors = list(_tensors((*args, *kwargs.values())))
        used = tensors[:1] if name in _READ_FIRST_ONLY else tensors
        used = used[1:] if name.endswith("_like") or name.startswith("new_") else used
        foreign = [t for t in used if id(t) not in self._made and self._is_foreign(t)]
        result = self.call(func, args, kwargs, tensors)
        results = list(_tensors([result]))
        self._made.update(id(t) for t in results if not any(t is other for other in foreign))
        if foreign or self._detached:
            origins = [o for t in used for o in self._detached.get(id(t), (t, ()))[1]]
            if self.trusts_detach and func in _DETACH:
                origins, foreign = origins + foreign, []
            results = [t for t in results if inexact(t.dtype)]
            self._detached.update((id(t), (t, origins)) for t in results if origins)
            if isinstance(result, (float, complex, list, np.ndarray)):
                self._read.update((id(t), weakref.ref(t)) for t in foreign + origins)
            elif results or name == "__setitem__":
                self._read.update((id(t), weakref.ref(t)) for t in foreign)
        return result

    def call(self, func: Any, args: Any, kwargs: Any, tensors: Sequence[Tensor]) -> Any:
        return func(*args, **kwargs)

    def _is_foreign(self, t: Tensor) -> bool:
        if not t.requires_grad:  # only the node that raises can tell whether it has a tangent
            return inexact(t.dtype) and (
                private.in_forward_mode() or private.is_tracked_by_transform(t)
            )
        if t.grad_fn is None:
            return True
        # TorchScript and custom Functions make tensors out of this mode's sight.
        made = range(self._first_node, private.next_sequence_number())
        return private.sequence_number(t.grad_fn) not in made

    def found(self) -> list[Tensor]:
        """Return those that outlive the code. Transforms that it began have ended by now."""
        alive = [t for reference in self._read.values() if (t := reference()) is not None]
        return [t for t in alive if not private.is_wrapped(t) or private.is_tracked_by_transform(t)]


def _tensors(arguments: Sequence[Any]) -> Iterator[Tensor]:
    for argument in arguments:
        if isinstance(argument, Tensor):
            yield argument
        elif isinstance(argument, (tuple, list)):
            yield from _tensors(argument)


@interruptible
def call_watched(found: list[Tensor], function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call NumPy code, and add to `found` the differentiated tensors that it reads."""
    with Reads() as reads:
        result = function(*args, **kwargs)
    found += reads.found()
    return result


class _Tie(Guard):
    def evaluate(self, operands: Sequence[Any]) -> Sequence[Tensor]:
        return [torch.zeros(self.batch, device=CPU)]


def tied(outputs: Sequence[Tensor], others: Sequence[Tensor], message: str) -> list[Tensor]:
    """Return the same outputs, whose derivatives with respect to `others` raise `message`."""
    (zero,) = run(_Tie(message), list({id(t): t for t in others}.values()))
    return [t + zero.to(t) if inexact(t.dtype) else t for t in outputs]

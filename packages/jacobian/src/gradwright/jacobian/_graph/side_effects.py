"""Catching a custom backward, or a hook, that writes `.grad` by itself, as reversible layers do."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._shared import torch_private as private
from .._shared.undo import Undo
from .graph import Graph

_WHOLE_PASSES = (Tensor.backward, torch.autograd.backward)


class GradWrites(TorchFunctionMode):
    """Around a backward pass, puts back every `.grad` that Python code in the pass has changed.

    Such a gradient bypasses the graph, and is not told apart by objective. So it is an error if it
    is for a tensor that `wanted` accepts.
    """

    def __init__(self, wanted: Callable[[Tensor], bool], undo: Undo) -> None:
        super().__init__()
        self._wanted = wanted
        # Each leaf's `.grad`, and the stand-in and its version. Temporary leaves may die meanwhile.
        self._before: dict[int, tuple[weakref.ref[Tensor], Tensor | None, Tensor | None, int]] = {}
        self._culprit = "a hook"
        undo.later(self._put_back)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _WHOLE_PASSES:
            starts = [args[0]] if isinstance(args[0], Tensor) else args[0]
            starts = [t for t in starts if isinstance(t, Tensor) and t.requires_grad]
            self._set_aside(Graph(starts).leaves())
        elif getattr(func, "__self__", None) is Tensor.grad and args[0].is_leaf:
            self._set_aside(args[:1])
        return func(*args, **(kwargs or {}))

    def _set_aside(self, leaves: Iterable[Tensor]) -> None:
        if (node := private.running_node()) is not None:
            self._culprit = node.name()
        for leaf in leaves:
            if (known := self._before.get(id(leaf))) is None or known[0]() is not leaf:
                grad = leaf.grad
                copy = None if grad is None else grad.clone()
                version = 0 if copy is None else private.version_of(copy)
                self._before[id(leaf)] = weakref.ref(leaf), grad, copy, version
                leaf.grad = copy

    def _put_back(self) -> list[Tensor]:
        """Return the leaves that were written to."""
        written = []
        for reference, grad, copy, version in self._before.values():
            if (leaf := reference()) is not None:
                is_changed = copy is not None and private.version_of(copy) != version
                if is_changed or leaf.grad is not copy:
                    written.append(leaf)
                leaf.grad = grad
        self._before.clear()
        return written

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        written = self._put_back()
        if error[0] is None and (leaf := next(filter(self._wanted, written), None)) is not None:
            raise RuntimeError(
                f"{self._culprit} writes the .grad of a tensor of shape {tuple(leaf.shape)} by "
                "itself, as reversible layers do, so autograd cannot tell what each objective adds "
                "to it. Make that tensor an argument of the Function and return its gradient (use "
                "torch.autograd.grad inside), or leave it out of `inputs`."
            )

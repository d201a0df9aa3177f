"""Change torch's state for the length of one pass, and put it back even after Ctrl-C."""

import gc
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ._torch_private import mend_default_device, unobserved

Result = TypeVar("Result")


class Changes:
    """What has to be undone after a pass. Each way of undoing is harmless if it runs twice."""

    def __init__(self) -> None:
        self.undo: list[Callable[[], object]] = []
        self._handles: list[RemovableHandle] = []

    def hook(self, register: Callable[[Any], RemovableHandle], hook: Callable[..., Any]) -> None:
        # `map` leaves no bytecode, and so no interrupt, between registering and recording.
        self._handles.extend(map(register, [hook]))

    def protect_grads(self, *, leaves: bool) -> None:
        """Have `.grad` put back on tensors that called `retain_grad`, and on leaves if asked.

        No node lists the former, and a backward that calls `backward()` reaches leaves outside the
        graph. So they are found through the garbage collector.
        """
        before: list[tuple[Tensor, Tensor | None]] = []

        def set_aside() -> None:
            tensors = (item for item in gc.get_objects() if issubclass(type(item), Tensor))
            for t in tensors:
                if t.retains_grad or (leaves and t.requires_grad and t.is_leaf):
                    before.append((t, t.grad))
                    if t.is_leaf and t.grad is not None:  # A leaf's is added to in place.
                        t.grad = t.grad.detach().clone()

        def put_back() -> None:
            for tensor, gradient in before:
                if tensor.grad is not gradient:
                    tensor.grad = gradient

        self.undo.append(lambda: unobserved(put_back))
        unobserved(set_aside)

    def revert(self) -> None:
        for handle in self._handles:
            handle.remove()
        for undo in reversed(self.undo):
            undo()
        self._handles, self.undo = [], []
        mend_default_device()


def with_changes(run: Callable[[Changes], Result]) -> Result:
    """Call `run`, and revert what it changed.

    Not a context manager, because an interrupt inside `__exit__` would skip the rest of it.
    """
    changes = Changes()
    try:
        try:
            return run(changes)
        finally:
            changes.revert()
    finally:
        changes.revert()

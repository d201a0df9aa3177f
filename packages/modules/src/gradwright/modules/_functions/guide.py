"""What a ready-made mapping adds to its rules, to see a whole call of the model."""

from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

from torch.autograd.graph import Node

from .spellings import Spelling


@runtime_checkable
class Guide(Protocol):
    """A value in the mapping that `override` takes. Its key means nothing."""

    def start(self, inputs: list[Node]) -> None:
        """The model is called, with arguments whose gradients arrive at `inputs`."""

    def call(
        self,
        spelling: Spelling,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        run: Callable[..., Any],
    ) -> Any:
        """The model calls a torch function. Return `run(args)`, perhaps with other `args`."""

    def finish(self, result: Any, nodes: list[Node]) -> None:
        """The model returns `result`, having made `nodes`."""

"""Notice where a ruled op's result should have shared memory with its input.

A rule needs a graph node of its own, so a ruled `h.view(-1)` returns a copy. If one of the two
is changed in place, plain torch would have changed both, so reading the other is then an error.
"""

from typing import Any

import torch
from torch import Tensor

from .._shared import nests
from .._shared.torch_private import layers_of, version_of


class Copies:
    """The copies that ruled ops have made during one call of a model."""

    def __init__(self) -> None:
        # By storage: the op, an alias of the other side, and that side's version at the time.
        self.partners: dict[Any, list[tuple[str, Tensor, int]]] = {}
        self.sources: dict[Any, list[Tensor]] = {}  # by a copy's storage: what it stems from

    def note(self, op: str, arguments: Any, plain: Any, ruled: Any) -> None:
        """`plain` is what the op returned, and `ruled` what the model gets in its place."""
        for shared, copied in zip(_memories(plain), _memories(ruled), strict=False):
            home = shared.untyped_storage()
            if home is not copied.untyped_storage() and any(
                home is tensor.untyped_storage() for tensor in _memories(arguments)
            ):
                sources = [_alias(shared), *self.sources.get(home, ())]
                self.sources[copied.untyped_storage()] = sources
                for source in sources:
                    for side, other in ((source, _alias(copied)), (copied, source)):
                        entries = self.partners.setdefault(side.untyped_storage(), [])
                        entries.append((op, other, version_of(other)))

    def forget(self, target: Tensor, value: Any) -> None:
        """`h[i] += 1` ends by assigning the changed copy to `h[i]`, which joins them again."""
        for base in _memories(target):
            for copied in _memories(value):
                entries = self.partners.get(base.untyped_storage(), [])
                home = copied.untyped_storage()
                entries[:] = [entry for entry in entries if entry[1].untyped_storage() is not home]

    def check(self, values: Any) -> None:
        for tensor in _memories(values):
            for op, other, then in self.partners.get(tensor.untyped_storage(), ()):
                if version_of(other) != then:
                    raise RuntimeError(
                        f"under its rule, the function `{op}` returns a copy where torch shares "
                        "memory with the input, and the model reads one of the two after changing "
                        "the other in place; change it out of place, or leave this key out"
                    )


def _alias(tensor: Tensor) -> Tensor:
    """It shares the count of changes, and keeps no graph alive."""
    return layers_of(tensor.detach())[-1]


def _memories(value: Any) -> list[Tensor]:
    """The dense tensors in `value`, outside their `torch.func` wrappers."""
    tensors = [layers_of(leaf)[-1] for leaf in nests.leaves(value) if isinstance(leaf, Tensor)]
    plain = (Tensor, torch.nn.Parameter)
    return [t for t in tensors if type(t) in plain and t.layout is torch.strided]

"""Why a gradient is missing, zero or NaN. This file has what `explain` returns."""

from dataclasses import dataclass
from enum import Enum


class Reason(str, Enum):
    """The state of one input's gradient. Each member equals its lower-case name."""

    OK = "ok"
    """The gradient is finite and not all zero."""
    NOT_A_TENSOR = "not_a_tensor"
    """The input is None or another kind of object."""
    NOT_FLOATING_POINT = "not_floating_point"
    """The input has an integer or bool dtype."""
    FROZEN = "frozen"
    """The input does not require grad."""
    NO_GRAD = "no_grad"
    """No output has a graph: made under `no_grad`, detached, or truly constant."""
    INFERENCE_MODE = "inference_mode"
    """The outputs were made under `inference_mode`."""
    HIDDEN_BY_TRANSFORM = "hidden_by_transform"
    """`torch.vmap` or a `torch.func` transform hides the graph."""
    NOT_IN_GRAPH = "not_in_graph"
    """The outputs have a graph, and the input is not in it."""
    DERIVED_FROM_USED = "derived_from_used"
    """The input is a slice, view, copy or cast of the tensor that was used."""
    GRAPH_FREED = "graph_freed"
    """An earlier backward pass freed saved tensors on the way to the input."""
    MODIFIED_IN_PLACE = "modified_in_place"
    """A tensor saved on the way to the input was overwritten."""
    BACKWARD_FAILS = "backward_fails"
    """The backward pass raises another error on the way to the input."""
    VANISHES = "vanishes"
    """The input is in the graph, and its gradient is all zero or None."""
    NON_FINITE = "non_finite"
    """The gradient holds NaN or inf."""

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """One input's verdict. It prints as a sentence or two for people.

    Attributes:
        name: The input's key or parameter name, or `inputs[i]`.
        reason: The verdict, for programs.
        message: The cause and the remedy. Its wording may change between releases.
        op: The op at fault, such as `"sqrt"`, where there is one.
    """

    name: str
    reason: Reason
    message: str
    op: str | None = None

    @property
    def ok(self) -> bool:
        """Whether the gradient is finite and not all zero."""
        return self.reason is Reason.OK

    def __repr__(self) -> str:
        return f"{self.name}: {self.message}"

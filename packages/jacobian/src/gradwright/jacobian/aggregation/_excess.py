"""ExcessMTL."""

import weakref
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._linalg.precision import at_least_float32, plain_modes
from ._base import check_matrix
from ._options import Check, integer, number
from ._stateful import Remembering

_EPS = 1e-7

# For each aggregator, the tensors whose columns it saw last. They are no part of its state.
_columns: "weakref.WeakKeyDictionary[ExcessMTL, list[weakref.ref[Tensor]]]" = (
    weakref.WeakKeyDictionary()
)
_OTHER_COLUMNS = (
    "ExcessMTL keeps a sum for each column of the Jacobian, so every step must be by the same "
    "parameters in the same order, but {}. List them, as in `inputs=model.trunk`, or call "
    "`reset()`."
)


class ExcessMTL(Remembering):
    """A convex combination whose weights grow for the tasks that are furthest from their optimum.

    That distance is estimated as `g H⁻¹ g`, with H the root of the summed squared gradients, and is
    taken relative to its first value. So it needs J, and keeps a second matrix of J's size. From
    He et al., "Robust Multi-Task Learning with Excess Risks".

    Args:
        robust_step_size: How fast the logarithms of the weights follow those distances.
        n_warmup_steps: For so many calls the weights stay equal, and the distances' mean is then
            taken as their first value.

    Attributes:
        latest_weights: The weights of the last call. They are not state.
    """

    _width = 3  # the weight's logarithm, the sum of the first distances, and the number of steps
    _options: ClassVar[dict[str, Check]] = {
        "robust_step_size": number(strict=True),
        "n_warmup_steps": integer(0),
    }
    latest_weights: Tensor | None = None

    def __init__(self, robust_step_size: float = 1.0, n_warmup_steps: int = 0) -> None:
        super().__init__()
        self.robust_step_size, self.n_warmup_steps = robust_step_size, n_warmup_steps
        self.reset()

    def reset(self) -> None:
        """Forget the weights and the squared gradients, and warm up again."""
        super().reset()
        self._squares = torch.zeros(0, 0, device="cpu")

    def get_extra_state(self) -> Any:
        return {"objectives": super().get_extra_state(), "squares": self._squares.clone()}

    def set_extra_state(self, state: Any) -> None:
        if not isinstance(state, dict) or state.keys() != {"objectives", "squares"}:
            raise ValueError(f"This is not the state of an ExcessMTL: {state!r}.")
        super().set_extra_state(state["objectives"])
        self._squares = state["squares"].detach().clone()

    def _follow(self, inputs: Sequence[Tensor] | None) -> None:
        """Check that the next Jacobian, by `inputs` or else by features, has the same columns."""
        if inputs is None:
            raise TypeError(
                "ExcessMTL keeps a sum for each column of the Jacobian, but with `at` the columns "
                "are new samples in every step. Use `inputs`, or another aggregator."
            )
        before, now = [id(ref()) for ref in _columns.get(self, ())], list(map(id, inputs))
        if len(self._state) and before != now and not set(before).isdisjoint(now):
            raise ValueError(_OTHER_COLUMNS.format("this one's differ from the last one's"))
        _columns[self] = list(map(weakref.ref, inputs))

    def forward(self, matrix: Tensor) -> Tensor:
        self.latest_weights = weights = self.weigh(matrix)
        with plain_modes([matrix]):
            return (weights @ matrix.to(weights)).to(matrix.dtype)

    def weigh(self, matrix: Tensor) -> Tensor:
        """Take a step with the Jacobian `matrix: [m, n]`, and return the weights `[m]`."""
        check_matrix(matrix)
        m, n = matrix.shape
        if self._squares.shape[1] != n:
            if len(self._state) and self._names is not None:
                change = f"{self._squares.shape[1]} columns have become {n}"
                raise ValueError(_OTHER_COLUMNS.format(change))
            self.reset()
            self._squares = self._squares.new_zeros(0, n)
        with plain_modes([matrix]):
            fresh = matrix.to(at_least_float32(matrix.dtype)).square()
            stored = self._squares.to(fresh)
            in_order = self._names is None and len(stored) == m  # which spares copies of J's size
            summed = fresh + (stored if in_order else self.recall(stored, m))
            distances = fresh.div_((summed + _EPS).sqrt_()).sum(1).to("cpu", torch.float64)
            if not distances.isfinite().all():
                return fresh.new_full((m,), torch.nan)
            state = self._stepped(*self.recall(self._state, m).unbind(1), distances=distances)
            self._squares = summed if in_order else self.remember(stored, summed)
            self._state = self.remember(self._state, state)
            return state[:, 0].softmax(0).to(fresh)

    def _stepped(self, logs: Tensor, first: Tensor, steps: Tensor, *, distances: Tensor) -> Tensor:
        span = max(1, self.n_warmup_steps)
        # Without a warm-up, the first step has nothing to be relative to and counts as it is.
        early = distances * (self.n_warmup_steps == 0)
        rates = torch.where(steps < span, early, distances / (first / span + _EPS))
        grown = logs + self.robust_step_size * rates
        grown += logs.logsumexp(0) - grown.logsumexp(0)  # Absent objectives keep their share.
        return torch.stack([grown, first + distances * (steps < span), steps + 1], 1)

"""Scalarisers whose weights change during training. All their state is in `state_dict()`."""

import copy
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..aggregation._options import Check, number
from ._base import Entries, Scalarizer, Values, fitted, stacked

Shape = int | Sequence[int]


class UW(Scalarizer):
    """`Σ (exp(-s) · value + s) / 2`, where each value's log-variance s is learned.

    Give its parameters to the optimiser. From Kendall et al., "Multi-Task Learning Using
    Uncertainty to Weigh Losses for Scene Geometry and Semantics".

    Args:
        shape: That of the values.
    """

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.log_var = nn.Parameter(torch.zeros(shape))

    def reset(self) -> None:
        """Make the weights equal again."""
        nn.init.zeros_(self.log_var)

    def forward(self, values: Values, /) -> Tensor:
        return _balanced(values, -self.log_var) / 2


class IMTLL(Scalarizer):
    """`Σ exp(s) · value - s`, where each value's log-scale s is learned.

    Give its parameters to the optimiser. From Liu et al., "Towards Impartial Multi-task Learning".

    Args:
        shape: That of the values.
    """

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.log_scale = nn.Parameter(torch.zeros(shape))

    def reset(self) -> None:
        """Make the weights equal again."""
        nn.init.zeros_(self.log_scale)

    def forward(self, values: Values, /) -> Tensor:
        return _balanced(values, self.log_scale)


def _balanced(values: Values, log_scales: Tensor) -> Tensor:
    values = stacked(values)
    log_scales = fitted("this scalariser's parameter", log_scales, values)
    return (log_scales.exp() * values - log_scales).sum()


class DWA(Scalarizer):
    """A weighted sum that favours the values which fell least between the last two epochs.

    Call `step()` after each epoch. A batch that is not finite is left out of the means. From Liu
    et al., "End-to-End Multi-Task Learning with Attention".

    Args:
        temperature: The weights are m times the softmax of `last / before last / temperature`.
    """

    _options: ClassVar[dict[str, Check]] = {"temperature": number(strict=True)}

    def __init__(self, temperature: float = 2.0) -> None:
        super().__init__()
        self.temperature = temperature
        self.reset()

    def reset(self) -> None:
        """Forget all epochs."""
        self._means: list[Tensor] = []
        self._sums: Tensor | None = None  # this epoch's: of the values, and of ones

    def get_extra_state(self) -> Any:
        return {"means": list(self._means), "sums": self._sums}

    def set_extra_state(self, state: Any) -> None:
        self._means, self._sums = list(state["means"]), state["sums"]

    def forward(self, values: Values, /) -> Tensor:
        values = stacked(values)
        means = [fitted("earlier values", mean, values) for mean in self._means]
        batch = torch.stack([values.detach(), torch.ones_like(values)]).double()
        batch = torch.where(batch.isfinite().all(), batch, 0)
        if self._sums is not None:
            fitted("earlier values", self._sums[0], values)
            batch += self._sums.to(batch)
        self._sums = batch
        if len(means) < 2:
            return values.sum()
        rates = torch.where(means[0] == 0, 1, means[1] / means[0]).flatten()
        return len(rates) * ((rates / self.temperature).softmax(0) * values.flatten()).sum()

    def step(self) -> None:
        """End an epoch."""
        if self._sums is not None and self._sums[1].all():
            self._means = [*self._means[-1:], self._sums[0] / self._sums[1]]
        self._sums = None


class FAMO(Scalarizer):
    """A weighted sum of the values' logarithms, whose weights make them all fall at one rate.

    Its gradient is a convex combination of the values' gradients. After the optimiser's step, call
    `update` with the same batch's new values. From Liu et al., "FAMO: Fast Adaptive Multitask
    Optimization".

    Args:
        shape: That of the values.
        min_losses: A lower bound of each value, by default 0.
        lr: That of the Adam which learns the weights' logits.
        weight_decay: Likewise.
    """

    _options: ClassVar[dict[str, Check]] = {"lr": number(), "weight_decay": number()}

    def __init__(
        self,
        shape: Shape,
        min_losses: Entries | None = None,
        lr: float = 0.025,
        weight_decay: float = 0.001,
    ) -> None:
        super().__init__()
        self._logits = torch.zeros(shape, dtype=torch.float64, device="cpu")
        self.min_losses = torch.zeros_like(self._logits) if min_losses is None else min_losses
        if (given := torch.as_tensor(self.min_losses).shape) != self._logits.shape:
            raise ValueError(f"`min_losses` must have shape {shape}, but has {tuple(given)}.")
        self.lr, self.weight_decay = lr, weight_decay
        self.reset()

    def reset(self) -> None:
        """Make the weights equal again."""
        self._logits = torch.zeros_like(self._logits)
        self._adam = torch.optim.Adam([self._logits])
        self._before: Tensor | None = None

    def get_extra_state(self) -> Any:
        adam = self._adam.state_dict()
        return copy.deepcopy({"logits": self._logits, "adam": adam, "before": self._before})

    def set_extra_state(self, state: Any) -> None:
        self._logits.copy_(fitted("the stored logits", state["logits"], self._logits))
        self._adam.load_state_dict(copy.deepcopy(state["adam"]))
        self._before = state["before"]

    def forward(self, values: Values, /) -> Tensor:
        gaps = self._gaps(values)
        self._before = gaps.detach()
        shares = self._shares().to(gaps)
        return (shares * gaps.log()).sum() / (shares / self._before).sum()

    def update(self, values: Values, /) -> None:
        """Move weight to the values that fell least since the last call, if all are finite."""
        if self._before is None:
            raise ValueError("`update` needs the values from before the step: call the FAMO first.")
        after = self._gaps(values).detach().to(self._logits)
        falls, shares = self._before.to(after).log() - after.log(), self._shares()
        if falls.isfinite().all():
            self._logits.grad = shares * (falls - (shares * falls).sum())  # of `shares · falls`
            self._adam.param_groups[0].update(lr=self.lr, weight_decay=self.weight_decay)
            self._adam.step()
            self._logits.grad = None

    def _shares(self) -> Tensor:
        return self._logits.flatten().softmax(0).view_as(self._logits)

    def _gaps(self, values: Values) -> Tensor:
        values = stacked(values)
        gaps = values - fitted("`min_losses`", self.min_losses, values) + 1e-8
        if (gaps <= 0).any():
            raise ValueError(f"`values` must not be below `min_losses`, but are {values.tolist()}.")
        return gaps

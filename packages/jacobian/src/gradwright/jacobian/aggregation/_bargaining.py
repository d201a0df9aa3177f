"""FairGrad and Nash-MTL, which solve `G w = w^(-1/α)`; Nash-MTL is the case α = 1."""

import math
from typing import ClassVar

import torch
from torch import Tensor

from ._base import GramianAggregator
from ._cosines import definite, directions, is_stationary
from ._options import Check, integer, number, optional
from ._quadratic import warn_unconverged

_MAX_STEPS = 200


class FairGrad(GramianAggregator):
    """The update that maximises the α-fair utility of the objectives' gains `J d`.

    From Ban and Ji, "Fair Resource Allocation in Multi-Task Learning". Zero rows are left out, and
    the update is 0 if no direction improves all the others.

    Args:
        alpha: 0 gives the mean and 1 proportional fairness; large values approach max-min fairness.
        max_iters: The most Newton steps to take; by default 200. About 10 are usual.
    """

    _options: ClassVar[dict[str, Check]] = {"alpha": number(), "max_iters": optional(integer(1))}

    def __init__(self, alpha: float, max_iters: int | None = None) -> None:
        super().__init__()
        self.alpha = alpha
        self.max_iters = max_iters

    def solve(self, gramian: Tensor) -> Tensor:
        if not self.alpha:
            return gramian.new_full((len(gramian),), 1 / len(gramian))
        return _bargain(gramian, self.alpha, self.max_iters or _MAX_STEPS, "FairGrad")


class NashMTL(GramianAggregator):
    """The Nash bargaining solution, which maximises the product of the objectives' gains `J d`.

    From Navon et al., "Multi-Task Learning as a Bargaining Game". Zero rows are left out, and the
    update is 0 if no direction improves all the others.

    Args:
        n_tasks: The number of rows.
        max_norm: The update, of norm `√n_tasks`, is clipped to this norm. 0 turns that off.
        update_weights_every: The weights are solved for once in this many calls.
        optim_niter: The most Newton steps to take. About 10 are usual.
    """

    _options: ClassVar[dict[str, Check]] = {
        "n_tasks": integer(1),
        "max_norm": number(),
        "update_weights_every": integer(1),
        "optim_niter": integer(1),
    }

    def __init__(
        self,
        n_tasks: int,
        max_norm: float = 1.0,
        update_weights_every: int = 1,
        optim_niter: int = _MAX_STEPS,
    ) -> None:
        super().__init__()
        self.n_tasks = n_tasks
        self.max_norm = max_norm
        self.update_weights_every = update_weights_every
        self.optim_niter = optim_niter
        self.reset()

    def reset(self) -> None:
        """Forget the count of calls and the stored weights."""
        self._calls = 0
        self._stored = torch.zeros(self.n_tasks, dtype=torch.float64, device="cpu")

    def get_extra_state(self) -> Tensor:
        """Return the count of calls, followed by the stored weights."""
        return torch.cat([self._stored.new_tensor([self._calls]), self._stored])

    def set_extra_state(self, state: Tensor) -> None:
        if not isinstance(state, Tensor) or state.shape != (1 + self.n_tasks,):
            raise ValueError(
                f"The state of a NashMTL with n_tasks={self.n_tasks} must be a tensor of shape "
                f"({1 + self.n_tasks},), but is {state!r}."
            )
        self._calls = int(state[0])
        self._stored = state[1:].detach().to("cpu", torch.float64, copy=True)

    def check_rows(self, m: int) -> None:
        if m != self.n_tasks:
            raise ValueError(f"`n_tasks` is {self.n_tasks}, but the Jacobian has {m} rows.")

    def solve(self, gramian: Tensor) -> Tensor:
        due = self._calls % self.update_weights_every == 0
        # Reusing weights of 0 would halt training until the next solve.
        if due or not self._stored.any() or len(self._stored) != len(gramian):
            self._stored = _bargain(gramian, 1, self.optim_niter, "NashMTL")
        self._calls += 1
        norm = math.sqrt(max(float(self._stored @ gramian @ self._stored), 0))
        return self._stored * (self.max_norm / norm if norm > self.max_norm > 0 else 1)


def _bargain(gramian: Tensor, alpha: float, max_steps: int, name: str) -> Tensor:
    """Solve `G w = w^(-1/α)` by Newton's method.

    With `z = norms · w` and the cosines C, the equations are `y = C z` and
    `α log y + log z = (1 - α) log norms`. Keeping the gains y as unknowns of their own lets the
    method start where `C z` is not positive.
    """
    found, nothing = directions(gramian), gramian.new_zeros(len(gramian))
    if not len(found.rows) or is_stationary(cosines := definite(found.cosines)):
        return nothing
    target = (1 - alpha) * found.norms.log()
    z = y = (target / (1 + alpha)).exp()  # right for orthogonal rows
    for _ in range(max_steps):
        gap = (target - z.log()) / alpha - y.log()
        system = cosines + (y / z / alpha).diag()
        scale = system.diagonal().rsqrt()
        right = scale * (y * (1 + gap) - cosines @ z)
        growth = scale * torch.linalg.solve_ex(system * scale * scale[:, None], right)[0] / z
        # Both changes are relative, and the step keeps z and y positive.
        changes = torch.stack([growth, gap - growth / alpha])
        step = 0.9 / max(-float(changes.min()), 0.9)
        z, y = z * (1 + step * changes[0]), y * (1 + step * changes[1])
        if changes.abs().max() < 1e-6:  # what remains is about its square
            break
    else:
        warn_unconverged(name)
    return found.spread(z / found.norms)

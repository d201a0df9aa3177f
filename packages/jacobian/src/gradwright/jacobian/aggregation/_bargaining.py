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
        n_tasks: The number of rows. Of named objectives, fewer may be present.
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
        self._calls, self._remembered = 0, ()
        self._stored = torch.zeros(self.n_tasks, dtype=torch.float64, device="cpu")

    def get_extra_state(self) -> Tensor:
        """Return the count of calls, followed by the stored weights."""
        return torch.cat([self._stored.new_tensor([self._calls]), self._stored])

    def set_extra_state(self, state: Tensor) -> None:
        count = len(self._remembered) or self.n_tasks
        if not isinstance(state, Tensor) or state.shape != (1 + count,):
            raise ValueError(
                f"The state of a NashMTL with n_tasks={self.n_tasks} must be a tensor of shape "
                f"({1 + count},), but is {state!r}."
            )
        self._calls = int(state[0])
        self._stored = state[1:].detach().to("cpu", torch.float64, copy=True)

    def check_rows(self, m: int) -> None:
        if m > self.n_tasks or (m < self.n_tasks and self.row_names is None):
            raise ValueError(f"`n_tasks` is {self.n_tasks}, but the Jacobian has {m} rows.")

    def solve(self, gramian: Tensor) -> Tensor:
        due = self._calls % self.update_weights_every == 0
        weights = self.recall(self._stored, len(gramian))
        # Reusing weights of 0 would halt training until the next solve, or shut out a newcomer.
        if due or not (weights.any() if self.row_names is None else weights.all()):
            weights = _bargain(gramian, 1, self.optim_niter, "NashMTL")
            self._stored = self.remember(self._stored, weights)
        self._calls += 1
        norm = math.sqrt(max(float(weights @ gramian @ weights), 0))
        return weights * (self.max_norm / norm if norm > self.max_norm > 0 else 1)


def _bargain(gramian: Tensor, alpha: float, max_steps: int, name: str) -> Tensor:
    """Solve `G w = w^(-1/α)` by Newton's method.

    With `z = norms · w` and the cosines C, that is `C z = y`, where each pair `(z, y)` lies on the
    curve `log z + α log y = (1 - α) log norm`. The unknown is `t = z - y`: it is unconstrained, and
    z and y change no faster than it, however many orders of magnitude they span.
    """
    found, nothing = directions(gramian), gramian.new_zeros(len(gramian))
    if not len(found.rows) or is_stationary(cosines := definite(found.cosines)):
        return nothing
    levels, magnitudes = ((1 - alpha) * found.norms.log()).tolist(), cosines.abs()

    def evaluate(t: Tensor) -> tuple[Tensor, Tensor, Tensor, float]:
        pairs = [_on_curve(*point, alpha) for point in zip(t.tolist(), levels, strict=True)]
        z, y = t.new_tensor(pairs).T
        rounding = 1e-13 * torch.addmv(y, magnitudes, z)
        residual = torch.addmv(y, cosines, z, alpha=-1)
        residual.masked_fill_(residual.abs() <= rounding, 0)
        return z, y, residual, math.hypot(*residual.tolist())

    t = torch.zeros_like(found.norms)  # right for orthogonal rows
    z, y, residual, error = evaluate(t)
    for _ in range(max_steps):
        if not error:
            break
        slope = alpha * z / (alpha * z + y)  # dz / dt
        step = torch.linalg.solve_ex(cosines * slope + (1 - slope).diag(), residual)[0]
        for halvings in range(30):
            trial = torch.add(t, step, alpha=0.5**halvings)
            z, y, residual, reached = evaluate(trial)
            if reached < error:
                break
        t, error = trial, reached
    if error:
        warn_unconverged(name)
    return found.spread(z / found.norms)


def _on_curve(t: float, level: float, alpha: float) -> tuple[float, float]:
    """Return the positive z and y with `z - y = t` and `log z + α log y = level`."""
    # The equation is convex in u, the logarithm of the smaller, so Newton's method falls to it.
    of_small, of_large = (alpha, 1.0) if t > 0 else (1.0, alpha)
    u = level / (1 + alpha)
    if t:
        u = min(u, (level - of_large * math.log(abs(t))) / of_small)
        for _ in range(50):
            small = math.exp(u)
            large = abs(t) + small
            excess = of_small * u + of_large * math.log(large) - level
            step = excess / (of_small + of_large * small / large)
            u -= step
            if step < 1e-9:
                break
    small = math.exp(u)
    return (t + small, small) if t > 0 else (small, small - t)

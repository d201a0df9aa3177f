"""Minimising `x A x / 2 + q x` over `x ≥ 0`, for one positive definite A and many q.

The solution has a slope `y = A x + q ≥ 0` that is zero on its support, where `x > 0`. Given the
support, x takes one linear solve. Three methods look for it, each for the programs that the
cheaper one before it left over.
"""

import math
import warnings

import torch
from torch import Tensor

# Elements in one batch of linear systems. This bounds the memory, and keeps it in cache.
_BATCH = 2**18
# Up to this many elements in all systems together, the number of calls decides the time.
_FEW = 2**12
# A round of pivoting takes as long as this many reflections: for its calls, and for solving
# systems of full size.
_PIVOT_CALLS, _PIVOT_COST = 10, 150
_PIVOT_ROUNDS = 12
_STEPS_PER_ROW = 30
_BURST = 8
_ROUNDING = 1e-15
_SETTLED = 1e-12
# With larger entries, a solution that goes through the inverse would lose too many digits.
_LARGEST_INVERSE = 1e5


def minimize_nonnegative(matrix: Tensor, linear: Tensor, support: Tensor | None = None) -> Tensor:
    """Return x, `[k, m]`, for `matrix: [m, m]` with a diagonal of about 1 and `linear: [k, m]`.

    `support` is a guess of `x > 0`.
    """
    k, m = linear.shape
    if support is not None or k == 1 or k * m * m <= _FEW:
        return _pivot(matrix, linear, linear < 0 if support is None else support)
    factor = torch.linalg.cholesky(matrix)
    signed, settled = _reflect(matrix, linear, math.exp(2 * factor.diagonal().log().mean()))
    if settled:
        return signed.clamp_min_(0)
    support = signed > 0
    if 2 * support.count_nonzero() > k * m:
        inverse = torch.cholesky_inverse(factor)
        if inverse.max() < _LARGEST_INVERSE:
            # `x = A⁻¹ y - A⁻¹ q` is the same kind of program in y, whose support is the smaller.
            unconstrained = (linear @ inverse).neg_()
            slope = _pivot(inverse, unconstrained, ~support)
            return unconstrained.addmm_(slope, inverse).clamp_min_(0).masked_fill_(slope > 0, 0)
    return _pivot(matrix, linear, support)


def warn_unconverged(what: str) -> None:
    warnings.warn(
        f"{what} did not converge, so this step's weights are approximate.",
        RuntimeWarning,
        stacklevel=2,
    )


def _reflect(matrix: Tensor, linear: Tensor, shift: float) -> tuple[Tensor, bool]:
    """Approach `z = x - y / ρ` with one matrix product a step, and say whether it was reached.

    As `x = (|z| + z) / 2` and `y = ρ (|z| - z) / 2`, the equation `y = A x + q` reads
    `z = (ρ + A)⁻¹ ((ρ - A) |z| - 2 q)`. That map is a contraction for any `shift` ρ > 0, and a
    fast one near the geometric mean of A's eigenvalues. It stops where pivoting would finish
    sooner.
    """
    m, shift = len(matrix), max(shift, 1e-2)
    shifted = matrix.clone()
    shifted.diagonal().add_(shift)
    reflection = torch.cholesky_inverse(torch.linalg.cholesky(shifted))
    signed = offset = (linear @ reflection).mul_(-2)
    reflection.mul_(2 * shift).diagonal().sub_(1)
    scale = offset.abs().amax(1, keepdim=True).clamp_min_(1e-300)
    change = 1.0
    for steps in range(_BURST, _PIVOT_COST, _BURST):
        for _ in range(_BURST):
            before, signed = signed, torch.addmm(offset, signed.abs(), reflection)
        earlier, change = change, float((signed - before).div_(scale).abs_().max())
        if change <= _SETTLED:
            return signed, True
        bursts = math.log(change / _SETTLED) / max(math.log(earlier / change), 1e-9)
        if bursts * _BURST > _PIVOT_CALLS:
            sizes = (signed > 0).sum(1).tolist()
            cost = _PIVOT_COST * (min(max(sizes), m - min(sizes)) / m) ** 2
            # The slower the iteration, the longer its signs take to be worth pivoting from.
            if bursts * _BURST > _PIVOT_CALLS + cost and 2 * steps >= cost:
                break
    return signed, False


def _pivot(matrix: Tensor, linear: Tensor, support: Tensor, rounds: int = _PIVOT_ROUNDS) -> Tensor:
    """Block pivoting: move every index with a wrong sign in or out of the support at once."""
    k, m = linear.shape
    if k * m * m <= _FEW and rounds == _PIVOT_ROUNDS:
        # `y - A x = q`, solved for x on the support and y off it, takes the fewest calls.
        negated, identity = -matrix, torch.eye(m, dtype=matrix.dtype, device="cpu")
        basis, right = support[:, None], linear[:, :, None]
        for _ in range(rounds):
            basic = torch.linalg.solve_ex(torch.where(basis, negated, identity), right)[0].mT
            if float(basic.min()) >= 0:
                return torch.where(basis, basic, 0)[:, 0]
            basis = basis ^ (basic < 0)
        support = basis[:, 0]
    x = _on_support(matrix, linear, support)
    wrong = torch.where(support, x < 0, _descends(matrix, linear, x))
    (left,) = wrong.any(1).nonzero(as_tuple=True)
    if len(left) and rounds:
        x[left] = _pivot(matrix, linear[left], (support ^ wrong)[left], rounds - 1)
    else:
        # Block pivoting can cycle.
        for at in left.tolist():
            x[at] = _descend(matrix, linear[at, None], x[at, None].clamp_min(0))[0]
    return x


def _descend(matrix: Tensor, linear: Tensor, x: Tensor) -> Tensor:
    """Lawson and Hanson's method for one program, `[1, m]`: no step raises the objective."""
    support, refused = x > 0, torch.zeros_like(x, dtype=torch.bool)
    for _ in range(_STEPS_PER_ROW * len(matrix)):
        target = _on_support(matrix, linear, support)
        blocked = support & (target <= 0)
        if (newcomer := blocked & (x == 0)).any():
            # Only rounding made its slope negative.
            refused |= newcomer
            support &= ~newcomer
        elif blocked.any():
            share, first = torch.where(blocked, x / (x - target), torch.inf).min(1)
            x = x.lerp(target, share).clamp_min_(0).index_fill_(1, first, 0)
            support = x > 0
            refused.zero_()
        else:
            x = target
            candidates = _descends(matrix, linear, x) & ~(support | refused)
            if not candidates.any():
                return x
            support[0, (torch.addmm(linear, x, matrix) * candidates).argmin()] = True
    warn_unconverged("The aggregator's quadratic program")
    return x


def _descends(matrix: Tensor, linear: Tensor, x: Tensor) -> Tensor:
    """Return where the slope is negative by more than its rounding error."""
    noise = torch.addmm(linear.abs(), x.abs(), matrix.abs(), beta=_ROUNDING, alpha=_ROUNDING)
    return noise.add_(linear).addmm_(x, matrix) < 0


def _on_support(matrix: Tensor, linear: Tensor, support: Tensor) -> Tensor:
    """Return the x that is zero off `support`, and whose slope is zero on it."""
    size = max(int(support.sum(1).max()), 1)
    if len(linear) > (batch := max(_BATCH // size**2, 1)):
        parts = zip(linear.split(batch), support.split(batch), strict=True)
        return torch.cat([_on_support(matrix, *part) for part in parts])
    # Each system is cut down to its support, and padded to `size` with columns of the identity.
    mask, kept = support.to(linear.dtype).topk(size, sorted=False)
    pairs = torch.add(kept[:, None], kept[:, :, None], alpha=len(matrix)).flatten()
    systems = matrix.flatten().index_select(0, pairs).view(-1, size, size)
    systems.mul_(mask[:, None]).diagonal(dim1=1, dim2=2).add_(1 - mask)
    solution = torch.linalg.solve_ex(systems, linear.gather(1, kept)[:, :, None])[0][:, :, 0]
    return torch.zeros_like(linear).scatter_(1, kept, solution.mul_(mask).neg_())

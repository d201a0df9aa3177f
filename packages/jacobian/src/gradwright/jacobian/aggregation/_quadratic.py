"""Minimising `x A x / 2 + q x` over `x ≥ 0`, for one positive definite A and many q.

The solution has a slope `y = A x + q ≥ 0` that is zero on its support, where `x > 0`. Given the
support, x takes one linear solve. Three methods look for it, each for the programs that the
cheaper one before it left over.
"""

import warnings

import torch
from torch import Tensor

# Elements in one batch of linear systems. This bounds the memory, and keeps it in cache.
_BATCH = 2**18
# Up to this many elements in all systems together, the number of calls decides the time.
_FEW = 2**11
# A round of pivoting on systems of full size takes as long as this many reflections.
_PIVOT_COST = 250
_PIVOT_ROUNDS = 12
_BURST = 8
_ROUNDING = 1e-15
_SETTLED = 1e-13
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
    signed, settled = _reflect(matrix, linear, float(factor.diagonal().log().mean().mul(2).exp()))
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
    fast one near the geometric mean of A's eigenvalues. It runs until it has cost as much as
    pivoting would.
    """
    m, shift = len(matrix), max(shift, 1e-2)
    shifted = matrix.clone()
    shifted.diagonal().add_(shift)
    reflection = torch.cholesky_inverse(torch.linalg.cholesky(shifted))
    signed = offset = (linear @ reflection).mul_(-2)
    reflection.mul_(2 * shift).diagonal().sub_(1)
    tolerance = _SETTLED * offset.abs().amax(1, keepdim=True)
    for steps in range(_BURST, _PIVOT_COST, _BURST):
        for _ in range(_BURST):
            before, signed = signed, torch.addmm(offset, signed.abs(), reflection)
        if (signed - before).abs_().sub_(tolerance).max() <= 0:
            return signed, True
        sizes = (signed > 0).sum(1)
        unknowns = min(int(sizes.max()), m - int(sizes.min()))
        if steps >= _PIVOT_COST * (unknowns / m) ** 2:
            break
    return signed, False


def _pivot(matrix: Tensor, linear: Tensor, support: Tensor, rounds: int = _PIVOT_ROUNDS) -> Tensor:
    """Block pivoting: move every index with a wrong sign in or out of the support at once."""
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
    for _ in range(20 * len(matrix) + 20):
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
    k, m = linear.shape
    if k * m * m <= _FEW:
        return _solve_masked(matrix, linear, support)
    x = torch.zeros_like(linear)
    order = support.argsort(dim=1, descending=True, stable=True)
    # Programs with supports of like size share a batch, so that little of it is padding.
    sizes, programs = support.sum(1).sort(descending=True)
    start = 0
    while start < k and (size := int(sizes[start])):
        batch = programs[start : start + max(1, _BATCH // (size * m)), None]
        kept = order[batch[:, 0], :size]
        systems = matrix.index_select(0, kept.flatten()).view(-1, size, m)
        systems = systems.gather(2, kept[:, None].expand(-1, size, -1))
        x[batch, kept] = _solve_masked(systems, linear[batch, kept], support[batch, kept])
        start += len(batch)
    return x


def _solve_masked(systems: Tensor, linear: Tensor, support: Tensor) -> Tensor:
    mask = support.to(linear.dtype)
    systems = systems * mask[:, None]
    systems.diagonal(dim1=1, dim2=2).add_(1 - mask)
    solution: Tensor = torch.linalg.solve_ex(systems, linear[:, :, None])[0][:, :, 0]
    return solution.mul_(mask).neg_()

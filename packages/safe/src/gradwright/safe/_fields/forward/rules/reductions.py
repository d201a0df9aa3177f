"""Ops that combine the elements along some dims."""

import math

import torch

from ...._shared.graph import op_name
from ..jet import Jet, NotCoveredError, inner, reshaped, summed, widened
from ..step import Step, rule
from .pointwise import chained


@rule("sum mean")
def _sum(step: Step) -> Jet:
    jet, dims, dtype = step.jet, step.dims(), step.results[0].dtype
    # A sum in half precision may overflow where the mean does not.
    wide = torch.promote_types(torch.promote_types(jet.slopes.dtype, dtype), torch.float32)
    total = reshaped(summed(jet.map(lambda t: t.to(wide)), dims), step.shape)
    count = math.prod(jet.shape[dim] for dim in dims)
    return total.map(lambda t: t / count) if op_name(step.node) == "mean" else total


@rule("cumsum")
def _cumsum(step: Step) -> Jet:
    return widened(step.jet, [step.dim()]).map(lambda t: t.cumsum(step.dim()))


@rule("linalg_vector_norm norm")
def _norm(step: Step) -> Jet:
    jet, dims, x = step.jet, step.dims(), step.saved("self")
    if step.saved("ord", "p", default=2) not in (2, None) or x.is_complex():
        raise NotCoveredError
    kept = [1 if dim in dims else jet.shape[dim] for dim in range(-jet.ndim, 0)]
    norm = step.saved("result").reshape(kept)
    at_zero = norm == 0
    divisor = norm.masked_fill(at_zero, 1)
    result = summed(jet.map(lambda t: t * (x / divisor)), dims)
    speed = inner(jet.slopes, jet.slopes).sum(dims, keepdim=True)
    curvature = (speed - inner(result.slopes, result.slopes)) / divisor
    # A vector that stays at zero, as a particle's offset from itself does, has a constant norm.
    # One that passes through zero has no derivatives.
    moves = speed if jet.laplacian is None else speed + jet.laplacian.abs().sum(dims, keepdim=True)
    curvature = curvature.masked_fill(at_zero & (moves != 0), math.nan)
    return reshaped(result.curved(curvature), step.shape)


@rule("softmax safe_softmax log_softmax")
def _softmax(step: Step) -> Jet:
    dim, result = step.dim(), step.saved("result")
    is_log = op_name(step.node) == "log_softmax"
    weights = result.exp() if is_log else result
    log = widened(step.jet, [dim]).map(lambda t: t - (t * weights).sum(dim, keepdim=True))
    log = log.curved(-(weights * inner(log.slopes, log.slopes)).sum(dim, keepdim=True))
    return log if is_log else chained(log, weights, weights)

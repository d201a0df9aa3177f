"""The backward of each faulty op, in plain ops whose derivatives are right at every order.

A fused op's backward treats saved statistics as constants, or masks a special point. Its value is
right, but its own derivatives are not. Each formula here reads what the op's node saved, and gives
a function from the node's cotangents to its gradients.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import torch_private as private

Gradients = Sequence[Tensor | None]
# From a node's cotangents to its gradients, in the order of its edges.
Backward = Callable[[Gradients], Gradients]
# Gives what a node saved under the first of some names that it has, or None.
Saved = Callable[..., Any]


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _backward_of(forward: Callable[..., Tensor | Gradients], *operands: Tensor | None) -> Backward:
    def backward(cotangents: Gradients) -> Gradients:
        # The inner pass ends at these aliases, so it runs none of the user's nodes or hooks.
        aliases = [None if t is None else t.view_as(t) for t in operands]
        results = forward(*aliases)
        pairs = zip([results] if isinstance(results, Tensor) else results, cotangents, strict=False)
        live = {y: c for y, c in pairs if y is not None and c is not None and y.requires_grad}
        wanted = [t for t in aliases if t is not None and t.requires_grad]
        found = torch.autograd.grad(
            list(live), wanted, list(live.values()), create_graph=True, allow_unused=True
        )
        gradient_of = dict(zip(map(id, wanted), found, strict=True))
        return [gradient_of.get(id(t)) for t in aliases]

    return backward


def _normalisation_gradients(
    cotangent: Tensor,
    x: Tensor,
    weight: Tensor | None,
    *,
    over: list[int],
    weight_shape: Sequence[int],
    inverse_deviation: Callable[[Tensor], Tensor],
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `x`, weight and bias, for `(x - mean) / deviation * weight + bias`."""
    x = _widened(x)
    cotangent = cotangent.to(x.dtype)
    centred = x - x.mean(over, keepdim=True)
    scale = inverse_deviation(centred.square().mean(over, keepdim=True))
    unit = centred * scale
    g = cotangent if weight is None else cotangent * weight.reshape(weight_shape)
    of_x = scale * (g - g.mean(over, keepdim=True) - unit * (g * unit).mean(over, keepdim=True))
    of_weight, of_bias = (t.sum_to_size(weight_shape) for t in (cotangent * unit, cotangent))
    return of_x, of_weight, of_bias


def layer_norm_gradients(saved: Saved) -> Callable[..., Gradients]:
    shape, known = saved("normalized_shape"), saved("rstd", "result2").detach()

    def inverse_deviation(variance: Tensor) -> Tensor:
        # The node does not keep eps, but it does keep (variance + eps) ** -0.5.
        padded = known.to(variance).view_as(variance) ** -2
        return torch.rsqrt(variance - variance.detach() + padded)

    return partial(
        _normalisation_gradients,
        over=list(range(-len(shape), 0)),
        weight_shape=shape,
        inverse_deviation=inverse_deviation,
    )


def batch_norm_gradients(saved: Saved) -> Callable[..., Gradients]:
    eps = saved("eps", "epsilon")

    def gradients(cotangent: Tensor, x: Tensor, weight: Tensor | None) -> Gradients:
        of_x, of_weight, of_bias = _normalisation_gradients(
            cotangent,
            x,
            weight,
            over=[0, *range(2, x.ndim)],
            weight_shape=[x.shape[1], *[1] * (x.ndim - 2)],
            inverse_deviation=lambda variance: (variance + eps).rsqrt(),
        )
        return of_x, of_weight.reshape(-1), of_bias.reshape(-1)

    return gradients


_GradientsOf = Callable[[Saved], Callable[..., Gradients]]


def normalisation(gradients_of: _GradientsOf, saved: Saved) -> Backward:
    gradients, x, weight = gradients_of(saved), saved("input"), saved("weight")
    return lambda cotangents: gradients(cotangents[0], x, weight)


def normalisation_backward(
    gradients_of: _GradientsOf, edges: Sequence[int], saved: Saved
) -> Backward:
    """For the node that a plain pass with `create_graph` leaves behind a normalisation.

    `edges` gives the positions, among that node's edges, of the cotangent, input and weight.
    """
    operands = saved("grad_out", "grad_output"), saved("input"), saved("weight")
    backward = _backward_of(gradients_of(saved), *operands)

    def in_edge_order(cotangents: Gradients) -> Gradients:
        found = dict(zip(edges, backward(cotangents), strict=True))
        return [found.get(i) for i in range(max(edges) + 1)]

    return in_edge_order


def weight_norm(saved: Saved) -> Backward:
    def forward(v: Tensor, g: Tensor) -> Tensor:
        wide = _widened(v)
        return wide * (g.reshape(shape) * wide.square().sum_to_size(shape).rsqrt())

    shape = [size if i == saved("dim") else 1 for i, size in enumerate(saved("v").shape)]
    return _backward_of(forward, saved("v"), saved("g"))


def _log_add_exp(a: Tensor, b: Tensor, log_base: float = 1.0) -> Tensor:
    a, b = (t.clamp(min=torch.finfo(torch.result_type(t, 1.0)).min) for t in (a, b))
    top = torch.maximum(a, b).detach()
    return top + (((a - top) * log_base).exp() + ((b - top) * log_base).exp()).log() / log_base


def logaddexp(log_base: float, saved: Saved) -> Backward:
    return _backward_of(partial(_log_add_exp, log_base=log_base), saved("self"), saved("other"))


def logcumsumexp(saved: Saved) -> Backward:
    def forward(x: Tensor) -> Tensor:
        # After each round, an entry covers twice as many of those before it.
        x, reach = x.movedim(dim, 0), 1
        while reach < len(x):
            x, reach = torch.cat([x[:reach], _log_add_exp(x[reach:], x[:-reach])]), 2 * reach
        return x.movedim(0, dim)

    dim = saved("dim")
    return _backward_of(forward, saved("self"))


def _series_near_zero(
    function: Callable[[Tensor], Tensor], power: int, coefficients: Sequence[float], saved: Saved
) -> Backward:
    """For a `function` that is `x ** power * Σ_k coefficients[k] * x ** 2k` around 0."""

    def forward(x: Tensor) -> Tensor:
        near = x.abs() < 0.25
        small = torch.where(near, x, 0)
        series = torch.zeros_like(x)
        for coefficient in reversed(coefficients):
            series = series * small.square() + coefficient
        return torch.where(near, series * small**power, function(torch.where(near, 1, x)))

    return _backward_of(forward, saved("self"))


sinc = partial(
    _series_near_zero,
    torch.sinc,
    0,
    [(-(math.pi**2)) ** k / math.factorial(2 * k + 1) for k in range(10)],
)
i1 = partial(
    _series_near_zero,
    torch.special.i1,
    1,
    [0.5 ** (2 * k + 1) / (math.factorial(k) * math.factorial(k + 1)) for k in range(8)],
)
j1 = partial(
    _series_near_zero,
    torch.special.bessel_j1,
    1,
    [0.5 * (-0.25) ** k / (math.factorial(k) * math.factorial(k + 1)) for k in range(8)],
)


def mish(saved: Saved) -> Backward:
    def forward(x: Tensor) -> Tensor:
        # tanh(softplus(x)) is (1 - s²) / (1 + s²) for s = sigmoid(-x), and nothing here overflows.
        wide = _widened(x)
        s = (-wide).sigmoid()
        return wide * wide.sigmoid() * (1 + s) / (1 + s * s)

    return _backward_of(forward, saved("self"))


def pdist(saved: Saved) -> Backward:
    def forward(x: Tensor) -> Tensor:
        rows, columns = torch.triu_indices(len(x), len(x), 1, device=x.device)
        offsets = x[rows] - x[columns]
        # Points that coincide get no gradient, as in torch, and no NaN from the norm of 0.
        offsets = offsets.masked_fill((offsets == 0).all(-1, keepdim=True), 1)
        distances: Tensor = torch.linalg.vector_norm(offsets, p, -1)
        return distances

    p = saved("p")
    return _backward_of(forward, saved("self"))


def power(saved: Saved) -> Backward:
    def forward(x: Tensor, exponent: Tensor) -> Tensor:
        # torch masks the gradient of the base where the exponent is 0, and with it the mixed term.
        masked = (exponent == 0) & (x > 0)
        through_log = (exponent * torch.where(masked, x, 1).log()).exp()
        return torch.where(masked, through_log, torch.where(masked, 1, x) ** exponent)

    x, exponent = saved("self"), saved("exponent")
    if exponent.requires_grad:
        return _backward_of(forward, x, exponent)
    # Behind that mask lies 0 ** -1, which the next derivative multiplies by zero.
    return _backward_of(lambda x: torch.where(exponent == 0, 1, x) ** exponent, x)


def plain_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float | None,
    causal: bool,
) -> Tensor:
    """What the fused kernels compute where there is no dropout."""
    query, key, value = map(_widened, (query, key, value))
    if (group := query.shape[-3] // key.shape[-3]) > 1:
        key, value = (t.repeat_interleave(group, -3) for t in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    scores = scores if mask is None else scores + mask
    if causal:
        later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = scores.masked_fill(later, -math.inf)
    if mask is None:
        return scores.softmax(-1) @ value
    blind = scores.isneginf().all(-1, keepdim=True)  # These queries give zeros.
    return scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0) @ value


def attention(saved: Saved) -> Backward:
    """The CPU's fused kernel, which is chosen only where there is no dropout."""
    scale, mask, causal = map(saved, ("scale", "attn_mask", "is_causal"))
    forward = partial(plain_attention, mask=mask, scale=scale, causal=causal)
    return _backward_of(forward, *map(saved, ("query", "key", "value")))


def determinant(saved: Saved) -> Backward:
    def forward(matrix: Tensor) -> Tensor:
        # Bird's algorithm, which does not divide.
        product = matrix
        for _ in range(matrix.shape[-1] - 1):
            diagonal = product.diagonal(0, -2, -1)
            later = diagonal.sum(-1, keepdim=True) - diagonal.cumsum(-1)
            product = (later.diag_embed() - product.triu(1)) @ matrix
        return product[..., 0, 0]

    return _backward_of(forward, saved("A"))


def sparse_from_values(saved: Saved) -> Backward:
    """For `sparse_coo_tensor`: each value gets the cotangent's entry at its index."""

    def backward(cotangents: Gradients) -> Gradients:
        cotangent = cotangents[0]
        assert cotangent is not None
        if not cotangent.is_sparse:
            return [cotangent.to_dense()[tuple(indices)]]
        cotangent = cotangent.coalesce()
        values, present, wanted = cotangent.values(), flat(cotangent.indices()), flat(indices)
        at = torch.searchsorted(present, wanted)
        at = at.where(torch.isin(wanted, present), len(values))
        return [torch.cat([values, values.new_zeros(1, *values.shape[1:])])[at]]

    def flat(indices: Tensor) -> Tensor:
        strides = [math.prod(matrix.shape[i + 1 : len(indices)]) for i in range(len(indices))]
        return (indices * indices.new_tensor(strides)[:, None]).sum(0)

    matrix = saved("result")
    indices = private.stored_indices(matrix)
    return backward


def values_of_compressed(saved: Saved) -> Backward:
    """For `values()` of a CSR matrix and its kin: the cotangent takes the matrix's pattern."""
    matrix = saved("self").detach()
    if matrix.layout in (torch.sparse_csr, torch.sparse_bsr):
        pattern = matrix.crow_indices(), matrix.col_indices()
    else:
        pattern = matrix.ccol_indices(), matrix.row_indices()
    build = partial(
        torch.sparse_compressed_tensor, *pattern, layout=matrix.layout, check_invariants=False
    )
    return lambda cotangents: [build(c, matrix.shape) for c in cotangents if c is not None]

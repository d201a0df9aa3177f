"""The ops whose derivatives torch gets wrong, and what is done about each.

A fused op's backward treats saved statistics as constants, or masks a special point. Its value is
right, but its own derivatives are not. To *mend* such a node is to replace the gradients that it
returns by the same numbers computed with plain ops, whose derivatives are right at every order.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import Node

from ._graph import op_name
from ._torch_private import saved, without_overrides

Gradients = Sequence[Tensor | None]
# From a node's cotangents to its gradients, in the order of its edges.
Backward = Callable[[Gradients], Gradients]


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
    dtype = torch.promote_types(x.dtype, torch.float32)
    x, cotangent = x.to(dtype), cotangent.to(dtype)
    centred = x - x.mean(over, keepdim=True)
    scale = inverse_deviation(centred.square().mean(over, keepdim=True))
    unit = centred * scale
    g = cotangent if weight is None else cotangent * weight.reshape(weight_shape)
    by_x = scale * (g - g.mean(over, keepdim=True) - unit * (g * unit).mean(over, keepdim=True))
    by_weight, by_bias = (t.sum_to_size(weight_shape) for t in (cotangent * unit, cotangent))
    return by_x, by_weight, by_bias


def _layer_norm_gradients(node: Node) -> Callable[..., Gradients]:
    shape, known = saved(node, "normalized_shape"), saved(node, "rstd", "result2").detach()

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


def _batch_norm_gradients(node: Node) -> Callable[..., Gradients] | None:
    if saved(node, "training", "train", "update") is False:
        return None  # Running statistics really are constants.
    eps = saved(node, "eps", "epsilon")

    def gradients(cotangent: Tensor, x: Tensor, weight: Tensor | None) -> Gradients:
        by_x, by_weight, by_bias = _normalisation_gradients(
            cotangent,
            x,
            weight,
            over=[0, *range(2, x.ndim)],
            weight_shape=[x.shape[1], *[1] * (x.ndim - 2)],
            inverse_deviation=lambda variance: (variance + eps).rsqrt(),
        )
        return by_x, by_weight.flatten(), by_bias.flatten()

    return gradients


_GradientsOf = Callable[[Node], Callable[..., Gradients] | None]


def _normalisation(gradients_of: _GradientsOf, node: Node) -> Backward | None:
    if (gradients := gradients_of(node)) is None:
        return None
    x, weight = saved(node, "input"), saved(node, "weight")
    return lambda cotangents: gradients(cotangents[0], x, weight)


def _normalisation_backward(
    gradients_of: _GradientsOf, edges: Sequence[int], node: Node
) -> Backward | None:
    """For the node that a plain pass with `create_graph` leaves behind a normalisation.

    `edges` gives the positions, among that node's edges, of the cotangent, input and weight.
    """
    if (gradients := gradients_of(node)) is None:
        return None
    operands = saved(node, "grad_out", "grad_output"), saved(node, "input"), saved(node, "weight")
    backward = _backward_of(gradients, *operands)

    def in_edge_order(cotangents: Gradients) -> Gradients:
        found = dict(zip(edges, backward(cotangents), strict=True))
        return [found.get(i) for i in range(max(edges) + 1)]

    return in_edge_order


def _weight_norm(node: Node) -> Backward:
    def forward(v: Tensor, g: Tensor) -> Tensor:
        wide = v.to(torch.promote_types(v.dtype, torch.float32))
        return wide * (g * wide.square().sum_to_size(shape).rsqrt())

    v, dim = saved(node, "v"), saved(node, "dim")
    shape = [size if i == dim else 1 for i, size in enumerate(v.shape)]
    return _backward_of(lambda v, g: forward(v, g.reshape(shape)), v, saved(node, "g"))


def _log_add_exp(a: Tensor, b: Tensor, log_base: float = 1.0) -> Tensor:
    a, b = (t.clamp(min=torch.finfo(torch.result_type(t, 1.0)).min) for t in (a, b))
    top = torch.maximum(a, b).detach()
    return top + (((a - top) * log_base).exp() + ((b - top) * log_base).exp()).log() / log_base


def _logaddexp(log_base: float, node: Node) -> Backward | None:
    a, b = saved(node, "self"), saved(node, "other")
    if a.is_complex() or b.is_complex():
        return None
    return _backward_of(partial(_log_add_exp, log_base=log_base), a, b)


def _logcumsumexp(node: Node) -> Backward | None:
    def forward(x: Tensor) -> Tensor:
        # After each round, an entry covers twice as many of those before it.
        x, reach = x.movedim(dim, 0), 1
        while reach < len(x):
            x, reach = torch.cat([x[:reach], _log_add_exp(x[reach:], x[:-reach])]), 2 * reach
        return x.movedim(0, dim)

    x, dim = saved(node, "self"), saved(node, "dim")
    return None if x.is_complex() or x.ndim == 0 else _backward_of(forward, x)


def _series_near_zero(
    function: Callable[[Tensor], Tensor], power: int, coefficients: Sequence[float], node: Node
) -> Backward:
    """For a `function` that is `x ** power * Σ_k coefficients[k] * x ** 2k` around 0."""

    def forward(x: Tensor) -> Tensor:
        near = x.abs() < 0.25
        small = torch.where(near, x, 0)
        series = torch.zeros_like(x)
        for coefficient in reversed(coefficients):
            series = series * small.square() + coefficient
        return torch.where(near, series * small**power, function(torch.where(near, 1, x)))

    return _backward_of(forward, saved(node, "self"))


_SINC = [(-(math.pi**2)) ** k / math.factorial(2 * k + 1) for k in range(10)]
_I1 = [0.5 ** (2 * k + 1) / (math.factorial(k) * math.factorial(k + 1)) for k in range(8)]


def _pow(node: Node) -> Backward | None:
    def forward(x: Tensor, exponent: Tensor) -> Tensor:
        # torch masks the gradient of the base where the exponent is 0, and with it the mixed term.
        masked = (exponent == 0) & (x > 0)
        through_log = (exponent * torch.where(masked, x, 1).log()).exp()
        return torch.where(masked, through_log, torch.where(masked, 1, x) ** exponent)

    x, exponent = saved(node, "self"), saved(node, "exponent")
    if not (x.requires_grad and x.is_floating_point()) or exponent.is_complex():
        return None
    if exponent.requires_grad:
        return _backward_of(forward, x, exponent)
    # Behind that mask lies 0 ** -1, which the next derivative multiplies by zero.
    return _backward_of(lambda x: torch.where(exponent == 0, 1, x) ** exponent, x)


def _attention(node: Node) -> Backward:
    """The fused kernel has no second derivative. It is chosen only where there is no dropout."""

    def forward(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if (group := query.shape[-3] // key.shape[-3]) > 1:
            key, value = (t.repeat_interleave(group, -3) for t in (key, value))
        scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
        scores = scores if mask is None else scores + mask
        if causal:
            later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
            scores = scores.masked_fill(later, -math.inf)
        blind = scores.isneginf().all(-1, keepdim=True)  # These queries give zeros.
        weights: Tensor = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
        return weights @ value

    scale, mask, causal = (saved(node, name) for name in ("scale", "attn_mask", "is_causal"))
    return _backward_of(
        lambda *operands: forward(
            *(t.to(torch.promote_types(t.dtype, torch.float32)) for t in operands)
        ),
        *(saved(node, name) for name in ("query", "key", "value")),
    )


def _det(node: Node) -> Backward | None:
    def forward(matrix: Tensor) -> Tensor:
        # Bird's algorithm, which does not divide.
        product = matrix
        for _ in range(matrix.shape[-1] - 1):
            diagonal = product.diagonal(dim1=-2, dim2=-1)
            later = diagonal.sum(-1, keepdim=True) - diagonal.cumsum(-1)
            product = (later.diag_embed() - product.triu(1)) @ matrix
        return product[..., 0, 0]

    matrix = saved(node, "A")
    if matrix.numel() == 0:
        return None
    if matrix.shape[-1] > 3:  # Up to there the formula is as accurate as a factorisation.
        pivots = saved(node, "LU").detach().diagonal(dim1=-2, dim2=-1).abs()
        if (pivots.amin(-1) > torch.finfo(pivots.dtype).eps ** 0.5 * pivots.amax(-1)).all():
            return None
    return _backward_of(forward, matrix)


_batch_norm = partial(_normalisation, _batch_norm_gradients)
_batch_norm_backward = partial(_normalisation_backward, _batch_norm_gradients)

# By node name: from the node to its backward in plain ops, or to None if torch's is right there.
MENDED: dict[str, Callable[[Node], Backward | None]] = {
    "NativeLayerNormBackward0": partial(_normalisation, _layer_norm_gradients),
    "NativeLayerNormBackwardBackward0": partial(
        _normalisation_backward, _layer_norm_gradients, (0, 1, 4)
    ),
    "NativeBatchNormBackward0": _batch_norm,
    "NativeBatchNormLegitBackward0": _batch_norm,
    "NativeBatchNormLegitBackward1": _batch_norm,
    "BatchNormWithUpdateBackward0": _batch_norm,
    "CudnnBatchNormBackward0": _batch_norm,
    "MiopenBatchNormBackward0": _batch_norm,
    "NativeBatchNormBackwardBackward0": partial(_batch_norm_backward, (0, 1, 2)),
    "BatchNormBackwardBackward0": partial(_batch_norm_backward, (0, 1, 2)),
    "CudnnBatchNormBackwardBackward0": partial(_batch_norm_backward, (1, 0, 2)),
    "MiopenBatchNormBackwardBackward0": partial(_batch_norm_backward, (1, 0, 2)),
    "WeightNormInterfaceBackward0": _weight_norm,
    "LogaddexpBackward0": partial(_logaddexp, 1.0),
    "Logaddexp2Backward0": partial(_logaddexp, math.log(2)),
    "LogcumsumexpBackward0": _logcumsumexp,
    "SincBackward0": partial(_series_near_zero, torch.sinc, 0, _SINC),
    "SpecialI1Backward0": partial(_series_near_zero, torch.special.i1, 1, _I1),
    "PowBackward1": _pow,
    "LinalgDetBackward0": _det,
    "ScaledDotProductFlashAttentionForCpuBackward0": _attention,
}


def replace_gradients(backward: Backward, gradients: Gradients, cotangents: Gradients) -> Gradients:
    """A node's post-hook, once `backward` is bound."""
    if all(g is None for g in gradients) or all(c is None for c in cotangents):
        return gradients
    with without_overrides():
        plain = dict(enumerate(backward(cotangents)))
        return tuple(
            None if old is None or (new := plain.get(i)) is None else new.to(old.dtype)
            for i, old in enumerate(gradients)
        )


def _repeated_indices(spatial_dims: int, node: Node) -> str | None:
    indices = saved(node, "indices").flatten(-spatial_dims).sort().values
    if not (indices[..., 1:] == indices[..., :-1]).any():
        return None
    return (
        "it counts an index that repeats once for each use. Pool with windows that do not overlap"
    )


# By node name: why even the first derivative is wrong, or None if it is right there. These cannot
# be mended, since a later `backward()` would run the node as it is.
REFUSED: dict[str, Callable[[Node], str | None]] = {
    "AsStridedScatterBackward0": lambda _: (
        "it masks the wrong entries. Use slice_scatter, or assign to a clone"
    ),
    "MaxUnpool2DBackward0": partial(_repeated_indices, 2),
    "MaxUnpool3DBackward0": partial(_repeated_indices, 3),
    **{
        f"NormalBackward{overload}": lambda _: (
            "it is zero. Write mean + std * torch.randn_like(mean), or detach the arguments"
        )
        for overload in range(4)
    },
}


def refuse_if_wrong(node: Node) -> None:
    if why := REFUSED[type(node).__name__](node):
        raise RuntimeError(f"torch's derivative of `{op_name(node)}` is wrong: {why}.")

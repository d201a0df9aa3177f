"""One row for each op whose derivative is not simply right and smooth.

An op without a row has derivatives that are right at every order, or that torch itself refuses.
`tests/shared/test_sweep.py` holds the table to that, against finite differences.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..torch_private import anywhere, is_builtin
from . import formulas
from .formulas import Backward, Saved


@dataclass(frozen=True)
class Op:
    """What is known of the derivatives of one kind of node.

    Attributes:
        right_to: The highest order at which torch's derivative is right.
        where: Whether the fault strikes at the operands that a node saved.
        formula: The same backward in plain ops. An op that has none is refused instead.
        at_first: Where, within that, a `formula` is needed for the first derivative too.
        remedy: What is wrong and what to write instead, for the refusal.
        sign: An op in place on a view hides its node and operands. This tells from one ATen call
            of its backward (name, arguments, result) that the fault strikes.
        kink: Where the value or the first derivative jumps; empty if nowhere.
    """

    right_to: float = math.inf
    where: Callable[[Saved], bool] = lambda saved: True
    formula: Callable[[Saved], Backward] | None = None
    remedy: str = ""
    sign: Callable[[str, Sequence[Any], Any], bool] | None = None
    kink: str = ""
    at_first: Callable[[Saved], bool] = lambda saved: False


def _uses_batch_statistics(saved: Saved) -> bool:
    return saved("training", "train", "update") is not False


def _is_real(saved: Saved) -> bool:
    operands = saved("self"), saved("other")
    return not any(operand is not None and operand.is_complex() for operand in operands)


def _is_compressed(saved: Saved) -> bool:
    return not (saved("self").is_sparse or saved("self").is_nested)


def _has_zero_exponent(saved: Saved) -> bool:
    x, exponent = saved("self"), saved("exponent")
    is_real = x.is_floating_point() and not exponent.is_complex()
    return is_real and x.requires_grad and anywhere(exponent == 0)


def _is_nearly_singular(saved: Saved) -> bool:
    matrix = saved("A")
    if matrix.numel() == 0 or matrix.shape[-1] <= 3:
        return bool(matrix.numel())  # Up to there the formula is as accurate as a factorisation.
    pivots = saved("LU").detach().diagonal(0, -2, -1).abs()
    return anywhere(pivots.amin(-1) <= torch.finfo(pivots.dtype).eps ** 0.5 * pivots.amax(-1))


def _is_singular(saved: Saved) -> bool:
    return anywhere(saved("LU").diagonal(0, -2, -1) == 0)


def _repeats_indices(spatial_dims: int, saved: Saved) -> bool:
    return anywhere(saved("indices").flatten(-spatial_dims).sort().values.diff() == 0)


def _is_no_integer_power(exponent: Tensor) -> bool:
    """Whether `2 ** exponent` is a fraction or overflows, where it is taken in integers."""
    if exponent.is_floating_point() or exponent.is_complex() or exponent.dtype == torch.bool:
        return False
    return anywhere((exponent < 0) | (exponent >= torch.iinfo(exponent.dtype).bits - 1))


def _normalisation(gradients_of: Any, edges: Sequence[int] | None = None) -> Op:
    if edges is None:
        return Op(2, _uses_batch_statistics, partial(formulas.normalisation, gradients_of))
    formula = partial(formulas.normalisation_backward, gradients_of, edges)
    return Op(1, _uses_batch_statistics, formula)


def _rows(names: str, op: Op) -> dict[str, Op]:
    """One row for all overloads of some ops: `Max` stands for MaxBackward0, MaxBackward1, ..."""
    return {f"{name}Backward{overload}": op for name in names.split() for overload in range(4)}


_layer_norm = partial(_normalisation, formulas.layer_norm_gradients)
_batch_norm = partial(_normalisation, formulas.batch_norm_gradients)
_UNPOOL = "it counts an index that repeats once for each use. Pool with windows that do not overlap"

# By the name of the node.
OPS: dict[str, Op] = {
    # Wrong from the first order.
    "AsStridedScatterBackward0": Op(
        0, remedy="it masks the wrong entries. Use slice_scatter, or assign to a clone"
    ),
    "MaxUnpool2DBackward0": Op(0, partial(_repeats_indices, 2), remedy=_UNPOOL),
    "MaxUnpool3DBackward0": Op(0, partial(_repeats_indices, 3), remedy=_UNPOOL),
    **dict.fromkeys(
        ["NormalBackward1", "NormalBackward2", "NormalBackward3"],
        Op(0, remedy="it is zero. Write mean + std * torch.randn_like(mean), or detach them"),
    ),
    "LdexpBackward0": Op(
        0,
        lambda saved: saved("other") is not None and _is_no_integer_power(saved("other")),
        remedy="it takes the power of two in integers. Give the exponent as a float tensor",
        sign=lambda call, args, _: call == "pow.Scalar" and _is_no_integer_power(args[1]),
    ),
    # Wrong at a higher order.
    "NativeLayerNormBackward0": _layer_norm(),
    "NativeLayerNormBackwardBackward0": _layer_norm((0, 1, 4)),
    **_rows("NativeBatchNorm NativeBatchNormLegit BatchNormWithUpdate", _batch_norm()),
    **_rows("CudnnBatchNorm MiopenBatchNorm", _batch_norm()),
    **_rows("NativeBatchNormBackward BatchNormBackward", _batch_norm((0, 1, 2))),
    **_rows("CudnnBatchNormBackward MiopenBatchNormBackward", _batch_norm((1, 0, 2))),
    "WeightNormInterfaceBackward0": Op(1, formula=formulas.weight_norm),
    "LogaddexpBackward0": Op(1, _is_real, partial(formulas.logaddexp, 1.0)),
    "Logaddexp2Backward0": Op(1, _is_real, partial(formulas.logaddexp, math.log(2))),
    "LogcumsumexpBackward0": Op(
        1, lambda saved: _is_real(saved) and saved("self").ndim > 0, formulas.logcumsumexp
    ),
    "SincBackward0": Op(
        1,
        formula=formulas.sinc,
        sign=lambda call, args, _: call == "where.self" and anywhere(args[2].isnan()),
    ),
    "SpecialI1Backward0": Op(2, formula=formulas.i1),
    "SpecialModifiedBesselI1Backward0": Op(2, formula=formulas.i1),
    "SpecialBesselJ1Backward0": Op(2, formula=formulas.j1),
    "MishBackward0": Op(
        1,
        formula=formulas.mish,
        sign=lambda call, _, result: call == "exp.default" and anywhere(result.isinf()),
    ),
    "PdistBackward0": Op(2, lambda saved: 0 < saved("p") < math.inf, formulas.pdist, kink="at 0"),
    "PowBackward1": Op(
        1,
        _has_zero_exponent,
        formulas.power,
        sign=lambda call, args, _: call == "pow.Tensor_Tensor" and anywhere(args[1] == -1),
    ),
    "LinalgDetBackward0": Op(0, _is_nearly_singular, formulas.determinant, at_first=_is_singular),
    "ScaledDotProductFlashAttentionForCpuBackward0": Op(1, formula=formulas.attention),
    "SparseCooTensorWithDimsAndTensorsBackward0": Op(1, formula=formulas.sparse_from_values),
    "ValuesBackward0": Op(1, _is_compressed, formulas.values_of_compressed),
    # Right wherever they are smooth.
    **_rows("Abs Relu LeakyRelu PreluKernel RreluWithNoise Elu Sgn Sign", Op(kink="at 0")),
    **_rows("Copysign Angle Atan2 Hypot", Op(kink="at 0")),
    **_rows("LinalgVectorNorm Norm Dist Cdist EuclideanDist Std StdMean", Op(kink="at 0")),
    **_rows("Clamp ClampMin ClampMax Hardtanh Threshold Renorm", Op(kink="at a bound")),
    **_rows("Hardshrink Softshrink Hardsigmoid Hardswish Logit", Op(kink="at a bound")),
    **_rows("MultiMarginLoss MultilabelMarginLoss", Op(kink="at the margin")),
    **_rows(
        "Max Min Amax Amin Aminmax Maximum Minimum Fmax Fmin Cummax Cummin", Op(kink="at ties")
    ),
    **_rows("Sort Topk Kthvalue Median Nanmedian Mode", Op(kink="at ties")),
    **_rows("ScatterReduce IndexReduce SegmentReduce EmbeddingBag", Op(kink="at ties")),
    **_rows("MaxPool2D MaxPool2DWithIndices MaxPool3DWithIndices", Op(kink="at ties")),
    **_rows("AdaptiveMaxPool2D AdaptiveMaxPool3D", Op(kink="at ties")),
    **_rows("FractionalMaxPool2D FractionalMaxPool3D", Op(kink="at ties")),
    **_rows("LinalgSvd LinalgEigh LinalgEig", Op(kink="where values meet")),
    **_rows("Floor Ceil Round Trunc Frac Fmod Remainder Frexp", Op(kink="at each step")),
    **_rows("GridSampler2D GridSampler3D", Op(kink="at the grid's points")),
    **_rows("Where MaskedFill", Op(kink="where its condition changes")),
}

# The smooth functions of `torch.special` whose result has no graph, as if it were a constant.
# They leave no node, so only code that sees the call can tell. Newer versions of torch give some of
# them a node, and so a derivative.
DETACHED: frozenset[Callable[..., Any]] = frozenset(
    spelling
    for name, function in vars(torch.special).items()
    if "bessel" in name or "polynomial" in name or name == "airy_ai"
    if not is_builtin(f"Special{name.title().replace('_', '')}Backward0")
    for op in [getattr(torch.ops.aten, f"special_{name}")]
    for spelling in (function, op, op.default)
)

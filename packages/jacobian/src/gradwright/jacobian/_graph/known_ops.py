"""The entries of the ops that have no site rule. Those that have one are entered in `sites/`."""

from .._shared.fsdp_private import DDP_SINK, FSDP2
from . import routes
from .ops import OPS, Op
from .passages import (
    aligned,
    all_but,
    all_but_last,
    leading,
    per_slot,
    reduced,
    restrided_mean,
    stacked,
    transposed,
)

# The nodes on which FSDP2, DDP and module hooks hang their work.
OPS.add(f"{FSDP2} {DDP_SINK} BackwardHookFunctionBackward", Op(identity=True))

# Rearrangements.
OPS.add(
    """
    ViewBackward0 UnsafeViewBackward0 ReshapeAliasBackward0 UnsqueezeBackward0 UnsqueezeBackward1
    SqueezeBackward0 SqueezeBackward1 SqueezeBackward2 SqueezeBackward4
    """,
    Op(moves="reshape"),
)
OPS.add("AliasBackward0 CloneBackward0 ToCopyBackward0", Op(aligned, moves="copy"))
OPS.add("TBackward0", Op(lambda link: range(len(link.shape))[::-1], moves="permute"))
OPS.add("TransposeBackward0 TransposeBackward1", Op(transposed, moves="permute"))
OPS.add(
    "PermuteBackward0",
    Op(lambda link: [dim % len(link.shape) for dim in link.site.saved("dims")], moves="permute"),
)
for names, passage, window in (
    ("SliceBackward0", aligned, routes.sliced),
    ("SelectBackward0", reduced, routes.selected),
    ("UnbindBackward0", reduced, routes.unbound),
    ("SplitBackward0 UnsafeSplitBackward0", aligned, routes.split),
    ("SplitWithSizesBackward0", aligned, routes.split_by_sizes),
):
    OPS.add(names, Op(passage, routes.through(window), window, "slice", every_output=True))
OPS.add("CatBackward0", Op(aligned, routes.concatenate))
OPS.add("StackBackward0", Op(stacked, routes.stack))
OPS.add("FlipBackward0", Op(all_but("dims"), routes.flip))
OPS.add("RollBackward0", Op(all_but("dims"), routes.roll))
OPS.add("AsStridedBackward0 AsStridedBackward1", Op(restrided_mean))
OPS.add("SliceBackwardBackward0", Op(aligned))
OPS.add("SelectBackwardBackward0", Op(stacked))
OPS.add(
    "ViewAsComplexBackward0 ViewAsRealBackward0",
    Op(leading(lambda link: min(len(link.shape), len(link.input_shape)))),
)
OPS.add(
    "UnfoldBackward0",
    Op(
        lambda link: [
            None if dim == link.site.saved("dimension") % len(link.input_shape) else dim
            for dim in range(len(link.input_shape))
        ]
    ),
)

# Indices and masks.
OPS.add(
    "SortBackward0 SortBackward1 TopkBackward0",
    Op(all_but("dim"), routes.taken_at("indices"), reads_data=True),
)
OPS.add(
    """
    IndexAddBackward0 IndexCopyBackward0 IndexReduceBackward0 ScatterBackward0 ScatterBackward1
    ScatterAddBackward0 ScatterReduceBackward0
    """,
    Op(per_slot(aligned, all_but("dim")), routes.put_at, reads_data=True),
)
OPS.add("IndexFillBackward0", Op(aligned))
OPS.add("IndexPutBackward0", Op(per_slot(aligned), routes.index_put, reads_data=True))
OPS.add("MaskedSelectBackward0", Op(route=routes.masked_select, reads_data=True))
OPS.add(
    "MaskedFillBackward0 MaskedFillBackward1",
    Op(
        aligned,
        routes.masked(lambda link: link.site.saved("mask") == bool(link.slot)),
        reads_data=True,
    ),
)
OPS.add("DotBackward0", Op(route=routes.weighted_sums("tensor", "self"), reads_data=True))

# Elementwise ops, with broadcasting.
OPS.add(
    """
    AbsBackward0 AcosBackward0 AcoshBackward0 AddBackward1 AsinBackward0 AsinhBackward0
    AtanBackward0 AtanhBackward0 BinaryCrossEntropyBackward0 BinaryCrossEntropyWithLogitsBackward0
    CeilBackward0 CeluBackward0 CeluBackward1 ClampBackward1 ClampMaxBackward0 ClampMinBackward0
    ComplexBackward0 ConjBackward0 CosBackward0 CoshBackward0 Deg2RadBackward0 DigammaBackward0
    DivBackward1 EluBackward0 EluBackward1 EluBackwardBackward0 ErfBackward0 ErfcBackward0
    ErfinvBackward0 ExpBackward0 Exp2Backward0 Expm1Backward0 FloorBackward0 FmodBackward0
    FracBackward0 GeluBackward0 GeluBackwardBackward0 HardshrinkBackward0 HardsigmoidBackward0
    HardswishBackward0 HardtanhBackward0 HardtanhBackwardBackward0 HuberLossBackward0
    LeakyReluBackward0 LeakyReluBackward1 LeakyReluBackwardBackward0 LgammaBackward0 LogBackward0
    Log10Backward0 Log1PBackward0 Log2Backward0 LogitBackward0 LogSigmoidBackward0 MishBackward0
    MseLossBackward0 MulBackward1 NanToNumBackward0 NativeDropoutBackward0 NegBackward0
    PolarBackward0 PowBackward0 PowBackward2 Rad2DegBackward0 ReciprocalBackward0 ReluBackward0
    RemainderBackward0 RoundBackward0 RsqrtBackward0 RsubBackward1 SgnBackward0 SigmoidBackward0
    SigmoidBackwardBackward0 SignBackward0 SiluBackward0 SinBackward0 SincBackward0 SinhBackward0
    SmoothL1LossBackward0 SoftMarginLossBackward0 SoftplusBackward0 SoftplusBackwardBackward0
    SoftshrinkBackward0 SpecialEntrBackward0 SqrtBackward0 SubBackward1 TanBackward0 TanhBackward0
    TanhBackwardBackward0 ThresholdBackward0 ThresholdBackward1 ThresholdBackwardBackward0
    TrilBackward0 TriuBackward0 TruncBackward0
    """,
    Op(aligned, mixes=True),
)

# Ops along some dimensions.
OPS.add(
    """
    SoftmaxBackward0 LogSoftmaxBackward0 SafeSoftmaxBackward0 SoftmaxBackwardDataBackward0
    LogSoftmaxBackwardDataBackward0 CumsumBackward0 CumprodBackward0 LogcumsumexpBackward0
    GluBackward0 FftC2CBackward0 FftC2RBackward0 FftR2CBackward0
    """,
    Op(all_but("dim"), mixes=True),
)
OPS.add(
    """
    SumBackward1 MeanBackward1 NansumBackward0 ProdBackward1 LogsumexpBackward0
    LinalgVectorNormBackward0 AmaxBackward0 AminBackward0 MaxBackward0 MinBackward0
    MedianBackward1 KthvalueBackward0 StdBackward0 VarBackward0 StdMeanBackward0 VarMeanBackward0
    """,
    Op(reduced, every_output=True),
)
OPS.add(
    "NativeLayerNormBackwardBackward0",
    Op(
        leading(
            lambda link: len(link.shape) - len(link.site.saved("normalized_shape")), slots=(0, 1)
        )
    ),
)

# Ops on each image, sequence or matrix of a batch.
OPS.add(
    "ConstantPadNdBackward0",
    Op(leading(lambda link: len(link.shape) - len(link.site.saved("pad")) // 2)),
)
OPS.add(
    """
    ReflectionPad1DBackward0 ReplicationPad1DBackward0 UpsampleLinear1DBackward0
    UpsampleNearest1DBackward0
    """,
    Op(all_but_last(1)),
)
OPS.add(
    """
    MaxPool2DWithIndicesBackward0 AvgPool2DBackward0 AdaptiveAvgPool2DBackward0
    AdaptiveMaxPool2DBackward0 ReflectionPad2DBackward0 ReplicationPad2DBackward0
    UpsampleNearest2DBackward0 UpsampleNearestExact2DBackward0 UpsampleBilinear2DBackward0
    UpsampleBicubic2DBackward0 Im2ColBackward0
    """,
    Op(all_but_last(2)),
)
OPS.add(
    """
    MaxPool3DWithIndicesBackward0 AvgPool3DBackward0 AdaptiveAvgPool3DBackward0
    AdaptiveMaxPool3DBackward0 ReflectionPad3DBackward0 ReplicationPad3DBackward0
    UpsampleNearest3DBackward0 UpsampleTrilinear3DBackward0 PixelShuffleBackward0
    PixelUnshuffleBackward0 Col2ImBackward0
    """,
    Op(all_but_last(3)),
)
OPS.add(
    "GridSampler2DBackward0 GridSampler3DBackward0 CudnnGridSamplerBackward0",
    Op(per_slot([0], [0])),
)
OPS.add("NllLossBackward0 MultiMarginLossBackward0 AffineGridGeneratorBackward0", Op(per_slot([0])))
OPS.add("NllLoss2DBackward0", Op(per_slot([0, 2, 3])))
OPS.add("CtcLossBackward0 CtcLossBackward1", Op(per_slot([1])))
# The slots are the queries, the keys, the values and the bias, each [batch, heads, ...].
OPS.add(
    """
    ScaledDotProductFlashAttentionForCpuBackward0 ScaledDotProductFlashAttentionBackward0
    ScaledDotProductEfficientAttentionBackward0 ScaledDotProductCudnnAttentionBackward0
    """,
    Op(per_slot([0, 1, 2], [0, 1], [0, 1], [0, 1, 2])),
)

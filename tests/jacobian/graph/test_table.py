"""Every entry of the table of ops is put to a numerical test, along every dimension.

Each example maps a hypercube to some tensor. For each dimension of that tensor, its slices are the
objectives. The result must be the loop's, whatever the entry claims, and along the first dimension,
which every example keeps apart, it must be proved.
"""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gradwright import jacobian
from gradwright.jacobian._graph.ops import OPS
from tests.jacobian.reference import as_matrix, assert_near, loop_rows

pytestmark = pytest.mark.usefixtures("in_float64")

N = 3
aten = torch.ops.aten


def order():
    return torch.randperm(N)


def places(*shape):
    return torch.randint(N, shape)


def slope(function, x):
    """The backward of `function`, as an op of both its input and its cotangent."""
    y = function(x)
    seed = function(x.sin()).detach() + y
    return torch.autograd.grad(y, x, seed, create_graph=True)[0]


def attention(x):
    x = x.repeat(1, 1, 1, 8)[..., :16]
    return F.scaled_dot_product_attention(x, x.sin(), x.cos())


def rank(ndim, function):
    return ndim, function


def snake(name):
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", re.sub(r"Backward\d$", "", name)).lower()


def by_name(name):
    """Most elementwise nodes are named after a function of one or two tensors."""
    word = snake(name).removeprefix("special_")
    spaces = (torch, F, torch.special)
    spellings = (word, word.replace("_", ""))
    function = next(getattr(s, w) for w in spellings for s in spaces if hasattr(s, w))

    def example(x):
        try:
            return function(x)
        except TypeError:
            return function(x, x.flip(-1) / 2)

    return example


EXAMPLES = {
    "AsStridedBackward0": lambda x: (y := x.mean(-1, True)).as_strided(y.shape, y.stride()),
    "AsStridedBackward1": lambda x: (y := x.mean(-1, True)).as_strided_(y.shape, y.stride()),
    "AcoshBackward0": lambda x: (x + 2).acosh(),
    "AddBackward1": lambda x: aten.add.Scalar(x, 2),
    "SubBackward1": lambda x: aten.sub.Scalar(x, 2),
    "MulBackward1": lambda x: aten.mul.Scalar(x, 2),
    "DivBackward1": lambda x: aten.div.Scalar(x, 2),
    "RsubBackward1": lambda x: 2 - x,
    "PowBackward0": lambda x: x**3,
    "PowBackward1": lambda x: x ** x.cos(),
    "PowBackward2": lambda x: 2**x,
    "FmodBackward0": lambda x: x.fmod(0.3),
    "FmodBackward1": lambda x: x.fmod(x.cos() / 2),
    "RemainderBackward0": lambda x: x % 0.3,
    "RemainderBackward1": lambda x: x % (x.cos() / 2),
    "ClampBackward0": lambda x: x.clamp(x.cos() / 3, x.cos()),
    "ClampBackward1": lambda x: x.clamp(0.3, 0.7),
    "ClampMinBackward0": lambda x: x.clamp_min(0.5),
    "ClampMinBackward1": lambda x: x.clamp_min(x.cos()),
    "ClampMaxBackward0": lambda x: x.clamp_max(0.5),
    "ClampMaxBackward1": lambda x: x.clamp_max(x.cos()),
    "CeluBackward1": lambda x: F.celu(x - 0.5, inplace=True),
    "EluBackward1": lambda x: F.elu(x - 0.5, inplace=True),
    "LeakyReluBackward1": lambda x: F.leaky_relu(x - 0.5, inplace=True),
    "ThresholdBackward0": lambda x: F.threshold(x, 0.5, 0),
    "ThresholdBackward1": lambda x: F.threshold(x * 1, 0.5, 0, inplace=True),
    "ComplexBackward0 ConjBackward0 ViewAsRealBackward0": lambda x: torch.view_as_real(
        torch.complex(x, x.cos()).conj() * 1j
    ),
    "PolarBackward0": lambda x: torch.polar(x, x.cos()).real,
    "ViewAsComplexBackward0": lambda x: torch.view_as_complex(torch.stack([x, x.cos()], -1)).abs(),
    "Log1PBackward0": torch.log1p,
    "Deg2RadBackward0": torch.deg2rad,
    "Rad2DegBackward0": torch.rad2deg,
    "NativeDropoutBackward0": lambda x: torch.native_dropout(x, 0.3, True)[0],
    **{
        f"{name}Backward0": lambda x, name=name: getattr(F, snake(name))(
            x, x.cos(), reduction="none"
        )
        for name in ("BinaryCrossEntropy", "BinaryCrossEntropyWithLogits", "HuberLoss", "MseLoss")
    },
    "SmoothL1LossBackward0": lambda x: F.smooth_l1_loss(x, x.cos(), reduction="none"),
    "SoftMarginLossBackward0": lambda x: F.soft_margin_loss(x, x.detach(), reduction="none"),
    "AddcmulBackward0": lambda x: x.addcmul(x.cos(), x[:, :1], value=2),
    "AddcdivBackward0": lambda x: x.addcdiv(x.cos(), x[:, :1], value=2),
    "LerpBackward0": lambda x: x.lerp(x.cos(), 0.3),
    "LerpBackward1": lambda x: x.lerp(x.cos(), x[:, :1]),
    "WhereBackward0": lambda x: x.where(x > 0.5, x.cos()),
    "MaskedFillBackward0": lambda x: x.masked_fill(x > 0.5, 0),
    "MaskedFillBackward1": lambda x: x.masked_fill(x > 0.5, torch.ones(())),
    "PreluKernelBackward0": lambda x: F.prelu(x - 0.5, torch.rand(N)),
    # Backward formulas, as they occur in physics-informed losses.
    **{
        f"{name}BackwardBackward0": lambda x, f=function: slope(f, x - 0.5)
        for name, function in {
            "Elu": F.elu,
            "Gelu": F.gelu,
            "Hardtanh": F.hardtanh,
            "LeakyRelu": F.leaky_relu,
            "Sigmoid": torch.sigmoid,
            "Softplus": F.softplus,
            "Tanh": torch.tanh,
            "Threshold": F.relu,
            "Slice": lambda x: x[:, 1:],
            "Select": lambda x: x[:, 1],
            "NativeLayerNorm": lambda x: F.layer_norm(x, (N,)).sin(),
        }.items()
    },
    "SoftmaxBackwardDataBackward0": lambda x: slope(lambda x: x.softmax(1), x),
    "LogSoftmaxBackwardDataBackward0": lambda x: slope(lambda x: x.log_softmax(1), x),
    # Rearrangements.
    "ViewBackward0": lambda x: x.view(N, -1),
    "UnsafeViewBackward0": lambda x: x.mT.reshape(N, -1),
    "ReshapeAliasBackward0": lambda x: aten._reshape_alias(x, (N, N * N), (N * N, 1)),
    "UnsqueezeBackward0 SqueezeBackward0": lambda x: x[:, None].squeeze(),
    "SqueezeBackward1": lambda x: x[:, None].squeeze(1),
    "SqueezeBackward2": lambda x: x[:, None].squeeze((1, 2)),
    "UnsqueezeBackward1 SqueezeBackward4": lambda x: x.clone().unsqueeze_(1).squeeze_(1),
    "AliasBackward0": lambda x: x[...],
    "ToCopyBackward0": lambda x: x.to(torch.complex128).real,
    "ExpandBackward0": lambda x: x[:, :1].expand(N, N, N),
    "RepeatBackward0": lambda x: x.repeat(1, 2, 1),
    "TBackward0": rank(2, lambda x: x.t().sin().t()),
    "TransposeBackward0": lambda x: x.transpose(0, -1).sin().transpose(2, 0).transpose(1, 2),
    "TransposeBackward1": lambda x: x.clone().transpose_(1, -1),
    "PermuteBackward0": lambda x: x.permute(1, -1, 0).sin().permute(2, 1, 0),
    "SliceBackward0": lambda x: x[:, -3::2],
    "SelectBackward0": lambda x: x[:, -1],
    "UnbindBackward0 StackBackward0": lambda x: torch.stack(x.unbind(-2)[::-1], -1),
    "SplitBackward0 CatBackward0": lambda x: torch.cat(x.split(2, 1)[::-1], 1),
    "UnsafeSplitBackward0": lambda x: x.unsafe_split(2, 1)[1],
    "SplitWithSizesBackward0": lambda x: x.split([1, 2], -1)[1],
    "FlipBackward0": lambda x: x.flip(1, -1),
    "RollBackward0": lambda x: x.roll((1, -1), (1, 2)),
    "UnfoldBackward0": lambda x: x.unfold(-2, 2, 1),
    # Indices.
    "SortBackward0": lambda x: x.sort(1).values,
    "SortBackward1": lambda x: x.sort(dim=1, stable=True).values,
    "TopkBackward0": lambda x: x.topk(2, 1).values,
    "GatherBackward0": lambda x: x.gather(1, places(N, N, N)),
    "IndexSelectBackward0": lambda x: x.index_select(-2, order()),
    "IndexBackward0": lambda x: x[order()][:, places(2), places(2)],
    "MaskedSelectBackward0": lambda x: x.masked_select(torch.rand_like(x) < 2).view(x.shape),
    "IndexAddBackward0": lambda x: x.index_add(1, places(N), x.cos()),
    "IndexCopyBackward0": lambda x: x.index_copy(1, order(), x.cos()),
    "IndexFillBackward0": lambda x: x.index_fill(1, order()[:1], 2),
    "IndexPutBackward0": lambda x: torch.zeros_like(x).index_put((order(),), x),
    "ScatterBackward0": lambda x: x.scatter(1, torch.rand_like(x).argsort(1), x.cos()),
    "ScatterBackward1": lambda x: x.scatter(1, places(N, 1, N), 2),
    "ScatterAddBackward0": lambda x: x.scatter_add(1, places(N, N, N), x.cos()),
    "ScatterReduceBackward0": lambda x: x.scatter_reduce(1, places(N, N, N), x.cos(), "amax"),
    "IndexReduceBackward0": lambda x: x.index_reduce(1, places(N), x.cos(), "mean"),
    "EmbeddingBackward0": lambda x: (
        x * F.embedding(places(N, N), torch.rand(N, N).requires_grad_())
    ),
    "EmbeddingBagBackward0": rank(
        2, lambda x: x * F.embedding_bag(places(N, N), torch.rand(N, N).requires_grad_())
    ),
    # Along some dimensions.
    **{
        f"{name}Backward{overload}": lambda x, name=name: getattr(torch, snake(name))(x, -2)
        for names, overload in (
            (
                "Softmax LogSoftmax Cumsum Cumprod Logcumsumexp Nansum Logsumexp Amax Amin Std Var",
                0,
            ),
            ("Sum Mean Prod", 1),
        )
        for name in names.split()
    },
    "SafeSoftmaxBackward0": lambda x: aten._safe_softmax(x, 1),
    "GluBackward0": lambda x: F.glu(x[:, :2], 1),
    "FftR2CBackward0 FftC2CBackward0 FftC2RBackward0": lambda x: torch.fft.irfft(
        torch.fft.fft(torch.fft.rfft(x, dim=1)), N, dim=1
    ),
    "LinalgVectorNormBackward0": lambda x: torch.linalg.vector_norm(x, dim=1),
    "MaxBackward0": lambda x: x.max(1).values,
    "MinBackward0": lambda x: x.min(1, keepdim=True).values,
    "MedianBackward1": lambda x: x.median(1).values,
    "KthvalueBackward0": lambda x: x.kthvalue(2, 1).values,
    "StdMeanBackward0": lambda x: torch.mul(*torch.std_mean(x, 1)),
    "VarMeanBackward0": lambda x: torch.mul(*torch.var_mean(x, 1)),
    "NativeLayerNormBackward0": lambda x: F.layer_norm(x, (N,)),
    "NativeGroupNormBackward0": lambda x: F.group_norm(x, 1),
    "NativeBatchNormBackward0": lambda x: F.batch_norm(x, torch.rand(N), torch.rand(N) + 1),
    # Products.
    "MmBackward0": rank(2, lambda x: x @ torch.rand(N, N) + (torch.rand(N, N) @ x.t()).t()),
    "AddmmBackward0": rank(2, lambda x: x.addmm(x.cos(), torch.rand(N, N))),
    "BmmBackward0": lambda x: x @ x.cos(),
    "BaddbmmBackward0": lambda x: x.baddbmm(x.sin(), x.cos()),
    "MvBackward0": rank(2, lambda x: x @ torch.rand(N)),
    "AddmvBackward0": rank(2, lambda x: x[:, 0].addmv(x, torch.rand(N))),
    "DotBackward0": rank(2, lambda x: torch.stack([x.sum(1) @ row for row in torch.eye(N)])),
    "TrilinearBackward0": rank(2, lambda x: F.bilinear(x, x.cos(), torch.rand(N, N, N))),
    "ConvolutionBackward0": lambda x: F.conv1d(x, torch.rand(N, N, 3), padding=1),
    "ScaledDotProductFlashAttentionForCpuBackward0": rank(4, attention),
    # Images and sequences.
    "ConstantPadNdBackward0": lambda x: F.pad(x, (1, -1)),
    **{
        f"{name}Pad{d}DBackward0": rank(d + 2, lambda x, m=mode, d=d: F.pad(x, (1, 0) * d, m))
        for name, mode in (("Reflection", "reflect"), ("Replication", "replicate"))
        for d in (1, 2, 3)
    },
    **{
        f"Upsample{name}{d}DBackward0": rank(d + 2, lambda x, m=mode: F.interpolate(x, 4, mode=m))
        for name, mode, d in (
            ("Linear", "linear", 1),
            *(("Nearest", "nearest", d) for d in (1, 2, 3)),
            ("NearestExact", "nearest-exact", 2),
            ("Bilinear", "bilinear", 2),
            ("Bicubic", "bicubic", 2),
            ("Trilinear", "trilinear", 3),
        )
    },
    **{
        f"{name.format(d)}Backward0": rank(d + 2, lambda x, f=f"{f}{d}d", a=a: getattr(F, f)(x, *a))
        for name, f, a in (
            ("MaxPool{}DWithIndices", "max_pool", (3, 1, 1)),
            ("AvgPool{}D", "avg_pool", (3, 1, 1)),
            ("AdaptiveAvgPool{}D", "adaptive_avg_pool", (2,)),
            ("AdaptiveMaxPool{}D", "adaptive_max_pool", (2,)),
        )
        for d in (2, 3)
    },
    "Im2ColBackward0 Col2ImBackward0": rank(4, lambda x: F.fold(F.unfold(x, 2), N, 2)),
    "PixelUnshuffleBackward0 PixelShuffleBackward0": rank(
        4, lambda x: F.pixel_shuffle(F.pixel_unshuffle(x, N).flip(1), N)
    ),
    "GridSampler2DBackward0 AffineGridGeneratorBackward0": rank(
        4,
        lambda x: F.grid_sample(
            x, F.affine_grid(x[:, 0, :2], x.shape, False), "bicubic", "zeros", False
        ),
    ),
    "GridSampler3DBackward0": rank(5, lambda x: F.grid_sample(x, x.cos(), align_corners=False)),
    "NllLossBackward0": rank(2, lambda x: F.nll_loss(x, places(N), reduction="none")),
    "NllLoss2DBackward0": rank(4, lambda x: F.nll_loss(x, places(N, N, N), reduction="none")),
    "MultiMarginLossBackward0": rank(
        2, lambda x: F.multi_margin_loss(x, places(N), reduction="none")
    ),
    "CtcLossBackward0": lambda x: aten._ctc_loss(
        x.transpose(0, 1), places(N, 1) % 2 + 1, [N] * N, [1] * N
    )[0],
    "CtcLossBackward1": lambda x: aten._ctc_loss.Tensor(
        x.transpose(0, 1), places(N, 1) % 2 + 1, torch.full((N,), N), torch.full((N,), 1)
    )[0],
}
# These need float32 or a GPU, and have tests of their own among the sites.
ELSEWHERE = re.compile(
    r"Cudnn|Miopen|Mkldnn|Thnn|FusedRmsNorm|GroupedMm|\w+Product(Flash|Efficient|Cudnn)AttentionB"
)
LISTED = {name for names in EXAMPLES for name in names.split()}
CASES = [
    *EXAMPLES,
    *(
        name
        for name in OPS.entries
        if name not in LISTED and not (ELSEWHERE.match(name) or OPS[name].identity)
    ),
]


def node_names(tensor):
    nodes = [tensor.grad_fn]
    for node in nodes:
        nodes += [below for below, _ in node.next_functions if below and below not in nodes]
    return {node.name() for node in nodes}


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("reader", ["python"], indirect=True)
@pytest.mark.parametrize("names", CASES)
def test_entry(names, device):
    example = EXAMPLES.get(names) or by_name(names)
    ndim, example = example if isinstance(example, tuple) else (3, example)
    # Each gain is repeated along one dimension, so each sees the labels along that dimension.
    gains = [
        nn.Parameter(torch.ones(*[N] * dim, 1, *[N] * (ndim - dim - 1))) for dim in range(ndim)
    ]
    x = torch.rand([N] * ndim) * 0.8 + 0.1
    for gain in gains:
        x = x * gain
    y = example(x)
    if device.type == "cpu":
        assert set(names.split()) <= node_names(y)
    y = y * torch.randn_like(y)

    for dim in range(y.ndim):
        losses = y.movedim(dim, 0).reshape(y.shape[dim], -1).sum(1)
        actual = jacobian.jac(losses, gains, retain_graph=True)
        assert_near(as_matrix(actual), as_matrix(loop_rows(losses, gains)))
        if dim == 0:
            assert "proved" in jacobian.explain(losses, gains[:1])[0].reason

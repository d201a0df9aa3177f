"""Each site rule gives the loop's rows, on the fast path."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

from gradwright import jacobian
from gradwright.jacobian import sites
from gradwright.jacobian.sites import _convolution, _normalization
from tests.jacobian.reference import (
    FAST,
    as_matrix,
    assert_exact,
    assert_near,
    assert_proved,
    loop_rows,
    per_sample,
)

pytestmark = pytest.mark.usefixtures("in_float64")

BATCH = 4
LAYERS = {
    "linear": (lambda: nn.Linear(9, 7), (9,)),
    "linear over tokens": (lambda: nn.Linear(9, 7), (3, 9)),
    "linear over many tokens": (lambda: nn.Linear(3, 2, bias=False), (4, 5, 3)),
    "conv1d": (lambda: nn.Conv1d(3, 4, 3, stride=2, padding=2, dilation=2), (3, 11)),
    "conv2d": (lambda: nn.Conv2d(2, 3, (3, 2), stride=(1, 2), padding=(0, 1)), (2, 5, 6)),
    "conv2d wide": (lambda: nn.Conv2d(8, 20, 3, stride=2, padding=1), (8, 4, 3)),
    "conv2d grouped": (lambda: nn.Conv2d(16, 24, 2, groups=2, dilation=2), (16, 4, 4)),
    "conv2d depthwise": (lambda: nn.Conv2d(3, 6, 3, groups=3, stride=2), (3, 7, 6)),
    "conv2d same": (lambda: nn.Conv2d(2, 2, 3, padding="same", padding_mode="reflect"), (2, 4, 4)),
    "conv3d": (lambda: nn.Conv3d(8, 3, (1, 2, 3), padding=(1, 0, 1)), (8, 2, 3, 4)),
    "transposed1d": (lambda: nn.ConvTranspose1d(4, 6, 3, 2, 1, 1, groups=2), (4, 5)),
    "transposed2d": (lambda: nn.ConvTranspose2d(12, 8, 2, 1, 0, 1, dilation=2), (12, 2, 3)),
    "transposed3d": (lambda: nn.ConvTranspose3d(2, 3, 2, stride=(1, 2, 3)), (2, 2, 2, 2)),
    "layer norm": (lambda: nn.LayerNorm((3, 5)), (2, 3, 5)),
    "group norm": (lambda: nn.GroupNorm(2, 6), (6, 3, 2)),
    "instance norm": (lambda: nn.InstanceNorm1d(3, affine=True), (3, 5)),
    "rms norm": (lambda: nn.RMSNorm(5), (3, 5)),
    "batch norm in eval mode": (lambda: nn.BatchNorm2d(3).eval(), (3, 2, 2)),
    "batch norm in training mode": (lambda: nn.BatchNorm1d(3), (3,)),
    "weight norm": (lambda: parametrizations.weight_norm(nn.Linear(5, 3)), (5,)),
    "spectral norm": (lambda: parametrizations.spectral_norm(nn.Conv1d(2, 3, 2)), (2, 4)),
    "pruned": (lambda: prune.random_unstructured(nn.Linear(5, 3), "weight", 0.5), (5,)),
    "bilinear": (lambda: Paired(nn.Bilinear(3, 4, 5)), (2, 7)),
    "gru": (lambda: GRU(3, 4, batch_first=True), (5, 3)),
}


class Paired(nn.Sequential):
    def forward(self, x):
        return self[0](x[..., :3], x[..., 3:])


class GRU(nn.GRU):
    def forward(self, x):
        with torch.backends.cudnn.flags(enabled=False):
            return super().forward(x)[0]


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name, finish):
    make, shape = LAYERS[name]
    layer = make()
    with torch.no_grad():
        for tensor in (*layer.parameters(), *filter(torch.is_floating_point, layer.buffers())):
            tensor += torch.rand_like(tensor) / 5
    losses = finish(per_sample(layer(torch.randn(BATCH, *shape))))
    assert assert_exact(losses, layer.parameters()) <= FAST


def indices(*shape):
    return torch.randint(6, shape)


FUNCTIONS = {
    "weight on the left": ([(7, 5)], lambda x, w: (w @ x[:, 0].T).T),
    "addmm with scales": (
        [(1, 7), (5, 7)],
        lambda x, b, w: torch.addmm(b, x[:, 0], w, beta=0.5, alpha=-3),
    ),
    "vector": ([(5,)], lambda x, w: x @ w),
    "einsum": ([(7, 5)], lambda x, w: torch.einsum("bti,oi->bto", x, w)),
    "einsum by head": ([(7, 3, 5)], lambda x, w: torch.einsum("bhi,ohi->bho", x, w)),
    "einsum from the left": ([(2, 7, 5)], lambda x, w: torch.einsum("hoi,bti->btho", w, x)),
    "bmm with an expanded weight": ([(5, 7)], lambda x, w: x.bmm(w.expand(BATCH, 5, 7))),
    "broadcast add": ([(3, 1), (5,)], lambda x, a, b: torch.add(a + x, b, alpha=2)),
    "broadcast sub": ([(3, 5), (5,)], lambda x, a, b: torch.sub(a - x, b, alpha=2)),
    "broadcast mul": ([(), (1, 3, 1)], lambda x, a, b: a * x * b),
    "broadcast div": ([(5,), ()], lambda x, a, b: a / x.exp() / b.exp()),
    "integers over a parameter": (
        [(5,)],
        lambda x, a: (9 * x.abs()).byte() / (9 + a) + (x > 0) / a,
    ),
    "a parameter over bfloat16": ([(5,)], lambda x, a: a / x.exp().bfloat16()),
    "mask token": ([(5,), ()], lambda x, a, b: torch.where(x > 1, a, torch.where(x < 0, x, b))),
    "addcmul": ([(5,), (3, 1), ()], lambda x, a, b, c: a.addcmul(b, x, value=2).addcmul(x, c)),
    "addcdiv": (
        [(5,), (3, 1), ()],
        lambda x, a, b, c: a.addcdiv(b, x.exp(), value=2).addcdiv(x, c),
    ),
    "lerp": ([(5,), (3, 1), ()], lambda x, a, b, c: x.lerp(a, x.sin()).lerp(x, b) * c.lerp(x, x)),
    "lerp by a number": ([(5,), ()], lambda x, a, b: a.lerp(x, 0.3).lerp(b, 0.6)),
    "baddbmm": (
        [(3, 1, 7), (3, 5, 7)],
        lambda x, b, w: b.baddbmm(x.transpose(0, 1), w, beta=2, alpha=-3).transpose(0, 1),
    ),
    "baddbmm from the left": (
        [(7, 1), (3, 7, 5)],
        lambda x, b, w: b.baddbmm(w, x.permute(1, 2, 0), alpha=2).permute(2, 0, 1),
    ),
    "addmv": ([(), (5,)], lambda x, b, w: b.addmv(x[:, 0], w, beta=2, alpha=3)),
    "addmv for each sample": (
        [(7,), (7, 5)],
        lambda x, b, w: torch.stack([b.addmv(w, row, beta=2, alpha=3) for row in x[:, 0]]),
    ),
    "gather": ([(6, 5)], lambda x, w: w.gather(0, indices(BATCH, 5))),
    "gather by column": ([(BATCH, 6)], lambda x, w: w.gather(-1, indices(BATCH, 9))),
    "prelu": ([(3,)], F.prelu),
    "indexing": ([(6, 5)], lambda x, w: w[indices(BATCH, 3) - 3] * x),
    "weight standardisation": (
        [(7, 5), (7, 1)],
        lambda x, w, g: F.linear(x, (w - w.mean(1, True)) / w.std(1, keepdim=True) * g),
    ),
    "class token": ([(1, 1, 5)], lambda x, c: torch.cat([c.expand(BATCH, 1, 5), x], 1).cumsum(1)),
    "lora": ([(7, 5), (7, 2), (2, 5)], lambda x, w, b, a: F.linear(x, w + 0.5 * (b @ a))),
    "dora": (
        [(7, 2), (2, 5), (7, 1)],
        lambda x, b, a, g: F.linear(x, g * F.normalize(1 + b @ a, dim=1)),
    ),
    "slices of a weight": ([(10, 5)], lambda x, w: F.linear(F.linear(x, w[:5]).sin(), w[5:])),
    "called twice": ([(5, 5)], lambda x, w: F.linear(F.linear(x[:, 0], w).sin(), w)),
    "tied with its transpose": ([(9, 5)], lambda x, w: F.linear(x[:, 0], w).sin() @ w),
    "tied in two shapes": ([(10, 5)], lambda x, w: F.linear(x[:, 0], w).sin() @ w.view(5, 10).T),
    "tied to an elementwise use": ([(3, 5)], lambda x, w: F.linear(x * w, w)),
    "embedding": ([(6, 5)], lambda x, w: F.embedding(indices(BATCH, 3), w) * x),
    "embedding of many tokens": ([(6, 2)], lambda x, w: F.embedding(indices(BATCH, 40), w)),
    "embedding with padding": ([(6, 5)], lambda x, w: F.embedding(indices(BATCH, 4), w, 0)),
    "sparse embedding": ([(6, 5)], lambda x, w: F.embedding(indices(BATCH, 3), w, sparse=True)),
    "index_select": ([(6, 2, 3)], lambda x, w: w.index_select(0, indices(BATCH))),
    "position embedding": ([(6, 5)], lambda x, w: x + F.embedding(torch.arange(3)[None], w)),
    "embedding tied to the head": (
        [(30, 20)],
        lambda x, w: F.linear(F.embedding(indices(BATCH, 3), w).sin(), w) / 9,
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functional_uses(name, finish):
    shapes, function = FUNCTIONS[name]
    params = [nn.Parameter(torch.randn(shape) / 2) for shape in shapes]
    losses = finish(per_sample(function(torch.randn(BATCH, 3, 5), *params)))
    assert assert_exact(losses, params) <= FAST


@pytest.mark.parametrize("name", ["called twice", "tied with its transpose"])
def test_tied_weights_stay_factored(name):
    (shape,), function = FUNCTIONS[name]
    losses = per_sample(function(torch.randn(BATCH, 3, 5), nn.Parameter(torch.randn(shape))))
    assert [route.path for route in jacobian.explain(losses)] == ["factors"]


@pytest.mark.parametrize(("batch", "tokens", "width"), [(40, 5, 48), (9, 30, 96), (20, 20, 300)])
def test_gramians_in_several_strips_and_tiles(batch, tokens, width):
    model = nn.Sequential(nn.Embedding(50, width), nn.Linear(width, width))
    losses = per_sample(model(torch.randint(50, (batch, tokens))))
    assert "factors" in assert_exact(losses, model.parameters())


@pytest.mark.parametrize("channels", [3, 8])
@pytest.mark.parametrize("samples_per_piece", [1, 2])
def test_convolution_rows_in_several_pieces(channels, samples_per_piece, monkeypatch):
    patches = 4 * 4 * channels * 3 * 3
    monkeypatch.setattr(_convolution, "piece_size", lambda device: samples_per_piece * patches)
    layer = nn.Conv2d(channels, 4, 3)
    losses = per_sample(layer(torch.randn(5, channels, 6, 6)))
    assert assert_exact(losses, layer.parameters()) <= FAST


def test_channels_last_parameters_get_gradients_with_their_strides(finish):
    model = nn.Sequential(nn.Conv2d(3, 8, 2), nn.GroupNorm(2, 8), nn.Conv2d(8, 16, 2))
    model.to(memory_format=torch.channels_last)
    x = torch.randn(BATCH, 3, 4, 4).contiguous(memory_format=torch.channels_last)
    assert assert_exact(finish(per_sample(model(x))), model.parameters()) <= FAST
    assert all(p.grad.stride() == p.stride() for p in model.parameters())


@pytest.mark.parametrize(
    "function",
    [
        lambda w: F.embedding(indices(BATCH, 3), w, scale_grad_by_freq=True),
        lambda w: torch.randn(BATCH, 6).relu().to_sparse() @ w,
        lambda w: torch.cdist(torch.randn(BATCH, 5), w),
    ],
    ids=["scaled by frequency", "sparse activation", "no rule"],
)
@pytest.mark.real_device
def test_what_no_rule_covers_is_dense(function):
    weight = nn.Parameter(torch.randn(6, 5))
    assert assert_exact(per_sample(function(weight)), [weight]) == {"dense"}


@pytest.mark.parametrize(
    "function",
    [
        lambda w: w[indices(BATCH, 3), indices(BATCH, 3)],
        lambda w: w[:, indices(BATCH)].T,
        lambda w: w[:, indices(6)],
        lambda w: w[torch.arange(6) != 2],
        lambda w: w.index_select(-1, indices(BATCH)).T,
        lambda w: torch.randn(BATCH, 6, 6).clamp(w, w[0] + 1),
        lambda w: torch.rand(BATCH, 6, 6) ** w,
        lambda w: w.atan2(torch.rand(BATCH, 1, 6)),
        lambda w: checkpoint(
            lambda x: w.maximum(x * w), torch.rand(BATCH, 6, 6), use_reentrant=False
        ),
    ],
)
def test_any_index_and_any_elementwise_op(function, finish):
    weight = nn.Parameter(torch.randn(6, 6))
    assert assert_exact(finish(per_sample(function(weight))), [weight]) <= FAST


def test_tokens_of_a_sample_that_goes_alone():
    token, position = nn.Parameter(torch.randn(1, 3)), nn.Parameter(torch.randn(9, 3))
    sequences = [torch.cat([token, torch.randn(n, 3)]) + position[: n + 1] for n in range(9)]
    assert_proved([x.sin().sum() for x in sequences], [token, position])


@pytest.mark.parametrize("product", [torch.baddbmm, lambda b, x, w: (w @ x.mT).mT + b])
def test_each_expert_of_a_batched_product_has_owners_of_its_own(product, finish):
    stack, bias = nn.Parameter(torch.randn(3, 20, 20) / 5), nn.Parameter(torch.randn(3, 1, 20))
    chosen = torch.rand(3, 24).topk(5).indices
    out = product(bias, torch.randn(24, 20)[chosen], stack).flatten(0, 1)
    losses = finish(per_sample(torch.ones(24, 20).index_add(0, chosen.flatten(), out).view(12, -1)))
    assert assert_exact(losses, [stack, bias]) == {"factors", "rows"}


@pytest.mark.parametrize("mode", ["sum", "weighted", "mean", "max"])
@pytest.mark.parametrize("padding_idx", [None, 2])
@pytest.mark.parametrize("include_last_offset", [False, True])
def test_embedding_bags(mode, padding_idx, include_last_offset, finish):
    table, members = nn.Parameter(torch.randn(6, 3)), torch.tensor([2, 2, 0, 5, 5, 1, 2, 4, 3])
    bags = F.embedding_bag(
        members,
        table,
        torch.tensor([0, 2, 2, 7, 9][: 4 + include_last_offset]),
        mode=mode.replace("weighted", "sum"),
        per_sample_weights=torch.randn(9) if mode == "weighted" else None,
        padding_idx=padding_idx,
        include_last_offset=include_last_offset,
    )
    assert assert_exact(finish(per_sample(bags + 1)), [table]) <= FAST


def test_indices_past_the_last_offset_get_what_autograd_gives_them():
    table, offsets = nn.Parameter(torch.randn(6, 3)), torch.tensor([0, 2, 4, 5])
    bags = F.embedding_bag(indices(7), table, offsets, mode="sum", include_last_offset=True)
    assert assert_exact(per_sample(bags), [table]) == {"dense"}


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.real_device
def test_grouped_products_stay_in_factors(transposed, finish, device):
    dtype, tolerance = (torch.float32, 1e-5) if device.type == "cpu" else (torch.bfloat16, 3e-2)
    embed, stack = nn.Linear(3, 32).to(dtype), nn.Parameter(torch.randn(4, 32, 32, dtype=dtype) / 6)
    expert, order = torch.tensor([0, 1, 3])[torch.randint(3, (BATCH * 5,))].sort()
    ends = expert.bincount(minlength=4).cumsum(0).int()
    tokens = embed(torch.randn(BATCH * 5, 3, dtype=dtype))[order]
    out = F.grouped_mm(tokens, stack.mT if transposed else stack, offs=ends)
    losses = finish(per_sample(out[order.argsort()].view(BATCH, -1)))
    assert assert_exact(losses, [stack, *embed.parameters()], tolerance) <= FAST
    assert jacobian.explain(losses, [stack])[0].path == "factors"


RECURRENT = {
    "lstm": lambda: nn.LSTM(3, 8),
    "lstm, deep and both ways": lambda: nn.LSTM(3, 8, 2, batch_first=True, bidirectional=True),
    "lstm without biases": lambda: nn.LSTM(3, 8, 2, bias=False),
    "lstm with projections": lambda: nn.LSTM(3, 8, 2, proj_size=4, bidirectional=True),
    "lstm with projections alone": lambda: nn.LSTM(3, 8, proj_size=4, bias=False),
    "gru": lambda: nn.GRU(3, 8, 2, batch_first=True, bidirectional=True),
    "tanh": lambda: nn.RNN(3, 8, 2),
    "relu": lambda: nn.RNN(3, 8, nonlinearity="relu", bidirectional=True),
}


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("used", ["output", "state", "all"])
@pytest.mark.parametrize("name", RECURRENT)
@pytest.mark.real_device
def test_fused_recurrent_layers(name, used, finish):
    embed, rnn = nn.Linear(3, 3).float(), RECURRENT[name]().float()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        x = embed(torch.randn(BATCH, BATCH, 3).float())
        out, state = rnn(x, rnn(x.flip(2))[1])
        states = [part.transpose(0, 1) for part in (state if isinstance(state, tuple) else [state])]
        out = out if rnn.batch_first else out.transpose(0, 1)
        parts = {"output": [out], "state": states[:1], "all": [out, *states]}[used]
        losses = finish(sum(map(per_sample, parts)))
        assert assert_exact(losses, [*embed.parameters(), *rnn.parameters()], 1e-5) <= FAST
    assert len({"proved" in route.reason for route in jacobian.explain(losses)}) == 1


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
@pytest.mark.real_device
def test_recurrent_cells(kind):
    cell, state = kind(3, 4), None
    for x in torch.randn(3, BATCH, 3):
        state = cell(x, state)
    assert_proved(per_sample(sum(state) if kind is nn.LSTMCell else state), cell.parameters())


@pytest.mark.parametrize(
    "use",
    [lambda x, w: w.where(x < 1, x - 1), lambda x, w: F.prelu(x - 1 + 1e-320, w.neg())],
    ids=["where", "prelu"],
)
def test_rules_select_where_autograd_selects(use):
    x, weight = torch.tensor([[1.0, 0.5], [0.2, 1.0], [3.0, 0.1]]), nn.Parameter(torch.ones(2))
    y = use(x, weight)
    losses = (y * torch.full_like(y, torch.inf).where(x == 1, 1)).sum(1)
    (expected,) = loop_rows((y * (x != 1)).sum(1), [weight])
    assert_near(jacobian.jac(losses, [weight], retain_graph=True)[0], expected)
    assert jacobian.explain(losses)[0].path in FAST


def test_fused_rms_norm_rule_on_what_that_node_saves():
    # Only CUDA makes this node, so the rule is given a stand-in with the same saved names.
    x, weight, cotangent = torch.randn(4, 3, 5), nn.Parameter(torch.randn(5)), torch.randn(4, 3, 5)
    saved = {"input": x, "normalized_shape": (5,), "result1": x.square().mean(2).rsqrt()}
    assert all(hasattr(torch._C._functions.FusedRmsNormBackward0, f"_saved_{k}") for k in saved)
    site = type("StandIn", (), {"shape": x.shape, "saved": saved.get})
    use = _normalization.fused_rms_norm(site, 1)
    assert list(use.dims) == [0, 1]
    losses = (F.rms_norm(x, (5,), weight, eps=0) * cotangent).sum((1, 2))
    assert_near(use.rows(cotangent, lambda t: t), as_matrix(loop_rows(losses, [weight])))


class Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x)
        return x @ weight

    @staticmethod
    def backward(ctx, cotangent):
        return None, ctx.saved_tensors[0].T @ cotangent


@pytest.fixture
def projected():
    weight = nn.Parameter(torch.randn(5, 7))
    return per_sample(Project.apply(torch.randn(BATCH, 5), weight)), [weight]


def test_a_registered_rule_puts_a_function_on_the_fast_path(projected):
    assert assert_exact(*projected) == {"dense"}

    @sites.register_rule("ProjectBackward")
    def rule(site, slot):
        def rows(cotangent, arrange):
            return sites.Outer(arrange(site.saved("tensors")[0])[:, :, None], cotangent[:, :, None])

        return sites.Use([0], rows)

    assert assert_exact(*projected) == {"factors"}


def test_a_rule_that_returns_the_wrong_shape_is_named(projected):
    sites.register_rule("ProjectBackward")(lambda site, slot: sites.Use([0], lambda g, _: g))
    with pytest.raises(RuntimeError, match=r"ProjectBackward returned rows of shape \(4, 1, 7\)"):
        jacobian.gramian(*projected)


def test_a_rule_that_reads_what_the_node_lacks_falls_back(projected):
    sites.register_rule("ProjectBackward")(
        lambda site, _: sites.Use([0], lambda *_: site.saved("a"))
    )
    assert assert_exact(*projected) == {"dense"}
    assert "has not saved `a`" in jacobian.explain(*projected)[0].reason

"""`forward_laplacian` against nested autograd in float64."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from gradwright import jacobian, safe


@pytest.fixture
def x(device):
    # As many points as features, so that no size tells the axes apart.
    return torch.randn(4, 4, dtype=torch.float64, device=device)


@pytest.fixture
def w(x):
    return (torch.randn_like(x) / 2).requires_grad_()


def in_place(h, w):
    h = h * w[0]
    h += h.roll(1, 1)
    return F.relu(h, inplace=True).clone().mul_(w[1]).tanh_()


def through_a_view(h, w):
    h = h + 0
    h[:, :2].mul_(w[0, :2]).sin_()
    return h


def assigned(h, w):
    out = torch.zeros_like(h)
    out[:, 1] = h[:, 0].sin()
    return out + h


def matrices(h, w):
    return h[:, None] * h[..., None].cos() / 4 + w / 4 + 3 * torch.eye(4).to(h)


def complex_log_det(h, w):
    sign, size = torch.linalg.slogdet(matrices(h, w) + 1j * h[:, None])
    return sign * size


def heads(h, w):
    return [t.view(-1, 1, 2, 2) for t in (h, h @ w, h.sin())]


def plain_attention(query, key, value):
    return ((query @ key.mT / 2**0.5).softmax(-1) @ value).flatten(1)


def plain_self_distances(h, w):
    distance = (h[:, :2] - h[:, 2:]).square().sum(1, True).sqrt()
    return distance * h.new_tensor([0, 1, 1, 0])


UNARY = """tanh sigmoid silu softplus gelu elu relu leaky_relu abs neg sin cos exp square atan asinh
erf selu celu mish logsigmoid softsign tanhshrink hardtanh hardswish relu6""".split()  # noqa: SIM905

# Each maps [N, 4] to [N, 4], given a weight [4, 4].
WITH_RULES = {
    **{n: lambda h, w, n=n: (getattr(F, n, None) or getattr(torch, n))(h) for n in UNARY},
    "options": lambda h, w: (
        F.gelu(h, approximate="tanh") + F.softplus(h, 2, 0.5) + F.elu(h, 0.3) + F.leaky_relu(h, 0.2)
    ),
    "roots": lambda h, w: (p := h * h + 1).sqrt() + p.rsqrt() + p.log() + p.reciprocal() + p**1.5,
    "powers": lambda h, w: h**0 + h**1 + h**2 + h**3 / 9 + 2**h + h.cosh() ** w[0].detach(),
    "arithmetic": lambda h, w: 1 - 2 * h / 3 + 1 / (2 + h.sin()) - torch.add(w[0], h, alpha=2),
    "quotient": lambda h, w: h * h[:, :1] / (2 + h.flip(1).cos()) + w[0] / h.exp() / w[1].exp(),
    "binary": lambda h, w: h.atan2(h.flip([1]) + 9) + h.maximum(-h) + h.clamp(min=w[0]),
    "where": lambda h, w: (
        torch.where(h > 0, h.sin(), w[0]) + h.where(h < 1, 2).masked_fill(h < 0, 1)
    ),
    "linear": lambda h, w: F.linear(h, w, w[0]),
    "matmul": lambda h, w: h @ w + (w @ h.T).t() + (h @ w[0])[:, None],
    "bmm": lambda h, w: (h.view(-1, 2, 2) @ h.sin().reshape(-1, 2, 2).mT).flatten(1),
    "shared matrix": lambda h, w: (w[:2, :2] @ h.unflatten(1, (2, 2))).flatten(1),
    "einsum": lambda h, w: (
        torch.einsum("ni,nj->nij", h, h).mean(1) + torch.einsum("...i,ji->...j", h, w)
    ),
    "merged": lambda h, w: F.linear(h.reshape(-1, 2), w[:2, :2]).tanh().view(-1, 4),
    "cat": lambda h, w: torch.cat([h[:, 2:].sin(), torch.ones_like(h[:, :1]), h[..., [0]]], dim=-1),
    "stack": lambda h, w: torch.stack(h.unbind(1)[::-1], 1) + torch.stack([h, h * h]).sum(0),
    "split": lambda h, w: torch.cat(h.split([1, 3], 1)[::-1], 1) * h.chunk(4, 1)[2].expand_as(h),
    "permute": lambda h, w: h[None].permute(2, 0, 1).sin().cumsum(0).squeeze(1).transpose(0, 1),
    "convolution": lambda h, w: F.conv1d(h[:, None], w[None, :1, :3], w[0, :1], 1, 1)[:, 0],
    "layer_norm": lambda h, w: F.layer_norm(h, (4,), w[0], w[1], 0.1),
    "rms_norm": lambda h, w: F.rms_norm(h, (4,), w[0], 0.1),
    "group_norm": lambda h, w: F.group_norm(h, 2, w[0], w[1], 0.1),
    "batch_norm": lambda h, w: F.batch_norm(h, w[2].detach(), w[3].detach().exp(), w[0], w[1]),
    "softmax": lambda h, w: h.softmax(1) + F.log_softmax(h, dim=-1) + h.logsumexp(1, True),
    "norms": lambda h, w: F.normalize(h + 3) * torch.linalg.norm(h + 3, dim=1)[:, None],
    "statistics": lambda h, w: h * h.var(1, keepdim=True).tanh() + h.sin().prod(1, True),
    "gates": lambda h, w: F.prelu(h, w[0]) + F.glu(torch.cat([h, h], 1)),
    "detach": lambda h, w: h * h.detach().sign() + F.dropout(h, training=False),
    "in place": in_place,
    "complex": lambda h, w: ((1j * h).exp() * torch.complex(h, w[0]).conj() / (2 + h * 1j)).imag,
    "two flips": lambda h, w: h.flip(0).sin().flip(0),
    "vmap": lambda h, w: torch.vmap(lambda row: w @ row.sin())(h),
    "slogdet": lambda h, w: torch.linalg.slogdet(matrices(h, w))[1][:, None] * h,
    "complex slogdet": lambda h, w: torch.view_as_real(complex_log_det(h, w)).repeat(1, 2),
    "det": lambda h, w: (torch.linalg.det(matrices(h, w)) / 99)[:, None] * h,
    "inverse": lambda h, w: torch.linalg.inv(matrices(h, w)).diagonal(0, 1, 2),
    "solve": lambda h, w: torch.linalg.solve(matrices(h, w), h[..., None].sin())[..., 0],
    "cdist": lambda h, w: torch.cdist(h.view(-1, 2, 2), w[:2, :2] + 3).flatten(1),
    "self-distances": lambda h, w: torch.cdist(p := h.view(-1, 2, 2), p).flatten(1),
    "attention": lambda h, w: F.scaled_dot_product_attention(*heads(h, w)).flatten(1),
}
WITHOUT_RULES = {
    "sort": lambda h, w: h.sort(1).values * w[0],
    "cumprod": lambda h, w: h.sin().cumprod(1),
    "cholesky": lambda h, w: torch.linalg.cholesky((m := matrices(h, w)) @ m.mT)[:, -1],
    "one from the other": lambda h, w: h.atan2(h.cumprod(1) + 9),
    "through a view": through_a_view,
    "assigned": assigned,
}
STEPS = {**WITH_RULES, **WITHOUT_RULES}


def plain_layer_norm(h, w):
    variance, mean = torch.var_mean(h, 1, correction=0, keepdim=True)
    return (h - mean) / (variance + 0.1).sqrt() * w[0] + w[1]


# torch's own higher derivatives of these are wrong or missing.
ORACLES = {
    **STEPS,
    "layer_norm": plain_layer_norm,
    "group_norm": lambda h, w: (
        plain_layer_norm(h.reshape(-1, 2), [1, 0]).reshape(-1, 4) * w[0] + w[1]
    ),
    "norms": lambda h, w: h + 3,
    "gates": lambda h, w: h.where(h > 0, h * w[0]) + h * h.sigmoid(),
    "attention": lambda h, w: plain_attention(*heads(h, w)),
    "cdist": lambda h, w: (h.view(-1, 2, 1, 2) - w[:2, :2] - 3).square().sum(3).sqrt().flatten(1),
    "det": lambda h, w: (torch.linalg.slogdet(matrices(h, w))[1].exp() / 99)[:, None] * h,
    "self-distances": plain_self_distances,
    "silu": lambda h, w: h * h.sigmoid(),
    "mish": lambda h, w: h * F.softplus(h).tanh(),
    "logsigmoid": lambda h, w: h.sigmoid().log(),
}


def composed(table, names, w):
    def f(h):
        for name in names:
            h = table[name]((h @ w).sin() * 2, w)
        return h

    return f


def expected(f, x, dims=slice(None)):
    slope = torch.func.jacrev(lambda point: f(point[None])[0])
    curvatures = torch.stack([torch.func.jacrev(slope)(point) for point in x])
    slopes = torch.stack([slope(point) for point in x])
    return f(x), slopes[..., dims], curvatures.diagonal(dim1=-2, dim2=-1)[..., dims].sum(-1)


def assert_same_with_gradients(found, wanted, inputs):
    assert_close(found, wanted)
    losses = (sum(t.atan().sum() for t in results) for results in (found, wanted))
    assert_close(*(torch.autograd.grad(loss, inputs) for loss in losses))


# These have an op whose derivatives come from its own node, without a closed form.
FROM_THEIR_NODE = """leaky_relu abs atan asinh erf celu mish logsigmoid softsign
hardtanh hardswish relu6 options powers binary softmax statistics gates""".split()  # noqa: SIM905
FROM_THEIR_NODE += ["norms", "in place", "complex slogdet", *WITHOUT_RULES]


@pytest.mark.parametrize("name", STEPS)
def test_each_op_is_right_and_takes_its_route(x, w, name, backward_passes, general_steps):
    found = safe.forward_laplacian(composed(STEPS, [name], w), x)
    assert not backward_passes
    assert bool(general_steps) == (name in FROM_THEIR_NODE)
    assert_same_with_gradients(found, expected(composed(ORACLES, [name], w), x), w)


def by_groups(table, name, w):
    """The op on each four of many coordinates, and then a term that joins neighbouring groups."""

    def f(x):
        h = composed(table, [name], w)(x.reshape(-1, 4)).reshape(len(x), -1, 4)
        return (h[:, 1:] * h[:, :-1]).sin().sum(1)

    return f


@pytest.mark.parametrize("name", STEPS)
def test_each_op_is_right_on_sparse_slopes(w, name, backward_passes):
    x = torch.randn(2, 20, dtype=w.dtype, device=w.device)
    found = safe.forward_laplacian(by_groups(STEPS, name, w), x)
    assert not backward_passes
    assert_same_with_gradients(found, expected(by_groups(ORACLES, name, w), x), w)


@pytest.mark.parametrize("name", STEPS)
def test_each_op_is_right_one_coordinate_at_a_time_without_grad_mode(x, w, name):
    with torch.no_grad():
        found = safe.forward_laplacian(composed(STEPS, [name], w), x, chunk_size=1)
    assert_close(found, safe.forward_laplacian(composed(STEPS, [name], w), x))


@pytest.mark.parametrize("seed", range(12))
def test_random_compositions_match_the_hessian(x, w, seed):
    chooser = random.Random(seed)
    names, dims = chooser.sample(list(STEPS), 4), chooser.sample(range(4), 1 + seed % 4)
    x = x[: 2 + seed % 3].requires_grad_()
    found = safe.forward_laplacian(composed(STEPS, names, w), x, dims=dims)
    assert_same_with_gradients(found, expected(composed(ORACLES, names, w), x, dims), [w, x])


def test_the_rules_and_the_backward_passes_agree(x, backward_passes, monkeypatch):
    model = nn.Sequential(
        *(nn.Linear(4, 6), nn.LayerNorm(6), nn.SiLU(inplace=True), nn.Dropout(0.3)),
        *(nn.utils.parametrizations.weight_norm(nn.Linear(6, 6)), nn.RMSNorm(6), nn.Softmax(1)),
    ).to(x)
    torch.manual_seed(1)
    found = safe.forward_laplacian(model, x)
    assert not backward_passes
    model.register_forward_hook(lambda module, args, y: y.retain_grad())
    torch.manual_seed(1)
    assert_same_with_gradients(found, safe.forward_laplacian(model, x), list(model.parameters()))
    assert backward_passes


@pytest.mark.parametrize(
    "layer",
    [
        *(nn.Tanh(), nn.Sigmoid(), nn.GELU(), nn.SiLU(), nn.Softplus(), nn.ELU(), nn.ReLU()),
        *(nn.Mish(), nn.LayerNorm(5), nn.Softmax(1)),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_the_graph_keeps_gradwright_jacobian_on_its_proved_path(layer):
    model = nn.Sequential(nn.Linear(3, 5), layer, nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 2))
    value, slopes, curvature = safe.forward_laplacian(
        lambda t: model(torch.cat([t[:, :1].sin(), t[:, 1:]], 1)) * t[:, :1], torch.randn(7, 3)
    )
    losses, params = (curvature + value * slopes[..., 0]).square().sum(1), list(model.parameters())
    assert all("proved" in route.reason for route in jacobian.explain(losses, params))
    by_loop = jacobian.gramian(losses, params, method="loop")
    assert_close(jacobian.gramian(losses, params), by_loop, rtol=1e-4, atol=1e-5)


class DoubleSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, g):
        return 2 * g


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_code_that_cannot_be_followed_is_never_taken_for_a_constant(x):
    calls, trace = [], getattr(torch.jit, "trace", lambda f, _: f)  # torch 2.16 has dropped it.
    for inner, slope, curvature in [
        (DoubleSlope.apply, 2, 0),
        (trace(lambda t: t.sin(), x), x.cos(), -x.sin()),
        (lambda t: checkpoint(torch.sin, t, use_reentrant=False), x.cos(), -x.sin()),
        (lambda t: safe.jacobian(t.sin().sum(1), t), -x.sin(), -x.cos()),
    ]:
        _, *found = safe.forward_laplacian(lambda t, g=inner: calls.append(t) or g(t) + t * t, x)
        assert_close(found, [(slope + 2 * x).diag_embed(), curvature + 2 + 0 * x])
    assert len(calls) == 4


@pytest.mark.parametrize(
    "mix",
    [
        lambda h: h - h.mean(0),
        lambda h: h / h.sum(),
        lambda h: h.T,
        lambda h: h + h.T,
        lambda h: h + h[0],
        lambda h: h * h[:, 0],
        lambda h: h.flip(0),
        lambda h: h[[1, 0, 2, 3]],
        lambda h: h.softmax(0),
        lambda h: h @ h,
        lambda h: h @ h.T,
        lambda h: torch.ones_like(h) @ h,
        lambda h: h.T.reshape(2, 8).reshape(4, 4),
        lambda h: torch.cat([h, h]).view(4, 8),
        lambda h: torch.cat([h[2:], h[:2]]),
        lambda h: torch.einsum("ni,mi->nm", h, h),
        lambda h: F.batch_norm(h, None, None, training=True),
        lambda h: F.layer_norm(h, (4, 4)),
    ],
)
def test_a_function_that_mixes_points_raises(x, mix):
    with pytest.raises(RuntimeError, match="not independent"):
        safe.forward_laplacian(lambda t: mix(t.sin()), x)


@pytest.mark.parametrize("count", [0, 1, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_shapes_and_dtypes_follow_the_result(count, dtype):
    x = torch.randn(2, count, dtype=dtype).T
    value, slopes, curvature = safe.forward_laplacian(lambda t: t.square().sum(1), x)
    assert_close((value, slopes, curvature), (x.square().sum(1), 2 * x, 4 + 0 * value))
    value, slopes, curvature = safe.forward_laplacian(nn.Linear(2, 1, dtype=dtype), x, dims=[1])
    assert (slopes.shape, curvature.shape) == ((count, 1, 1), (count, 1))
    assert not curvature.any()
    curvature.sum().backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", ["mish", "softmax", "sort"])
def test_without_grad_mode_the_results_have_no_graph(x, w, name, mode):
    f = composed(STEPS, [name], w)
    with mode():
        found = safe.forward_laplacian(f, x * 1)
    assert not any(t.requires_grad for t in found)
    assert_close(found, safe.forward_laplacian(f, x))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: safe.forward_laplacian(x, x), TypeError, "function or a module"),
        (lambda x: safe.forward_laplacian(torch.sin, x[0]), ValueError, r"shape \[N, d\]"),
        (lambda x: safe.forward_laplacian(torch.sin, x.long()), TypeError, "floating-point"),
        (lambda x: safe.forward_laplacian(torch.sum, x), ValueError, "one value per point"),
        (lambda x: safe.forward_laplacian(torch.unbind, x), TypeError, "return a Tensor"),
        (lambda x: safe.forward_laplacian(torch.sin, x, dims=[7]), ValueError, "`dims`"),
    ],
)
def test_bad_arguments_are_named(x, call, error, message):
    with pytest.raises(error, match=message):
        call(x)
    assert not torch.overrides.has_torch_function([x])


def test_a_tensor_that_is_detached_in_place_is_a_constant(x):
    _, slopes, _ = safe.forward_laplacian(lambda h: h.sin().detach_().requires_grad_() * h, x)
    assert_close(slopes, x.sin().diag_embed())


@pytest.mark.parametrize("root", [lambda u: u**1.5, torch.sqrt, lambda u: u.flip(1) ** 0.3])
@pytest.mark.parametrize(
    "select", [F.relu, lambda h: h.clamp(min=0), lambda h: torch.where(h > 0, h, 0)]
)
def test_an_infinite_slope_behind_a_selection_counts_as_zero(select, root, x, w, backward_passes):
    def f(x, shift=0):
        return root(select((x @ w).sin() + shift))

    safe.forward_laplacian(lambda x: f(x, 2), x)
    assert not backward_passes
    y, slopes, curvature = safe.forward_laplacian(f, x)
    assert (y == 0).any()
    points = x.clone().requires_grad_()
    by_backward = torch.func.jacrev(lambda point: f(point[None])[0])
    expected = torch.vmap(torch.func.jacrev(by_backward))(points).diagonal(0, -1, -2).sum(-1)
    assert_close(slopes, torch.vmap(by_backward)(points))
    assert_close(curvature, expected)
    assert_close(*(torch.autograd.grad(t.sum(), w) for t in (curvature, expected)))

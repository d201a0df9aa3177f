"""`resnet_lrp` and `transformer_lrp` conserve relevance, or name the op that they cannot treat."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from gradwright.modules import override, rules
from tests.modules.layers import Lambda, gradient

SETTINGS = {
    "backward": gradient,
    "func": lambda f, x: torch.func.grad(lambda x: f(x).sum())(x),
    "vmap": lambda f, x: torch.vmap(torch.func.grad(lambda x: f(x).sum()))(x[None])[0],
    "checkpoint": lambda f, x: gradient(lambda x: checkpoint(f, x, use_reentrant=False), x),
}


def tokens(middle):
    first, last = (nn.Linear(4, n, bias=False) for n in (4, 1))
    return nn.Sequential(first, Lambda(middle), last).double(), torch.randn(2, 4, 4).double()


def explained(model, x, setting="backward", **more):
    with override(model, {**rules.transformer_lrp(model), **more}):
        return SETTINGS[setting](model, x)


def pixels(model, image, setting="backward", bounds=(0, 1)):
    with override(model, rules.resnet_lrp(model, *bounds, epsilon=1e-12)):
        return SETTINGS[setting](model, image)


def conv(inputs=2):
    return nn.Conv2d(inputs, 4, 3, padding=1, bias=False).double()


def routed(x):
    gates, chosen = x.sigmoid().topk(2)
    return x * 0 + (gates / gates.sum(-1, True) * x.roll(1, -1).gather(-1, chosen)).sum(-1, True)


def in_place_on_views(x):
    x = x.clone()
    x[1] *= 2
    F.silu(x[:, 0], inplace=True)
    x[0].relu_()
    return x


def with_var_mean(x):
    variance, mean = torch.var_mean(x, -1, keepdim=True)
    return (x - mean) * (variance + 0.1).rsqrt()


CONSERVING = {
    "squared relu": lambda x: x.relu().square(),
    "cube": lambda x: x**3,
    "relu6": nn.ReLU6(),
    "softplus": F.softplus,
    "softsign": F.softsign,
    "normalize": F.normalize,
    "group norm": lambda x: F.group_norm(x, 2),
    "var_mean": with_var_mean,
    "squeeze and excite": lambda x: x * x.mean(-1, True).flip(1).sigmoid(),
    "router": routed,
    "in place": in_place_on_views,
}


@pytest.mark.parametrize("name", CONSERVING)
def test_both_mappings_conserve_relevance(name):
    model, x = tokens(CONSERVING[name])
    assert_close((x * explained(model, x)).sum(), model(x).sum())
    model = nn.Sequential(conv(), Lambda(CONSERVING[name]), conv(4)).eval()
    image = torch.rand(2, 2, 4, 4).double()
    assert_close(pixels(model, image).sum(), model(image).sum())


WRITTEN_OUT = {
    "tanh gelu": (
        lambda x: 0.5 * x * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (x + 0.044715 * x * x * x))),
        lambda x: F.gelu(x, approximate="tanh"),
    ),
    "erf gelu": (lambda x: (1 + torch.erf(x / 2**0.5)) * x * 0.5, F.gelu),
    "silu": (lambda x: x / (1 + (-x).exp()), F.silu),
    "rms": (
        lambda x: x * (x.pow(2).mean(-1, True) + 0.1) ** -0.5,
        lambda x: F.rms_norm(x, [4], eps=0.1),
    ),
    "groups": (
        lambda x: F.layer_norm(x.view(2, 2, 8), [8]).view_as(x) * torch.arange(4.0)[:, None],
        lambda x: F.group_norm(x, 2, torch.arange(4.0).double()),
    ),
}


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", WRITTEN_OUT)
def test_an_op_that_is_written_out_gets_the_relevance_of_the_fused_one(name, setting):
    model, x = tokens(WRITTEN_OUT[name][0])
    got = explained(model, x, setting)
    model[1].function = WRITTEN_OUT[name][1]
    assert_close(got, explained(model, x))


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sinh()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].cosh()


@pytest.mark.parametrize(
    ("middle", "named"),
    [
        (torch.sin, "sin"),
        (lambda x: (x * 1)[:].sin_(), "sin"),
        (Fused.apply, "Fused"),
        (lambda x: F.linear(x, x[0]), "mm"),
        (lambda x: 1 / x, "reciprocal"),
        (lambda x: 2**x, "pow"),
        (F.instance_norm, "native_batch_norm"),
    ],
)
def test_a_nonlinear_op_without_a_rule_raises_until_it_gets_one(middle, named):
    model, x = tokens(middle)
    with pytest.raises(RuntimeError, match=f"no rule for `{named}`"):
        explained(model, x)
    relevance = x * explained(model, x, **{"1": rules.IdentityLRP})
    assert_close(relevance.sum(), model(x).sum())


def test_an_op_that_no_relevance_reaches_needs_no_rule():
    model = Lambda(lambda x: (x * model.gain.exp(), x.sin()))
    model.gain, x = nn.Parameter(torch.zeros(1)), torch.ones(1, requires_grad=True)
    with override(model, rules.transformer_lrp(model)):
        model(x)[0].backward()
    assert x.grad.item() == 1


def trained_norm():
    norm = nn.BatchNorm2d(4).double().eval()
    for tensor in (norm.weight, norm.bias, norm.running_mean):
        nn.init.normal_(tensor)
    nn.init.uniform_(norm.running_var, 0.5, 2)
    return norm


def frozen(norm, inplace=False):
    scale = (norm.weight * (norm.running_var + norm.eps).rsqrt()).detach()[:, None, None]
    shift = norm.bias.detach()[:, None, None] - norm.running_mean[:, None, None] * scale
    return Lambda(lambda x: x.mul_(scale).add_(shift) if inplace else shift + x * scale)


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("form", [lambda norm: norm, frozen, lambda norm: frozen(norm, True)])
def test_norms_are_paired_by_the_graph_and_not_by_registration(form, setting):
    first, second, a, b = conv(), conv(4), trained_norm(), trained_norm()
    stock, image = nn.Sequential(first, a, nn.ReLU(), second, b), torch.rand(2, 2, 4, 4).double()
    by_hand = {
        "0": rules.ZBoxLRP(0, 1, epsilon=1e-12, norm=a),
        "3": rules.GammaLRP(epsilon=1e-12, norm=b),
    }
    with override(stock, by_hand):
        expected = gradient(stock, image)
    model = Lambda(lambda x: model.b(second(model.a(first(x)).relu_())))
    model.b, model.second, model.a, model.first = form(b), second, form(a), first
    assert_close(pixels(model, image, setting), expected)


def test_a_norm_is_not_folded_into_a_convolution_that_others_read():
    def forward(x):
        hidden = model.first(x)
        return model.second(model.norm(hidden).relu()) + hidden

    model, image = Lambda(forward), torch.rand(1, 2, 4, 4).double()
    model.first, model.norm, model.second = conv(), trained_norm(), conv(4)
    by_hand = {"first": rules.ZBoxLRP(0, 1, epsilon=1e-12), "second": rules.GammaLRP(epsilon=1e-12)}
    with override(model, by_hand):
        expected = gradient(model, image)
    assert_close(pixels(model, image), expected)


def test_each_convolution_that_reads_the_pixels_hands_them_their_relevance():
    def forward(x):
        x = F.pad((x - 0.5) / 0.25, (1, 1, 1, 1), mode="reflect")
        return model.left(x) + model.right(x).relu()

    model, image = Lambda(forward), torch.rand(1, 2, 4, 4).double()
    model.left, model.right = conv(), conv()
    assert_close(pixels(model, image, bounds=(-2, 2)).sum(), model(image).sum())


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda layer, x: layer(x) + x, "around the first"),
        (lambda layer, x: layer(x.tanh()), "between the pixels and the first"),
    ],
)
def test_pixels_whose_gradient_would_not_be_their_relevance_are_refused(forward, message):
    model = Lambda(lambda x: forward(model.layer, x))
    model.layer = conv(4)
    with pytest.raises(RuntimeError, match=message):
        pixels(model, torch.rand(1, 4, 3, 3).double())


def test_a_part_of_the_model_is_refused_and_a_mapping_can_be_copied():
    model, image = nn.Sequential(conv()), torch.rand(1, 2, 3, 3).double()
    with override(model, copy.deepcopy(rules.resnet_lrp(model, 0, 1, epsilon=1e-12))):
        assert_close(gradient(model, image).sum(), model(image).sum())
        with pytest.raises(RuntimeError, match="whole model"):
            gradient(model[0], image)

"""Relevance propagation, against Zennit, LXT, and the detach forms of the rules."""

import copy
import importlib
import importlib.util
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from gradwright.modules import override, rules
from tests.modules.layers import Lambda, gradient, ruled


def peer(name):
    """A peer's module, without running its packages' `__init__`s, which import torchvision."""
    parts = name.split(".")
    for package in (".".join(parts[:end]) for end in range(1, len(parts))):
        if package not in sys.modules:
            spec = importlib.util.find_spec(package)
            if spec is None:
                pytest.skip(f"{parts[0]} is not installed")
            sys.modules[package] = importlib.util.module_from_spec(spec)
    return importlib.import_module(name)


def zennit_relevance(model, x, composite, select=lambda y: y):
    """Zennit's gradients are relevances, so its pass starts from the value of the output."""
    x = x.detach().requires_grad_()
    with composite.context(model):
        y = select(model(x))
        return torch.autograd.grad(y, x, y.detach())[0]


LAYERS = {
    "linear": (lambda: nn.Linear(5, 4), (3, 5)),
    "no bias": (
        lambda: nn.Conv1d(4, 2, 3, bias=False, padding_mode="reflect", padding=1),
        (2, 4, 6),
    ),
    "convolution": (lambda: nn.Conv2d(4, 6, 3, 2, 1, groups=2), (2, 4, 7, 6)),
    "transposed": (lambda: nn.ConvTranspose1d(2, 3, 3, 2), (2, 2, 5)),
}
RULES = {"Gamma": (0.5,), "ZPlus": (), "ZBox": (-4.0, 5.0)}


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.real_device
def test_one_layer_matches_zennit(name, rule, device):
    build, shape = LAYERS[name]
    model = nn.Sequential(build()).to(device, torch.float64)
    x = torch.randn(shape, dtype=torch.float64, device=device)
    x.view(-1)[0] = 0
    theirs = getattr(peer("zennit.rules"), rule)(*RULES[rule])
    composite = peer("zennit.composites").NameMapComposite([(["0"], theirs)])
    expected = zennit_relevance(model, x, composite)
    with override(model, {"0": getattr(rules, f"{rule}LRP")(*RULES[rule])}):
        for pulled in (gradient(model, x), torch.func.grad(lambda x: model(x).sum())(x)):
            assert_close(pulled if rule == "ZBox" else x * pulled, expected)


def canonised(model, low, high, epsilon):
    """Zennit's composite of the same name, with batch norms merged into the convolutions."""
    canonizers = [peer("zennit.canonizers").SequentialMergeBatchNorm()]
    make = peer("zennit.composites").EpsilonGammaBox
    return make(low, high, epsilon=epsilon, stabilizer=epsilon, canonizers=canonizers)


def test_the_resnet_mapping_matches_zennit_on_a_small_network():
    def block(channels):
        norm = nn.BatchNorm2d(4, eps=1e-14)  # Zennit leaves the ε of a merged norm in place
        for tensor in (norm.weight, norm.bias, norm.running_mean):
            nn.init.normal_(tensor)
        nn.init.uniform_(norm.running_var, 0.5, 2)
        return nn.Conv2d(channels, 4, 3, bias=channels == 3), norm, nn.ReLU()

    model = nn.Sequential(*block(3), nn.MaxPool2d(2), *block(4), nn.Flatten(), nn.Linear(16, 2))
    model, x = model.double().eval(), torch.rand(2, 3, 10, 10, dtype=torch.float64)
    expected = zennit_relevance(copy.deepcopy(model), x, canonised(model, 0.0, 1.0, 1e-6))
    with override(model, rules.resnet_lrp(model, 0, 1)):
        assert_close(gradient(model, x), expected)
        with pytest.raises(RuntimeError, match=r"batch_norm.*model\.eval\(\)"):
            gradient(model.train(), x)


def test_a_parametrised_weight_is_shared_out_as_a_plain_one():
    plain, x = nn.Conv1d(2, 3, 2), torch.randn(1, 2, 5)
    normed = nn.utils.parametrizations.weight_norm(copy.deepcopy(plain))
    assert_close(*(gradient(ruled(layer, rules.ZPlusLRP), x) for layer in (normed, plain)))


def test_a_layer_that_is_not_linear_in_its_weight_is_refused():
    class Standardised(nn.Linear):
        def forward(self, x):
            return F.linear(x, F.normalize(self.weight))

    with pytest.raises(RuntimeError, match=r"must be linear.*GammaLRP"):
        gradient(ruled(Standardised(8, 4), rules.GammaLRP), torch.randn(3, 8))


def held_norm(x, centred, weight, eps):
    x = x - x.mean(-1, keepdim=True) if centred else x
    return weight * x / (x.square().mean(-1, keepdim=True) + eps).sqrt().detach()


@pytest.mark.parametrize("centred", [True, False])
@pytest.mark.parametrize("by", ["module", "function"])
def test_normalization_holds_the_deviation_constant(centred, by, device, dtype):
    norm = (nn.LayerNorm if centred else nn.RMSNorm)(5, eps=0.1).to(device, dtype)
    nn.init.normal_(norm.weight)
    x, g = torch.randn(2, 3, 5, device=device, dtype=dtype)
    expected = gradient(lambda x: held_norm(x, centred, norm.weight, 0.1), x, g)
    key = "" if by == "module" else (F.layer_norm, F.rms_norm)
    with override(norm, {key: rules.NormalizationLRP}):
        assert_close(gradient(norm, x, g), expected)


class CentringNorm(nn.Module):
    def forward(self, x):
        x = x - x.mean(-1, keepdim=True)
        return 2 * x / (x.square().mean(-1, keepdim=True) + 0.1).sqrt() + 1


class OffsetLayerNorm(nn.LayerNorm):
    def forward(self, x):
        return F.layer_norm(x, (5,), self.weight + 1, self.bias, 0.1)


@pytest.mark.parametrize("by", ["module", "mapping"])
@pytest.mark.parametrize("build", [CentringNorm, lambda: OffsetLayerNorm(5)])
def test_a_written_out_norm_has_its_deviation_held(build, by):
    model, (x, g) = build(), torch.randn(2, 3, 5)
    mapping = {"": rules.NormalizationLRP} if by == "module" else rules.transformer_lrp(model)
    with override(model, mapping):
        for got in (gradient(model, x, g), torch.func.vjp(model, x)[1](g)[0]):
            assert_close(got, gradient(lambda x: held_norm(x, True, 2, 0.1), x, g))


def test_normalization_refuses_a_gate_and_a_layer_that_is_no_norm():
    gated = ruled(Lambda(lambda x, gate: F.normalize(x) * gate), rules.NormalizationLRP)
    for model in (lambda x: gated(x, x), ruled(nn.Tanh(), rules.NormalizationLRP)):
        with pytest.raises(RuntimeError, match="must be a layer norm"):
            gradient(model, torch.ones(2, 2))


@pytest.mark.parametrize("setting", ["checkpoint", "vmap", "inside a rule", "a view"])
def test_a_weight_is_no_factor_that_varies(setting):
    model = Lambda(lambda x: x * (model.gain.t() if setting == "a view" else model.gain))
    model.gain, x = nn.Parameter(torch.full((1, 1), 2.0)), torch.ones(1, 1, requires_grad=True)
    around = {"": rules.ScaleGradient(1)} if setting == "inside a rule" else {}
    run = {"checkpoint": lambda x: checkpoint(model, x, use_reentrant=False)}
    with override(model, {torch.mul: rules.UniformLRP, **around}):
        {**run, "vmap": torch.vmap(model)}.get(setting, model)(x).sum().backward()
    assert x.grad.item() == 2


def test_identity_and_uniform_rules_conserve_relevance():
    x = torch.tensor([-1.5, 0.0, 2.0], dtype=torch.float64)
    assert_close(x * gradient(ruled(nn.GELU(), rules.IdentityLRP), x), F.gelu(x))
    model = Lambda(lambda x: 3 * (x * x) * model.gain + torch.einsum("i,i,i->i", x, x, x))
    model.gain = nn.Parameter(torch.tensor(2.0))
    with override(model, {(torch.mul, torch.einsum): rules.UniformLRP}):
        model(x.requires_grad_()).sum().backward()
    assert_close(x * x.grad, 6 * x**2 + x**3)


class GatedRMSNorm(nn.Module):
    def forward(self, x):
        return 2 * (x * (x.square().mean(-1, keepdim=True) + 0.1).rsqrt())


@pytest.mark.parametrize("need_weights", [False, True], ids=["fused", "written out"])
def test_the_transformer_mapping_matches_the_detach_form(need_weights, device):
    def share(y, parts):
        return y.detach() + (y - y.detach()) / parts

    def by_hand(x):
        x = held_norm(x, False, 2, 0.1)
        q, k, v = F.linear(x, attention.in_proj_weight, attention.in_proj_bias).chunk(3, -1)
        hidden = attention.out_proj(share(share(q @ k.T / 2, 2).softmax(-1) @ v, 2))
        return share(hidden * (F.silu(hidden) / hidden).detach() * x, 2)

    def forward(x):
        x = model.norm(x)
        return F.silu(attention(x, x, x, need_weights=need_weights)[0]) * x

    model, attention = Lambda(forward), nn.MultiheadAttention(4, 1)
    model.norm, model.attention = GatedRMSNorm(), attention
    model.to(device, torch.float64)
    x, g = torch.randn(2, 3, 4, device=device, dtype=torch.float64)
    with override(model, rules.transformer_lrp(model)):
        got = gradient(model, x, g)
    assert_close(got, gradient(by_hand, x, g))


@pytest.mark.slow
def test_resnet_50_matches_zennit():
    transformers = pytest.importorskip("transformers")
    load = transformers.AutoModelForImageClassification.from_pretrained
    model = load("microsoft/resnet-50").double().eval().requires_grad_(False)
    x = F.interpolate(torch.rand(1, 3, 8, 8, dtype=torch.float64), 96, mode="bilinear") * 4 - 2

    # Zennit needs each residual sum as a module, so its copy of the model is edited.
    def forward(block):
        return lambda x: block.activation(
            block.sum(torch.stack([block.layer(x), block.shortcut(x)], -1))
        )

    edited = copy.deepcopy(model)
    for block in [module for module in edited.modules() if hasattr(module, "shortcut")]:
        block.sum, block.forward = peer("zennit.layer").Sum(), forward(block)
    composite = canonised(edited, -2.0, 2.0, 1e-14)
    with override(model, rules.resnet_lrp(model, -2, 2, epsilon=1e-14)):
        got = gradient(lambda x: model(x).logits.max(), x)
    for norm in [module for module in edited.modules() if isinstance(module, nn.BatchNorm2d)]:
        norm.running_var += norm.eps  # Zennit leaves the ε of a merged norm in place
        norm.eps = 1e-300
    expected = zennit_relevance(edited, x, composite, lambda y: y.logits.max())
    assert (got - expected).norm() < 1e-6 * expected.norm()


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_distilgpt2_matches_lxt(attention, monkeypatch):
    transformers = pytest.importorskip("transformers")
    name, patches, theirs = (
        "distilbert/distilgpt2",
        peer("lxt.efficient.patches"),
        peer("lxt.efficient.models.gpt2"),
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation=attention)
    model.double().eval().requires_grad_(False)
    tokens = transformers.AutoTokenizer.from_pretrained(name)("The capital of France is").input_ids
    x = model.get_input_embeddings()(torch.tensor([tokens]))

    def relevance():
        return (x * gradient(lambda x: model(inputs_embeds=x).logits[0, -1].max(), x)).sum(-1)

    plain = relevance()
    with override(model, rules.transformer_lrp(model)):
        got = relevance()
    # LXT's own patches, put on so that they come off again.
    gpt2 = theirs.modeling_gpt2
    monkeypatch.setattr(gpt2.GPT2MLP, "forward", theirs.mlp_forward)
    monkeypatch.setattr(nn.LayerNorm, "forward", patches.layer_norm_forward)
    wrap, functions = patches.wrap_attention_forward, gpt2.ALL_ATTENTION_FUNCTIONS
    monkeypatch.setattr(gpt2, "eager_attention_forward", wrap(gpt2.eager_attention_forward))
    monkeypatch.setitem(functions, "sdpa", wrap(functions["sdpa"]))
    expected = relevance()
    assert (got - expected).norm() < 1e-6 * expected.norm()
    assert (plain - expected).norm() > 0.1 * expected.norm()

"""Each ready-made rule, against a closed form or a peer."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from gradwright.modules import override, rules
from tests.modules.layers import Lambda, gradient, ruled

X = [-2.0, -0.5, 0.25, 1.0]
G = [1.0, -2.0, 4.0, 2.0]
CLOSED_FORMS = [
    (rules.StraightThrough(), G),
    (rules.ClippedStraightThrough(), [0, -2, 4, 2]),
    (rules.GradientReversal(0.5), [2, -1, -1, -2]),
    (rules.ScaleGradient(2), [-8, 4, 4, 8]),
    (rules.ClipGradient(3), [-3, 2, 2, 3]),
    (rules.ClipGradient(math.sqrt(10), by="norm"), [-2, 1, 1, 2]),
    (rules.Triangle(2, 0.5), [0, -0.75, 1.75, 0.5]),
    (rules.Proxy(lambda x: x**3), [12, -1.5, 0.75, 6]),
]


@pytest.mark.parametrize(("rule", "expected"), CLOSED_FORMS)
def test_closed_forms_on_a_square(rule, expected, device, dtype):
    x, g, expected = (torch.tensor(v, device=device, dtype=dtype) for v in (X, G, expected))
    assert_close(gradient(ruled(Lambda(torch.square), copy.deepcopy(rule)), x, g), expected)


@pytest.mark.parametrize(
    ("rule", "name"),
    [(rules.FastSigmoid, "fast_sigmoid"), (rules.ATan, "atan"), (rules.Sigmoid, "sigmoid")],
)
def test_surrogates_match_snntorch(rule, name):
    theirs = getattr(pytest.importorskip("snntorch.surrogate"), name)(3)
    x, g = torch.randn(2, 50)
    assert_close(rules.Spike(rule(3))(x), theirs(x))
    assert_close(gradient(rules.Spike(rule(3)), x, g), gradient(theirs, x, g))


def test_extreme_inputs():
    x = torch.tensor([300.0], dtype=torch.bfloat16, requires_grad=True)
    assert (rules.Sign()(x).item(), gradient(rules.Sign(), x).item()) == (1, 1)
    assert gradient(rules.Spike(rules.Sigmoid(25)), torch.tensor([-4.0, 4])).isfinite().all()


@pytest.mark.parametrize("step", [torch.tensor(0.4), torch.tensor([[0.3], [0.5]])])
def test_learned_step_size_matches_the_detach_form(step):
    layer, (x, g) = rules.FakeQuantize(3, step).double(), torch.randn(2, 2, 40).double()
    sources = [x.requires_grad_(), layer.step]
    v = (x / layer.step).clamp(-4, 3)
    expected = torch.autograd.grad((v + (v.round() - v).detach()) * layer.step, sources, g)
    scale = (x.numel() / step.numel() * 3) ** -0.5
    assert_close(torch.autograd.grad(layer(x), sources, g), (expected[0], expected[1] * scale))


def test_rotation_trick_matches_the_explicit_matrix():
    x, code, g = torch.randn(3, 5, dtype=torch.float64)
    a, b = x / x.norm(), code / code.norm()
    r = (a + b) / (a + b).norm()
    matrix = code.norm() / x.norm() * (torch.eye(5) - 2 * r.outer(r) + 2 * b.outer(a))
    assert_close(matrix @ x, code)
    layer = ruled(Lambda(lambda x: (code * 1, x.argmax(), x.square().sum())), rules.RotationTrick)
    y, _, loss = layer(x.requires_grad_())
    assert_close(torch.autograd.grad(y @ g + loss, x)[0], g @ matrix + 2 * x)
    for edge in (0 * code, -code):
        assert gradient(lambda x: layer(x)[0], edge).isfinite().all()


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: nn.Linear(4, 3), (2, 5, 4)),
        (lambda: nn.Conv1d(4, 2, 4, padding="same", padding_mode="reflect"), (4, 9)),
        (lambda: nn.Conv2d(4, 6, 3, (2, 3), 1, (2, 1), groups=2), (2, 4, 8, 9)),
        (lambda: nn.Conv3d(1, 2, 2, padding="valid"), (1, 1, 3, 3, 3)),
    ],
)
def test_feedback_alignment_is_backpropagation_through_its_matrix(build, shape, device):
    plain = build().to(device, torch.float64)
    layer = ruled(copy.deepcopy(plain), rules.FeedbackAlignment)
    x = torch.randn(shape, device=device, dtype=torch.float64, requires_grad=True)
    plain.weight.data = layer.state_dict()["backward_rule.feedback"]
    g = torch.randn_like(plain(x))
    ours, theirs = (torch.autograd.grad(m(x), [x, m.weight, m.bias], g) for m in (layer, plain))
    assert_close(ours, theirs)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_attributions_match_captum():
    captum = pytest.importorskip("captum.attr")
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2))
    x = torch.randn(5, 4, dtype=torch.float64, requires_grad=True)
    model.double()
    with override(model, {nn.ReLU: rules.GuidedBackprop}):
        guided = gradient(lambda x: model(x)[:, 1], x)
    assert_close(guided, captum.GuidedBackprop(model).attribute(x, 1))
    with override(model, {nn.Linear: rules.EpsilonLRP(0.1)}):
        relevance = x * gradient(lambda x: model(x)[:, 1], x)
    from captum.attr._utils.lrp_rules import EpsilonRule

    for layer in model[::2]:
        layer.rule = EpsilonRule(0.1)
    assert_close(relevance, captum.LRP(model).attribute(x, 1))


LIBRARY = {
    "clip": lambda: ruled(nn.Linear(3, 3), rules.ClipGradient(0.1, by="norm")),
    "guided": lambda: ruled(nn.ReLU(inplace=True), rules.GuidedBackprop),
    "lrp": lambda: ruled(nn.Linear(3, 3), rules.EpsilonLRP(0.1)),
    "lsq": lambda: rules.FakeQuantize(2, 0.5),
    "sign": lambda: rules.Sign(rules.ClippedStraightThrough),
    "spike": rules.Spike,
    "proxy": lambda: rules.Sign(rules.Proxy(torch.tanh)),
    "rotation": lambda: rules.Sign(rules.RotationTrick),
    "feedback": lambda: ruled(nn.Conv1d(2, 2, 3, padding=1), rules.FeedbackAlignment),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", LIBRARY)
def test_library_rules_agree_in_eager_func_and_compile(name):
    layer, (x, g) = LIBRARY[name](), torch.randn(2, 2, 3)
    expected = gradient(layer, x, g)
    pulled = torch.vmap(lambda x: torch.func.vjp(lambda x: layer(x * 1), x)[1](g)[0])(x[None])
    assert_close(pulled[0], expected)
    torch.compiler.reset()
    compiled = torch.compile(lambda x: layer(x * 1), backend="aot_eager", fullgraph=True)
    assert_close(gradient(compiled, x, g), expected)


@pytest.mark.parametrize(
    ("build", "argument"),
    [
        (lambda: rules.ClipGradient(-1), "limit"),
        (lambda: rules.ATan(float("nan")), "alpha"),
        (lambda: rules.ScaleGradient("2"), "scale"),
        (lambda: rules.FakeQuantize(0), "bits"),
        (lambda: rules.Round(rules.LearnedStepSize), "step"),
        (lambda: rules.Round(3), "rule"),
    ],
)
def test_bad_arguments_are_named(build, argument):
    with pytest.raises((TypeError, ValueError), match=f"`{argument}`"):
        build()


class Mix(nn.Module):
    def forward(self, a, b, c):
        return a * b + 3 * c


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (rules.GradientReversal, [-2, -0.5, -3]),
        (lambda: rules.ClipGradient(1), [1, 0.5, 1]),
        (lambda: rules.EpsilonLRP(4), [1, 0.25, 1.5]),
        (lambda: rules.Proxy(lambda a, b, c: a + 5 * b - c), [1, 5, -1]),
        (rules.StraightThrough, [1, 0.5, 3]),
        (rules.Triangle, [0.5, 0.5, 3]),
    ],
)
def test_keywords_are_treated_as_positions(rule, expected):
    layer = ruled(Mix(), rule())
    a, b, c = inputs = [torch.tensor(value, requires_grad=True) for value in (0.5, 2.0, 1.0)]
    torch.compiler.reset()
    compiled = torch.compile(lambda: layer(a, c=c, b=b), backend="aot_eager", fullgraph=True)
    for y in (layer(a, b, c), layer(a, b, c=c), layer(c=c, b=b, a=a), compiled()):
        assert [g.item() for g in torch.autograd.grad(y, inputs)] == expected
    pulled = torch.func.grad(lambda a, b, c: layer(a, c=c, b=b), (0, 1, 2))(*inputs)
    assert [g.item() for g in pulled] == expected


@pytest.mark.parametrize(
    "rule", [rules.GuidedBackprop, rules.EpsilonLRP, rules.ATan, rules.StraightThrough]
)
def test_several_outputs_are_an_error_that_names_the_rule_and_the_layer(rule):
    model = nn.Sequential(Lambda(lambda x: (x * 1, x * 2)))
    with (
        override(model, {"0": rule}),
        pytest.raises(RuntimeError, match=f"rule `{rule.__name__}` of layer `Lambda` at '0'"),
    ):
        gradient(lambda x: sum(model(x)), torch.ones(2))


def test_any_error_in_a_rule_names_it_and_its_layer():
    layer = ruled(nn.Tanh(), lambda grad: grad @ torch.ones(5, 5))
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"mat1.*rule `BackwardFunction.*layer `Tanh`"):
            gradient(layer, torch.ones(2, 2))


@pytest.mark.parametrize("low", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("step_dtype", [None, "low"])
def test_fake_quantize_works_in_float32_on_inputs_of_less_precision(low, step_dtype):
    layer = rules.FakeQuantize(12, 0.0031).to(low if step_dtype else torch.float32)
    wide, x = copy.deepcopy(layer).float(), (3 * torch.randn(300)).to(low)
    y, expected = layer(x), wide(x.float())
    assert torch.equal(y, expected.to(low))
    (y.sum() + expected.sum()).backward()
    assert_close(layer.step.grad, wide.step.grad.to(layer.step.dtype))

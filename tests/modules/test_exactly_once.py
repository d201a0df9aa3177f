"""Each call that a key of `override` matches gets its rule once, or there is an error."""

from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from gradwright.modules import attach, override, rules
from tests.modules.layers import Lambda, gradient

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")
TRIPLE = rules.ScaleGradient(3)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_weight_that_is_used_without_its_module_raises(frozen):
    model = Lambda(lambda x: model.called(F.linear(x, model.read.weight)))
    model.called, model.read, model.unused = (nn.Linear(2, 2) for _ in range(3))
    model.requires_grad_(not frozen)
    with override(model, {nn.Linear: TRIPLE}), pytest.raises(RuntimeError, match="'read' does not"):
        gradient(model, torch.ones(1, 2))


def test_a_layer_that_is_not_used_may_have_a_rule_and_a_tied_weight():
    model = Lambda(lambda x: model.head(x))
    model.table, model.head, model.other = nn.Embedding(2, 2), nn.Linear(2, 2), nn.Linear(2, 2)
    model.head.weight = model.table.weight
    with override(model, {("table", "other"): TRIPLE}):
        assert_close(gradient(model, torch.ones(2)), model.head.weight.sum(0))


@pytest.mark.parametrize(
    "store",
    [lambda f: f, lambda f: {"a": [f]}, partial, lambda f: lambda: f, lambda f: Namespace(run=f)],
)
def test_a_stored_forward_is_refused(store):
    model = nn.Sequential(nn.Tanh())
    model.run = store(model[0].forward)
    with pytest.raises(ValueError, match="'run' of `model`"), override(model, {nn.Tanh: TRIPLE}):
        pass
    with pytest.raises(ValueError, match=r"'Sequential\.run' of a model"):
        attach(model[0], rules.ScaleGradient(3))
    assert gradient(model, torch.zeros(1)).item() == 1


def test_a_forward_that_no_model_holds_or_that_is_stored_later_is_not_refused():
    model, x = nn.Sequential(nn.Tanh()), torch.zeros(1)
    plain = model[0].forward
    attach(model[0], rules.ScaleGradient(3))
    model.run = model[0].forward
    assert [gradient(f, x).item() for f in (plain, model, model.run)] == [1, 3, 3]


KERNELS = {
    "foreach": (torch.tanh, lambda x: torch._foreach_tanh([x, x])[0]),
    "foreach in place": (torch.mul, lambda x: (torch._foreach_mul_([y := x + 0], 2), y)[1]),
    "foreach clamp": (torch.clamp, lambda x: torch._foreach_clamp_min([x], 0)[0]),
    "layer norm": (F.layer_norm, lambda x: torch.native_layer_norm(x, [3], None, None, 0.1)[0]),
    "batch norm": (
        F.batch_norm,
        lambda x: torch._native_batch_norm_legit(x, None, None, True, 0.1, 0.1)[0],
    ),
    "dropout": (F.dropout, lambda x: torch.ops.aten.native_dropout.default(x, 0.0, True)[0]),
    "convolution": (
        F.conv1d,
        lambda x: torch.convolution(x, x, None, [1], [0], [1], False, [0], 1),
    ),
    "attention": (
        F.scaled_dot_product_attention,
        lambda x: torch._scaled_dot_product_attention_math(x, x, x)[0],
    ),
}


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_of_a_ruled_function_raises_where_it_is_differentiated(name):
    (key, kernel), x = KERNELS[name], torch.randn(2, 2, 3)
    model = Lambda(lambda x: kernel(x).sin())
    value, true = model(x), gradient(model, x)
    with override(model, {(key, torch.sin): TRIPLE}):
        assert_close(model(x), value)
        with pytest.raises(RuntimeError, match="a key of its own"):
            gradient(model, x)
    with override(model, {torch.sin: TRIPLE}):
        assert_close(gradient(model, x), 3 * true)


@pytest.mark.parametrize(
    "derive",
    [
        lambda model, x: torch.func.grad(model)(x),
        lambda model, x: torch.func.jvp(model, (x,), (x,)),
        lambda model, x: model(
            x.requires_grad_(), partial(checkpoint, use_reentrant=True)
        ).backward(),
    ],
)
def test_a_kernel_raises_under_transforms_and_in_a_checkpoint(derive):
    model = Lambda(lambda x, run=lambda f, x: f(x): run(KERNELS["foreach"][1], x))
    with (
        pytest.raises(RuntimeError, match="`_foreach_tanh`"),
        override(model, {torch.tanh: TRIPLE}),
    ):
        derive(model, torch.zeros(()))


def test_a_kernel_takes_a_key_of_its_own():
    model = Lambda(lambda x: torch._foreach_tanh([x])[0] + x.tanh())
    with override(model, {(torch.tanh, torch._foreach_tanh): TRIPLE}):
        assert gradient(model, torch.zeros(1)).item() == 6


def test_a_compiled_child_is_no_stored_forward():
    model, x = nn.Sequential(torch.compile(nn.Tanh(), backend="eager")), torch.ones(2)
    plain = gradient(model, x)
    with override(model, {nn.Tanh: TRIPLE}):
        assert_close(gradient(model, x), 3 * plain)
    assert_close(gradient(model, x), plain)


def in_thread(function):
    def run(x):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(function, x).result()

    return run


def sine_of_tanh(x):
    return x.tanh().sin()


script = getattr(torch.jit, "script", None)
needs_script = pytest.mark.skipif(script is None, reason="this torch has no TorchScript")


@pytest.mark.parametrize("around", [{}, {"0": rules.ScaleGradient(1)}], ids=["bare", "in a rule"])
@pytest.mark.parametrize(
    "hide", [in_thread, pytest.param(script, marks=needs_script)], ids=["thread", "script"]
)
def test_a_ruled_function_out_of_sight_raises_and_another_does_not(hide, around):
    model, x = nn.Sequential(Lambda(hide(sine_of_tanh)), nn.Tanh(), nn.ELU()), torch.rand(3)
    expected = 3 * gradient(lambda x: model[1:](sine_of_tanh(x)), x)
    with override(model, {F.elu: TRIPLE, **around}):
        for _ in range(4):
            assert_close(gradient(model, x), expected)
    with (
        override(model, {torch.tanh: TRIPLE, **around}),
        pytest.raises(RuntimeError, match=r"`tanh` cannot reach.*thread or in TorchScript"),
    ):
        gradient(model, x)


def test_a_weight_that_is_rounded_in_another_thread_raises():
    model = Lambda(lambda x: x.round() * in_thread(torch.round)(model.weight))
    model.weight = nn.Parameter(torch.ones(1))
    with override(model, {torch.round: TRIPLE}), pytest.raises(RuntimeError, match="cannot reach"):
        model(torch.ones(1))


def test_an_op_inside_another_is_no_miss_under_nested_transforms():
    model = Lambda(lambda x: F.dropout(x, 1e-9) * x)
    with override(model, {torch.mul: TRIPLE}):
        assert torch.func.grad(torch.func.grad(model))(torch.tensor(1.0)).item() == 6


@needs_script
def test_a_scripted_module_of_a_ruled_class_is_refused():
    model = nn.Sequential(nn.Tanh(), torch.jit.script(nn.Tanh()))
    with pytest.raises(ValueError, match=r"'1'.*TorchScript"), override(model, {nn.Tanh: TRIPLE}):
        pass


def test_an_op_inside_another_or_from_before_the_call_is_no_miss():
    gain = torch.ones(3, requires_grad=True) * 2
    model = Lambda(lambda x: F.dropout(x, 1e-9) * gain)
    with override(model, {torch.mul: TRIPLE}):
        assert gradient(model, torch.ones(3)).tolist() == [6, 6, 6]


class Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, block, x):
        ctx.block, ctx.x = block, x.detach()
        return block(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            y = ctx.block(x := ctx.x.requires_grad_())
        return None, torch.autograd.grad(y, x, grad)[0]


class RecomputedWithoutContext(Recomputed):
    @staticmethod
    def forward(block, x):
        return block(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.block, ctx.x = inputs[0], inputs[1].detach()


class RecomputedUnderDecorator(Recomputed):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(*args):
        ctx, block, x = args
        ctx.block, ctx.x = block, x.detach()
        return block(x)


@pytest.mark.parametrize("outer", [Recomputed, RecomputedWithoutContext, RecomputedUnderDecorator])
def test_a_rule_on_a_function_holds_in_a_checkpoint_of_the_models_own(outer):
    def block(x):
        return Recomputed.apply(torch.tanh, x.tanh())

    model, x = Lambda(lambda x: outer.apply(block, x)), torch.zeros(1, requires_grad=True)
    with override(model, {torch.tanh: TRIPLE}):
        y = model(x)
    assert torch.autograd.grad(y, x, retain_graph=True)[0].item() == 9
    with pytest.raises(RuntimeError, match="no telling whether it recomputes"):
        torch.autograd.grad(y, x, create_graph=True)
    assert gradient(torch.tanh, x).item() == 1


@pytest.mark.parametrize("key", [nn.Tanh, torch.tanh])
def test_a_checkpoint_of_ones_own_around_the_model_needs_the_block(key):
    model, x = nn.Sequential(nn.Tanh()), torch.zeros(1, requires_grad=True)
    with override(model, {key: TRIPLE}):
        assert gradient(partial(Recomputed.apply, model), x).item() == 3
        y = Recomputed.apply(model, x)
    with pytest.raises(RuntimeError, match="run backward inside"):
        y.backward()


def test_a_rule_on_a_function_holds_in_the_parametrization_of_a_ruled_layer():
    layer = nn.Linear(1, 1)
    parametrize.register_parametrization(layer, "weight", Lambda(torch.round))
    with override(layer, {"": TRIPLE, torch.round: rules.StraightThrough}):
        layer(torch.full((1,), 2.0)).backward()
    assert layer.parametrizations.weight.original.grad.item() == 2


@pytest.mark.parametrize("derive", [gradient, lambda f, x: torch.func.jacrev(f)(x)])
@pytest.mark.parametrize(
    ("layer", "chosen"),
    [
        (nn.Tanh(), {(nn.Tanh, torch.tanh): TRIPLE}),
        (nn.Tanh(), {nn.Tanh: TRIPLE, torch.tanh: rules.ScaleGradient(3)}),
        (Lambda(torch.tanh), {("layer", torch.tanh): TRIPLE}),
    ],
)
def test_a_module_and_its_function_get_one_rule(layer, chosen, derive):
    model = Lambda(lambda x: model.layer(x) + x.tanh())
    model.layer = layer
    with override(model, chosen):
        assert derive(model, torch.zeros(1)).item() == 6


@pytest.mark.parametrize("keys", [(F.softmax, F.softmin), (F.softmin, F.softmax)])
def test_a_ruled_function_is_not_searched_by_another_override(keys):
    model, x = Lambda(lambda x: F.softmin(x, 0)[0] + F.softmax(x, 0)[1]), torch.randn(3)
    expected = 3 * gradient(model, x)
    with override(model, {keys[0]: TRIPLE}), override(model, {keys[1]: TRIPLE}):
        assert_close(gradient(model, x), expected)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("key", [F.relu, nn.Linear, nn.TransformerEncoderLayer])
def test_a_padded_encoder_computes_the_same_in_inference(key, frozen):
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).eval().requires_grad_(False), torch.randn(2, 3, 4)
    run = partial(model, x, src_key_padding_mask=torch.arange(3) > torch.tensor([[0], [2]]))
    with torch.set_grad_enabled(frozen):
        expected = run()
        with override(model, {key: TRIPLE}):
            assert_close(run(), expected)

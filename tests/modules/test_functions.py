"""Rules on functions: `override(model, {F.relu: rule})`."""

import copy
import operator
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from gradwright.modules import BackwardModule, override, rules
from tests.modules.layers import Lambda, gradient, ruled

SPELLINGS = {
    F.relu: [
        *(F.relu, torch.relu, Tensor.relu, Tensor.relu_, torch.relu_, F.relu_, torch.ops.aten.relu),
        *(
            nn.ReLU(),
            nn.ReLU(inplace=True),
            lambda x: F.relu(x, True),
            lambda x: torch.relu(input=x),
        ),
    ],
    torch.add: [
        *(lambda x: x + 2, lambda x: 2 + x, lambda x: x + x, lambda x: operator.iadd(x, x)),
        *(lambda x: x.add(other=x, alpha=2), lambda x: torch.ones_like(x).add_(x)),
    ],
    operator.sub: [lambda x: 2 - x, lambda x: x - 2, lambda x: torch.subtract(x, 2)],
    torch.sub: [
        *(lambda x: torch.rsub(x, 1), lambda x: torch.rsub(x, other=x.detach().exp(), alpha=2)),
        lambda x: torch.ops.aten.rsub.Scalar(x, 1, 2),
    ],
    torch.rsub: [lambda x: torch.rsub(x, 1), lambda x: 1 - x],
    torch.div: [lambda x: 2 / x, lambda x: x / 2, lambda x: x.true_divide_(2)],
    Tensor.pow: [lambda x: x**2, lambda x: 2**x, lambda x: operator.ipow(x, 2)],
    torch.mul: [lambda x: 2 * x, lambda x: x * x, lambda x: operator.imul(x, 2)],
    torch.matmul: [lambda x: x @ x, lambda x: x.matmul(x), lambda x: torch.linalg.matmul(x, x)],
    F.softmax: [
        *(nn.Softmax(0), lambda x: x.softmax(0), lambda x: torch.special.softmax(x, 0)),
        *(lambda x: torch._softmax(x, 0, False), lambda x: torch._safe_softmax(x, 0)),
    ],
    torch.clamp: [lambda x: x.clip(-1, 1), lambda x: x.clamp_(min=0), lambda x: x.clamp_max_(0)],
    torch.clamp_min: [lambda x: x.clamp(0), lambda x: x.clip_(min=0, max=None)],
    F.relu6: [nn.ReLU6(), nn.ReLU6(inplace=True), lambda x: F.hardtanh_(x, 0, 6)],
    F.hardtanh: [nn.ReLU6(), F.relu6],
    torch.square: [lambda x: x**2, lambda x: x.pow_(2.0)],
    operator.pow: [torch.square, Tensor.square_],
    torch.maximum: [lambda x: x.max(x.T)],
    torch.min: [lambda x: torch.minimum(x, x.T)],
    torch.where: [
        *(lambda x: x.where(x > 0, 0), lambda x: torch.where(x > 0, x, 0)),
        lambda x: x.where(condition=x > 0, other=2 * x),
    ],
    torch.transpose: [lambda x: x.swapaxes(0, 1), lambda x: x.swapdims(0, 1)],
    torch.linalg.inv: [lambda x: x.inverse()],
    torch.linalg.solve_triangular: [
        lambda x: torch.linalg.solve_triangular(x.exp(), x, upper=True)
    ],
    F.max_pool1d: [lambda x: F.max_pool1d(x, 1, return_indices=True)[0]],
    torch.pow: [lambda x: torch.pow(self=2, exponent=x)],
    torch.squeeze: [lambda x: x[None].clone().squeeze_(0)],
    torch.unsqueeze: [lambda x: x.unsqueeze_(1)[:, 0]],
}


@pytest.mark.parametrize("key", SPELLINGS, ids=lambda key: key.__name__)
def test_every_spelling_matches(key, device):
    x, cotangent = torch.randn(2, 3, 3, device=device)
    for spelling in SPELLINGS[key]:
        model = Lambda(spelling)
        value, true = model(x.clone()), gradient(model, x, cotangent)
        with override(model, {key: rules.ScaleGradient(3)}):
            for _ in range(2):
                assert_close(gradient(model, x, cotangent), 3 * true)
            assert torch.equal(model(x.clone().requires_grad_() * 1), value)


def test_a_rule_sees_the_operands_in_the_order_of_the_function():
    seen = []

    class Looks(BackwardModule):
        def backward(self, grad):
            seen.append([float(value) for value in self.inputs])
            return None, grad

    model = Lambda(lambda x: (2 - x) + torch.sub(other=x, input=torch.tensor(3.0)))
    with override(model, {torch.sub: Looks}) as in_force:
        assert gradient(model, torch.tensor(5.0)).item() == 2
    assert sorted(seen) == [[2, 5], [3, 5]]
    assert isinstance(in_force[torch.sub], Looks)


def test_an_op_in_place_changes_the_callers_tensor_and_its_base():
    def forward(x):
        hidden = x * 1
        hidden[1:].round_()
        return hidden

    model, x = Lambda(forward), torch.tensor([0.25, 0.75], requires_grad=True)
    with override(model, {torch.round: lambda grad: 5 * grad}):
        assert (model(x).tolist(), gradient(model, x).tolist()) == ([0.25, 1], [1, 5])


def test_only_calls_of_the_model_are_matched():
    model, x = nn.Sequential(nn.Tanh()), torch.zeros(1)
    before = dict(vars(model))
    with override(model, {torch.tanh: rules.ScaleGradient(3)}):
        assert gradient(lambda x: model[0](model(x.tanh())).tanh(), x).item() == 3
        late = model(leaf := x.clone().requires_grad_())
    assert torch.autograd.grad(late, leaf)[0].item() == 3
    assert (gradient(model, x).item(), vars(model), model._forward_hooks) == (1, before, {})


def test_the_ops_inside_torchs_attention_are_matched():
    attention, x = nn.MultiheadAttention(4, 2), torch.randn(3, 4)
    model = Lambda(lambda x: attention(x, x, x)[0])
    by_values = gradient(lambda x: attention(x.detach(), x.detach(), x)[0], x)
    with override(model, {F.softmax: lambda grad: None}):
        assert_close(gradient(model, x), by_values)


def test_a_rule_may_replace_the_forward_pass_of_a_function():
    class Quantised(BackwardModule):
        def forward(self, a, b):
            return super().forward(a.round(), b.round())

        def backward(self, grad):
            a, b = self.inputs
            return grad * b.round(), grad * a.round()

    model, x = Lambda(lambda x: x * x), torch.tensor(2.25)
    with override(model, {torch.mul: Quantised}):
        assert gradient(model, x).item() == 4
        with torch.no_grad():
            assert model(x).item() == 4


def test_function_rules_and_module_rules_wrap_each_other():
    inner = ruled(Lambda(lambda x: x.clone()[...]), rules.ScaleGradient(5))
    model, x = nn.Sequential(inner), torch.ones(1)
    with (
        override(model, {torch.clone: rules.ScaleGradient(2)}),
        override(model, {torch.clone: rules.ClipGradient(1.5), "": rules.ScaleGradient(7)}),
    ):
        for _ in range(2):
            assert gradient(model, x).item() == 1.5 * 5 * 7
        assert torch.func.grad(lambda x: model(x).sum())(x).item() == 1.5 * 5 * 7


class Net(nn.Module):
    """With `tripled`, what the rule is to do, in plain autograd."""

    def __init__(self, reentrant=None):
        super().__init__()
        self.linear, self.reentrant, self.tripled = nn.Linear(3, 3), reentrant, False

    def block(self, x):
        hidden = self.linear(x)
        if self.tripled:
            hidden = hidden.detach() + 3 * (hidden - hidden.detach())
        return hidden.tanh().sin()

    def forward(self, x):
        if self.reentrant is None:
            return self.block(self.block(x))

        def region(x):
            return checkpoint(self.block, self.block(x), use_reentrant=self.reentrant)

        return checkpoint(region, x, use_reentrant=self.reentrant)


def backward(f, x):
    x = x.clone().requires_grad_()
    f(x).square().sum().backward()
    return x.grad


def under_autocast(f, x):
    return backward(torch.autocast(x.device.type, torch.bfloat16)(f), x)


def compiled(f, x):
    torch.compiler.reset()
    return backward(torch.compile(f, backend="aot_eager"), x)


SETTINGS = {
    "backward": backward,
    "autocast": under_autocast,
    "jacrev": lambda f, x: torch.func.jacrev(f)(x),
    "jacfwd": lambda f, x: torch.func.jacfwd(f)(x),
    "vmap(grad)": lambda f, x: torch.vmap(torch.func.grad(lambda x: f(x).sum()))(x),
    "checkpoint": lambda f, x: backward(lambda x: checkpoint(f, x, use_reentrant=False).tanh(), x),
    "reentrant": lambda f, x: backward(lambda x: checkpoint(f, x, use_reentrant=True).tanh(), x),
    "compile": compiled,
}


@pytest.mark.parametrize("name", SETTINGS)
def test_the_rule_holds(name, device):
    model, x = Net().to(device), torch.randn(2, 3, device=device)
    model.tripled = True
    expected = SETTINGS["backward" if name == "compile" else name](model, x)
    model.tripled = False
    precision = {"rtol": 2**-5, "atol": 2**-5} if name == "autocast" else {}  # a few bf16 roundings
    with override(model, {torch.tanh: rules.ScaleGradient(3)}):
        assert_close(SETTINGS[name](model, x), expected, **precision)


def test_a_compiled_part_of_the_model_keeps_the_rule():
    torch.compiler.reset()
    model, x = Lambda(torch.compile(lambda x: x.tanh() * 2, backend="aot_eager")), torch.zeros(1)
    assert gradient(model, x).item() == 2
    with override(model, {torch.tanh: rules.ScaleGradient(3)}):
        assert gradient(model, x).item() == 6
        with pytest.raises(Exception, match="would drop"):
            torch.compile(lambda x: model(x), backend="eager", fullgraph=True)(x)


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("reentrant", [True, False])
def test_nested_checkpoints_in_the_model_keep_the_rule_after_the_block(reentrant, device):
    model, x = Net().to(device), torch.randn(2, 3, device=device, requires_grad=True)
    model.tripled = True
    expected = torch.autograd.grad(model(x).sum(), [x, model.linear.weight])
    model.tripled, model.reentrant = False, reentrant
    with override(model, {torch.tanh: rules.ScaleGradient(3)}):
        y = model(x)
    y.sum().backward()
    assert_close((x.grad, model.linear.weight.grad), expected)


def test_threads_each_get_the_rule_and_a_bystander_does_not():
    barrier = threading.Barrier(3, timeout=30)

    def forward(x):
        barrier.wait()
        y = x.tanh()
        barrier.wait()
        return y

    model = Lambda(forward)
    with override(model, {torch.tanh: rules.ScaleGradient(3)}), ThreadPoolExecutor(3) as pool:
        slopes = pool.map(lambda f: gradient(f, torch.zeros(1)).item(), [model, model, forward])
        assert list(slopes) == [3, 3, 1]


def test_a_key_that_never_matched_raises_if_a_graph_was_recorded():
    model, rule = nn.Tanh(), rules.StraightThrough
    chosen = {F.relu: rule, (F.gelu, torch.tanh): rule}
    with override(model, chosen):
        model(torch.ones(1))
    with pytest.raises(RuntimeError, match="the key for relu in"), override(model, chosen):
        gradient(model, torch.ones(1))
    with pytest.raises(TypeError, match="torch function"), override(model, {len: rule}):
        pass


def test_an_error_names_the_rule_and_the_function():
    model = Lambda(lambda x: x @ x)
    with (
        override(model, {torch.matmul: lambda grad: grad}),
        pytest.raises(RuntimeError, match=r"lambda.*function `matmul` returned 1 gradients for 2"),
    ):
        gradient(model, torch.ones(2, 2))


def test_a_rule_that_changes_nothing_on_every_op_of_a_model(device):
    plain = nn.Sequential(
        *(nn.Conv1d(2, 4, 1), nn.BatchNorm1d(4), nn.ReLU(inplace=True), nn.MaxPool1d(2)),
        *(nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0), nn.GroupNorm(2, 4)),
    )
    plain, model = (copy.deepcopy(plain).to(device, torch.float64) for _ in range(2))
    x = torch.randn(3, 2, 8, device=device, dtype=torch.float64)
    key = (F.conv1d, F.batch_norm, F.relu, F.max_pool1d, F.dropout, F.linear, F.layer_norm)
    key += (torch.add, Tensor.view, Tensor.__getitem__, F.scaled_dot_product_attention)

    def gradients(model):
        return torch.autograd.grad(model(x.requires_grad_()).sin().sum(), [x, *model.parameters()])

    with override(model, {key: rules.ScaleGradient(1)}):
        for _ in range(2):
            assert_close(gradients(model), gradients(plain))
            assert_close(model.state_dict(), plain.state_dict())


def test_calls_that_torch_refuses_or_does_not_differentiate_are_as_before():
    model, out = (
        Lambda(lambda x, **kwargs: torch.tanh(x, **kwargs) if kwargs else x.tanh_()),
        torch.ones(1),
    )
    with override(model, {torch.tanh: rules.StraightThrough}):
        assert model(torch.zeros(1), out=out) is out
        with pytest.raises(RuntimeError, match="leaf Variable"):
            model(torch.zeros(1, requires_grad=True))
    assert out.item() == 0


@pytest.mark.parametrize(
    "capture",
    [
        lambda model: torch.export.export(model, (torch.ones(1),)),
        lambda model: torch.fx.symbolic_trace(nn.Sequential(model)),
    ],
    ids=["export", "fx"],
)
def test_where_torch_would_drop_the_rule_it_says_so(capture):
    model = nn.Sequential(nn.Tanh())
    with (
        pytest.raises(RuntimeError, match="would drop"),
        override(model, {torch.tanh: rules.StraightThrough}),
    ):
        capture(model)


def test_an_op_may_update_the_statistics_that_it_is_given():
    plain, x = nn.InstanceNorm1d(2, track_running_stats=True), torch.randn(3, 2, 4)
    model, cotangent = copy.deepcopy(plain), torch.randn_like(x)
    with override(model, {F.instance_norm: rules.ScaleGradient(3)}):
        assert_close(gradient(model, x, cotangent), 3 * gradient(plain, x, cotangent))
    assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize(
    ("key", "forward", "message"),
    [
        (Tensor.view, lambda h: (h.view(-1).mul_(2), h)[1], "`view` returns a copy"),
        (Tensor.view, lambda h: h.view(-1).view(2, 3).mul_(2) + h, "`view` returns a copy"),
        (F.dropout, lambda h: F.dropout(h, training=False) + h.mul_(2), "`dropout` returns a copy"),
        (torch.t, lambda h: h.t_(), "changed the shape"),
        (Tensor.__setitem__, lambda h: (operator.setitem(h, 0, 1), h)[1], "does not return"),
    ],
)
def test_a_change_in_place_that_a_rule_would_lose_is_an_error(key, forward, message):
    model = Lambda(lambda x: forward(x * 1))
    with override(model, {key: rules.ScaleGradient(1)}), pytest.raises(RuntimeError, match=message):
        gradient(model, torch.ones(2, 3))


@pytest.mark.parametrize("name", ["backward", "jacrev", "jacfwd", "vmap(grad)", "checkpoint"])
def test_a_ruled_view_may_change_in_place_where_nothing_is_lost(name):
    def forward(x):
        hidden = x.sin()
        hidden[1:] *= 2
        return hidden.view(-1).relu_().view(hidden.shape)

    model, x = Lambda(forward), torch.randn(2, 3)
    expected = SETTINGS[name](model, x)
    with override(model, {(Tensor.view, Tensor.__getitem__): rules.ScaleGradient(1)}):
        assert_close(SETTINGS[name](model, x), expected)


@pytest.mark.parametrize("name", ["backward", "jacrev", "checkpoint"])
@pytest.mark.parametrize("place", ["", "0"])
@pytest.mark.parametrize("part", ["forward", "0"])
def test_a_backward_that_runs_the_layer_again_meets_the_rules_on_functions(part, place, name):
    class Recomputes(BackwardModule):
        needs_true_grad = False

        def backward(self, grad):
            return torch.func.vjp(getattr(self, part), self.inputs)[1](grad)[0]

    model, x = nn.Sequential(nn.Sequential(nn.Tanh())), torch.randn(3)
    expected = 3 * SETTINGS[name](model, x)
    with override(model, {place: Recomputes, torch.tanh: rules.ScaleGradient(3)}):
        assert_close(SETTINGS[name](model, x), expected)

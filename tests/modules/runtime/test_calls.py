"""State belongs to the call, and parameters are inputs of the node."""

import copy
import gc
import io
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from gradwright.modules import (
    BackwardFunction,
    BackwardIdentity,
    BackwardModule,
    BackwardUsingForward,
    rules,
)
from tests.modules.layers import BUILDS, Lambda, TrueLinear, doubling, gradient, ruled


@pytest.fixture(params=BUILDS)
def layer(request, device):
    return doubling(request.param).to(device)


@pytest.fixture
def at(device):
    return lambda value: torch.tensor([[float(value)]], device=device, requires_grad=True)


def test_two_calls_keep_their_own_inputs(layer, at):
    (layer(at(1)) + layer(at(10))).backward()
    assert layer.weight.grad.item() == 11


def test_a_call_without_gradients_disturbs_nothing(layer, at):
    y = layer(at(1))
    with torch.no_grad():
        layer(at(10))
    y.backward()
    assert layer.weight.grad.item() == 1
    assert type(layer).__name__ in y.grad_fn.name()


def test_autograd_grad_writes_no_grad(layer, at):
    x = at(3)
    assert torch.autograd.grad(layer(x), x)[0].item() == 2
    assert torch.autograd.grad(layer(x), layer.weight)[0].item() == 3
    assert layer.weight.grad is None


def test_gradient_penalty(layer, at):
    x = at(3)
    torch.autograd.grad(layer(x), x, create_graph=True)[0].square().backward()
    assert layer.weight.grad.item() == 4


def test_functional_call(layer, at):
    x, other = at(3), at(5)
    torch.func.functional_call(layer, {"weight": other}, x).backward()
    assert (x.grad.item(), other.grad.item(), layer.weight.grad) == (5, 3, None)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing(layer, at, reentrant):
    checkpoint(lambda x: layer(layer(x)), at(3), use_reentrant=reentrant).backward()
    assert layer.weight.grad.item() == 12


def test_a_parametrization_is_evaluated_once(layer, at):
    parametrize.register_parametrization(layer, "weight", Lambda(lambda w: 2 * w))
    layer(at(3)).backward()
    assert layer.parametrizations.weight.original.grad.item() == 6
    parametrize.register_parametrization(layer, "weight", Lambda(lambda w: w + torch.rand_like(w)))
    x = at(1)
    y = layer(x)
    y.backward()
    assert x.grad.item() == y.item()


def test_hooks_stay_outside_the_rule_and_fire_once(layer, at):
    layer.register_forward_pre_hook(lambda _, args: args[0] * 10)
    layer(at(3)).backward()
    assert layer.weight.grad.item() == 30
    layer.weight.register_hook(lambda grad: 2 * grad)
    layer(at(3)).backward()
    assert layer.weight.grad.item() == 90


@pytest.mark.parametrize("changed", ["input", "weight"])
def test_a_change_in_place_after_forward_raises(layer, at, changed):
    x = at(3).clone()
    y = layer(x)
    with torch.no_grad():
        (x if changed == "input" else layer.weight).mul_(10)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


def test_a_frozen_layer_on_a_constant_needs_no_gradient(layer, at):
    assert not layer.requires_grad_(False)(at(1).detach()).requires_grad


@pytest.mark.real_device
def test_eval_mode_autocast_and_an_input_given_by_keyword(layer, at, device):
    x = at(3)
    with torch.autocast(device.type, torch.bfloat16):
        y = layer.eval()(input=x)
    y.backward()
    assert "AutoGrad" in y.grad_fn.name()
    assert (y.dtype, x.grad.item(), layer.weight.grad.item()) == (torch.bfloat16, 2, 3)


def through_torch_save(module):
    file = io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_torch_save]
)
def test_copies_are_independent(layer, at, clone):
    layer(at(1))
    twin = clone(layer)
    y = twin(at(3))
    y.backward()
    assert "AutoGrad" in y.grad_fn.name()
    assert (twin.weight.grad.item(), layer.weight.grad) == (3, None)
    assert list(twin.state_dict()) == ["weight"]


def test_input_and_output_are_freed_without_the_collector(layer, at):
    gc.disable()
    try:
        x = at(3) * 1
        y = layer(x)
        references = [weakref.ref(x), weakref.ref(y)]
        loss = y.sum()
        del x, y
        loss.backward()
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


@dataclass
class Boxed:
    value: torch.Tensor


@pytest.mark.parametrize("box", [lambda y: {"value": y, "n": 1}, Boxed])
def test_keywords_floats_and_nested_results(box):
    class Rule(BackwardModule):
        def backward(self, grad):
            return grad * self.inputs[1] * self.kwargs["gain"], None

    x = torch.ones(2, requires_grad=True)
    result = ruled(Lambda(lambda x, k, gain: box(x.round())), Rule)(x, 2.0, gain=3)
    (result["value"] if isinstance(result, dict) else result.value).sum().backward()
    assert x.grad.tolist() == [6, 6]


class Passes(BackwardModule):
    def backward(self, grad):
        return grad


@pytest.mark.parametrize("rule", [BackwardIdentity, Passes])
def test_the_output_can_be_changed_in_place(rule):
    layer = ruled(nn.Identity(), rule)
    for _ in range(3):
        assert gradient(lambda x: layer(x).relu_(), torch.tensor([-1.0, 1])).tolist() == [0, 1]


@pytest.mark.parametrize("build", [lambda: nn.ReLU(inplace=True), lambda: Lambda(torch.relu_)])
def test_a_layer_that_works_in_place(build):
    class Rule(BackwardModule):
        def backward(self, grad):
            return grad * self.inputs + self.vjp(grad)

    layer = ruled(build(), Rule)
    for _ in range(2):
        x = torch.tensor([-3.0, 2], requires_grad=True)
        hidden = x * 1
        assert layer(hidden) is hidden
        hidden.sum().backward()
        assert (hidden.tolist(), x.grad.tolist()) == ([0, 2], [-3, 3])


class Storing(nn.Module, BackwardModule):
    def __init__(self):
        super().__init__()
        self.calls = self.passes = 0

    def forward(self, x):
        self.calls += 1
        self.stored = x.exp()
        return self.stored * 1

    def backward(self, grad):
        self.passes += 1
        return grad * self.stored


def test_writes_to_self_persist_and_belong_to_the_call():
    layer, x = Storing(), torch.tensor([0.0, 1], requires_grad=True)
    (layer(x[0]) + layer(x[1])).backward()
    assert (layer.calls, layer.passes) == (2, 2)
    assert_close(x.grad, x.exp())
    assert torch.autograd.gradgradcheck(layer, x.detach().double().requires_grad_())


def test_settings_are_those_of_the_call():
    class Scales(BackwardModule):
        passes = 0

        def backward(self, grad):
            self.passes += 1
            return grad * self.negative_slope

    rule, x = Scales(), torch.ones(4, requires_grad=True)
    layer, total = ruled(nn.LeakyReLU(), rule), 0
    for index, slope in enumerate([2.0, 2.0, 3.0, 3.0]):
        layer.negative_slope = slope
        total = total + layer(x[index])
    total.backward()
    assert (x.grad.tolist(), rule.passes) == ([2, 2, 3, 3], 4)


def test_a_layer_that_starts_storing_after_some_calls():
    class Late(nn.Module, BackwardModule):
        def forward(self, x):
            if x > 2:
                self.seen = x.detach()
            return x * 1

        def backward(self, grad):
            return grad * self.seen if self.inputs > 2 else grad

    layer, x = Late(), torch.arange(1.0, 5, requires_grad=True)
    sum(layer(value) for value in x).backward()
    assert x.grad.tolist() == [1, 1, 3, 4]


def test_running_statistics_are_updated_once_per_call():
    plain, x = nn.BatchNorm1d(3), torch.randn(5, 3)
    layer = ruled(copy.deepcopy(plain), rules.ScaleGradient(1))
    for model in (plain, layer):
        model(model(x)).pow(3).sum().backward()
    assert_close(layer.state_dict(), plain.state_dict())
    assert_close(layer.weight.grad, plain.weight.grad)


def test_threads_inside_one_layer_at_once():
    barrier = threading.Barrier(2, timeout=30)

    class Waits(nn.Linear):
        def forward(self, x):
            barrier.wait()
            y = super().forward(x)
            barrier.wait()
            return y

    layer = ruled(Waits(1, 1), TrueLinear)

    def work(value):
        y = layer(torch.full((1, 1), value)) * value
        return [g.item() for g in torch.autograd.grad(y, [layer.weight, layer.bias])]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, [2.0, 3.0])) == [[4, 2], [9, 3]]
    assert type(layer._parameters) is dict


def test_the_protocol():
    rule, linear = BackwardFunction(lambda grad: 2 * grad), nn.Linear(1, 1)
    assert rule(3) == 6
    assert not rule.has_forward()
    with pytest.raises(ValueError, match=r"nn\.Module"):
        rule.set_layer(3)
    assert rule.set_layer(linear) is rule
    assert rule.layer is rule.get_layer() is rule._layer is linear
    assert rule.weight is linear.weight
    for taken in (rule, doubling("rule first")):
        with pytest.raises(ValueError, match="layer"):
            taken.set_layer(nn.ReLU())
    assert gradient(rule.auto_apply, torch.ones(1)).item() == 2
    unruled = gradient(lambda x: rule.auto_apply(x, to_apply=False), torch.ones(1))
    assert unruled.item() == linear.weight.item()
    for _ in range(2):
        BackwardModule.set_grad_of(linear.bias, torch.ones(1))
    assert linear.bias.grad.item() == 2


def test_a_mixin_gives_an_unset_parameter_no_gradient():
    class Mixed(nn.Linear, BackwardUsingForward):
        pass

    layer, cotangent = Mixed(2, 2), torch.randn(2)
    x = torch.randn(2, requires_grad=True)
    layer(x).backward(cotangent)
    assert_close(x.grad, layer(cotangent))
    assert layer.weight.grad is None


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda g: (g, g), "2 gradients for 1"),
        (lambda g: g.expand(2, 3), r"shape \(2, 3\)"),
        (lambda g: 1.0, "a float"),
    ],
)
def test_a_wrong_gradient_names_the_layer_and_the_rule(function, message):
    layer = ruled(nn.Tanh(), function)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=f"BackwardFunction.*Tanh.*{message}"):
            gradient(layer, torch.ones(3))


def test_asking_for_what_is_out_of_reach_raises():
    class Narrow(Passes):
        saves = ()

        def backward(self, grad):
            return self.inputs

    with pytest.raises(RuntimeError, match="add 'inputs'"):
        gradient(ruled(nn.Tanh(), Narrow), torch.ones(1))
    outside = torch.ones(1, requires_grad=True)
    sets = ruled(nn.Tanh(), lambda grad: BackwardModule.set_grad_of(outside, grad))
    with pytest.raises(RuntimeError, match="cannot reach"):
        gradient(sets, torch.ones(1))
    with pytest.raises(RuntimeError, match="neither an argument"):
        gradient(ruled(Lambda(lambda x: x * outside), Passes), torch.ones(1))
    assert outside.grad is None


def test_a_shallow_copy_of_a_mixin_uses_its_own_settings():
    class Leaky(nn.LeakyReLU, BackwardIdentity):
        pass

    layer, x = Leaky(2.0), torch.tensor([-1.0], requires_grad=True)
    layer(x)
    twin = copy.copy(layer)
    twin.negative_slope = 3.0
    assert [module(x).item() for module in (layer, twin, twin, layer)] == [-2, -3, -3, -2]


def test_entries_of_lists_and_dicts_belong_to_the_call_and_backward_can_log():
    class Square(nn.Module, BackwardModule):
        def __init__(self):
            super().__init__()
            self.cache, self.last, self.log = {"passes": 0}, [None], []

        def forward(self, x):
            self.cache["x"] = self.last[0] = x
            return x * x

        def backward(self, grad):
            self.cache["passes"] += 1
            self.log.append(grad.item())
            return grad * (self.cache["x"] + self.last[0])

    layer, xs = Square(), [torch.tensor(x, requires_grad=True) for x in (1.0, 2.0, 3.0)]
    sum(map(layer, xs)).backward()
    assert [x.grad.item() for x in xs] == [2, 4, 6]
    assert (layer.cache["passes"], layer.log) == (3, [1, 1, 1])

"""What a call keeps for its rule, and what it lets go of."""

import subprocess
import sys
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from gradwright.modules import BackwardModule, Layer, override, rules
from tests.modules.layers import Coupling, Lambda, Reversible, gradient, ruled


class Exp(BackwardModule):
    def backward(self, grad):
        return grad * self.outputs


@pytest.mark.parametrize("with_state", [False, True])
def test_a_saved_output_survives_a_change_in_place_to_second_order(with_state, device):
    layer = Lambda(torch.exp)
    if with_state:
        layer.register_buffer("unused", torch.ones(1))
    ruled(layer, Exp)
    x = torch.randn(3, dtype=torch.float64, device=device, requires_grad=True)
    for _ in range(2):
        assert_close(gradient(lambda x: layer(x).mul_(2), x), 2 * x.exp())
    assert torch.autograd.gradgradcheck(lambda x: layer(x).mul_(2).sin(), x)


def test_rules_that_read_outputs_on_a_residual_block():
    def forward(x):
        hidden = block.norm(block.conv(x))
        hidden += x
        return hidden.relu_()

    block, x = Lambda(forward), torch.randn(2, 3, 5, dtype=torch.float64)
    block.conv, block.norm = nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3)
    true = gradient(block.double().eval(), x)
    with override(block, {(nn.Conv1d, nn.BatchNorm1d, torch.add): rules.EpsilonLRP(1e-14)}):
        assert_close(gradient(block, x), true)


@pytest.mark.parametrize("needs_true_grad", [False, True])
def test_a_rule_that_needs_no_true_gradient_frees_the_layers_graph(needs_true_grad, device):
    block, inner = Coupling(3).to(device), []
    block.f[1].register_forward_hook(
        lambda *call: inner.append(weakref.ref(call[2].untyped_storage()))
    )
    a, b = (torch.randn(2, 3, device=device, requires_grad=True) for _ in range(2))
    sources = [a, b, *block.parameters()]
    expected = torch.autograd.grad(sum(block(*block(a, b))).square().sum(), sources)
    ruled(block, Reversible(needs_true_grad))
    inner.clear()
    loss = sum(block(*block(a, b))).square().sum()
    assert [reference() is not None for reference in inner] == [needs_true_grad] * 2
    assert_close(torch.autograd.grad(loss, sources), expected)


def test_without_a_true_gradient_none_may_be_left_unset():
    class Forgets(BackwardModule):
        needs_true_grad = False

        def backward(self, grad):
            self.set_grad_of(self.bias, None)
            return self.vjp(grad) if self.asks else grad @ self.weight

    layer, x = ruled(nn.Linear(2, 2), Forgets), torch.ones(2, requires_grad=True)
    layer.asks = False
    assert torch.autograd.grad(layer(x).sum(), [x, layer.bias], allow_unused=True)[1] is None
    with pytest.raises(RuntimeError, match=r"Forgets.*no gradient for a parameter.*\(2, 2\)"):
        layer(x).sum().backward()
    layer.asks = True
    with pytest.raises(RuntimeError, match="set `needs_true_grad = True`"):
        gradient(layer, x)


def test_what_forward_stores_deep_inside_self_belongs_to_the_call():
    class Square(nn.Module, BackwardModule):
        def __init__(self):
            super().__init__()
            self.cache, self.nested = SimpleNamespace(total=torch.zeros(())), {"last": [None]}

        def forward(self, x):
            self.cache.x = self.nested["last"][0] = x.detach()
            return x * x

        def backward(self, grad):
            self.cache.total = self.cache.total + grad
            return grad * (self.cache.x + self.nested["last"][0])

    layer, xs = Square(), [torch.tensor(x, requires_grad=True) for x in (1.0, 2.0, 3.0)]
    sum(map(layer, xs)).backward()
    assert [x.grad.item() for x in xs] == [2, 4, 6]
    assert (layer.cache.total.item(), layer.cache.x.item()) == (3, 3)


def test_a_tensor_hidden_in_an_object_raises():
    class Unboxes(Layer):
        def forward(self, box):
            return 2 * box.x

    x = torch.ones(1, requires_grad=True)
    with pytest.raises(RuntimeError, match="neither an argument"):
        Unboxes().set_backward_function(lambda grad: None)(SimpleNamespace(x=x))
    boxes = ruled(Lambda(lambda x: (x * 1, SimpleNamespace(y=[x * 2]))), rules.GradientReversal)
    with pytest.raises(TypeError, match="got a SimpleNamespace"):
        boxes(x)


DEEP = """
import torch
from gradwright.modules import attach, rules

class Chain(torch.nn.Module):
    def forward(self, x):
        for _ in range({ops}):
            x = x + 1
        return x

layer = Chain()
attach(layer, rules.{rule})
for differentiate in (True, False):
    y = x = torch.ones(1, requires_grad=True)
    for _ in range({calls}):
        y = layer(y)
    if differentiate:
        y.backward()
        assert x.grad.item() == 1
    del y
"""


@pytest.mark.parametrize(
    ("ops", "calls", "rule"),
    [
        (100_000, 1, "ScaleGradient(1)"),
        pytest.param(1, 100_000, "ScaleGradient(1)", marks=pytest.mark.slow),
        pytest.param(1, 100_000, "StraightThrough", marks=pytest.mark.slow),
        pytest.param(50, 3_000, "ScaleGradient(1)", marks=pytest.mark.slow),
    ],
)
def test_no_graph_is_too_deep_to_free(ops, calls, rule):
    program = DEEP.format(ops=ops, calls=calls, rule=rule)
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0

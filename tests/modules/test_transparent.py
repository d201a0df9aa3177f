"""A rule that changes nothing leaves a layer's values and derivatives as they were, or raises."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from gradwright import safe
from gradwright.modules import attach, rules
from tests.modules.layers import Lambda


def ruled(layer):
    layer = copy.deepcopy(layer)
    attach(layer, rules.ScaleGradient(1))
    return layer


class Clamped(nn.Linear):
    def forward(self, x):
        with torch.no_grad():
            self.weight.clamp_(-0.1, 0.1)
        return super().forward(x)


@pytest.mark.parametrize("kind", ["max_norm", "clamp"])
def test_forward_may_change_its_weight_under_no_grad(kind):
    layer = nn.Embedding(3, 2, max_norm=0.1) if kind == "max_norm" else Clamped(2, 2)
    x = torch.tensor([0, 2, 2]) if kind == "max_norm" else torch.randn(3, 2)
    twin = ruled(layer)
    for module in (layer, twin) * 2:
        module(x).sin().sum().backward()
    assert_close((twin.weight, twin.weight.grad), (layer.weight, layer.weight.grad))


def test_a_weight_that_is_used_before_and_after_such_a_change_raises():
    class Twice(Clamped):
        def forward(self, x):
            return super().forward(x + self.weight)

    with pytest.raises(RuntimeError, match="uses a tensor"):
        ruled(Twice(2, 2))(torch.ones(2, 2))


def test_an_input_that_is_changed_in_place_must_not_overlap_another():
    layer = ruled(Lambda(lambda a, b: a.mul_(2) * b))
    x = torch.arange(4.0, requires_grad=True)
    h = x + 1
    assert layer(h[::2], h[1::2]).tolist() == [4, 24]
    with pytest.raises(RuntimeError, match="overlaps another"):
        layer(h, h[:1])


def test_a_result_keeps_its_attributes():
    def tagged(x):
        y = x.sin()
        y.scale = 2
        return y

    assert ruled(Lambda(tagged))(torch.ones(2, requires_grad=True)).scale == 2


def test_an_unused_input_has_a_second_derivative():
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    y = ruled(Lambda(lambda a, _: a**3))(x, x.sin())
    assert_close(safe.derivative(y, x, 2), 6 * x)

"""A ruled layer sees its arguments as it would without the rule."""

from collections import deque
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from gradwright.modules import BackwardModule, attach, override, rules
from tests.modules.layers import Lambda, gradient, ruled


class Unchanged(BackwardModule):
    def backward(self, *grads):
        return self.vjp(*grads)


@dataclass
class State:
    last: torch.Tensor


def push(x, cache):
    cache.append(x.sin())
    return sum(cache)


def rotate(x, cache):
    cache["queue"].appendleft(x)
    return x * cache["queue"].pop()


def replace(x, cache):
    earlier, cache[0].last = cache[0].last, x.exp()
    return x * earlier


CACHES = {
    push: lambda x: [x],
    rotate: lambda x: {"queue": deque([x.cos(), x.tanh()])},
    replace: lambda x: (State(x.cos()),),
}
SETTINGS = {
    "backward": gradient,
    "func": lambda f, x: torch.func.grad(lambda x: f(x).sum())(x),
    "compile": lambda f, x: gradient(torch.compile(f, backend="aot_eager"), x),
}


@pytest.mark.parametrize("setting", ["backward", "func"])
@pytest.mark.parametrize("rule", [Unchanged, lambda: rules.ScaleGradient(1)])
@pytest.mark.parametrize("step", CACHES)
def test_a_layer_changes_the_containers_that_it_is_given(step, rule, setting):
    def steps(x):
        cache = CACHES[step](x)
        return layer(x, cache) + layer(2 * x, cache=cache) + layer(3 * x, cache)

    layer, x = Lambda(step), torch.randn(3, requires_grad=True)
    value, slope = steps(x), gradient(steps, x)
    ruled(layer, rule())
    for _ in range(2):
        assert_close(steps(x), value)
        assert_close(SETTINGS[setting](steps, x), slope)


def test_the_caller_finds_its_own_tensors_in_its_list_even_after_an_error():
    def fail(items):
        items.reverse()
        raise KeyError

    a, b = (torch.ones(1, requires_grad=True) for _ in range(2))
    layer, items = ruled(Lambda(fail), Unchanged), [a, (b,)]
    pair = items[1]
    with pytest.raises(KeyError):
        layer(items)
    assert items[0] is pair
    assert items[1] is a


def test_a_list_that_is_returned_as_it_came_goes_through_the_rule():
    layer = ruled(nn.Identity(), rules.ScaleGradient(3))
    for _ in range(2):
        assert gradient(lambda x: layer([x])[0], torch.ones(1)).item() == 3


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("rule", [Unchanged, lambda: rules.ScaleGradient(1)])
def test_a_layer_sees_that_two_arguments_are_one_tensor(rule, setting):
    torch.compiler.reset()
    layer, x = Lambda(lambda x, other: x.cumsum(0) ** 2 if other is x else x), torch.randn(3)
    expected = gradient(lambda x: layer(x, x), x)
    ruled(layer, rule())
    for _ in range(2):
        assert_close(SETTINGS[setting](lambda x: layer(x, x), x), expected)
        assert_close(SETTINGS[setting](lambda x: layer(x, other=x), x), expected)


def test_each_place_of_one_tensor_has_its_own_true_gradient():
    class SecondOnly(BackwardModule):
        def backward(self, grad):
            return None, self.vjp(grad)[1]

    layer, x = ruled(Lambda(lambda a, b: a.sin() + b.exp()), SecondOnly), torch.randn(3)
    for _ in range(2):
        assert_close(gradient(lambda x: layer(x, x), x), x.exp())


def test_a_layer_reads_what_was_set_on_its_input():
    layer, x = ruled(Lambda(lambda x: x * x.scale), Unchanged), torch.ones(1, requires_grad=True)
    x.scale = 3
    assert [layer(x).item() for _ in range(2)] == [3, 3]


@pytest.mark.parametrize(
    ("key", "forward"),
    [
        (torch.gt, lambda x: x > 0),
        (torch.argmax, lambda x: x.argmax()),
        (torch.Tensor.long, lambda x: x.long()),
        ("0", lambda x: x >= 0),
    ],
)
def test_a_rule_on_a_result_without_a_gradient_raises(key, forward):
    model = nn.Sequential(Lambda(forward))
    with override(model, {key: rules.Triangle()}):
        model(torch.ones(2))
        with pytest.raises(RuntimeError, match=r"Triangle.*not differentiable"):
            model(torch.ones(2, requires_grad=True))


def with_view(forward, layer=None):
    model = Lambda(lambda x: forward(hidden := x.cos(), model.layer(hidden)))
    model.layer = nn.Flatten(0) if layer is None else layer
    return model


@pytest.mark.parametrize(
    ("forward", "layer"),
    [
        (lambda hidden, view: (view.mul_(2), hidden)[1], None),
        (lambda hidden, view: (hidden.mul_(2), view)[1], None),
        (lambda hidden, view: view.relu_().sum() * hidden, None),
        (lambda hidden, view: hidden[0].mul_(2).sum() * view, None),
        (lambda _, pair: pair[0].mul_(2) + pair[1], Lambda(lambda x: (x.sin(),) * 2)),
    ],
)
def test_a_change_in_place_that_a_copy_would_lose_is_an_error(forward, layer):
    model, x = with_view(forward, layer), torch.randn(2, 2, requires_grad=True)
    with override(model, {"layer": rules.ScaleGradient(1)}):
        for _ in range(2):
            with pytest.raises(RuntimeError, match="returns a copy"):
                model(x)
    with attach(model.layer, rules.ScaleGradient(1)):
        for setting in ("backward", "backward", "func"):
            with pytest.raises(RuntimeError, match="returns a copy"):
                SETTINGS[setting](lambda x: model(x) * 2, x)


@pytest.mark.parametrize(
    "forward",
    [
        lambda hidden, view: view.relu_(),
        lambda hidden, view: hidden.sum() + view.mul_(2),
        lambda hidden, view: hidden.add_(view.sum()),
    ],
)
def test_a_change_in_place_that_loses_nothing_is_fine(forward):
    model, x = with_view(forward), torch.randn(2, 2)
    expected = gradient(model, x)
    with override(model, {"layer": rules.ScaleGradient(1)}):
        for setting in ("backward", "backward", "func"):
            assert_close(SETTINGS[setting](model, x), expected)

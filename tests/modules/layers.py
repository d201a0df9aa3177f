"""Layers and rules that several test files use."""

import torch
from torch import nn

from gradwright.modules import BackwardModule, Layer, attach


class TrueLinear(BackwardModule):
    """The true gradients of a linear layer, written out."""

    def backward(self, grad):
        grad = grad.to(self.weight.dtype)
        self.set_grad_of(self.weight, grad.mT @ self.inputs)
        return grad @ self.weight


class ModuleFirst(nn.Linear, TrueLinear):
    pass


class RuleFirst(TrueLinear, nn.Linear):
    pass


class LinearLayer(Layer, nn.Linear):
    pass


def ruled(module, rule):
    attach(module, rule)
    return module


BUILDS = {
    "attach": lambda: ruled(nn.Linear(1, 1, bias=False), TrueLinear),
    "module first": lambda: ModuleFirst(1, 1, bias=False),
    "rule first": lambda: RuleFirst(1, 1, bias=False),
    "layer": lambda: LinearLayer(1, 1, bias=False).set_backward_function(TrueLinear),
}


def doubling(how="attach"):
    """y = 2x, with the rule `TrueLinear`."""
    layer = BUILDS[how]()
    nn.init.constant_(layer.weight, 2.0)
    return layer


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def gradient(layer, x, cotangent=None):
    x = x.detach().requires_grad_()
    y = layer(x.clone())
    return torch.autograd.grad(y, x, torch.ones_like(y) if cotangent is None else cotangent)[0]


class Coupling(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.f = nn.Sequential(nn.Linear(width, 4 * width), nn.Tanh(), nn.Linear(4 * width, width))

    def forward(self, a, b):
        return b, a + self.f(b)


class Reversible(BackwardModule):
    saves = ("outputs",)

    def __init__(self, needs_true_grad):
        super().__init__()
        self.needs_true_grad = needs_true_grad

    def backward(self, grad_b, grad_sum):
        parameters = list(self.f.parameters())
        with torch.enable_grad():
            b = self.outputs[0].detach().requires_grad_()
            through_f, *grads = torch.autograd.grad(self.f(b), [b, *parameters], grad_sum)
        for parameter, grad in zip(parameters, grads, strict=True):
            self.set_grad_of(parameter, grad)
        return grad_sum, grad_b + through_f

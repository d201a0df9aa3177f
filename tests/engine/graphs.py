"""Small graphs and helpers for the engine's tests."""

import numpy as np
import torch


def leaf(*shape, **options):
    return torch.randn(shape, requires_grad=True, **options)


def reference(outputs, inputs, cotangents=None, **options):
    found = torch.autograd.grad(
        outputs, inputs, cotangents, retain_graph=True, allow_unused=True, **options
    )
    return list(found)


def assert_identical(actual, expected):
    assert isinstance(actual, list)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def chain(x, steps):
    for _ in range(steps):
        x = x.sin() * 1.01
    return x


class NumpySquare(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, cotangent):
        (x,) = ctx.saved_tensors
        product = 2 * x.detach().cpu().numpy() * cotangent.cpu().numpy()
        return torch.from_numpy(np.asarray(product)).to(x.device)


class CallsInBackward(torch.autograd.Function):
    """The identity, with a function to call when the gradient passes."""

    @staticmethod
    def forward(ctx, x, function):
        ctx.function = function
        return x.clone()

    @staticmethod
    def backward(ctx, cotangent):
        ctx.function()
        return cotangent, None

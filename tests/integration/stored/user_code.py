"""A user's own functions and classes. The stored pickles name them, so never rename or move one."""

import numpy as np
from torch import nn

from gradwright import bridge
from gradwright.modules import BackwardModule, Layer


def cube(x):
    return x**3


def cube_vjp(cotangent, y, x):
    return 3 * x**2 * cotangent


def cube_jvp(tangents, y, x):
    return 3 * x**2 * tangents[0]


def cube_jacobian(y, x):
    return np.diag(3 * x.ravel() ** 2).reshape(*x.shape, *x.shape)


def exp_with_saved(x):
    return np.exp(x), np.exp(x)


def exp_vjp(cotangent, y, x, saved):
    return cotangent * saved


def product(cotangent, y, x):
    return cotangent * y


def product_vjp(outer, result, cotangent, y, x):
    return outer * y, outer * cotangent, None


@bridge.numpy_op(vjp=cube_vjp)
def decorated_cube(x):
    return x**3


def sinh_residual(x, p):
    return x.sinh() - p


class Cube(bridge.DiffFunction):
    def forward(self, ctx, x):
        return {"x": x}, x**3

    def backward(self, ctx, cotangent):
        return 3 * ctx["x"] ** 2 * cotangent


class LinearLayer(Layer, nn.Linear):
    pass


def halve(grad):
    return grad / 2


class Gain(BackwardModule):
    """A rule with a parameter, which reads the call's input and output."""

    def __init__(self, gain):
        super().__init__()
        self.register_parameter("gain", nn.Parameter(gain))

    def backward(self, grad):
        return self.gain * self.vjp(grad * self.outputs) + self.inputs


class Mixin(nn.Linear, BackwardModule):
    def backward(self, grad):
        return grad @ self.weight.sign()


def positive_part(p):
    return np.maximum(p, 0)


def squared_distance(x, p):
    return (x - p).square().sum()


def negated(x, p):
    return -x

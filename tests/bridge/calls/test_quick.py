"""The quick Function gives what the general node gives."""

import numpy as np
import pytest
import torch
from torch.autograd import grad
from torch.testing import assert_close

from gradwright.bridge import create_autograd_function, numpy_op
from gradwright.bridge._calls import quick

RESULTS = {
    "an array": (lambda a, b: a * b, lambda g, a, b: (g * b, g * a)),
    "a scalar": (lambda a, b: (a * b).sum(), lambda g, a, b: (g * b, None)),
    "other dtypes": (lambda a, b: np.float16(a + b), lambda g, a, b: [np.float64(g), g.tolist()]),
    "a nest": (lambda a, b: {"y": a - b}, lambda g, a, b: (g["y"][:, None], -g["y"])),
}


class Protocol:
    def __init__(self, function, vjp):
        self.function, self.vjp = function, vjp

    def forward(self, ctx, *inputs):
        return {"inputs": inputs}, self.function(*inputs)

    def backward(self, ctx, g):
        return self.vjp(g, *ctx["inputs"])


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("kind", ["copies", "views", "ctx"])
@pytest.mark.parametrize("result", RESULTS)
def test_on_and_off(result, kind, create_graph, dtype, monkeypatch):
    function, vjp = RESULTS[result]
    op = numpy_op(function, lambda g, y, a, b: vjp(g, a, b), copy=kind == "copies")
    with_ctx = create_autograd_function(Protocol(function, vjp))
    inputs = [torch.randn(3, dtype=dtype, requires_grad=True) for _ in range(2)]

    def outcome(node):
        y = with_ctx.apply(None, *inputs)[1] if kind == "ctx" else op(*inputs)
        y = y["y"] if isinstance(y, dict) else y
        assert y.grad_fn.name() == node
        return y, grad(y.square().sum(), inputs, create_graph=create_graph, materialize_grads=True)

    on = outcome("QuickNodeBackward")
    monkeypatch.setattr(quick, "covers", lambda args: False)
    assert_close(on, outcome("NodeBackward"), rtol=0, atol=0)

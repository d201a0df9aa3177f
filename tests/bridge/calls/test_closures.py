"""Tensors that NumPy code reads without being passed them."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import grad

from gradwright.bridge import create_autograd_function, numpy_op
from tests.bridge.modes import JACOBIANS

X = torch.tensor([1.0, 2.0], dtype=torch.float64)
READS = {
    "numpy": lambda w: w.detach().cpu().numpy(),
    "data": lambda w: w.data.numpy(),
    "item": lambda w: w.sum().item(),
    "tolist": lambda w: np.array(w.tolist()),
    "an op": lambda w: torch.stack([w, w]).mean(0).detach().numpy(),
}


def scaled(read, **options):
    return numpy_op(lambda x: read() * x, lambda g, y, x: g * y / x, **options)


@pytest.mark.parametrize("way", READS)
def test_only_the_derivative_that_would_be_lost_raises(way):
    leaf, x = X.clone().requires_grad_(), X.clone().requires_grad_()
    for weight in (leaf, 2 * leaf):
        op = scaled(lambda weight=weight: READS[way](weight))
        for _ in range(2):
            y = op(x)
            assert torch.equal(grad(y.sum(), x, retain_graph=True)[0], y / x)
            with pytest.raises(RuntimeError, match="not among its arguments"):
                (y + leaf).sum().backward()


@pytest.mark.parametrize("mode", ["backward", "dual", "jacrev", "jacfwd"])
def test_every_mode_notices(mode):
    def f(weight):
        return weight + scaled(lambda: weight.sum().item())(X)

    with pytest.raises(RuntimeError, match="not among its arguments"):
        JACOBIANS[mode](f, X.clone())


def test_a_ctx_function_and_a_compiled_graph_notice():
    weight = X.clone().requires_grad_()

    class Scale:
        def forward(self, ctx, x):
            return None, weight.detach().numpy() * x

        def backward(self, ctx, g):
            return g

    op = scaled(lambda: weight.detach().numpy(), output_shapes=(2,))
    compiled = torch.compile(lambda x: op(x), backend="aot_eager", fullgraph=True)
    for f in (compiled, lambda x: create_autograd_function(Scale()).apply(None, x)[1]):
        with pytest.raises(RuntimeError, match="not among its arguments"):
            f(X.clone().requires_grad_()).sum().backward()


def test_shapes_frozen_tensors_and_the_functions_own_graphs_are_no_closures():
    weight, frozen = X.clone().requires_grad_(), nn.Linear(2, 2).requires_grad_(False)

    def read():
        with torch.enable_grad():
            own = torch.ones_like(weight).to(weight).requires_grad_()
            total = nn.Linear(*weight.shape, 1)(frozen(own.float())).sum()
            return 1 + 0 * grad(total, own)[0].numpy()

    x = X.clone().requires_grad_()
    scaled(read)(x).sum().backward()
    assert x.grad.tolist() == [1, 1]

"""Pointwise operators refuse a model that mixes points, and cost the others little."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from gradwright import safe


def one_pair(h, to=-1, source=2):
    mixed = h.clone()
    mixed[to] = h[to] * h[source]
    return mixed


MIXES = {
    "batch norm": lambda h: F.batch_norm(h, None, None, training=True),
    "deviation": lambda h: h / h.std(),
    "mean": lambda h: h - h.mean(-2),
    "attention": lambda h: (h @ h.T).softmax(-1) @ h,
    "linear attention": lambda h: h @ (h.T @ h),
    "even roll": lambda h: h * h.roll(2, 0),
    "flat roll": lambda h: h.roll(1),
    "first point": lambda h: h - h[0],
    "last point": lambda h: h - h[-1:],
    "neighbours": lambda h: h.view(-1, 2, 4).flip(1).view(-1, 4),
    "sums of pairs": lambda h: h.view(-1, 2, 4).sum(1, True).expand(-1, 2, 4).reshape(-1, 4),
    "index": lambda h: h[torch.arange(len(h)).flip(0)],
    "one pair": one_pair,
    "matrix": lambda h: h.new_ones(len(h), len(h)).tril() @ h,
    "convolution": lambda h: F.conv1d(h.T, h.new_ones(4, 4, 3), padding=1).T,
    "broadcast": lambda h: (h[:, :1] * h[:, 0]).sum(1, True).expand(-1, 4),
    "joined": lambda h: torch.cat([h, h]).view(-1, 2, 4).sum(1),
    "layer norm": lambda h: F.layer_norm(h, h.shape),
    "transposed": lambda h: h.T.reshape(h.shape),
}
OPERATORS = [safe.jacobian, safe.divergence, safe.laplacian, safe.hessian]


@pytest.mark.parametrize("count", [4, 70])
@pytest.mark.parametrize("name", MIXES)
def test_mixing_is_refused(name, count, device):
    x = torch.randn(count, 4, device=device, requires_grad=True)
    for operator in OPERATORS:
        with pytest.raises(RuntimeError, match="not independent"):
            operator(MIXES[name](x.sin()), x)


def test_an_influence_between_any_two_points_is_found():
    x = torch.randn(7, 1, requires_grad=True)
    for to, source in torch.cartesian_prod(torch.arange(7), torch.arange(7)).tolist():
        if to != source:
            with pytest.raises(RuntimeError, match=rf"`x\[{source}\]` influences"):
                safe.derivative(one_pair(x, to, source), x)


def test_mixing_along_a_later_batch_dimension_and_inside_a_transform_is_refused():
    x = torch.randn(2, 3, 1, requires_grad=True)
    with pytest.raises(RuntimeError, match=r"`x\[0, 0\]` influences"):
        safe.derivative(x.cumsum(1), x)
    loss = torch.func.grad(lambda t: safe.derivative(t.sin().cumsum(0), t).sum())
    for call in (lambda: loss(x[0]), lambda: torch.vmap(loss)(x)):
        with pytest.raises(RuntimeError, match="not independent"):
            call()


@pytest.mark.parametrize(
    ("layer", "extra_passes"),
    [
        (nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.GELU(), nn.Linear(6, 4)), 0),
        (nn.Sequential(nn.BatchNorm1d(4).eval(), nn.Softmax(1), nn.Dropout(), nn.Mish()), 0),
        (lambda h: torch.cat([h[:, 1:].sin(), h.norm(dim=1, keepdim=True)], -1) * h[:, :1], 0),
        (lambda h: (h.view(-1, 2, 2) @ h.view(-1, 2, 2).mT).flatten(1), 0),
        (lambda h: h.T.sin().T, 3),
        (lambda h: h.sort(1).values, 3),
    ],
)
def test_independent_points_are_proved_so_or_take_a_few_passes(layer, extra_passes):
    x, passes = torch.randn(100, 4, requires_grad=True), []
    y = layer(x).sum(1)
    expected = torch.autograd.grad(y.sum(), x, retain_graph=True)[0]
    y.register_hook(passes.append)
    assert_close(safe.derivative(y, x), expected)
    assert len(passes) == 1 + extra_passes


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_clipping_underflow_and_infinite_slopes_are_no_mixing(dtype):
    x = torch.linspace(0, 2, 40, dtype=dtype).requires_grad_()
    hidden = x.flip(0).sqrt()
    hidden.register_hook(lambda g: g.clamp(max=1e-3))
    assert_close(safe.derivative(hidden.flip(0), x), 1e-3 / (2 * x.sqrt()), rtol=0.02, atol=0)


@pytest.mark.parametrize("other", [1, 32, 64, 1024, 1056])
def test_one_point_that_influences_one_other_is_found(other):
    x = torch.randn(1100, requires_grad=True)
    with pytest.raises(RuntimeError, match="not independent"):
        safe.derivative(x.sin() + x[0] * (torch.arange(1100) == other), x)

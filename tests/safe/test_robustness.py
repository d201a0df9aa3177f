"""Interrupts, very deep graphs, many inputs and a default device."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from gradwright import safe
from tests.interrupts import interrupted_runs


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0] * 2


def hooks_on(node):
    """How many Python hooks the node has. A handle leads to the dict that holds them all."""
    handles = [register(print) for register in (node.register_hook, node.register_prehook)]
    for handle in handles:
        handle.remove()
    return sum(len(handle.hooks_dict_ref()) for handle in handles)


@pytest.mark.parametrize(
    "call",
    [
        safe.jacobian,
        safe.explain,
        lambda y, x: safe.forward_laplacian(lambda t: t.softmax(1), x),
    ],
)
def test_ctrl_c_at_any_line_leaves_nothing_behind(call, monkeypatch):
    x = torch.randn(2, 1, requires_grad=True)
    x.grad = grad = torch.ones_like(x)
    hidden = F.layer_norm(x, (1,))
    hidden.retain_grad()
    y = Square.apply(hidden)
    monkeypatch.setattr("gc.get_referrers", lambda *_: [x, hidden])  # Only to save time.
    runs = 0
    for _ in interrupted_runs(lambda: call(y, x), safe):
        runs += 1
        assert hooks_on(y.grad_fn) == hooks_on(hidden.grad_fn) == 0
        assert not torch.overrides.has_torch_function([x])
        assert torch.overrides.has_torch_function([torch.nn.UninitializedParameter()])
        assert torch.is_grad_enabled()
        assert x.grad is grad
        assert call is not safe.explain or hidden.grad is None
    assert runs > 100


DEEP = """
import torch
from gradwright import safe

def deep(x, step=torch.neg):
    for _ in range(60_000):
        x = step(x)
    return x

x = torch.ones(2, 1, requires_grad=True)
{call}
"""


@pytest.mark.parametrize(
    "call",
    [
        "assert safe.explain(x.sum(), deep(x, torch.clone))[0].reason == 'derived_from_used'",
        *(
            pytest.param(call, marks=pytest.mark.slow)
            for call in [
                "assert safe.explain(deep(x), x)[0].ok",
                "safe.laplacian(deep(x.sin()).sin(), x).sum().backward()",
                "safe.hvp(deep(x).sin().sum(), x, x)",
                "safe.grad(safe.grad(deep(x).sin().sum(), x)[0].sum(), x, strict=True)",
                "safe.forward_laplacian(deep, x)[1].sum()",
                "safe.forward_laplacian(lambda p: p * deep(x[0]), x)[1].sum()",
                "safe.check_pointwise(deep(x), x)",
            ]
        ),
    ],
)
def test_a_deep_graph_does_not_crash_the_interpreter(call):
    subprocess.run([sys.executable, "-c", DEEP.format(call=call)], check=True)


class HostReads(TorchFunctionMode):
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += func.__name__ in ("item", "tolist", "__bool__", "__int__")
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("last", [torch.sqrt, torch.round])
def test_explain_waits_for_the_device_once(last):
    weights = [torch.zeros(1, requires_grad=True) for _ in range(200)]
    y = last(sum(weights))
    with HostReads() as reads:
        report = safe.explain(y, weights)
    assert {diagnosis.op for diagnosis in report} == {last.__name__}
    assert reads.count == 1


def test_the_default_device_plays_no_part():
    def run():
        y = Square.apply(F.layer_norm(x, (3,))).sin()
        safe.check_pointwise(y, x)
        assert safe.explain(y, x)[0].ok
        by_rules = safe.forward_laplacian(lambda t: t[:, [0, 1]].T.softmax(0).T, x)
        return safe.hessian(y, x), safe.curl(x.sin(), x), safe.hvp(y.sum(), x, x), by_rules

    x = torch.randn(4, 3, requires_grad=True)
    expected = run()
    with torch.device("meta"):
        found = run()
    torch.testing.assert_close(found, expected)

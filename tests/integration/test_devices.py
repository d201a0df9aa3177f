"""On the stand-in device: how often each package makes the host wait, and its strictness."""

import threading

import pytest
import torch
from torch import nn

from gradwright import engine, jacobian, safe
from gradwright.jacobian.aggregation import UPGrad
from gradwright.modules import override, rules
from tests import stand_in
from tests.jacobian.reference import Opaque

pytestmark = pytest.mark.stand_in


def test_the_stand_in_refuses_mixed_devices_and_has_a_thread():
    x, threads = torch.ones(2, device=stand_in.NAME, requires_grad=True), []
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(2)
    x.register_hook(lambda _: threads.append(threading.current_thread()))
    x.sin().sum().backward()
    assert threads != [threading.current_thread()]


def test_a_laplacian_through_a_rule_has_weight_gradients():
    with torch.device(stand_in.NAME):
        model = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh())
        x = torch.randn(5, 2, requires_grad=True)

    def gradients():
        residual = safe.laplacian(model(x).square().sum(1), x).square().sum()
        return torch.autograd.grad(residual, list(model.parameters()))

    expected = gradients()
    with override(model, {nn.Tanh: rules.ScaleGradient(1)}):
        torch.testing.assert_close(gradients(), expected)


def descend(losses_of, **options):
    return lambda model, x: jacobian.aggregate_backward(losses_of(model, x), UPGrad(), **options)


def with_rules(model, x):
    with override(model, {nn.Linear: rules.ScaleGradient(2.0), nn.Tanh: rules.StraightThrough()}):
        model(x).sum().backward()


STEPS = {
    "proved": descend(lambda model, x: model(x).sum(1)),
    "measured": descend(lambda model, x: Opaque.apply(model(x).sum(1))),
    "batch norm": descend(lambda model, x: nn.BatchNorm1d(4)(model(x)).sin().sum(1), loss_scale=2),
    "shared": descend(lambda m, x: m(x).sum(1) + sum(p.square().sum() for p in m.parameters())),
    "row_norms": lambda model, x: jacobian.row_norms(model(x).sum(1)),
    "rules": with_rules,
    "safe": lambda model, x: safe.laplacian(model(x.requires_grad_()).sum(1), x).sum().backward(),
    "engine": lambda model, x: engine.Plan(model(x).sum(), list(model.parameters())).vjp(),
}


def test_the_host_does_not_wait_once_for_each_tensor(subtests):
    for name, step in STEPS.items():
        counts = []
        for depth in (2, 5):
            with torch.device(stand_in.NAME):
                model = nn.Sequential(
                    *(f for _ in range(depth) for f in (nn.Linear(4, 4), nn.Tanh()))
                )
                x = torch.randn(12, 4)
                stand_in.reads.clear()
                step(model, x)
            counts.append(len(stand_in.reads))
        with subtests.test(name):
            assert counts[0] == counts[1] <= (1 if name in ("proved", "row_norms") else 8)

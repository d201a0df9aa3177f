"""Backwards and hooks that change something, against a fresh forward pass for each row."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from gradwright import jacobian
from gradwright.jacobian._compute import budget
from tests.jacobian.reference import Ramp, as_matrix, assert_near, flat_grads, per_sample

pytestmark = pytest.mark.usefixtures("in_float64")


class Holding(torch.autograd.Function):
    """The identity, with a backward that is given `held`."""

    @staticmethod
    def forward(ctx, x, held, backward):
        ctx.held, ctx.rule = held, backward
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return ctx.rule(ctx.held, g), None, None


def assign(model, g):
    model.scale = model.scale / 2
    return g * model.scale


def in_one_workspace(model, h):
    workspace = torch.empty_like(h)

    def backward(_, g):
        return torch.mul(g, 2, out=workspace)

    return Holding.apply(model[1](Holding.apply(h, None, backward).sin()), None, backward)


STATEFUL = {
    "popped": lambda model, h: Holding.apply(h, [h.detach().cos()], lambda x, g: g * x.pop()),
    "in an object": lambda model, h: Holding.apply(
        h, SimpleNamespace(slope=h.detach().cos()), lambda x, g: x.slope.mul_(g)
    ),
    "nested": lambda model, h: Holding.apply(
        h, {"backward": {"scale": model.scale}}, lambda x, g: g * x["backward"]["scale"].div_(2)
    ),
    "assigned": lambda model, h: Holding.apply(h, model, assign),
    "workspace": in_one_workspace,
}


def assert_like_one_backward(middle, finish=lambda losses: losses, **options):
    def built():  # The stand-in device has no deep copies.
        made = nn.Sequential(*(nn.Linear(16, 16) for _ in range(3)))
        made.scale = nn.Buffer(torch.rand(16))
        return made

    def copied():
        (made := built()).load_state_dict(model.state_dict())
        return made

    model, x = built(), torch.randn(12, 16)

    def losses_of(model):
        return finish(per_sample(model[2](middle(model, model[1](model[0](x).sin())).sin())))

    rows = []
    for row in range(len(losses_of(copied()))):
        twin = copied()
        rows.append(torch.autograd.grad(losses_of(twin)[row], list(twin.parameters())))
    matrix = as_matrix([torch.stack(column) for column in zip(*rows, strict=True)])
    weights = jacobian.aggregate_backward(losses_of(model), Ramp(), **options)
    assert_near(flat_grads(model.parameters()), weights @ matrix)
    assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("max_memory", [None, 0])
@pytest.mark.parametrize("kind", STATEFUL)
def test_each_call_of_a_backward_finds_the_same_state(kind, max_memory):
    assert_like_one_backward(STATEFUL[kind], max_memory=max_memory)


@pytest.mark.real_device
def test_a_hook_that_clips_below_a_mix(monkeypatch):
    def clipped(model, h):
        h.register_hook(lambda g: g.clamp(-0.01, 0.01))
        return h

    monkeypatch.setattr(budget, "_NEGLIGIBLE_BYTES", 0)
    rewards = torch.randn(3, 12)
    assert_like_one_backward(clipped, lambda losses: (rewards * losses).sum(1), max_memory=2**30)


def test_a_hook_that_uses_what_another_saw(reader, monkeypatch):
    def relayed(model, h):
        seen, above = [], h.sin()
        above.register_hook(seen.append)
        h.register_hook(lambda g: g + seen[-1])
        return above

    monkeypatch.setattr(budget, "_NEGLIGIBLE_BYTES", 0)
    if reader == "python":
        with pytest.raises(RuntimeError, match="retain_graph=True"):
            assert_like_one_backward(relayed, max_memory=2**30)
    assert_like_one_backward(relayed, max_memory=2**30, retain_graph=reader == "python")

"""A step recomputes a checkpoint several times, where `.backward()` does so once."""

import contextlib
import copy
import functools

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from gradwright import jacobian
from gradwright.jacobian._compute import budget
from gradwright.jacobian.aggregation import Mean
from tests.jacobian.reference import (
    FAST,
    Ramp,
    assert_exact,
    assert_near,
    flat_grads,
    loop_rows,
    per_sample,
)

UPDATES = {
    "assigned": lambda layer, new: setattr(layer, "scale", new),
    "data assigned": lambda layer, new: setattr(layer.scale, "data", new),
    "in place": lambda layer, new: layer.scale.copy_(new),
}


class Scaled(nn.Linear):
    def __init__(self, update):
        super().__init__(4, 4)
        self.update, self.scale = update, nn.Buffer(torch.ones(4))

    def forward(self, h):
        UPDATES[self.update](self, self.scale / 2 + h.detach().abs().mean(0))
        return super().forward(h) * self.scale.clone()


def spectral():
    layer = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
    nn.init.normal_(layer.parametrizations.weight.original)  # The iteration has far to go again.
    return layer


def losses_of(model, x, **options):
    h = checkpoint(lambda h: model[1](h.sin()).sin(), model[0](x), use_reentrant=False, **options)
    return per_sample(model[2](h))


@pytest.mark.parametrize("max_memory", [0, 2**30])
@pytest.mark.parametrize("kind", [*UPDATES, "spectral norm"])
def test_each_pass_starts_from_the_same_state(kind, max_memory, monkeypatch):
    monkeypatch.setattr(budget, "_NEGLIGIBLE_BYTES", 0)
    layer = Scaled(kind) if kind in UPDATES else spectral()
    model = nn.Sequential(nn.Linear(4, 4), layer, nn.Linear(4, 2)).double()
    twin, x = copy.deepcopy(model), torch.randn(6, 4).double()
    weights = jacobian.aggregate_backward(losses_of(model, x), Ramp(), max_memory=max_memory)
    losses_of(twin, x).backward(weights)
    assert_near(flat_grads(model.parameters()), flat_grads(twin.parameters()))
    assert_close(model.state_dict(), twin.state_dict())


def test_a_selective_checkpoint_serves_every_pass_and_then_the_users():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))).double()
    x, params = torch.randn(6, 4).double(), list(model.parameters())
    saving = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    expected, losses = (
        loop_rows(losses_of(model, x), params),
        losses_of(model, x, context_fn=saving),
    )
    assert assert_exact(losses, params, expected=expected) <= FAST
    assert_close(torch.autograd.grad(losses.sum(), params), [rows.sum(0) for rows in expected])


@pytest.mark.parametrize("method", ["auto", "loop"])
@pytest.mark.parametrize("preserves", [True, False])
@pytest.mark.parametrize("rate", [0, 0.5])
def test_a_checkpoint_must_draw_the_numbers_that_it_drew_at_first(method, preserves, rate):
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(rate), nn.Linear(4, 2)).double()
    x, params = torch.randn(6, 4).double(), list(model.parameters())
    with torch.random.fork_rng([]):
        expected = loop_rows(per_sample(model[2](model[1](model[0](x).sin()).sin())), params)
    losses = losses_of(model, x, preserve_rng_state=preserves)
    if preserves or not rate:
        jacobian.aggregate_backward(losses, Mean(), method=method)
        assert_close([param.grad for param in params], [rows.mean(0) for rows in expected])
    else:
        with pytest.raises(RuntimeError, match="preserve_rng_state=False drew random numbers"):
            jacobian.aggregate_backward(losses, Mean(), method=method)
        assert all(param.grad is None for param in params)


def test_a_checkpoint_that_can_be_recomputed_only_once_is_named():
    def contexts():
        return contextlib.nullcontext(), contextlib.contextmanager(lambda: (yield))()

    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
    with pytest.raises(RuntimeError, match="contexts that can be used again"):
        jacobian.gramian(losses_of(model, torch.randn(6, 4), context_fn=contexts), method="loop")

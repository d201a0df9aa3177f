"""An analysis is reused for graphs that it holds for, and for no other."""

import gc
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gradwright import jacobian
from gradwright.jacobian import sites
from gradwright.jacobian._graph import readers, structure
from gradwright.jacobian._ownership.proof import Prover
from tests.jacobian.reference import FAST, Opaque, assert_exact, assert_proved, per_sample

pytestmark = pytest.mark.usefixtures("in_float64")

N = 4


@pytest.fixture
def layers(in_float64):
    return nn.Sequential(nn.Linear(N, N), nn.Linear(N, N))


def test_a_structure_that_recurs_is_not_analysed_again(layers, reader):
    for proofs_expected in (True, False):
        for length in (2, 3, 5):
            losses = per_sample(layers(torch.randn(N, length, N)).softmax(-1))
            with mock.patch.object(
                Prover, "prove", autospec=True, side_effect=Prover.prove
            ) as prove:
                assert_proved(losses, layers.parameters())
            assert proofs_expected or not prove.called
    assert jacobian.explain(losses).reader == reader
    assert str(jacobian.explain(losses)).endswith(reader)


def test_the_cache_is_bounded_and_holds_no_tensor(layers):
    for length in range(1, 50):
        x = torch.randn(N, length, N)
        jacobian.gramian(per_sample(layers(x)))
    assert len(structure._known) <= structure._MOST_STRUCTURES
    storage = torch.multiprocessing.reductions.StorageWeakRef(x.untyped_storage())
    del x
    assert storage.expired()


LOOK_ALIKES = {
    "softmax": [lambda h, d=d: h.softmax(d) for d in (1, 0, 2)],
    "sum": [lambda h, d=d: h.sum(d)[:, None] * h for d in (1, 0)],
    "transpose": [lambda h, d=d: h + h.transpose(d, 2) for d in (1, 0)],
    "permute": [lambda h, d=d: h.permute(d) for d in ((0, 2, 1), (1, 0, 2), (2, 1, 0))],
    "roll": [lambda h, s=s: h.roll(s, 0) for s in (0, 1, 2)],
    "select": [
        lambda h, at=at: torch.stack([h[k] for k in at]) for at in ((0, 1, 2, 3), (1, 1, 0, 3))
    ],
    "index": [
        lambda h, at=at: h[torch.tensor(at)] for at in ([0, 1, 2, 3], [3, 1, 0, 2], [0, 0, 1, 1])
    ],
    "batch norm": [
        lambda h, t=t: F.batch_norm(h, torch.zeros(N), torch.ones(N), training=t)
        for t in (False, True)
    ],
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_graphs_that_differ_only_in_what_a_node_saved(name, layers):
    for between in LOOK_ALIKES[name] * 2:
        assert_exact(
            per_sample(layers[1](between(layers[0](torch.randn(N, N, N))))), layers.parameters()
        )


@pytest.mark.parametrize("pick", [lambda w, k: w[k], lambda w, k: w.transpose(0, k + 1)[0]])
def test_weights_that_differ_only_in_how_they_are_sliced(pick):
    stack = nn.Parameter(torch.randn(N, N, N))
    for k in (0, 1, 0):
        assert_proved(per_sample(torch.randn(N, N) @ pick(stack, k)), [stack])


@pytest.mark.parametrize("place", ["activation", "node", "weight"])
def test_a_hook_that_comes_and_goes(layers, place):
    hidden = layers[0](torch.randn(N, N))
    losses = per_sample(layers[1](hidden))
    assert_proved(losses, layers.parameters())
    if place == "node":
        handle = hidden.grad_fn.register_prehook(lambda gs: (gs[0].roll(1, 0),))
    else:
        handle = (hidden if place == "activation" else layers[0].weight).register_hook(torch.sign)
    assert_exact(losses, layers.parameters())
    handle.remove()
    assert_proved(losses, layers.parameters())


def test_a_weight_that_is_frozen_and_then_tied(layers):
    def check():
        trainable = [p for p in layers.parameters() if p.requires_grad]
        assert_proved(per_sample(layers(torch.randn(N, N))), trainable)

    check()
    layers[0].weight.requires_grad_(False)
    check()
    layers[0].weight = layers[1].weight
    check()


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain, dim):
        ctx.save_for_backward(x.cumsum(dim), gain)
        ctx.dim = dim
        return x.cumsum(dim) * gain

    @staticmethod
    def backward(ctx, g):
        summed, gain = ctx.saved_tensors
        return (g * gain).flip(ctx.dim).cumsum(ctx.dim).flip(ctx.dim), (g * summed).sum(0), None


def test_a_rule_and_a_passage_that_are_registered_in_between(layers):
    gain = nn.Parameter(torch.randn(N))

    def losses(dim=1):
        return per_sample(Scale.apply(layers(torch.randn(N, N)), gain, dim))

    assert assert_exact(losses(), [gain]) == {"dense"}

    @sites.register_rule("ScaleBackward")
    def rule(site, slot):
        use = sites.Use([0], lambda g, arrange: (g * arrange(site.saved("tensors")[0])).sum(1))
        return use if slot == 1 else None

    assert assert_exact(losses(), [gain, *layers.parameters()]) <= FAST
    assert "measured" in jacobian.explain(losses(), layers)[0].reason

    @sites.register_passage("ScaleBackward")
    def passage(link):
        return [0] if link.slot == 0 and link.site.node.dim != 0 else []

    assert_proved(losses(), [gain, *layers.parameters()])
    assert "dense" in assert_exact(losses(dim=0), [gain, *layers.parameters()])


def test_only_a_large_graph_has_the_engine_built(layers):
    unbuilt = mock.Mock(**{"describe.return_value": None, "backend.return_value": "python"})
    with mock.patch.object(readers, "native_reader", return_value=unbuilt):
        jacobian.gramian(per_sample(hidden := layers(torch.randn(N, N))))
        assert not unbuilt.backend.called
        for _ in range(500):
            hidden = hidden.sin()
        assert jacobian.explain(per_sample(hidden)).reader == "python"
        assert unbuilt.backend.called


@pytest.mark.parametrize(
    "losses_of",
    [
        per_sample,
        lambda y: Opaque.apply(per_sample(y)),
        lambda y: [y.sum(), y.norm()],
        lambda y: y.cumsum(0),
    ],
)
def test_the_garbage_collector_is_searched_only_for_a_retained_grad(layers, losses_of):
    with mock.patch.object(gc, "get_referrers", wraps=gc.get_referrers) as scan:
        gc.collect()
        jacobian.gramian(losses_of(y := layers(torch.randn(N, N))))
        assert not scan.called
        y.retain_grad()
        jacobian.gramian(losses_of(y))
        assert scan.called
    assert y.grad is None

"""Random compositions, with sizes that coincide, against the loop."""

import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradwright import jacobian
from gradwright.jacobian._compute import budget
from tests.jacobian.reference import (
    FAST,
    Opaque,
    Ramp,
    as_matrix,
    assert_exact,
    assert_near,
    flat_grads,
    loop_rows,
)

pytestmark = pytest.mark.usefixtures("in_float64")


def routed(h, w):
    """Each token meets one row of `w`, as it would one expert."""
    tokens, expert = h.flatten(0, 1), torch.randint(len(w), (len(h) ** 2,))
    out = torch.zeros_like(tokens)
    for at, gain in enumerate(w):
        chosen = (expert == at).nonzero()[:, 0]
        out = out.index_add(0, chosen, tokens[chosen] * gain)
    return out.view(h.shape)


def by_domain(h):
    each, domain = h.sum((1, 2)), torch.arange(len(h)) % 2
    return [each[domain == 0].sum(), (each * domain).sum()]


# Every step maps a cube [batch, n, n] with batch == n to another. w is [n, n] and b is [n].
KEEP_SAMPLES = [
    lambda h, w, b: F.linear(h, w, b),
    lambda h, w, b: h @ w,
    lambda h, w, b: F.linear(h.transpose(0, 1), w).transpose(0, 1),
    lambda h, w, b: torch.einsum("bij,ik->bkj", h, w),
    lambda h, w, b: F.conv1d(h, w[:, :, None], b),
    lambda h, w, b: F.layer_norm(h, b.shape, b, b),
    lambda h, w, b: F.group_norm(h, 1, b, b),
    lambda h, w, b: h * b[:, None] + w,
    lambda h, w, b: F.linear(h, w * b),
    lambda h, w, b: h + F.embedding(torch.randint(len(b), h.shape[:2]), w),
    lambda h, w, b: F.scaled_dot_product_attention(h, h @ w, h),
    lambda h, w, b: h.permute(2, 0, 1).softmax(0).permute(1, 0, 2),
    lambda h, w, b: torch.stack(h.unbind(-1)[::-1], 1) + h.mean(-2)[:, None],
    lambda h, w, b: torch.cat([h[:, 1:], h[:, :1]], 1),
    lambda h, w, b: F.dropout(h, 0.3),
    lambda h, w, b: h[torch.randperm(len(h))],
    lambda h, w, b: Opaque.apply(h),
    lambda h, w, b: (h @ w).relu_(),
    lambda h, w, b: h + (w.square().sum() + b.sum()) / 9,
    lambda h, w, b: torch.stack([F.linear(sample, w, b) for sample in h]),
    lambda h, w, b: torch.cat([h[:1] @ w, h[1:] * b]),
    lambda h, w, b: b.addcmul(h, w).lerp(h, b[:, None]),
    lambda h, w, b: b.baddbmm(h.transpose(0, 1), w.expand(h.shape)).transpose(0, 1),
    lambda h, w, b: h + w.gather(0, torch.randint(len(b), h.shape[:2]))[:, None],
    lambda h, w, b: h + F.embedding_bag(torch.randint(len(b), h.shape[:2]), w)[:, None],
    lambda h, w, b: F.bilinear(h, h.cos(), w[:, None] * b[:, None]),
    lambda h, w, b: h * (h @ w[-1])[..., None],
    lambda h, w, b: routed(h, w),
]
MOVE_OR_MIX = [
    lambda h, w, b: h.transpose(0, 1),
    lambda h, w, b: h.permute(1, 2, 0),
    lambda h, w, b: h.transpose(0, 2).reshape(-1).view(h.shape),
    lambda h, w, b: h.reshape(2, -1).T.reshape(h.shape) if len(h) % 2 == 0 else h.flip(0),
    lambda h, w, b: h + h.roll(1, 0),
    lambda h, w, b: h + h.transpose(0, 1),
    lambda h, w, b: h - h.mean(0),
    lambda h, w, b: h + h[0],
    lambda h, w, b: h.softmax(0),
    lambda h, w, b: h.cumsum(-3),
    lambda h, w, b: torch.cat([h[1:], h[:1]]),
    lambda h, w, b: h[torch.randint(len(h), (len(h),))],
    lambda h, w, b: h.flatten(0, 1)[torch.randperm(len(h) ** 2)].view(h.shape),
    lambda h, w, b: torch.einsum("bij,bk->kij", h, w),
    lambda h, w, b: F.batch_norm(h, None, None, b, b, training=True, eps=0.1),
    lambda h, w, b: h + h[0] @ w,
    lambda h, w, b: h @ (h.mean(0) * b),
    lambda h, w, b: h * b[:, None, None],
    lambda h, w, b: F.avg_pool2d(h, 3, 1, 1),
    lambda h, w, b: h.gather(0, torch.randint(len(h), h.shape)),
    lambda h, w, b: h - h.mean(),
    lambda h, w, b: h / (1 + h.square().sum()) + b.addmv(h[:, 0], w[0]).sum(),
    lambda h, w, b: h.index_add(0, torch.randint(len(h), (len(h),)), h @ w),
    lambda h, w, b: torch.zeros_like(h).index_copy(0, torch.randperm(len(h)), h),
    lambda h, w, b: torch.zeros_like(h).scatter(0, torch.rand_like(h).argsort(0), h),
    lambda h, w, b: h.index_put((torch.randperm(len(h))[:1],), h[-1]),
    lambda h, w, b: h[:, torch.randperm(len(h)), torch.randperm(len(h))[:, None]],
    lambda h, w, b: h[torch.randperm(len(h)), :, torch.randperm(len(h))[:, None]],
    lambda h, w, b: h.sort(0).values,
    lambda h, w, b: h * (torch.rand(len(h), 1, 1) < 0.5),
    lambda h, w, b: h.where(torch.rand(h.shape[:2]) < 0.5, h.flip(0)),
    lambda h, w, b: torch.cat([torch.ones_like(h[:1]), h[:-1]]),
]
PER_SAMPLE = [lambda h: h.sum((1, 2)), lambda h: h.mean(2), lambda h: list(h[:, 0].unbind(1))]
OTHERWISE = [
    lambda h: h.sum((0, 2)),
    lambda h: h[0],
    lambda h: [h.sum(), h[:, 0, 0]],
    by_domain,
    lambda h: list(h.sum((1, 2))),
    lambda h: [h[:1, 0], h[1:, :, 0]],
    lambda h: h.sum(2) + h.mean(),
    lambda h: torch.randn(3, len(h)) @ h.sum((1, 2)),
    lambda h: (torch.randn(9, len(h), 1) * h.sum(2)).sum((1, 2)).softmax(0),
]


def programs(steps, endings):
    step = st.tuples(
        st.integers(0, len(steps) - 1), st.integers(0, 2), st.integers(0, 2), st.booleans()
    )
    return st.tuples(
        st.integers(2, 4), st.lists(step, min_size=1, max_size=6), st.integers(0, len(endings) - 1)
    )


def _call(step, *arguments):
    return step(*arguments)


def run(program, steps, endings):
    n, chosen, ending = program
    torch.manual_seed(n)
    weights = [nn.Parameter(torch.randn(n, n)) for _ in range(3)]
    biases = [nn.Parameter(torch.randn(n)) for _ in range(3)]
    hidden = F.linear(torch.randn(n, n, n), weights[0])
    for step, w, b, is_checkpointed in chosen:
        call = functools.partial(checkpoint, use_reentrant=False) if is_checkpointed else _call
        hidden = call(steps[step], hidden, weights[w], biases[b]).sin()
    losses, params = endings[ending](hidden), weights + biases
    rows = loop_rows(losses, params)
    assume(not 0 < as_matrix(rows).abs().max() < 1e-9)  # That is a zero, and all else is rounding.
    paths = assert_exact(losses, params, 1e-9, rows)

    # Last, a step that frees the graph as it goes, however small that is.
    for param in params:
        param.grad = None
    with mock.patch.object(budget, "_NEGLIGIBLE_BYTES", 0):
        row_weights = jacobian.aggregate_backward(losses, Ramp(), inputs=params, max_memory=2**30)
    assert_near(flat_grads(params), row_weights @ as_matrix(rows), 1e-8)
    return paths


@settings(max_examples=60)
@given(programs(KEEP_SAMPLES, PER_SAMPLE))
def test_graphs_that_keep_samples_apart_are_exact_and_fast(program):
    assert run(program, KEEP_SAMPLES, PER_SAMPLE) <= FAST | {"unused"}


@settings(max_examples=50)
@given(programs(KEEP_SAMPLES + MOVE_OR_MIX, PER_SAMPLE + OTHERWISE))
def test_any_graph_is_exact(program):
    run(program, KEEP_SAMPLES + MOVE_OR_MIX, PER_SAMPLE + OTHERWISE)


@pytest.mark.slow
@settings(max_examples=200)
@given(programs(KEEP_SAMPLES + MOVE_OR_MIX, PER_SAMPLE + OTHERWISE))
def test_many_more_graphs_are_exact(program):
    run(program, KEEP_SAMPLES + MOVE_OR_MIX, PER_SAMPLE + OTHERWISE)

"""`Plan.jacobian` under vmap, against its loop."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from gradwright.engine import Plan, _batched, _plan
from tests.engine.graphs import NumpySquare, chain, leaf

pytestmark = [pytest.mark.usefixtures("native"), pytest.mark.filterwarnings("error::UserWarning")]


@pytest.fixture
def served(monkeypatch):
    """For each attempt at batching, whether it gave the result."""
    outcomes = []

    def spy(*args):
        outcomes.append((found := _batched.batched_jacobian(*args)) is not None)
        return found

    monkeypatch.setattr(_plan, "batched_jacobian", spy)
    return outcomes


BATCHED = {
    "chain": lambda x, w: chain(x, 3) * w[0],
    "network": lambda x, w: F.layer_norm(x @ w, (4,)).softmax(1),
    "convolution": lambda x, w: F.conv1d(x[None], w[:, :3, None]).relu(),
    "no batching rule": lambda x, w: x.unfold(1, 2, 1).sum(2) * w[0, :3],
    "one gradient for both": lambda x, w: x + w[:3],
    "zeros": lambda x, w: x.sgn() * w.sum(),
    "unused": lambda x, w: x.t(),
    "several outputs": lambda x, w: [x.relu().sqrt(), w.sin(), x[:0], (x @ w).sum()],
}


@pytest.mark.parametrize("most_elements", [2**25, 80])
@pytest.mark.parametrize("name", BATCHED)
def test_batched_rows_equal_the_loops(device, name, most_elements, served, monkeypatch):
    monkeypatch.setattr(_batched, "_MOST_ELEMENTS", most_elements)
    x, w = (leaf(rows, 4, device=device, dtype=torch.float64) for rows in (3, 4))
    plan = Plan(BATCHED[name](x, w), [x, w, x])
    found, expected = plan.jacobian(), plan.jacobian(batched=False)
    assert served == [True]
    for rows, wanted in zip(found, expected, strict=True):
        assert_close(rows, wanted, equal_nan=True)
        if rows is not None:
            rows.view(-1).add_(1)  # Each result is ordinary memory of its own.


def test_an_op_without_a_batching_rule_gives_no_warning_and_changes_no_filter(served):
    x = leaf(3, 4)
    plan = Plan(x.unfold(1, 2, 1), x)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        filters = list(warnings.filters)
        plan.jacobian()
        assert warnings.filters == filters
    assert (served, caught) == ([True], [])


@pytest.mark.parametrize("obstacle", ["hook", "retain_grad", "custom", "checkpoint"])
def test_foreign_code_gets_the_loop_even_if_it_came_after_planning(obstacle, served):
    x, seen = leaf(5), []
    hidden = {
        "custom": NumpySquare.apply,
        "checkpoint": lambda t: checkpoint(torch.square, t, use_reentrant=False),
    }.get(obstacle, torch.square)(x)
    plan = Plan(hidden * 3, x)
    if obstacle == "hook":
        hidden.register_hook(lambda g: seen.append(g.sum().item()))
    if obstacle == "retain_grad":
        hidden.retain_grad()
    assert_close(plan.jacobian(), [6 * x.diag()])
    assert served == [False]
    assert seen == [3] * 5 * (obstacle == "hook")


def test_a_backward_that_vmap_refuses_gets_the_loop(served):
    table = nn.Embedding(3, 1, sparse=True)
    (rows,) = Plan(table(torch.tensor([2, 0, 2, 1])), table.weight).jacobian()
    assert torch.equal(rows, torch.eye(3)[[2, 0, 2, 1], :, None])
    assert served == [False]


def test_the_default_device_plays_no_part():
    x = leaf(4)
    y, expected = x.sin(), x.cos().diag()
    with torch.device("meta"):
        found = Plan(y, x).jacobian()
    assert_close(found, [expected])


@pytest.mark.parametrize("p", [1, 2, 3])
def test_cdist_gets_the_loop(p, served):
    def f(x):
        return torch.cdist(x, x.sin(), p).flatten()

    x = leaf(3, 2, dtype=torch.float64)
    assert_close(Plan(f(x), x).jacobian(), [torch.autograd.functional.jacobian(f, x)])
    assert served == [False]

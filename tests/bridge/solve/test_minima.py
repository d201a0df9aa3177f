"""What `argmin` takes for a minimum of the stated problem, small or large."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest
import torch
from torch import func
from torch.autograd import grad
from torch.autograd.functional import jacobian
from torch.testing import assert_close

from gradwright.bridge import argmin
from tests.bridge.matrices import LargestTensor


def leaf(values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


def distance(x, p):
    return (x - p).square().sum() / 2


OTHERS = {
    "a penalty on small numbers": (lambda p: p / 1.2, [0.004, -0.006]),
    "a bound": (lambda p: np.minimum(p, 0.7312), [0.7313, 0.2]),
    "a bound on the only entry": (lambda p: np.minimum(p, 0.7312), [0.735]),
    "a bound under noise": (lambda p: np.minimum(p, 0.7312) + 1e-4, [0.735, 0.2, 0.1]),
    "a ball": (lambda p: p / max(np.linalg.norm(p), 1), [0.6, 0.801]),
    "a kink": (lambda p: p - np.clip(p, -0.005, 0.005), [0.003, 1.0]),
    "integers": (np.round, [1.003, 2.0]),
    "an equality": (lambda p: p - p.mean(), [0.5, -0.499]),
}


@pytest.mark.parametrize("name", OTHERS)
def test_a_solver_of_another_problem_is_noticed_within_the_tolerance(name):
    solver, p = OTHERS[name]
    with pytest.raises(RuntimeError, match="solves another problem"):
        argmin(solver, distance)(leaf(p))
    assert argmin(solver, distance, on_failure="nan")(leaf(p)).isnan().all()


@pytest.mark.parametrize(
    ("error", "tracked", "count"), [(0, True, 1), (1e-4, False, 1), (1e-4, True, 2)]
)
def test_only_an_inexact_solver_runs_again_and_only_for_a_derivative(error, tracked, count):
    calls = []
    argmin(lambda p: calls.append(p) or p + error, distance)(leaf([1.0, 2]).requires_grad_(tracked))
    assert len(calls) == count


@pytest.mark.parametrize("size", [2, 150])
def test_curvature_counts_only_where_the_constraints_leave_x_free(size):
    signs, p = torch.ones(size).index_fill(0, torch.tensor(0), -1).double(), leaf(np.ones(size))

    def objective(x, p):
        return (signs * (x - p).square()).sum() + 0.1 * (x - p)[:2].prod()

    with pytest.raises(RuntimeError, match="saddle point or a maximum"):
        argmin(np.copy, objective)(p)
    with pytest.raises(RuntimeError, match="saddle point or a maximum"):
        argmin(np.copy, objective, eq=lambda x, p: (x - p)[0] - 2 * (x - p)[1])(p)
    held = argmin(np.copy, objective, eq=lambda x, p: 2 * (x - p)[0] - (x - p)[1])
    assert_close(grad(held(p).sum(), p)[0], torch.ones(size).double())


def test_the_farthest_point_of_a_circle_is_not_the_nearest():
    solve = argmin(lambda p: -p / np.linalg.norm(p), distance, eq=lambda x, p: x @ x - 1)
    with pytest.raises(RuntimeError, match="saddle point or a maximum"):
        solve(leaf([1.0, 2.0]))


SPLIT = argmin(
    lambda total, mean: total * np.array([0.75, 0.25]),
    lambda x, total, mean: x[0] ** 2 + 3 * x[1] ** 2,
    eq=lambda x, total, mean: (x.sum() - total, x.mean() - mean),
)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "transform", [lambda f: lambda t: jacobian(f, t), func.jacrev, func.jacfwd]
)
def test_redundant_constraints_have_a_derivative_while_they_move_together(transform, dtype):
    total = torch.tensor([2.0, 4.0], dtype=dtype)
    expected = torch.eye(2, dtype=dtype)[:, None] * torch.tensor([[0.75], [0.25]], dtype=dtype)
    for solve in (torch.vmap(SPLIT), lambda a, b: torch.stack([*map(SPLIT, a, b)])):
        assert_close(transform(lambda t, solve=solve: solve(t, t / 2))(total), expected)
        with pytest.raises(RuntimeError, match="linearly dependent"):
            transform(lambda t, solve=solve: solve(t, 1 * total / 2 + (t - total) / 3))(total)


def test_the_search_upstream_runs_no_hook():
    total, seen = leaf(2.0), []
    mean = total / 2
    mean.register_hook(seen.append)
    SPLIT(total, mean)[0].backward()
    assert (total.grad.item(), len(seen)) == (pytest.approx(0.75), 1)
    with pytest.raises(RuntimeError, match="linearly dependent"):
        grad(SPLIT(total, mean := total / 2)[0], mean)


@pytest.mark.parametrize("size", [3, 120])
def test_a_valley_that_the_loss_does_not_see(size):
    solve = argmin(lambda p: np.r_[0, p.cumsum()] + 5, lambda x, p: distance(x.diff(), p))
    p = leaf(np.linspace(1, 2, size))
    x = solve(p)
    assert_close(grad(x[-1] - x[0], p, retain_graph=True)[0], torch.ones(size).double())
    with pytest.raises(RuntimeError, match="not unique"):
        grad(x[-1], p)


def onto_simplex(p):
    top = np.sort(p)[::-1]
    return np.maximum(p - ((top.cumsum() - 1) / np.arange(1, len(p) + 1)).max(), 0)


def test_a_large_problem_with_a_full_row_stays_sparse():
    solve = argmin(onto_simplex, distance, eq=lambda x, p: x.sum() - 1, ineq=lambda x, p: -x)
    p, v = (torch.randn(2, 3000).double() / 100).requires_grad_(), torch.randn(2, 3000).double()
    with LargestTensor() as largest:
        x = torch.vmap(solve)(p)
        (got,) = grad(x, p, v)
    free = x > 0
    assert_close(got, (v - (v * free).sum(1, True) / free.sum(1, True)) * free)
    assert largest.size < 3000**2 / 20


def test_a_pattern_that_changes_between_calls():
    def matrix(weights, gap):
        differences = torch.eye(200).double() - torch.eye(200).double().roll(gap, 1)
        return torch.eye(200) + differences.T @ (weights[:, None] * differences)

    solve = argmin(
        lambda p, weights, gap: np.linalg.solve(matrix(torch.from_numpy(weights), gap), p),
        lambda x, p, weights, gap: (
            distance(x, p) + (weights * (x - x.roll(-gap)).square()).sum() / 2
        ),
    )
    p, weights = leaf(np.linspace(0, 1, 200)), leaf(np.linspace(1, 2, 200))
    for gap in (1, 1, 7, 30):
        results = solve(p, weights, gap), torch.linalg.solve(matrix(weights, gap), p)
        assert_close(*(grad(x.sin().sum(), (p, weights)) for x in results))


def test_a_failed_example_leaves_nothing_to_the_cycle_collector():
    kept = []

    def objective(x, p):
        kept.append(weakref.ref(constant := torch.ones(3).double()))
        return (constant * (x - p).square()).sum()

    solve = torch.vmap(argmin(lambda p: p + (p[0] > 0), objective, on_failure="nan"))
    gc.disable()
    try:
        solve(leaf([[-1.0, 0, 1], [1, 0, 1]]))[0].sum().backward()
        assert not any(reference() is not None for reference in kept)
    finally:
        gc.enable()


def test_a_large_network_with_a_redundant_balance_stays_sparse():
    n = 1500  # a ring, whose balances add up to zero

    def flows(costs, supply):
        through = supply.cumsum()
        return through - costs @ through / costs.sum()

    op = argmin(flows, lambda f, costs, _: costs @ f.square(), eq=lambda f, _, s: f - f.roll(1) - s)
    costs = torch.linspace(1, 2, n, dtype=torch.float64, requires_grad=True)
    supply = torch.arange(n, dtype=torch.float64).sin()
    supply -= supply.mean()
    tracemalloc.start()
    try:
        (found,) = grad(op(costs, supply)[0], costs)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_close(found, grad(-costs @ supply.cumsum(0) / costs.sum(), costs)[0])
    assert peak < 8 * n * n

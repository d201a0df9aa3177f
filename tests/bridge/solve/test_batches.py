"""A batch is linearised and solved as one, and still each example counts alone."""

import numpy as np
import pytest
import torch
from torch import func
from torch.autograd import grad
from torch.autograd.functional import jacobian
from torch.testing import assert_close

from gradwright.bridge import argmin, implicit
from tests.bridge.matrices import LargestTensor


def leaf(values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


def iterated(w, x, tanh=np.tanh):
    z = 0 * x
    for _ in range(40):
        z = tanh(z @ w.T + x)
    return z


def equilibrium(z, w, x):
    return z - torch.tanh(w @ z + x)


@pytest.mark.parametrize(("width", "count"), [(5, 3), (100, 128)], ids=["dense", "Krylov"])
def test_an_equilibrium_with_shared_weights(width, count):
    w = (0.4 * torch.randn(width, width).double() / width**0.5).requires_grad_()
    x, calls = torch.randn(count, width).double().requires_grad_(), []
    solve = implicit(iterated, lambda z, w, x: calls.append(1) or equilibrium(z, w, x))
    z = torch.vmap(solve, (None, 0))(w, x)
    with LargestTensor() as largest:
        got = grad(z.sin().sum(), (w, x))
    assert_close(got, grad(iterated(w, x, torch.tanh).sin().sum(), (w, x)))
    assert len(calls) < 40
    assert largest.size <= count * width**2


def test_shared_weights_keep_their_gradients_apart_where_that_is_asked():
    w, x = 0.2 * torch.randn(3, 3).double(), torch.randn(2, 4, 3).double()
    results = []
    for solve in (implicit(iterated, equilibrium), lambda w, x: iterated(w, x, torch.tanh)):

        def loss(w, x, solve=solve):
            return torch.vmap(solve, (None, 0))(w, x).sin().sum()

        each = torch.vmap(func.grad(loss), (None, 0))(w, x)
        expanded = func.grad(lambda w, solve=solve: torch.vmap(solve)(w, x[0]).sum())(
            w.expand(4, 3, 3)
        )
        results.append(
            (each, expanded, func.hessian(loss)(w, x[0]), func.jacrev(func.grad(loss))(w, x[0]))
        )
    assert_close(*results)


@pytest.mark.parametrize("size", [2, 400], ids=["dense", "Krylov first"])
def test_a_singular_example_and_one_whose_residual_raises_fail_alone(size):
    def residual(x, scale, b):
        return torch.linalg.cholesky((scale[:1] + 1)[None])[0] * (scale * x - b)

    solve = implicit(lambda scale, b: b / np.where(scale, scale, 1), residual, on_failure="nan")
    scales, b = torch.ones(8, size).double(), leaf(np.arange(size))
    scales[2, 0], scales[5, 0] = 0, -2
    x = torch.vmap(solve, (0, None))(scales, b)
    assert x.isnan().any(1).nonzero().flatten().tolist() == [2, 5]
    assert_close(grad(x.nansum(), b)[0], torch.full((size,), 6.0).double())


@pytest.mark.parametrize("make", [implicit, argmin])
def test_a_vectorized_solver_runs_once_unless_it_fails(make):
    shapes = []

    def solver(p, shift):
        shapes.append((p.shape, shift.shape))
        if (p < 0).any():
            raise ValueError("no root")
        return np.sqrt(p + shift[..., None])

    def energy(x, p, shift):
        return (x**3 / 3 - (p + shift) * x).sum()

    solve = make(
        solver, energy if make is argmin else func.grad(energy), vectorized=True, on_failure="nan"
    )
    solve, p, shift = torch.vmap(solve, (0, None)), leaf([[3.0, 8], [0, 3], [8, 8]]), leaf(1.0)
    assert_close(
        grad(solve(p, shift).sum(), (p, shift)), grad((p + shift).sqrt().sum(), (p, shift))
    )
    assert shapes == [((3, 2), (3,))]
    assert solve(p - 1, shift).isnan().all(1).tolist() == [False, True, False]
    with pytest.raises(RuntimeError, match="declared vectorized"):
        torch.vmap(make(np.sum, energy, vectorized=True))(p)


def potentials(cost, a, b):
    g = np.zeros(len(b))
    for _ in range(200):
        f = np.log(a / np.exp(g - cost).sum(1))
        g = np.log(b / np.exp(f[:, None] - cost).sum(0))
    return f, g


def plan(potentials, cost):
    return (potentials[0][:, None] + potentials[1] - cost).exp()


def unrolled_plan(cost, a, b):
    found = (-cost).exp()
    for _ in range(100):
        found = found * (a / found.sum(1))[:, None]
        found = found * b / found.sum(0)
    return found


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_potentials_that_are_free_up_to_a_constant(dtype):
    solve = implicit(
        potentials, lambda z, cost, a, b: (plan(z, cost).sum(1) - a, plan(z, cost).sum(0) - b)
    )
    cost, logits, b = (
        torch.rand(3, 4, dtype=dtype),
        torch.randn(3, dtype=dtype),
        torch.ones(4, dtype=dtype) / 4,
    )
    got = jacobian(lambda c, t: plan(solve(c, t.softmax(0), b), c), (cost, logits))
    assert_close(got, jacobian(lambda c, t: unrolled_plan(c, t.softmax(0), b), (cost, logits)))
    a = logits.softmax(0)
    for seen in (
        lambda: jacobian(lambda c: solve(c, a, b)[0], cost),
        lambda: jacobian(lambda a: plan(solve(cost, a, b), cost), a),
        lambda: func.jacfwd(lambda c: plan(solve(c, a, b), c))(cost),
    ):
        with pytest.raises(RuntimeError, match="singular"):
            seen()

"""Kinks and cut paths in the equations raise, and smooth equations do not."""

import numpy as np
import pytest
import torch
from torch import func
from torch.autograd import grad
from torch.autograd.functional import jacobian
from torch.testing import assert_close

from gradwright.bridge import argmin, implicit, numpy_op


def leaf(values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


def without_grad(p):
    with torch.no_grad():
        return p.exp()


CUTS = {
    "item": lambda p: p.exp().item(),
    "a new tensor": lambda p: torch.tensor([p.exp().item()]).sum(),
    "numpy": lambda p: torch.from_numpy(np.array(np.exp(p.detach().numpy()))),
    "detach": lambda p: p.detach().exp(),
    "no_grad": without_grad,
    "a wrong rule": numpy_op(np.exp, lambda g, y, p: 0.9 * g * y),
}


@pytest.mark.parametrize("on_failure", ["raise", "nan"])
@pytest.mark.parametrize("at", [0.0, 0.7, 1e-6])
@pytest.mark.parametrize("name", CUTS)
def test_a_path_that_is_cut_raises_only_for_its_own_parameter(name, at, on_failure):
    solve = implicit(
        lambda p, q: q + np.exp(p), lambda x, p, q: x - q - CUTS[name](p), on_failure=on_failure
    )
    p, q = leaf([at, at]), leaf(2.0)
    x = torch.vmap(solve, (0, None))(p, q)
    with pytest.raises(RuntimeError, match="disagrees with finite differences"):
        grad(x.sum(), p)
    assert grad(solve(p[0].detach(), q), q)[0] == 1


def test_a_cut_value_that_comes_back_in_single_precision_raises():
    solve = implicit(lambda p: 2 * p, lambda x, p: x - p - torch.Tensor([p.item()]))
    with pytest.raises(RuntimeError, match="disagrees with finite differences"):
        jacobian(solve, leaf([1.3]))


def test_a_cut_in_the_unknown_raises():
    solve = implicit(lambda p: p / 1.5, lambda x, p: x + x.detach() / 2 - p)
    with pytest.raises(RuntimeError, match="disagrees with finite differences"):
        jacobian(solve, leaf([1.0, 2.0]))


@pytest.mark.parametrize("weight", [1e-3, 1.0])
def test_a_cut_term_of_an_objective_is_not_blamed_on_the_solver(weight):
    solve = argmin(lambda p: p / (1 + weight), lambda x, p: (x - p) ** 2 + weight * x.item() ** 2)
    with pytest.raises(RuntimeError, match="disagrees with finite differences"):
        jacobian(solve, leaf(2.0))


@pytest.mark.parametrize("read", [lambda w: w.item(), lambda w: w.detach().sum().numpy().item()])
def test_a_number_read_from_a_closure_has_no_silent_zero(read):
    weight = leaf(2.0)
    x = implicit(lambda p: 2 * p, lambda x, p: x - read(weight) * p)(leaf(3.0))
    with pytest.raises(RuntimeError, match="not among its parameters"):
        (x + weight).backward()


def test_a_detached_closure_is_taken_at_its_word():
    weight, p = leaf(2.0), leaf(3.0)
    (implicit(lambda p: 2 * p, lambda x, p: x - weight.detach() * p)(p) + weight).backward()
    assert (p.grad, weight.grad) == (2, 1)


KINKS = {
    "relu": (torch.relu, [0.0, 1.0]),
    "abs": (torch.abs, [0.0, 1.0]),
    "clamp": (lambda p: p.clamp(max=0.7312), [0.7312, 0.2]),
    "a tie": (lambda p: p.max().expand(2), [0.4, 0.4]),
    "a norm": (lambda p: p.norm().expand(2), [0.0, 0.0]),
    "a weak kink": (lambda p: p + 1e-3 * (p - 5).abs(), [5.0, 1.0]),
}


@pytest.mark.parametrize("transform", [func.jacrev, func.jacfwd])
@pytest.mark.parametrize("name", KINKS)
def test_a_root_on_a_kink_raises_and_one_beside_it_does_not(name, transform):
    f, at = KINKS[name]
    solver, residual, on = lambda p: f(torch.from_numpy(p)), lambda x, p: x - f(p), leaf(at)
    with pytest.raises(RuntimeError, match="at a kink"):
        transform(implicit(solver, residual))(on)
    beside = on + leaf([1e-9, 0])
    assert_close(transform(implicit(solver, residual))(beside), transform(f)(beside))
    both = torch.vmap(implicit(solver, residual, on_failure="nan"))(torch.stack([on, beside]))
    assert both.isnan().all(1).tolist() == [True, False]


def test_a_kink_that_the_solution_stays_on_has_a_first_derivative():
    solve = implicit(lambda p: 2 * np.maximum(p, 0), lambda x, p: x - p.relu() - x.relu() / 2)
    assert_close(jacobian(solve, leaf([-1.0, 1.0])), leaf([0.0, 2.0]).diag())
    with pytest.raises(RuntimeError, match="at a kink"):
        func.hessian(solve)(leaf([-1.0, 1.0]))


def test_a_jump_in_the_curvature_alone_is_a_kink_of_the_minimum():
    def objective(x, p):
        return (x - p) ** 2 / 2 + torch.nn.functional.huber_loss(x, 0 * x.detach())

    with pytest.raises(RuntimeError, match="at a kink"):
        jacobian(argmin(lambda p: p / 2, objective), leaf(2.0))


def nearest_semidefinite(p):
    values, vectors = np.linalg.eigh((p + p.T) / 2)
    return (vectors * np.maximum(values, 0)) @ vectors.T


@pytest.mark.parametrize("noise", [0, 1e-8])
def test_a_cone_is_named_and_the_solver_is_not_blamed(noise):
    def shrunk(p):
        return p * np.maximum(1 - 1 / np.linalg.norm(p, axis=1, keepdims=True), 0) + noise

    groups = argmin(shrunk, lambda x, p: (x - p).square().sum() / 2 + x.norm(dim=1).sum())
    with pytest.raises(RuntimeError, match=r"kink.*norm"):
        jacobian(groups, leaf([[0.3, 0.2], [3.0, 4.0]]))
    cone = argmin(
        lambda p: nearest_semidefinite(p) + noise,
        lambda x, p: (x - p).square().sum(),
        eq=lambda x, p: (x - x.T)[[0, 0, 1], [1, 2, 2]],
        ineq=lambda x, p: -torch.linalg.eigvalsh((x + x.T) / 2),
    )
    with pytest.raises(RuntimeError, match=r"kink.*eigh"):
        jacobian(cone, leaf([[1.0, 2, 0], [2, -1, 0.5], [0, 0.5, -3]]))


def buffered(p):
    out = torch.zeros(p.shape)
    out[:] = p.sin()
    return out


SMOOTH = {
    "a shift for stability": lambda p: (
        (p - p.max().detach()).exp() / (p - p.max().detach()).exp().sum()
    ),
    "terms that cancel": lambda p: (p + 1e7) - 1e7,
    "a constant but for rounding": lambda p: p.sin() ** 2 + p.cos() ** 2,
    "a cast": lambda p: p.float().tanh(),
    "a buffer in single precision": buffered,
    "a smooth product of kinks": lambda p: (p - p.detach().round().clamp(5, 5)).abs() * (p - 5),
    "tiny entries": lambda p: (20 * p).softmax(0).log(),
    "fast": lambda p: (1e5 * p).sin(),
    "a network of kinks": lambda p: (p.relu() - p.roll(1).abs()).relu() + p,
}


@pytest.mark.parametrize("name", SMOOTH)
def test_many_smooth_equations_raise_no_false_alarm(name):
    f, p = SMOOTH[name], torch.randn(20_000, dtype=torch.float64, requires_grad=True)
    solve = implicit(
        lambda p: f(torch.from_numpy(p)).double(), lambda x, p: x - f(p), tolerance=1e-3
    )
    v = torch.randn_like(p)
    assert_close(grad(solve(p), p, v), grad(f(p).double(), p, v), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "factor", [torch.linalg.cholesky, lambda a: torch.linalg.eigvalsh(a).diag()]
)
def test_ops_that_read_one_triangle_are_no_cut(factor):
    solve = implicit(lambda a: factor(torch.from_numpy(a)), lambda x, a: x - factor(a))
    a = leaf([[2.0, 0.5], [0.5, 1.0]])
    assert_close(jacobian(solve, a), jacobian(factor, a))

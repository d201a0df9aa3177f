"""`spsolve`, against dense `torch.linalg.solve`."""

import copy
import functools
import pickle
import types
import weakref

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
import torch
from torch import func
from torch.autograd import grad, gradcheck, gradgradcheck
from torch.testing import assert_close

from gradwright.bridge import factorized, spsolve
from tests.bridge.matrices import BUILDERS, INDICES, VALUES, LargestTensor, dense, grid_laplacian
from tests.bridge.modes import HESSIANS, JACOBIANS

pytestmark = pytest.mark.filterwarnings("ignore:Sparse (CS. tensor|invariant)")
B = torch.tensor([1.0, -2.0, 0.5], dtype=torch.float64)


@pytest.mark.parametrize("mode", [*JACOBIANS, *(f"second, {mode}" for mode in HESSIANS)])
def test_every_mode_by_the_values_and_the_right_side(mode, device):
    take = JACOBIANS.get(mode) or HESSIANS[mode.removeprefix("second, ")]
    v = torch.cat([VALUES, B])
    exact = func.jacrev(lambda v: torch.linalg.solve(dense(v[:-3]), v[-3:]))
    got = take(lambda v: spsolve((INDICES, v[:-3]), v[-3:]), v.to(device))
    assert_close(got.cpu(), exact(v) if mode in JACOBIANS else func.jacrev(exact)(v))


@pytest.mark.parametrize("layout", BUILDERS)
@pytest.mark.parametrize("mode", ["jacrev", "jacfwd", "vmap of jacrev", "dual"])
def test_transforms_by_the_right_side_of_a_sparse_tensor(layout, mode):
    matrix = BUILDERS[layout](VALUES)
    assert_close(JACOBIANS[mode](lambda b: spsolve(matrix, b), B), dense(VALUES).inverse())


@pytest.mark.parametrize("layout", BUILDERS)
def test_three_orders_through_torchs_own_constructors(layout):
    """torch's own second derivative of these is a silent zero."""
    results = []
    for solve, build in ((spsolve, BUILDERS[layout]), (torch.linalg.solve, dense)):
        values = VALUES.clone().requires_grad_()
        y, orders = solve(build(values.exp()), B), []
        for _ in range(3):
            (y,) = grad(y.sin().sum(), values, create_graph=True)
            orders.append(y)
        results.append(orders)
    assert_close(*results)


@pytest.mark.parametrize("layout", ["coo", "csr", "csc"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
def test_a_leaf_gets_a_gradient_in_its_own_pattern(layout, dtype):
    values = (VALUES + 1j * VALUES.flip(0) if dtype.is_complex else VALUES).to(dtype)
    matrix, full = BUILDERS[layout](values).requires_grad_(), dense(values).requires_grad_()
    b = torch.randn(2, 3, dtype=dtype).T.requires_grad_()
    got = grad(spsolve(matrix, b).abs().sum(), (matrix, b))
    expected = grad(torch.linalg.solve(full, b).abs().sum(), (full, b))
    assert got[0].layout == matrix.layout
    assert_close((got[0].to_dense(), got[1]), (expected[0] * (full != 0), expected[1]))


@pytest.mark.parametrize("layout", ["coo", "csr"])
def test_one_factorisation_and_nothing_dense(layout, monkeypatch):
    calls, splu = [], scipy.sparse.linalg.splu
    monkeypatch.setattr(
        scipy.sparse.linalg, "splu", lambda *a, **k: calls.append(a) or splu(*a, **k)
    )
    values, build = grid_laplacian(30, layout)
    with LargestTensor() as largest:
        x = torch.vmap(functools.partial(spsolve, build(values)))(torch.ones(2, 900).double())
        (slope,) = grad(x.square().sum(), values, create_graph=True)
        assert grad(slope.square().sum(), values)[0].any()
    assert len(calls) == 1
    assert largest.size < 900**2 / 20


@pytest.mark.parametrize("kind", ["an empty row", "a floating potential", "NaN"])
def test_a_singular_matrix_is_an_error_or_nan(kind):
    edges = scipy.sparse.diags([1.0, -1.0], [0, 1], (49, 50))
    matrix = (
        edges.T @ scipy.sparse.diags(np.random.default_rng(0).uniform(1, 2, 49)) @ edges
    ).tocoo()
    factors = {"an empty row": matrix.row > 0, "a floating potential": 1, "NaN": np.nan}
    values = torch.tensor(matrix.data * factors[kind], requires_grad=True)
    pair, b = (np.array([matrix.row, matrix.col]), values), torch.linspace(-1, 1, 50)
    with pytest.raises(RuntimeError, match="NaN" if kind == "NaN" else "singular"):
        spsolve(pair, b)
    x = spsolve(pair, b, on_failure="nan")
    assert x.isnan().all()
    assert not grad(x.sum(), values, materialize_grads=True)[0].any()


@pytest.mark.parametrize("seed", range(5))
def test_rounding_to_single_precision_does_not_make_a_matrix_regular(seed):
    edges = scipy.sparse.diags([1.0, -1.0], [0, 1], (49, 50))
    floating = edges.T @ scipy.sparse.diags(np.random.default_rng(seed).uniform(1, 2, 49)) @ edges
    full, b = torch.tensor(floating.toarray()).float(), torch.linspace(-1, 1, 50)
    with pytest.raises(RuntimeError, match="singular"):
        spsolve(full.to_sparse(), b)
    full[0, 0] += 1e-2
    assert_close(
        spsolve(full.to_sparse(), b), torch.linalg.solve(full.double(), b.double()).float()
    )


def test_a_dense_cotangent_of_a_sparse_gradient_is_differentiable():
    def mixed(matrix, solve):
        direction = torch.ones(3, 3, dtype=torch.float64, requires_grad=True)
        (slope,) = grad(solve(matrix.requires_grad_(), B).square().sum(), matrix, create_graph=True)
        (curve,) = grad(slope, matrix, direction * pattern, create_graph=True)
        return grad((curve.to_dense() * pattern).square().sum(), direction)

    pattern = dense(VALUES) != 0
    expected = mixed(dense(VALUES), torch.linalg.solve)
    assert_close(mixed(dense(VALUES).to_sparse(), spsolve), expected)


def test_units_are_not_singularity():
    units = torch.tensor([1e-15, 1.0, 1e15], dtype=torch.float64)
    x = spsolve((INDICES, VALUES * units[INDICES[0]]), B * units)
    assert_close(x, torch.linalg.solve(dense(VALUES), B))


def test_empty_systems_integers_and_compiled_callers():
    matrix = dense(VALUES).to_sparse()
    assert spsolve(matrix, torch.ones(3, 0)).shape == (3, 0)
    assert spsolve(torch.ones(0, 0).to_sparse(), torch.ones(0)).shape == (0,)
    assert spsolve((2 * torch.eye(2).long()).to_sparse(), torch.tensor([1, 2])).tolist() == [0.5, 1]
    compiled = torch.compile(lambda v: spsolve((INDICES, v), B), backend="aot_eager")
    assert_close(compiled(VALUES), spsolve(matrix, B))


def test_bad_input_is_named():
    with pytest.raises(TypeError, match="sparse COO, CSR or CSC"):
        spsolve(dense(VALUES), B)
    with pytest.raises(ValueError, match=r"square.*\(3, 2\)"):
        spsolve(torch.ones(3, 2).to_sparse(), B)
    with pytest.raises(ValueError, match=r"\[n\] or \[n, k\]"):
        spsolve((INDICES, VALUES), torch.ones(3, 1, 1))
    with pytest.raises(ValueError, match="index"):
        spsolve((INDICES + 1, VALUES), B)


def test_many_solves_share_one_factorisation_to_the_third_order():
    calls = []

    def counted(matrix):
        calls.append(matrix)
        return scipy.sparse.linalg.splu(matrix)

    results = []
    for make in (
        lambda values: factorized((INDICES, values), solver=counted),
        lambda values: functools.partial(torch.linalg.solve, dense(values)),
    ):
        values = VALUES.clone().requires_grad_()
        solve, orders = make(values), []
        y = solve(solve(solve(B).sin()).exp())
        for _ in range(3):
            (y,) = grad(y.sin().sum(), values, create_graph=True)
            orders.append(y)
        results.append(orders)
    assert_close(*results)
    assert len(calls) == 1


@pytest.mark.parametrize("solver", [None, scipy.sparse.linalg.splu])
@pytest.mark.parametrize("kinds", [(1, 1j), (1j, 1), (1j, 1j)])
def test_real_and_complex_parts_mix(kinds, solver):
    values, b = (
        (t + kind * t.flip(0) / 3).requires_grad_()
        for t, kind in zip((VALUES, torch.stack([B, B**2], 1)), kinds, strict=True)
    )
    solve = lambda values, b: spsolve((INDICES, values), b, solver=solver)  # noqa: E731
    assert gradcheck(solve, (values, b), check_forward_ad=True)
    assert gradgradcheck(solve, (values, b), check_fwd_over_rev=True)


class Inverse:
    """A solver in single precision that ignores `trans`, as a Cholesky solver would."""

    def __init__(self, matrix):
        self.inverse = np.linalg.inv(matrix.toarray()).astype(np.float32)

    def solve(self, b, trans):
        return self.inverse @ b


def test_the_users_solver_is_refined_and_checked():
    full = dense(VALUES) @ dense(VALUES).T
    got = func.jacrev(factorized(full.to_sparse(), solver=Inverse))(B)
    assert_close(got, full.inverse(), rtol=1e-10, atol=1e-12)
    lopsided = torch.tensor([[1.0, 30], [0, 1]]).to_sparse()
    with pytest.raises(RuntimeError, match="`solver` is wrong: with trans='T'"):
        factorized(lopsided, solver=Inverse)
    with pytest.raises(TypeError, match="method solve"):
        factorized(lopsided, solver=lambda matrix: types.SimpleNamespace())


def test_the_factors_go_with_the_backward_pass():
    made = []

    def solver(matrix):
        made.append(weakref.ref(factors := Inverse(matrix)))
        return factors

    x = spsolve(torch.eye(3).to_sparse(), B.clone().requires_grad_(), solver=solver)
    x.sum().backward(retain_graph=True)
    assert made[0]() is not None
    x.sum().backward()
    assert made[0]() is None
    with pytest.raises(RuntimeError, match="a second time"):
        x.sum().backward()


def test_a_scipy_matrix_is_a_constant_that_leaves_the_precision_alone():
    solve = factorized(scipy.sparse.csr_array(dense(VALUES).numpy()))
    assert_close(func.jacrev(solve)(B.float()), dense(VALUES).inverse().float())


def test_a_symmetric_matrix_with_small_pivots_is_solved_accurately():
    full = torch.tensor([[2e-3, 1, 0], [1, 1e-14, 1], [0, 1, 3e-3]], dtype=torch.float64)
    assert_close(spsolve(full.to_sparse(), B), torch.linalg.solve(full, B), rtol=1e-10, atol=0)


def test_random_patterns_are_solved_or_called_singular():
    random = np.random.default_rng(0)
    for _ in range(300):
        full = random.integers(1, 4, (16, 16)) * (random.random((16, 16)) < 0.17) * 1.0
        x = spsolve(scipy.sparse.coo_array(full), torch.ones(16).double(), on_failure="nan")
        assert x.isnan().any() == (np.linalg.matrix_rank(full) < 16)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_failed_example_leaves_shared_gradients_alone(bad):
    def solve(values, b):
        return spsolve((INDICES, values), b, on_failure="nan")

    expected = func.jacrev(lambda v, b: torch.linalg.solve(dense(v), b), (0, 1))(VALUES, B)
    for transform in (func.jacrev, func.jacfwd):
        loads, matrices = torch.stack([B, B * bad]), torch.stack([VALUES, VALUES * bad, 0 * VALUES])
        assert_close(transform(torch.vmap(solve, (None, 0)))(VALUES, loads)[0], expected[0])
        assert_close(transform(torch.vmap(solve, (0, None)), 1)(matrices, B)[0], expected[1])


@pytest.mark.timeout(60)
def test_the_saddle_point_matrix_of_a_long_chain():
    """SciPy's `structural_rank` does not return on this pattern."""
    random, steps = np.random.default_rng(0), scipy.sparse.eye_array(42)
    before = scipy.sparse.kron(scipy.sparse.eye_array(42, k=-1), random.random((8, 8)) / 8)
    inputs = scipy.sparse.kron(steps, random.random((8, 4)))
    rows = scipy.sparse.hstack([scipy.sparse.eye_array(336) - before, inputs])
    rows = scipy.sparse.vstack([rows, scipy.sparse.eye_array(40, 504, k=336)])
    matrix = scipy.sparse.block_array([[scipy.sparse.eye_array(504), rows.T], [rows, None]])
    b = torch.ones(880, dtype=torch.float64)
    assert_close(matrix @ spsolve(matrix, b).numpy(), b.numpy())


def test_a_penalty_row_does_not_hide_that_the_users_solver_stopped_early():
    matrix = 2 * np.eye(20) - np.eye(20, k=1) - np.eye(20, k=-1)
    b = torch.ones(20, dtype=torch.float64)
    matrix[0, 0] = b[0] = 1e30

    def by_cg(A):
        jacobi = scipy.sparse.diags_array(1 / A.diagonal())
        return types.SimpleNamespace(
            solve=lambda b, trans: scipy.sparse.linalg.cg(A, b, M=jacobi)[0]
        )

    x = spsolve(scipy.sparse.csc_array(matrix), b, solver=by_cg)
    assert_close(x, torch.linalg.solve(torch.from_numpy(matrix), b))


def test_exact_single_precision_entries_may_be_ill_conditioned():
    n = 100_000
    matrix = scipy.sparse.diags_array([-1, 2, -1], offsets=[-1, 0, 1], shape=(n, n), dtype="f4")
    b, i = torch.ones(n, requires_grad=True), torch.arange(1, n + 1, dtype=torch.float64)
    assert_close(grad(spsolve(matrix, b).sum(), b)[0], (i * (n + 1 - i) / 2).float())


@pytest.mark.parametrize("again", [copy.deepcopy, lambda solve: pickle.loads(pickle.dumps(solve))])
@pytest.mark.parametrize("form", [scipy.sparse.csr_array, torch.Tensor.to_sparse])
def test_a_factored_constant_can_be_copied(again, form):
    matrix = torch.tensor([[2.0, 1], [0, 4]], dtype=torch.float64)
    b = torch.tensor([3.0, 4], dtype=torch.float64, requires_grad=True)
    x = again(factorized(form(matrix)))(b)
    assert_close(x, torch.linalg.solve(matrix, b))
    assert_close(grad(x.sum(), b)[0], matrix.inverse().sum(0))
    with pytest.raises(TypeError, match="would lose that derivative"):
        again(factorized(matrix.requires_grad_().to_sparse()))

"""Sparse tensors as arguments of `numpy_op` and `implicit`."""

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
import torch
from torch.autograd import grad
from torch.testing import assert_close

from gradwright.bridge import check_derivatives, implicit, numpy_op
from tests.bridge.matrices import BUILDERS, VALUES, LargestTensor, coo, dense, grid_laplacian

pytestmark = pytest.mark.filterwarnings("ignore:Sparse (CSR tensor|invariant)")


def on_pattern(g, a, x):
    rows, columns = a.tocoo().row, a.tocoo().col
    return g[rows] * x[columns]


RULES = {
    "dense": {"vjp": lambda g, y, a, x: (np.outer(g, x), a.T @ g)},
    "sparse": {"vjp": lambda g, y, a, x: (scipy.sparse.csc_array(np.outer(g, x)), a.T @ g)},
    "values": {"vjp": lambda g, y, a, x: (on_pattern(g, a, x), a.T @ g)},
    "jvp": {"jvp": lambda t, y, a, x: t[0] @ x + a @ t[1]},
    "jacobian": {"jacobian": lambda y, a, x: (np.eye(3)[:, :, None] * x, a)},
    "differences": {"first_order": "finite_difference"},
}


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("layout", ["coo", "uncoalesced", "csr"])
def test_numpy_op_gets_a_scipy_array_and_returns_its_gradient_in_any_form(layout, rule):
    def product(a, x):
        assert isinstance(a, scipy.sparse.csr_array if layout == "csr" else scipy.sparse.coo_array)
        return a @ x

    op, values = numpy_op(product, **RULES[rule]), VALUES.clone().requires_grad_()
    x = torch.randn(3, dtype=torch.float64, requires_grad=True)
    results = op(BUILDERS[layout](values), x), dense(values) @ x
    assert_close(*[(y, grad(y.sin().sum(), (values, x))) for y in results])


def test_check_derivatives_checks_the_stored_values():
    x = torch.randn(3)
    check_derivatives(numpy_op(lambda a, x: a @ x, **RULES["values"]), coo(VALUES), x)
    wrong = numpy_op(lambda a, x: a @ x, lambda g, y, a, x: (np.outer(x, g), a.T @ g))
    with pytest.raises(AssertionError, match="argument 0"):
        check_derivatives(wrong, coo(VALUES), x)


@pytest.mark.parametrize("layout", ["coo", "csr"])
@pytest.mark.parametrize(
    "product",
    [
        torch.matmul,
        lambda a, x: torch.sparse.mm(a, x[:, None])[:, 0],
        lambda a, x: a.to_dense() @ x,
    ],
)
def test_implicit_to_second_order(layout, product):
    solve = implicit(
        lambda a, b: scipy.sparse.linalg.spsolve(a.tocsc(), b), lambda x, a, b: product(a, x) - b
    )
    results = []
    for solver, build in ((solve, BUILDERS[layout]), (torch.linalg.solve, dense)):
        values = VALUES.clone().requires_grad_()
        x = solver(build(values), torch.ones(3).double())
        (slope,) = grad(x.sin().sum(), values, create_graph=True)
        results.append((slope, grad(slope.sin().sum(), values)))
    assert_close(*results)


def test_a_product_in_a_residual_stays_sparse():
    values, build = grid_laplacian(35, "csr")
    solve = implicit(scipy.sparse.linalg.spsolve, lambda x, a, b: a @ x - b)
    with LargestTensor() as largest:
        solve(build(values), torch.ones(35**2).double()).sum().backward()
    assert values.grad.any()
    assert largest.size < 35**4 / 20

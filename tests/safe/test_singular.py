import pytest
import torch
from torch.testing import assert_close

from gradwright import safe


def derivatives(y, x, orders=3):
    found = []
    for _ in range(orders):
        (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        found.append(y)
    return found


@pytest.mark.parametrize("kind", [torch.bfloat16, torch.float64, torch.int64, torch.complex64])
def test_sqrt_has_torchs_values(device, kind):
    x = torch.tensor([0.0, -0.0, 1e-30, 2.0, -1.0], device=device).to(kind)
    assert_close(safe.sqrt(x), x.sqrt(), rtol=0, atol=0, equal_nan=True)


def test_sqrt_is_flat_at_zero_and_torchs_elsewhere(device, dtype):
    x = torch.tensor([0.0, 1e-6, 4.0], device=device, dtype=dtype, requires_grad=True)
    for ours, torchs in zip(derivatives(safe.sqrt(x), x), derivatives(x.sqrt(), x), strict=True):
        assert ours[0] == 0
        assert_close(ours[1:], torchs[1:])


@pytest.mark.parametrize("dim", [None, 0, -1, (0, 1), [1]])
@pytest.mark.parametrize("keepdim", [False, True])
def test_norm_is_torchs_away_from_zero(device, dtype, dim, keepdim):
    x = torch.randn(4, 3, device=device, dtype=dtype).t().requires_grad_()
    ours, torchs = safe.norm(x, dim, keepdim), torch.linalg.vector_norm(x, 2, dim, keepdim)
    assert_close([ours, *derivatives(ours, x, 2)], [torchs, *derivatives(torchs, x, 2)])


def test_the_distance_between_equal_points_is_finite_at_every_order(device, dtype):
    a = torch.tensor([[1.0, 2.0], [4.0, 2.0]], device=device, dtype=dtype, requires_grad=True)
    distance = safe.norm(a - a.new_tensor([1.0, 2.0]), dim=1)
    assert distance.tolist() == [0, 3]
    found = derivatives(distance, a)
    assert found[0].tolist() == [[0, 0], [1, 0]]
    assert all(d.isfinite().all() and not d[0].any() for d in found)


def test_norm_takes_empty_and_0d_tensors():
    assert safe.norm(torch.zeros(2, 0), 1).tolist() == [0, 0]
    assert safe.norm(torch.tensor(-2.0)) == 2


@pytest.mark.parametrize("points", [[-1.0, 4.0, 0.0], [-1.0], [4.0], []])
def test_the_branch_not_taken_leaks_into_neither_x_nor_parameters(device, points):
    x = torch.tensor(points, device=device, requires_grad=True)
    w = torch.tensor(2.0, device=device, requires_grad=True)
    y = safe.piecewise(x, x > 0, lambda t: w * t.sqrt(), lambda t: t)
    assert y.tolist() == points
    by_x, by_w = safe.grad(y.sum(), [x, w], materialize_grads=True)
    assert by_x.tolist() == [0.5 if p > 0 else 1 for p in points]
    assert by_w == 2 * (4.0 in points)
    assert safe.derivative(y, x, 2).tolist() == [-1 / 16 if p > 0 else 0 for p in points]


def test_a_nan_in_the_branch_taken_is_kept():
    x = torch.tensor([-1.0, 1.0], requires_grad=True)
    (gradient,) = safe.grad(safe.piecewise(x, x < 0, torch.sqrt, torch.sin).sum(), x)
    assert gradient.isnan().tolist() == [True, False]


def test_piecewise_picks_rows_and_takes_numbers():
    x = torch.tensor([[0.0, 0.0], [3.0, 4.0]], requires_grad=True)
    y = safe.piecewise(
        x, lambda t: t.any(1, keepdim=True), lambda t: 1 / t.norm(dim=1, keepdim=True), lambda t: 7
    )
    assert_close(y, torch.tensor([[7], [0.2]]))
    assert_close(safe.grad(y.sum(), x)[0], -x / 125)


def test_they_work_under_func_transforms_and_compile():
    def function(t):
        return safe.piecewise(t, t > 0, torch.log, torch.neg) + safe.sqrt(t * t) + safe.norm(t)

    x, expected = torch.tensor([-1.0, 0.0, 2.0]), torch.tensor([-3, -1, 2.5])
    assert_close(torch.vmap(torch.func.grad(function))(x), expected)
    assert_close(torch.vmap(torch.func.jacfwd(function))(x), expected)
    assert_close(torch.compile(function, backend="eager", fullgraph=True)(x), function(x))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: safe.sqrt(2.0), TypeError, "`x` must be a Tensor, got float"),
        (lambda x: safe.norm(x.long()), TypeError, "got torch.int64"),
        (lambda x: safe.piecewise(x, x, abs, abs), TypeError, "dtype torch.bool"),
        (lambda x: safe.piecewise(x, x[:2] > 0, abs, abs), ValueError, "must broadcast"),
        (lambda x: safe.piecewise(x, x > 0, x.sqrt(), abs), TypeError, "`if_true` must be a func"),
        (lambda x: safe.piecewise(x, x > 0, str, abs), TypeError, "`if_true` must return"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(3))


@pytest.mark.parametrize("threshold", [0.0, 2.0, 9.0])
@pytest.mark.parametrize("branch", [torch.sqrt, lambda rows: rows.sum(1, keepdim=True)])
def test_the_shape_of_piecewise_does_not_depend_on_which_rows_take_a_constant(threshold, branch):
    x = torch.tensor([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]], dtype=torch.float64, requires_grad=True)
    level = torch.tensor(0.5, dtype=torch.float64, requires_grad=True)
    rows = x[:, :1] > threshold
    found = safe.piecewise(x, rows, branch, lambda _: level)
    expected = torch.where(rows, branch(x), level)
    torch.testing.assert_close(found, expected)
    gradients = (safe.grad(y.sum(), [x, level], materialize_grads=True) for y in (found, expected))
    torch.testing.assert_close(*gradients)

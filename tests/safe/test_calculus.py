import pytest
import torch
from torch import nn
from torch.testing import assert_close

from gradwright import safe
from gradwright.safe._fields import operators


@pytest.fixture
def x(device):
    return torch.rand(5, 4, dtype=torch.float64, device=device).requires_grad_()


def network(x, fields):
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, fields), nn.Sigmoid()).to(x)


def oracle(model, x, dims):
    dims = list(range(4)) if dims is None else dims
    slopes = torch.vmap(torch.func.jacrev(model))(x)[..., dims]
    return slopes, torch.vmap(torch.func.hessian(model))(x)[..., dims, :][..., dims]


def assert_same_with_gradients(found, expected, model):
    assert_close(found, expected)
    slopes = (safe.grad(t.square().sum(), model[0].weight) for t in (found, expected))
    assert_close(*slopes)


@pytest.mark.parametrize("batched", [True, False])
@pytest.mark.parametrize("dims", [None, [1, 2, 3], [-1, 0], [2]])
@pytest.mark.parametrize("fields", [1, 3])
def test_operators_match_torch_func(x, fields, dims, batched):
    model = network(x, fields)
    y, options = model(x), {"dims": dims, "batched": batched}
    slopes, curvatures = oracle(model, x, dims)
    curvatures = curvatures.squeeze(1)
    assert_same_with_gradients(safe.jacobian(y, x, **options), slopes, model)
    assert_same_with_gradients(safe.hessian(y, x, **options), curvatures, model)
    trace = curvatures.diagonal(dim1=-2, dim2=-1).sum(-1)
    assert_same_with_gradients(safe.laplacian(y, x, **options), trace, model)
    assert_close(safe.divergence(safe.jacobian(y, x, **options), x, **options).squeeze(1), trace)


@pytest.mark.parametrize("operator", ["jacobian", "hessian", "laplacian", "divergence"])
def test_the_batched_pass_is_taken_and_equals_the_loop(x, operator, monkeypatch):
    original, taken = operators._Field._batched_rows, []

    def spy(*args):
        taken.append((rows := original(*args)) is not None)
        return rows

    monkeypatch.setattr(operators._Field, "_batched_rows", spy)
    y, results = network(x, 4)(x), []
    for batched in (True, False):
        results.append(getattr(safe, operator)(y, x, batched=batched))
        assert set(taken) == {batched}
        taken.clear()
    assert_close(*results)


def test_curl_matches_closed_forms(x):
    t, a, b, c = x.unbind(1)
    found = safe.curl(torch.stack([t * b * c, a.sin(), a * b], 1), x, dims=range(1, 4))
    assert_close(found, torch.stack([a, t * b - b, a.cos() - t * c], 1))
    assert_close(safe.curl(torch.stack([-b * t, a * a], 1), x, dims=(1, 2)), 2 * a + t)


def test_vector_identities_hold(x):
    y, space = network(x, 3)(x), {"dims": [1, 2, 3]}
    swirl = safe.curl(y, x, **space)
    assert safe.divergence(swirl, x, **space).abs().max() < 1e-14
    spread = safe.jacobian(safe.divergence(y, x, **space), x, **space)
    assert_close(safe.curl(swirl, x, **space), spread - safe.laplacian(y, x, **space))


@pytest.mark.parametrize("batch", [(0,), (2, 3)])
def test_batches_come_in_many_shapes(batch):
    x = torch.randn(*batch, 3, requires_grad=True)
    assert_close(safe.jacobian(x.sin(), x), x.cos().diag_embed())
    assert_close(safe.jacobian(x.sin().sum(-1), x), x.cos())
    assert_close(safe.hessian(x.sin().sum(-1), x), -x.sin().diag_embed())
    assert_close(safe.laplacian((1j * x).exp(), x), -(1j * x).exp())
    assert safe.hessian(x[..., :0], x).shape == (*batch, 0, 3, 3)


def test_one_coordinate_may_drive_several_fields():
    t = torch.randn(4, requires_grad=True)
    y = torch.stack([t.sin(), t * t], 1)
    assert_close(safe.jacobian(y, t), torch.stack([t.cos(), 2 * t], 1)[..., None])
    assert_close(safe.laplacian(y, t), torch.stack([-t.sin(), 2 + 0 * t], 1))


@pytest.mark.parametrize("operator", [safe.jacobian, safe.hessian, safe.laplacian, safe.curl])
def test_the_guarantees_of_derivative_hold(x, operator):
    x = x.detach()[:, :3].requires_grad_()
    zeros = operator(safe.jacobian((2 * x).sum(1), x), x, strict=True)
    assert not zeros.any()
    zeros.sum().backward()
    assert not operator(x.sin(), x, create_graph=False).requires_grad
    with pytest.raises(RuntimeError, match="x: is a copy"):
        operator(x.sin(), x.clone())
    with pytest.warns(safe.DisconnectedGradientWarning) as caught:
        operator(x.detach().requires_grad_(), x)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: safe.jacobian(x[:2], x), ValueError, "one value per point"),
        (lambda x: safe.jacobian(x, x, dims=[4]), ValueError, "some of the 4 columns"),
        (lambda x: safe.hessian(x, x, dims=[]), ValueError, "some of the 4 columns"),
        (lambda x: safe.laplacian(x, x, dims=[3, -1]), ValueError, "must not repeat"),
        (lambda x: safe.laplacian(x, x, dims="xy"), TypeError, "as integers"),
        (lambda x: safe.divergence(x, x, dims=[0, 1]), ValueError, "for each of `dims`"),
        (lambda x: safe.curl(x, x), ValueError, "2 or 3 dimensions"),
    ],
)
def test_bad_arguments_are_named(x, call, error, message):
    with pytest.raises(error, match=message):
        call(x)

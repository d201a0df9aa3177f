"""`project`, `per_input`, `column_norms`, vmap and a saved Jacobian, against the loop."""

import io
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from gradwright import jacobian
from gradwright.jacobian import linearize, project
from gradwright.jacobian._linalg import outer
from tests.jacobian.api.test_linearize import FORMS, mlp, real
from tests.jacobian.reference import Opaque, assert_near, loop_rows, per_sample


def wide():
    model = nn.Sequential(nn.Embedding(300, 90), nn.Linear(90, 70), nn.Tanh(), nn.Linear(70, 1))
    return list(model.parameters()), lambda m, t: per_sample(model(torch.randint(300, (m, t))))


def rearranged():
    """Its factors are no whole dimensions of the parameters."""
    flat, cube = nn.Parameter(torch.randn(600)), nn.Parameter(torch.randn(4, 5, 30))

    def losses(m, t):
        hidden = (torch.randn(m, t, 20) @ flat.view(20, 30) / 9).tanh()
        return per_sample(hidden @ cube.permute(2, 1, 0).reshape(30, 20) / 9)

    return [flat, cube], losses


def stacked():
    weight = nn.Parameter(torch.randn(3, 20, 30) / 4)
    return [weight], lambda m, t: per_sample((torch.randn(3, m, 20) @ weight).transpose(0, 1))


def mixes():
    params, losses = wide()
    return params, lambda m, t: torch.randn(m, 7) @ losses(7, t)


def uneven():
    params, losses = wide()
    return params, lambda m, t: torch.cat([losses(m - 1, 1), losses(1, 9 * t)])


BUILDS = [*FORMS, wide, rearranged, stacked, mixes, uneven]


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("terms", [1, 3, 40])
def test_every_form_of_rows_gives_the_same(in_float64, build, terms):
    params, make = build()
    losses = make(10, terms)
    rows, J = loop_rows(losses, params), linearize(losses, params)
    for dim in (7, 64):
        wanted = project(losses, params, dim=dim, seed=3, method="loop")
        assert_near(project(losses, params, dim=dim, seed=3), wanted)
        assert_near(J.project(dim, seed=3), wanted)
    assert_close(J.column_norms(), [block.norm(dim=0) for block in rows])
    gramians = [(matrix := real([block])) @ matrix.T for block in rows]
    norms = [gramian.diagonal().sqrt() for gramian in gramians]
    assert_close(jacobian.gramian(losses, params, per_input=True), gramians)
    assert_close(jacobian.row_norms(losses, params, per_input=True), norms)
    assert_close((J.gramian(per_input=True), J.row_norms(per_input=True)), (gramians, norms))
    assert_close(J.gramian(linearize(losses, params[::-1]), per_input=True), gramians)


def test_the_map_is_one_signed_place_for_each_entry():
    weight = nn.Parameter(torch.randn(40, 3))
    matrix, rows = project(weight * 1, [weight], dim=16), torch.randn(5, 120)
    assert matrix.abs().sum(1).eq(1).all()
    assert_close(project(rows @ weight.flatten(), [weight], dim=16), rows @ matrix)


@pytest.mark.parametrize("shape", [(16, 16), (100, 100), (1, 3000)], ids=str)
def test_the_estimate_is_unbiased_within_the_stated_variance(shape):
    """Rows of rank one, and two weights with the same rows, are the hardest case."""
    dim, layers = 64, [nn.Linear(*shape[::-1], bias=False).double() for _ in range(2)]
    x = torch.rand(2, shape[1], dtype=torch.float64)
    J = linearize(sum(layer(x) for layer in layers).sum(1), layers)
    true, squares = J.gramian()[0, 1], J.row_norms().square().prod()
    estimates = torch.stack([(P := J.project(dim, seed=s))[0] @ P[1] for s in range(400)])
    by_weight = sum(norms.square().prod() for norms in J.row_norms(per_input=True))
    bound = 9 / dim * squares + (max(shape) > 32) * by_weight / dim**0.5
    assert (estimates.mean() - true).abs() < 4 * estimates.std() / 20
    assert 0 < estimates.var() < bound


def test_the_map_does_not_depend_on_the_batch_or_on_how_the_loss_is_written(device):
    model = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6)).to(device, torch.float64)
    x = torch.randn(5, 6, dtype=torch.float64, device=device)
    wanted = project(model(x).sum(1), model, dim=32)
    assert_close(project(model(x[2:]).sum(1), dim=32), wanted[2:])
    assert_close(project([model(row).sum() for row in x], dim=32), wanted)
    assert_close(linearize(model(x).sum(1)).project(32), wanted)
    assert_close(project(model.cpu()(x.cpu()).sum(1), model, dim=32), wanted.cpu())
    assert not torch.allclose(project(model(x.cpu()).sum(1), model, dim=32, seed=1), wanted.cpu())


def test_the_map_is_the_same_in_every_release():
    """Users store projections."""
    weight = nn.Parameter(torch.zeros(30, 30))
    losses = (weight * torch.arange(900.0).view(30, 30)).sum()[None]
    assert project(losses, [weight], dim=4).tolist() == [[-187.0, 4163.0, -11053.0, -14697.0]]


def test_no_row_of_a_factored_weight_is_formed(monkeypatch):
    params, losses = wide()
    monkeypatch.setattr(outer, "matrices", None)
    assert project(losses(6, 2), params[:2], dim=16).all()


def test_per_input_and_project_take_one_pass():
    params, make = mlp()
    losses, passes = make(12, 3), []
    losses.register_hook(lambda g: passes.append(1))
    jacobian.gramian(losses, params)
    each = len(passes)
    jacobian.gramian(losses, params, per_input=True)
    jacobian.row_norms(losses, params, per_input=True)
    project(losses, params, dim=8)
    assert len(passes) <= 4 * each


@pytest.mark.filterwarnings("ignore::gradwright.jacobian.SlowJacobianWarning")
def test_a_pass_that_is_redone_counts_once(in_float64):
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    hidden = Opaque.apply(first(torch.randn(12, 4)))
    hidden.register_hook(lambda g: g.flip(0))
    losses, params = per_sample(second(hidden)), [*first.parameters(), *second.parameters()]
    assert_near(project(losses, params, dim=9), project(losses, params, dim=9, method="loop"))
    norms = [block.flatten(1).norm(dim=1) for block in loop_rows(losses, params)]
    assert_close(jacobian.row_norms(losses, params, per_input=True), norms)


def test_per_input_can_be_differentiated_and_has_zeros_for_an_unused_input():
    used, unused = nn.Parameter(torch.tensor([1.0, 2.0])), nn.Parameter(torch.ones(3))
    for create_graph in (False, True):
        options = {"per_input": True, "create_graph": create_graph}
        first, second = jacobian.gramian(used**2, [used, unused], **options)
        assert (first.tolist(), second.any()) == ([[4, 0], [0, 16]], False)
    assert torch.autograd.grad(first.sum(), used)[0].tolist() == [8, 16]


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_column_norms_keep_what_float32_squares_would_lose(scale):
    layer, x = nn.Linear(30, 30), torch.randn(4, 30)
    weight, bias = linearize(layer(x).sum(1) * scale, layer).column_norms()
    assert_close(weight / scale, x.norm(dim=0).expand(30, 30))
    assert_close(bias / scale, torch.full((30,), 2.0))


def test_vmap_over_products(in_float64):
    params, make = mlp()
    J = linearize(losses := make(5, 2), params)
    rows, weights = loop_rows(losses, params), torch.randn(2, 3, 5)
    vectors = torch.func.vmap(torch.func.vmap(J.vjp))(weights)
    assert_close(vectors, [torch.tensordot(weights, block, 1) for block in rows])
    assert_close(torch.func.vmap(torch.func.vmap(J.jvp))(vectors), weights @ J.gramian())
    assert_close(torch.func.jacrev(lambda w: J.jvp(J.vjp(w)))(weights[0, 0]), J.gramian())
    only_first = torch.func.vmap(lambda v: J.jvp([v, *map(torch.zeros_like, params[1:])]))
    assert_close(only_first(vectors[0][0]), weights[0] @ J.gramian(per_input=True)[0])


LATER = """
import sys, torch
from gradwright import jacobian
model, x, wanted, projected = torch.load(sys.argv[1] + "/model.pt", weights_only=False)
saved = torch.load(sys.argv[1] + "/J.pt", weights_only=False)
J = jacobian.linearize(model(x).sum(1), dict(reversed([*model.named_parameters()])))
torch.testing.assert_close(J.gramian(saved), wanted)
torch.testing.assert_close(jacobian.project(model(x).sum(1), model, dim=8), projected)
torch.testing.assert_close(saved.project(8), projected)
"""


def test_a_saved_jacobian_matches_by_name_in_another_process(tmp_path):
    model, x = nn.Sequential(nn.Linear(300, 300), nn.Tanh(), nn.Linear(300, 2)), torch.randn(3, 300)
    J = linearize(model(x).sum(1), model)
    torch.save(J, tmp_path / "J.pt")
    torch.save((model, x, J.gramian(), J.project(8)), tmp_path / "model.pt")
    assert (tmp_path / "J.pt").stat().st_size < 300 * 300
    subprocess.run([sys.executable, "-c", LATER, tmp_path], check=True)


def test_a_saved_jacobian_of_another_model_lists_the_differences():
    def of(model):
        return linearize(model(torch.randn(2, 3)).sum(1), model)

    torch.save(of(nn.Linear(3, 4)), file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    with pytest.raises(ValueError, match=r"`other` has bias; weight is \(5, 3\) on cpu and \(4, 3"):
        of(nn.Linear(3, 5, bias=False)).gramian(saved)


@pytest.mark.parametrize("dim", [0, -1, 2.0, True, None])
def test_a_bad_dim_is_named(dim):
    with pytest.raises((TypeError, ValueError), match="`dim`"):
        project(nn.Linear(2, 2)(torch.ones(2)), dim=dim)

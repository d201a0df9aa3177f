"""Each aggregator against its definition."""

import pytest
import torch
from scipy.optimize import lsq_linear
from torch.nn.functional import normalize

from gradwright.jacobian import aggregation
from gradwright.jacobian.aggregation import _quadratic
from tests.jacobian.aggregation.cases import assert_near, conflicting, must_converge, randn

pytestmark = must_converge
shapes = pytest.mark.parametrize("shape", [(2, 2), (6, 20), (30, 40), (12, 3), (60, 25)], ids=str)


def project_on_dual_cone(matrix, vector):
    # SciPy 1.15 has an `nnls` that returns infeasible projections for dependent rows.
    extra = lsq_linear(matrix.T.numpy(), -vector.numpy(), (0, torch.inf), "bvls", tol=1e-14).x
    return vector + torch.from_numpy(extra) @ matrix


def clustered(m):
    """Like the per-sample gradients of a classifier: most pairs conflict a little."""
    return (
        randn(m, 4 * m) / m**0.5
        + 3 * (torch.eye(5, 4 * m) - 0.2 * (torch.arange(4 * m) < 5))[torch.arange(m) % 5]
    )


@pytest.mark.parametrize("exponent", range(-15, 20, 2))
def test_upgrad_of_the_papers_example_at_any_scale(exponent, device):
    matrix = torch.tensor([[-4.0, 1, 1], [6, 1, 1]], device=device) * 10.0**exponent
    expected = torch.tensor([0.2929, 1.9004, 1.9004]) * 10.0**exponent
    assert_near(aggregation.UPGrad(reg_eps=1e-4)(matrix), expected, 5e-5)


@pytest.mark.parametrize("kind", [aggregation.UPGrad, aggregation.DualProj])
@pytest.mark.parametrize("length", [1, 1e3, 1e6, 1e12])
@pytest.mark.parametrize("zero_rows", [0, 1])
def test_by_default_a_short_row_is_protected_as_well_as_a_long_one(kind, length, zero_rows):
    rows = torch.tensor([[length, 0], [-0.9, 0.436]]).double()
    matrix = torch.cat([rows, rows.new_zeros(zero_rows, 2)])
    update = kind()(matrix)
    assert torch.cosine_similarity(rows, update[None]).min() > -1e-3
    assert_near(update, kind(reg_eps=0)(matrix), 2e-3)


@shapes
def test_upgrad_and_dualproj_are_projections(shape):
    matrix = conflicting(*shape) + (shape[0] > shape[1])
    each = torch.stack([project_on_dual_cone(matrix, row) for row in matrix]).mean(0)
    once = project_on_dual_cone(matrix, matrix.mean(0))
    for kind, expected in ((aggregation.UPGrad, each), (aggregation.DualProj, once)):
        update = kind(reg_eps=0)(matrix)
        assert (update - expected).norm() < 1e-8 * matrix.norm()
        assert (matrix @ update).min() > -1e-9 * matrix.norm() ** 2


def test_without_regularization_upgrad_protects_a_tiny_row():
    matrix = torch.tensor([[1.0, 0], [-1e-9, 1e-9]]).double()
    assert_near(aggregation.UPGrad(reg_eps=0)(matrix), torch.tensor([0.25, 0.25]), 1e-8)


def test_upgrad_takes_a_gramian_that_rounding_made_indefinite():
    matrix = randn(20, 3).abs() - 0.3
    weights = aggregation.UPGrad().weights((matrix @ matrix.T).bfloat16())
    assert_near(weights.double() @ matrix, aggregation.UPGrad()(matrix), 0.1)


def programs(matrix, ridge):
    units = normalize(matrix)
    return units @ units.T + ridge * torch.eye(len(matrix))


def assert_optimal(matrix, linear, x):
    slope = x @ matrix + linear
    assert x.min() >= 0
    assert torch.minimum(x, slope).abs().max() < 1e-9 * max(1, x.max())


@pytest.mark.parametrize("ridge", [1e-2, 1e-6])
@pytest.mark.parametrize("m", [3, 16, 17, 70])
@pytest.mark.parametrize(
    "rows",
    [
        clustered,
        lambda m: randn(m, 4 * m),
        lambda m: randn(m, m // 2),
        lambda m: randn(m, 2).sign(),
    ],
    ids=["clustered", "wide", "tall", "repeated"],
)
def test_kkt_residuals(rows, m, ridge):
    matrix = programs(rows(m), ridge)
    assert_optimal(matrix, matrix, _quadratic.minimize_nonnegative(matrix, matrix))


def test_kkt_residuals_in_small_batches_and_without_block_pivoting(monkeypatch):
    monkeypatch.setattr(_quadratic, "_BATCH", 100)
    matrix, linear = programs(randn(20, 8), 1e-6), randn(9, 20)
    assert_optimal(matrix, linear, _quadratic._pivot(matrix, linear, linear < 0, rounds=0))


def test_a_solver_that_cannot_finish_stops_and_says_so(monkeypatch):
    monkeypatch.setattr(_quadratic, "_STEPS_PER_ROW", 0)
    matrix, linear = programs(randn(20, 8), 1e-6), randn(1, 20)
    with pytest.warns(RuntimeWarning, match="did not converge"):
        assert _quadratic._pivot(matrix, linear, linear < 0, rounds=0).min() >= 0
    with pytest.warns(RuntimeWarning, match="FairGrad did not converge"):
        assert aggregation.FairGrad(2, max_iters=1)(conflicting(5, 9)).isfinite().all()


@shapes
@pytest.mark.parametrize("spread", [0, 3])
def test_mgda_is_the_shortest_in_the_hull(shape, spread):
    matrix = conflicting(*shape) * (spread * randn(shape[0], 1)).exp()
    weights, norms = aggregation.MGDA().weights(matrix @ matrix.T), matrix.norm(dim=1)
    update = weights @ matrix
    assert weights.min() >= 0
    assert weights.sum() == pytest.approx(1)
    assert ((matrix @ update - update @ update) / norms).min() > -1e-9 * norms.min()


@shapes
@pytest.mark.parametrize("c", [0.01, 0.5, 1, 3])
def test_cagrad_closes_its_duality_gap(shape, c):
    matrix = conflicting(*shape)
    matrix[:, 0] = matrix[:, 0].abs() + 0.3  # so that some direction improves every row
    weights, mean = aggregation.CAGrad(c).weights(matrix @ matrix.T), matrix.mean(0)
    update, dual = weights @ matrix, weights - 1 / len(matrix)
    assert (update - mean).norm() == pytest.approx(c * mean.norm().item(), rel=1e-7)
    assert dual.min() >= 0
    combined = dual / dual.sum() @ matrix
    bound = combined @ mean + c * mean.norm() * combined.norm()
    assert (matrix @ update).min() == pytest.approx(bound.item(), rel=1e-6, abs=1e-8)


def test_cagrad_stays_near_the_mean_when_two_rows_are_opposite():
    matrix = torch.tensor([[1.0, 0], [-2, 0], [0, 9]])
    assert_near(aggregation.CAGrad(0.5)(matrix), torch.tensor([0, 3.0]), 1e-6)


@shapes
@pytest.mark.parametrize("alpha", [0.1, 1, 2, 50])
@pytest.mark.parametrize("spread", [0, 2])
def test_fairgrad_solves_its_equation(shape, alpha, spread):
    matrix = conflicting(*shape)
    matrix[:, 0] = matrix[:, 0].abs() + 0.3
    matrix *= (spread * randn(shape[0], 1)).exp()
    weights, norms = aggregation.FairGrad(alpha).weights(matrix @ matrix.T), matrix.norm(dim=1)
    residual = (matrix @ (weights @ matrix) - weights ** (-1 / alpha)) / norms
    assert residual.abs().max() < 1e-8 * (weights @ norms)


def test_nashmtl_ignores_the_rows_norms_and_clips():
    matrix = conflicting(4, 9)
    update = aggregation.NashMTL(4, max_norm=0)(matrix)
    assert update.norm() == pytest.approx(2)
    assert_near(update, (1 / (matrix @ update)) @ matrix, 1e-9)
    rescaled = matrix * torch.logspace(-9, 9, 4)[:, None]
    assert_near(aggregation.NashMTL(4, max_norm=0.5)(rescaled), update / 4, 1e-9)


def test_nashmtl_reuses_its_weights_unless_they_are_zero():
    aggregator = aggregation.NashMTL(2, max_norm=0, update_weights_every=3)
    seen = [aggregator.weights(torch.eye(2) * scale)[0].item() for scale in (0, 4, 16, 64, 1)]
    assert seen == pytest.approx([0, 1 / 2, 1 / 2, 1 / 8, 1 / 8])


def test_bargaining_skips_zero_rows_and_stops_at_a_stationary_point():
    aggregator = aggregation.FairGrad(1)
    assert_near(aggregator(torch.tensor([[0.0, 0], [3, 4]])), torch.tensor([0.6, 0.8]), 1e-6)
    assert not aggregator(torch.tensor([[1.0, 0], [-2, 0], [0, 1]])).any()


@pytest.mark.parametrize("spread", [0, 6])
def test_imtlg_and_config_have_equal_cosines(spread):
    matrix = conflicting(5, 9) * torch.logspace(-spread, spread, 5)[:, None]
    for aggregator in (aggregation.IMTLG(), aggregation.ConFIG()):
        cosines = normalize(matrix) @ normalize(aggregator(matrix), dim=0)
        assert_near(cosines, cosines[0].expand(5), 1e-9)
    assert aggregation.IMTLG().weights(matrix @ matrix.T).sum() == pytest.approx(1)


def test_alignedmtl_keeps_a_short_row():
    basis = torch.linalg.qr(randn(200, 3)).Q.T
    matrix = (basis * torch.tensor([[1], [1e-5], [30]])).float()
    assert_near(aggregation.AlignedMTL()(matrix), 1e-5 * basis.mean(0), 1e-5)


def test_rank_rtol_resolves_rows_that_are_almost_parallel():
    matrix = torch.tensor([[1, 0], [1, 1e-4]], dtype=torch.float64)
    left, singular, right = torch.linalg.svd(matrix)
    expected = singular[-1] * (left @ right).mean(0)
    assert_near(aggregation.AlignedMTL(rank_rtol=1e-12)(matrix), expected, 1e-6)


def test_pcgrad_of_two_rows():
    a, b = matrix = torch.tensor([[-4.0, 1, 1], [6, 1, 1]])
    expected = a + b - (a @ b) * (a / (a @ a) + b / (b @ b))
    assert_near(aggregation.PCGrad()(matrix), expected, 1e-6)


def test_gradvac_is_stable_on_rows_that_stay_parallel():
    aggregator = aggregation.GradVac()
    for _ in range(60):
        matrix = (randn(300) * torch.tensor([[1], [0.3]])).float()
        assert_near(aggregator(matrix), matrix.sum(0), 1e-5)


def test_graddrop_keeps_a_sign_in_proportion_to_its_share():
    update = aggregation.GradDrop()(torch.tensor([[1.0], [2], [-1]]).expand(3, 20_000))
    assert set(update.tolist()) == {3, -1}
    assert (update > 0).double().mean() == pytest.approx(0.75, abs=0.015)


def test_random_draws_new_convex_weights():
    first, second = (aggregation.Random().weights(torch.eye(5)) for _ in range(2))
    assert first.min() > 0
    assert first.sum() == pytest.approx(1)
    assert not torch.equal(first, second)


def test_clippedmean_needs_no_gramian():
    matrix = randn(200_000, 2)  # its Gramian would take 320 GB
    expected = (matrix / matrix.norm(dim=1, keepdim=True).clamp_min(1)).mean(0)
    assert_near(aggregation.ClippedMean(1)(matrix), expected, 1e-10)


@pytest.mark.parametrize(
    "aggregator", [aggregation.Krum(2, 3), aggregation.TrimmedMean(2)], ids=str
)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_robust_aggregators_discard_rows_up_to_their_budget(aggregator, bad, device, dtype):
    matrix = randn(7, 5).to(device, dtype)
    matrix[[0, 4]] = -1e6 if bad < 0 else 1e6
    expected = aggregator(matrix)
    assert expected.abs().max() < 5
    matrix[[0, 4]] = bad
    assert_near(aggregator(matrix), expected, 1e-6)
    matrix[2] = -torch.inf
    assert not aggregator(matrix).isfinite().any()

"""Agreement with TorchJD on well-scaled input."""

import pytest
import torch

from gradwright.jacobian import aggregation
from tests.jacobian.aggregation.cases import (
    assert_near,
    conflicting,
    every,
    make,
    must_converge,
    randn,
    seeded,
)

peer = pytest.importorskip("torchjd.aggregation")
pytestmark = [must_converge, pytest.mark.filterwarnings("ignore::UserWarning")]

# TorchJD's iterative solvers stop early, and its GradVac adds `eps` elsewhere.
TOLERANCES = {"CAGrad": 1e-3, "FairGrad": 1e-5, "NashMTL": 5e-3, "GradVac": 1e-6}


def like_torchjd(name, m):
    """With TorchJD's regularisation, where the default is another."""
    aggregator = make(name, m)
    if name in ("UPGrad", "DualProj"):
        aggregator.reg_eps = 1e-4
    return aggregator


@every(but={"CRMOGM", "ClippedMean", "MGDA", "MoDo", "SDMGrad"})
@pytest.mark.parametrize("shape", [(3, 5), (8, 32)])
def test_same_update(name, shape):
    matrix = conflicting(*shape) if name != "NashMTL" else randn(*shape)
    if name == "Krum" and len(matrix) == 3:
        matrix = randn(5, 5)  # with one neighbour each, the nearest two rows tie
    ours, theirs = like_torchjd(name, len(matrix)), make(name, len(matrix), peer)
    assert_near(seeded(ours, matrix), seeded(theirs, matrix), TOLERANCES.get(name, 1e-9))


@pytest.mark.parametrize("name", ["UPGrad", "DualProj", "IMTLG", "ConFIG", "AlignedMTL"])
@pytest.mark.parametrize("shape", [(9, 4), (40, 10), (40, 160)])
def test_same_update_for_many_or_dependent_rows(name, shape):
    matrix = conflicting(*shape)
    assert_near(like_torchjd(name, 0)(matrix), make(name, 0, peer)(matrix), 1e-8)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *(
            (name, {"pref_vector": torch.tensor([1, 0, 2, -0.5, 3, 1.0]).double()})
            for name in ("UPGrad", "DualProj", "ConFIG", "AlignedMTL")
        ),
        ("AlignedMTL", {"scale_mode": "median"}),
        ("AlignedMTL", {"scale_mode": "rmse"}),
        ("GradDrop", {"f": torch.square, "leak": torch.linspace(0, 1, 6).double()}),
        ("Krum", {"n_byzantine": 1, "n_selected": 3}),
        ("FairGrad", {"alpha": 0}),
        ("CAGrad", {"c": 0}),
    ],
)
def test_same_options(name, options):
    matrix = conflicting(6, 20)
    ours, theirs = (getattr(source, name)(**options) for source in (aggregation, peer))
    if name in ("UPGrad", "DualProj"):
        ours.reg_eps = 1e-4
    assert_near(seeded(ours, matrix), seeded(theirs, matrix), 1e-9)


def test_gradvac_keeps_the_same_targets():
    ours, theirs = aggregation.GradVac(0.3), peer.GradVac(0.3)
    for matrix in [conflicting(m, 9) for m in (5, 5, 5, 3, 3)]:
        assert_near(seeded(ours, matrix), seeded(theirs, matrix), 1e-6)


def test_mgda_is_at_least_as_short():
    for m in (2, 5, 20):
        matrix = conflicting(m, 30)
        assert aggregation.MGDA()(matrix).norm() <= peer.MGDA()(matrix).norm() * (1 + 1e-12)

"""What is slow or left out says so, once, in the user's terms."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gradwright import jacobian
from gradwright.jacobian.aggregation import Mean
from tests.jacobian.reference import Opaque, per_sample

pytestmark = pytest.mark.usefixtures("reader")


def warned(step, steps=3):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(steps):
            step()
    return [w for w in caught if w.filename == __file__]


def hooked(y):
    y.register_hook(lambda g: g / g.norm())
    return per_sample(y)


CLIFFS = {
    "BatchNorm.*GroupNorm": lambda y: per_sample(F.batch_norm(y, None, None, training=True)),
    "BatchNorm.*eval mode": lambda y: per_sample(
        Opaque.apply(F.batch_norm(y, None, None, training=True))
    ),
    "matmul.*contrastive": lambda y: F.cross_entropy(y @ y.T, torch.arange(12), reduction="none"),
    "compiled region.*jacobian.compile": torch.compile(
        lambda y: y.cumsum(0).sum(1), backend="aot_eager"
    ),
    "hook mixes.*Remove the hook": hooked,
    "same samples.*fewer": lambda y: [(y - k).square().mean() for k in range(12)],
}


@pytest.mark.parametrize("words", CLIFFS)
def test_a_cliff_is_named_once_with_its_remedy(words):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))

    def losses():
        return CLIFFS[words](model(torch.randn(12, 8)))

    (warning,) = warned(lambda: jacobian.aggregate_backward(losses(), Mean()))
    assert warning.category is jacobian.SlowJacobianWarning
    with pytest.warns(UserWarning, match=f"12 backward passes.*{words}"):
        warnings.warn(warning.message, stacklevel=1)
    assert jacobian.explain(losses())[0].reason in str(warning.message)


def test_each_cause_has_its_own_warning():
    layer, floor = nn.Linear(8, 8), nn.Parameter(torch.randn(8, 8))

    def step():
        y = F.batch_norm(layer(torch.randn(12, 8)), None, None, training=True)
        jacobian.gramian(per_sample(torch.cdist(y, floor)))

    first, second = sorted(str(w.message) for w in warned(step))
    assert "no fast rule for how cdist uses it" in first
    assert "BatchNorm" in second


@pytest.mark.parametrize(
    ("m", "width", "method"), [(4, 2, "auto"), (12, 99, "auto"), (12, 2, "loop")]
)
def test_few_objectives_a_small_share_and_the_loop_are_quiet(m, width, method):
    model = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Linear(8, width))
    assert not warned(lambda: jacobian.gramian(per_sample(model(torch.randn(m, 2))), method=method))


def test_a_small_share_is_named_if_its_passes_cross_a_deep_model():
    model = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Linear(4, 30))
    model += nn.Sequential(nn.Linear(30, 30), nn.Linear(30, 30))
    (warning,) = warned(lambda: jacobian.gramian(per_sample(model(torch.randn(12, 2)))))
    assert "Under 1% of the parameters take 12 backward passes" in str(warning.message)


def test_rows_that_are_pushed_through_layers_are_named():
    classes = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))

    def step():
        jacobian.gramian(per_sample(torch.randn(12, 5, 8) * classes(torch.randn(5, 8))))

    (warning,) = warned(step)
    assert "100% of the parameters take 12 backward passes" in str(warning.message)


@pytest.mark.parametrize(
    "taken", [lambda w: w[:2], torch.Tensor.double, lambda w: nn.utils.parameters_to_vector([w])]
)
def test_a_view_of_a_weight_taken_afterwards_is_refused_and_another_branch_is_zero(taken):
    layer = nn.Linear(3, 4)
    losses = per_sample(hidden := layer(torch.randn(6, 3)))
    with pytest.raises(ValueError, match="the objectives are not computed from"):
        jacobian.jac(losses, taken(layer.weight))
    assert not jacobian.jac(losses, hidden.sin())[0].any()

"""`aggregate_backward(at=features)`, against autograd on a model that is cut in two by hand."""

import pytest
import torch
from torch import nn

from gradwright import jacobian
from gradwright.jacobian import aggregate_backward, aggregation
from gradwright.jacobian.aggregation import Sum, UPGrad
from tests.jacobian.reference import as_matrix, assert_near, flat_grads, loop_rows

pytestmark = pytest.mark.usefixtures("in_float64")


def by_hand(features, heads, params, aggregator):
    cut = [feature.detach().requires_grad_() for feature in features]
    losses = torch.stack(list(heads(*cut)))
    vector = aggregator(as_matrix(loop_rows(losses, cut)))
    parts = vector.split([feature.numel() for feature in features])
    total = losses.sum() + sum(part @ f.flatten() for part, f in zip(parts, features, strict=True))
    found = torch.autograd.grad(total, params, retain_graph=True, materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in found])


def with_batch_norm(first, second, x):
    features = nn.functional.batch_norm(first(x), None, None, training=True).tanh()
    return [features], lambda f: list(second(f).square().mean(0))


def one_loss_for_each_sample(first, second, x):
    return [first(x).tanh()], lambda f: second(f).square().sum(1)


def one_feature_from_another(first, second, x):
    low = first(x).tanh()
    return [low, second(low).sin()], lambda a, b: (a * b.cos()).mean(0)


def tied_and_bypassed(first, second, x):
    low = first(x).tanh()
    return [second(low)], lambda f: (first(f.tanh()) + low).square().mean(0)


def one_output_of_several(first, second, x):
    ours, other = first(x).tanh().chunk(2)
    return [ours], lambda f: (second(f) * other).mean(0)


def a_parameter_and_an_unused_feature(first, second, x):
    return [first.bias, first(x) * 2], lambda bias, _: second(x * bias).square().mean(0)


def biases_that_are_added(first, second, x):
    return [(first.bias + second.bias).tanh()], lambda f: (x * f).sin().mean(0)


@pytest.mark.parametrize(
    "aggregator", [UPGrad(), aggregation.ClippedMean(0.1), aggregation.TrimmedMean(1)], ids=repr
)
@pytest.mark.parametrize(
    "build",
    [
        with_batch_norm,
        one_loss_for_each_sample,
        one_feature_from_another,
        tied_and_bypassed,
        one_output_of_several,
        a_parameter_and_an_unused_feature,
        biases_that_are_added,
    ],
)
@pytest.mark.filterwarnings("ignore:The losses are not computed from")
def test_the_trunk_gets_the_aggregate_and_the_heads_the_sum(build, aggregator):
    model, x = nn.ModuleList(nn.Linear(4, 4) for _ in range(2)), torch.randn(12, 4)
    expected = by_hand(*build(*model, x), list(model.parameters()), aggregator)
    for _ in range(2):
        features, heads = build(*model, x)
        aggregate_backward(heads(*features), aggregator, at=features, inputs=model)
    assert_near(flat_grads(model.parameters()), 2 * expected, 1e-9)


@pytest.mark.parametrize("build", [with_batch_norm, one_feature_from_another, tied_and_bypassed])
def test_a_hook_on_the_features_acts_once(build):
    model = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
    features, heads = build(*model, torch.randn(12, 4))
    features[0].register_hook(lambda gradient: -3 * gradient)
    features[0].retain_grad()
    losses = heads(*features)
    expected = as_matrix(loop_rows(losses, list(model.parameters()))).sum(0)
    features[0].grad = None
    aggregate_backward(losses, Sum(), at=features)
    assert_near(flat_grads(model.parameters()), expected)
    assert features[0].grad is None


def test_the_trunk_is_passed_once_with_named_and_scaled_losses():
    trunk, head, passes = nn.Linear(4, 4), nn.Linear(4, 20), []
    low = trunk(torch.randn(6, 4))
    features, params = low.tanh(), [*trunk.parameters(), *head.parameters()]
    clipped = aggregation.ClippedMean(0.1)
    expected = by_hand([features], lambda f: head(f).square().mean(0), params, clipped)
    low.register_hook(passes.append)
    losses = {f"task {k}": 8 * loss for k, loss in enumerate(head(features).square().mean(0))}
    weights = aggregate_backward(losses | {"off": None}, clipped, at=features, loss_scale=8)
    assert_near(flat_grads(params), 8 * expected)
    assert (len(passes), len(weights)) == (1, 21)


def test_features_that_the_losses_do_not_use_are_refused():
    trunk = nn.Linear(4, 4)
    features = trunk(torch.randn(6, 4))
    with pytest.raises(ValueError, match="must be computed from `at`"):
        aggregate_backward(features.sum(0), Sum(), at=features[:3])
    assert trunk.weight.grad is None


def test_explain_names_at_for_tasks_that_share_samples():
    trunk = nn.Linear(4, 4)
    features = trunk(torch.randn(6, 4)).tanh()
    losses = [nn.Linear(4, 1)(features).square().mean() for _ in range(20)]
    assert "at=features" in jacobian.explain(losses, trunk)[0].reason


def test_one_of_several_features_that_was_sliced_afterwards_is_refused():
    first, second = (nn.Linear(4, 4)(torch.randn(5, 4)) for _ in range(2))
    with pytest.raises(ValueError, match=r"`at\[1\]` is a slice"):
        aggregate_backward((first * second).sum(0), UPGrad(), at=[first, second[:, :2]])

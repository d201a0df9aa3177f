"""`weighted_loss`, alone and inside the trainers that people use."""

import copy

import pytest
import torch
from torch import nn

from gradwright.jacobian import aggregation, weighted_loss
from gradwright.jacobian.aggregation import Mean, UPGrad
from tests.jacobian import trainers
from tests.jacobian.api.test_training import (
    batch,
    exact_jacobian,
    kinds,
    losses_of,
    network,
    values,
)
from tests.jacobian.reference import assert_near, flat_grads


@kinds
def test_its_gradient_is_the_update_and_it_writes_nothing(device, per):
    model, (x, y), seen = network().to(device), batch(device), []
    losses, matrix = losses_of(model, x, y, per), exact_jacobian(model, x, y, per)
    total = weighted_loss(losses, UPGrad(), report=seen.append)
    assert all(param.grad is None for param in model.parameters())
    torch.testing.assert_close(total, seen[0].weights @ losses)
    total.backward()
    assert_near(flat_grads(model.parameters()), UPGrad()(matrix), 1e-5)


def test_the_weights_come_from_the_inputs_and_serve_all_parameters():
    model, (x, y) = network(), batch()
    matrix = exact_jacobian(model, x, y)
    weighted_loss(losses_of(model, x, y), UPGrad(), inputs=model[0]).backward()
    weights = UPGrad().weights(matrix[:, :80] @ matrix[:, :80].T)
    assert_near(flat_grads(model.parameters()), weights @ matrix, 1e-5)


def test_a_loss_scale_keeps_float16_gradients_from_underflowing():
    model, (x, y), seen = network(), batch(), []
    matrix = 2**-22 * exact_jacobian(model, x, y)
    with torch.autocast("cpu", torch.float16):
        losses = 2**-22 * losses_of(model, x, y)
    total = weighted_loss(losses, Mean(), loss_scale=2**24, report=seen.append)
    assert_near(seen[0].gramian, matrix @ matrix.T, 2**-7)
    torch.testing.assert_close(total, losses.mean(), atol=0, rtol=1e-6)


def test_a_gradient_that_overflows_gives_a_loss_that_is_not_finite():
    w = nn.Parameter(torch.zeros(2))
    assert weighted_loss(w.sqrt(), UPGrad()).isnan()


def test_a_discarded_row_that_would_poison_the_gradient_is_refused():
    param = nn.Parameter(torch.arange(5.0))
    losses = [entry.sqrt() for entry in param]  # The first has an infinite slope.
    with pytest.raises(RuntimeError, match="discarded an objective"):
        weighted_loss(losses, aggregation.Krum(1))


def test_an_aggregator_without_weights_is_refused():
    with pytest.raises(TypeError, match="Use `aggregate_backward`"):
        weighted_loss(losses_of(network(), *batch()), aggregation.TrimmedMean(1))


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "tolerance"), [("no", 1e-5), ("bf16", 2**-4)])
@pytest.mark.parametrize("fit", trainers.RECIPES)
def test_a_trainer_with_accumulation(fit, precision, tolerance, tmp_path):
    model, data = trainers.Regression(), trainers.samples()

    def moved(reduce):
        fit(trained := copy.deepcopy(model), data, reduce, precision, tmp_path)
        assert trained.dtypes == {torch.float32 if precision == "no" else torch.bfloat16}
        return values(trained) - values(model)

    stock = moved(lambda losses: sum(losses.values()) / len(losses))
    assert_near(moved(lambda losses: weighted_loss(losses, Mean())), stock, 1e-5)
    expected = trainers.movement_by_hand(model, data, UPGrad(), ranks=1)
    assert_near(moved(lambda losses: weighted_loss(losses, UPGrad())), expected, tolerance)
    assert (stock - expected).abs().max() > 2 * tolerance * expected.abs().max()


@pytest.mark.slow
def test_lightning_with_a_gradient_scaler(tmp_path):
    model, data = trainers.Regression(), trainers.samples()
    start, expected = values(model), trainers.movement_by_hand(model, data, UPGrad(), ranks=1)
    trainers.lightning(
        model,
        data,
        lambda losses: weighted_loss(losses, UPGrad(), loss_scale=256),
        "fp16",
        tmp_path,
    )
    assert model.dtypes == {torch.float16}
    assert_near(values(model) - start, expected, 2**-7)

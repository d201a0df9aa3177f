"""Objectives that go by name, and that may be absent from a step."""

import copy
import io

import pytest
import torch
from torch import nn

from gradwright import jacobian
from gradwright.jacobian import (
    aggregate_backward,
    aggregation,
    jac_to_grad,
    mtl_backward,
    scalarization,
)
from gradwright.jacobian.aggregation import Constant, GradVac, Mean, NashMTL, UPGrad
from tests.jacobian.reference import as_matrix, assert_near, flat_grads, loop_rows

pytestmark = pytest.mark.usefixtures("in_float64")


class Tasks(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(4, 6), nn.Tanh())
        self.heads = nn.ModuleDict({name: nn.Linear(6, 1) for name in "abc"})

    def forward(self, x, present="abc"):
        features = self.trunk(x)
        return features, {
            name: (head(features) - x[:, :1]).square().mean() if name in present else None
            for name, head in self.heads.items()
        }


def matrix_of(losses, module):
    present = [loss for loss in losses.values() if loss is not None]
    return as_matrix(loop_rows(present, list(module.parameters())))


def by_aggregate_backward(model, features, losses, aggregator, **options):
    return aggregate_backward(losses, aggregator, inputs=model.trunk, **options)


def by_backward(model, features, losses, aggregator, **options):
    jacobian.backward(losses, inputs=dict(model.trunk.named_parameters()))
    return jac_to_grad(model.trunk, aggregator, **options)


def by_mtl_backward(model, features, losses, aggregator, **options):
    mtl_backward(losses, features)
    return jac_to_grad(model.parameters(), aggregator, **options)


def by_weighted_loss(model, features, losses, aggregator, **options):
    jacobian.weighted_loss(losses, aggregator, inputs=model.trunk, **options).backward()


ways = pytest.mark.parametrize(
    "way", [by_aggregate_backward, by_backward, by_mtl_backward, by_weighted_loss]
)


@ways
@pytest.mark.parametrize(
    ("named", "plain"),
    [
        (aggregation.MGDA(), aggregation.MGDA()),
        (Mean(), Mean()),
        (NashMTL(3), NashMTL(2)),
        (UPGrad({"c": 3, "b": 2, "a": 1}), UPGrad([1, 3])),
        (aggregation.ConFIG([1, 2, 3]), aggregation.ConFIG([1, 3])),
        (Constant({"a": 1, "c": -3}), Constant([1, -3])),
    ],
    ids=lambda aggregator: type(aggregator).__name__,
)
def test_an_absent_objective_is_as_if_it_did_not_exist(way, named, plain):
    model, seen = Tasks(), []
    features, losses = model(torch.randn(5, 4), "ac")
    matrix = matrix_of(losses, model.trunk)
    weights = way(model, features, losses, copy.deepcopy(named), report=seen.append)
    assert_near(flat_grads(model.trunk.parameters()), plain(matrix), 1e-9)
    assert model.heads["b"].weight.grad is None
    assert seen[0].names == ("a", "c")
    assert_near(seen[0].gramian, matrix @ matrix.T)
    if way is not by_weighted_loss:
        assert list(weights) == ["a", "b", "c"]
        assert [weights[name] for name in "acb"] == [*seen[0].weights, 0]


def test_a_column_aggregators_option_goes_by_name():
    model = Tasks()
    _, losses = model(torch.randn(5, 4), "bc")
    expected = matrix_of(losses, model).sum(0)
    leaky = aggregation.GradDrop(leak={"a": 0, "b": 1, "c": 1})
    assert aggregate_backward(losses, leaky, inputs=model) is None
    assert_near(flat_grads(model.parameters()), expected)


def weights_for(aggregator, rows):
    w = nn.Parameter(torch.zeros(3))
    losses = {name: None if row is None else w @ row for name, row in rows.items()}
    return aggregate_backward(losses, aggregator)


def reloaded(aggregator, fresh):
    torch.save(aggregator.state_dict(), file := io.BytesIO())
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return fresh


def test_gradvac_keeps_each_pairs_target_through_absence_reordering_and_saving():
    named, oracles = GradVac(), {"ab": GradVac(), "bc": GradVac()}
    for pair in ["ab", "bc", "ba", "bc", "cb", "ab"]:
        rows, key = dict(zip(pair, torch.randn(2, 3), strict=True)), "".join(sorted(pair))
        matrix = torch.stack([rows[name] for name in key])
        weights = weights_for(named, rows | {"z": None})
        expected = oracles[key].weights(matrix @ matrix.T)
        assert_near(torch.stack([weights[name] for name in key]), expected)
        named = reloaded(named, GradVac())


def test_state_stored_without_names_takes_those_of_the_first_dict():
    old, (a, _, c) = GradVac(), (matrix := torch.randn(3, 3))
    old(matrix)
    targets, pair = old.get_extra_state(), GradVac()
    pair.set_extra_state(targets[::2, ::2])
    named = reloaded(old, GradVac())
    weights = weights_for(named, {"a": a, "b": None, "c": c})
    assert_near(
        torch.stack([weights["a"], weights["c"]]), pair.weights(matrix[::2] @ matrix[::2].T)
    )
    assert torch.equal(named.get_extra_state()[1], targets[1])


def test_nash_reuses_weights_by_name_and_solves_for_a_newcomer():
    nash, (a, b, c) = NashMTL(3, max_norm=0, update_weights_every=10), torch.eye(3)
    weights = weights_for(nash, {"a": 2 * a, "b": 4 * b, "c": None})
    assert {k: w.item() for k, w in weights.items()} == pytest.approx({"a": 0.5, "b": 0.25, "c": 0})
    nash = reloaded(nash, NashMTL(3, max_norm=0, update_weights_every=10))
    assert weights_for(nash, {"b": b, "a": None})["b"].item() == pytest.approx(0.25)
    assert weights_for(nash, {"b": b, "c": 5 * c})["c"].item() == pytest.approx(0.2)


@pytest.mark.parametrize("multitask", [False, True])
def test_jacobians_accumulate_name_to_name(multitask):
    model, totals = Tasks(), dict.fromkeys("abc", 0)
    for present in ["c", "", "ca", "a"]:
        features, losses = model(torch.randn(5, 4), present)
        for name in present:
            totals[name] += matrix_of({name: losses[name]}, model)[0]
        losses = dict(reversed(losses.items())) if present == "ca" else losses
        mtl_backward(losses, features) if multitask else jacobian.backward(losses)
    matrix = torch.stack([totals["a"], totals["c"]])
    weights = jac_to_grad(model, UPGrad({"a": 1, "c": 2}))
    width = 30 if multitask else matrix.shape[1]
    expected = torch.cat([UPGrad([1, 2])(matrix[:, :width]), matrix[:, width:].sum(0)])
    assert (weights["b"], model.heads["b"].weight.grad) == (0, None)
    for param in model.heads["b"].parameters():
        param.grad = torch.zeros_like(param)
    assert_near(flat_grads(model.parameters()), expected, 1e-9)
    assert not any(hasattr(param, "jac") for param in model.parameters())


def test_heads_and_cotangents_go_by_name():
    model = Tasks()
    features, losses = model(torch.randn(5, 4), "bc")
    expected = torch.tensor([2.0, 3.0]) @ matrix_of(losses, model.heads["c"])
    scales = {"c": torch.tensor(3.0), "b": torch.tensor(2.0)}
    mtl_backward(losses, features, tasks_params=model.heads, grad_tensors=scales)
    assert_near(flat_grads(model.heads["c"].parameters()), expected)
    assert model.heads["a"].weight.grad is None


def test_named_and_unnamed_rows_do_not_mix_until_the_jacs_are_cleared():
    model, x = Tasks(), torch.randn(5, 4)
    jacobian.backward(model(x)[1])
    with pytest.raises(RuntimeError, match="clear_jacs"):
        jacobian.backward(list(model(x)[1].values()))
    for _ in range(2):
        jacobian.clear_jacs(model)
    jacobian.backward(list(model(x)[1].values()))
    assert jac_to_grad(model, Mean()).shape == (3,)


@pytest.mark.parametrize(
    ("change", "aggregator", "error", "message"),
    [
        ({"b": torch.tensor(0.0)}, Mean(), RuntimeError, r"`losses\['b'\]`.*Pass None"),
        ({"b": 0.0}, Mean(), TypeError, r"`losses\['b'\]` must be a tensor"),
        ({"b": torch.ones(2, requires_grad=True)}, Mean(), ValueError, "one number"),
        ({1: None}, Mean(), ValueError, "strings"),
        ({}, UPGrad({"a": 1, "c": 1}), ValueError, "an entry for the objective 'b'"),
        ({}, UPGrad([1, 1]), ValueError, "dict by name"),
        (dict.fromkeys("abc"), UPGrad(), ValueError, "at least one objective"),
    ],
)
def test_bad_names_are_refused(change, aggregator, error, message):
    model = Tasks()
    with pytest.raises(error, match=message):
        aggregate_backward(model(torch.randn(5, 4))[1] | change, aggregator)
    assert aggregator.row_names is None
    assert all(param.grad is None for param in model.parameters())


def test_an_option_by_name_needs_named_objectives():
    with pytest.raises(ValueError, match="Pass the losses as a dict"):
        UPGrad({"a": 1, "b": 2})(torch.randn(2, 3))


@pytest.mark.parametrize("aggregator", [Mean(), aggregation.ClippedMean(1)], ids=repr)
def test_an_empty_batch_is_a_zero_step(aggregator):
    model, seen = Tasks().trunk, []

    def empty():
        return model(torch.randn(0, 4)).sum(1)

    for step in (
        lambda: aggregate_backward(empty(), aggregator, report=seen.append),
        lambda: aggregate_backward([], aggregator, inputs=model),
        lambda: jacobian.weighted_loss(empty(), aggregator).backward(),
        lambda: jacobian.weighted_loss({"a": None}, aggregator, inputs=model).backward(),
        lambda: (jacobian.backward(empty()), jac_to_grad(model, aggregator)),
    ):
        model.zero_grad()
        step()
        assert not flat_grads(model.parameters()).any()
    assert seen[0].norms.shape == (0,)
    assert aggregate_backward({"a": None}, aggregator) == {"a": 0}


def test_slips_are_met_with_the_remedy():
    model = Tasks()
    features, losses = model(torch.randn(5, 4))
    gramian, matrix = jacobian.gramian(list(losses.values()), model), matrix_of(losses, model)
    assert_near(gramian, matrix @ matrix.T)
    crossed = jacobian.linearize(losses).gramian(jacobian.linearize(losses))
    for square in (gramian, crossed, jacobian.gramian(losses, create_graph=True)):
        with pytest.raises(ValueError, match=r"aggregator\.weights\(gramian\)"):
            UPGrad()(square)
    with pytest.raises(ValueError, match="pass them as `at`"):
        aggregate_backward(losses, UPGrad(), inputs=[features])
    with pytest.raises(TypeError, match="is a module"):
        jacobian.gramian(model, features)
    for name in aggregation.__all__:
        with pytest.raises(TypeError, match=r"^[A-Z]"):
            getattr(aggregation, name)(unheard_of=1)


@pytest.mark.parametrize("way", ["aggregate_backward", "backward"])
def test_excess_mtl_never_takes_one_parameters_columns_for_anothers(way):
    model, x = Tasks(), torch.randn(5, 4)

    def step(aggregator, present, inputs):
        losses = model(x, present)[1]
        if way == "aggregate_backward":
            return aggregate_backward(losses, aggregator, inputs=inputs)
        jacobian.clear_jacs(model)
        jacobian.backward(losses, inputs=inputs)
        return jac_to_grad(model, aggregator)

    aggregator = aggregation.ExcessMTL()
    step(aggregator, "ab", None)
    with pytest.raises(ValueError, match="same parameters in the same order"):
        step(aggregator, "ac", None)  # as many columns as before
    (resumed := aggregation.ExcessMTL()).load_state_dict(aggregator.state_dict())
    with pytest.raises(ValueError, match="columns have become"):
        step(resumed, "abc", None)
    aggregator.reset()
    for present in ("ab", "ac", "abc"):
        step(aggregator, present, model)
    assert aggregator.state_dict()["_extra_state"]["objectives"][:, 2].tolist() == [3, 2, 2]

    features, losses = model(x)
    with pytest.raises(TypeError, match="new samples"):
        aggregate_backward(losses, aggregator, at=features)


@pytest.mark.parametrize("make", [lambda: Constant([1, 2, 3]), aggregation.PCD])
def test_what_goes_by_position_does_not_pass_to_another_name(make):
    model, x, aggregator = Tasks(), torch.randn(5, 4), make()
    for present in ("abc", "ac"):
        aggregate_backward(model(x, present)[1], aggregator)
    model.zero_grad()
    with pytest.raises(ValueError, match="goes by position"):
        aggregate_backward(dict(reversed(model(x)[1].items())), aggregator)
    assert all(param.grad is None for param in model.parameters())


def test_inputs_may_be_several_modules_and_a_dict_may_be_empty():
    model = Tasks()
    losses, parts = model(torch.randn(5, 4))[1], nn.ModuleList([model.trunk, model.heads["b"]])
    expected = UPGrad()(matrix_of(losses, parts))
    aggregate_backward(losses, UPGrad(), inputs=list(parts))
    assert aggregate_backward({}, Mean(), inputs=parts) == {}
    assert_near(flat_grads(parts.parameters()), expected)
    assert model.heads["a"].weight.grad is None


def test_a_scalariser_is_not_taken_for_the_aggregator_of_its_name():
    with pytest.raises(TypeError, match="is the scalariser"):
        aggregate_backward(Tasks()(torch.randn(5, 4))[1], scalarization.Mean())

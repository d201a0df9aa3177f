"""One program, run with TorchJD and with `compat`, gives the same numbers."""

import copy
import importlib
import inspect
import pickle

import pytest
import torch
from torch import nn

from gradwright.jacobian import aggregate_backward, compat
from gradwright.jacobian.aggregation import UPGrad
from gradwright.jacobian.aggregation._apply import Needs, needs

torchjd = pytest.importorskip("torchjd")
PARTS = ["aggregation", "autogram", "autojac", "linalg", "scalarization"]
for part in PARTS:
    importlib.import_module(f"torchjd.{part}")

ARGUMENTS = {
    "CAGrad": (0.5,),
    "Constant": (torch.tensor([1.0, 2, 3, 4]),),
    "FairGrad": (2.0,),
    "Krum": (0, 3),
    "MGDA": (1e-9, 2000),
    "NashMTL": (4,),
    "TrimmedMean": (1,),
}
BASES = {"Aggregator", "GramianWeightedAggregator", "WeightedAggregator", "Weighting"}
METHODS = sorted(set(torchjd.aggregation.__all__) - BASES - {"CRMOGMWeighting"})


def assert_same(program, tolerance=1e-4):
    results = []
    for library in (compat, torchjd):
        torch.manual_seed(0)
        results.append(program(library))
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


def network():
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 5), nn.Tanh(), nn.Linear(5, 2))


@pytest.mark.parametrize("part", PARTS)
def test_every_public_name_is_there(part):
    assert set(getattr(torchjd, part).__all__) == set(getattr(compat, part).__all__)


@pytest.mark.parametrize("name", METHODS)
def test_every_method(name):
    arguments = ARGUMENTS.get(name.removesuffix("Weighting"), ())
    ours, theirs = (getattr(each.aggregation, name)(*arguments) for each in (compat, torchjd))
    assert isinstance(ours, compat.Stateful) == isinstance(theirs, torchjd.Stateful)
    for option in set(inspect.signature(type(theirs)).parameters) - {"weights"}:
        assert hasattr(ours, option) or not hasattr(theirs, option), option
    matrix = torch.randn(4, 30)
    argument = matrix @ matrix.T if name.endswith("Weighting") else matrix
    result, expected = pickle.loads(pickle.dumps(copy.deepcopy(ours)))(argument), theirs(argument)
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    if not name.startswith(("Random", "GradDrop", "GradVac", "PCGrad", "NashMTL")):
        assert (result - expected).norm() <= 1e-2 * expected.norm()


@pytest.mark.parametrize("batch_dim", [0, None])
def test_an_engine_on_a_part_of_the_model(batch_dim):
    def program(library):
        model = network()
        engine = library.autogram.Engine(model[2], model[4], batch_dim=batch_dim)
        losses = model(torch.randn(5, 6)).square()
        gramian = engine.compute_gramian(losses)
        losses.backward(library.aggregation.UPGradWeighting()(gramian).view_as(losses))
        return gramian, [param.grad for param in model.parameters()]

    assert_same(program)


@pytest.mark.parametrize("place", ["", "weighting", "gramian_weighting"])
def test_hooks_see_and_change_what_they_do_in_torchjd(place):
    def program(library):
        model, aggregator, seen = network(), library.aggregation.UPGrad(), []

        def hook(module, inputs, output):
            seen.append((inputs[0].clone(), output))
            return 2 * output

        aggregator.get_submodule(place).register_forward_hook(hook)
        features = model[:4](torch.randn(5, 6))
        losses = [nn.Linear(5, 1)(features).square().mean() for _ in range(3)]
        library.autojac.mtl_backward(losses, features=features)
        weights = library.autojac.jac_to_grad(model[:4].parameters(), aggregator)
        assert len(seen) == 1
        return seen, weights, [param.grad for param in model[:4].parameters()]

    assert_same(program)


def test_weightings_can_be_written_wrapped_and_tuned():
    def program(library):
        parts = library.aggregation

        class Inverse(parts.Weighting):
            def forward(self, gramian):
                return torch.eye(len(gramian)) @ gramian.diagonal().rsqrt()

        class Lazy(library.linalg.DualConeProjector):
            def __call__(self, U, G):
                return U + 1

        smooth = parts.GramianWeightedAggregator(parts.CRMOGMWeighting(Inverse()))
        smooth.gramian_weighting.alpha = 0.25
        tuned, projector = parts.UPGrad(), library.linalg.QuadprogProjector(reg_eps=0.1)
        tuned.pref_vector, tuned.projector = torch.arange(4.0), projector
        gramian_based = [smooth, smooth, tuned, parts.UPGrad(None, Lazy())]
        gramian_based.append(parts.DualProj(projector=Lazy()))
        mean = parts.WeightedAggregator(parts.CRMOGMWeighting(parts.MeanWeighting()))
        constant = parts.Constant(torch.ones(4))
        constant.weighting.weights = torch.arange(4.0)
        x, found = nn.Parameter(torch.zeros(3)), [projector(torch.eye(4), torch.randn(4, 3).cov())]
        for aggregator in [*gramian_based, mean, constant, parts.ExcessMTL()]:
            library.autojac.backward(torch.randn(4, 3) @ x)
            options = {"optimize_gramian_computation": aggregator in gramian_based}
            found += [library.autojac.jac_to_grad([x], aggregator, **options), x.grad.clone()]
        return found

    assert_same(program)


def test_an_adapter_without_hooks_needs_only_the_gramian():
    aggregator, x = compat.aggregation.UPGrad({"a": 1, "b": 3}), nn.Parameter(torch.ones(2))
    assert needs(aggregator) is Needs.GRAMIAN
    aggregate_backward({"b": x[1], "a": x[0]}, aggregator)
    assert x.grad.tolist() == [1, 3]
    with pytest.raises(ValueError, match="`pref_vector` must be"):
        aggregator.pref_vector = torch.ones(2, 2)


@pytest.mark.parametrize("half", [False, True])
def test_tasks_with_a_scaler_and_an_aggregator_for_each_layer(half):
    def program(library):
        model, scaler = network(), torch.amp.GradScaler("cpu", init_scale=256, enabled=half)
        heads = nn.ModuleList(nn.Linear(2, 1) for _ in range(2))
        optimizer = torch.optim.SGD([*model.parameters(), *heads.parameters()], lr=0.1)
        aggregators = {layer: library.aggregation.GradVac() for layer in model[::2]}
        for batch in torch.randn(3, 5, 6):
            with torch.autocast("cpu", torch.float16, enabled=half):
                features = model(batch)
                losses = [nn.functional.mse_loss(head(features), batch[:, :1]) for head in heads]
            library.autojac.mtl_backward(scaler.scale(losses), features=features)
            for layer, aggregator in aggregators.items():
                library.autojac.jac_to_grad(layer.parameters(), aggregator)
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        return optimizer.param_groups[0]["params"]

    assert_same(program, 1e-3 if half else 1e-5)


def test_a_recurrent_network_with_a_loss_for_each_step():
    def program(library):
        model = nn.RNN(3, 4, num_layers=2)
        losses = model(torch.randn(5, 2, 3))[0].square().mean((1, 2))
        library.autojac.backward(losses, parallel_chunk_size=1)
        library.autojac.jac_to_grad(model.parameters(), library.aggregation.UPGrad())
        return [param.grad for param in model.parameters()]

    assert_same(program)


@pytest.mark.slow
def test_manual_optimisation_in_lightning():
    lightning = pytest.importorskip("lightning")

    def program(library):
        class Tasks(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.trunk, self.automatic_optimization = network(), False

            def training_step(self, batch):
                features = self.trunk(batch)
                losses = [(features - target).square().mean() for target in (-1, 1)]
                library.autojac.mtl_backward(losses, features=features)
                library.autojac.jac_to_grad(self.trunk.parameters(), library.aggregation.UPGrad())
                self.optimizers().step(), self.optimizers().zero_grad()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)

        options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, **options)
        trainer.fit(model := Tasks(), torch.utils.data.DataLoader(torch.randn(8, 6), 4))
        return [*model.parameters()]

    assert_same(program)


def test_a_wrong_argument_names_no_private_class():
    module = importlib.import_module("gradwright.jacobian.compat.aggregation")
    for name in module.__all__:
        with pytest.raises(TypeError, match=r"^[A-Z]"):
            getattr(module, name)(unheard_of=1)


@pytest.mark.parametrize(
    ("name", "option"),
    [
        *[("MGDA", "epsilon"), ("MGDAWeighting", "max_iters"), ("GradVac", "eps")],
        *[("SDMGradWeighting", "momentum"), ("QuadprogProjector", "norm_eps")],
        ("QuadprogProjector", "reg_eps"),
    ],
)
@pytest.mark.parametrize("value", [-1, 0, 1])
def test_an_option_takes_the_values_that_it_takes_in_torchjd(name, option, value):
    def is_refused(package):
        part = "linalg" if name.endswith("Projector") else "aggregation"
        method = getattr(pytest.importorskip(f"{package}.{part}"), name)()
        try:
            setattr(method, option, value)
        except ValueError:
            return True
        return False

    assert is_refused("gradwright.jacobian.compat") == is_refused("torchjd")


def test_the_default_projector_can_be_changed_and_brought_back():
    matrix, method = torch.tensor([[-4.0, 1, 1], [6, 1, 1]]), compat.aggregation.UPGrad()
    before = method(matrix)
    method.projector.reg_eps = 1.0
    torch.testing.assert_close(method(matrix), UPGrad(reg_eps=1.0)(matrix))
    method.projector = None
    torch.testing.assert_close(method(matrix), before)


@pytest.mark.parametrize(
    "base",
    [compat.aggregation.Aggregator, compat.aggregation.Weighting, compat.scalarization.Scalarizer],
)
def test_a_subclass_needs_a_forward(base):
    with pytest.raises(TypeError, match="forward"):
        type("Unfinished", (base,), {})()

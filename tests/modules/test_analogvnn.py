"""AnalogVNN's own layers give the same results with our class in place of its own."""

import importlib
import sys
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import gradwright.modules

pytest.importorskip("analogvnn")

LAYERS = {
    "Linear.Linear": (4, 4),
    "activation.BinaryStep.BinaryStep": (),
    "activation.ELU.ELU": (),
    "activation.Gaussian.GeLU": (),
    "activation.Identity.Identity": (),
    "activation.ReLU.LeakyReLU": (),
    "activation.SiLU.SiLU": (),
    "activation.Sigmoid.Sigmoid": (),
    "activation.Tanh.Tanh": (),
    "normalize.Clamp.Clamp": (),
    "normalize.LPNorm.L2Norm": (),
    "precision.ReducePrecision.ReducePrecision": (4,),
    "precision.StochasticReducePrecision.StochasticReducePrecision": (4,),
    "noise.GaussianNoise.GaussianNoise": (0.1, None, 4),
}
CONTAINER = "module.FullSequential.FullSequential"


def load(path):
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(f"analogvnn.{module}"), name)


@pytest.fixture(scope="module")
def swapped():
    """AnalogVNN's layer classes, imported afresh on top of our backward classes."""
    for path in (*LAYERS, CONTAINER):
        load(f"nn.{path}")  # so that nothing else is first imported inside the patch
    with mock.patch.dict(sys.modules):
        for name in [name for name in sys.modules if name.startswith("analogvnn")]:
            del sys.modules[name]
        for name in ("Module", "Identity", "Function", "UsingForward"):
            sys.modules[f"analogvnn.backward.Backward{name}"] = gradwright.modules
        return {path: load(f"nn.{path}") for path in (*LAYERS, CONTAINER)}


def step(kind, arguments, analog_weights=False):
    torch.manual_seed(0)
    layer = kind(*arguments)
    layer.use_autograd_graph = True
    if analog_weights:
        parameter = load("parameter.PseudoParameter.PseudoParameter")
        parameter.parametrize_module(layer, lambda weight: (4 * weight).round() / 4)
    results = []
    for _ in range(3):
        x = torch.randn(3, 4, requires_grad=True)
        y = layer(x)
        y.backward(torch.randn_like(y))
        results += [y, x.grad]
    return results + [p.grad for p in layer.parameters()]


@pytest.mark.parametrize("path", LAYERS)
def test_same_outputs_and_gradients(path, swapped):
    rule = swapped[path](*LAYERS[path]).backward_function
    assert isinstance(rule, gradwright.modules.BackwardModule)
    assert_close(step(swapped[path], LAYERS[path]), step(load(f"nn.{path}"), LAYERS[path]))


def test_pseudo_parameters(swapped):
    ours, theirs = swapped["Linear.Linear"], load("nn.Linear.Linear")
    assert_close(step(ours, (4, 4), True), step(theirs, (4, 4), True))


@pytest.mark.parametrize("autograd", [True, False], ids=["autograd graph", "backward graph"])
def test_full_sequential_trains_alike(swapped, autograd):
    paths = ["Linear.Linear", "normalize.Clamp.Clamp", "precision.ReducePrecision.ReducePrecision"]
    paths += ["activation.Gaussian.GeLU", "Linear.Linear"]

    def train(find, autograd):
        torch.manual_seed(0)
        model = find(CONTAINER)()
        model.add_sequence(*[find(path)(*LAYERS[path]) for path in paths])
        model.use_autograd_graph, model.loss_function = autograd, torch.nn.MSELoss()
        model.compile(device=torch.device("cpu"))
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
        for _ in range(3):
            optimizer.zero_grad()
            losses.append(model.loss(model(torch.randn(3, 4)), torch.ones(3, 4))[0])
            model.backward()
            assert all(p.grad.any() for p in model.parameters() if p.requires_grad)
            optimizer.step()
        return losses, list(model.parameters())

    # With its autograd graph, AnalogVNN's own `Model.backward` calls itself without end.
    assert_close(train(swapped.get, autograd), train(lambda path: load(f"nn.{path}"), False))

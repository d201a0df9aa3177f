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


def load(path):
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(f"analogvnn.{module}"), name)


@pytest.fixture(scope="module")
def swapped():
    """AnalogVNN's layer classes, imported afresh on top of our `BackwardModule`."""
    for path in LAYERS:
        load(f"nn.{path}")  # so that nothing else is first imported inside the patch
    with mock.patch.dict(sys.modules):
        for name in [name for name in sys.modules if name.startswith("analogvnn")]:
            del sys.modules[name]
        sys.modules["analogvnn.backward.BackwardModule"] = gradwright.modules
        return {path: load(f"nn.{path}") for path in LAYERS}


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

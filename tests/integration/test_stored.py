"""What a release stored opens in every later one, and behaves as it did.

Add a release's file with `python -m tests.integration.test_stored VERSION`. Never rewrite one.
"""

import copy
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from gradwright.jacobian import aggregation
from gradwright.modules import attach, rules

STORED = Path(__file__).with_name("stored")
ARGUMENTS = {
    "CAGrad": [0.5],
    "ClippedMean": [1.0],
    "Constant": [torch.tensor([1.0, 2.0, 3.0, 4.0])],
    "FairGrad": [1.0],
    "Krum": [1],
    "NashMTL": [4],
    "Proxy": [torch.tanh],
    "ScaleGradient": [0.5],
    "TrimmedMean": [1],
    "FakeQuantize": [3, 0.25],
}


def make(namespace, name):
    return getattr(namespace, name)(*ARGUMENTS.get(name, ()))


def fresh_objects():
    objects = {n: make(aggregation, n) for n in aggregation.__all__ if "Aggregator" not in n}
    for name in sorted(set(rules.__all__) - {"LearnedStepSize"}):  # FakeQuantize holds that one
        layer = made = make(rules, name)
        if not isinstance(made, nn.Module):
            layer = nn.Linear(6, 6)
            attach(layer, made)
        objects[name] = layer
    return objects


def behaviour(module, matrix):
    torch.manual_seed(0)
    if isinstance(module, aggregation.Aggregator):
        return module(matrix)
    matrix = matrix.clone().requires_grad_()
    return torch.autograd.grad(module(matrix), matrix, matrix.detach().sin())[0]


@pytest.mark.parametrize("path", sorted(STORED.glob("*.pt")), ids=lambda path: path.stem)
def test_pickles_and_state_dicts_of_a_release_open(path):
    stored, fresh = torch.load(path, weights_only=False), fresh_objects()
    for name, (pickled, state, expected) in stored["objects"].items():
        fresh[name].load_state_dict(state)
        for module in (pickled, fresh[name]):
            actual = behaviour(module, stored["matrix"])
            torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5, msg=name)


if __name__ == "__main__":
    torch.manual_seed(0)
    earlier, matrix, objects = torch.randn(4, 6), torch.randn(4, 6), {}
    for name, module in fresh_objects().items():
        behaviour(module, earlier)  # so that there is state to store
        saved = copy.deepcopy(module)
        objects[name] = saved, saved.state_dict(), behaviour(module, matrix)
    with (STORED / f"{sys.argv[1]}.pt").open("xb") as file:
        torch.save({"matrix": matrix, "objects": objects}, file)

"""The oracle: one `torch.autograd.grad` for each row."""

import contextlib
from unittest import mock

import torch

from gradwright import jacobian
from gradwright.jacobian._graph.passes import Passes
from gradwright.jacobian.aggregation import GramianAggregator

FAST = {"factors", "rows", "pushed"}


def loop_rows(outputs, inputs):
    """Return `[m, *input.shape]` for each input."""
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else outputs
    rows = [
        torch.autograd.grad(element, inputs, retain_graph=True, materialize_grads=True)
        for output in outputs
        for element in output.reshape(-1)
    ]
    return [torch.stack([part.to_dense() for part in column]) for column in zip(*rows, strict=True)]


def as_matrix(blocks):
    return torch.cat([block.reshape(len(block), -1) for block in blocks], dim=1).double()


def flat_grads(params):
    return torch.cat([param.grad.flatten() for param in params])


def assert_near(actual, expected, tolerance=1e-11):
    """Compare relative to the largest expected entry."""
    assert actual.shape == expected.shape
    if expected.numel():
        error = (actual.to(expected.dtype) - expected).abs().max()
        assert error <= tolerance * expected.abs().max(), f"{error} of {expected.abs().max()}"


class Ramp(GramianAggregator):
    """Distinct weights of both signs, so that rows in the wrong order show."""

    def solve(self, gramian):
        return torch.linspace(-1, 2, len(gramian), dtype=torch.float64)


def assert_exact(outputs, inputs, tolerance=1e-11, expected=None):
    """Check every entry point against the loop, and return the set of paths taken."""
    inputs = list(inputs)
    expected = expected or loop_rows(outputs, inputs)
    matrix = as_matrix(expected)
    actual = jacobian.jac(outputs, inputs, retain_graph=True)
    assert [(block.shape, block.dtype) for block in actual] == [
        ((len(matrix), *tensor.shape), tensor.dtype) for tensor in inputs
    ]
    assert_near(as_matrix(actual), matrix, tolerance)
    assert_near(jacobian.gramian(outputs, inputs), matrix @ matrix.T, tolerance)
    assert_near(jacobian.row_norms(outputs, inputs) ** 2, matrix.square().sum(1), tolerance)
    for max_memory in (None, 0):  # The update comes from what was kept, and from a second pass.
        for tensor in inputs:
            tensor.grad = None
        weights = jacobian.aggregate_backward(
            outputs, Ramp(), inputs=inputs, retain_graph=True, max_memory=max_memory
        )
        assert_near(flat_grads(inputs), weights.double() @ matrix, 10 * tolerance)
    return {route.path for route in jacobian.explain(outputs, inputs)}


class Opaque(torch.autograd.Function):
    """The identity, as a node of unknown structure: ownership below it has to be measured."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent


class Apply(torch.nn.Module):
    """A function as a layer."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def per_sample(hidden):
    return hidden.reshape(len(hidden), -1).tanh().square().sum(1)


def assert_proved(outputs, inputs, tolerance=1e-11):
    """Check against the loop, and that every input in use took a fast path without measuring."""
    inputs = list(inputs)
    paths = assert_exact(outputs, inputs, tolerance)
    routes = [route for route in jacobian.explain(outputs, inputs) if route.path != "unused"]
    assert routes
    assert all(route.path in FAST and "proved" in route.reason for route in routes), routes
    return paths


@contextlib.contextmanager
def counting_passes():
    """Yield a list that gets an entry for each backward pass through the graph."""
    passes, run = [], Passes._run
    with mock.patch.object(Passes, "_run", lambda *args: passes.append(1) or run(*args)):
        yield passes

"""A bridged op and a ruled module, under every way of differentiating and of running."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradwright import bridge, engine, jacobian, modules, safe
from gradwright.jacobian.aggregation import Sum, UPGrad
from tests.jacobian.reference import FAST, as_matrix, assert_near, loop_rows

bridged_sine = bridge.numpy_op(np.sin, vjp=lambda cotangent, output, x: cotangent * np.cos(x))


class Network(nn.Module):
    """With `plain`, the same values and gradients from torch alone."""

    def __init__(self, plain=False):
        super().__init__()
        torch.manual_seed(1)
        self.first, self.last = nn.Linear(4, 8), nn.Linear(8, 3)
        self.plain, self.halve = plain, nn.Identity()
        if not plain:
            modules.attach(self.halve, modules.rules.ScaleGradient(0.5))

    def forward(self, x):
        hidden = self.first(x).to(x.dtype)
        if self.plain:
            hidden = hidden.sin() / 2 + hidden.sin().detach() / 2
        else:
            hidden = self.halve(bridged_sine(hidden))
        return self.last(hidden).to(x.dtype).square().sum(1)


def summed(gradients):
    return torch.cat([gradient.flatten() for gradient in gradients])


def by_aggregation(losses, params):
    jacobian.aggregate_backward(losses, Sum(), inputs=params)
    return summed(param.grad for param in params)


# Each way, and what it should return given the Jacobian.
WAYS = {
    "safe.grad": (
        lambda y, p: summed(safe.grad(y.sum(), p, create_graph=False)),
        lambda J: J.sum(0),
    ),
    "engine.grad": (lambda y, p: summed(engine.grad(y.sum(), p)), lambda J: J.sum(0)),
    "Plan": (lambda y, p: as_matrix(engine.Plan(y, p).jacobian()), lambda J: J),
    "jac": (lambda y, p: as_matrix(jacobian.jac(y, p)), lambda J: J),
    "gramian": (jacobian.gramian, lambda J: J @ J.T),
    "aggregate_backward": (by_aggregation, lambda J: J.sum(0)),
}


def forward(model, x, setting):
    if setting == "checkpoint":
        return checkpoint(model, x, use_reentrant=False)
    if setting == "compile" and not model.plain:
        torch.compiler.reset()
        return torch.compile(model, backend="aot_eager")(x)
    with torch.autocast(x.device.type, torch.bfloat16, enabled=setting == "autocast"):
        return model(x)


@pytest.mark.parametrize("setting", ["eager", "checkpoint", "autocast", "compile", "threads"])
@pytest.mark.parametrize("way", WAYS)
def test_every_way_agrees_with_plain_torch(way, setting, device):
    dtype = torch.float32 if setting == "autocast" else torch.float64
    x = torch.randn(10, 4, dtype=dtype, device=device)
    differentiate, expected_from = WAYS[way]
    plain, *models = (Network(plain=at == 0).to(x) for at in range(4))
    expected = expected_from(
        as_matrix(loop_rows(forward(plain, x, setting), [*plain.parameters()]))
    )

    def run(model):
        return differentiate(forward(model, x, setting), list(model.parameters()))

    if setting == "threads":
        with ThreadPoolExecutor(3) as pool:
            results = list(pool.map(run, models))
    else:
        results = [run(models[0])]
    for result in results:
        assert_near(result, expected, 2**-6 if setting == "autocast" else 1e-12)


def test_ruled_and_bridged_layers_keep_the_model_on_the_fast_path():
    model = Network()
    assert {route.path for route in jacobian.explain(model(torch.randn(10, 4)))} <= FAST


def test_a_rule_on_a_layer_with_parameters_leaves_the_others_on_the_fast_path():
    model = Network()
    modules.attach(model.last, modules.rules.FeedbackAlignment())
    routes = jacobian.explain(model(torch.randn(10, 4)), model.first)
    assert {route.path for route in routes} <= FAST


@pytest.mark.parametrize(
    "call",
    [
        lambda y, x: jacobian.gramian(y),
        lambda y, x: safe.laplacian(y, x),
        lambda y, x: safe.grad(y.sum(), x, strict=True),
        lambda y, x: engine.Plan(y.sum(), x).vjp(),
        lambda y, x: engine.Plan(y, x).jacobian(),
    ],
)
def test_a_default_device_can_be_unset_after_a_checkpoint_recomputed_under_it(call):
    torch.set_default_device("cpu")
    try:
        model = nn.Sequential(nn.Linear(3, 6), nn.LayerNorm(6), nn.Linear(6, 6))
        x = torch.randn(12, 3, requires_grad=True)
        call(checkpoint(model, x, use_reentrant=False).square().sum(1), x)
    finally:
        torch.set_default_device(None)
    assert not torch.overrides.has_torch_function([x])


@pytest.mark.slow
def test_ten_thousand_steps_hold_no_more_memory_than_one_thousand():
    model, aggregator, readings = Network(), UPGrad(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for step in range(1, 10_001):
        x = torch.randn(10, 4, requires_grad=True)
        losses = model(x)
        safe.grad(losses.sum(), x)
        engine.Plan(losses.sum(), [x]).vjp()
        optimizer.zero_grad()
        jacobian.aggregate_backward(losses, aggregator)
        optimizer.step()
        if step in (1_000, 10_000):
            gc.collect()
            readings.append((len(gc.get_objects()), psutil.Process().memory_info().rss))
    (objects, resident), (objects_later, resident_later) = readings
    assert objects_later - objects < 100
    assert resident_later - resident < 2**22  # under 500 bytes a step


@pytest.mark.parametrize("depth", [1, 2])
def test_a_rule_does_not_hide_from_safe_a_backward_that_has_no_derivative(depth):
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.slope = 3 * x**2
            return x**3

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.slope

    class Layer(nn.Module):
        def forward(self, x):
            return Cube.apply(x) + x * x

    layer, x = Layer(), torch.ones(1, requires_grad=True)
    for _ in range(depth):
        modules.attach(layer, modules.rules.ScaleGradient(1))
    (first,) = safe.grad(layer(x).sum(), [x])
    with pytest.raises(RuntimeError, match="`Cube` has no second derivative"):
        safe.grad(first.sum(), [x])


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(
    "middle",
    [lambda: nn.BatchNorm1d(3).eval(), lambda: nn.utils.weight_norm(nn.Linear(3, 3))],
    ids=["buffers", "a cached weight"],
)
@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
def test_a_second_derivative_passes_a_rule_on_a_layer_that_holds_constants(middle, frozen):
    model = nn.Sequential(nn.Linear(2, 3), middle(), nn.Tanh()).double().requires_grad_(not frozen)
    x = torch.randn(4, 2, dtype=torch.float64, requires_grad=True)

    def second(grad):
        (first,) = grad(model(x).sin().sum(), [x], create_graph=True)
        return grad(first.square().sum(), [x])[0]

    expected = second(torch.autograd.grad)
    modules.attach(model, modules.rules.ScaleGradient(1.0))
    assert_near(second(safe.grad), expected)


def test_a_second_derivative_passes_a_rule_that_reads_a_frozen_weight():
    class Transposed(modules.BackwardModule):
        def backward(self, grad):
            return grad @ self.weight

    layer = nn.Linear(2, 3).double().requires_grad_(False)
    x = torch.randn(4, 2, dtype=torch.float64, requires_grad=True)
    expected = -layer(x).sin() @ layer.weight.square().sum(1)
    modules.attach(layer, Transposed)
    assert_near(safe.laplacian(layer(x).sin().sum(1), x), expected)

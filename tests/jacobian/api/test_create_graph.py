"""`create_graph` against finite differences."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from gradwright.jacobian import backward, gramian, jac, row_norms
from tests.jacobian.reference import assert_near, per_sample

pytestmark = pytest.mark.usefixtures("in_float64")


def stored(losses, params, **options):
    for _ in range(2):
        backward(losses, inputs=params, retain_graph=True, **options)
    return [vars(param).pop("jac") for param in params]


def penalty(function, losses, params, **options):
    found = function(losses, params, **options)
    return sum(part.sin().sum() for part in found)


def check(function, losses, params, by=None):
    """Compare the derivative along a random direction with one of the values without the option."""
    by = by or params
    value = penalty(function, losses(), params, create_graph=True)
    assert_near(value.detach(), penalty(function, losses(), params), 1e-10)
    steps, ends = [1e-6 * torch.randn_like(tensor) for tensor in by], []
    gradients = torch.autograd.grad(value, by, materialize_grads=True)
    for multiple in (1, -2):
        for tensor, step in zip(by, steps, strict=True):
            tensor.data += multiple * step
        ends.append(penalty(function, losses(), params))
    slope = sum((gradient * step).sum() for gradient, step in zip(gradients, steps, strict=True))
    assert_near(slope, (ends[0] - ends[1]) / 2, 1e-5)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, cotangent):
        return 3 * ctx.saved_tensors[0] ** 2 * cotangent


class Once(Cube):
    backward = staticmethod(once_differentiable(Cube.backward))


class Detached(Cube):
    @staticmethod
    def backward(ctx, cotangent):
        return Cube.backward(ctx, cotangent).detach()


class Intermediate(Cube):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.abs())
        return x**3


LAYERS = {
    "tanh": nn.Tanh,
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
    "weight norm by column": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4), dim=1),
    "layer norm": lambda: nn.LayerNorm(4),
    "batch norm": lambda: nn.BatchNorm1d(4),
    "group norm": lambda: nn.GroupNorm(1, 4),
    "logaddexp": lambda: lambda h: torch.logaddexp(h, h[:, :1] - torch.tensor([0, 1, 900, 9e9])),
    "logaddexp2": lambda: lambda h: torch.logaddexp2(h, h.flip(1)),
    "logcumsumexp": lambda: lambda h: h.logcumsumexp(1),
    "det": lambda: lambda h: h.view(-1, 2, 2).det(),
    "custom": lambda: Cube.apply,
}


@pytest.mark.parametrize("function", [gramian, row_norms, jac, stored])
def test_every_function(function):
    model, x = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)), torch.randn(10, 3)
    unused = nn.Parameter(torch.ones(2))
    check(function, lambda: per_sample(model(x)), [*model.parameters(), unused])


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.usefixtures("exact_weight_norm")
def test_layers(name, checkpointed):
    first, layer, x = nn.Linear(3, 4), LAYERS[name](), torch.randn(3, 3)
    params = [*first.parameters(), *(layer.parameters() if isinstance(layer, nn.Module) else ())]

    def losses():
        h = first(x)
        return per_sample(checkpoint(layer, h, use_reentrant=False) if checkpointed else layer(h))

    check(row_norms, losses, params)


@pytest.mark.parametrize("kind", [nn.LayerNorm, nn.BatchNorm1d])
@pytest.mark.parametrize("frozen", [False, True])
def test_only_the_bias_of_a_normalisation(kind, frozen):
    layer, x = kind(4), torch.randn(3, 4)
    layer.weight.requires_grad_(not frozen)
    by = [param for param in layer.parameters() if param.requires_grad]
    check(row_norms, lambda: per_sample(layer(x)), [layer.bias], by)


def test_by_the_data_and_by_the_cotangents():
    model, x = nn.Linear(3, 2), torch.randn(4, 3, requires_grad=True)
    rows = torch.randn(2, 4, requires_grad=True)

    def mixed(losses, params, **options):
        return jac(losses, params, jac_outputs=rows, **options)

    check(mixed, lambda: per_sample(model(x)), [*model.parameters()], [x, rows])


def test_a_zero_row_and_retained_gradients():
    weight = nn.Parameter(torch.randn(3))
    hidden = weight.square()
    hidden.retain_grad()
    norms = row_norms(hidden * torch.tensor([1, 0, 2]), create_graph=True)
    assert hidden.grad is None
    assert weight.grad is None
    norms.square().sum().backward()
    assert_near(weight.grad, 8 * weight.detach() * torch.tensor([1, 0, 4]))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (Once.apply, "Once: its backward is once_differentiable"),
        (Detached.apply, "works outside autograd"),
        (Intermediate.apply, "keeps a tensor from its forward"),
    ],
)
@pytest.mark.real_device
def test_what_would_be_wrong_is_refused(function, message):
    weight = nn.Parameter(torch.tensor([1.0, 2, 4]))
    with pytest.raises(RuntimeError, match=message):
        gramian(function(weight), create_graph=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda w: (w - 1).sinc(),
        lambda w: w ** (w - 1),
        lambda w: w.outer(w).det(),
        lambda w: torch.autograd.grad(F.layer_norm(w, [3])[0], w, create_graph=True)[0],
        lambda w: F.scaled_dot_product_attention(*[w.outer(w.cos())[None, None]] * 3),
    ],
    ids=["sinc at 0", "exponent of 0", "singular determinant", "third of layer norm", "attention"],
)
def test_ops_whose_higher_derivatives_torch_gets_wrong(function):
    def total(weight):
        return gramian(function(weight) + weight, [weight], create_graph=True).sum()

    assert torch.autograd.gradcheck(total, torch.tensor([1.0, 2, 4], requires_grad=True))


def test_an_op_whose_first_derivative_torch_gets_wrong_is_refused():
    weight = nn.Parameter(torch.ones(3))
    with pytest.raises(RuntimeError, match="derivative of `normal` is wrong"):
        gramian(torch.normal(weight, 1.0))

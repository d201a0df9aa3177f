"""Python code in a backward pass that does more than return gradients."""

import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gradwright import jacobian
from gradwright.jacobian.aggregation import Mean
from tests.interrupts import interrupted_runs
from tests.jacobian.reference import (
    FAST,
    Opaque,
    as_matrix,
    assert_exact,
    assert_near,
    loop_rows,
    per_sample,
)

pytestmark = pytest.mark.usefixtures("in_float64")


def by_a_nested_pass(layer, x, g):
    with torch.enable_grad():
        layer(x := x.detach().requires_grad_()).backward(g)
    return x.grad


def by_assignment(layer, x, g):
    layer.weight.grad = g.T @ x
    return g @ layer.weight


def in_place(layer, x, g):
    layer.weight.grad.addmm_(g.T, x)
    return g @ layer.weight


class Reversible(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, layer, backward):
        ctx.back = lambda g: backward(layer, x, g)
        return layer(x)

    @staticmethod
    def backward(ctx, g):
        return ctx.back(g), None, None


@pytest.mark.parametrize("backward", [by_a_nested_pass, by_assignment, in_place])
@pytest.mark.parametrize("method", ["auto", "loop"])
def test_a_backward_that_writes_grad_is_refused_or_undone(backward, method):
    first, hidden, x = nn.Linear(3, 3), nn.Linear(3, 3), torch.randn(12, 3)
    hidden.weight.grad = marker = torch.ones(3, 3)
    losses = per_sample(Reversible.apply(first(x), hidden, backward))
    for inputs in (None, [first.weight, hidden.weight]):
        with pytest.raises(RuntimeError, match=r"ReversibleBackward writes the \.grad.*argument"):
            jacobian.aggregate_backward(losses, Mean(), inputs=inputs, method=method)
    assert first.weight.grad is None

    rows = as_matrix(loop_rows(per_sample(hidden(first(x))), [first.weight]))
    assert_near(jacobian.gramian(losses, [first.weight], method=method), rows @ rows.T)
    assert hidden.weight.grad is marker
    assert (marker == 1).all()
    assert hidden.bias.grad is None


def test_a_nested_pass_that_reaches_no_parameter_stays_fast():
    layer = nn.Linear(3, 3)
    losses = per_sample(Reversible.apply(layer(torch.randn(12, 3)), torch.sin, by_a_nested_pass))
    assert assert_exact(losses, layer.parameters()) <= FAST


@pytest.mark.parametrize("m", [4, 12])
@pytest.mark.parametrize("speaker", ["output", "other weight", "function"])
@pytest.mark.parametrize("use", [lambda g, kept: g / kept.norm(), lambda g, kept: g * kept.sum()])
def test_a_weight_hook_that_reads_what_something_else_kept(speaker, use, m):
    first, second, kept = nn.Linear(4, 3), nn.Linear(3, 3), {}
    hidden = first(torch.randn(m, 4))
    if speaker == "function":
        hidden = Reversible.apply(hidden, torch.clone, lambda _, x, g: kept.update(g=g) or g)
    else:
        (hidden if speaker == "output" else second.weight).register_hook(lambda g: kept.update(g=g))
    first.weight.register_hook(lambda g: use(g, kept["g"]))
    assert_exact(per_sample(second(hidden)), [first.weight, second.weight])


def test_a_hook_that_hands_on_another_tensors_gradient():
    encoder, codes, kept = nn.Linear(4, 3), nn.Embedding(5, 3), []
    z = encoder(torch.randn(6, 4))
    quantised = codes(torch.randint(5, (6,))) + 0 * z
    quantised.register_hook(kept.append)
    z.register_hook(lambda g: kept[-1])
    assert_exact(per_sample(quantised), [*encoder.parameters(), codes.weight])


def test_masks_on_several_weights_stay_off_the_dense_path():
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    for weight in (model[0].weight, model[2].weight):
        weight.register_hook(lambda g, mask=torch.rand_like(weight) < 0.5: g * mask)  # noqa: B008
    assert assert_exact(per_sample(model(torch.randn(5, 3))), model.parameters()) <= FAST


class Marked(torch.Tensor):
    pass


@pytest.mark.parametrize("kind", ["subclass", "transposed weight", "with a hook"])
def test_more_tensors_that_retain_their_grad(kind):
    weight = nn.Parameter(torch.randn(3, 3))
    transposed = weight.T
    hidden = torch.randn(5, 3) @ transposed
    retaining = {"subclass": hidden.as_subclass(Marked), "transposed weight": transposed}.get(
        kind, hidden
    )
    if kind == "with a hook":
        hidden.register_hook(lambda g: 2 * g)
    retaining.retain_grad()
    source = retaining.as_subclass(torch.Tensor) if kind == "subclass" else hidden
    jacobian.gramian(per_sample(source), [weight])
    assert retaining.grad is None


@pytest.mark.parametrize("m", [4, 12])
@pytest.mark.real_device
def test_gradients_that_torch_holds_as_zero_tensors(m, finish):
    net, x = (
        nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1)),
        torch.randn(m, 4).requires_grad_(),
    )
    (slope,) = torch.autograd.grad(F.l1_loss(net(x), torch.randn(m, 1)), x, create_graph=True)
    losses, params = finish(slope.square().sum(1)), list(net.parameters())
    expected = [torch.zeros(rows.shape).copy_(rows) for rows in loop_rows(losses, params)]
    assert_exact(losses, params, expected=expected)


@pytest.mark.filterwarnings("ignore:.*nested")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
@pytest.mark.parametrize("m", [3, 10])
@pytest.mark.real_device
def test_nested_tensors(layout, m):
    first, layer, head = nn.Linear(2, 3), nn.Linear(3, 4), nn.Linear(4, 2)
    parts = [first(torch.randn(1 + at % 3, 2)) for at in range(m)]
    hidden = layer(torch.nested.as_nested_tensor(parts, layout=layout))
    losses = per_sample(head(hidden.to_padded_tensor(0.0)))
    assert_exact(losses, [*first.parameters(), *layer.parameters(), *head.parameters()])


@pytest.mark.slow
def test_an_interrupt_leaves_no_hook_mode_or_grad_behind(request):
    gc.freeze()  # Or every tensor that other tests left alive adds a line to interrupt.
    request.addfinalizer(gc.unfreeze)
    layer = nn.Linear(2, 2)
    hidden = layer(torch.randn(2, 2))
    hidden.retain_grad()
    losses = Opaque.apply(hidden.sum(1))
    expected, modes = jacobian.gramian(losses), torch._C._len_torch_function_stack()
    for _ in interrupted_runs(lambda: jacobian.gramian(losses), jacobian):
        assert torch.is_grad_enabled()
        assert torch.autograd.is_multithreading_enabled()
        assert torch._C._len_torch_function_stack() == modes
        assert hidden.grad is None
        with losses.grad_fn.register_prehook(print) as handle:
            assert len(handle.hooks_dict_ref()) == 1
    assert_near(jacobian.gramian(losses), expected)

"""The user's code and state see what `.backward()` on the weighted loss would show them."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradwright import jacobian
from gradwright.jacobian.aggregation import GradVac, Mean, TrimmedMean, UPGrad
from tests.jacobian.reference import (
    FAST,
    Apply,
    Opaque,
    Ramp,
    as_matrix,
    assert_exact,
    assert_near,
    flat_grads,
    loop_rows,
    per_sample,
)

pytestmark = pytest.mark.usefixtures("in_float64")

both_ways = pytest.mark.parametrize("max_memory", [None, 0])


def network(*middle):
    return nn.Sequential(nn.Linear(3, 5), *middle, nn.Tanh(), nn.Linear(5, 2))


def ramp_backward(losses):
    losses.backward(torch.linspace(-1, 2, len(losses)))


def ways(max_memory):
    """Plain autograd first, and then all that must do the same."""
    return [
        ramp_backward,
        lambda y: jacobian.aggregate_backward(y, Ramp(), max_memory=max_memory),
        lambda y: jacobian.weighted_loss(y, Ramp()).backward(),
    ]


def assert_all_alike(start, losses_of, max_memory):
    """Take a step in each way, and compare the gradients and the buffers."""
    found = []
    for way in ways(max_memory):
        way(losses_of(model := copy.deepcopy(start)))
        found.append([flat_grads(model.parameters()), *model.buffers()])
    for other in found[1:]:
        torch.testing.assert_close(other, found[0])


OBJECTIVES = {"samples": per_sample, "tasks": lambda y: y.square().mean(0)}


class Scaling(nn.Module):
    """Keeps the history of its largest gradients, as an FP8 layer does."""

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, holder):
            ctx.holder = holder
            return x.clone()

        @staticmethod
        def backward(ctx, cotangent):
            history = ctx.holder if isinstance(ctx.holder, torch.Tensor) else ctx.holder.history
            history.copy_(history.roll(1))[0] = cotangent.abs().max()
            return cotangent, None

    def __init__(self, by_module):
        super().__init__()
        self.by_module, self.history = by_module, nn.Buffer(torch.zeros(4))

    def forward(self, x):
        return self.Function.apply(x, self if self.by_module else self.history)


@both_ways
@pytest.mark.parametrize("objectives", OBJECTIVES)
@pytest.mark.parametrize("by_module", [False, True])
@pytest.mark.real_device  # The stand-in's tensors cannot be deep-copied.
def test_state_that_a_backward_moves_is_moved_once(by_module, objectives, max_memory):
    x = torch.randn(12, 3)
    assert_all_alike(
        network(Scaling(by_module)), lambda f: OBJECTIVES[objectives](f(x)), max_memory
    )


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = nn.Buffer(torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return x


@both_ways
@pytest.mark.parametrize("objectives", OBJECTIVES)
@pytest.mark.parametrize("layer", [lambda: nn.BatchNorm1d(5), Counting], ids=["norm", "counter"])
@pytest.mark.real_device  # The stand-in's tensors cannot be deep-copied.
def test_buffers_in_a_checkpoint_move_as_often(layer, objectives, max_memory):
    x = torch.randn(12, 3)

    def losses(model):
        return OBJECTIVES[objectives](checkpoint(model, x, use_reentrant=False))

    assert_all_alike(network(layer()), losses, max_memory)


def test_a_backward_sees_the_real_cotangent_or_parts_of_it():
    seen = []

    class Spy(Opaque):
        @staticmethod
        def backward(ctx, cotangent):
            seen.append(cotangent.clone())
            return cotangent

    losses = per_sample(network(Apply(Spy.apply))(torch.randn(20, 3)))
    losses.sum().backward(retain_graph=True)
    assert {route.path for route in jacobian.explain(losses)} <= FAST
    assert all(((part == seen[0]) | (part == 0)).all() for part in seen)


@pytest.mark.parametrize("coupled", [False, True])
def test_a_hook_that_only_looks_sees_no_batched_gradient_and_one_if_it_can(coupled):
    model, seen = network(*[nn.BatchNorm1d(5)] * coupled), []
    hidden = model[0](torch.randn(16, 3))
    hidden.register_hook(lambda g: seen.append(g.detach()))
    jacobian.aggregate_backward(per_sample(model[1:](hidden)), UPGrad())
    assert all(gradient.norm().item() >= 0 for gradient in seen)
    assert coupled or len(seen) == 1


def test_a_module_hook_that_only_looks_is_called_once():
    model, seen = network(nn.Sigmoid()), []
    model[1].register_full_backward_hook(lambda _, inputs, outputs: seen.append(outputs[0]))
    losses = per_sample(model(torch.randn(16, 3)))
    jacobian.aggregate_backward(losses, UPGrad(), retain_graph=True)
    assert len(seen) == 1
    assert_exact(losses, model.parameters())


def spikes_skipped(cotangent):
    return cotangent * (cotangent.abs().max() < 100)


@pytest.mark.parametrize(
    "backward",
    [
        spikes_skipped,
        lambda g: g / g.abs().max(),
        lambda g: g * len(g) / g.any(1).sum(),
        lambda g: g + F.pad(g[-1:], (0, 0, 0, len(g) - 1)) * 1e-9,
        lambda g: g + 1e-3,
    ],
    ids=["skips spikes", "rescales", "counts", "one faint leak", "adds to zeros"],
)
def test_a_backward_that_depends_on_the_whole_batch_gives_the_rows_of_the_loop(backward):
    class Function(Opaque):
        @staticmethod
        def backward(ctx, cotangent):
            return backward(cotangent)

    model, targets = network(Apply(Function.apply)), torch.randn(12, 2)
    targets[3] = 1e4
    losses = (model(torch.randn(12, 3)) - targets).square().sum(1)
    assert "dense" in assert_exact(losses, model.parameters())


class Fused(torch.autograd.Function):
    """Squares, and overwrites both what it saved and its cotangent, past autograd's counters."""

    @staticmethod
    def forward(ctx, x, on_ctx):
        ctx.buffer = x.clone() if on_ctx else None
        ctx.save_for_backward(*[] if on_ctx else [x.clone()])
        return x.square()

    @staticmethod
    def backward(ctx, cotangent):
        (buffer,) = ctx.saved_tensors or [ctx.buffer]
        del ctx.buffer
        return buffer.data.mul_(cotangent.data.mul_(2)), None


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("objectives", OBJECTIVES)
@pytest.mark.parametrize("on_ctx", [False, True])
def test_a_backward_that_overwrites_what_it_was_given(on_ctx, objectives, checkpointed):
    first, bias, x = nn.Linear(3, 4), nn.Parameter(torch.randn(4)), torch.randn(6, 3)
    params, finish = [*first.parameters(), bias], OBJECTIVES[objectives]

    def fused(x):
        return Fused.apply(first(x), on_ctx) + bias

    losses = finish(checkpoint(fused, x, use_reentrant=False) if checkpointed else fused(x))
    assert_exact(losses, params, expected=loop_rows(finish(first(x).square() + bias), params))


def test_a_function_may_have_the_name_of_one_of_torchs():
    for name in ("CheckpointFunction", "RegisterPostBackwardFunction", "BackwardHookFunction"):
        mixing = type(name, (Opaque,), {"backward": staticmethod(lambda _, g: g + g.roll(1, 0))})
        model = network(Apply(mixing.apply))
        assert_exact(per_sample(model(torch.randn(5, 3))), model.parameters())


LEAVES = {
    "data": ((6, 3), lambda model, leaf: model(leaf)),
    "a table": ((4, 3), lambda model, leaf: model(leaf[torch.tensor([0, 2, 2, 1, 3, 0])])),
    "a coefficient": ((), lambda model, leaf: model(torch.ones(6, 3).cumsum(0)) * leaf),
    "mixed data": ((6, 3), lambda model, leaf: model(leaf).cumsum(0)),
    "data under a mix": ((6, 3), lambda model, leaf: model(leaf).sum(1).cumsum(0)),
}


@both_ways
@pytest.mark.parametrize("name", LEAVES)
def test_a_leaf_that_is_no_parameter_gets_the_weighted_gradient_and_no_columns(name, max_memory):
    model, (shape, use), seen = network(), LEAVES[name], []
    leaf = torch.randn(shape, requires_grad=True)
    losses = per_sample(use(model, leaf))
    rows, (own,) = as_matrix(loop_rows(losses, [*model.parameters()])), loop_rows(losses, [leaf])
    weights = jacobian.aggregate_backward(
        losses, UPGrad(), report=seen.append, max_memory=max_memory
    )
    assert_near(seen[0].gramian, rows @ rows.T)
    assert_near(leaf.grad, torch.tensordot(weights, own, 1))


@both_ways
@pytest.mark.parametrize("width", [4, 256], ids=["small", "large enough to be freed"])
def test_a_retained_grad_gets_the_weighted_gradient(width, max_memory):
    first, last = nn.Linear(width, width), nn.Linear(width, width)
    hidden = first(torch.randn(8, 12, width)).tanh()
    losses = per_sample(last(hidden))
    (rows,) = loop_rows(losses, [hidden])
    hidden.retain_grad()
    hidden.grad = torch.ones_like(hidden)
    weights = jacobian.aggregate_backward(losses, UPGrad(), max_memory=max_memory)
    assert_near(hidden.grad - 1, torch.tensordot(weights, rows, 1), 1e-9)


def test_such_a_leaf_gets_the_sum_if_there_are_no_weights_and_nothing_if_inputs_are_given():
    model, x = network(), torch.randn(6, 3, requires_grad=True)
    jacobian.aggregate_backward(per_sample(model(x)), Mean(), inputs=model)
    assert x.grad is None
    jacobian.aggregate_backward(per_sample(model(x)), TrimmedMean(1))
    assert_near(x.grad, torch.autograd.grad(per_sample(model(x)).sum(), x)[0])


@both_ways
@pytest.mark.real_device  # The stand-in's tensors cannot be deep-copied.
def test_hooks_on_accumulation_run(max_memory):
    x, mask, calls = torch.randn(6, 3), torch.rand(5, 3) < 0.5, []

    def losses(model):
        model.node = torch.autograd.graph.get_gradient_edge(model[0].weight).node
        model.node.register_prehook(lambda gradients: (gradients[0] * mask,))
        model.node.register_hook(lambda *_: calls.append(model[0].weight.grad is not None))
        model[2].bias.register_post_accumulate_grad_hook(lambda p: p.grad.div_(2) is None or None)
        return per_sample(model(x))

    assert_all_alike(network(), losses, max_memory)
    assert calls == [True] * 3


@pytest.mark.parametrize("kind", ["hook", "node hook"])
@pytest.mark.parametrize("tied", [False, True])
def test_a_hook_that_comes_to_light_while_the_graph_is_being_freed(kind, tied):
    layers = nn.ModuleList(nn.Linear(256, 256) for _ in range(3))
    x = torch.randn(8, 12, 256, requires_grad=True)
    hidden = layers[0](x).tanh()
    if kind == "hook":
        hidden.register_hook(lambda g: g / g.norm())
    else:
        hidden.grad_fn.register_hook(lambda g, _: (g[0] / g[0].norm(),))
    skip = layers[1](x)
    losses, params = per_sample(layers[0 if tied else 2](hidden) + skip), [*layers.parameters()]
    params = params[:4] if tied else params
    rows = as_matrix(loop_rows(losses, params))
    weights = jacobian.aggregate_backward(losses, UPGrad())
    assert_near(flat_grads(params), weights @ rows)
    assert x.grad.any()


@pytest.mark.parametrize("call", [jacobian.aggregate_backward, jacobian.weighted_loss])
def test_a_step_that_fails_leaves_the_aggregator_as_it_was(call):
    model, x, aggregator = network(), torch.randn(6, 3), GradVac()
    jacobian.aggregate_backward(model(x).square().mean(0), aggregator)
    before = copy.deepcopy(aggregator.state_dict()), flat_grads(model.parameters())
    with pytest.raises(ZeroDivisionError):
        call(model(x).sin().mean(0), aggregator, report=lambda _: 1 / 0)
    torch.testing.assert_close((aggregator.state_dict(), flat_grads(model.parameters())), before)


def test_a_warning_that_python_shows_once_is_shown_once():
    model, x = network(nn.BatchNorm1d(5)), torch.randn(16, 3)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        warnings.simplefilter("ignore", jacobian.SlowJacobianWarning)
        for _ in range(3):
            warnings.warn("from the loop", stacklevel=1)
            jacobian.aggregate_backward(per_sample(model(x)), Mean())
    assert [str(warning.message) for warning in caught] == ["from the loop"]


def test_nan_in_one_objective_stays_in_its_row():
    model, anchor = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 2)), torch.randn(16, 16)
    anchor[0, 0] = torch.nan
    losses = [per_sample(model(torch.randn(8, 16))), (model[0].weight - anchor).square().sum()]
    rows = as_matrix(loop_rows(losses, list(model.parameters())))
    torch.testing.assert_close(jacobian.gramian(losses), rows @ rows.T, equal_nan=True)
    assert jacobian.row_norms(losses)[:8].isfinite().all()


def test_a_dict_that_went_through_a_grad_scaler_is_explained():
    losses = dict(zip("ab", network()(torch.randn(5, 3)).mean(0), strict=True))
    with pytest.raises(TypeError, match="Scale each entry"):
        jacobian.aggregate_backward(torch.amp.GradScaler("cpu").scale(losses), Mean())

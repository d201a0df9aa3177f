"""The fast path is taken where objectives own their samples, and only there."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gradwright import jacobian
from tests.jacobian.reference import (
    FAST,
    Opaque,
    as_matrix,
    assert_exact,
    assert_near,
    assert_proved,
    loop_rows,
    per_sample,
)
from tests.workloads import WORKLOADS

pytestmark = pytest.mark.usefixtures("in_float64")


def mlp(*widths):
    return nn.Sequential(nn.Linear(widths[0], widths[1]), nn.Tanh(), nn.Linear(*widths[1:]))


def paths(losses, model):
    return {route.name: route.path for route in jacobian.explain(losses, model)}


@pytest.mark.parametrize("name", WORKLOADS)
def test_workloads_are_proved(name, device):
    workload = WORKLOADS[name](3)
    losses = workload.losses()
    assert assert_exact(losses, workload.model.parameters()) <= {"factors", "rows"}
    if device.type == "cpu":
        assert all("proved" in route.reason for route in jacobian.explain(losses))


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("need_weights", [True, False])
def test_attention_where_batch_length_and_width_coincide(batch_first, need_weights, finish):
    attention = nn.MultiheadAttention(4, 2, dropout=0.3, batch_first=batch_first)
    x, memory = torch.randn(4, 4, 4), torch.randn(4, 4, 4)
    padding = torch.arange(4) > torch.arange(4)[:, None]
    out = attention(x, x, x, key_padding_mask=padding, need_weights=need_weights)[0]
    out = attention(out, memory, memory, need_weights=need_weights)[0]
    losses = finish(per_sample(out if batch_first else out.transpose(0, 1)))
    assert assert_exact(losses, attention.parameters()) <= FAST


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.real_device
def test_recurrent_layers(kind, device):
    embed, rnn = nn.Linear(3, 3), kind(3, 4, num_layers=2, bidirectional=True)
    packed = nn.utils.rnn.pack_padded_sequence(embed(torch.randn(4, 4, 3)), [4, 3, 3, 1])
    losses = per_sample(nn.utils.rnn.pad_packed_sequence(rnn(packed)[0], batch_first=True)[0])
    assert_exact(losses, [*embed.parameters(), *rnn.parameters()])
    if device.type == "cpu":  # cuDNN's node for packed sequences has no rule.
        assert set(paths(losses, embed).values()) <= FAST


@pytest.mark.parametrize("m", [4, 12])
def test_batch_norm_in_training_mode_makes_only_what_is_below_it_dense(m, finish):
    model = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Linear(5, 2))
    losses = finish(per_sample(model(torch.randn(m, 3))))
    assert_exact(losses, model.parameters())
    slow = [name for name, path in paths(losses, model).items() if path not in FAST]
    assert slow == ["0.weight", "0.bias"]
    assert "BatchNorm in training mode" in jacobian.explain(losses, model)[0].reason


def test_channels_last_keeps_the_proof():
    layers = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2)
    model = nn.Sequential(*layers).to(memory_format=torch.channels_last)
    x = torch.randn(5, 3, 6, 6).to(memory_format=torch.channels_last)
    assert_proved(per_sample(model(x)), model.parameters())


@pytest.mark.parametrize("bias", [False, True])
def test_a_contrastive_loss_is_not_said_to_keep_samples_apart(bias):
    encoder = nn.Linear(4, 4, bias=bias)
    queries, keys = (F.normalize(encoder(view)) for view in torch.randn(2, 12, 4))
    losses = F.cross_entropy(queries @ keys.T, torch.arange(12), reduction="none")
    assert_exact(losses, encoder.parameters())
    assert not any("samples stay apart" in route.reason for route in jacobian.explain(losses))


MIXTURES = {
    "contrastive": lambda h: F.cross_entropy(h @ h.T, torch.arange(len(h)), reduction="none"),
    "neighbours": lambda h: (h + h.roll(1, 0)).sum(1),
    "differences": lambda h: (h - h.roll(1, 0)).sum(1),
    "second differences": lambda h: (h.roll(-1, 0) - 2 * h + h.roll(1, 0)).sum(1),
    "mirror": lambda h: (h + h.flip(0)).sum(1),
    "running sum": lambda h: h.cumsum(0).sum(1),
    "batch mean": lambda h: h.mean().expand(len(h)),
    "one pair": lambda h: h.sum(1) + F.pad(h[-1].sum()[None], (0, len(h) - 1)),
    "a faint trace": lambda h: (h + 1e-9 * h.roll(1, 0)).square().sum(1),
    "shifted by padding": lambda h: (h + F.pad(h, (0, 0, 1, -1))).sum(1),
}


@pytest.mark.parametrize("m", [2, 4, 16, 150])
@pytest.mark.parametrize("name", MIXTURES)
def test_losses_that_share_samples(name, m):
    model = mlp(3, 4, 2)
    losses = Opaque.apply(MIXTURES[name](model(torch.randn(m, 3))))
    params = list(model.parameters())
    rows = as_matrix(loop_rows(losses, params))
    torch.testing.assert_close(as_matrix(jacobian.jac(losses, params)), rows, rtol=0, atol=1e-12)


@pytest.mark.parametrize("m", [3, 6, 40])
def test_no_two_objectives_can_pass_for_a_third(m):
    layer = nn.Linear(2, 1).float()
    out = layer(torch.randn(1, 2).float()).sum()
    for first in range(min(m, 2)):
        for second in range(first + 1, m):
            losses = Opaque.apply(
                torch.zeros(m).float().index_put((torch.tensor([first, second]),), out)
            )
            assert jacobian.jac(losses, layer.bias, retain_graph=True)[0].nonzero()[
                :, 0
            ].tolist() == [first, second]


@pytest.mark.parametrize("order", [1, -1])
def test_a_tiny_objective_is_not_lost_behind_a_large_one(order):
    layer = nn.Linear(3, 1).float()
    out = layer(torch.randn(5, 3).float())
    losses = Opaque.apply(torch.stack([out.sum(), 1e-12 * out.square().sum()][::order]))
    expected = as_matrix(loop_rows(losses, list(layer.parameters()))).norm(dim=1)
    torch.testing.assert_close(jacobian.row_norms(losses), expected.float(), atol=0, rtol=1e-5)


@pytest.mark.parametrize("m", [5, 130, 300])
def test_sorted_samples_stay_fast(m):
    model = mlp(3, 4, 2)
    losses = per_sample(model(torch.randn(m, 3))).sort().values
    assert assert_exact(losses, model.parameters()) <= FAST


def test_routing_to_experts_stays_fast_even_if_one_gets_nothing():
    experts = nn.ModuleList(nn.Linear(3, 3) for _ in range(4))
    tokens, choice = torch.randn(18, 3), torch.randint(3, (18,))
    out = torch.zeros(18, 3)
    for at, expert in enumerate(experts):
        chosen = (choice == at).nonzero()[:, 0]
        out = out.index_add(0, chosen, expert(tokens[chosen]))
    assert assert_exact(per_sample(out.view(6, 9)), experts.parameters()) <= FAST


def test_losses_with_zero_gradient_stay_fast(finish):
    model = mlp(3, 4, 2)
    losses = finish(per_sample(model(torch.randn(6, 3))) * torch.tensor([1, 0, 0, 1, 1, 0]))
    assert assert_exact(losses, model.parameters()) <= FAST


def test_a_batch_of_one():
    model = mlp(3, 4, 2)
    assert assert_exact(per_sample(model(torch.randn(1, 3))), model.parameters()) == {"dense"}


@pytest.mark.parametrize(
    "shaped",
    [
        lambda y: y,
        lambda y: y.T,
        lambda y: y.view(6, 2, 2),
        lambda y: list(y.unbind(1)),
        torch.flatten,
        lambda y: torch.cat(y.unbind(1)),
    ],
    ids=[
        "batch by tasks",
        "tasks by batch",
        "three dimensions",
        "a list of tasks",
        "flattened",
        "concatenated",
    ],
)
def test_several_losses_for_each_sample(shaped, finish):
    model = mlp(3, 5, 4)
    assert (
        assert_exact(shaped(finish(model(torch.randn(6, 3)).square())), model.parameters()) <= FAST
    )


def test_outputs_of_different_lengths_from_different_batches():
    model = mlp(3, 5, 1)
    outputs = [model(torch.randn(7, 3)), model(torch.randn(4, 3)).square()]
    assert assert_exact(outputs, model.parameters()) <= FAST


def test_a_physics_informed_residual(finish):
    model, x = mlp(2, 6, 1), torch.randn(5, 2, requires_grad=True)
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    (bend,) = torch.autograd.grad(slope[:, 0].sum(), x, create_graph=True)
    losses = finish((bend[:, 0] + slope[:, 1] - model(x)[:, 0]).square())
    assert assert_exact(losses, model.parameters()) <= FAST
    assert len(jacobian.explain(losses)) == 4  # the points are not among the default inputs


def test_a_regulariser_shared_by_all_losses_stays_fast():
    model = mlp(3, 4, 2)
    losses = per_sample(model(torch.randn(5, 3))) + model[0].weight.square().sum()
    assert assert_exact(losses, model.parameters()) <= FAST


@pytest.mark.parametrize("shaped", [list, torch.stack])
def test_a_few_tasks_take_one_pass_each(shaped):
    trunk, passes = mlp(3, 4, 3), []
    features = trunk(torch.randn(6, 3))
    features.register_hook(passes.append)
    jacobian.gramian(shaped([features[:, task].square().mean() for task in range(3)]))
    assert len(passes) == 3


class Guided(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent.relu()


def rescale_behind_autograds_back(gradient):
    gradient.data.div_(gradient.norm())


HOOKS = {
    "clamp": lambda g: g.clamp(-0.05, 0.05),
    "sign": torch.sign,
    "normalise": lambda g: g / g.norm(),
    "clip if large": lambda g: g if g.norm() < 0.1 else 0.1 * g / g.norm(),
    "in place": lambda g: g.div_(g.norm()),
    "through data": rescale_behind_autograds_back,
    "over the active entries": lambda g: g * g.numel() / g.count_nonzero(),
    "in place, sparing ones": lambda g: g.div_(g.abs().mean()),
    "roll": lambda g: g.roll(1, 0),
    "centre": lambda g: g - g.mean(0),
}


@pytest.mark.sweep
@pytest.mark.parametrize("place", ["site", "branching", "losses", "transpose", "parameter"])
@pytest.mark.parametrize("name", HOOKS)
@pytest.mark.parametrize("m", [5, 10])
def test_hooks_apply_to_each_row(name, place, m):
    first, second = nn.Linear(3, 4), nn.Linear(4, 4)
    transposed = second.weight.t()
    site = first(torch.randn(m, 3))
    branching = site.tanh()
    losses = per_sample(branching @ transposed + branching)
    tensors = {"site": site, "branching": branching, "losses": losses, "transpose": transposed}
    tensors.get(place, second.weight).register_hook(HOOKS[name])
    assert_exact(losses, [*first.parameters(), second.weight])


@pytest.mark.parametrize("kind", ["register_hook", "register_prehook"])
@pytest.mark.parametrize("place", [0, 1, 2])
def test_node_hooks_apply_to_each_row(kind, place):
    model, nodes = mlp(3, 4, 2), []
    hidden = torch.randn(5, 3)
    for layer in model:
        hidden = layer(hidden)
        nodes.append(hidden.grad_fn)
    getattr(nodes[place], kind)(
        lambda grads, *_: tuple(g if g is None else g / g.norm() for g in grads)
    )
    assert_exact(per_sample(hidden), model.parameters())


@pytest.mark.parametrize("name", ["roll", "average"])
def test_a_hook_that_leaves_the_summed_gradient_as_it_is(name):
    layer = nn.Linear(3, 4)
    hidden = layer(torch.randn(5, 3))
    hidden.register_hook(HOOKS.get(name, lambda g: g.mean(0).expand_as(g)))
    assert_exact((hidden + 2 * hidden).sum(1), layer.parameters())


def test_a_pruning_hook_keeps_its_parameter_off_the_dense_path():
    model = mlp(3, 4, 2)
    mask = torch.rand(4, 3) < 0.5
    model[0].weight.register_hook(lambda g: g * mask)
    assert assert_exact(per_sample(model(torch.randn(5, 3))), model.parameters()) <= FAST


def test_a_linear_hook_stays_fast():
    model = mlp(3, 4, 2)
    out = model(torch.randn(5, 3))
    out.register_hook(lambda g: 3 * g)
    assert assert_exact(per_sample(out), model.parameters()) <= FAST


@pytest.mark.real_device
def test_a_hook_that_objects_to_large_gradients_is_served():
    def guard(gradient):
        assert gradient.abs().max() < 1e3

    model = mlp(3, 4, 2)
    out = model(torch.randn(5, 3))
    out.register_hook(guard)
    assert assert_exact(per_sample(out), model.parameters()) <= FAST


def test_a_leak_that_is_faint_in_float16_but_adds_up(device):
    layer = nn.Linear(2, 4).half()
    hidden = layer(torch.rand(16, 4096, 2).half() + 1)
    signs = torch.randn(16, 4096, 4).sign().half()
    losses = ((hidden - hidden.mean((0, 1)) / 8) * signs).float().sum((1, 2))
    assert [route.path for route in jacobian.explain(losses)] == ["dense", "dense"]


def test_guided_backpropagation():
    model = mlp(3, 4, 2)
    losses = Guided.apply(model(torch.randn(6, 3))).sin().sum(1)
    assert assert_exact(losses, model.parameters()) <= FAST


def test_a_cotangent_that_is_overwritten_further_down():
    layer, bias = nn.Linear(3, 4), nn.Parameter(torch.randn(4))
    hidden = layer(torch.randn(5, 3)).clone()
    hidden.register_hook(lambda g: g.mul_(2))
    assert_exact(per_sample(hidden + bias), [*layer.parameters(), bias])


@pytest.mark.parametrize("scale", [1e-3, 1e-7, 1e-12, 1e-30])
@pytest.mark.parametrize("has_own_sample", [True, False])
@pytest.mark.parametrize("seed", range(4))
def test_a_small_objective_cannot_hide_in_another_ones_sample(scale, has_own_sample, seed):
    torch.manual_seed(seed)
    layer, partner, scales = nn.Linear(8, 5).float(), torch.arange(16), torch.ones(16).float()
    small, other = torch.randperm(16)[:2].tolist()
    partner[small], scales[small] = other, scale
    hidden = layer(torch.randn(16, 8).float())
    losses = Opaque.apply(scales * (has_own_sample * hidden + hidden[partner]).sin().sum(1))
    (actual,), (expected,) = (
        jacobian.jac(losses, layer.weight, retain_graph=True),
        loop_rows(losses, [layer.weight]),
    )
    assert_near(actual[small], expected[small], 1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_objectives_of_very_different_sizes_stay_fast(dtype):
    layer, scales = nn.Linear(8, 5).to(dtype), torch.logspace(-1, 2, 12)
    scales[3] = 0
    losses = Opaque.apply(scales * layer(torch.randn(12, 8).to(dtype)).sum(1))
    assert set(paths(losses, layer).values()) <= FAST


@pytest.mark.parametrize("narrow", [torch.float8_e5m2, torch.float8_e4m3fn, torch.bfloat16])
def test_a_narrow_cast_elsewhere_does_not_loosen_the_measurement(narrow):
    first, last = nn.Linear(8, 16), nn.Linear(16, 1)
    hidden = first(torch.randn(16, 8))
    hidden = hidden + 1e-3 * hidden.roll(1, 0)
    losses = 0.01 * F.linear(Opaque.apply(hidden), last.weight.to(narrow).double()).square().sum(1)
    assert assert_exact(losses, first.parameters()) == {"dense"}


class Unordered(torch.autograd.Function):
    """Adds terms that nearly cancel in a new order each time, as atomic additions do."""

    @staticmethod
    def forward(ctx, x):
        ctx.terms = 30 * torch.randn(32, *x.shape, dtype=x.dtype)
        ctx.terms += 1 / 32 - ctx.terms.mean(0)
        return x.clone()

    @staticmethod
    def backward(ctx, cotangent):
        return sum((cotangent * ctx.terms)[torch.randperm(32)])


def test_unordered_additions_stay_fast():
    layer = nn.Linear(3, 8).float()
    losses = per_sample(Unordered.apply(layer(torch.randn(12, 3).float())))
    assert assert_exact(losses, layer.parameters(), 1e-3) <= FAST


def test_a_flux_that_cancels_in_the_sum_does_not_hide_behind_a_large_weight():
    model = mlp(3, 8, 2).float()
    for source in range(12):
        y = model(torch.randn(12, 3).float())
        residuals = y[:, 0].clone()
        residuals[source - 1] += y[source, 1]
        residuals[source - 2] -= y[source, 1]
        assert "dense" in assert_exact(residuals, model.parameters(), 1e-5)


def test_a_shallow_network_below_a_pooling_matrix_is_measured_and_not_pushed():
    model, pool = mlp(3, 16, 16), F.one_hot(torch.arange(36) % 12).T.double()
    losses = per_sample(pool @ model(torch.randn(36, 3)))
    assert assert_exact(losses, model.parameters()) <= {"factors", "rows"}


class Auxiliary(torch.autograd.Function):
    """Adds the gradient of a balancing loss to every pass that comes by."""

    @staticmethod
    def forward(ctx, x, loss):
        return x.clone()

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent, torch.ones(())


def test_a_function_that_adds_to_zeros_acts_only_in_the_rows_that_reach_it():
    model = mlp(3, 4, 2)
    outputs = [model(torch.randn(2, 3)) for _ in range(12)]
    assert_exact([Auxiliary.apply(y, y.square().mean()).sum() for y in outputs], model.parameters())


@pytest.mark.parametrize("hook", [lambda g: g + 1, lambda g: g / g.norm()])
def test_a_hook_on_one_head_stays_out_of_the_other_heads_rows(hook):
    heads = nn.ModuleList([nn.Linear(3, 1), nn.Linear(3, 1)])
    heads[0].weight.register_hook(hook)
    outputs = [head(torch.randn(6, 3)) for head in heads]
    assert assert_exact(outputs, heads.parameters()) <= FAST


def test_a_hook_on_an_expert_without_tokens_still_runs():
    busy, idle, nobody = nn.Linear(3, 2), nn.Linear(3, 2), torch.zeros(12, dtype=torch.bool)
    idle.weight.register_hook(lambda g: g + 1)
    x = torch.randn(12, 3)
    losses = per_sample(busy(x).index_put((nobody,), idle(x[nobody])))
    assert assert_exact(losses, [*busy.parameters(), *idle.parameters()]) <= FAST


def with_a_hook_that_adds(hidden):
    hidden.register_hook(lambda g: g + 1)
    return hidden


@pytest.mark.parametrize(
    "branch",
    [
        lambda hidden, nobody: with_a_hook_that_adds(hidden)[nobody],
        lambda hidden, nobody: Auxiliary.apply(hidden, hidden.square().mean())[nobody],
        lambda hidden, nobody: Auxiliary.apply(hidden[nobody], hidden.square().mean()),
    ],
    ids=["hook", "function", "function of nothing"],
)
@pytest.mark.parametrize("alone", [False, True])
def test_what_is_added_to_zeros_counts_in_a_branch_that_selects_nothing(branch, alone):
    busy, idle, nobody = nn.Linear(3, 3), nn.Linear(3, 3), torch.zeros(12, dtype=torch.bool)
    x = torch.randn(12, 3)
    picked = branch(idle(x).tanh(), nobody)
    losses = per_sample((x if alone else busy(x)).index_put((nobody,), picked))
    assert_exact(losses, [*busy.parameters(), *idle.parameters()])

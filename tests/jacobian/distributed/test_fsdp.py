"""Under FSDP2 the shards of `.grad` are those of one process on all the data."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradwright import jacobian
from gradwright.jacobian import aggregate_backward, aggregation, weighted_loss
from gradwright.jacobian.aggregation import ClippedMean, Mean, UPGrad
from tests.costs import relative_costs
from tests.jacobian.distributed.common import (
    batches,
    both_sizes,
    losses_of,
    modes,
    network,
    refused,
    whole_jacobian,
    world,
)
from tests.jacobian.distributed.job import on_every_rank
from tests.jacobian.distributed.test_exchange import Tasks, labels
from tests.jacobian.reference import Apply, Opaque, as_matrix, assert_near, flat_grads, loop_rows

fsdp = pytest.importorskip("torch.distributed.fsdp")


def shard(model, parts, **options):
    """Shard `parts` and the root, and return the trainable parameters."""
    mesh = options.pop("mesh", None) or dist.DeviceMesh.from_group(dist.group.WORLD, "cpu")
    for module in [*parts, model]:
        fsdp.fully_shard(module, mesh=mesh, **options)
    return [param for param in model.parameters() if param.requires_grad]


def whole(tensors):
    return torch.cat([tensor.detach().full_tensor().flatten() for tensor in tensors])


def aggregator_for(rows):
    return UPGrad() if rows == "shared" else ClippedMean(0.5)


def by_aggregate_backward(losses, aggregator, **options):
    return aggregate_backward(losses, aggregator, **options)


def by_weighted_loss(losses, aggregator, **options):
    weighted_loss(losses, aggregator, **options).backward()


ways = pytest.mark.parametrize("way", [by_aggregate_backward, by_weighted_loss])


def train(job, model, twin, params, losses, data, rows, way, tolerance=1e-9):
    """Take optimiser steps of two micro-batches each, beside `twin` on one process."""
    theirs = [param for param in twin.parameters() if param.requires_grad]
    optimizers = [torch.optim.SGD(own, 0.05, momentum=0.5) for own in (params, theirs)]
    for inputs in (None, params, model):
        expected = 0
        for last in (False, True):
            parts = data()
            everything = [torch.cat(part) for part in zip(*parts, strict=True)]
            matrix = as_matrix(loop_rows(losses(twin, everything, rows), theirs))
            expected += aggregator_for(rows)(matrix)
            model.set_requires_gradient_sync(last)
            own = losses(model, parts[job.rank], rows)
            way(own, aggregator_for(rows), inputs=inputs, **world(rows))
        assert_near(whole(param.grad for param in params), expected, tolerance)
        for param, part in zip(theirs, expected.split([p.numel() for p in theirs]), strict=True):
            param.grad = part.view_as(param).to(param)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_near(whole(params), nn.utils.parameters_to_vector(theirs), tolerance)


@pytest.mark.sweep
@ways
@modes
@pytest.mark.parametrize(
    ("job", "layers", "reshard"),
    [(2, [0, 3], None), (3, [0], True), (3, [], False)],
    indirect=["job"],
)
@on_every_rank
def test_training_matches_one_process(job, way, rows, layers, reshard):
    twin = copy.deepcopy(model := network())
    params = shard(model, [model[at] for at in layers], reshard_after_forward=reshard)
    sizes = [4] * job.size if rows == "shared" else [3, 0, 2][: job.size]
    train(job, model, twin, params, losses_of, lambda: batches(sizes), rows, way)


def sequence_losses(model, batch, rows):
    (tokens,) = batch
    logits = model(tokens[:, :-1], use_cache=False).logits.float()
    each = nn.functional.cross_entropy(logits.mT, tokens[:, 1:], reduction="none")
    return each.mean(0 if rows == "shared" else 1)


@pytest.mark.slow
@ways
@modes
@pytest.mark.parametrize(
    ("job", "features"),
    [
        (2, "tied"),
        (3, "tied checkpoint"),
        (2, "tied bf16"),
        (3, "lora"),
        (2, "lora checkpoint bf16"),
    ],
    indirect=["job"],
)
@on_every_rank
def test_a_hugging_face_decoder(job, way, rows, features):
    import peft
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=17,
        hidden_size=16,
        intermediate_size=20,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.2,
        tie_word_embeddings="tied" in features,
    )
    model = transformers.LlamaForCausalLM(config).float()
    layers, options = list(model.model.layers), {}
    if "lora" in features:
        lora = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        model = peft.get_peft_model(model, lora)
    twin = copy.deepcopy(model).double()
    if "checkpoint" in features:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if "bf16" in features:
        options["mp_policy"] = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    params = shard(model, layers, **options)
    sizes = [2] * job.size if rows == "shared" else [2, 1, 3][: job.size]

    def data():
        return [(torch.randint(17, (size, 4)),) for size in sizes]

    tolerance = 16 * torch.finfo(torch.bfloat16).eps if "bf16" in features else 1e-4
    train(job, model, twin, params, sequence_losses, data, rows, way, tolerance)


@both_sizes
@on_every_rank
def test_a_task_may_be_absent_on_some_ranks(job):
    twin, ours = copy.deepcopy(model := Tasks()), slice(4 * job.rank, 4 * job.rank + 4)
    params, seen = shard(model, [model.trunk]), []
    for presence in [("a", "ca", "c"), ("ab", "c", "abc")]:
        x, labelled = torch.randn(4 * job.size, 4), labels(presence[: job.size])
        expected = aggregate_backward(
            twin(x, labelled)[1], UPGrad(), local=True, report=seen.append
        )
        _, losses = model(x[ours], {name: mask[ours] for name, mask in labelled.items()})
        scaled = {name: None if loss is None else 8 * loss for name, loss in losses.items()}
        options = {"loss_scale": 8, "report": seen.append, **world("shared")}
        torch.testing.assert_close(aggregate_backward(scaled, UPGrad(), **options), expected)
        assert_near(seen[-1].gramian, seen[-2].gramian)
        actual = whole(param.grad for param in params if param.grad is not None)
        assert_near(
            actual / 8, flat_grads(p for p in twin.parameters() if p.grad is not None), 1e-9
        )


class Experts(nn.Sequential):
    def forward(self, x, chosen):
        return self[chosen](x).tanh()


@ways
@modes
@pytest.mark.parametrize("precision", [None, torch.float32])
@on_every_rank
def test_ranks_may_use_different_parameters_of_one_layer(job, way, rows, precision):
    class Routed(nn.Sequential):
        def forward(self, x, chosen):
            return self[2](self[1](self[0](x), chosen))

    model = Routed(nn.Linear(4, 4), Experts(*(nn.Linear(4, 4) for _ in range(3))), nn.Linear(4, 2))
    twin, expected, dim = copy.deepcopy(model), 0, int(rows == "sharded")
    params = shard(model, [model[1]], mp_policy=fsdp.MixedPrecisionPolicy(precision))
    for last, routes in [(False, (0, 1, 1)), (True, (2, 2, 0))]:
        x = torch.randn(job.size, 3, 4)
        losses = torch.cat(list(map(twin, x, routes))).square().mean(dim)
        expected += aggregator_for(rows)(as_matrix(loop_rows(losses, list(twin.parameters()))))
        model.set_requires_gradient_sync(last)
        own = model(x[job.rank], routes[job.rank]).square().mean(dim)
        way(own, aggregator_for(rows), **world(rows))
    assert_near(whole(param.grad for param in params), expected, 1e-4 if precision else 1e-9)


@modes
@on_every_rank
def test_some_inputs_only_after_two_forward_calls(job, rows):
    twin, data = copy.deepcopy(model := network()), [batches([2] * job.size) for _ in range(2)]
    params = shard(model, [model[0], model[3]])
    matrix = sum(whole_jacobian(twin, parts, rows) for parts in data)[:, :30]
    losses = sum(losses_of(model, parts[job.rank], rows) for parts in data)
    aggregate_backward(losses, aggregator_for(rows), inputs=model[0], **world(rows))
    assert_near(whole(param.grad for param in params[:2]), aggregator_for(rows)(matrix), 1e-9)
    assert all(param.grad is None for param in params[2:])


@modes
@both_sizes
@on_every_rank
def test_a_failure_in_the_middle_of_a_pass_is_raised_on_all_ranks(job, rows):
    twin, data = copy.deepcopy(model := network()), batches([3] * job.size)
    params, passes = shard(model, [model[0], model[3]]), []

    def fail_in_the_second_pass(module, inputs, output):
        if job.rank == 1:
            output.register_hook(lambda g: passes.append(1) or g * (1 // (2 - len(passes))))

    with model[2].register_forward_hook(fail_in_the_second_pass):
        losses = losses_of(model, data[job.rank], rows)
    with refused(job, model, "by zero", ZeroDivisionError if job.rank == 1 else RuntimeError):
        aggregate_backward(losses, aggregator_for(rows), **world(rows))
    assert all(param.grad is None for param in params)
    aggregate_backward(losses_of(model, data[job.rank], rows), aggregator_for(rows), **world(rows))
    expected = aggregator_for(rows)(whole_jacobian(twin, data, rows))
    assert_near(whole(param.grad for param in params), expected, 1e-9)


@on_every_rank
def test_ranks_that_use_different_sharded_modules_are_refused(job):
    model = Tasks()
    shard(model, [model.trunk, *model.heads.values()])
    _, losses = model(torch.randn(4, 4), labels(["abc"]))
    with refused(job, model, "the same sharded modules"):
        aggregate_backward(losses | {"abc"[job.rank]: None}, UPGrad(), **world("shared"))


@on_every_rank
def test_other_combinations_are_refused_by_name(job):
    model, gain = network(), nn.Parameter(torch.ones(()))
    params = shard(model, [model[0]])
    output = model(torch.randn(5, 4))
    usual = {"losses": output.square().mean(0), "aggregator": Mean(), **world("shared")}
    for change in [
        {"aggregator": aggregation.TrimmedMean(1)},
        {"at": output},
        {"losses": gain * output.mean(0)},
        {"losses": output.mean(0) + params[0].full_tensor().sum()},
        {"group": None, "rows": None, "local": True},
    ]:
        with refused(job, model, "FSDP2", (RuntimeError, TypeError)):
            aggregate_backward(**usual | change)
    for call in (jacobian.backward, jacobian.gramian):
        with refused(job, model, "FSDP2"):
            call(output)
    offloaded = network()
    shard(offloaded, [], offload_policy=fsdp.CPUOffloadPolicy(pin_memory=False))
    with refused(job, offloaded, "CPUOffloadPolicy"):
        aggregate_backward(offloaded(torch.randn(4)), Mean(), **world("shared"))


class Block(nn.Sequential):
    def __init__(self, width, *middle):
        super().__init__(nn.LayerNorm(width), nn.Linear(width, width), *middle, nn.Tanh())

    def forward(self, x):
        return x + super().forward(x)


class Stack(nn.Module):
    """Token and position embeddings, blocks that may be checkpointed, and a tied head."""

    def __init__(self, depth=3, width=8, middle=tuple, checkpointed=False):
        super().__init__()
        self.tokens, self.places = nn.Embedding(11, width), nn.Parameter(torch.randn(64, width))
        self.blocks = nn.ModuleList(Block(width, *middle()) for _ in range(depth))
        self.checkpointed = checkpointed

    def forward(self, tokens):
        x = self.tokens(tokens) + self.places[: tokens.shape[1]].sin()
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpointed else block(x)
        return (x @ self.tokens.weight.T).logsumexp(2).mean(1)


@contextlib.contextmanager
def counting_calls(owner, name):
    with mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name)) as calls:
        yield calls


OBJECTIVES = {
    "samples": ("sharded", lambda each: each),
    "groups": ("shared", lambda each: each.view(-1, 2).mean(0)),
    "mixes": (
        "shared",
        lambda each: (torch.arange(12.0).view(3, 4).cos() * each.view(-1, 4)[:, None]).mean((0, 2)),
    ),
}


@pytest.mark.sweep
@ways
@pytest.mark.parametrize("objectives", OBJECTIVES)
@pytest.mark.parametrize(
    ("job", "mesh", "checkpointed"),
    [(2, (2,), False), (2, (2,), True), (4, (4,), False), (4, (2, 2), True)],
    indirect=["job"],
)
@on_every_rank
def test_factors_serve_in_two_passes(job, way, objectives, mesh, checkpointed):
    twin, seen = copy.deepcopy(model := Stack(checkpointed=checkpointed)), []
    mesh = dist.init_device_mesh("cpu", mesh, mesh_dim_names=("copies", "shards")[-len(mesh) :])
    params, (rows, losses_from) = shard(model, model.blocks, mesh=mesh), OBJECTIVES[objectives]
    for _ in range(2):
        tokens = torch.randint(11, (job.size, 4, 5))
        matrix = as_matrix(loop_rows(losses_from(twin(tokens.flatten(0, 1))), [*twin.parameters()]))
        model.zero_grad()
        with counting_calls(type(model.blocks[0]._get_fsdp_state()), "_pre_backward") as entered:
            losses = losses_from(model(tokens[job.rank]))
            way(losses, UPGrad(), report=seen.append, **world(rows))
        assert (
            sum(call.args[0] is model.blocks[0]._get_fsdp_state() for call in entered.mock_calls)
            == 2
        )
        assert_near(seen[-1].gramian, matrix @ matrix.T)
        assert_near(whole(param.grad for param in params), UPGrad()(matrix), 1e-9)


def mixing():
    class Neighbours(Opaque):
        @staticmethod
        def backward(ctx, cotangent):
            return cotangent + cotangent.roll(1, 0)

    return [Apply(Neighbours.apply)]


MIDDLES = {
    "nothing": tuple,
    "a custom Function": lambda: [Apply(Opaque.apply)],
    "a Function that mixes samples": mixing,
    "batch norm": lambda: [nn.BatchNorm1d(5)],
    "weight norm": lambda: [nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))],
}


@pytest.mark.sweep
@pytest.mark.parametrize("aggregator", [UPGrad(), ClippedMean(0.5)], ids=repr)
@pytest.mark.parametrize("middle", MIDDLES)
@pytest.mark.parametrize(
    ("job", "mesh", "sizes"), [(2, (2,), [3, 2]), (4, (2, 2), [2, 1, 3, 0])], indirect=["job"]
)
@on_every_rank
def test_sharded_rows_of_any_model_and_any_numbers(job, middle, aggregator, mesh, sizes):
    twin = copy.deepcopy(model := Stack(2, middle=MIDDLES[middle]))
    mesh = dist.init_device_mesh("cpu", mesh, mesh_dim_names=("copies", "shards")[-len(mesh) :])
    params, tokens = shard(model, model.blocks, mesh=mesh), torch.randint(11, (job.size, 3, 5))
    losses = [twin(own)[:size] for own, size in zip(tokens, sizes, strict=True)]
    matrix = as_matrix(loop_rows(losses, list(twin.parameters())))
    aggregate_backward(model(tokens[job.rank])[: sizes[job.rank]], aggregator, **world("sharded"))
    assert_near(whole(param.grad for param in params), aggregator(matrix), 1e-9)


@pytest.mark.parametrize("job", [4], indirect=True)
@on_every_rank
def test_hsdp_with_a_pass_for_each_task(job):
    twin, data, seen = copy.deepcopy(model := network()), batches([3] * job.size), []
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "shards"))
    params, matrix = shard(model, [model[0]], mesh=mesh), whole_jacobian(twin, data, "shared")
    losses = list(losses_of(model, data[job.rank], "shared"))
    aggregate_backward(losses, ClippedMean(0.1), report=seen.append, **world("shared"))
    assert_near(seen[0].gramian, matrix @ matrix.T)
    assert_near(whole(param.grad for param in params), ClippedMean(0.1)(matrix), 1e-9)


@pytest.mark.parametrize("job", [2], indirect=True)
@on_every_rank
def test_a_step_costs_under_twice_the_arithmetic_and_keeps_few_layers(job):
    model, tokens = Stack(48, 64, checkpointed=True), torch.randint(11, (4, 64))
    shard(model, model.blocks)
    costs = relative_costs(
        model, lambda: model(tokens), lambda y: aggregate_backward(y, UPGrad(), **world("sharded"))
    )
    assert costs.arithmetic <= 2, costs
    assert costs.peak <= 1.5, costs


@on_every_rank
def test_an_auxiliary_loss_from_inside_a_sharded_block(job):
    class Routing(nn.Linear):
        def forward(self, x):
            scores = super().forward(x)
            self.balance = scores.logsumexp(1).square().mean()
            return x * scores.softmax(1)

    def losses(model, x):
        return [model(x).square().mean(), model[1].balance]

    twin = copy.deepcopy(model := nn.Sequential(nn.Linear(4, 4), Routing(4, 4), nn.Linear(4, 2)))
    params, x = shard(model, [model[1]]), torch.randn(job.size, 3, 4)
    matrix = as_matrix(loop_rows(losses(twin, x.flatten(0, 1)), list(twin.parameters())))
    aggregate_backward(losses(model, x[job.rank]), UPGrad(), **world("shared"))
    assert_near(whole(param.grad for param in params), UPGrad()(matrix), 1e-9)


@modes
@on_every_rank
def test_a_leaf_that_is_no_parameter_gets_what_the_weighted_loss_gives_it(job, rows):
    model, (x, y) = network(), batches([4] * job.size)[job.rank]
    shard(model, [model[0]])
    found = []
    for way in (by_aggregate_backward, by_weighted_loss):
        leaf = x.clone().requires_grad_()
        way(losses_of(model, (leaf, y), rows), UPGrad(), **world(rows))
        found.append(leaf.grad)
    assert_near(*found)


class Clipping(nn.Module):
    def forward(self, h):
        h.register_hook(lambda g: g.clamp(-0.05, 0.05))
        return h.tanh()


@pytest.mark.parametrize("job", [2], indirect=True)
@pytest.mark.parametrize("by_norms", [False, True])
@pytest.mark.parametrize(("sizes", "mixes"), [([3, 4], False), ([1, 1], False), ([3, 4], True)])
@on_every_rank
def test_a_hook_that_clips_sees_each_row_as_it_is(job, by_norms, sizes, mixes):
    middle = nn.BatchNorm1d(6) if mixes else nn.Identity()  # With it no factors are tried.
    model = nn.Sequential(nn.Linear(4, 6), Clipping(), middle, nn.Linear(6, 3))
    aggregator, data = ClippedMean(0.5) if by_norms else UPGrad(), batches(sizes)
    matrices = [whole_jacobian(copy.deepcopy(model), [own], "sharded") for own in data]
    expected = aggregator(torch.cat(matrices))
    params = shard(model, [model[0]])
    aggregate_backward(losses_of(model, data[job.rank], "sharded"), aggregator, **world("sharded"))
    assert_near(whole(param.grad for param in params), expected, 1e-9)

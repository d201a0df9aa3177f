"""Rows travel in buckets, and named objectives, `at` and `weighted_loss` work across ranks."""

import contextlib
import copy
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from gradwright import jacobian
from gradwright.jacobian import aggregate_backward, aggregation, jac_to_grad, mtl_backward
from gradwright.jacobian._api.gramians import problem
from gradwright.jacobian._compute import streamed
from gradwright.jacobian._compute.core import Differentiation
from gradwright.jacobian._distributed import exchange
from gradwright.jacobian._distributed.columns import Columns
from gradwright.jacobian._distributed.ranks import Declaration, Ranks
from gradwright.jacobian._graph.passes import differentiating
from gradwright.jacobian._linalg import outer
from gradwright.jacobian._linalg.matrix import Jacobian
from gradwright.jacobian._linalg.rows import FactoredRows
from gradwright.jacobian.aggregation import ClippedMean, GradDrop, GradVac, Mean, UPGrad
from tests.jacobian.distributed.common import (
    assert_identical_on_all_ranks,
    batches,
    both_sizes,
    descend,
    losses_of,
    modes,
    network,
    refused,
    whole_jacobian,
    world,
)
from tests.jacobian.distributed.job import on_every_rank
from tests.jacobian.reference import Opaque, as_matrix, assert_near, flat_grads, loop_rows


class Assorted(nn.Module):
    """Its rows come in every form: dense, factored, one-hot, permuted, by regions and shared."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(13, 12), nn.LayerNorm(12)
        self.conv = nn.Conv1d(12, 24, 2, groups=2)
        self.experts = nn.Parameter(torch.randn(3, 24, 12) / 5)
        self.turned = nn.Parameter(torch.randn(3, 12, 4) / 5)
        self.phase = nn.Parameter(torch.randn(2, 6, dtype=torch.complex128))

    def forward(self, tokens):
        hidden = self.conv(self.norm(self.embed(tokens)).mT)[..., 0].tanh()
        hidden = (hidden @ self.experts[0]).sin() + hidden @ self.experts[2]
        hidden = (hidden @ self.turned.permute(1, 0, 2).flatten(1)) * self.phase.abs().flatten()
        return (hidden @ self.embed.weight.T).logsumexp(1) + self.conv.weight.square().sum()


def test_any_range_of_columns_is_that_of_the_dense_jacobian(in_float64):
    model = Assorted()
    losses = model(torch.randint(13, (10, 2)))
    request, objectives = problem(losses, "losses", model, "auto")
    with differentiating(request):
        whole = Differentiation(request, objectives).jacobian()
    kinds = {type(block).__name__ for block in whole.blocks.values()}
    assert kinds >= {"DenseRows", "FactoredRows", "RegionRows", "SharedRows"}
    rows = loop_rows(losses, request.inputs)
    expected = as_matrix([torch.view_as_real(x) if x.is_complex() else x for x in rows])
    for width in (7, 50, 331):
        parts = [torch.empty(10, width) for _ in range(0, expected.shape[1], width)]
        for at, part in enumerate(parts):
            Columns(whole).write(part, at * width)
        assert_near(
            torch.cat(parts, 1), nn.functional.pad(expected, (0, -expected.shape[1] % width))
        )


def test_a_range_of_factored_columns_forms_little_more_than_itself():
    left, right, formed = torch.randn(3, 2, 1, 500), torch.randn(3, 2, 1, 40), []
    parts = outer.Outer(left, right), outer.Outer(torch.randint(500, (3, 2, 1, 1)), right, 500)
    as_kernels = [part.reshape((500, 5, 8)).permute((0, 2, 1)) for part in parts]
    rows, matrices = FactoredRows(as_kernels), outer.matrices
    whole, target = Jacobian(3, [torch.empty(500, 8, 5)], {0: rows}), torch.empty(3, 100)
    with mock.patch.object(outer, "matrices", lambda *a: formed.append(matrices(*a)) or formed[-1]):
        Columns(whole).write(target, 1234)
    assert_near(target, rows.dense().flatten(1)[:, 1234:1334], 1e-6)
    assert max(part.numel() for part in formed) <= 2 * target.numel()


def test_graddrop_draws_alike_however_many_columns_are_shared_out():
    matrix, parts = torch.randn(2, 2**20 + 100), []
    for start, stop in [(0, matrix.shape[1]), (0, 50), (50, 2**20 + 10), (2**20 + 10, None)]:
        torch.manual_seed(1)
        parts.append(GradDrop().columns(matrix[:, start:stop], start, matrix.shape[1]))
    assert torch.equal(parts[0], torch.cat(parts[1:]))


@contextlib.contextmanager
def payloads():
    """Yield a list that gets the name and the bytes sent of each large collective."""
    sent = []

    def spy(name, at):
        real = getattr(dist, name)
        return lambda *args, **options: (
            sent.append((name, args[at].nbytes, args[at].is_floating_point()))
            or real(*args, **options)
        )

    with mock.patch.multiple(
        dist, all_to_all_single=spy("all_to_all_single", 1), all_reduce=spy("all_reduce", 0)
    ):
        yield sent
    sent[:] = [(name, size) for name, size, is_data in sent if is_data]


@modes
@pytest.mark.parametrize("aggregator", [UPGrad(), ClippedMean(0.5), GradDrop()], ids=repr)
@on_every_rank
def test_small_buckets_give_the_same_update(job, rows, aggregator):
    model, sizes = Assorted(), [4] * job.size if rows == "shared" else [4, 0, 2]
    tokens, params = [torch.randint(13, (size, 2)) for size in sizes], list(model.parameters())

    def real(tensors):
        return as_matrix([torch.view_as_real(x) if x.is_complex() else x for x in tensors])

    matrix = real(loop_rows(model(torch.cat(tokens)), params))
    with torch.random.fork_rng(devices=[]):
        expected = aggregator(matrix.unflatten(0, (-1, 4)).mean(0) if rows == "shared" else matrix)
    with mock.patch.object(exchange, "BUCKET_BYTES", 4096), payloads() as sent:
        aggregate_backward(model(tokens[job.rank]), aggregator, inputs=model, **world(rows))
    assert_near(real([param.grad[None] for param in params])[0], expected, 1e-9)
    assert len(sent) > 4
    assert max(size for _, size in sent) <= 4096


@modes
@on_every_rank
def test_traffic_is_as_documented(job, rows):
    model = network()
    counts = [3] * job.size if rows == "shared" else [4, 11, 2]
    m, n = 3 if rows == "shared" else sum(counts), sum(p.numel() for p in model.parameters())
    batch = batches(counts)[job.rank]

    def traffic(aggregator):
        with payloads() as sent:
            aggregate_backward(losses_of(model, batch, rows), aggregator, **world(rows))
        return [size // 8 for _, size in sent]

    assert traffic(UPGrad()) == [counts[job.rank] * n, m * m, n]
    if rows == "sharded":
        assert traffic(Mean()) == [m, n]


@pytest.mark.parametrize("aggregator", [UPGrad(), aggregation.TrimmedMean(1)], ids=repr)
@both_sizes
@on_every_rank
def test_no_allocation_can_fail_on_one_rank_alone(job, aggregator):
    model, data = network(), batches([4] * job.size)
    lacking = mock.Mock(side_effect=torch.OutOfMemoryError("no room"))
    places = [(torch, "empty"), (Columns, "write"), (exchange, "laid_out_like")]
    if isinstance(aggregator, UPGrad):
        places += [(Jacobian, "gramian"), (Jacobian, "combine")]
    for owner, name in places:
        jacobian.backward(losses_of(model, data[job.rank], "shared"))
        patch = mock.patch.object(owner, name, lacking) if job.rank else contextlib.nullcontext()
        with refused(job, model, "no room"), patch:
            try:
                jac_to_grad(model, aggregator, **world("shared"))
            finally:
                jacobian.clear_jacs(model)


@on_every_rank
def test_the_ranks_agree_as_often_for_many_buckets_as_for_one(job):
    model, batch, counts = network(), batches([3] * job.size)[job.rank], []
    for size in (2**24, 256):
        with (
            mock.patch.object(exchange, "BUCKET_BYTES", size),
            mock.patch.object(Ranks, "meet", autospec=True, side_effect=Ranks.meet) as meet,
        ):
            aggregate_backward(losses_of(model, batch, "sharded"), UPGrad(), **world("sharded"))
        counts.append(meet.call_count)
    assert counts[0] == counts[1]


@pytest.mark.parametrize("aggregator", [UPGrad(), ClippedMean(0.5)], ids=repr)
@pytest.mark.parametrize("hooked", [False, True])
@modes
@on_every_rank
def test_ranks_that_cannot_keep_their_rows_trade_them_during_the_pass(
    job, rows, aggregator, hooked
):
    model, data = network(), batches([4] * job.size)
    matrix = whole_jacobian(model, data, rows)
    if hooked and job.rank == 1:  # It changes nothing, but refutes the pass that it is found in.
        model[0].register_forward_hook(lambda _, x, y: y.register_hook(torch.clone) and None)
    losses = losses_of(model, data[job.rank], rows)
    with mock.patch.object(streamed, "piece_size", return_value=0):
        aggregate_backward(losses, aggregator, max_memory=0 if job.rank else None, **world(rows))
    assert_near(flat_grads(model.parameters()), aggregator(matrix), 1e-9)


@both_sizes
@on_every_rank
def test_equal_parameters_are_matched_by_their_place_in_a_module_or_refused(job):
    norms, data = nn.ModuleList(nn.LayerNorm(3) for _ in range(2)), torch.randn(job.size, 5, 3)

    def losses(first, second):
        return second(first(data[job.rank]).sin()).square().mean(0)

    with refused(job, norms, "the default `inputs`"):
        aggregate_backward(losses(*norms[:: 1 if job.rank else -1]), Mean(), **world("shared"))
    aggregate_backward(losses(*norms), Mean(), **world("shared"))
    loose = [nn.Parameter(torch.zeros(3)).add for _ in range(2)]
    with pytest.raises((ValueError, RuntimeError), match=r"equal values.*Pass `inputs`"):
        aggregate_backward(losses(*loose), Mean(), **world("shared"))


@on_every_rank
def test_a_collective_in_a_custom_backward_is_refused(job):
    class Summed(Opaque):
        @staticmethod
        def backward(ctx, cotangent):
            dist.all_reduce(cotangent := cotangent.contiguous())
            return cotangent

    model = network()
    with refused(job, model, "SummedBackward calls `all_reduce`"):
        aggregate_backward(Summed.apply(model(torch.randn(4, 4))), Mean(), **world("shared"))


def test_messages_go_to_the_groups_device_or_else_the_models():
    class Group:
        bound_device_id = None

    on = [SimpleNamespace(device=torch.device(name)) for name in ("cpu", "cuda:3")]
    nccl = {"get_backend_config": lambda _: "cuda:nccl", "get_rank": id, "get_world_size": id}
    with mock.patch.multiple(dist, **nccl):
        ranks = Ranks(group := Group(), "shared", False)
        ranks.locate(on)
        assert ranks.device == Ranks(group, "shared", False).device == torch.device("cuda:3")
        group.bound_device_id = torch.device("cuda:1")
        (ranks := Ranks(group, "shared", False)).locate(on)
        assert ranks.device == torch.device("cuda:1")


def test_default_inputs_are_compared_for_one_wait():
    model, fetch = network(), torch.Tensor.cpu
    fetched = []
    with mock.patch.object(torch.Tensor, "cpu", lambda x: fetched.append(x) or fetch(x)):
        Declaration().describe_found("inputs", list(model.parameters()), None)
    assert len(fetched) == 1


class Tasks(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(4, 6), nn.Tanh())
        self.heads = nn.ModuleDict({name: nn.Linear(6, 1) for name in "abc"})

    def forward(self, x, labelled):
        """Return the features, and each task's mean loss over its `labelled` samples."""
        features, losses = self.trunk(x), dict.fromkeys(labelled)
        for name, mask in labelled.items():
            if mask.any():
                losses[name] = (self.heads[name](features) - x[:, :1])[mask].square().mean()
        return features, losses


def labels(presence):
    """Given the tasks of each rank, which has 4 samples, return a mask for each task."""
    return {n: torch.tensor([n in own for own in presence]).repeat_interleave(4) for n in "abc"}


def by_parameters(model, features, losses, aggregator, **options):
    return aggregate_backward(losses, aggregator, inputs=model, **options)


def by_features(model, features, losses, aggregator, **options):
    return aggregate_backward(losses, aggregator, inputs=model, at=features, **options)


def by_jacs(model, features, losses, aggregator, **options):
    jacobian.backward(losses, inputs=model)
    return jac_to_grad(model, aggregator, **options)


def by_heads(model, features, losses, aggregator, **options):
    mtl_backward(losses, features, tasks_params=model.heads, **options)
    return jac_to_grad(model, aggregator, **options)


@pytest.mark.parametrize("way", [by_parameters, by_features, by_jacs, by_heads])
@both_sizes
@on_every_rank
def test_a_task_may_be_absent_on_some_ranks(job, way):
    model, ours = Tasks(), slice(4 * job.rank, 4 * job.rank + 4)
    twin, aggregator, oracle = copy.deepcopy(model), GradVac(), GradVac()
    for presence in [("abc",) * 3, ("a", "ca", "c"), ("bc", "", "b"), ("ab", "c", "abc")]:
        x, labelled = torch.randn(4 * job.size, 4), labels(presence[: job.size])
        with torch.random.fork_rng(devices=[]):
            expected = way(twin, *twin(x, labelled), oracle, local=True)
        order = "cba" if job.rank else "abc"
        features, losses = model(x[ours], {name: labelled[name][ours] for name in order})
        weights = way(model, features, losses, aggregator, **world("shared"))
        torch.testing.assert_close(weights, expected)
        for module in (model, twin):
            descend(param for param in module.parameters() if param.grad is not None)
        values = [nn.utils.parameters_to_vector(m.parameters()) for m in (model, twin)]
        assert_near(*values, 1e-9)
        assert_identical_on_all_ranks(values[0])


@both_sizes
@on_every_rank
def test_heads_and_trunk_agree_when_a_task_moves_between_ranks(job):
    model, ours = Tasks(), slice(4 * job.rank, 4 * job.rank + 4)
    expected, params = 0, list(model.parameters())
    for presence in [("ab", "b", "b"), ("b", "ab", "")]:
        x, labelled = torch.randn(4 * job.size, 4), labels(presence[: job.size])
        whole = model(x, labelled)[1]
        expected += as_matrix(loop_rows([whole["a"], whole["b"]], params)).sum(0)
        features, losses = model(x[ours], {name: mask[ours] for name, mask in labelled.items()})
        heads = {name: model.heads[name] for name in "ab"}
        mtl_backward(losses, features, tasks_params=heads, **world("shared"))
    jac_to_grad(model, aggregation.Sum(), **world("shared"))
    assert_near(flat_grads(params[:-2]), expected[:-7], 1e-9)
    assert model.heads["c"].weight.grad is None  # Zeros would let momentum move it.


@modes
@pytest.mark.parametrize("job", [2], indirect=True)
@on_every_rank
def test_equal_heads_of_different_tasks_are_not_taken_for_replicas(job, rows):
    model = Tasks()
    model.heads["b"].load_state_dict(model.heads["a"].state_dict())
    _, losses = model(torch.randn(4, 4), labels(["ab"[job.rank]]))
    with refused(job, model, "pass `inputs` explicitly"):
        aggregate_backward(losses, UPGrad(), **world(rows))


@both_sizes
@on_every_rank
def test_weighted_loss_at_features_and_on_a_rank_without_objectives(job):
    wrapped = DDP(model := Tasks(), find_unused_parameters=True)
    x, labelled = torch.randn(4 * job.size, 4), labels(("ab", "", "bc")[: job.size])
    features, whole = model(x, labelled)
    present, params = [loss for loss in whole.values() if loss is not None], [*model.parameters()]
    by_features = as_matrix(loop_rows(present, [features]))
    weights = aggregation.MGDA().weights(by_features @ by_features.T)
    expected = weights @ as_matrix(loop_rows(present, params))

    ours = slice(4 * job.rank, 4 * job.rank + 4)
    own = {name: mask[ours] for name, mask in labelled.items() if mask[ours].any()}
    features, losses = wrapped(x[ours], own)
    options = {"aggregator": aggregation.MGDA(), **world("shared")}
    with refused(job, model, r"output\[:0\]", (ValueError, RuntimeError)):
        jacobian.weighted_loss(losses, inputs=model, **options)
    losses = losses or features[:0]
    with refused(job, model, "features as `at`", ValueError):
        jacobian.weighted_loss(losses, inputs=features, **options)
    jacobian.weighted_loss(losses, inputs=model, at=features, **options).backward()
    for param in params:
        param.grad = torch.zeros_like(param) if param.grad is None else param.grad
    assert_near(flat_grads(params), expected, 1e-9)


@on_every_rank
def test_sharded_objectives_may_have_names(job):
    model, x = Tasks(), torch.randn(4, 4)
    _, losses = model(x, labels(["abc"]))
    matrix = as_matrix(loop_rows([losses["a"], losses["c"]], list(model.parameters())))
    options = {"aggregator": UPGrad({"a": 1, "c": 3}), "inputs": model, **world("sharded")}
    with refused(job, model, "3 have 'a'"):
        aggregate_backward(losses, **options)
    with refused(job, model, "names on all ranks or on none"):
        aggregate_backward({"a": losses["a"]} if job.rank else [losses["c"]], **options)
    own = [{"c": losses["c"]}, {"b": None}, {"a": losses["a"]}][job.rank]
    weights = aggregate_backward(own, **options)
    assert_near(
        torch.stack([weights["a"], weights["c"]]), UPGrad([1, 3]).weights(matrix @ matrix.T)
    )
    assert_near(flat_grads(model.parameters()), UPGrad([1, 3])(matrix), 1e-9)


@modes
@on_every_rank
def test_features_across_ranks_match_one_process(job, rows):
    data = batches([4] * job.size if rows == "shared" else [4, 0, 7])
    whole = [torch.cat(parts) for parts in zip(*data, strict=True)]
    for aggregator in (UPGrad(), ClippedMean(0.1), GradDrop()):
        model, found = network(), []
        for (x, y), options in [(whole, {"local": True}), (data[job.rank], world(rows))]:
            features = model[:3](x)
            losses = losses_of(model[3], (features, y), rows)
            with torch.random.fork_rng(devices=[]):
                aggregate_backward(losses, aggregator, at=features, **options)
            found.append(flat_grads(model.parameters()))
            model.zero_grad()
        assert_near(found[1], found[0], 1e-9)
    features = model[:3](whole[0])
    with refused(job, model, "several have equal ones"):
        aggregate_backward(model[3](features)[:, 0], Mean(), at=features, **world("sharded"))


@on_every_rank
def test_features_that_come_out_of_ddp(job):
    model, x = Tasks(), torch.randn(job.size, 4, 4)
    twin, wrapped = copy.deepcopy(model), DDP(model, find_unused_parameters=True)
    by_features(twin, *twin(x.flatten(0, 1), labels(["abc"] * 3)), UPGrad(), local=True)
    by_features(model, *wrapped(x[job.rank], labels(["abc"])), UPGrad(), **world("shared"))
    assert_near(flat_grads(model.parameters()), flat_grads(twin.parameters()), 1e-9)


@modes
@both_sizes
@on_every_rank
def test_ddp_averages_the_weighted_losses_to_the_update(job, rows):
    wrapped = DDP(model := network())
    twin = copy.deepcopy(model)
    for _ in range(3):
        expected = 0
        for last in (False, True):
            data = batches([4] * job.size if rows == "shared" else [3, 0, 5][: job.size])
            expected += UPGrad()(whole_jacobian(twin, data, rows))
            with contextlib.nullcontext() if last else wrapped.no_sync():
                losses = losses_of(wrapped, data[job.rank], rows)
                jacobian.weighted_loss(losses, UPGrad(), **world(rows)).backward()
        assert_near(flat_grads(model.parameters()), expected, 1e-9)
        descend(model.parameters())
        descend(twin.parameters(), expected)


@on_every_rank
def test_an_empty_batch_on_every_rank_is_a_zero_step(job):
    model = network()
    weights = aggregate_backward(model(torch.randn(0, 4)), ClippedMean(1), **world("sharded"))
    assert weights.shape == (0,)
    assert not flat_grads(model.parameters()).any()

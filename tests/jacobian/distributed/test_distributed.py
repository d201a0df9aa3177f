"""Every rank gets what one process would get on all the data, or every rank gets an error.

Ranks start each test with one seed, so each can build the others' data and run the reference alone.
"""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from gradwright import jacobian
from gradwright.jacobian import aggregate_backward, aggregation, jac_to_grad, mtl_backward
from gradwright.jacobian.aggregation import Mean, Sum, UPGrad
from tests.jacobian.distributed.common import (
    TASKS,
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
from tests.jacobian.distributed.job import loopback, on_every_rank
from tests.jacobian.reference import Ramp, as_matrix, assert_near, flat_grads, loop_rows

WRAPPERS = {
    "plain": lambda model: model,
    "ddp": DDP,
    "find_unused_parameters": lambda model: DDP(model, find_unused_parameters=True),
    "static_graph": lambda model: DDP(model, static_graph=True),
    "bucket_view": lambda model: DDP(model, gradient_as_bucket_view=True),
}


def assert_trains_like_one_process(
    job, rows, aggregator, *, wrapper="plain", sizes=None, tolerance=1e-9, **options
):
    model = network()
    twin, oracle = copy.deepcopy((model, aggregator))
    wrapped = WRAPPERS[wrapper](model)
    sizes = sizes or ([5] * job.size if rows == "shared" else [4, 11, 2][: job.size])
    if isinstance(aggregator, aggregation.GradDrop):  # its draws go by the order of the columns
        options["inputs"] = list(model.parameters())
    for _ in range(3):
        data = batches(sizes)
        matrix = whole_jacobian(twin, data, rows)
        with torch.random.fork_rng(devices=[]):
            expected = oracle(matrix)
        losses = losses_of(wrapped, data[job.rank], rows) * options.get("loss_scale", 1)
        weights = aggregate_backward(losses, aggregator, **world(rows), **options)
        actual = flat_grads(model.parameters()) / options.get("loss_scale", 1)
        assert_near(actual, expected, tolerance)
        assert_identical_on_all_ranks(actual)
        if hasattr(aggregator, "weights"):
            assert_near(weights @ matrix, expected, tolerance)
        else:
            assert weights is None
        descend(model.parameters(), actual)
        descend(twin.parameters(), expected)


@pytest.mark.sweep
@modes
@pytest.mark.parametrize("wrapper", WRAPPERS)
@both_sizes
@on_every_rank
def test_training_matches_one_process(job, rows, wrapper):
    assert_trains_like_one_process(job, rows, UPGrad(), wrapper=wrapper)


AGGREGATORS = {
    "Mean": Mean,
    "Ramp": Ramp,
    "ClippedMean": lambda: aggregation.ClippedMean(0.5),
    "GradVac": aggregation.GradVac,
    "Random": aggregation.Random,
    "PCGrad": aggregation.PCGrad,
    "GradDrop": aggregation.GradDrop,
    "TrimmedMean": lambda: aggregation.TrimmedMean(1),
    "ConFIG": aggregation.ConFIG,
    "NashMTL": lambda: aggregation.NashMTL(TASKS),
}


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("rows", "name"),
    [("shared", name) for name in AGGREGATORS]
    + [("sharded", name) for name in AGGREGATORS if name != "NashMTL"],
)
@on_every_rank
def test_every_kind_of_aggregator_matches_one_process(job, rows, name):
    assert_trains_like_one_process(job, rows, AGGREGATORS[name](), loss_scale=1024.0)


@pytest.mark.parametrize(
    ("name", "wrapper"), [("Ramp", "static_graph"), ("Mean", "ddp"), ("GradDrop", "plain")]
)
@on_every_rank
def test_a_rank_may_have_an_empty_batch(job, name, wrapper):
    sizes = [0, 9, 3][: job.size]
    assert_trains_like_one_process(
        job, "sharded", AGGREGATORS[name](), wrapper=wrapper, sizes=sizes
    )


@pytest.mark.parametrize("nothing", [[], torch.empty(0)], ids=["list", "tensor"])
@both_sizes
@on_every_rank
def test_a_rank_may_skip_its_forward_pass(job, nothing):
    model, data = network(), batches([4])
    losses = losses_of(model, data[0], "sharded") if job.rank == 1 else nothing
    aggregate_backward(losses, Ramp(), inputs=model.parameters(), **world("sharded"))
    assert_near(flat_grads(model.parameters()), Ramp()(whole_jacobian(model, data, "sharded")))


@on_every_rank
def test_ranks_may_use_different_parameters(job):
    trunk, heads = nn.Linear(4, 4), nn.ModuleList(nn.Linear(4, 1) for _ in range(job.size))
    model, x = nn.ModuleList([trunk, heads]), torch.randn(5, 4)
    params = list(model.parameters())
    losses = [head(trunk(x).tanh()).square().mean() for head in heads]
    expected = UPGrad()(as_matrix(loop_rows(losses, params)))
    with refused(job, model, "default `inputs`.*pass `inputs` explicitly"):
        aggregate_backward(losses[job.rank], UPGrad(), **world("sharded"))
    aggregate_backward(losses[job.rank], UPGrad(), inputs=params, **world("sharded"))
    assert_near(flat_grads(params), expected, 1e-9)


@modes
@pytest.mark.parametrize("name", ["Ramp", "Mean", "TrimmedMean"])
@on_every_rank
def test_there_may_be_fewer_columns_than_ranks(job, rows, name):
    w, slopes = nn.Parameter(torch.tensor(1.0)), torch.randn(job.size, 3)
    aggregate_backward(w * slopes[job.rank], AGGREGATORS[name](), **world(rows))
    matrix = slopes.mean(0) if rows == "shared" else slopes.flatten()
    assert_near(w.grad[None], AGGREGATORS[name]()(matrix[:, None]))


@modes
@pytest.mark.parametrize("name", ["Ramp", "Mean"])
@on_every_rank
def test_parameters_keep_their_dtype_and_layout(job, rows, name):
    params = [
        nn.Parameter(torch.randn(2, 3, dtype=torch.bfloat16)),
        nn.Parameter(torch.randn(2, 3, dtype=torch.complex128)),
        nn.Parameter(torch.randn(3, 2).T),
    ]
    x = torch.randn(job.size, 4, 1, 3)
    losses = [sum((p * part).abs().square().sum((1, 2)) for p in params) for part in x]
    blocks = [loop_rows(own, params) for own in losses]
    aggregator = AGGREGATORS[name]()
    weights = aggregate_backward(losses[job.rank], aggregator, inputs=params, **world(rows))
    for param, parts in zip(params, zip(*blocks, strict=True), strict=True):
        parts = torch.stack(parts).to(torch.complex128)
        block = parts.mean(0) if rows == "shared" else parts.flatten(0, 1)
        assert (param.grad.dtype, param.grad.stride()) == (param.dtype, param.stride())
        expected = torch.tensordot(weights.to(block), block, 1)
        assert_near(param.grad, expected, 2 * torch.finfo(param.dtype).eps + 1e-12)


@on_every_rank
def test_a_plain_function_needs_shared_rows(job):
    def median(matrix):
        return matrix.median(0).values / matrix.norm()

    assert_trains_like_one_process(job, "shared", median, loss_scale=8.0)
    model = network()
    with refused(job, model, "no rank holds the whole Jacobian", TypeError):
        aggregate_backward(model(torch.randn(4)), median, **world("sharded"))


@pytest.mark.parametrize("name", ["Ramp", "TrimmedMean"])
@on_every_rank
def test_an_aggregators_hooks_are_not_bypassed(job, name):
    aggregator, model = AGGREGATORS[name](), network()
    aggregator.register_forward_pre_hook(lambda _, inputs: inputs[0] / inputs[0].norm())
    data = batches([5] * job.size)
    losses = losses_of(model, data[job.rank], "shared")
    with refused(job, model, "forward hooks", TypeError):
        aggregate_backward(losses, aggregator, **world("sharded"))
    aggregate_backward(losses, aggregator, **world("shared"))
    assert_near(flat_grads(model.parameters()), aggregator(whole_jacobian(model, data, "shared")))


@pytest.mark.parametrize("name", ["Random", "GradDrop"])
@on_every_rank
def test_ranks_with_their_own_seeds_use_the_first_ranks_draws(job, name):
    model, data = network(), batches([3] * job.size)
    matrix = whole_jacobian(model, data, "sharded")
    torch.manual_seed(100)
    expected = AGGREGATORS[name]()(matrix)
    before = torch.manual_seed(100 + job.rank).get_state()
    losses = losses_of(model, data[job.rank], "sharded")
    aggregate_backward(losses, AGGREGATORS[name](), inputs=model.parameters(), **world("sharded"))
    assert_near(flat_grads(model.parameters()), expected)
    assert torch.equal(torch.get_rng_state(), before) == (job.rank != 0)


@pytest.mark.parametrize("name", ["Krum", "TrimmedMean"])
@on_every_rank
def test_robust_aggregators_discard_another_ranks_nan_row(job, name):
    w, slopes = nn.Parameter(torch.ones(7)), torch.randn(job.size, 3, 7)
    slopes[-1, 1] = torch.nan
    aggregator = getattr(aggregation, name)(1)
    losses = [w @ row for row in slopes[job.rank].clone()]
    aggregate_backward(losses, aggregator, **world("sharded"))
    assert w.grad.isfinite().all()
    assert_near(w.grad, aggregator(slopes.flatten(0, 1)))


@modes
@pytest.mark.parametrize("name", ["UPGrad", "Mean", "GradDrop"])
@on_every_rank
def test_an_overflow_on_one_rank_makes_all_skip_the_step(job, rows, name):
    model, aggregator = network().float(), getattr(aggregation, name)()
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu", 8.0)
    for step in range(3):
        before = nn.utils.parameters_to_vector(model.parameters())
        x, y = batches([12] * job.size)[job.rank]
        size = 1e6 if (step, job.rank) == (1, 1) else 1
        with torch.autocast("cpu", torch.float16):
            losses = losses_of(model, (x.float(), size * y.float()), rows)
        optimizer.zero_grad()
        scale = scaler.get_scale()
        aggregate_backward(scaler.scale(losses), aggregator, loss_scale=scale, **world(rows))
        scaler.step(optimizer)
        scaler.update()
        after = nn.utils.parameters_to_vector(model.parameters())
        assert torch.equal(before, after) == (step == 1)
        assert_identical_on_all_ranks(after)
    assert scaler.get_scale() == 4


@modes
@pytest.mark.parametrize("name", ["Ramp", "Mean", "TrimmedMean"])
@on_every_rank
def test_one_rank_alone_may_ask_for_a_report(job, rows, name):
    model, data, seen = network(), batches([4] * job.size), []
    matrix, aggregator = whole_jacobian(model, data, rows), AGGREGATORS[name]()
    losses, report = losses_of(model, data[job.rank], rows), seen.append if job.rank == 1 else None
    aggregate_backward(4 * losses, aggregator, loss_scale=4, report=report, **world(rows))
    assert_near(flat_grads(model.parameters()), 4 * aggregator(matrix))
    if report:
        assert_near(seen[0].gramian, matrix @ matrix.T)


@modes
@on_every_rank
def test_a_subgroup_works_without_the_other_ranks(job, rows):
    members = list(range(1, job.size))
    group, model, data = dist.new_group(members), network(), batches([4] * job.size)
    losses = losses_of(model, data[job.rank], rows)
    if job.rank in members:
        aggregate_backward(losses, UPGrad(), group=group, rows=rows)
        expected = UPGrad()(whole_jacobian(model, data[1:], rows))
        assert_near(flat_grads(model.parameters()), expected, 1e-9)
    else:
        with pytest.raises(TypeError, match="a process group that this rank is in"):
            aggregate_backward(losses, UPGrad(), group=group, rows=rows)


@modes
@both_sizes
@on_every_rank
def test_jacobians_accumulate_locally_and_are_aggregated_once(job, rows):
    model, matrix = network(), 0
    for _ in range(2):
        data = batches([4] * job.size if rows == "shared" else [3, 0, 5][: job.size])
        matrix = matrix + whole_jacobian(model, data, rows)
        jacobian.backward(losses_of(model, data[job.rank], rows))
    jac_to_grad(model.parameters(), UPGrad(), **world(rows))
    assert_near(flat_grads(model.parameters()), UPGrad()(matrix), 1e-9)
    assert not any(hasattr(param, "jac") for param in model.parameters())


@on_every_rank
def test_static_graph_ddp_still_reduces_an_ordinary_backward_afterwards(job):
    model, data = network(), batches([4] * job.size)
    expected = whole_jacobian(copy.deepcopy(model), data, "shared").sum(0)
    wrapped = DDP(model, static_graph=True)
    losses = losses_of(wrapped, data[job.rank], "shared")
    if job.rank == 0:
        jacobian.gramian(losses)
    losses.sum().backward()
    assert_near(flat_grads(model.parameters()), expected)


class MultiTask(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(4, 6), nn.Tanh())
        self.heads = nn.ModuleList(nn.Linear(6, 1) for _ in range(TASKS))

    def forward(self, x, y):
        features = self.trunk(x)
        return features, [
            (head(features)[:, 0] - target).square().mean()
            for head, target in zip(self.heads, y.T, strict=True)
        ]


def multitask_step(model, losses):
    """Return the trunk's update and the heads', on one process."""
    trunk = UPGrad()(as_matrix(loop_rows(losses, list(model.trunk.parameters()))))
    return torch.cat([trunk, as_matrix(loop_rows(losses, list(model.heads.parameters()))).sum(0)])


@pytest.mark.parametrize("wrapper", WRAPPERS)
@both_sizes
@on_every_rank
def test_mtl_backward_with_shared_tasks(job, wrapper):
    model = MultiTask()
    twin, wrapped = copy.deepcopy(model), WRAPPERS[wrapper](model)
    for _ in range(3):
        data = batches([5] * job.size)
        expected = multitask_step(twin, twin(*map(torch.cat, zip(*data, strict=True)))[1])
        features, losses = wrapped(*data[job.rank])
        mtl_backward(losses, features, **world("shared"))
        jac_to_grad(model.trunk.parameters(), UPGrad(), **world("shared"))
        assert_near(flat_grads(model.parameters()), expected, 1e-9)
        assert_identical_on_all_ranks(flat_grads(model.parameters()))
        descend(model.parameters())
        descend(twin.parameters(), expected)


@pytest.mark.parametrize(
    ("replicated", "wrapper"),
    [(False, "plain"), (False, "ddp"), (True, "plain"), (True, "find_unused_parameters")],
)
@both_sizes
@on_every_rank
def test_mtl_backward_with_sharded_tasks(job, replicated, wrapper):
    model = MultiTask()
    twin, wrapped = copy.deepcopy(model), WRAPPERS[wrapper](model)
    ours = [[0, 1], [2], []][job.rank]
    for _ in range(3):
        (batch,) = batches([5])
        descend(twin.parameters(), multitask_step(twin, twin(*batch)[1]))
        features, losses = wrapped(*batch)
        copies = model.heads.parameters() if replicated else None
        own = [losses[task] for task in ours]
        mtl_backward(own, features, replicated_params=copies, **world("sharded"))
        jac_to_grad(model.trunk.parameters(), UPGrad(), **world("sharded"))
        descend(param for param in model.parameters() if param.grad is not None)
    pairs = [(model.heads[t], twin.heads[t]) for t in (range(TASKS) if replicated else ours)]
    for modules in [(model.trunk, twin.trunk), *pairs]:
        assert_near(*(nn.utils.parameters_to_vector(m.parameters()) for m in modules), 1e-9)


@on_every_rank
def test_mtl_backward_asks_for_the_parameters_where_ddp_hides_them(job):
    model, data = MultiTask(), batches([5] * job.size)
    expected = multitask_step(model, model(*map(torch.cat, zip(*data, strict=True)))[1])
    model.register_forward_hook(lambda module, inputs, outputs: (None, *outputs))
    wrapped = DDP(model, find_unused_parameters=True)
    _, features, losses = wrapped(*data[job.rank])
    with refused(job, model, "pass `shared_params` and `tasks_params`", ValueError):
        mtl_backward(losses, features, **world("shared"))
    trunk, heads = list(model.trunk.parameters()), [head.parameters() for head in model.heads]
    mtl_backward(losses, features, shared_params=trunk, tasks_params=heads, **world("shared"))
    jac_to_grad(trunk, UPGrad(), **world("shared"))
    assert_near(flat_grads(model.parameters()), expected, 1e-9)


@on_every_rank
def test_a_head_that_several_ranks_train_must_be_declared(job):
    model = MultiTask()
    features, losses = model(*batches([5] * job.size)[job.rank])
    with refused(job, model, "replicated_params"):
        mtl_backward(losses, features, **world("sharded"))


@on_every_rank
def test_an_overflow_in_one_ranks_head_reaches_all(job):
    model = MultiTask()
    if job.rank == 1:
        model.heads[1].weight.register_hook(lambda gradient: gradient * torch.inf)
    features, losses = model(*batches([5])[0])
    mtl_backward([losses[job.rank]], features, **world("sharded"))
    jac_to_grad(model.trunk.parameters(), UPGrad(), **world("sharded"))
    assert not flat_grads(model.trunk.parameters()).isfinite().all()


@on_every_rank
def test_a_call_must_say_whether_it_is_local(job):
    model = MultiTask()
    features, losses = model(*batches([5] * job.size)[job.rank])
    expected = multitask_step(model, losses)
    for call in (
        lambda: aggregate_backward(losses, UPGrad()),
        lambda: mtl_backward(losses, features),
        lambda: jac_to_grad(model.trunk.parameters(), UPGrad()),
    ):
        with refused(job, model, r"drift apart.*`local=True`"):
            call()
    if job.rank == 1:
        mtl_backward(losses, features, local=True)
        jac_to_grad(model.trunk.parameters(), UPGrad(), local=True)
        assert_near(flat_grads(model.parameters()), expected, 1e-9)


def test_rows_without_a_group_is_an_error():
    with pytest.raises(ValueError, match="`rows` needs a `group`"):
        aggregate_backward(nn.Linear(2, 2)(torch.ones(2)), Mean(), rows="shared")


class Broken(Ramp):
    failing = False

    def solve(self, gramian):
        if self.failing:
            raise ArithmeticError("no solution")
        return super().solve(gramian)


@both_sizes
@on_every_rank
def test_ranks_that_disagree_all_raise(job):
    model, x = network(), torch.randn(4)
    params = list(model.parameters())
    usual = {"losses": model(x), "aggregator": Mean(), "inputs": params, **world("shared")}
    for change, message in [
        ({"losses": model(x)[:2]}, "number of objectives, but rank 0 has 3 and rank 1 has 2"),
        ({"rows": "sharded"}, "`rows`, but rank 0 has 'shared' and rank 1 has 'sharded'"),
        ({"aggregator": Sum()}, "`aggregator`, but rank 0 has Mean.* and rank 1 has Sum"),
        ({"loss_scale": 2}, "`loss_scale`, but rank 0 has 1.0 and rank 1 has 2.0"),
        ({"inputs": params[:2]}, "`inputs`, but rank 0 has 6 tensors .* has 2 tensors"),
        ({"inputs": params[::-1]}, "shapes and dtypes of `inputs`"),
        ({"inputs": None}, "in one order"),
    ]:
        with refused(job, model, message):
            aggregate_backward(**usual | (change if job.rank == 1 else {}))
    with refused(job, model, "must agree on `aggregator`"):
        aggregate_backward(**usual | {"aggregator": aggregation.TrimmedMean(job.rank % 2)})
    with refused(job, model, "no rank has any", ValueError):
        aggregate_backward([], UPGrad(), inputs=params, **world("sharded"))


@on_every_rank
def test_replicas_that_were_seeded_differently_are_noticed(job):
    torch.manual_seed(job.rank)
    model = network()
    with refused(job, model, "Start all replicas from equal values"):
        aggregate_backward(model(torch.randn(4)), Mean(), **world("shared"))


@pytest.mark.parametrize("wrapper", ["plain", "static_graph"])
@on_every_rank
def test_a_failure_on_one_rank_is_raised_on_all(job, wrapper):
    model, x = network(), torch.randn(4)
    wrapped, broken = WRAPPERS[wrapper](model), Broken()
    broken.failing, hooked = True, wrapped(x)
    hooked.register_hook(lambda gradient: 1 / 0)
    for change, error, message in [
        ({"losses": model(x).detach()}, RuntimeError, "must require grad"),
        ({"losses": []}, ValueError, "at least one"),
        ({"losses": hooked}, ZeroDivisionError, "division by zero"),
        ({"rows": None}, ValueError, '`rows` must be "shared" or "sharded"'),
        ({"local": True}, ValueError, "exclude each other"),
        ({"loss_scale": 0}, ValueError, "`loss_scale` must be"),
        ({"aggregator": Mean}, TypeError, "must be an instance"),
        ({"aggregator": broken}, ArithmeticError, "no solution"),
        ({"report": lambda conflicts: {}["key"]}, KeyError, "key"),
    ]:
        usual = {"losses": wrapped(x), "aggregator": Broken(), **world("shared")}
        if job.rank != 1:
            change, error, message = {}, RuntimeError, f"Rank 1 failed.*{message}"
        with refused(job, model, message, error):
            aggregate_backward(**usual | change)


@on_every_rank
def test_mtl_backward_and_jac_to_grad_fail_together(job):
    model = MultiTask()
    features, losses = model(*batches([5])[0])
    with refused(job, model, "must agree"):
        mtl_backward(losses[: 2 + job.rank % 2], features, **world("shared"))
    with refused(job, model, "must be computed from `features`", (ValueError, RuntimeError)):
        mtl_backward(losses, features * 2 if job.rank else features, **world("shared"))
    if job.rank:
        jacobian.backward(losses)
    with pytest.raises((ValueError, RuntimeError), match=r"must have a \.jac"):
        jac_to_grad(model.parameters(), Mean(), **world("shared"))
    assert all(p.grad is None and hasattr(p, "jac") == bool(job.rank) for p in model.parameters())


@pytest.mark.parametrize("kind", ["nn", "functional"])
@on_every_rank
def test_a_collective_in_the_graph_is_refused(job, kind):
    from torch.distributed import _functional_collectives as functional
    from torch.distributed.nn.functional import all_reduce

    model = network()
    output = model(torch.randn(4))
    if kind == "nn":
        total = all_reduce(output)
    else:
        total = functional.all_to_all_single_autograd(
            output[: job.size], None, None, dist.group.WORLD
        )
    with refused(job, model, "its backward mixes the ranks' rows"):
        aggregate_backward(total.square(), Mean(), **world("shared"))


@pytest.mark.parametrize("moment", ["before", "during"])
@both_sizes
@on_every_rank
def test_a_rank_that_dies_gives_the_others_an_error(job, moment):
    model, aggregator = network(), Ramp()
    dist.barrier()
    if job.rank == 1 and moment == "before":
        os._exit(0)
    if job.rank == 1:
        aggregator.solve = lambda gramian: os._exit(0)
    with pytest.raises(RuntimeError):
        aggregate_backward(model(torch.randn(4)), aggregator, **world("sharded"))
    assert all(param.grad is None for param in model.parameters())
    os._exit(0)  # as a script would: a rank may be waiting for this one, not for the dead one


@pytest.mark.slow
def test_the_example_runs_under_torchrun():
    script = Path(__file__).parents[3] / "docs" / "examples" / "torchrun_descent.py"
    launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1", "--local-addr=127.0.0.1"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    results = []
    for ranks, options in [(1, []), (3, []), (2, ["--fsdp"])]:
        printed = subprocess.run(
            [*launch, f"--nproc-per-node={ranks}", script, *options],
            env=os.environ | {"GLOO_SOCKET_IFNAME": loopback(), "OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            text=True,
            timeout=300,
            check=True,
        ).stdout
        results.append(torch.tensor([float(word) for word in printed.split()[-2:]]))
    assert_near(results[1], results[0], 1e-4)
    assert_near(results[2], results[0], 1e-4)
    assert results[0].max() < 0.1

"""A small model, its data on every rank, and checks that all tests of several ranks use."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn

from gradwright.jacobian import aggregate_backward
from gradwright.jacobian.aggregation import Sum
from tests.jacobian.reference import as_matrix, flat_grads, loop_rows

modes = pytest.mark.parametrize("rows", ["shared", "sharded"])
both_sizes = pytest.mark.parametrize("job", [2, 3], indirect=True, ids="{}ranks".format)

TASKS = 3


def world(rows):
    return {"group": dist.group.WORLD, "rows": rows}


def network():
    return nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.Tanh(), nn.Linear(6, TASKS))


def batches(sizes):
    return [(torch.randn(size, 4), torch.randn(size, TASKS)) for size in sizes]


def losses_of(model, batch, rows):
    """One loss for each task if the rows are shared, and one for each sample if sharded."""
    x, y = batch
    return (model(x) - y).square().mean(0 if rows == "shared" else 1)


def whole_jacobian(model, data, rows):
    everything = [torch.cat(parts) for parts in zip(*data, strict=True)]
    return as_matrix(loop_rows(losses_of(model, everything, rows), list(model.parameters())))


def descend(params, vector=None):
    """Take a step along `vector`, by default along `.grad`, and clear that."""
    params = list(params)
    vector = flat_grads(params) if vector is None else vector
    for param, part in zip(params, vector.split([p.numel() for p in params]), strict=True):
        param.detach().sub_(part.view_as(param), alpha=0.02)
        param.grad = None


def assert_identical_on_all_ranks(tensor, group=None):
    everyone = [torch.empty_like(tensor) for _ in range(dist.get_world_size(group))]
    dist.all_gather(everyone, tensor.detach(), group=group)
    assert all(torch.equal(theirs, tensor) for theirs in everyone)


@contextlib.contextmanager
def refused(job, model, message, error=RuntimeError):
    """Expect an error that writes nothing and leaves the ranks able to go on."""
    with pytest.raises(error, match=message):
        yield
    assert all(p.grad is None and not hasattr(p, "jac") for p in model.parameters())
    w = nn.Parameter(torch.zeros(1))
    aggregate_backward(w * (job.rank + 1), Sum(), **world("sharded"))
    assert w.grad.item() == sum(range(job.size + 1))

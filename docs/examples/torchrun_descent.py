"""Two tasks trained on any number of ranks that divides the batch, with the same result.

Start it with `torchrun --standalone --nproc-per-node=3 torchrun_descent.py`.
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradwright.jacobian import aggregate_backward
from gradwright.jacobian.aggregation import UPGrad


def task_losses(model, x):
    targets = torch.stack([x[:, 0].sin(), x[:, 0] * x[:, 1]], dim=1)
    return (model(x) - targets).square().mean(0)


def main():
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 2))
    replica = DistributedDataParallel(model)
    optimizer, aggregator = torch.optim.Adam(model.parameters(), lr=0.02), UPGrad()

    for _ in range(100):
        batch = torch.rand(96, 2) * 2 - 1
        losses = task_losses(replica, batch[rank::ranks])
        optimizer.zero_grad()
        aggregate_backward(losses, aggregator, group=dist.group.WORLD, rows="shared")
        optimizer.step()

    if rank == 0:
        print("test losses:", *task_losses(model, torch.rand(1000, 2) * 2 - 1).tolist())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

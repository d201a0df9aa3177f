"""Two tasks trained on any number of ranks that divides the batch, with the same result.

Start it with `torchrun --standalone --nproc-per-node=3 torchrun_descent.py`. Add `--fsdp` to shard
the model with FSDP2 in place of DDP, and `--device=cuda` for one GPU on each rank.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from gradwright.jacobian import aggregate_backward
from gradwright.jacobian.aggregation import UPGrad


def task_losses(model, x):
    targets = torch.stack([x[:, 0].sin(), x[:, 0] * x[:, 1]], dim=1)
    return (model(x) - targets).square().mean(0)


def join(kind):
    """Join the job, and return this rank's device."""
    if kind == "cpu":
        dist.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    return device


def train(device, fsdp):
    rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 2)).to(device)
    if fsdp:
        mesh = dist.init_device_mesh(device.type, (ranks,))
        fully_shard(model[0], mesh=mesh)
        fully_shard(model, mesh=mesh)
    else:
        model = DistributedDataParallel(model)
    optimizer, aggregator = torch.optim.Adam(model.parameters(), lr=0.02), UPGrad()

    for _ in range(100):
        batch = torch.rand(96, 2) * 2 - 1
        losses = task_losses(model, batch[rank::ranks].to(device))
        optimizer.zero_grad()
        aggregate_backward(losses, aggregator, group=dist.group.WORLD, rows="shared")
        optimizer.step()

    with torch.no_grad():  # Under FSDP2 every rank takes part in a forward pass.
        losses = task_losses(model, (torch.rand(1000, 2) * 2 - 1).to(device))
    if rank == 0:
        print("test losses:", *losses.tolist())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fsdp", action="store_true")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    train(join(options.device), options.fsdp)
    # The model is gone by now. A DDP that outlives its gloo group can hang when it is freed.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

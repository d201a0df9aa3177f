"""The memory that the exchange of rows adds: `python -m tests.benchmarks.distributed`.

Two gloo processes on Linux take a step alone, and then together. The difference in a rank's peak
resident memory is what the exchange adds.
"""

import os
import resource
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from gradwright.jacobian import aggregate_backward
from gradwright.jacobian.aggregation import UPGrad
from tests.benchmarks.timing import print_table

RANKS, ROWS, MIB = 2, 8, 2**20


def measure(rank, width, rows, store, results):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", store, world_size=RANKS, rank=rank)
    model = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width))
    x, peaks = torch.randn(RANKS, ROWS, width)[rank], []
    for options in ({"local": True}, {"group": dist.group.WORLD, "rows": rows}):
        model.zero_grad()
        aggregate_backward(model(x).square().mean(1), UPGrad(), **options)
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)
    if rank == 0:
        count = sum(param.numel() for param in model.parameters())
        results.put([f"{count:,}", rows, 4 * ROWS * count // MIB, peaks[0], peaks[1] - peaks[0]])
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    results, table = torch.multiprocessing.get_context("spawn").SimpleQueue(), []
    for width, rows in [(1600, "sharded"), (5060, "sharded"), (1600, "shared"), (5060, "shared")]:
        with tempfile.TemporaryDirectory() as folder:
            store = Path(folder, "store").as_uri()
            torch.multiprocessing.spawn(measure, (width, rows, store, results), RANKS)
        table.append(results.get())
    print_table(
        f"A rank's peak memory in MiB, with {ROWS} rows on each of {RANKS} ranks",
        ["parameters", "rows", "its dense Jacobian", "a step alone", "added by the exchange"],
        table,
    )

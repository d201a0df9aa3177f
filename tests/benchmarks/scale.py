"""A language model beside SGD: `python -m tests.benchmarks.scale [--cuda]`.

Without `--cuda` the costs are counted, on a small model. With it, a Llama of 1.2 billion parameters
is timed in bfloat16, which needs 80 GB and transformers, and takes a few minutes.
"""

import statistics
import sys
import time

import torch

from gradwright import engine
from tests import scale_workloads
from tests.benchmarks.timing import print_table
from tests.costs import relative_costs, sgd
from tests.scale_workloads import STEPS, WORKLOADS


def counted():
    rows = []
    for name, make in WORKLOADS.items():
        costs = [relative_costs(*make(), step) for step in STEPS.values()]
        rows.append([f"`{name}`", *(f"{each.arithmetic:.2f}; {each.peak:.2f}" for each in costs)])
    print_table("Arithmetic; peak memory, in SGD steps", ["model", *STEPS], rows)


def timed(device="cuda", rounds=5, length=1024, **sizes):
    """Print each table row as it comes, so that a run that is cut off still tells something."""
    sizes = sizes or {"layers": 22, "width": 2048, "vocabulary": 32000, "heads": 16}
    backend = getattr(torch, device)

    def measure(job, step):
        job.model.zero_grad()
        if device == "cuda":
            backend.reset_peak_memory_stats()
        backend.synchronize()
        start = time.perf_counter()
        step(job.losses())
        backend.synchronize()
        return (
            time.perf_counter() - start,
            backend.max_memory_allocated() if device == "cuda" else 0,
        )

    def rows():
        for make in (scale_workloads.plain, scale_workloads.checkpointed):
            with torch.device(device):
                job = make(length=length, **sizes)
            job.model.bfloat16()
            steps = {"SGD": sgd, **STEPS}
            turns = [[measure(job, step) for step in steps.values()] for _ in range(rounds + 1)][1:]
            times = [statistics.median(t for t, _ in own) for own in zip(*turns, strict=True)]
            for name, seconds, (_, peak) in zip(steps, times, turns[-1], strict=True):
                yield [make.__name__, name, 1e3 * seconds, seconds / times[0], peak / 2**30]
            del job

    header = ["model", "step", "ms", "in SGD steps", "peak with the weights, GiB"]
    print_table(f"A Llama in bfloat16, 8 sequences of {length} tokens", header, rows())


if __name__ == "__main__":
    torch.manual_seed(0)
    engine.backend()
    timed() if "--cuda" in sys.argv else counted()

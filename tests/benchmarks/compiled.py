"""`jacobian.compile` beside torch.compile: `python -m tests.benchmarks.compiled`."""

import itertools
import time

import torch
from torch._inductor.utils import fresh_cache

from gradwright import engine, jacobian
from gradwright.jacobian.aggregation import UPGrad
from tests import real_workloads
from tests.benchmarks.jacobian import step_of
from tests.benchmarks.timing import interleaved, peak_bytes, print_table


def main():
    engine.backend()
    backwards = {
        "SGD": lambda losses: losses.sum().backward(),
        "UPGrad": lambda losses: jacobian.aggregate_backward(losses, UPGrad()),
    }
    compilers = {"torch.compile": torch.compile, "jacobian.compile": jacobian.compile, "none": None}
    steps, first = {}, {}
    torch.compile(torch.sin)(torch.ones(64))  # Starting the compiler counts for neither.
    for compiler, method in itertools.product(compilers, backwards):
        if (compiler, method) == ("torch.compile", "UPGrad"):
            continue
        torch.manual_seed(0)
        job = real_workloads.decoder()
        if compilers[compiler]:
            job.model.forward = compilers[compiler](job.model.forward)
        steps[compiler, method] = step = step_of(job, backwards[method])
        with fresh_cache(delete=False):
            start = time.perf_counter()
            step()
            first.setdefault(compiler, time.perf_counter() - start)
    with torch.compiler.set_stance("fail_on_recompile"):
        times, peaks = interleaved(steps), {name: peak_bytes(step) for name, step in steps.items()}
    base = "torch.compile", "SGD"
    print_table(
        "A step on `decoder`, over an SGD step under torch.compile",
        ["compiler", "method", "time", "peak memory", "first step (s)"],
        [[*k, times[k] / times[base], peaks[k] / peaks[base], first[k[0]]] for k in steps],
    )


if __name__ == "__main__":
    main()

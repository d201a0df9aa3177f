"""Jacobian descent beside SGD and its peers: `python -m tests.benchmarks.jacobian [PART ...]`.

With `--cuda` first, the models are on the GPU.
"""

import copy
import cProfile
import functools
import gc
import itertools
import pstats
import statistics
import subprocess
import sys
import time
import warnings
from pathlib import Path
from unittest import mock

import torch
from torch import nn
from torch.func import functional_call, grad, vmap

from gradwright import engine, jacobian
from gradwright.jacobian._graph import readers, structure
from gradwright.jacobian.aggregation import UPGrad
from tests import real_workloads
from tests.benchmarks import timing
from tests.benchmarks.timing import print_table
from tests.costs import relative_costs
from tests.jacobian.reference import Opaque
from tests.workloads import WORKLOADS

DEVICE = "cuda" if "--cuda" in sys.argv else "cpu"


def clock():
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


interleaved = functools.partial(timing.interleaved, clock=clock)


def made(build, *arguments):
    with torch.device(DEVICE):
        return build(*arguments)


def step_of(workload, backward):
    """Return a whole training step: forward, `backward(losses)` and a plain SGD update."""
    # A rate of zero keeps the Gramian, and so the solver's work, the same in every round.
    optimizer = torch.optim.SGD(workload.model.parameters(), lr=0.0)

    def step():
        optimizer.zero_grad()
        backward(workload.losses())
        optimizer.step()

    return step


def sgd(workload):
    return step_of(workload, lambda y: (sum(y) if isinstance(y, list) else y.sum()).backward())


def ours(workload):
    aggregator = UPGrad()
    return step_of(workload, lambda losses: jacobian.aggregate_backward(losses, aggregator))


def ours_measured(workload):
    """A custom Function on the losses rules out a proof of ownership."""
    aggregator = UPGrad()
    return step_of(workload, lambda y: jacobian.aggregate_backward(Opaque.apply(y), aggregator))


def autojac(workload):
    from torchjd import aggregation, autojac

    def backward(losses):
        autojac.backward(losses)
        autojac.jac_to_grad(workload.model.parameters(), aggregation.UPGrad())

    return step_of(workload, backward)


def autogram(workload):
    from torchjd import aggregation, autogram

    workload = copy.deepcopy(workload)
    engine, weighting = autogram.Engine(workload.model, batch_dim=0), aggregation.UPGradWeighting()
    return step_of(workload, lambda y: y.backward(weighting(engine.compute_gramian(y))))


def func_rows(workload):
    def loss(params, x, label):
        logits = functional_call(workload.model, params, (x[None],))
        return nn.functional.cross_entropy(logits, label[None])

    params = {name: p.detach() for name, p in workload.model.named_parameters()}
    return lambda: vmap(grad(loss), (None, 0, 0))(params, workload.inputs, workload.labels)


def func_step(workload):
    rows_of, aggregator = func_rows(workload), UPGrad()
    optimizer = torch.optim.SGD(workload.model.parameters(), lr=0.0)

    def step():
        blocks = [rows.flatten(1) for rows in rows_of().values()]
        weights = aggregator.weights(sum(rows @ rows.T for rows in blocks))
        for param, rows in zip(workload.model.parameters(), blocks, strict=True):
            param.grad = (weights @ rows).view_as(param)
        optimizer.step()

    return step


def opacus_rows(workload):
    from opacus import GradSampleModule
    from opacus.validators import ModuleValidator

    if ModuleValidator.validate(workload.model):
        return None
    model = GradSampleModule(copy.deepcopy(workload.model), loss_reduction="sum")

    def rows():
        model.zero_grad(set_to_none=True)
        workload._replace(model=model).losses().sum().backward()

    return rows


def floor(job):
    """Return the multiply-adds of a UPGrad step's products over those of an SGD step's."""
    step = functools.partial(jacobian.aggregate_backward, aggregator=UPGrad())
    return relative_costs(job.model, job.losses, step).arithmetic


def steps():
    """The headline: nothing else runs between the contestants, so their caches stay alike."""
    rows = []
    for name, build in WORKLOADS.items():
        workload = made(build)
        contestants = {make: make(workload) for make in (sgd, ours, ours_measured)}
        base, *others = interleaved(contestants, rounds=31).values()
        rows.append([name, 1e3 * base, *(each / base for each in others), floor(workload)])
    means = [statistics.geometric_mean(row[at] for row in rows) for at in (2, 3, 4)]
    header = ["model", "SGD step, ms", "ownership proved", "with a custom Function", "floor"]
    print_table("UPGrad step / SGD step", header, [*rows, ["geometric mean", "", *means]])


def peaks():
    """The most that a step's tensors hold at once, gradients included and weights not."""
    methods = {
        "Gradwright": ours,
        "vmap(grad)": func_step,
        "autogram": autogram,
        "autojac": autojac,
    }

    def peak(make, build):
        workload = made(build)
        (step := make(workload))()
        workload.model.zero_grad()
        return timing.peak_bytes(step)

    bases = [peak(sgd, build) for build in WORKLOADS.values()]
    rows = [
        [name, *(peak(make, build) / b for build, b in zip(WORKLOADS.values(), bases, strict=True))]
        for name, make in methods.items()
    ]
    print_table("Peak memory of a UPGrad step / of an SGD step", ["method", *WORKLOADS], rows)


PHASES = {
    "forward": ("workloads.py", "losses"),
    "backward to the sites": ("stream.py", "run"),
    "forming rows": ("stream.py", "visit"),
    "Gramian": ("inner.py", "add"),
    "weights": ("_base.py", "weights"),
    "weighted sum": ("matrix.py", "combined"),
}


def profile(calls=10):
    columns = [[*PHASES, "the rest"]]
    for build in WORKLOADS.values():
        step = ours(made(build))
        step()
        with cProfile.Profile() as profiler:
            for _ in range(calls):
                step()
        stats = pstats.Stats(profiler)
        spent = {(Path(file).name, f): times[3] for (file, _, f), times in stats.stats.items()}
        shares = [spent[phase] / stats.total_tt for phase in PHASES.values()]
        shares[1] -= shares[2]  # The rows are formed during the pass.
        columns.append([f"{share:.0%}" for share in (*shares, 1 - sum(shares))])
    rows = zip(*columns, strict=True)
    print_table("Where a UPGrad step's time goes", ["phase", *WORKLOADS], rows)


def peers():
    step_rows, dense_rows = [], []
    for name, build in WORKLOADS.items():
        workload = made(build)
        contestants = {make: make(workload) for make in (sgd, autogram, autojac, func_step)}
        base, *others = interleaved(contestants, rounds=3).values()
        step_rows.append([name, *(each / base for each in others)])

        params = list(workload.model.parameters())
        contestants = {
            "func": func_rows(workload),
            "ours": lambda w=workload, p=params: jacobian.jac(w.losses(), p),
        }
        if opacus := opacus_rows(workload):
            contestants["opacus"] = opacus
        times = interleaved(contestants, rounds=9)
        ratio = times["opacus"] / times["func"] if opacus else "refuses the model"
        dense_rows.append([name, times["ours"] / times["func"], ratio])
    header = ["model", "TorchJD autogram", "TorchJD autojac", "by hand on vmap(grad)"]
    print_table("Peers' UPGrad step / SGD step", header, step_rows)
    print_table("Dense per-sample Jacobian / vmap(grad)", ["model", "jac", "Opacus"], dense_rows)


def growth():
    batches, times, peaks = (32, 128, 256), [], []
    for name, build in WORKLOADS.items():
        times.append([name])
        peaks.append([name])
        for batch in batches:
            workload = made(build, batch)
            base, spent = interleaved({f: f(workload) for f in (sgd, ours)}, rounds=3).values()
            times[-1].append(spent / base)
            peaks[-1].append(" / ".join(_peak_in_child(name, batch, f) for f in ("ours", "sgd")))
    header = ["model", *(f"batch {batch}" for batch in batches)]
    print_table("UPGrad step / SGD step, by batch size", header, times)
    print_table("Peak memory added by a step in MiB, UPGrad / SGD", header, peaks)


def _peak_in_child(*arguments):
    command = [sys.executable, "-m", __spec__.name, "--peak", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def _print_peak(name, size, contestant):
    """Print the growth of the peak resident set over two steps. Linux only."""

    def resident(field):
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith(field))

    def by_loop(job):
        return step_of(job, lambda y: jacobian.aggregate_backward(y, UPGrad(), method="loop"))

    def gramian(job):
        return lambda: jacobian.gramian(job.losses())

    make = {"sgd": sgd, "ours": ours, "loop": by_loop, "gramian": gramian}[contestant]
    step = make({**WORKLOADS, "ragged": real_workloads.ragged}[name](int(size)))
    before = resident("VmRSS")
    step()
    step()
    print((resident("VmHWM") - before) // 1024)


def memory():
    rows = [
        [
            f"`ragged`, {count} calls",
            *(_peak_in_child("ragged", count, f) for f in ("ours", "loop")),
        ]
        for count in (128, 256, 512)
    ]
    print_table("Peak memory added by a step, MiB", ["model", "UPGrad", 'with method="loop"'], rows)
    sizes = [_peak_in_child("mlp", 12_000, f) for f in ("gramian", "sgd")]
    header = ["the Gramian itself", "added by `gramian`", "added by an SGD step"]
    print_table("`mlp` with 12,000 samples, MiB", header, [[4 * 12_000**2 // 2**20, *sizes]])


def _peer(job, base):
    """TorchJD's step over `base`, in few rounds, as it may take minutes."""
    try:
        base, spent = interleaved({"base": base, "peer": autojac(job)}, rounds=2).values()
    except (RuntimeError, ValueError, TypeError, AssertionError):
        return "fails"
    return spent / base


def real(with_peer=False):
    rows = []
    for name in ("decayed", "experts", "lstm", "domains", "unequal_groups", "ragged", "decoder"):
        job = made(getattr(real_workloads, name))
        rounds = 7 if name in ("domains", "decoder") and DEVICE == "cpu" else 21
        base, spent = interleaved({f: f(job) for f in (sgd, ours)}, rounds=rounds).values()
        rows.append([name, 1e3 * base, spent / base, "" if name == "lstm" else floor(job)])
        rows[-1] += [_peer(job, sgd(job))] if with_peer else []
    header = ["model", "SGD step, ms", "Gradwright", "floor", "TorchJD autojac"][: len(rows[0])]
    print_table("UPGrad step / SGD step", header, rows)

    jobs = [made(real_workloads.two_batches, joined) for joined in (True, False)]
    joined, listed = interleaved(
        {job: lambda j=job: jacobian.gramian(j.losses()) for job in jobs}
    ).values()
    print_table("two_batches", ["`gramian` of the list / of the joined batch"], [[listed / joined]])

    job = made(real_workloads.many_tasks)
    trunk, params = list(job.model.trunk.parameters()), list(job.model.parameters())

    def by_heads():
        features, losses = job.model()
        jacobian.mtl_backward(losses, features)
        jacobian.jac_to_grad(trunk, UPGrad())

    def loop():
        return [
            torch.autograd.grad(y, params, retain_graph=True, allow_unused=True)
            for y in job.losses()
        ]

    base, *others = interleaved(
        {"loop": loop, "ours": ours(job), "heads": by_heads}, rounds=5
    ).values()
    row = [each / base for each in others]
    row += [_peer(job, loop)] if with_peer else []
    header = ["aggregate_backward", "mtl_backward", "TorchJD autojac"][: len(row)]
    print_table("many_tasks: a step / a loop of autograd.grad", header, [row])


def real_with_peer():
    real(with_peer=True)


def host():
    """The deep decoder, on one thread."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)

    def in_python(step):
        return mock.patch.object(readers, "describe", readers.Walk)(step)

    def unseen(step):
        return lambda: (structure._known.clear(), step())

    rows, ballast = [], []
    cases = {
        "one length": ((4,), lambda step: step),
        "three lengths in turn": ((4, 5, 6), lambda step: step),
        "a graph not seen before": ((4,), unseen),
        "with 3 million more live objects": ((4,), lambda step: step),
    }
    for name, (lengths, wrap) in cases.items():
        ballast += ([] for _ in itertools.repeat(None, 3_000_000 * ("million" in name)))
        gc.collect()
        job = made(real_workloads.deep_decoder, lengths)
        contestants = {
            "sgd": sgd(job),
            "native": wrap(ours(job)),
            "python": wrap(in_python(ours(job))),
        }
        # So many calls that each round pays for its share of the collector's full runs.
        base, *others = interleaved(contestants, rounds=5, calls=12).values()
        rows.append([name, 1e3 * base, *(each / base for each in others)])
    header = ["case", "SGD step, ms", "with the engine", "without"]
    print_table("deep_decoder: UPGrad step / SGD step", header, rows)
    torch.set_num_threads(threads)


def tasks():
    rows = []
    for name in ("mlp", "convnet"):
        workload = made(WORKLOADS[name])
        params = list(workload.model.parameters())

        def losses(workload=workload):
            return [part.square().mean() for part in workload.model(workload.inputs).chunk(3, 1)]

        def loop(losses=losses, params=params):
            rows = [torch.autograd.grad(loss, params, retain_graph=True) for loss in losses()]
            return [torch.stack(column) for column in zip(*rows, strict=True)]

        contestants = {"loop": loop, "jac": lambda f=losses, p=params: jacobian.jac(f(), p)}
        base, spent = interleaved(contestants, rounds=25).values()
        rows.append([name, spent / base])
    print_table("Three task losses: jac / a loop of autograd.grad", ["trunk", "ratio"], rows)


class LanguageModelling:
    def __init__(self):
        from transformers import AutoModelForCausalLM

        self.model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
        self.tokens = torch.randint(self.model.config.vocab_size, (8, 64))

    def losses(self):
        logits = self.model(self.tokens).logits[:, :-1].flatten(0, 1)
        losses = nn.functional.cross_entropy(logits, self.tokens[:, 1:].flatten(), reduction="none")
        return losses.view(8, -1).mean(1)


def distilgpt2():
    workload = LanguageModelling()
    base, spent = interleaved({f: f(workload) for f in (sgd, ours)}, rounds=5).values()
    header = ["SGD step, ms", "UPGrad step / SGD step"]
    print_table("distilgpt2, 8 × 64 tokens", header, [[1e3 * base, spent / base]])


PARTS = [steps, peaks, real_with_peer, host, profile, peers, growth, memory, tasks, distilgpt2]

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    engine.backend()
    if sys.argv[1:2] == ["--peak"]:
        _print_peak(*sys.argv[2:])
    else:
        for part in [globals()[name] for name in sys.argv[1:] if name != "--cuda"] or PARTS:
            part()

"""Jacobian descent beside SGD and its peers: `python -m tests.benchmarks.jacobian [PART ...]`."""

import copy
import cProfile
import pstats
import statistics
import subprocess
import sys
import warnings
from pathlib import Path

import torch
from torch import nn
from torch.func import functional_call, grad, vmap

from gradwright import jacobian
from gradwright.jacobian.aggregation import UPGrad
from tests.benchmarks.timing import interleaved, print_table
from tests.jacobian.reference import Opaque
from tests.workloads import WORKLOADS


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
    return step_of(workload, lambda losses: losses.mean().backward())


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


def steps():
    """The headline: nothing else runs between the contestants, so their caches stay alike."""
    rows = []
    for name, build in WORKLOADS.items():
        workload = build()
        contestants = {make: make(workload) for make in (sgd, ours, ours_measured)}
        base, *others = interleaved(contestants, rounds=61, calls=2).values()
        rows.append([name, 1e3 * base, *(time / base for time in others)])
    means = [statistics.geometric_mean(row[at] for row in rows) for at in (2, 3)]
    header = ["model", "SGD step, ms", "ownership proved", "ownership measured"]
    print_table("UPGrad step / SGD step", header, [*rows, ["geometric mean", "", *means]])


PHASES = {
    "forward": ("workloads.py", "losses"),
    "backward to the sites": ("_ownership.py", "survey"),
    "forming rows": ("_core.py", "_read_sites"),
    "Gramian": ("_matrix.py", "gramian"),
    "weights": ("_base.py", "weights"),
    "weighted sum": ("_matrix.py", "combine"),
}


def profile(calls=30):
    columns = [[*PHASES, "the rest"]]
    for build in WORKLOADS.values():
        step = ours(build())
        step()
        with cProfile.Profile() as profiler:
            for _ in range(calls):
                step()
        stats = pstats.Stats(profiler)
        spent = {(Path(file).name, f): times[3] for (file, _, f), times in stats.stats.items()}
        shares = [spent[phase] / stats.total_tt for phase in PHASES.values()]
        columns.append([f"{share:.0%}" for share in (*shares, 1 - sum(shares))])
    rows = zip(*columns, strict=True)
    print_table("Where a UPGrad step's time goes", ["phase", *WORKLOADS], rows)


def peers():
    step_rows, dense_rows = [], []
    for name, build in WORKLOADS.items():
        workload = build()
        contestants = {make: make(workload) for make in (sgd, autogram, autojac, func_step)}
        base, *others = interleaved(contestants, rounds=3).values()
        step_rows.append([name, *(time / base for time in others)])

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
    batches, times, memory = (32, 128, 256, 320), [], []
    for name, build in WORKLOADS.items():
        times.append([name])
        memory.append([name])
        for batch in batches:
            workload = build(batch)
            base, time = interleaved({f: f(workload) for f in (sgd, ours)}, rounds=3).values()
            times[-1].append(time / base)
            memory[-1].append(" / ".join(_peak_in_child(name, batch, f) for f in ("ours", "sgd")))
    header = ["model", *(f"batch {batch}" for batch in batches)]
    print_table("UPGrad step / SGD step, by batch size", header, times)
    print_table("Peak memory added by a step in MiB, UPGrad / SGD", header, memory)


def _peak_in_child(*arguments):
    command = [sys.executable, "-m", __spec__.name, "--peak", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def _print_peak(name, batch, contestant):
    """Print the growth of the peak resident set over two steps. Linux only."""

    def resident(field):
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith(field))

    step = {"sgd": sgd, "ours": ours}[contestant](WORKLOADS[name](int(batch)))
    before = resident("VmRSS")
    step()
    step()
    print((resident("VmHWM") - before) // 1024)


def tasks():
    rows = []
    for name in ("mlp", "convnet"):
        workload = WORKLOADS[name]()
        params = list(workload.model.parameters())

        def losses(workload=workload):
            return [part.square().mean() for part in workload.model(workload.inputs).chunk(3, 1)]

        def loop(losses=losses, params=params):
            rows = [torch.autograd.grad(loss, params, retain_graph=True) for loss in losses()]
            return [torch.stack(column) for column in zip(*rows, strict=True)]

        contestants = {"loop": loop, "jac": lambda f=losses, p=params: jacobian.jac(f(), p)}
        base, time = interleaved(contestants, rounds=25).values()
        rows.append([name, time / base])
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
    base, time = interleaved({f: f(workload) for f in (sgd, ours)}, rounds=5).values()
    header = ["SGD step, ms", "UPGrad step / SGD step"]
    print_table("distilgpt2, 8 × 64 tokens", header, [[1e3 * base, time / base]])


PARTS = {part.__name__: part for part in (steps, profile, peers, growth, tasks, distilgpt2)}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    if sys.argv[1:2] == ["--peak"]:
        _print_peak(*sys.argv[2:])
    else:
        for chosen in sys.argv[1:] or PARTS:
            PARTS[chosen]()

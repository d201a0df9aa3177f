"""gradwright.engine against torch.autograd: `python -m tests.benchmarks.engine`."""

import sys
from functools import partial

import torch
from torch import nn
from torch.autograd.functional import jacobian

from gradwright import engine
from tests import workloads
from tests.benchmarks.timing import interleaved, print_table

torch_grad = partial(torch.autograd.grad, retain_graph=True)


def chain(x, steps):
    for _ in range(steps):
        x = x.sin() * 1.01
    return x


def small_mlp(width, outputs):
    layers = [nn.Linear(width, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, outputs)]
    return nn.Sequential(*layers)


def small_convolutions():
    layers = [nn.Conv2d(1, 16, 3, padding=1), nn.GELU(), nn.Conv2d(16, 1, 3, padding=1)]
    return nn.Sequential(nn.Unflatten(0, (1, 8, 8)), *layers, nn.Flatten(0))


def time_chain(steps):
    x = torch.randn(8, requires_grad=True)
    y = chain(x, steps).sum()
    plan = engine.Plan(y, x)
    t = interleaved(
        {
            "torch": lambda: torch.autograd.grad(y, x, retain_graph=True),
            "grad": lambda: engine.grad(y, x),
            "vjp": plan.vjp,
            "planning": lambda: engine.Plan(y, x),
        },
        calls=1000 // (steps + 4),
        rounds=31,
    )
    return [steps, *(s * 1e6 for s in t.values()), t["torch"] / t["grad"], t["torch"] / t["vjp"]]


@torch.no_grad()
def jacrev(function, x):
    return torch.func.jacrev(function)(x)


def time_jacobian(name, function, x):
    def planned(batched):
        return engine.Plan(function(x), x).jacobian(batched=batched)[0]

    torch.testing.assert_close(planned(True), jacobian(function, x).reshape(-1, *x.shape))
    t = interleaved(
        {
            "looped": lambda: jacobian(function, x),
            "jacrev": lambda: jacrev(function, x),
            "plan's loop": lambda: planned(False),
            "plan": lambda: planned(True),
        }
    )
    ratios = t["looped"] / t["plan's loop"], t["plan"] / t["jacrev"]
    return [name, *(s * 1e3 for s in t.values()), *ratios]


def conjugate_gradient(product, b, iterations):
    x, residual, direction = torch.zeros_like(b), b, b
    size = residual @ residual
    for _ in range(iterations):
        image = product(direction)
        step = size / (direction @ image)
        x, residual = x + step * direction, residual - step * image
        size, previous = residual @ residual, size
        direction = residual + size / previous * direction
    return x


def time_newton_step():
    """Solve (H + I) d = g for a small network, with 50 Hessian-vector products."""
    model = small_mlp(8, 1).double()
    params = dict(model.named_parameters())
    flat = nn.utils.parameters_to_vector(params.values()).detach().requires_grad_()
    pieces = flat.split([p.numel() for p in params.values()])
    views = {name: v.view_as(p) for (name, p), v in zip(params.items(), pieces, strict=True)}
    data = torch.randn(32, 8, dtype=torch.float64)
    loss = torch.func.functional_call(model, views, data).square().mean() + flat @ flat / 2
    (g,) = torch.autograd.grad(loss, flat, create_graph=True)

    def with_torch():
        return conjugate_gradient(lambda v: torch_grad(g, flat, v)[0], g.detach(), 50)

    def with_plan():
        plan = engine.Plan(g, flat)
        return conjugate_gradient(lambda v: plan.vjp(v)[0], g.detach(), 50)

    torch.testing.assert_close(with_plan(), with_torch())
    t = interleaved({"torch": with_torch, "plan": with_plan})
    return [engine.Plan(g, flat).mode, t["torch"] * 1e3, t["plan"] * 1e3, t["torch"] / t["plan"]]


def time_large_model(name, workload, with_respect_to):
    if with_respect_to == "data":
        inputs = [workload.inputs.requires_grad_()]
    else:
        inputs = list(workload.model.parameters())
    loss = workload.losses().mean()
    plan = engine.Plan(loss, inputs)
    t = interleaved({"torch": lambda: torch_grad(loss, inputs), "plan": plan.vjp})
    times = t["torch"] * 1e3, t["plan"] * 1e3, t["torch"] / t["plan"]
    return [name, with_respect_to, plan.mode, *times]


def main():
    if engine.backend() != "native":
        sys.exit("the engine benchmark needs the native back end")
    torch.manual_seed(0)
    print_table(
        "Engine: a chain of `sin() * c` steps over 8 elements (µs per call)",
        [
            *("steps", "torch.autograd.grad", "engine.grad", "plan.vjp", "making the plan"),
            *("engine.grad speed-up", "plan.vjp speed-up"),
        ],
        [time_chain(steps) for steps in (1, 10, 100)],
    )
    x = torch.randn(64, requires_grad=True)
    print_table(
        "Engine: a 64 × 64 Jacobian, forward pass and planning included (ms)",
        [
            *("function", "torch's loop", "torch.func.jacrev", "batched=False", "plan.jacobian"),
            *("speed-up of loop on loop", "time ratio to jacrev"),
        ],
        [
            time_jacobian("chain of 10", partial(chain, steps=10), x),
            time_jacobian("frozen MLP", small_mlp(64, 64).requires_grad_(False), x),
            time_jacobian("trainable MLP", small_mlp(64, 64), x),
            time_jacobian("convolutions", small_convolutions(), x),
        ],
    )
    print_table(
        "Engine: 50 conjugate-gradient steps on Hessian-vector products, planning included (ms)",
        ["mode", "torch.autograd.grad", "plan.vjp", "speed-up"],
        [time_newton_step()],
    )
    print_table(
        "Engine: one backward pass of a large model (ms)",
        ["model", "with respect to", "mode", "torch.autograd.grad", "plan.vjp", "speed-up"],
        [
            time_large_model("mlp", workloads.mlp(), "parameters"),
            time_large_model("mlp", workloads.mlp(), "data"),
            time_large_model("transformer", workloads.transformer(), "parameters"),
        ],
    )


if __name__ == "__main__":
    main()

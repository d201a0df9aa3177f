"""What a rule costs, beside a hand-written `autograd.Function`."""

import sys
import time

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradwright.modules import BackwardModule, override, rules
from tests.benchmarks.timing import interleaved, print_table
from tests.modules.layers import Coupling, Reversible, ruled
from tests.workloads import convnet, mlp, transformer


class RoundFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad


class ClippedRoundFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad * (ctx.saved_tensors[0].abs() <= 1)


class GuidedFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = x.relu()
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, grad):
        return grad.relu() * (ctx.saved_tensors[0] > 0)


class ReversalFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return grad * -0.5


class ScaledTanhFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = x.tanh()
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, grad):
        return grad * 0.5 * (1 - ctx.saved_tensors[0].square())


class ByHand(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function.apply(x)


class Round(nn.Module):
    def forward(self, x):
        return x.round()


class Mixin(Round, BackwardModule):
    saves = ()

    def backward(self, grad):
        return grad


class Clipped(BackwardModule):
    saves = ("inputs",)

    def backward(self, grad):
        return grad * (self.inputs.abs() <= 1)


def small_layers(clock):
    x, grad = torch.randn(8, requires_grad=True), torch.randn(8)
    pairs = {
        "`StraightThrough`, attached": (ruled(Round(), rules.StraightThrough), RoundFunction),
        "a function, attached": (ruled(Round(), lambda grad: grad), RoundFunction),
        "a mixin": (Mixin(), RoundFunction),
        "a rule that reads `self.inputs`": (ruled(Round(), Clipped), ClippedRoundFunction),
        "`GuidedBackprop`": (ruled(nn.ReLU(), rules.GuidedBackprop), GuidedFunction),
        "`GradientReversal`": (ruled(nn.Identity(), rules.GradientReversal(0.5)), ReversalFunction),
        "`ScaleGradient` on `Tanh`": (
            ruled(nn.Tanh(), rules.ScaleGradient(0.5)),
            ScaledTanhFunction,
        ),
    }
    rows = []
    for name, (ours, function) in pairs.items():
        layers = {"ours": ours, "hand": ByHand(function)}
        steps = {key: lambda layer=layer: layer(x).backward(grad) for key, layer in layers.items()}
        seconds = interleaved(steps, rounds=41, calls=200, clock=clock)
        ours, hand = seconds.values()
        rows.append([name, hand * 1e6, ours * 1e6, ours / hand])
    header = ["rule", "by hand (µs)", "Gradwright (µs)", "ratio"]
    print_table("One rule on 8 elements, forward plus backward", header, rows)


def training_step(workload):
    def step():
        workload.model.zero_grad()
        workload.losses().mean().backward()

    return step


def with_each(build, kind, change):
    torch.manual_seed(0)
    workload = build()
    for index, module in enumerate(workload.model):
        if isinstance(module, kind):
            workload.model[index] = change(module)
    return training_step(workload)


def whole_models(clock):
    steps = {
        "hand-written guided ReLU": with_each(convnet, nn.ReLU, lambda _: ByHand(GuidedFunction)),
        "`GuidedBackprop`": with_each(convnet, nn.ReLU, lambda m: ruled(m, rules.GuidedBackprop)),
        "no rule": with_each(convnet, nn.ReLU, lambda m: m),
    }
    print_steps("A rule on every ReLU of `convnet`", interleaved(steps, rounds=41, clock=clock))
    steps = {
        "no rule": with_each(mlp, nn.Linear, lambda m: m),
        "`ScaleGradient`": with_each(mlp, nn.Linear, lambda m: ruled(m, rules.ScaleGradient(0.5))),
    }
    title = "The true VJP on every Linear of `mlp`"
    print_steps(title, interleaved(steps, rounds=41, clock=clock))


def function_keys(clock):
    def under(chosen):
        torch.manual_seed(0)
        workload = transformer()
        step = training_step(workload)

        def run():
            with override(workload.model, chosen):
                step()

        return run if chosen else step

    steps = {
        "no rule": under({}),
        "`GuidedBackprop` on `F.relu`": under({nn.functional.relu: rules.GuidedBackprop}),
        "`transformer_lrp`": under(rules.transformer_lrp(transformer().model)),
    }
    print_steps("Rules on functions in `transformer`", interleaved(steps, rounds=21, clock=clock))


def checkpointed(clock):
    def step(rule):
        block = nn.Sequential(*[nn.Linear(256, 256) for _ in range(12)])
        for layer in block if rule else ():
            ruled(layer, rules.ScaleGradient(0.5))
        x = torch.randn(256, 256, requires_grad=True)
        return lambda: checkpoint(block, x, use_reentrant=False).sum().backward()

    steps = {"no rule": step(False), "`ScaleGradient` on each": step(True)}
    print_steps("Twelve layers in one checkpoint", interleaved(steps, rounds=21, clock=clock))


def megabytes_after_forward(rule):
    blocks = [Coupling(256) for _ in range(12)]
    if rule is not None:
        blocks = [ruled(block, rule()) for block in blocks]
    with torch.profiler.profile(profile_memory=True) as profile:
        pair = torch.randn(2048, 256, requires_grad=True), torch.randn(2048, 256)
        for block in blocks:
            pair = block(*pair)
    return sum(event.self_cpu_memory_usage for event in profile.key_averages()) / 1e6


def reversible_memory():
    chosen = {
        "no rule": None,
        "a rule that saves the outputs": lambda: Reversible(needs_true_grad=True),
        "the same, with `needs_true_grad = False`": lambda: Reversible(needs_true_grad=False),
    }
    rows = [[name, megabytes_after_forward(rule)] for name, rule in chosen.items()]
    print_table("Twelve reversible blocks", ["backward pass", "held after forward (MB)"], rows)


def print_steps(title, seconds):
    baseline = next(iter(seconds.values()))
    rows = [[name, value * 1e3, value / baseline] for name, value in seconds.items()]
    print_table(title, ["backward pass", "step (ms)", "ratio"], rows)


if __name__ == "__main__":
    clock = time.process_time if "--cpu-time" in sys.argv else time.perf_counter
    small_layers(clock)
    whole_models(clock)
    function_keys(clock)
    checkpointed(clock)
    reversible_memory()

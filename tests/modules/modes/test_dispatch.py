"""As docs/modules.md says: where a rule holds, and where torch would drop it."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.autograd import forward_ad
from torch.autograd.graph import get_gradient_edge
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from gradwright.modules import BackwardModule, rules
from tests.modules.layers import doubling, gradient, ruled


class Triples(BackwardModule):
    linear = True

    def backward(self, grad):
        self.set_grad_of(self.weight, grad.mT @ self.inputs)
        return 3 * grad @ self.weight


class Mixin(nn.Linear, Triples):
    pass


def build(how, device):
    """A ruled model, and a plain function with the same values and first derivatives."""
    linear = Mixin(3, 3, bias=False) if how == "mixin" else nn.Linear(3, 3)
    if how != "mixin":
        ruled(linear, Triples if how == "set_grad_of" else rules.ScaleGradient(3))
    model = nn.Sequential(linear, rules.Round(), nn.Tanh(), linear).to(device)

    def plain(x):
        def apply(x):
            return nn.functional.linear(
                x.detach() + 3 * (x - x.detach()), linear.weight, linear.bias
            )

        hidden = apply(x)
        return apply((hidden.detach().round() + (hidden - hidden.detach())).tanh())

    return model, plain


def leaves(model, x):
    return [x, *model.parameters()]


def around(wrap):
    return lambda f, model, x: torch.autograd.grad(wrap(f)(x).square().sum(), leaves(model, x))


def batched(f, model, x):
    y = f(x)
    rows = torch.eye(y.numel(), device=x.device).view(-1, *y.shape)
    return torch.autograd.grad(y, leaves(model, x), rows, is_grads_batched=True)


def repeated_passes(f, model, x):
    hidden = x * 1
    y = f(hidden)
    edges = [get_gradient_edge(tensor) for tensor in leaves(model, hidden)]

    def pull_back(grad):
        return torch.autograd.grad(y, edges, grad, retain_graph=True)

    return pull_back(y.detach()), torch.vmap(pull_back)(torch.stack([y, -y]).detach())


def double_backward(f, model, x):
    cotangent = torch.ones_like(x, requires_grad=True)
    (slope,) = torch.autograd.grad(f(x), x, cotangent, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), cotangent)


def dual(f, model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, torch.ones_like(x)))).tangent


def loss_gradient(f):
    return torch.func.grad(lambda x: f(x).square().sum())


def compiled(backend):
    return around(lambda f: torch.compile(f, backend=backend, fullgraph=True))


SETTINGS = {
    "func.grad": lambda f, model, x: loss_gradient(f)(x),
    "vmap": around(lambda f: lambda x: torch.vmap(f)(x[:, None])),
    "vmap(grad)": lambda f, model, x: torch.vmap(loss_gradient(f))(x[:, None]),
    "grad(vmap)": lambda f, model, x: loss_gradient(torch.vmap(f))(x[:, None]),
    "jacrev": lambda f, model, x: torch.func.jacrev(f)(x),
    "jacfwd": lambda f, model, x: torch.func.jacfwd(f)(x),
    "jacfwd(vmap)": lambda f, model, x: torch.func.jacfwd(torch.vmap(f))(x[:, None]),
    "forward_ad": dual,
    "is_grads_batched": batched,
    "repeated passes": repeated_passes,
    "double backward": double_backward,
    "checkpoint": around(lambda f: lambda x: checkpoint(f, x, use_reentrant=False)),
    "autocast": around(lambda f: lambda x: torch.autocast(x.device.type, torch.bfloat16)(f)(x)),
    "compile": compiled("aot_eager"),
    "compile(grad)": lambda f, model, x: torch.compile(loss_gradient(f), backend="aot_eager")(x),
    "inductor": compiled("inductor"),
}


@pytest.mark.parametrize("how", ["mixin", "set_grad_of", "vjp"])
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n == "inductor")) for n in SETTINGS]
)
def test_the_rule_holds(name, how, device):
    model, plain = build(how, device)
    x = (3 * torch.randn(2, 3, device=device)).requires_grad_()
    if "compile" in name or name == "inductor":
        torch.compiler.reset()
    reference = {"compile(grad)": SETTINGS["func.grad"]}.get(name, SETTINGS[name])
    if name in ("compile", "inductor"):
        reference = around(lambda f: f)
    expected = reference(plain, model, x)
    precision = {"rtol": 2**-5, "atol": 2**-5} if name == "autocast" else {}  # a few bf16 roundings
    for _ in range(2):
        assert_close(SETTINGS[name](model, model, x), expected, **precision)


@pytest.mark.parametrize(
    "capture",
    [
        lambda model, x: torch.export.export(model, (x,)),
        pytest.param(
            getattr(torch.jit, "trace", None),
            marks=pytest.mark.skipif(
                not hasattr(torch.jit, "trace"), reason="torch has dropped it"
            ),
        ),
        lambda model, x: torch.fx.symbolic_trace(model),
        lambda model, x: torch.compile(loss_gradient(model), backend="eager", fullgraph=True)(x),
    ],
    ids=["export", "jit.trace", "fx", "fullgraph(grad)"],
)
def test_where_torch_would_drop_the_rule_it_says_so(capture):
    torch.compiler.reset()
    with pytest.raises(Exception, match="would drop"):
        capture(nn.Sequential(rules.Round()), torch.ones(2))


def test_export_for_inference():
    with torch.no_grad():
        program = torch.export.export(nn.Sequential(doubling(), rules.Round()), (torch.ones(1, 1),))
    assert program.module()(torch.full((1, 1), 1.2)).item() == 2


def test_compiled_code_follows_changes_and_graph_breaks():
    class Breaks(nn.Linear):
        def forward(self, x):
            torch._dynamo.graph_break()
            return super().forward(x)

    torch.compiler.reset()
    rule = rules.GradientReversal(1)
    layer = ruled(Breaks(1, 1), rules.ScaleGradient(2))
    model = nn.Sequential(layer, ruled(nn.Identity(), rule))
    model = torch.compile(model, backend="aot_eager")
    for rule.scale in (1.0, 4.0):
        layer.zero_grad()
        x = torch.ones(1, requires_grad=True)
        model(x).backward()
        assert layer.bias.grad.item() == -rule.scale
        assert_close(x.grad, -2 * rule.scale * layer.weight[0])


def test_forward_mode_uses_jvp_or_raises():
    class Explicit(BackwardModule):
        def backward(self, grad):
            return grad

        def jvp(self, tangent):
            return 5 * tangent * self.inputs

    x = torch.full((1,), 2.0)
    assert torch.func.jvp(rules.Round(Explicit), (x,), (x,))[1].item() == 20
    with pytest.raises(RuntimeError, match="define `jvp`"):
        torch.func.jvp(rules.Round(lambda grad: grad), (x,), (x,))
    assert gradient(rules.Round(Explicit), x).item() == 1


def train_on_rank(rank, store):
    dist.init_process_group("gloo", init_method=Path(store).as_uri(), rank=rank, world_size=2)
    try:
        true_vjp = ruled(nn.Linear(1, 1, bias=False), rules.ScaleGradient(1))
        nn.init.constant_(true_vjp.weight, 2.0)
        for layer in (doubling(), doubling("module first"), true_vjp):
            for unused in (False, True):
                twice = nn.Sequential(layer, layer)
                model = nn.parallel.DistributedDataParallel(twice, find_unused_parameters=unused)
                for _ in range(2):
                    model.zero_grad()
                    model(torch.tensor([[1.0 + 2 * rank]])).backward()
                    assert layer.weight.grad.item() == 8
                del model
    finally:
        dist.destroy_process_group()


@pytest.mark.slow
def test_two_process_ddp(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if Path("/sys/class/net/lo").exists() else "lo0")
    torch.multiprocessing.spawn(train_on_rank, (str(tmp_path / "store"),), nprocs=2)

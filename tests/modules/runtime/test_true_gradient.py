"""The nested backward pass that gives a rule its layer's true gradient."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from gradwright.modules import BackwardModule, override, rules
from tests.modules.layers import Lambda, gradient, ruled


class InHalves(BackwardModule):
    def backward(self, grad):
        return self.vjp(grad / 2) + self.vjp(grad / 2) if self.needs_input_grad[0] else None


SELECTIVE = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])


@pytest.mark.parametrize("options", [{}, {"context_fn": SELECTIVE}], ids=["whole", "selective"])
@pytest.mark.parametrize("key", [nn.Linear, "*", (nn.Linear, torch.tanh)])
def test_a_checkpoint_is_recomputed_once(key, options):
    block = nn.Sequential(*[nn.Sequential(nn.Linear(3, 3), nn.Tanh()) for _ in range(3)])
    x, runs = torch.randn(2, 3, requires_grad=True), []
    sources = [x, *block.parameters()]
    expected = torch.autograd.grad(block(x).sum(), sources)
    block.register_forward_pre_hook(lambda *_: runs.append(None))
    with override(block, {key: InHalves}):
        y = checkpoint(block, x, use_reentrant=False, **options)
        assert_close(torch.autograd.grad(y.sum(), sources), expected)
    assert len(runs) == 2


@pytest.mark.parametrize("key", [nn.Tanh, "*"], ids=str)
def test_higher_derivatives_pass_through_rules_in_a_checkpoint(key):
    block = nn.Sequential(*[nn.Sequential(nn.Linear(3, 3), nn.Tanh()) for _ in range(2)]).double()
    x = torch.randn(2, 3, dtype=torch.float64, requires_grad=True)
    with override(block, {key: InHalves}):
        assert torch.autograd.gradgradcheck(partial(checkpoint, block, use_reentrant=False), x)


def test_a_second_derivative_that_torch_gets_wrong_is_right_under_a_rule():
    layer, x = ruled(Lambda(torch.sinc), rules.ScaleGradient(2)), torch.zeros(1, requires_grad=True)
    (first,) = torch.autograd.grad(layer(x), x, create_graph=True)
    # The second pass reaches x from the graph of the first, so the rule counts once.
    assert torch.autograd.grad(first, x)[0].item() == pytest.approx(-2 * torch.pi**2 / 3)


def test_a_first_derivative_that_torch_gets_wrong_raises_under_a_rule():
    layer = ruled(Lambda(lambda x: torch.ldexp(x, torch.tensor([-1]))), rules.ScaleGradient(2))
    with pytest.raises(RuntimeError, match=r"ldexp.*ScaleGradient"):
        gradient(layer, torch.ones(1))


def test_a_faulty_op_is_corrected_where_forward_runs_again():
    layer = ruled(Lambda(lambda a, b: a.sinc() + 0 * b), rules.ClipGradient(100))
    x, expected = torch.zeros(1, requires_grad=True), pytest.approx(-(torch.pi**2) / 3)
    (first,) = torch.autograd.grad(layer(x, x), x, create_graph=True)
    assert torch.autograd.grad(first, x)[0].item() == expected
    second = torch.func.jacrev(torch.func.grad(lambda x: layer(x, x).sum()))
    assert second(x).item() == expected

"""A rule on the `out_proj` of an attention, which torch itself never calls."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from gradwright.modules import attach, override, rules


def derivatives(attention, x, call=None):
    x = x.detach().requires_grad_()
    y = (attention if call is None else call)(x, x, value=x)[0]
    return y, *torch.autograd.grad(y.sin().sum(), [x, *attention.parameters()])


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("how", ["eager", "copy", "compile", "func"])
def test_override_makes_the_rule_act(batch_first, how, device):
    attention = nn.MultiheadAttention(4, 2, batch_first=batch_first).to(device, torch.float64)
    x = torch.randn(3, 2, 4, dtype=torch.float64, device=device)
    y, *true = derivatives(attention, x)
    expected = (y, *(3 * gradient for gradient in true[:3]), *true[3:])
    with override(attention, {nn.Linear: rules.ScaleGradient(3)}):
        if how == "func":
            slope = torch.func.grad(lambda x: attention(x, x, x)[0].sin().sum())(x)
            assert_close(slope, expected[1])
        elif how == "compile":
            torch.compiler.reset()
            compiled = torch.compile(attention, backend="aot_eager", fullgraph=True)
            assert_close(derivatives(attention, x, compiled), expected)
        else:
            ruled = copy.deepcopy(attention) if how == "copy" else attention
            assert_close(derivatives(ruled, x), expected)
    assert not any("forward" in vars(module) for module in attention.modules())


def test_nested_blocks_and_a_rule_on_the_attention_itself():
    attention, x = nn.MultiheadAttention(4, 2).double(), torch.randn(3, 4, dtype=torch.float64)

    def slope():
        return torch.autograd.functional.jacobian(lambda x: attention(x, x, x)[0], x)

    true = slope()
    with attach(attention, rules.ScaleGradient(2)):
        with override(attention, {"out_proj": rules.ScaleGradient(3)}):
            with override(attention, {"out_proj": rules.ScaleGradient(5)}):
                assert_close(slope(), 30 * true)
            assert_close(slope(), 6 * true)
        assert_close(slope(), 2 * true)
    assert "forward" not in vars(attention)


def test_inference_keeps_its_values():
    attention, x = nn.MultiheadAttention(4, 2, batch_first=True).eval(), torch.randn(3, 2, 4)
    with torch.no_grad():
        expected = attention(x, x, x)
        with override(attention, {nn.Linear: rules.StraightThrough}):
            assert_close(attention(x, x, x), expected)


def test_where_it_cannot_be_made_to_act_it_is_refused():
    class Own(nn.MultiheadAttention):
        def forward(self, x):
            return super().forward(x, x, x)[0]

    attention = Own(4, 2)
    with pytest.raises(ValueError, match="never calls it"):
        attach(attention.out_proj, rules.StraightThrough)
    chosen = {nn.Linear: rules.StraightThrough}
    with pytest.raises(ValueError, match="may never call it"), override(attention, chosen):
        pass
    assert not any("forward" in vars(module) for module in attention.modules())

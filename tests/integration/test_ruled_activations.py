"""`safe.explain` on an activation inside a module that has a backward rule."""

import torch
from torch import nn

from gradwright import safe
from gradwright.modules import attach, rules


def test_explain_names_the_rule_as_a_cause():
    model, seen = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1)), []
    model[1].register_forward_hook(lambda module, args, output: seen.append(output))
    attach(model, rules.ScaleGradient(2))
    (verdict,) = safe.explain(model(torch.rand(2, 3, requires_grad=True)).sum(), seen)
    assert "backward rule are off the graph" in str(verdict)

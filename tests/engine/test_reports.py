import re
import shutil
import subprocess
import sys
import time
from xml.etree import ElementTree

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradwright import engine
from gradwright.engine import Plan
from tests.engine.graphs import CallsInBackward, NumpySquare, leaf
from tests.interrupts import interrupted_runs


@pytest.mark.real_device
def test_profile_gives_time_and_saved_bytes_per_node(backend, device):
    x = leaf(1000, device=device)
    slow = CallsInBackward.apply(x.exp().sin(), lambda: time.sleep(0.01))
    profile = Plan(NumpySquare.apply(slow) + leaf(1, device=device).cos(), x).profile()
    assert [(node.name, node.shape, node.saved_bytes) for node in profile.nodes] == [
        ("AddBackward0", "[1000]", 0),
        ("NumpySquareBackward", "[1000]", 4000),
        ("CallsInBackwardBackward", "[1000]", 0),
        ("SinBackward0", "[1000]", 4000),
        ("ExpBackward0", "[1000]", 4000),
    ]
    assert profile.saved_bytes == 8000  # sin and exp share theirs.
    assert profile.seconds > profile.nodes[2].seconds >= 0.01
    assert re.search(r"SinBackward0 +\[1000\] +[\d.]+ +\d+% +4,000", str(profile))
    assert x.grad is None


def test_profile_leaves_the_plan_replaying(native):
    x = leaf(3)
    plan = Plan(x.sin(), x)
    plan.profile()
    assert plan.mode == "replay"
    with pytest.raises(ValueError, match="`repeats` must be a positive integer, got 0"):
        plan.profile(repeats=0)


def test_profile_leaves_no_hook_and_no_grad_wherever_it_is_interrupted(native, monkeypatch):
    x = leaf(3)
    hidden = x.sin()
    hidden.retain_grad()
    plan = Plan(hidden.cos(), x)
    monkeypatch.setattr("gc.get_referrers", lambda *_: [hidden])  # Only to save time.
    runs = interrupted_runs(lambda: plan.profile(repeats=1), engine)
    lazy = [torch.nn.UninitializedParameter()]
    states = [(plan.mode, hidden.grad, torch.overrides.has_torch_function(lazy)) for _ in runs]
    assert len(states) > 100
    assert set(states) == {("replay", None, True)}


@pytest.mark.slow
@pytest.mark.parametrize("choice", ["native", "python"])
def test_a_deep_graph_does_not_crash_the_interpreter(extension, choice, monkeypatch):
    program = """
import torch
from gradwright.engine import Plan
for method in (Plan.vjp, Plan.jacobian, Plan.to_dot, Plan.profile):
    y = x = torch.ones(1, requires_grad=True)
    for _ in range(100_000):
        y = y.neg()
    method(Plan(y, x))
"""
    monkeypatch.setenv("GRADWRIGHT_ENGINE", choice)
    subprocess.run([sys.executable, "-c", program], check=True)


def test_profile_counts_nothing_for_recomputed_tensors(backend):
    x = leaf(100)
    assert Plan(checkpoint(torch.sin, x, use_reentrant=False), x).profile().saved_bytes == 0


def test_to_dot_shows_shapes_names_and_what_is_skipped(backend):
    model, x = nn.Linear(3, 2), leaf(5, 3)
    plan = Plan(model(x).tanh(), [x, model.bias])
    assert "TBackward0" not in plan.to_dot()
    source = plan.to_dot(model)
    assert r'"TanhBackward0\n[5, 2]"' in source
    assert r'"inputs[0]\n[5, 3]", style=filled' in source
    assert r'"bias\n[2]", style=filled' in source
    assert r'"weight\n[2, 3]", style=dashed' in source
    assert source.count("->") == 6
    with pytest.raises(TypeError, match="`names` must be a module"):
        plan.to_dot(["weight"])


@pytest.mark.skipif(shutil.which("dot") is None, reason="Graphviz is not installed")
def test_any_name_survives_rendering(backend):
    x, name = leaf(2), 'a"b\\N<c>{d|e}&amp;é\\'
    picture = ElementTree.fromstring(Plan(x.sin(), x).to_dot({name: x})._repr_svg_())
    assert name in list(picture.itertext())


def test_without_graphviz_a_notebook_gets_the_text(backend, monkeypatch):
    monkeypatch.setenv("PATH", "")
    x = leaf(2)
    assert Plan(x.sin(), x).to_dot()._repr_svg_() is None

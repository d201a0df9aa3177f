"""The examples and the Opacus recipe show what their pages say."""

import copy
import re
import subprocess
import sys

import pytest
import torch
from torch import nn

from gradwright import jacobian
from tests.integration.code_blocks import ROOT


def printed_by(name, tmp_path):
    """Return the numbers on each line that the example prints, by the line's label."""
    command = [sys.executable, ROOT / "docs" / "examples" / name, figure := tmp_path / "figure.png"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert figure.read_bytes().startswith(b"\x89PNG")
    lines = re.findall(r"^([\w -]+): (.*)$", printed, re.MULTILINE)
    return {label: [*map(float, re.findall(r"\d[\d.e+-]*", rest))] for label, rest in lines}


@pytest.mark.slow
def test_retrieval(tmp_path):
    command = [sys.executable, ROOT / "docs/examples/retrieval.py", tmp_path / "index.pt", "96"]
    printed = subprocess.check_output(command, text=True)
    assert min(map(float, re.search("exact scores: (.*)", printed)[1].split())) > 0.9
    assert torch.load(tmp_path / "index.pt")["rows"].shape == (96, 8192)


@pytest.mark.slow
def test_gauss_newton(tmp_path):
    found = printed_by("gauss_newton.py", tmp_path)
    assert found["Gauss-Newton"][0] < min(2e-3, found["Adam"][0] / 10)


@pytest.mark.slow
def test_unlearning(tmp_path):
    pytest.importorskip("peft")
    found = printed_by("unlearning.py", tmp_path)
    weekdays, months, _ = found.pop("before")
    assert all(after[0] < weekdays / 10 for after in found.values())
    assert found["forget only"][1] < months < min(found["Mean"][1], found["UPGrad"][1])


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_the_opacus_recipe_takes_opacuss_own_steps():
    opacus = pytest.importorskip("opacus")
    ours = nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 1))
    theirs = opacus.GradSampleModule(copy.deepcopy(ours))

    def private(kind, model):
        plain, noise = torch.optim.SGD(model.parameters(), lr=0.1), torch.Generator().manual_seed(0)
        return kind(
            plain, noise_multiplier=0.5, max_grad_norm=0.3, expected_batch_size=8, generator=noise
        )

    fed = private(opacus.optimizers.DPOptimizerFastGradientClipping, ours)
    stock = private(opacus.optimizers.DPOptimizer, theirs)
    for size in (10, 0, 1, 7):
        batch = torch.randn(size, 6)
        fed.zero_grad(), stock.zero_grad()
        J = jacobian.linearize(ours(batch).square(), ours)
        jacobian.accumulate_grads(J.inputs, J.vjp((0.3 / J.row_norms()).clamp(max=1)))
        theirs(batch).square().mean().backward()
        fed.step(), stock.step()
    torch.testing.assert_close([*ours.parameters()], [*theirs.parameters()])

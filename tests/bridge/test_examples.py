"""The examples recover the parameters that made their data."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "allowed"), [("fit_ode", 0.05), ("learn_mpc", 0.01), ("conductivity", 0.1)]
)
def test_example(name, allowed, tmp_path):
    figure = tmp_path / "figure.png"
    command = [sys.executable, EXAMPLES / f"{name}.py", figure]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert float(re.search(r"largest relative error: (\S+)", printed)[1]) < allowed
    assert figure.stat().st_size > 0

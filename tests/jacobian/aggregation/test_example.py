"""The two-task example shows what its page says."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[3] / "docs" / "examples" / "two_tasks.py"


@pytest.mark.slow
def test_two_tasks(tmp_path):
    figure = tmp_path / "figure.png"
    command = [sys.executable, EXAMPLE, figure]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    lines = re.findall(r"(\w+): (\S+) ± \S+ % misread, pixel error (\S+)", printed)
    misread = {name: float(value) for name, value, _ in lines}
    pixels = {name: float(value) for name, _, value in lines}
    assert list(misread) == ["Sum", "UPGrad", "MGDA", "ConFIG"]
    assert max(misread["MGDA"], misread["ConFIG"]) < min(misread["Sum"], misread["UPGrad"])
    assert max(pixels, key=pixels.get) == "MGDA"
    assert figure.stat().st_size > 0

"""Every Python block in the manual and the READMEs runs, and the demo does what it says."""

import re
import subprocess
import sys
import types

import pytest

from tests.integration.code_blocks import ROOT, python_source
from tests.jacobian.conftest import own_table_of_ops  # noqa: F401  (a page registers a site rule)

PAGES = [ROOT / "README.md", *ROOT.glob("packages/*/README.md"), *ROOT.glob("docs/**/*.md")]


@pytest.mark.parametrize(
    "page",
    [page for page in sorted(PAGES) if python_source(page).strip()],
    ids=lambda page: page.relative_to(ROOT).as_posix(),
)
def test_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("manual_page")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(compile(python_source(page), str(page), "exec"), vars(module))


def test_the_demo_reaches_its_accuracy(tmp_path):
    figure = tmp_path / "digits.png"
    command = [sys.executable, ROOT / "docs/examples/digits.py", figure]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert float(re.search(r"Held-out accuracy: ([\d.]+)%", output)[1]) >= 95
    assert "native" in output
    assert figure.read_bytes().startswith(b"\x89PNG")

"""The examples run, and print what the manual says they do."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def run(name, folder):
    script, figure = Path(__file__).parents[2] / "docs" / "examples" / name, folder / "figure.png"
    printed = subprocess.check_output([sys.executable, script, figure], text=True)
    assert figure.stat().st_size > 0
    return printed


def test_quantization_aware_training(tmp_path):
    printed = run("quantization_aware_training.py", tmp_path)
    _, rounded, aware = map(float, re.findall(r"([\d.]+)%", printed))
    assert aware >= 95
    assert aware > rounded + 2


def test_guided_backpropagation(tmp_path):
    pytest.importorskip("transformers")
    assert "rules on 49 ReLUs; logits unchanged: True" in run("guided_backpropagation.py", tmp_path)


def test_token_relevance(tmp_path):
    pytest.importorskip("transformers")
    printed = run("token_relevance.py", tmp_path)
    assert "logits unchanged: True" in printed
    assert "most relevant token: fluent" in printed

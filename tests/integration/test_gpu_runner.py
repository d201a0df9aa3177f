"""`python -m tests.gpu` loses no result, tried on the stand-in device."""

import signal
import subprocess
import sys
import time

import pytest

from tests import gpu

CASES = """
import os, pathlib, time
import pytest, torch

HERE = pathlib.Path(__file__).parent
broken = []


@pytest.mark.parametrize("what", ["pass", "cuda error", "pass 2", "crash", "fail", "hang", "pass3"])
def test_case(device, what):
    assert not broken, "The worker has outlived a CUDA error."
    with open(HERE / "runs", "a") as runs:
        print(what, file=runs)
    assert torch.ones(2, device=device).sum().item() == 2 and what != "fail"
    if what == "cuda error":
        broken.append(what)
        raise RuntimeError("CUDA error: device-side assert triggered")
    if what == "crash":
        os._exit(134)
    while what == "hang" and not (HERE / "go").exists():
        time.sleep(0.1)
"""


def command(folder, *options):
    own = [f"--results={folder / 'results.jsonl'}", "--stand-in=9", "-p", "tests.conftest"]
    return [sys.executable, "-m", "tests.gpu", *own, *options, f"--rootdir={folder}", folder]


def outcomes(folder):
    found = gpu.latest(gpu.read(folder / "results.jsonl"))
    return {case.partition("standin-")[2][:-1]: each["outcome"] for case, each in found.items()}


@pytest.mark.slow
def test_outcomes_outlive_errors_crashes_and_a_run_that_is_stopped(tmp_path):
    (tmp_path / "test_cases.py").write_text(CASES)
    first = subprocess.Popen(
        command(tmp_path, "--workers=1"),
        cwd=gpu.ROOT,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # It may be ignored here.
    )
    while "hang" not in outcomes(tmp_path):
        assert first.poll() is None
        time.sleep(0.2)
    first.send_signal(signal.SIGINT)
    first.communicate()
    failures = {"cuda error": "failed", "crash": "crashed", "fail": "failed"}
    assert outcomes(tmp_path) == {
        "pass": "passed",
        "pass 2": "passed",
        "hang": "started",
        **failures,
    }

    (tmp_path / "go").touch()
    again = subprocess.run(
        command(tmp_path, "--workers=2"), cwd=gpu.ROOT, capture_output=True, text=True
    )
    assert again.returncode == 1
    assert "4 passed, 2 failed, 1 crashed" in again.stdout
    assert "FAILED test_cases.py::test_case[standin-cuda error]" in again.stdout
    assert (tmp_path / "runs").read_text().count("pass") == 3


def test_a_run_stops_by_itself_and_says_how_to_go_on(tmp_path):
    (tmp_path / "test_cases.py").write_text(CASES)
    options = "--workers=1", "--seconds=2", "-k", "hang"
    done = subprocess.run(command(tmp_path, *options), cwd=gpu.ROOT, capture_output=True, text=True)
    assert done.returncode == gpu.UNFINISHED
    assert "Run the same command again" in done.stdout

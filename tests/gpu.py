"""The GPU checks: `python -m tests.gpu [pytest's options]`, in a checkout with torch and pytest.

Nothing has to be installed. A test file that imports a package which is not there is skipped.
"""

import os
import sys
from pathlib import Path

import pytest
import torch


class SkipWhatCannotBeImported:
    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector):
        report = yield
        last_line = str(report.longrepr).strip().splitlines()[-1] if report.failed else ""
        if "ModuleNotFoundError" in last_line and "'gradwright" not in last_line:
            report.outcome, report.longrepr = "skipped", (str(collector.path), 0, last_line)
        return report


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("torch sees no CUDA device.")
    sources = [str(path) for path in Path(__file__).parents[1].glob("packages/*/src")]
    sys.path[:0] = sources
    os.environ["PYTHONPATH"] = os.pathsep.join([*sources, os.environ.get("PYTHONPATH", "")])
    options = ["-q", "-rsfE", "-m", "gpu and not slow", *sys.argv[1:]]
    sys.exit(pytest.main(options, plugins=[SkipWhatCannotBeImported()]))

"""The GPU checks: `python -m tests.gpu [options] [pytest's options]`, with torch and pytest.

The cases are shared out among workers, and each outcome goes to a file as it comes. The run stops
by itself in time, and the same command goes on from that file. A worker is replaced after a CUDA
error or a crash. Nothing has to be installed: a test file that lacks a package is skipped.
"""

import argparse
import json
import os
import subprocess
import sys
import time
import zlib
from collections import Counter
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
FAILURES = ("failed", "crashed")
UNFINISHED = 3  # the exit status if cases are left
_REPLACE_ME = 75  # a worker's, after a CUDA error


def append(results, **record):
    """Add one line by one write, so that the workers' lines never mix. It starts a line of its own
    even after a write that was cut off.
    """
    with open(results, "ab", buffering=0) as file:
        file.write(f"\n{json.dumps(record)}".encode())


def read(results):
    records = []
    for line in results.read_text().splitlines() if results.exists() else ():
        if line.endswith("}"):
            records.append(json.loads(line))
    return records


def latest(records):
    """Return the last record of each case."""
    return {record["case"]: record for record in records if "case" in record}


class Worker:
    """The pytest plugin that runs one shard."""

    def __init__(self, results, shard, shards):
        self._results, self._shard, self._shards = results, shard, shards
        self._reports = []

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector):
        report = yield
        last_line = str(report.longrepr).strip().splitlines()[-1] if report.failed else ""
        if "ModuleNotFoundError" in last_line and "'gradwright" not in last_line:
            report.outcome, report.longrepr = "skipped", (str(collector.path), 0, last_line)
        if not report.passed and self._shard == 0:
            append(self._results, case=report.nodeid, outcome=report.outcome, why=last_line)
        return report

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        known = {case: each["outcome"] for case, each in latest(read(self._results)).items()}
        own = [x for x in items if zlib.crc32(x.nodeid.encode()) % self._shards == self._shard]
        own = [item for item in own if known.get(item.nodeid, "started") == "started"]
        # A case that the last run was stopped in may hang, so it goes last.
        items[:] = sorted(own, key=lambda item: item.nodeid in known)
        append(self._results, shard=self._shard, todo=[item.nodeid for item in items])

    def pytest_runtest_logstart(self, nodeid):
        self._reports.clear()
        append(self._results, case=nodeid, outcome="started", worker=os.getpid())

    def pytest_runtest_logreport(self, report):
        self._reports.append(report)

    def pytest_runtest_logfinish(self, nodeid):
        failed = [report for report in self._reports if report.failed]
        why = failed[0].longreprtext[-4000:] if failed else ""
        try:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
        except RuntimeError as error:
            why += f"\n{error}"
        skipped = any(report.skipped for report in self._reports)
        outcome = "failed" if why else "skipped" if skipped else "passed"
        append(self._results, case=nodeid, outcome=outcome, why=why)
        if "CUDA error" in why:  # Every later call in this process might fail too.
            os._exit(_REPLACE_ME)


def supervise(options, arguments):
    """Run the workers until all are done or the time is up. Return whether all are done."""
    deadline, results = time.monotonic() + options.seconds, options.results
    paths = [*map(str, ROOT.glob("packages/*/src")), str(ROOT), os.environ.get("PYTHONPATH", "")]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1"}
    common = [f"--results={results}", f"--workers={options.workers}", *arguments]

    def start(shard):
        command = [sys.executable, "-m", "tests.gpu", f"--shard={shard}", *common]
        with open(results.with_suffix(".log"), "ab") as log:
            return subprocess.Popen(command, env=environment, stdout=log, stderr=log)

    running, is_whole = {shard: start(shard) for shard in range(options.workers)}, True
    try:
        while running and time.monotonic() < deadline:
            time.sleep(0.1)
            for shard, worker in list(running.items()):
                if (status := worker.poll()) is None:
                    continue
                del running[shard]
                cases = latest(read(results)).items()
                ended_in = [case for case, each in cases if each.get("worker") == worker.pid]
                for case in ended_in:
                    append(results, case=case, outcome="crashed", why=f"exit status {status}")
                if ended_in or status == _REPLACE_ME:
                    running[shard] = start(shard)
                elif status not in (0, 1, pytest.ExitCode.NO_TESTS_COLLECTED):
                    print(f"Worker {shard} ended with {status}: see {results.with_suffix('.log')}.")
                    is_whole = False
    finally:
        for worker in running.values():
            worker.kill()
            worker.wait()
    return is_whole and not running


def summarise(results, is_done):
    records = read(results)
    cases = {case: each for case, each in latest(records).items() if each["outcome"] != "started"}
    failures = {case: each for case, each in cases.items() if each["outcome"] in FAILURES}
    for case, each in failures.items():
        lines = each["why"].strip().splitlines() or [""]
        print(
            each["outcome"].upper(), case, "-", next((x for x in lines if x[:1] == "E"), lines[-1])
        )
    counts = Counter(each["outcome"] for each in cases.values())
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.items()), "in", results)
    if not is_done:
        left = {case for record in records for case in record.get("todo", ())} - cases.keys()
        print(f"At least {len(left)} cases are left. Run the same command again to go on.")
    return 1 if failures else 0 if is_done else UNFINISHED


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--results", type=Path, default=Path("gpu-results.jsonl"), help="delete it to start anew")
    add("--seconds", type=float, default=540, help="when to stop")
    add("--workers", type=int, default=min(16, os.cpu_count() or 1))
    add("--shard", type=int, help=argparse.SUPPRESS)
    options, arguments = parser.parse_known_args()
    on_stand_in = any(argument.startswith("--stand-in") for argument in arguments)
    if options.shard is not None:
        chosen = [] if on_stand_in else ["-m", "gpu and not slow"]
        usual = ["-q", "--tb=short", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
        worker = Worker(options.results, options.shard, options.workers)
        return pytest.main([*usual, *chosen, *arguments], plugins=[worker])
    if not (on_stand_in or torch.cuda.is_available()):
        return "torch sees no CUDA device. With `--stand-in N`, a device of the tests' own serves."
    options.results.parent.mkdir(parents=True, exist_ok=True)
    return summarise(options.results, supervise(options, arguments))


if __name__ == "__main__":
    sys.exit(main())

"""Interleaved timing, so that drift in the machine's speed hits every contestant alike."""

import itertools
import statistics
import time

import torch


def interleaved(contestants, *, rounds=15, calls=1, clock=time.perf_counter):
    """Return the median seconds per call of each callable in the dict `contestants`.

    Each round times `calls` calls of every contestant in turn, after one round of warm-up.
    """
    samples = {name: [] for name in contestants}
    for _ in range(rounds + 1):
        for name, run in contestants.items():
            start = clock()
            for _ in range(calls):
                run()
            samples[name].append((clock() - start) / calls)
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


def peak_bytes(step):
    """From the allocator's events, which also show what compiled code allocates."""
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = (e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]")
    return max(itertools.accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def print_table(title, header, rows):
    """Print a Markdown table, with floats to two decimals."""
    print(f"\n### {title}\n")
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        cells = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row)
        print("| " + " | ".join(cells) + " |", flush=True)

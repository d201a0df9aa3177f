"""Draw the first table of docs/benchmarks.md: `python -m tests.benchmarks.chart`."""

from itertools import dropwhile, takewhile
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[2] / "docs"


def first_table():
    lines = (DOCS / "benchmarks.md").read_text(encoding="utf-8").splitlines()
    table = takewhile(bool, dropwhile(lambda line: not line.startswith("|"), lines))
    header, _, *rows = ([cell.strip(" *`") for cell in line.split("|")[1:-1]] for line in table)
    return header[1:], {row[0]: [float(cell) for cell in row[1:]] for row in rows}


def main():
    models, methods = first_table()
    figure, axes = plt.subplots(figsize=(8, 3.4), layout="constrained")
    width = 0.8 / len(methods)
    colours = ["#1f5fa8", "#7fb0e0", "#b8b8b8", "#8a8a8a", "#555555"]
    for at, (method, ratios) in enumerate(methods.items()):
        places = [model + (at + 0.5) * width - 0.4 for model in range(len(models))]
        heights = [ratio - 1 for ratio in ratios]
        axes.bar(places, heights, width, bottom=1, label=method.replace("`", ""), color=colours[at])
    axes.set(yscale="log", ylabel="UPGrad step / SGD step", ylim=(1, None))
    axes.set_xticks(range(len(models)), models)
    axes.set_yticks(ticks := [1, 2, 5, 10, 20, 50, 100], map(str, ticks))
    axes.legend(frameon=False, ncols=2, fontsize=9)
    figure.savefig(DOCS / "figures" / "benchmarks.png", dpi=100)


if __name__ == "__main__":
    main()

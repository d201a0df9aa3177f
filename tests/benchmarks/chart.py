"""Draw two tables of docs/benchmarks.md: `python -m tests.benchmarks.chart`."""

from itertools import dropwhile, takewhile
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[2] / "docs"
COLOURS = ["#1f5fa8", "#c4c4c4", "#8f8f8f", "#555555"]


def table(title):
    """Return the models, and each method's ratios, from the table whose first cell is `title`."""
    lines = (DOCS / "benchmarks.md").read_text(encoding="utf-8").splitlines()
    found = takewhile(bool, dropwhile(lambda line: not line.startswith(f"| {title} |"), lines))
    header, _, *rows = ([c.strip().replace("`", "") for c in row.split("|")[1:-1]] for row in found)
    return header[1:], {row[0]: [float(cell) for cell in row[1:]] for row in rows}


def main():
    figure, panels = plt.subplots(1, 2, figsize=(10, 3.4), layout="constrained", sharey=True)
    for axes, title in zip(panels, ["time", "peak memory"], strict=True):
        models, methods = table(title)
        width = 0.8 / len(methods)
        for at, (method, ratios) in enumerate(methods.items()):
            places = [model + (at + 0.5) * width - 0.4 for model in range(len(models))]
            bars = axes.bar(places, ratios, width, label=method, color=COLOURS[at])
            axes.bar_label(bars, [f"{r:.{int(r < 10)}f}" for r in ratios], fontsize=8)
        axes.axhline(1, color="black", linewidth=0.8, linestyle="--", label="SGD")
        axes.set(yscale="log", title=f"{title.capitalize()} of a UPGrad step, in SGD steps")
        axes.set_xticks(range(len(models)), models)
        axes.set_yticks(ticks := [1, 2, 5, 10, 20, 50, 100, 200], map(str, ticks))
        axes.set_ylim(0.7, 400)
    legend = panels[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(DOCS / "figures" / "benchmarks.png", dpi=100)


if __name__ == "__main__":
    main()

"""Make the table and the chart of docs/performance.md from the cells that step_time wrote.

    python -m benchmarks.report run1.json run2.json run3.json docs/images/speed.png

Each cell is the median over the runs.
"""

import json
import statistics
import sys
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.common import WORKLOADS
from benchmarks.step_time import FRAMEWORKS, HEADLINE, OPTIMIZERS, headline_ratio


def medians(runs):
    """One run's form, in units of the peer's time."""
    results = {}
    for framework in FRAMEWORKS:
        for size in WORKLOADS:
            cells = results.setdefault(framework, {}).setdefault(size, {})
            for name, first in runs[0][framework][size].items():
                found = [run[framework][size][name] for run in runs]
                cells[name] = {
                    key: statistics.median(each[key] / each["peer"] for each in found)
                    for key in first.keys() - {"peer_mode"}
                }
    return results


def table(results, kernel):
    def cell(framework, name):
        cells = [results[framework][size].get(name, {}) for size in WORKLOADS]
        return " / ".join(f"{each['peer'] / each[kernel]:.2f}" for each in cells if kernel in each)

    rows = [["", *FRAMEWORKS], ["---"] * (1 + len(FRAMEWORKS))]
    rows += [[name, *(cell(framework, name) for framework in FRAMEWORKS)] for name in OPTIMIZERS]
    if kernel == "auto":
        means = [
            " / ".join(f"{headline_ratio(results[each][size]):.2f}" for size in WORKLOADS)
            for each in FRAMEWORKS
        ]
        rows.insert(2 + len(HEADLINE), ["**Geometric mean**", *(f"**{mean}**" for mean in means)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows if any(row[1:]))


def chart(results, path):
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    for axes, size in zip(figure.subplots(1, 2, sharey=True), WORKLOADS):
        for offset, framework in enumerate(FRAMEWORKS):
            cells = results[framework][size]
            names = [name for name in HEADLINE if name in cells]
            places = [HEADLINE.index(name) + (offset - 1.5) * 0.2 for name in names]
            ratios = [cells[name]["peer"] / cells[name]["auto"] for name in names]
            axes.bar(places, [ratio - 1 for ratio in ratios], 0.19, bottom=1, label=framework)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set(title=size, yscale="log", xticks=range(len(HEADLINE)), xticklabels=HEADLINE)
        axes.tick_params(labelsize=9)
        axes.set_yticks([1, 2, 5, 10, 20], ["1×", "2×", "5×", "10×", "20×"])
    figure.axes[0].set_ylabel("speed against the framework's own")
    figure.axes[1].legend(loc="upper left", frameon=False)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    cells = medians([json.loads(Path(path).read_text()) for path in sys.argv[1:-1]])
    print(table(cells, "auto"), table(cells, "native"), sep="\n\n")
    chart(cells, sys.argv[-1])

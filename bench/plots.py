"""Plots from results.json.

python -m bench.plots OUT
"""

import argparse
import json
from pathlib import Path
from statistics import median
from typing import Any

from bench.targets import middle

_KINDS = {
    "asyncslice": ("asyncslice (compressed)", "#d55e00"),
    "compressed": ("peer, compressed", "#0072b2"),
    "uncompressed": ("peer, uncompressed", "#8ecae6"),
    "bound": ("bound, not a loader", "#c4c4c4"),
}


def draw(results: dict[str, Any], out: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    style = {"font.size": 9, "axes.spines.top": False, "axes.spines.right": False}
    plots = {"stored": (_headline, "headline.png"), "duplicates": (_duplicates, "duplicates.png")}
    for scenario, (plot, name) in plots.items():
        if scenario in results["scenarios"]:
            with matplotlib.rc_context(style):
                figure = Figure(figsize=(7.5, 3.8), dpi=120, layout="constrained")
                plot(figure, results["scenarios"][scenario], results["machine"])
                figure.savefig(out / name)


def _headline(figure: Any, scenario: dict[str, Any], host: dict[str, Any]) -> None:
    axes = figure.subplots()
    entries = sorted(scenario["contenders"].values(), key=middle)
    for kind, (label, colour) in _KINDS.items():
        if rows := [row for row, entry in enumerate(entries) if entry["kind"] == kind]:
            axes.barh(rows, [middle(entries[row]) for row in rows], color=colour, label=label)
    for row, entry in enumerate(entries):
        rates = [one["rate"] for one in entry["rounds"]]
        axes.plot([min(rates), max(rates)], [row, row], color="black", linewidth=0.8)
        axes.text(max(rates), row, f"  {middle(entry):,.0f}", va="center")
    axes.set_yticks(range(len(entries)), [entry["title"] for entry in entries])
    axes.set_xlabel("slices per second (median and range)")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.margins(x=0.1, y=0.02)
    axes.legend(loc="lower right", frameon=False)
    figure.suptitle(
        f"{entries[0]['cohort'].partition(': ')[2]}\nShuffled, batch "
        f"{scenario['workload']['batch_size']}, warm cache, {host['cores']} cores of {host['cpu']}",
        fontsize=9,
    )


def _duplicates(figure: Any, experiment: dict[str, Any], host: dict[str, Any]) -> None:
    counts = sorted({cell["workers"] for cell in experiment["cells"]})
    grid = figure.subplots(2, len(counts), sharex=True, sharey="row", squeeze=False)
    sides = {"DataLoader": ("compressed", "s-"), "asyncslice": ("asyncslice", ".-")}
    for (loads, times), workers in zip(grid.T, counts, strict=True):
        cells = [cell for cell in experiment["cells"] if cell["workers"] == workers]
        sizes = [cell["batch_size"] for cell in cells]
        for side, (kind, marks) in sides.items():
            style = {"color": _KINDS[kind][1], "markersize": 5, "label": side}
            milliseconds = [1e3 * median(cell[side]["epoch_seconds"]) for cell in cells]
            loads.plot(sizes, [cell[side]["loads"] for cell in cells], marks, **style)
            times.plot(sizes, milliseconds, marks, **style)
        loads.set_title(f"{workers} worker{'s' * (workers > 1)}", fontsize=9)
        times.set(xlabel="batch size", xticks=sizes)
    for axes, label in zip(grid[:, 0], ("loads an epoch", "ms an epoch"), strict=True):
        axes.set(ylabel=label, ylim=(0, 1.05 * axes.get_ylim()[1]))
    grid[0, 0].legend(frameon=False, loc="upper left")
    figure.suptitle(
        f"{experiment['patients']} patients of {experiment['slices']} slices, "
        f"{1e3 * experiment['load_seconds']:.0f} ms a load. DataLoader caches a volume per worker.",
        fontsize=9,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Draw the plots again from OUT/results.json.")
    parser.add_argument("out", type=Path)
    folder = parser.parse_args().out
    draw(json.loads((folder / "results.json").read_text()), folder)

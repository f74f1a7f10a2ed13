"""Results as Markdown."""

from collections.abc import Iterable, Sequence
from statistics import median
from typing import Any

from bench.targets import middle, speed_up

# A column appears where some contender has its figure: heading, figure, scale and format.
_COLUMNS = [
    ("with start-up", "rate_with_start", 1, ",.0f"),
    ("MB read by the first batch", "read_before_mb", 1, ",.0f"),
    ("MB read after it", "read_mb", 1, ",.0f"),
    ("CPU s per 1,000", "cpu_seconds_per_1000", 1, ".2f"),
    ("waiting, %", "waiting", 100, ".1f"),
    ("loads an epoch", "loads", 1, ".0f"),
    ("peak PSS, MB", "pss_mb", 1, ",.0f"),
    ("of it the loader's", "loader_pss_mb", 1, ",.0f"),
    ("disk, MB", "disk_mb", 1, ",.0f"),
    ("first batch, s", "first_batch", 1, ".2f"),
    ("in later epochs, ms", "later_first_batch", 1e3, ".1f"),
    ("epochs a round", "epochs", 1, ".1f"),
]
_ONLY_WITH = {"waiting": "step_seconds", "read_before_mb": "cold", "read_mb": "cold"}


def markdown(results: dict[str, Any]) -> str:
    host, scenarios = results["machine"], results["scenarios"]
    versions = ", ".join(f"{name} {version}" for name, version in host["versions"].items())
    parts = [
        "# Benchmark results",
        f"{host['cpu']}, {host['cores']} cores, {host['memory_gb']} GB, {host['system']}. "
        f"{versions}.",
        "## Targets",
        targets_table(results["targets"]),
    ]
    for name, scenario in scenarios.items():
        parts += _duplicates(scenario) if name == "duplicates" else _scenario(scenario)
        parts.append(f"`{scenario['command']}`, {scenario['date']}, {scenario['took']:.0f} s.")
    searches = [
        (name, entry["title"], _settings(one["settings"]), f"{one['rate']:,.0f}", "chosen" * chosen)
        for name, scenario in scenarios.items()
        for entry in scenario.get("contenders", {}).values()
        for one in entry["search"]
        for chosen in [one["settings"] == entry["settings"]]
    ]
    headings = ["scenario", "contender", "settings", "slices/s", ""]
    return "\n\n".join([*parts, "## The search for settings", _table(headings, searches)]) + "\n"


def targets_table(targets: list[dict[str, Any]]) -> str:
    rows = [
        (one["title"], _measured(one), one["target"], one["verdict"], one["note"])
        for one in targets
    ]
    return _table(["work: rival", "measured", "target", "", ""], rows)


def _measured(target: dict[str, Any]) -> str:
    return "" if target["value"] is None else f"{target['value']:.3g}{target['unit']}"


def _scenario(scenario: dict[str, Any]) -> list[str]:
    entries = sorted(scenario["contenders"].values(), key=middle, reverse=True)
    work = scenario["workload"]
    columns = [
        column
        for column in _COLUMNS
        if any(_figure(entry, column[1]) is not None for entry in entries)
        and (column[1] not in _ONLY_WITH or work[_ONLY_WITH[column[1]]])
    ]
    rows = []
    for entry in entries:
        rates = [one["rate"] for one in entry["rounds"]]
        row = [entry["title"], f"{median(rates):,.0f}", f"{min(rates):,.0f} to {max(rates):,.0f}"]
        for _, name, scale, style in columns:
            value = _figure(entry, name)
            row.append("" if value is None else format(scale * value, style))
        rows.append([*row, _settings(entry["settings"])])
    headings = ["contender", "slices/s", "range", *(column[0] for column in columns), "settings"]
    cohorts = "; ".join(sorted({entry["cohort"] for entry in entries}))
    summary = (
        f"{cohorts}. Batch {work['batch_size']}, {'shuffled' if work['shuffle'] else 'in order'}, "
        f"{'cold' if work['cold'] else 'warm'} cache. Medians of {len(rates)} rounds."
    )
    return [f"## {scenario['title']}", summary, _table(headings, rows)]


def _figure(entry: dict[str, Any], name: str) -> float | None:
    values = [one[name] for one in [entry, *entry["rounds"]] if name in one]
    return median(values) if values else None


def _duplicates(experiment: dict[str, Any]) -> list[str]:
    sides, rows = ("asyncslice", "DataLoader"), []
    for cell in experiment["cells"]:
        times = [[1e3 * one for one in cell[side]["epoch_seconds"]] for side in sides]
        rows.append(
            [cell["workers"], cell["batch_size"], *(cell[side]["loads"] for side in sides)]
            + [f"{median(one):.0f} ({min(one):.0f} to {max(one):.0f})" for one in times]
            + [f"{speed_up(cell):.2f}x"]
        )
    figures = [f"{side}, {what}" for what in ("loads", "ms") for side in sides]
    summary = (
        f"{experiment['patients']} patients of {experiment['slices']} slices, in order. A load "
        f"sleeps for {1e3 * experiment['load_seconds']:.0f} ms. Figures are per epoch."
    )
    return ["## Duplicate reads", summary, _table(["workers", "batch", *figures, "ratio"], rows)]


def _settings(settings: dict[str, Any]) -> str:
    return ", ".join(
        f"{name}={'default' if value is None else value}" for name, value in settings.items()
    )


def _table(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)

"""Tables and the plot, from the results alone."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from bench.baseline import SUFFIX
from bench.runner import speed
from bench.scenarios import SCENARIOS

Entry = dict[str, Any]
SWEPT, VARIED = ("patches", "augmentation", "loading"), ("varied-patches", "varied-slices")
KINDS = ("compressed", "uncompressed")
# How each figure is worded, and the groups whose tables in the manual show it.
_NOTES = {
    "waiting": ("waits {:.1%}", "training"),
    "first_batch": ("first batch {:.2f} s", "training"),
    "fetched": ("fetches {:.2f}x", "training"),
    "read_mb": ("reads {:.1f} MB a sample", "reading"),
    "loads": ("{:.0f} loads", "read-once"),
    "patients": ("{:.1f} patients a batch", "mixing"),
    "worker_mb": ("worker {:.0f} MB", "growth"),
    "batch_cpu_us": ("{:.0f} µs a batch", ""),
    "peak_mb": ("peak {:.0f} MB", "conversion writing"),
    "disk_mb": ("disk {:.0f} MB", "conversion"),
}


def ratios(ours: Entry, other: Entry) -> list[float]:
    """How many times as fast the first was, in each round."""
    return [speed(a) / speed(b) for a, b in zip(ours["rounds"], other["rounds"], strict=True)]


def fastest(scenario: Entry, kind: str) -> Entry | None:
    peers = [entry for entry in _measured(scenario).values() if entry["kind"] == kind]
    return max(peers, key=lambda entry: median(map(speed, entry["rounds"])), default=None)


def details(scenario: Entry) -> str:
    """All that was measured in one scenario."""
    entries = _measured(scenario, baseline=True)
    ours = [name for name in ("lz4", "delta") if name in entries] or list(entries)[:1]
    rows = [
        [
            entry["title"],
            _value(entry, spread=True),
            *(_ratio(entries[name], entry) for name in ours),
            _notes(entry),
            ", ".join(f"{name} {value}" for name, value in entry["settings"].items()),
        ]
        for entry in entries.values()
    ]
    heads = ["", "median (range)", *(f"{name} is" for name in ours), "also", "settings"]
    gains = [
        f"{name} is {gain} as fast as the baseline."
        for name in entries
        if (gain := _ratio(entries[name], entries.get(name + SUFFIX)))
    ]
    return "\n".join([_table(heads, rows) if rows else "", *gains, *_excuses(scenario)])


def fill(page: Path, results: Entry) -> None:
    """Rewrite what stands between each `<!-- bench:NAME -->` and the next `<!-- /bench -->`."""

    if failed := [
        name
        for name, scenario in results["scenarios"].items()
        if any("failed" in entry for entry in scenario["contenders"].values())
    ]:
        raise SystemExit(f"A contender failed in {' '.join(failed)}. Run that again first.")

    def block(match: re.Match[str]) -> str:
        text = _BLOCKS[match[1]](results) or "Not measured."
        return f"<!-- bench:{match[1]} -->\n{text}\n<!-- /bench -->"

    pattern = r"<!-- bench:(\S+) -->.*?<!-- /bench -->"
    page.write_text(re.sub(pattern, block, page.read_text(), flags=re.DOTALL))


def plot(results: Entry, path: Path) -> None:
    """The two headline tables as bars, with the rounds' range as whiskers."""
    from matplotlib.figure import Figure

    cohorts = {"CT-512": _groups(results, *SWEPT), "varied scans": _groups(results, *VARIED)}
    rows = [max(len(scenarios), 1) for scenarios in cohorts.values()]
    figure = Figure((10, 1.4 + 0.42 * sum(rows)), layout="constrained")
    grid = figure.subplots(2, 2, sharex=True, sharey="row", height_ratios=rows)
    for panels, (cohort, scenarios) in zip(grid, cohorts.items(), strict=True):
        for axes, kind in zip(panels, KINDS, strict=True):
            _bars(axes, scenarios, kind)
            axes.set_title(f"{cohort}: fastest {kind} peer", fontsize=10)
        panels[0].set_yticks(range(len(scenarios)), [scenario["title"] for scenario in scenarios])
        panels[0].invert_yaxis()
    handles, labels = grid[0, 0].get_legend_handles_labels()
    legend = dict(zip(labels, handles, strict=True))
    figure.legend(legend.values(), legend, title="store", loc="outside right upper", frameon=False)
    figure.supxlabel(f"times as fast, on {results['machine']['cores']} cores", fontsize=10)
    figure.savefig(path, dpi=120)


def _bars(axes: Any, scenarios: list[Entry], kind: str) -> None:
    for name, shift, colour in (("lz4", -0.19, "#0072b2"), ("delta", 0.19, "#e69f00")):
        for row, scenario in enumerate(scenarios):
            ours, peer = _measured(scenario).get(name), fastest(scenario, kind)
            if ours and peer:
                found = ratios(ours, peer)
                middle, y = median(found), row + shift
                axes.barh(y, middle, 0.36, color=colour, label=name)
                axes.plot([min(found), max(found)], [y, y], color="0.2", linewidth=0.8)
                label = f" {middle:.{1 if middle >= 1 else 2}f}x"
                axes.annotate(label, (max(*found, 1), y), va="center", fontsize=9)
    axes.axvline(1, color="0.4", linewidth=0.8, linestyle="--")
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(x=0.12)


def _machine(results: Entry) -> str:
    host = results["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in host["versions"].items())
    steal = max((scenario["steal"] for scenario in results["scenarios"].values()), default=0)
    return (
        f"{host['cpu']}, {host['cores']} cores, {host['memory_gb']} GB, Linux, {versions}. "
        f"Other virtual machines took up to {steal:.0%} of a scenario's CPU time."
    )


def _headline(groups: tuple[str, ...], results: Entry) -> str:
    rows = []
    for scenario in _groups(results, *groups):
        entries, row = _measured(scenario), [scenario["title"]]
        for peer in (fastest(scenario, kind) for kind in KINDS):
            row += [_ratio(entries.get(name), peer) for name in ("lz4", "delta")]
        rows.append(row)
    heads = [f"{name} / {kind}" for kind in KINDS for name in ("lz4", "delta")]
    return _table(["", *heads], rows)


def _matrix(group: str) -> Callable[[Entry], str]:
    """A column for each scenario, and a row for each contender."""

    def block(results: Entry) -> str:
        scenarios = _groups(results, group)
        columns = [{e["title"]: e for e in _measured(scenario).values()} for scenario in scenarios]
        firsts = [next(iter(column.values()), None) for column in columns]
        rows = [
            [title, *(_cell(first, c.get(title)) for first, c in zip(firsts, columns, strict=True))]
            for title in dict.fromkeys(title for column in columns for title in column)
        ]
        return _table(["", *(scenario["title"] for scenario in scenarios)], rows)

    return block


def _listing(group: str) -> Callable[[Entry], str]:
    def block(results: Entry) -> str:
        rows = []
        for scenario in _groups(results, group):
            entries = list(_measured(scenario).values())
            for entry in entries:
                first = entry is entries[0]
                title, ratio = (scenario["title"], "") if first else ("", _ratio(entries[0], entry))
                rows.append([title, entry["title"], _value(entry), ratio, _notes(entry, group)])
        return _table(["", "", "median", "time / first row's", ""], rows)

    return block


def _costs(results: Entry) -> str:
    rows = []
    for scenario in _groups(results, *SWEPT):
        if ours := _measured(scenario).get("lz4"):
            cost = median(figures["batch_cpu_us"] for figures in ours["rounds"])
            memory = max(figures["worker_mb"] for figures in ours["rounds"])
            limit = float(f"{scenario['batch'] / cost * 1e6:.2g}")
            rows.append([scenario["title"], f"{memory:.0f}", f"{cost:.0f}", f"{limit:,.0f}"])
    return _table(["", "worker, MB", "µs a batch", "estimated limit, samples/s"], rows)


def _sizes(scenario: str, results: Entry) -> str:
    entries = _measured(results["scenarios"].get(scenario, {"contenders": {}}))
    names = {"lz4": "lz4", "delta": "delta", "blosc2": "Blosc2", "npy": "uncompressed"}
    sizes = [f"{names[n]} {entries[n]['disk_mb']:.0f} MB" for n in names if n in entries]
    return sizes and f"On disk: {', '.join(sizes)}."


def _against_baseline(results: Entry) -> str:
    rows = []
    for scenario in results["scenarios"].values():
        entries = _measured(scenario, baseline=True)
        gains = [_ratio(entries.get(name), entries.get(name + SUFFIX)) for name in ("lz4", "delta")]
        if any(gains):
            rows.append([scenario["title"], *gains])
    return _table(["", "lz4", "delta"], rows)


def _groups(results: Entry, *groups: str) -> list[Entry]:
    done = results["scenarios"]
    return [
        done[name]
        for group in groups
        for name, scenario in SCENARIOS.items()
        if scenario.group == group and name in done
    ]


def _measured(scenario: Entry, baseline: bool = False) -> dict[str, Entry]:
    return {
        name: entry
        for name, entry in scenario["contenders"].items()
        if "rounds" in entry and (baseline or not name.endswith(SUFFIX))
    }


def _excuses(scenario: Entry) -> list[str]:
    return [
        f"{entry['title']}: {outcome}: {entry[outcome]}"
        for entry in scenario["contenders"].values()
        for outcome in ("skipped", "failed")
        if outcome in entry
    ]


def _value(entry: Entry, spread: bool = False) -> str:
    for key, style, unit in (("rate", ",.0f", "/s"), ("seconds", ".3g", " s")):
        if key in entry["rounds"][0]:
            values = [figures[key] for figures in entry["rounds"]]
            extent = f" ({min(values):{style}}-{max(values):{style}})" if spread else ""
            return f"{median(values):{style}}{unit}{extent}"
    return ""


def _times(ratio: float) -> str:
    return f"{ratio:.2f}" if ratio < 2 else f"{ratio:.1f}"


def _ratio(ours: Entry | None, other: Entry | None) -> str:
    if not (ours and other and _value(ours)) or ours is other:
        return ""
    found = ratios(ours, other)
    return f"{_times(median(found))}x ({_times(min(found))}-{_times(max(found))})"


def _cell(first: Entry, entry: Entry | None) -> str:
    if not entry:
        return ""
    rate = _value(entry).removesuffix("/s")
    if entry["kind"] == "ours":
        return f"**{rate}**"
    return f"{rate} ({_times(median(ratios(first, entry)))}x)"


def _notes(entry: Entry, group: str | None = None) -> str:
    rounds = [
        {"disk_mb": entry["disk_mb"]} | figures if "disk_mb" in entry else figures
        for figures in entry["rounds"]
    ]
    return ", ".join(
        wording.format(median(figures[key] for figures in rounds))
        for key, (wording, shown_in) in _NOTES.items()
        if key in rounds[0] and group in (None, *shown_in.split())
    )


def _table(heads: list[str], rows: list[list[str]]) -> str:
    lines = [heads, ["---"] * len(heads), *rows] if rows else []
    return "\n".join(f"|{'|'.join(line)}|" for line in lines)


_BLOCKS: dict[str, Callable[[Entry], str]] = {
    "machine": _machine,
    "headline": partial(_headline, SWEPT),
    "varied": partial(_headline, VARIED),
    "baseline": _against_baseline,
    "costs": _costs,
    "sizes": partial(_sizes, "stored"),
    "varied-sizes": partial(_sizes, "varied-window"),
    **{group: _matrix(group) for group in (*SWEPT, *VARIED, "tasks")},
    **{
        group: _listing(group)
        for group in ("reading", "training", "growth", "conversion", "writing", "read-once")
    },
}

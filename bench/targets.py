"""Each target, worked out from the results. Every ratio is of medians within one scenario."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any

Results = dict[str, Any]  # By scenario.
Finding = tuple[float, str]  # A figure, and a note on it.
_RELATIONS = {"at least": operator.ge, "under": operator.lt, "at most": operator.le}


@dataclass(frozen=True)
class Target:
    """`find` raises a LookupError where a scenario or a contender was not run."""

    title: str
    find: Callable[[Results], Finding]
    relation: str | None = None  # None for a figure that is only reported.
    bound: float = 0
    unit: str = "x"


def middle(entry: dict[str, Any], figure: str = "rate") -> float:
    return median(one[figure] for one in entry["rounds"])


def _ratio(scenario: str, *rivals: str, figure: str = "rate") -> Callable[[Results], Finding]:
    """Ours over the best of `rivals`, which are contenders or kinds of them."""

    def find(results: Results) -> Finding:
        entries = results[scenario]["contenders"]
        ours = [one for name, one in entries.items() if name == _OURS.get(scenario, "asyncslice")]
        others = [one for name, one in entries.items() if name in rivals or one["kind"] in rivals]
        best = sorted(others, key=partial(middle, figure=figure))[-1]
        rate, rival = middle(ours[0], figure), middle(best, figure)
        return rate / rival, f"{rate:,.0f} against {rival:,.0f} slices/s ({best['title']})"

    return find


def _own(scenario: str, figure: str, scale: float = 1) -> Callable[[Results], Finding]:
    def find(results: Results) -> Finding:
        entry = results[scenario]["contenders"]["asyncslice"]
        worst = max(one[figure] for one in entry["rounds"])
        return scale * middle(entry, figure), f"worst round: {scale * worst:.3g}"

    return find


def _worker_memory(results: Results) -> Finding:
    entry = results["stored"]["contenders"]["asyncslice"]
    note = "the workers had loaded torch" if entry["worker_has_torch"] else "torch is not loaded"
    return entry["worker_private_mb"], note


def _change(figure: Callable[[Any], float], unit: str, results: Results) -> Finding:
    entries = results["large"]["contenders"]
    few, many = figure(entries["asyncslice"]), figure(entries["asyncslice-large"])
    return 100 * abs(many / few - 1), f"from {few:,.0f} to {many:,.0f} {unit}"


def speed_up(cell: dict[str, Any]) -> float:
    return median(cell["DataLoader"]["epoch_seconds"]) / median(cell["asyncslice"]["epoch_seconds"])


def _wrong_loads(results: Results) -> Finding:
    experiment = results["duplicates"]
    loads = [cell["asyncslice"]["loads"] for cell in experiment["cells"]]
    wrong = sum(count != experiment["patients"] for count in loads)
    return wrong, f"{min(loads)} to {max(loads)} loads in {len(loads)} set-ups"


def _four_workers(results: Results) -> Finding:
    cells = {(cell["workers"], cell["batch_size"]): cell for cell in results["duplicates"]["cells"]}
    return speed_up(cells[4, 1]), f"DataLoader loads {cells[4, 1]['DataLoader']['loads']} volumes"


def _worst_cell(results: Results) -> Finding:
    cell = min(results["duplicates"]["cells"], key=speed_up)
    return speed_up(cell), f"{cell['workers']} workers, batch {cell['batch_size']}"


_OURS = {"uncompressed": "asyncslice-none", "nifti": "asyncslice-nifti"}
_ANY = ("compressed", "uncompressed")
_BEST = "best peer on compressed data"
TARGETS = [
    Target(f"Stored dtypes: {_BEST}", _ratio("stored", "compressed"), "at least", 2.5),
    Target("Stored dtypes: zarr-python", _ratio("stored", "zarr"), "at least", 15),
    Target(
        "Stored dtypes: zarr-python, same store", _ratio("stored", "zarr-store"), "at least", 10
    ),
    Target("Stored dtypes: the limit", _ratio("stored", "limit"), "at least", 0.8),
    Target("Stored dtypes: best peer on uncompressed data", _ratio("stored", "uncompressed")),
    Target(f"Window: {_BEST}", _ratio("window", "compressed"), "at least", 2.5),
    Target(f"Small slices: {_BEST}", _ratio("small", "compressed"), "at least", 3),
    Target("No compression: memory map", _ratio("uncompressed", "npy"), "at least", 2),
    Target("No compression: single-copy threads", _ratio("uncompressed", "copy")),
    Target("Cold: memory map", _ratio("cold", "npy"), "at least", 1.5),
    Target("Cold, start-up included: memory map", _ratio("cold", "npy", figure="rate_with_start")),
    Target(f"Cold: {_BEST}", _ratio("cold", "compressed")),
    Target("Transform, shuffled: best DataLoader", _ratio("transform", *_ANY), "at least", 1.2),
    Target(f"Transform, shuffled: {_BEST}", _ratio("transform", "compressed")),
    Target(
        "Transform, unshuffled: best DataLoader",
        _ratio("transform-unshuffled", *_ANY),
        "at least",
        1.2,
    ),
    Target(f"Transform, unshuffled: {_BEST}", _ratio("transform-unshuffled", "compressed")),
    Target("20 ms step: time spent waiting", _own("step", "waiting", 100), "under", 2, "%"),
    Target("First batch", _own("stored", "first_batch"), "under", 1, " s"),
    Target(
        "Later epochs' first batch", _own("stored", "later_first_batch", 1e3), "under", 50, " ms"
    ),
    Target("A worker's private memory", _worker_memory, "under", 80, " MB"),
    Target(
        "More patients: change in rate", partial(_change, middle, "slices/s"), "at most", 15, "%"
    ),
    Target(
        "More patients: change in the loader's memory",
        partial(_change, operator.itemgetter("loader_pss_mb"), "MB"),
        "at most",
        10,
        "%",
    ),
    Target("Duplicate reads: set-ups without one load a patient", _wrong_loads, "at most", 0, ""),
    Target("Duplicate reads: DataLoader, 4 workers, batch 1", _four_workers, "at least", 2.5),
    Target("Duplicate reads: worst set-up (5% for noise)", _worst_cell, "at least", 0.95),
    Target(
        "from_nifti: one cached volume per worker", _ratio("nifti", "last-volume"), "at least", 2
    ),
]


def evaluate(results: Results) -> list[dict[str, Any]]:
    rows = []
    for target in TARGETS:
        goal = f"{target.relation} {target.bound:g}{target.unit}" if target.relation else ""
        row = {"title": target.title, "target": goal, "unit": target.unit}
        try:
            value, note = target.find(results)
        except LookupError:
            rows.append(row | {"value": None, "verdict": "not measured", "note": ""})
            continue
        verdict = ""
        if target.relation:
            verdict = "met" if _RELATIONS[target.relation](value, target.bound) else "missed"
        rows.append(row | {"value": value, "verdict": verdict, "note": note})
    return rows

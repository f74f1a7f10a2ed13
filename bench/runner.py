"""One scenario: search each peer's settings, check its values, then take turns."""

import hashlib
import json
import math
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from bench import equality, machine, measure
from bench.contenders import CONTENDERS, CORES
from bench.job import Cohort, Job, calibrated_transform
from bench.measure import Durations
from bench.scenarios import Scenario
from bench.trial import run_trial


@dataclass(frozen=True)
class Effort:
    rounds: int
    seconds: float  # The least that a round times.
    search_again: bool
    memory: bool


def run_scenario(scenario: Scenario, cohorts: dict[str, Cohort], effort: Effort) -> dict[str, Any]:
    work = scenario.workload
    transform = calibrated_transform(work.transform_seconds) if work.transform_seconds else None
    jobs, entries = {}, {}
    for name in scenario.contenders:
        contender = CONTENDERS[name]
        job = Job(cohorts[contender.cohort or scenario.cohort], work, transform=transform)
        search = _remembered_search(name, job, effort)
        job = jobs[name] = replace(job, settings=search["best"])
        files = job.cohort.files(job.settings["format"])
        entries[name] = {
            "title": contender.title,
            "kind": contender.kind,
            "cohort": _describe(job.cohort),
            "settings": job.settings,
            "search": search["tried"],
            "slices_checked": equality.check(name, job),
            "disk_mb": sum(path.stat().st_size for path in files) / 1e6,
            "rounds": [],
        }
    names = list(jobs)
    for number in range(effort.rounds):
        first = number % len(names)  # Nobody always goes first.
        for name in names[first:] + names[:first]:
            task = partial(measure.timing, _durations(name, effort.seconds))
            entries[name]["rounds"].append(result := run_trial(name, jobs[name], task))
            print(f"  round {number + 1}  {name:18}{result['rate']:9,.0f} slices/s", flush=True)
    for name, job in jobs.items():
        if effort.memory:
            task = partial(measure.exercise, Durations(0, effort.seconds / 2, 3 * effort.seconds))
            entries[name] |= run_trial(name, job, task, watch_memory=True)
        if scenario.counts_loads:
            quiet = max(one["first_batch"] for one in entries[name]["rounds"])
            entries[name] |= run_trial(name, job, partial(measure.loads_per_epoch, quiet))
    workload = asdict(work) | {"transform_steps": transform.args[0] if transform else 0}
    return {"title": scenario.title, "workload": workload, "contenders": entries}


def _durations(name: str, seconds: float, patience: float = 3) -> Durations:
    contender = CONTENDERS[name]
    most = math.inf if contender.bursts else patience * seconds
    return Durations(max(seconds / 2, contender.warm_up), seconds, most)


def _remembered_search(name: str, job: Job, effort: Effort) -> dict[str, Any]:
    """A search holds for as long as the machine, the versions, the work and the choices do."""
    choices = dict(CONTENDERS[name].choices)
    if job.workload.cold and "workers" in choices:  # Workers that wait for the disk use no core.
        choices["workers"] += (4 * CORES,)
    key = repr((machine.describe(), job.workload, choices, effort.seconds))
    digest = hashlib.sha256(key.encode()).hexdigest()[:12]
    path = job.cohort.folder / "searches" / f"{name}-{digest}.json"
    if effort.search_again or not path.exists():
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(_search(name, job, choices, effort.seconds)))
    return json.loads(path.read_text())


def _search(name: str, job: Job, choices: dict[str, Any], seconds: float) -> dict[str, Any]:
    """Vary one setting at a time, and keep whatever is quicker."""
    best = {setting: values[0] for setting, values in choices.items()}
    changes = [{setting: value} for setting, values in choices.items() for value in values]
    # A cold cache grows warmer as the epoch goes on, so those trials are not cut short.
    durations = _durations(name, seconds) if job.workload.cold else _durations(name, seconds / 2, 2)
    tried: list[dict[str, Any]] = []

    def sweep(changes: list[dict[str, Any]]) -> None:
        for change in changes:
            settings = best | change
            if all(one["settings"] != settings for one in tried):
                task = partial(measure.timing, durations)
                rate = run_trial(name, replace(job, settings=settings), task)["rate"]
                print(f"  search   {name:18}{rate:9,.0f} slices/s  {settings}", flush=True)
                tried.append({"settings": settings, "rate": rate})
                best.update(max(tried, key=lambda one: one["rate"])["settings"])

    if len(changes) > len(choices):
        sweep(changes)
    if "workers" in choices:  # Threads pay without workers and not with them, so each can mislead.
        workers = best["workers"]
        sweep([{"workers": 0}, {"workers": CORES}])
        if best["workers"] != workers:
            sweep(changes)
    return {"best": best, "tried": tried}


def _describe(cohort: Cohort) -> str:
    dtypes = ", ".join(f"{name} {dtype}" for name, dtype in cohort.dtypes.items())
    return (
        f"{cohort.name}: {len(cohort.depths)} patients, {sum(cohort.depths.values()):,} slices of "
        f"{cohort.shape[0]} x {cohort.shape[1]}, {dtypes}"
    )

"""Runs a scenario: tunes each peer, then lets the contenders take turns."""

import gc
import json
import multiprocessing
import os
import signal
import statistics
import traceback
import warnings
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from importlib import import_module
from importlib.util import find_spec
from itertools import product
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from bench import baseline, copies
from bench.check import Mismatch
from bench.cohorts import VARIED, has_varied, open_cohort
from bench.job import CORES, Contender, Figures, Job, Scenario, Skip
from bench.measure import warm

_PATIENCE_SECONDS = 300
_context = multiprocessing.get_context("forkserver")


class Failure(Exception):
    """A contender raised, died, hung or failed its check."""


def preload(contenders: Iterable[Contender]) -> None:
    """Trials fork from a server that has imported the slow modules, so each is imported once."""
    slow = ("monai", "torchio", "albumentations", "batchgeneratorsv2", "grain", "blosc2", "zarr")
    needs = {name for entrant in contenders for name in entrant.needs if name.split(".")[0] in slow}
    _context.set_forkserver_preload(["torch", "bench.scenarios", *sorted(needs)])


class Trial:
    """A contender in a process group of its own, which is stopped between its rounds.

    So it takes no CPU time from the others, and loads nothing ahead while they are timed.
    """

    def __init__(self, scenario: Scenario, contender: Contender, job: Job) -> None:
        self.arguments, self.process = (scenario.measure, contender, job), None
        self.checkout, self.data = contender.checkout, job.cohort.folder.parent

    def round(self) -> Figures:
        if not self.process:
            self.pipe, theirs = _context.Pipe()
            if self.checkout:
                self.process = baseline.start(
                    self.checkout, self.data, _serve, theirs, *self.arguments
                )
            else:
                self.process = _context.Process(target=_serve, args=(theirs, *self.arguments))
                self.process.start()
            theirs.close()
        self._signal(signal.SIGCONT)
        try:
            self.pipe.send(True)
            if not self.pipe.poll(_PATIENCE_SECONDS):
                raise Failure(f"A round took over {_PATIENCE_SECONDS} seconds.")
            answer = self.pipe.recv()
        except (EOFError, ConnectionError):
            raise Failure("Its process died.") from None
        if isinstance(answer, Exception):
            raise answer
        if answer is None:  # Its measure gives one round to a process.
            self.close()
            return self.round()
        self._signal(signal.SIGSTOP)
        return answer

    def close(self) -> None:
        if self.process:
            with self.pipe, suppress(ConnectionError):
                self.pipe.send(False)
            self._signal(signal.SIGCONT)
            self.process.join(3)
            self._signal(signal.SIGTERM)  # Resource trackers outlast this, and clean up.
            self.process.kill()
            self.process.join()
            self.process = None

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)


def _serve(pipe: Connection, measure: Any, contender: Contender, job: Job) -> None:
    os.setpgid(0, 0)
    for module in ("torch", "bench.ours"):  # The baseline does not come from the server.
        import_module(module)
    gc.freeze()  # Or the collector would walk the server's modules, and copy their pages.
    multiprocessing.set_start_method("fork", force=True)  # DataLoader's quickest.
    warnings.filterwarnings("ignore", module="torch|monai|grain")
    try:
        for module in contender.needs:
            import_module(module)
        rounds = measure(contender, job)
        while pipe.recv():
            pipe.send(next(rounds, None))
    except Skip as reason:
        pipe.send(reason)
    except Mismatch as error:
        pipe.send(Failure(f"It fails the check. {error}"))
    except Exception:
        pipe.send(Failure(traceback.format_exc()))


def speed(figures: Figures) -> float:
    return figures["rate"] if "rate" in figures else 1 / figures["seconds"]


@dataclass(frozen=True)
class Runner:
    data: Path
    rounds: int
    seconds: float

    def run(self, scenario: Scenario) -> dict[str, Any]:
        """Each contender's settings and rounds, or why it has none."""
        entries, jobs = {}, {}
        for name, contender in scenario.contenders.items():
            entry = entries[name] = {"title": contender.title, "kind": contender.kind}
            try:
                job = jobs[name] = self.tuned(scenario, contender)
            except (Skip, Failure) as error:
                entry |= _excuse(error)
                continue
            entry["settings"] = job.settings
            if "form" in job.settings:
                files = job.cohort.files(job.settings["form"])
                entry["disk_mb"] = sum(path.stat().st_size for path in files) / 1e6
        trials = [(scenario.contenders[name], job) for name, job in jobs.items()]
        rounds = min(self.rounds, scenario.rounds or self.rounds)
        for name, outcome in zip(jobs, _take_turns(scenario, trials, rounds), strict=True):
            if isinstance(outcome, Failure) and scenario.contenders[name].checkout:
                outcome = Skip(str(outcome).splitlines()[-1])  # It may lack what the work needs.
            entries[name] |= _excuse(outcome) if isinstance(outcome, Exception) else outcome
        return {"title": scenario.title, "batch": scenario.work.batch, "contenders": entries}

    def candidates(self, scenario: Scenario, contender: Contender) -> list[Job]:
        """A job for each combination of settings, with its copy of the cohort written."""
        if missing := [name for name in contender.needs if not _is_installed(name)]:
            raise Skip(f"{missing[0]} is not installed")
        if scenario.work.cohort == VARIED and not has_varied(self.data):
            raise Skip("no scans were given with --varied")
        jobs = []
        for values in product(*contender.choices.values()):
            settings = dict(zip(contender.choices, values, strict=True))
            cohort = open_cohort(self.data, settings.get("cohort", scenario.work.cohort))
            if "form" in settings and contender.checkout:
                cohort = baseline.prepared(contender.checkout, cohort, settings["form"])
            elif "form" in settings:
                copies.prepare(cohort, settings["form"])
            jobs.append(Job(scenario.work, cohort, settings, self.seconds * scenario.length))
        return jobs

    def tuned(self, scenario: Scenario, contender: Contender) -> Job:
        """The quickest candidate. Its speed is remembered until the work or the choices change."""
        jobs, path = self.candidates(scenario, contender), self.data / "tuning.json"
        if len(jobs) == 1:
            return jobs[0]
        known = json.loads(path.read_text()) if path.exists() else {}
        key = repr((contender.title, scenario.work, contender.choices, CORES))
        if key not in known:
            trials = [(contender, replace(job, seconds=job.seconds / 3)) for job in jobs]
            outcomes = _take_turns(scenario, trials, min(self.rounds, 3))
            for outcome in outcomes:
                if isinstance(outcome, Exception):
                    raise outcome
            known[key] = [statistics.median(map(speed, outcome["rounds"])) for outcome in outcomes]
            path.write_text(json.dumps(known, indent=1))
            for job, rate in zip(jobs, known[key], strict=True):
                print(f"Tuning {contender.title}: {rate:,.0f} with {job.settings}", flush=True)
        return jobs[known[key].index(max(known[key]))]


def _take_turns(scenario: Scenario, entrants: list[tuple[Contender, Job]], rounds: int) -> list:
    """For each entrant its rounds, or the exception that ended them."""
    outcomes: list[Any] = [{"rounds": []} for _ in entrants]
    trials = [Trial(scenario, *entrant) for entrant in entrants]
    for cohort, form in {(job.cohort, job.settings.get("form")) for _, job in entrants}:
        if form and not scenario.work.cold:
            warm(cohort.files(form))
    with ExitStack() as stack:
        for trial in trials:
            stack.callback(trial.close)
        for number in range(rounds):
            for index in range(len(trials))[:: -1 if number % 2 else 1]:  # So a drift favours none.
                if not isinstance(outcomes[index], Exception):
                    try:
                        outcomes[index]["rounds"].append(trials[index].round())
                    except (Skip, Failure) as error:
                        outcomes[index] = error
                    if isinstance(outcomes[index], Exception) or scenario.work.cold:
                        trials[index].close()  # Pages that it maps could not be evicted.
    return outcomes


def _is_installed(module: str) -> bool:
    """Whether a module's package is there, without importing it. NVIDIA's share one namespace."""
    package = module if module.startswith("nvidia.") else module.partition(".")[0]
    try:
        return bool(find_spec(package))
    except ModuleNotFoundError:
        return False


def _excuse(error: Exception) -> dict[str, str]:
    return {"skipped" if isinstance(error, Skip) else "failed": str(error)}

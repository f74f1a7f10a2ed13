"""Time asyncslice and its peers on a cohort. See bench/README.md."""

import argparse
import json
import shlex
import sys
import time
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from asyncslice import AsyncSliceError
from bench import formats, machine, plots, report, targets
from bench.contenders import CONTENDERS
from bench.duplicates import run_duplicates
from bench.runner import Effort, run_scenario
from bench.scenarios import SCENARIOS, Scenario


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    add, scenarios = parser.add_argument, [*SCENARIOS, "duplicates"]
    peers = sorted({name for one in SCENARIOS.values() for name in one.contenders})
    add("cohort", type=Path, help="NIfTI files in any layout that the converter detects")
    add("--work", type=Path, required=True, help="keeps prepared formats and searched settings")
    add("--out", type=Path, required=True, help="gets results.json, results.md and the plots")
    add("--small", type=Path, help="a cohort of small slices, for the scenario `small`")
    add("--large", type=Path, help="a cohort of many patients, for the scenario `large`")
    add("--scenarios", nargs="+", choices=scenarios, metavar="NAME", help=", ".join(scenarios))
    add(
        "--peers",
        nargs="*",
        choices=peers,
        metavar="NAME",
        help="who runs beside asyncslice: "
        + ", ".join(name for name in peers if "asyncslice" not in name),
    )
    add("--rounds", type=int, default=3, help="default: 3")
    add("--seconds", type=float, default=1, help="the least that a round times; default: 1")
    add("--search-again", action="store_true", help="forget the settings found before")
    add("--no-memory", action="store_true", help="leave out the pass that samples memory")
    add("--prepare-only", action="store_true", help="write the formats, and stop")
    options = parser.parse_args()
    if options.rounds < 1 or options.seconds <= 0:
        parser.error("--rounds and --seconds must be positive.")
    if options.work.resolve().is_relative_to(Path(__file__).resolve().parents[1]):
        parser.error("--work will hold gigabytes. Choose a folder outside the repository.")
    absent = [name for name in ("small", "large") if getattr(options, name) is None]
    for name in set(absent) & set(options.scenarios or ()):
        parser.error(f"The scenario {name} needs a cohort: add --{name} COHORT.")
    options.scenarios = options.scenarios or [name for name in scenarios if name not in absent]
    return options


def choose(scenario: Scenario, peers: list[str] | None) -> Scenario:
    """The scenario with only the wanted peers, all of which must be installed."""
    names = [
        name
        for name in scenario.contenders
        if peers is None or name in peers or CONTENDERS[name].kind == "asyncslice"
    ]
    for name in names:
        for module in CONTENDERS[name].imports:
            if not find_spec(module.partition(".")[0]):
                raise SystemExit(
                    f"{name} needs {module}. Install bench/requirements.txt, or choose --peers."
                )
    return replace(scenario, contenders=tuple(names))


def load(out: Path) -> dict[str, Any]:
    """The results so far, which a run adds to."""
    path, host = out / "results.json", machine.describe()
    results = json.loads(path.read_text()) if path.exists() else {"machine": host, "scenarios": {}}
    if results["machine"] != host:
        raise SystemExit(f"{path} is from other hardware or versions. Choose another --out.")
    return results


def save(results: dict[str, Any], out: Path, name: str, outcome: dict[str, Any]) -> None:
    results["scenarios"][name] = outcome
    results["targets"] = targets.evaluate(results["scenarios"])
    out.mkdir(parents=True, exist_ok=True)
    (out / "results.json").write_text(json.dumps(results, indent=1))
    (out / "results.md").write_text(report.markdown(results))
    if name in ("stored", "duplicates") and find_spec("matplotlib"):
        plots.draw(results, out)
    if found := [row for row in targets.evaluate({name: outcome}) if row["value"] is not None]:
        print(report.targets_table(found), flush=True)


def main() -> None:
    options = parse()
    results = load(options.out)
    chosen = {
        name: choose(SCENARIOS[name], options.peers)
        for name in options.scenarios
        if name in SCENARIOS
    }
    sources = {"main": options.cohort, "small": options.small, "large": options.large}
    cohorts = {}
    for scenario in chosen.values():
        for contender in map(CONTENDERS.get, scenario.contenders):
            role = contender.cohort or scenario.cohort
            if role not in cohorts:
                cohorts[role] = formats.open_cohort(sources[role], options.work)
            for form in contender.choices["format"]:
                formats.prepare(cohorts[role], form)
    effort = Effort(options.rounds, options.seconds, options.search_again, not options.no_memory)
    for name in [] if options.prepare_only else options.scenarios:
        print(f"\n{name}", flush=True)
        started = time.monotonic()
        if name == "duplicates":
            outcome = run_duplicates(options.rounds)
        else:
            outcome = run_scenario(chosen[name], cohorts, effort)
        outcome["command"] = shlex.join(["python", "-m", "bench", *sys.argv[1:]])
        outcome |= {"date": time.strftime("%Y-%m-%d %H:%M"), "took": time.monotonic() - started}
        save(results, options.out, name, outcome)


if __name__ == "__main__":
    try:
        main()
    except AsyncSliceError as error:
        raise SystemExit(str(error)) from None

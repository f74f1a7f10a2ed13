"""Time asyncslice beside its peers. See bench/README.md."""

import argparse
import json
import platform
import signal
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from asyncslice.read import kernel_name
from bench import baseline, cohorts, copies, report, runner
from bench.job import CORES, Scenario, Skip
from bench.scenarios import SCENARIOS

_LIBRARIES = (
    "torch numpy blosc2 zarr zarrs tensorstore spdl grain opencv-python-headless albumentations "
    "batchgeneratorsv2 monai torchio medrs nvidia-dali-cuda120 simpleitk"
)


def parse(arguments: list[str] | None) -> argparse.Namespace:
    groups: dict[str, list[str]] = {}
    for name, scenario in SCENARIOS.items():
        groups.setdefault(scenario.group, []).append(name)
    listing = "\n".join(f"  {group}: {' '.join(names)}" for group, names in groups.items())
    parser = argparse.ArgumentParser(
        "python -m bench",
        description=__doc__,
        epilog=f"groups and their scenarios:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, data = parser.add_argument, Path(tempfile.gettempdir()) / "bench-data"
    add("scenarios", nargs="*", metavar="SCENARIO", help="scenarios or groups; by default all")
    add("--scan", nargs=2, type=Path, metavar=("CT", "LABELS"), help="NIfTI files; needed once")
    add("--varied", nargs="+", type=Path, metavar="IMAGE LABELS", help="real scans; needed once")
    add("--data", type=Path, default=data, help="keeps cohorts and tuning; default: %(default)s")
    add("--results", type=Path, help="the JSON file to add to; default: DATA/results.json")
    add("--only", nargs="+", metavar="NAME", help="run just these contenders, such as lz4 npy")
    add("--baseline", type=Path, metavar="CHECKOUT", help="also time that build of asyncslice")
    add("--rounds", type=int, default=9, help="default: %(default)s")
    add("--seconds", type=float, default=1, help="the length of a round; default: %(default)s")
    add("--rebuild", action="store_true", help="convert asyncslice's stores again")
    add("--retune", action="store_true", help="forget which settings were the quickest")
    add("--prepare", action="store_true", help="write the cohorts, and measure nothing")
    add("--report", type=Path, metavar="PAGE", help="only fill this page's tables, and its plot")
    options = parser.parse_args(arguments)
    if options.rounds < 1 or options.seconds <= 0:
        parser.error("--rounds and --seconds must be positive.")
    if len(options.varied or ()) % 2:
        parser.error("--varied takes each image followed by its label map.")
    asked = options.scenarios or list(groups)
    contenders = {name for scenario in SCENARIOS.values() for name in scenario.contenders}
    unknown = (set(asked) - SCENARIOS.keys() - groups.keys()) | (
        set(options.only or ()) - contenders
    )
    if unknown:
        parser.error(f"Nothing is called {min(unknown)}. See --help and bench/scenarios.py.")
    options.scenarios = [
        n for n, scenario in SCENARIOS.items() if n in asked or scenario.group in asked
    ]
    if options.baseline and not any(options.baseline.glob("asyncslice/read/_kernel*.so")):
        parser.error(f"{options.baseline} has no built kernel. Run `make lint` there first.")
    options.data = options.data.resolve()
    options.results = options.results or options.data / "results.json"
    if options.report and not options.results.exists():
        parser.error(f"{options.results} does not exist. Run some scenarios first.")
    if not (options.scan or options.report or (options.data / "spacing.json").exists()):
        parser.error(f"{options.data} has no scan yet. Add --scan CT LABELS.")
    return options


def machine() -> dict[str, Any]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    versions = {"read path": kernel_name(), "Python": platform.python_version()}
    for library in _LIBRARIES.split():
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return {
        "cpu": models[0] if models else platform.machine(),
        "cores": CORES,
        "memory_gb": round(psutil.virtual_memory().total / 1e9),
        "versions": versions,
    }


def narrowed(scenario: Scenario, only: list[str] | None) -> Scenario:
    kept = {
        name: contender
        for name, contender in scenario.contenders.items()
        if not only or name in only
    }
    return replace(scenario, contenders=kept)


def main(arguments: list[str] | None = None) -> None:
    options = parse(arguments)
    results = {"machine": machine(), "scenarios": {}}
    earlier = json.loads(options.results.read_text()) if options.results.exists() else results
    if options.report:
        report.fill(options.report, earlier)
        (options.report.parent / "images").mkdir(exist_ok=True)
        report.plot(earlier, options.report.parent / "images" / "headline.png")
        return
    if earlier["machine"] != results["machine"]:
        raise SystemExit(f"{options.results} is from other hardware or versions. Use --results.")
    results = earlier
    if options.scan:
        cohorts.keep_scan(options.data, *options.scan)
    if files := options.varied:
        cohorts.keep_varied(options.data, list(zip(files[::2], files[1::2], strict=True)))
    if options.rebuild:
        copies.forget_stores(options.data)
    if options.retune:
        (options.data / "tuning.json").unlink(missing_ok=True)

    chosen = {name: narrowed(SCENARIOS[name], options.only) for name in options.scenarios}
    if options.baseline:
        checkout = options.baseline.resolve()
        chosen = {name: baseline.with_baseline(chosen[name], checkout) for name in chosen}
    entrants = [
        (scenario, each) for scenario in chosen.values() for each in scenario.contenders.values()
    ]
    bench = runner.Runner(options.data, options.rounds, options.seconds)
    for entrant in entrants:  # All writing comes first, so that none disturbs a measurement.
        with suppress(Skip):
            bench.candidates(*entrant)
    runner.preload(contender for _, contender in entrants)
    failed = []
    for name, scenario in chosen.items():
        if options.prepare or not scenario.contenders:
            continue
        started, stolen = time.monotonic(), psutil.cpu_times().steal
        outcome = results["scenarios"][name] = bench.run(scenario)
        outcome |= {"date": time.strftime("%Y-%m-%d %H:%M"), "seconds": options.seconds}
        took = time.monotonic() - started
        outcome["steal"] = (psutil.cpu_times().steal - stolen) / took / psutil.cpu_count()
        options.results.write_text(json.dumps(results, indent=1))
        heading = f"{name}: {scenario.title} ({took:.0f} s, {outcome['steal']:.0%} steal time)"
        print(f"\n{heading}\n{report.details(outcome)}", flush=True)
        failed += [name for entry in outcome["contenders"].values() if "failed" in entry][:1]
    if failed:
        raise SystemExit(f"A contender failed in: {' '.join(failed)}")


if __name__ == "__main__":
    # Dying at once would leave the contenders that wait their turn stopped for ever.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    main()

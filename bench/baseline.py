"""Another build of asyncslice as a contender, with stores that it has converted itself."""

import multiprocessing
import sys
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from bench import copies
from bench.cohorts import STORES, Cohort
from bench.job import Scenario, Skip

SUFFIX = "@baseline"


def with_baseline(scenario: Scenario, checkout: Path) -> Scenario:
    """Follow each of asyncslice's contenders with its like from the other build."""
    contenders = {}
    for name, contender in scenario.contenders.items():
        contenders[name] = contender
        if contender.kind == "ours":
            title = f"{contender.title}, baseline"
            contenders[name + SUFFIX] = replace(contender, title=title, checkout=checkout)
    return replace(scenario, contenders=contenders)


def start(checkout: Path, data: Path, target: Callable[..., Any], *arguments: Any) -> BaseProcess:
    """Start a process that imports this benchmark, but the checkout's asyncslice."""
    packages = data / f"packages@{checkout.name}"
    if not packages.exists():
        packages.mkdir()
        (packages / "asyncslice").symlink_to(checkout / "asyncslice")
    if (packages / "asyncslice").resolve() != (checkout / "asyncslice").resolve():
        raise SystemExit(f"{data} has the stores of another {checkout.name}. Rename the checkout.")
    process = multiprocessing.get_context("spawn").Process(target=target, args=arguments)
    sys.path.insert(0, str(packages))  # A spawned process takes its parent's path.
    try:
        process.start()
    finally:
        del sys.path[0]
    return process


def prepared(checkout: Path, cohort: Cohort, form: str) -> Cohort:
    """Write a copy of a cohort for the other build, and return the cohort that holds it."""
    if form not in (*STORES, "catalog"):
        copies.prepare(cohort, form)
        return cohort
    cohort = replace(cohort, folder=Path(f"{cohort.folder}@{checkout.name}"))
    if not copies.is_prepared(cohort, form):
        start(checkout, cohort.folder.parent, copies.prepare, cohort, form).join()
    if not copies.is_prepared(cohort, form):
        raise Skip(f"{checkout} cannot write {form}")
    return cohort

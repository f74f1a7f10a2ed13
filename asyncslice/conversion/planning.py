"""Deciding which patients to convert, from headers and receipts alone."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from asyncslice.alignment import CaseInfo, inspect_case
from asyncslice.conversion.fingerprint import fingerprint
from asyncslice.conversion.options import Options
from asyncslice.discovery import Case, Cohort
from asyncslice.errors import ConversionError
from asyncslice.store.naming import folder_names
from asyncslice.store.receipt import has_all_files, read_receipt
from asyncslice.store.records import PatientRecord


@dataclass(frozen=True)
class Job:
    """All that a worker needs to convert one patient."""

    case: Case
    info: CaseInfo
    options: Options
    folder: str
    sources: dict[str, Any]


@dataclass
class Plan:
    """Each patient of the source is in one of `jobs`, `unchanged` and `failures`.

    Attributes:
        recognised: Whether the store holds any patient that came from these very files.
    """

    jobs: list[Job] = field(default_factory=list)
    unchanged: list[PatientRecord] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)
    recognised: bool = False


def make_plan(cohort: Cohort, options: Options, store: Path, overwrite: bool) -> Plan:
    """Keep the patients that are in the store as asked, and check the headers of the others."""
    plan = Plan(failures=dict(cohort.failures))
    folders = folder_names([*(case.id for case in cohort.cases), *cohort.failures])
    for case in cohort.cases:
        # Taken before any reading, so that a file that changes meanwhile is converted again.
        sources = fingerprint(case, cohort.root)
        receipt = None if overwrite else read_receipt(store / folders[case.id])
        if receipt and (receipt.record.id, receipt.record.sources) == (case.id, sources):
            plan.recognised = True
            if receipt.options == options.per_patient() and has_all_files(store, receipt.record):
                plan.unchanged.append(receipt.record)
                continue
        try:
            info = inspect_case(case, options.reading())
        except ConversionError as error:
            plan.failures[case.id] = str(error)
        else:
            plan.jobs.append(Job(case, info, options, folders[case.id], sources))
    for name in cohort.fields:
        _require_equal_channels(plan, name)
    return plan


def _require_equal_channels(plan: Plan, name: str) -> None:
    """Fail the patients whose field has other channels than the store's, or than most others'."""
    counts = Counter(len(record.fields[name].statistics) for record in plan.unchanged)
    counts = counts or Counter(job.info.fields[name].channels for job in plan.jobs)
    usual = max(counts, key=counts.__getitem__, default=0)
    for job in plan.jobs:
        if (channels := job.info.fields[name].channels) != usual:
            plan.failures[job.case.id] = (
                f"{job.case.fields[name].files[0]} gives {name!r} {channels} channels, but other "
                f"patients have {usual}. A batch needs equal channels: convert such scans to a "
                "store of their own."
            )
    plan.jobs = [job for job in plan.jobs if job.case.id not in plan.failures]

"""Deciding which patients to convert, from headers and receipts alone."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from asyncslice.alignment import CaseInfo, inspect_case
from asyncslice.conversion.counting import may_be_one_hot
from asyncslice.conversion.fingerprint import fingerprint
from asyncslice.conversion.options import Options
from asyncslice.discovery import Case, Cohort
from asyncslice.errors import ConversionError
from asyncslice.store.catalog import StoreSettings
from asyncslice.store.naming import folder_names
from asyncslice.store.receipt import has_all_files, read_receipt
from asyncslice.store.records import PatientRecord


@dataclass(frozen=True)
class Job:
    """A patient to convert."""

    case: Case
    info: CaseInfo
    options: Options
    folder: str
    sources: dict[str, Any]


@dataclass
class Plan:
    """Each patient of the source is in one of `jobs`, `unchanged` and `failures`.

    Attributes:
        channels: How many each field has.
        warnings: By patient to convert, and by kind of doubt, a message.
        recognised: Whether the store holds any patient that came from these very files.
    """

    jobs: list[Job] = field(default_factory=list)
    unchanged: list[PatientRecord] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)
    channels: dict[str, int] = field(default_factory=dict)
    warnings: dict[str, dict[str, str]] = field(default_factory=dict)
    recognised: bool = False


def make_plan(cohort: Cohort, options: Options, store: Path, known: StoreSettings | None) -> Plan:
    """Keep the patients that are in the store as asked, and check the headers of the others.

    Args:
        known: The store's settings, or None if none of its patients is to be kept.
    """
    plan = Plan(failures=dict(cohort.failures))
    folders = folder_names([*(case.id for case in cohort.cases), *cohort.failures])
    for case in cohort.cases:
        # Taken before any reading, so that a file that changes meanwhile is converted again.
        sources = fingerprint(case, cohort.root)
        receipt = read_receipt(store / folders[case.id]) if known else None
        if known and receipt and (receipt.record.id, receipt.record.sources) == (case.id, sources):
            plan.recognised = True
            if (
                options.keeps(receipt.options)
                and _is_current(receipt.record, cohort, known)
                and has_all_files(store, receipt.record)
            ):
                plan.unchanged.append(receipt.record)
                continue
        try:
            info = inspect_case(case, options.reading())
        except ConversionError as error:
            plan.failures[case.id] = str(error)
        else:
            plan.jobs.append(Job(case, info, options, folders[case.id], sources))
            plan.warnings[case.id] = info.warnings | (
                _lost_maps(receipt.record, case) if receipt else {}
            )
    for name in cohort.fields:
        _require_equal_channels(plan, name)
    return plan


def _is_current(record: PatientRecord, cohort: Cohort, known: StoreSettings) -> bool:
    """Whether a record from unchanged files has all that the store needs of it."""
    if record.fields.keys() != {*cohort.fields}:
        return False
    for name, label in record.labels.items():
        if record.annotated.get(name) == ():
            if label.present != (known.ignore_values.get(name),):
                return False
        elif may_be_one_hot(label, len(record.fields[name].statistics)) and not label.channels:
            return False
    return True


def _lost_maps(record: PatientRecord, case: Case) -> dict[str, str]:
    return {
        f"lost {name}": f"Its {name!r} has gone from the source, so it counts as unlabelled."
        for name in record.labels
        if name not in case.fields and record.annotated.get(name) != ()
    }


def _require_equal_channels(plan: Plan, name: str) -> None:
    """Fail the patients whose field has other channels than the store's, or than most others'."""
    jobs = [job for job in plan.jobs if name in job.case.fields]
    kept = (record for record in plan.unchanged if name in record.sources)
    counts = Counter(len(record.fields[name].statistics) for record in kept)
    counts = counts or Counter(job.info.fields[name].channels for job in jobs)
    if not counts:
        return
    usual = plan.channels[name] = max(counts, key=counts.__getitem__)
    for job in jobs:
        if (channels := job.info.fields[name].channels) != usual:
            frames = "" if job.options.frames else ", or pass --frames patients for time series"
            plan.failures[job.case.id] = (
                f"{job.case.fields[name].files[0]} gives {name!r} {channels} channels, but other "
                f"patients have {usual}. A batch needs equal channels: convert such scans to a "
                f"store of their own{frames}."
            )
    plan.jobs = [job for job in plan.jobs if job.case.id not in plan.failures]

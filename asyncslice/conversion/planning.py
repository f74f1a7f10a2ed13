"""Deciding which patients to convert, from headers and receipts alone."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from asyncslice.alignment import CaseInfo, inspect_case
from asyncslice.alignment.mixed_units import check_units
from asyncslice.conversion.counting import may_be_one_hot
from asyncslice.conversion.fingerprint import (
    Fingerprint,
    fingerprint,
    has_earlier_rules,
    same_files,
    without_file_names,
)
from asyncslice.conversion.options import Options
from asyncslice.conversion.patient_warnings import recorded_warnings
from asyncslice.discovery import Case, Cohort
from asyncslice.errors import ConversionError
from asyncslice.store.catalog import StoreSettings
from asyncslice.store.naming import folder_names
from asyncslice.store.receipt import read_receipt
from asyncslice.store.records import LabelRecord, PatientRecord
from asyncslice.store.recovery import Existing


@dataclass(frozen=True)
class Job:
    """A patient to convert.

    Attributes:
        digest: That of the record which this one replaces, if the voxels stay the same. Saved
            loader states then still fit.
        lost: The label fields that the store has for the patient, but the source no longer.
    """

    case: Case
    info: CaseInfo
    options: Options
    folder: str
    sources: Fingerprint
    digest: int | None = None
    lost: tuple[str, ...] = ()


@dataclass
class Plan:
    """What a run is to do. Each patient is in one of `jobs`, `unchanged` and `failures`.

    Attributes:
        inspected: By id, how to convert each patient whose headers are sound, anew or not.
        channels: How many each field has.
        warnings: By patient, and by kind of doubt, a message.
        recognised: Whether the store holds any patient that came from these very files.
        reinterpreted: The patients among the jobs whose files are unchanged, but not their labels.
        earlier: The records of unchanged files that earlier rules may have read differently.
    """

    jobs: list[Job] = field(default_factory=list)
    unchanged: list[PatientRecord] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)
    inspected: dict[str, Job] = field(default_factory=dict)
    channels: dict[str, int] = field(default_factory=dict)
    warnings: dict[str, dict[str, str]] = field(default_factory=dict)
    recognised: bool = False
    reinterpreted: list[str] = field(default_factory=list)
    earlier: list[PatientRecord] = field(default_factory=list)


def make_plan(cohort: Cohort, options: Options, existing: Existing | None) -> Plan:
    """Check every patient's headers, and keep those that the `existing` store has as asked."""
    plan = Plan(failures=dict(cohort.failures))
    folders = folder_names([*(case.id for case in cohort.cases), *cohort.failures])
    for case in cohort.cases:
        # Taken before any reading, so that a file that changes meanwhile is converted again.
        sources = fingerprint(case, cohort.root)
        try:
            info = inspect_case(case, options.reading())
        except ConversionError as error:
            plan.failures[case.id] = str(error)
            continue
        job = plan.inspected[case.id] = Job(case, info, options, folders[case.id], sources)
        plan.warnings[case.id] = dict(info.warnings)
        if existing is None:
            plan.jobs.append(job)
        else:
            _plan_update(plan, job, cohort, existing)
    if plan.inspected:
        check_units([(patient, job.info) for patient, job in plan.inspected.items()], options.suv)
    for name in cohort.fields:
        _require_equal_channels(plan, name)
    return plan


def _plan_update(plan: Plan, job: Job, cohort: Cohort, existing: Existing) -> None:
    """Add a patient to the unchanged ones, or else to the jobs."""
    case, options = job.case, job.options
    receipt = read_receipt(existing.root / job.folder)
    if receipt and receipt.record.id != case.id:
        receipt = None
    record = receipt.record if receipt else existing.listed(case.id)
    if record is None:
        plan.jobs.append(job)
        return
    record = without_file_names(record)
    lost = tuple(name for name in record.labels if name in record.sources.keys() - case.fields)
    is_earlier = has_earlier_rules(record.sources)
    # Earlier rules gave a label map to time frames that are unlabelled now.
    if not same_files(record.sources, job.sources) or (
        lost and not (is_earlier and case.frame is not None)
    ):
        plan.jobs.append(replace(job, lost=lost))
        return
    plan.recognised = True
    if lost or any(
        record.sources[name]["classes"] != now["classes"] for name, now in job.sources.items()
    ):
        plan.reinterpreted.append(case.id)
        plan.jobs.append(job)
    elif receipt and not options.gives_same_voxels(receipt.options):
        plan.jobs.append(job)
    else:
        if is_earlier:
            plan.earlier.append(record)
        if (
            receipt
            and options.keeps(receipt.options)
            and _is_current(record, cohort, existing.settings)
            and existing.has_all_files(record)
        ):
            plan.unchanged.append(replace(record, attributes=case.attributes))
            plan.warnings[case.id] |= recorded_warnings(record, case, options.nan)
        else:
            plan.jobs.append(replace(job, digest=record.digest))


def _is_current(record: PatientRecord, cohort: Cohort, known: StoreSettings) -> bool:
    """Tell whether a record from unchanged files has all that the store needs of it."""
    if record.fields.keys() != {*cohort.fields}:
        return False
    for name, label in record.labels.items():
        if not record.has_map(name):
            if label.present != (known.ignore_values.get(name),):
                return False
        elif may_be_one_hot(label, len(record.fields[name].statistics)) and not label.channels:
            return False
        elif label_conflict(name, label, known, cohort.ignore_values):
            return False  # It was out of the catalog when those settings were chosen.
    return True


def label_conflict(
    name: str, label: LabelRecord, settings: StoreSettings, source_ignores: Mapping[str, int]
) -> str:
    """Say why a patient's label map would change its sense in this store, if it would."""
    if name not in source_ignores and (ignore := settings.ignore_values.get(name)) in label.present:
        return (
            f"Its {name!r} has the class {ignore}, which is the store's ignore value. Pass "
            "--overwrite to convert everything anew, with another ignore value."
        )
    if name in settings.one_hot and not label.channels:
        return (
            f"Its {name!r} has several values, but the store's is one-hot, with a class per "
            "channel. Correct the file, or pass --overwrite to read classes by value."
        )
    return ""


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

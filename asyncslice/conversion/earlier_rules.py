"""Keeping a store from mixing patients that different rules would read differently.

Before store version 3 the highest class won an overlap, spellings were different classes, and some
DICOM gave other voxels. Most patients come out the same either way, so each is checked, once.
"""

from dataclasses import replace

import numpy as np

from asyncslice.alignment import load_field
from asyncslice.alignment.classes import namesakes
from asyncslice.checks import abridged, listing
from asyncslice.conversion.counting import describe_labels
from asyncslice.conversion.execution import progress_bar, thread_pool
from asyncslice.conversion.fingerprint import has_earlier_rules
from asyncslice.conversion.planning import Job, Plan
from asyncslice.discovery import Cohort
from asyncslice.errors import ConversionError
from asyncslice.store.encoding import decode_counts, encode_counts
from asyncslice.store.records import PatientRecord
from asyncslice.store.recovery import Existing

_OVERWRITE = "Pass --overwrite to convert it anew."


def reconcile(existing: Existing, plan: Plan, cohort: Cohort, progress: bool) -> list[str]:
    """Amend a plan so that it mixes no rules, or refuse it. Return any warning.

    A whole store may have been trained on, so its patients stay as they are. In an unfinished one,
    those that differ are converted again.
    """
    store, published = existing.root, existing.catalog.patients if existing.catalog else []
    if published and plan.reinterpreted:
        keep = ""
        if any(case.frame is not None for case in cohort.cases):
            keep = " If its label maps hold for every time frame, pass --label-frame all instead."
        raise ConversionError(
            f"The files of {abridged(plan.reinterpreted)} are unchanged, but now give other labels "
            f"than {store} has. {_OVERWRITE}{keep}"
        )
    if not plan.earlier:
        return []
    problem = _split_class(cohort)
    changed = {} if problem else _changed_fields(plan, bool(published), progress)
    if published and changed:
        patient, field = changed.popitem()
        problem = f"the {field!r} of {patient!r} is read differently now"
    if not problem:
        plan.jobs = [job for job in plan.jobs if job.case.id not in changed]
        plan.jobs += [plan.inspected[patient] for patient in changed]
        plan.unchanged = [
            _checked(record, plan.inspected[record.id])
            for record in plan.unchanged
            if record.id not in changed
        ]
        return []
    message = f"{store} was converted by an earlier release, and {problem}."
    if plan.jobs or {record.id for record in plan.unchanged}.difference(published):
        raise ConversionError(f"{message} Adding to it would mix the two rules. {_OVERWRITE}")
    return [f"{message} {_OVERWRITE}"]


def _split_class(cohort: Cohort) -> str | None:
    """Describe two classes that are spellings of one name, and that no patient has both of."""
    for field, names in cohort.class_names.items():
        sets = {case.fields[field].classes for case in cohort.cases if field in case.fields}
        drawn = set().union(*sets)
        for group in namesakes(names[str(value)] for value in drawn):
            values = {value for value in drawn if names[str(value)] in group}
            if all(len(values.intersection(own)) < 2 for own in sets):
                return f"has {listing(group)} as different classes"
    return None


def _changed_fields(plan: Plan, first_only: bool, progress: bool) -> dict[str, str]:
    """Return the patients that are read differently now, each with the first such field."""
    changed = {}
    jobs = [plan.inspected[record.id] for record in plan.earlier]
    with (
        thread_pool(None, jobs, []) as pool,
        progress_bar("Checking older patients", len(jobs), progress) as advance,
    ):
        fields = (pool.map if pool else map)(_changed_field, jobs, plan.earlier)
        for job, field in zip(jobs, fields, strict=True):
            advance()
            if field is not None:
                changed[job.case.id] = field
                if first_only:
                    break
    return changed


def _changed_field(job: Job, record: PatientRecord) -> str | None:
    grid, stored_grid = job.info.geometry, record.geometry
    has_moved = grid.shape != stored_grid.shape or not np.allclose(
        grid.affine, stored_grid.affine, atol=1e-3
    )
    for name, info in job.info.fields.items():
        stored = record.fields[name]
        if (
            has_moved
            or info.is_corrected
            or (info.slope, info.intercept) != (stored.slope, stored.intercept)
            or (job.case.fields[name].classes and not _merges_alike(job, record, name))
        ):
            return name
    return None


def _merges_alike(job: Job, record: PatientRecord, name: str) -> bool:
    """Tell whether a patient's masks still give each slice the same counts of classes."""
    grid, stored = job.info.geometry, record.labels[name]
    plane, file = next(iter(stored.counts)), job.case.fields[name].files[0]
    now = describe_labels(
        load_field(job.case, name, job.options.reading()).voxels, grid, [plane], file
    )
    counts = encode_counts(decode_counts(stored, grid, plane))
    return (now.present, now.counts[plane]) == (stored.present, counts)


def _checked(record: PatientRecord, job: Job) -> PatientRecord:
    """Give a record of earlier rules today's fingerprint, and what today's headers add to it."""
    if not has_earlier_rules(record.sources):
        return record
    units = {name: info.unit for name, info in job.info.fields.items()}
    fields = {name: replace(field, unit=units.get(name)) for name, field in record.fields.items()}
    return replace(
        record, sources=job.sources, fields=fields, instance_numbers=job.info.instance_numbers
    )

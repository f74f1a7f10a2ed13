"""Finding the patients that are one person, so that splits can keep them together."""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from asyncslice.checks import abridged
from asyncslice.discovery.cases import Attributes, Case, Cohort
from asyncslice.discovery.frames import series_id
from asyncslice.discovery.names import (
    RESLICED,
    SESSION,
    SITE,
    is_role,
    is_split_name,
    split_modality,
)
from asyncslice.people import leaders

_PERSON_COLUMNS = [
    name + tail for name in ("patient", "subject", "participant") for tail in ("_id", "id", "-id")
]
# A BIDS name, and a BraTS id with its time point.
_CONVENTIONS = re.compile(r"(sub-[^\W_]+)_.+|(BraTS-[A-Za-z]+-\d{5})-\d{3}")
# A frame of a cine series, by its number or as end diastole and end systole.
_FRAME = re.compile(r"[-_](?:[Ff]rame[-_]?\d+|E[DS])(?![^\W_])")
_DATE = re.compile(r"[-\d]+")


def infer_subjects(cohort: Cohort, known: Mapping[str, Attributes]) -> None:
    """Add the attribute `subject` where columns, ids or shared files show one person twice.

    A `subject` that the layout or the user gives is left as it is.

    Args:
        known: By patient, the attributes in an existing store.
    """
    cases = cohort.cases
    if any(map(_is_given_a_subject, cases)):
        return
    series = list(map(series_id, cases))
    people = _by_shared_image(cases, _by_column(cases) or list(map(_without_visit, series)))
    if not 1 < len(set(people)) < len(set(series)):
        return
    # A model may have been trained on the store's splits, which hold while its patients do.
    if known.keys() != {case.id for case in cases}:
        for case, person in zip(cases, people, strict=True):
            case.attributes["subject"] = person
        cohort.notes.append(
            f"Some patients are one person, such as {_one_person(people, series)}. They share the "
            "attribute `subject`, by which splits keep them together."
        )
        return
    for case in cases:
        if (stored := known[case.id].get("subject")) is not None:
            case.attributes["subject"] = stored
    groups = [str(case.attributes.get("subject", series_id(case))) for case in cases]
    if example := _one_person(people, groups):
        cohort.warnings.append(
            f"Some patients seem to be one person, such as {example}, but the store keeps its "
            "splits, which may part them. Give them one `subject` with --attributes, or pass "
            "--overwrite."
        )


def _is_given_a_subject(case: Case) -> bool:
    """Tell whether a patient has a `subject`, other than the series that it is a frame of."""
    return "subject" in case.attributes and (
        case.frame is None or case.attributes["subject"] != series_id(case)
    )


def _one_person(people: list[str], names: list[str]) -> str:
    """List the names of the first person who has several, if there is one."""
    members: dict[str, set[str]] = {}
    for person, name in zip(people, names, strict=True):
        members.setdefault(person, set()).add(name)
    return next((abridged(sorted(own)) for own in members.values() if len(own) > 1), "")


def _by_column(cases: list[Case]) -> list[str]:
    """Return each patient's value in a column such as patient_id, if there is one."""
    for name in _PERSON_COLUMNS:
        values = [case.attributes.get(name) for case in cases]
        if any(value is not None for value in values):
            pairs = zip(cases, values, strict=True)
            return [series_id(case) if value is None else str(value) for case, value in pairs]
    return []


def _without_visit(patient: str) -> str:
    """Return an id without the words that tell one person's scans apart."""
    if match := _CONVENTIONS.fullmatch(patient):
        return match[1] or match[2]
    person = match[1] if (match := RESLICED.fullmatch(patient)) else patient
    person = _FRAME.sub("", person)
    if match := SESSION.search(person):
        rest = (person[: match.start()].rstrip("-_. ") + person[match.end() :]).strip("-_. ")
        # After a place, as in leeds_20240131 or site2_20240131, a date is what tells people apart.
        is_numbered = re.search(r"\d", re.sub(rf"(?i)^{SITE.pattern}[-_ ]?\d+", "", rest))
        if is_numbered or not _DATE.fullmatch(match[0]):
            person = rest
    person = split_modality(person).patient
    is_nobody = not person or is_role(person) or (person.isalpha() and is_split_name(person))
    return patient if is_nobody else person


def _by_shared_image(cases: list[Case], people: list[str]) -> list[str]:
    """Join the people that have one image file, as two readers' rows or a linked folder give."""
    real = cache(Path.resolve)
    joined = leaders(
        (person, real(Path(case.reference).parent) / Path(case.reference).name)
        for case, person in zip(cases, people, strict=True)
        # A DICOM series goes by its folder, which several people may share.
        if not any(source.scans for source in case.fields.values())
    )
    return [joined.get(person, person) for person in people]

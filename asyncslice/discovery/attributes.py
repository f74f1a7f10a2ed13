"""Joining the columns of a table to the patients of any layout."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from asyncslice.checks import abridged
from asyncslice.discovery.cases import Attributes, Case, Cohort
from asyncslice.discovery.frames import series_id
from asyncslice.discovery.table import TypedTable, clean, read_typed_table
from asyncslice.errors import ConversionError

# TotalSegmentator's and BIDS's.
_OWN_TABLES = ("meta.csv", "participants.tsv")


def join_own_tables(cohort: Cohort, folders: list[Path], given: Path | None) -> None:
    """Join the tables that a dataset brings along. A bad one only gives a warning."""
    for path in (folder / name for folder in dict.fromkeys(folders) for name in _OWN_TABLES):
        if path != given and os.path.lexists(path):
            try:
                join_table(cohort, path)
            except ConversionError as error:
                cohort.warnings.append(f"The attributes in {path.name} are left out. {error}")


def join_table(cohort: Cohort, path: Path) -> None:
    """Give each patient the row that has its id, or else that of its `subject`."""
    table = read_typed_table(path)
    rows = _rows_by_id(path, table)
    matched = cohort.failures.keys() & rows.keys()
    without_row, replaced = [], set()
    for case in cohort.cases:
        key = next((key for key in _keys(case) if key in rows), None)
        if key is None:
            without_row.append(case.id)
        else:
            matched.add(key)
            row = table.row(rows[key])
            replaced |= {name for name, own in case.attributes.items() if row.get(name, own) != own}
            case.attributes.update(row)
    unmatched = [key for key in rows if key not in matched]
    if cohort.cases and not matched:
        raise ConversionError(
            f"No row of {path} matches a patient. Its ids are {abridged(unmatched) or 'missing'}, "
            f"but the patients are {abridged(without_row)}."
        )
    cohort.notes += table.notes
    warnings = cohort.warnings
    warnings += table.warnings
    if unmatched:
        warnings.append(
            f"{len(unmatched)} of the rows of {path} match no patient: {abridged(unmatched)}."
        )
    if without_row:
        warnings.append(
            f"{len(without_row)} of the patients have no row in {path}: {abridged(without_row)}. "
            "They get no values from it."
        )
    if replaced:
        warnings.append(f"{path} replaces the source's own values of {abridged(sorted(replaced))}.")


def complete_attributes(cohort: Cohort, known: Mapping[str, Attributes]) -> None:
    """Give every patient every attribute: the source's value, else a `known` one, else None."""
    given = dict.fromkeys(name for case in cohort.cases for name in case.attributes)
    stored = dict.fromkeys(name for case in cohort.cases for name in known.get(case.id, ()))
    blank: Attributes = given | stored
    cohort.cases = [
        replace(case, attributes=blank | known.get(case.id, {}) | case.attributes)
        for case in cohort.cases
    ]
    if kept := [name for name in stored if name not in given]:
        cohort.notes.append(
            f"The store keeps the attributes {abridged(kept, 8)}, which this run was not given. "
            "--overwrite drops them."
        )
        if new := [case.id for case in cohort.cases if case.id not in known]:
            cohort.warnings.append(
                f"The new patients {abridged(new)} have None for {abridged(kept)}. Give their "
                "values with --attributes."
            )


def _keys(case: Case) -> list[str]:
    """Return the ids that a row may have for a patient, the most exact first."""
    keys = [case.id, series_id(case)]
    if (subject := case.attributes.get("subject")) is not None:
        keys.append(str(subject))
    return [clean(spelling) for key in keys for spelling in (key, key.removeprefix("sub-"))]


def _rows_by_id(path: Path, table: TypedTable) -> dict[str, int]:
    rows: dict[str, int] = {}
    for position, patient in enumerate(table.patients):
        first = rows.setdefault(patient, position)
        if first != position and table.row(first) != table.row(position):
            raise ConversionError(
                f"Lines {table.lines[first]} and {table.lines[position]} of {path} give "
                f"{patient!r} different values. Keep one row per patient."
            )
    return rows

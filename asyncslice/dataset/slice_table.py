"""Reading the attributes of single slices from a CSV file."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from asyncslice.checks import listing
from asyncslice.dataset.columns import Column, find_rows
from asyncslice.dataset.recipe import INSTANCE_NUMBER
from asyncslice.dataset.windows import Windows, slice_keys
from asyncslice.errors import UsageError, warn
from asyncslice.grid import Array
from asyncslice.order.epoch import group_by
from asyncslice.sources.base import Source

_NO_SLICE = np.iinfo(np.int32).max


def patient_numbers(source: Source, ids: Sequence[str]) -> Array:
    """Return the source's number of each id in a table, or -1."""
    from asyncslice.discovery.table import clean  # Workers have no use for it.

    numbers = {clean(name): number for number, name in enumerate(source.patients)}
    numbers |= {name: number for number, name in enumerate(source.patients)}
    return np.array([numbers.get(name, -1) for name in ids], np.int64)


def join_slice_table(source: Source, windows: Windows, path: Path) -> Windows:
    """Return the windows whose slice a CSV file lists, with its columns. Other rows warn."""
    from asyncslice.discovery.table import read_typed_table  # Workers have no use for it.

    if windows.selection is not None:
        raise UsageError("A slice table is for slices. Call with_slice_table before per_patient.")
    table = read_typed_table(path)
    columns = dict(table.columns)
    key = next((name for name in columns if name.replace("_", "") == "instancenumber"), "slice")
    if (key := "slice" if "slice" in columns else key) not in columns:
        raise UsageError(
            f"{path} has no column named slice or {INSTANCE_NUMBER}, only {listing(columns)} "
            "beside the ids. The first is for indices in the source file, which count from 0, and "
            "the second for DICOM's InstanceNumber."
        )
    cells, patients = columns.pop(key), patient_numbers(source, table.patients)
    known, slices = patients >= 0, np.zeros(len(patients), int)
    for row in np.flatnonzero(known).tolist():
        slices[row] = _whole_number(path, table.lines[row], key, cells[row])
    if key != "slice":
        for rows in group_by(patients):
            if known[rows[0]]:
                slices[rows] = _numbered_slices(source, patients.item(rows[0]), slices[rows])
    keys, held = slice_keys(patients, np.where(slices < 0, _NO_SLICE, slices)), windows.keys()
    if source.depths is None:  # The dataset's slices are all that is known of a user's function.
        matched = known & (np.isin(keys, held) | ~np.isin(patients, windows.patients))
    else:
        matched = known & (slices >= 0) & (slices < source.depths[patients])

    problems = []
    if strangers := [table.patients[row] for row in np.flatnonzero(~known)]:
        problems.append(
            f"{len(strangers)} of the rows of {path} match no patient: "
            f"{listing(dict.fromkeys(strangers))}. The ids are {listing(source.patients)}."
        )
    if beyond := np.flatnonzero(known & ~matched).tolist():
        hint = " Slices count from 0, as in the source file." if key == "slice" else ""
        problems.append(
            f"{len(beyond)} of the rows of {path} match no slice: "
            f"{listing((table.patients[row], cells[row]) for row in beyond)}, from line "
            f"{table.lines[beyond[0]]}.{hint}"
        )
    if not matched.any():
        raise UsageError(" ".join([f"{path} has no row for a slice of {source.name}.", *problems]))
    firsts = find_rows(keys, keys)
    for row in np.flatnonzero(matched & (firsts != np.arange(len(keys)))).tolist():
        if any(column[firsts[row]] != column[row] for column in columns.values()):
            raise UsageError(
                f"Lines {table.lines[firsts[row]]} and {table.lines[row]} of {path} give slice "
                f"{slices[row]} of {table.patients[row]!r} different values. Keep one row for it."
            )
    for text in (*table.notes, *table.warnings, *problems):
        warn(text)
    rows = find_rows(keys, held)
    listed = windows.take(rows >= 0)
    added = {name: Column.of(column).take(rows[rows >= 0]) for name, column in columns.items()}
    return replace(listed, columns=listed.columns | added)


def _numbered_slices(source: Source, patient: int, wanted: Array) -> Array:
    """Return the index of the slice that has each InstanceNumber, or -1."""
    numbers, name = source.facts(patient).instance_numbers, source.patients[patient]
    if not numbers:
        raise UsageError(
            f"The slices of {name!r} have no {INSTANCE_NUMBER}. It takes a DICOM series in its own "
            "plane, and a store from an earlier release must be converted again with --overwrite."
        )
    if repeated := [number for number in wanted.tolist() if numbers.count(number) > 1]:
        raise UsageError(
            f"Several slices of {name!r} have the {INSTANCE_NUMBER} {repeated[0]}. Name that "
            "patient's slices by their index, in a column called slice."
        )
    return find_rows(np.array([-_NO_SLICE if n is None else n for n in numbers]), wanted)


def _whole_number(path: Path, line: int, column: str, cell: Any) -> int:
    """Return a cell's number, which may be written 007 or 7.0; _NO_SLICE if no slice has it."""
    try:
        number = float(_NO_SLICE if cell is None else cell)
    except ValueError:
        number = np.nan
    if isinstance(cell, bool) or not number.is_integer():
        raise UsageError(
            f"{path}, line {line}, has the {column} {cell!r}. Give one whole number in each row."
        )
    return int(number) if abs(number) < _NO_SLICE else _NO_SLICE

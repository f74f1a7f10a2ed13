"""Attributes of single slices, and reading them from a CSV file."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from asyncslice.checks import listing
from asyncslice.errors import AsyncSliceWarning, UsageError
from asyncslice.grid import Array
from asyncslice.sources.base import Source

_NO_SLICE = np.iinfo(np.int32).max


def slice_keys(patients: Array, slices: Array) -> Array:
    """One number for each pair of a patient and a slice."""
    return patients.astype(np.int64) << 32 | slices.astype(np.int64)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class SliceTable:
    """Columns with a row for each of some slices. Other slices have None in every column.

    Attributes:
        keys: The rows' `slice_keys`, ascending.
        columns: By name, the distinct values and each row's place among them. Arrays reach the
            workers through shared memory, which a list per column would not.
    """

    keys: Array = field(default_factory=lambda: np.arange(0))
    columns: dict[str, tuple[list[Any], Array]] = field(default_factory=dict)

    @classmethod
    def of(cls, keys: Array, columns: Mapping[str, Sequence[Any]]) -> Self:
        """From a value for each key. Of equal keys the first counts."""
        keys, rows = np.unique(keys, return_index=True)
        coded = {}
        for name, values in columns.items():
            places: dict[tuple[type, Any], int] = {}  # By type too, since True == 1.
            codes = [places.setdefault((type(one), one), len(places)) for one in values]
            coded[name] = [one for _, one in places], np.array(codes, np.int32)[rows]
        return cls(keys, coded)

    def values(self, name: str, keys: Array) -> list[Any]:
        """A column's value for each of some slices."""
        distinct, codes = self.columns[name]
        if not len(codes):
            return [None] * len(keys)
        rows = np.searchsorted(self.keys, keys).clip(max=len(codes) - 1)
        found = np.where(self.keys[rows] == keys, codes[rows], -1)
        return [None if code < 0 else distinct[code] for code in found.tolist()]


def read_slice_table(path: Path, source: Source, held: Array) -> SliceTable:
    """The rows of a CSV file that match a slice of `source`. The others give a warning.

    Args:
        held: The keys of the dataset's slices, which are all that is known of a user's function.
    """
    from asyncslice.discovery.table import clean, read_typed_table  # Workers have no use for it.

    table = read_typed_table(path)
    columns = dict(table.columns)
    if "slice" not in columns:
        raise UsageError(
            f"{path} has no column named slice, only {listing(columns)} beside the ids. Give that "
            "name to the slices' indices in the source file, which count from 0."
        )
    cells = columns.pop("slice")
    numbers = {clean(name): number for number, name in enumerate(source.patients)}
    numbers |= {name: number for number, name in enumerate(source.patients)}
    patients = np.array([numbers.get(name, -1) for name in table.patients], int)
    known, slices = patients >= 0, np.zeros(len(patients), int)
    for row in np.flatnonzero(known).tolist():
        slices[row] = _slice(path, table.lines[row], cells[row])
    keys = slice_keys(patients, slices)
    matched = known.copy()
    if source.depths is None:
        matched &= np.isin(keys, held) | ~np.isin(patients, held >> 32)
    else:
        matched[known] = slices[known] < source.depths[patients[known]]

    problems = []
    if strangers := [table.patients[row] for row in np.flatnonzero(~known)]:
        problems.append(
            f"{len(strangers)} of the rows of {path} match no patient: "
            f"{listing(dict.fromkeys(strangers))}. The ids are {listing(source.patients)}."
        )
    if beyond := np.flatnonzero(known & ~matched).tolist():
        problems.append(
            f"{len(beyond)} of the rows of {path} match no slice: "
            f"{listing((table.patients[row], cells[row]) for row in beyond)}, from line "
            f"{table.lines[beyond[0]]}. Slices count from 0, as in the source file."
        )
    if not matched.any():
        raise UsageError(" ".join([f"{path} has no row for a slice of {source.name}.", *problems]))
    rows = np.flatnonzero(matched)
    _, firsts, places = np.unique(keys[rows], return_index=True, return_inverse=True)
    pairs = np.column_stack([rows[firsts][places], rows])
    for first, row in pairs[pairs[:, 0] != rows].tolist():
        if any(column[first] != column[row] for column in columns.values()):
            raise UsageError(
                f"Lines {table.lines[first]} and {table.lines[row]} of {path} give slice "
                f"{slices[row]} of {table.patients[row]!r} different values. Keep one row for it."
            )
    for text in (*table.warnings, *problems):
        warnings.warn(text, AsyncSliceWarning, stacklevel=3)
    kept = rows.tolist()
    return SliceTable.of(
        keys[rows], {name: [column[row] for row in kept] for name, column in columns.items()}
    )


def _slice(path: Path, line: int, cell: Any) -> int:
    """A cell's index, which may be written 007 or 7.0. One that no slice can have is _NO_SLICE."""
    try:
        number = float(-1 if cell is None else cell)
    except ValueError:
        number = np.nan
    if isinstance(cell, bool) or not number.is_integer():
        raise UsageError(
            f"{path}, line {line}, has the slice {cell!r}. Give one whole number in each row."
        )
    return int(number) if 0 <= number < _NO_SLICE else _NO_SLICE

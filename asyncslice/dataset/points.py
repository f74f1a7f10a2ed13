"""Windows round the points that a table lists."""

import math
import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from asyncslice.checks import listing, one_of, require_known
from asyncslice.dataset.columns import Column
from asyncslice.dataset.slice_table import patient_numbers
from asyncslice.dataset.windows import Windows, require_count, require_slices
from asyncslice.errors import UsageError, warn
from asyncslice.grid import Array
from asyncslice.order.epoch import group_by
from asyncslice.sources.base import Source

SPACES = ("ras", "lps", "voxel")
_ROLES = ("patient", "x", "y", "z")
_MAX_BYTES = 256 * 2**20


def point_windows(
    source: Source, slices: Windows, table: Any, space: str, columns: Mapping[str, str] | None
) -> Windows:
    """Return a window for each row of `table` whose patient is among those of `slices`."""
    require_slices(slices, "at")
    space = one_of("space", SPACES, space.lower() if isinstance(space, str) else space)
    if not isinstance(columns, Mapping | None):
        raise UsageError(f"columns must be a dict, as in {{'x': 'coordX'}}, not {columns!r}.")
    for role in columns or ():
        require_known("key", role, _ROLES, "columns=")
    rows = _Rows(table, {role: role for role in _ROLES} | dict(columns or {}))
    patients = patient_numbers(source, rows.patients)
    if strangers := [rows.patients[row] for row in np.flatnonzero(patients < 0)]:
        text = (
            f"{len(strangers):,} of the {len(patients):,} rows of {rows.name} are of "
            f"{len(set(strangers)):,} unknown patients: {listing(dict.fromkeys(strangers))}. The "
            f"ids are {listing(source.patients)}."
        )
        if len(strangers) == len(patients):
            raise UsageError(text)
        warn(text)
    kept = np.flatnonzero(np.isin(patients, slices.distinct_patients))
    require_count(len(kept), "points", "Split the table.")
    patients, points = patients[kept].astype(np.int32), rows.points(kept)
    coordinates, indices, inside = _locate(source, patients, points, space)
    if len(outside := np.flatnonzero(~inside)):
        fitting = [other for other in SPACES if _locate(source, patients, points, other)[2].all()]
        remedy = " or ".join(f'space="{other}"' for other in fitting)
        first = outside[0]
        raise UsageError(
            f"{len(outside):,} of the points of {rows.name} lie outside their scans, such as "
            f"{tuple(points[first].tolist())} of {source.patients[patients[first]]!r} in "
            f"{rows.place(kept[first])}. "
            + (f"All would fit with {remedy}." if fitting else "No other space fits them all.")
        )
    attributes = {name: Column.of(cells).take(kept) for name, cells in rows.others.items()}
    return Windows(patients, indices, points=coordinates, columns=attributes)


class _Rows:
    """A CSV file or a list of mappings, by column. `names` has the column of each role."""

    def __init__(self, table: Any, names: dict[str, str]) -> None:
        # Workers have no use for this.
        from asyncslice.discovery.table import column_name, read_typed_table

        self._lines: Sequence[int] | None = None
        cells: dict[str, Sequence[Any]]
        if isinstance(table, str | os.PathLike):
            path, ids = Path(table).expanduser(), names["patient"]
            read = read_typed_table(path, _MAX_BYTES, None if ids == "patient" else ids)
            self.name, self._lines = str(path), read.lines
            cells = {**read.columns, column_name(ids): read.patients}
            for text in (*read.notes, *read.warnings):
                warn(text)
        else:
            rows = list(table) if isinstance(table, Iterable) else []
            if not rows or not all(isinstance(row, Mapping) for row in rows):
                raise UsageError(
                    "at takes the path of a CSV file, or a list with a dict for each point, such "
                    f"as a data frame's to_dict('records'), not {table!r:.80}."
                )
            self.name = "the table"
            keys = dict.fromkeys(key for row in rows for key in row)
            cells = {str(key): [row.get(key) for row in rows] for key in keys}
            for key, column in cells.items():
                if not all(isinstance(cell, Hashable) for cell in column):
                    raise UsageError(f"The table's {key!r} must hold numbers, text or tuples.")
        spellings = {column_name(name): name for name in cells}
        self._roles = {}
        for role, name in names.items():
            if (found := spellings.get(column_name(str(name)))) not in cells:
                raise UsageError(
                    f"{self.name} has no column {name!r} for {role}, only {listing(cells)}. Name "
                    f"it with columns={{{role!r}: NAME}}."
                )
            self._roles[role] = cells.pop(found)
        self.patients = [str(patient) for patient in self._roles["patient"]]
        self.others = cells

    def place(self, row: int) -> str:
        """Return where a row is, for a message."""
        return f"row {row}" if self._lines is None else f"line {self._lines[row]}"

    def points(self, rows: Array) -> Array:
        """Return the (x, y, z) of some rows."""
        points = np.column_stack([_numbers(self._roles[axis]) for axis in "xyz"])[rows]
        for row, axis in np.argwhere(~np.isfinite(points))[:1]:
            name, row = "xyz"[axis], rows[row]
            raise UsageError(
                f"{self.name}, {self.place(row)}, has {self._roles[name][row]!r} as its {name}. "
                "Give a number, with a point for decimals."
            )
        return points


def _numbers(cells: Sequence[Any]) -> Array:
    """Return a column as floats, with NaN for each cell that is no number."""
    if set(map(type, cells)) <= {int, float}:
        with suppress(OverflowError):
            return np.array(cells, float)
    return np.array([*map(_number, cells)])


def _number(cell: Any) -> float:
    try:
        return float(cell) if isinstance(cell, float | str | Real) else math.nan
    except (ValueError, OverflowError):
        return math.nan


def _locate(source: Source, patients: Array, points: Array, space: str) -> tuple[Array, ...]:
    """Return each point's (position, row, column), its slice, and whether it is in its scan."""
    coordinates, indices = np.empty_like(points), np.empty(len(points), np.int32)
    inside = np.empty(len(points), bool)
    for rows in group_by(patients):
        geometry, plane = source.geometry(patients.item(rows[0])), str(source.plane)
        to_stack = np.linalg.inv(geometry.stack_affine(plane))
        if space == "voxel":
            to_stack = np.rint(to_stack @ geometry.affine) @ geometry.from_source()
        elif space == "lps":
            to_stack = to_stack @ np.diag([-1, -1, 1, 1])
        coordinates[rows] = (points[rows] @ to_stack[:3, :3].T + to_stack[:3, 3])[:, ::-1]
        voxels, shape = np.floor(coordinates[rows] + 0.5), geometry.stack_shape(plane)
        inside[rows] = ((voxels >= 0) & (voxels < shape)).all(axis=1)
        positions = voxels[:, 0].clip(0, shape[0] - 1)
        indices[rows] = shape[0] - 1 - positions if geometry.is_flipped(plane) else positions
    return coordinates, indices, inside

"""The table of a dataset's samples. Each is a window on a patient."""

import dataclasses
import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from typing import Any, Self

import numpy as np

from asyncslice.checks import integer_array, names, require_known, whole_number
from asyncslice.dataset.columns import Column, shared_value
from asyncslice.errors import UsageError
from asyncslice.grid import Array
from asyncslice.order.epoch import group_by
from asyncslice.sources.base import Source
from asyncslice.sources.nonzero import find_nonzero

MAX_WINDOWS = 10**7
SLICES = "slices"


@dataclass(frozen=True)
class Windows:
    """A row for each sample. No row depends on the options, except a tile's.

    Along the axes that nothing fixes, a window is central, and a `Crop` may move it.

    Attributes:
        patients: Each window's patient, by its number in the source.
        slices: The index in the source file of the slice that stands for each window.
        points: If windows are centred on points, even where that takes padding, each one's
            (position, row, column) in the stack.
        tiles: If they are tiles, the voxel of the resampled grid at which each begins.
        selection: If windows stand for whole patients, the sorted `slice_keys` of their slices.
        columns: The attributes of single windows.
    """

    patients: Array
    slices: Array
    points: Array | None = None
    tiles: Array | None = None
    selection: Array | None = None
    columns: dict[str, Column] = dataclasses.field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.patients)

    @property
    def coordinates(self) -> Array | None:
        """The `points` or `tiles`, which fix a window on all axes."""
        return self.tiles if self.points is None else self.points

    @property
    def noun(self) -> str:
        """What messages call the windows."""
        kinds = {"points": self.points, "tiles": self.tiles, "patient samples": self.selection}
        return next((noun for noun, array in kinds.items() if array is not None), SLICES)

    @cached_property
    def distinct_patients(self) -> Array:
        """The patients, in the order of first appearance."""
        later = self.patients[1:]
        runs = np.concatenate([self.patients[:1], later[later != self.patients[:-1]]])
        return runs[np.sort(np.unique(runs, return_index=True)[1])]

    def patient_ranks(self) -> Array:
        """Return each window's patient, numbered by first appearance.

        Orders are drawn from these, so patients that the dataset leaves out do not affect them.
        """
        renumbered = np.zeros(self.distinct_patients.max(initial=0) + 1, np.int64)
        renumbered[self.distinct_patients] = np.arange(len(self.distinct_patients))
        return renumbered[self.patients]

    def keys(self) -> Array:
        """Return each window's patient and slice as one number."""
        return slice_keys(self.patients, self.slices)

    def selected_slices(self, patient: int) -> Array:
        """Return a patient's slices in the `selection`, ascending."""
        assert self.selection is not None
        first, end = np.searchsorted(self.selection, [patient << 32, (patient + 1) << 32])
        return self.selection[first:end] - (patient << 32)

    def take(self, rows: Array) -> Self:
        """Return some rows, by number or by mask."""
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows
        return replace(
            self,
            patients=self.patients[rows],
            slices=self.slices[rows],
            points=None if self.points is None else self.points[rows],
            tiles=None if self.tiles is None else self.tiles[rows],
            columns={name: column.take(rows) for name, column in self.columns.items()},
        )

    def fingerprint(self, source: Source) -> str:
        """Name these windows in this order, wherever the source lies and whatever else it has."""
        distinct = self.distinct_patients.tolist()
        people = [(source.patients[number], source.digest(number)) for number in distinct]
        digest = hashlib.blake2b(ascii((source.plane, people)).encode(), digest_size=8)
        digest.update(self.patient_ranks().astype("<i4").tobytes())
        digest.update(self.slices.astype("<i4").tobytes())
        if self.coordinates is not None:
            # Points count to the voxel, since their last bits may differ between machines.
            digest.update(np.floor(self.coordinates + 0.501).astype("<i4").tobytes())
        for patient in distinct if self.selection is not None else ():
            digest.update(self.selected_slices(patient).astype("<i4").tobytes())
        return digest.hexdigest()


def slice_keys(patients: Array, slices: Array) -> Array:
    """Return one number for each pair of a patient and a slice."""
    return patients.astype(np.int64) << 32 | slices.astype(np.int64)  # type: ignore[no-any-return]


def require_count(count: int, noun: str, remedy: str) -> None:
    """Refuse to make more windows than fit in memory."""
    if count > MAX_WINDOWS:
        raise UsageError(
            f"There would be {count:,} {noun}, but the limit is {MAX_WINDOWS:,}. {remedy}"
        )


def require_slices(windows: Windows, method: str) -> None:
    """Refuse to fill a table from one that does not hold slices."""
    if windows.noun != SLICES:
        raise UsageError(
            f"The dataset holds {windows.noun} already. Call {method} on the one that it came from."
        )


def missing_slice(patient: str, index: int, depth: int) -> UsageError:
    """Return the error for a slice beyond a patient whose depth only loading could tell."""
    return UsageError(
        f"Slice {index} was asked of patient {patient!r}, which has slices 0 to {depth - 1}. "
        "Correct the dataset's slices."
    )


def slice_windows(
    source: Source, slices: Mapping[Any, Any] | None, patients: str | Iterable[str] | None
) -> Windows:
    """Return a window on each of `slices`, or on every slice, narrowed to `patients`."""
    numbers = {name: number for number, name in enumerate(source.patients)}

    def number_of(name: Any) -> int:
        require_known("patient", str(name), numbers, source.name)
        return numbers[str(name)]

    wanted = range(len(numbers)) if patients is None else set(map(number_of, names(patients)))
    if slices is None and source.depths is not None:
        chosen = {number: np.arange(source.depths[number]) for number in sorted(wanted)}
    elif isinstance(slices, Mapping):
        chosen = {
            number: _slice_list(source, number, picks)
            for name, picks in slices.items()
            if (number := number_of(name)) in wanted
        }
    else:
        raise UsageError(
            "slices must map patient ids to slice indices, as in {'P1': [45, 62]}, not "
            f"{type(slices).__name__}."
        )
    return Windows(
        np.repeat(np.array(list(chosen), np.int32), [len(picks) for picks in chosen.values()]),
        np.concatenate([np.arange(0), *chosen.values()], dtype=np.int32, casting="same_kind"),
    )


def _slice_list(source: Source, patient: int, picks: Any) -> Array:
    what = f"slices[{source.patients[patient]!r}]"
    if isinstance(picks, Integral) and source.depths is None:
        return np.arange(whole_number(what, picks))
    indices = integer_array(picks, what)
    depth = np.iinfo(np.int32).max if source.depths is None else source.depths[patient]
    outside = indices[(indices < 0) | (indices >= depth)]
    if outside.size:
        valid = "from 0" if source.depths is None else f"from 0 to {depth - 1}"
        raise UsageError(f"{what} asks for slice {outside[0]}, but its slices count {valid}.")
    return indices


def patient_windows(source: Source, slices: Windows, repeats: int) -> Windows:
    """Return `repeats` windows on each patient of a table of slices."""
    require_slices(slices, "per_patient")
    patients = slices.distinct_patients
    require_count(len(patients) * repeats, "samples", "Lower repeats, and train for more epochs.")
    groups = group_by(slices.patient_ranks()) if slices.columns else []
    columns = {
        name: Column.of(shared_value(column.cells(rows)) for rows in groups)
        for name, column in slices.columns.items()
    }
    windows = on_middle_slices(source, patients, np.unique(slices.keys()))
    return replace(windows, columns=columns).take(np.arange(len(patients)).repeat(repeats))


def trimmed_windows(source: Source, windows: Windows) -> Windows:
    """Return the table without the slices that lie outside their patients' nonzero boxes."""
    if windows.tiles is not None:
        return windows
    boxes = np.zeros((len(source.patients), 3, 2), np.int64)
    for patient in windows.distinct_patients.tolist():
        boxes[patient] = find_nonzero(source, patient).box
    if windows.points is not None:
        first, end = np.moveaxis(boxes[windows.patients], 2, 0) - 0.5
        outside = ((windows.points < first) | (windows.points >= end)).any(axis=1)
        if len(lost := windows.patients[outside]):
            raise UsageError(
                f"{len(lost):,} of the points lie outside their trimmed patients, such as one of "
                f"{source.patients[lost[0]]!r}. Leave out trim, or those points."
            )
        return windows
    first, end = boxes[:, 0].T
    for patient in windows.distinct_patients.tolist():
        if source.depths is not None and source.is_flipped(patient):
            first[patient], end[patient] = source.depths[patient] - (end[patient], first[patient])
    keys = windows.keys() if windows.selection is None else windows.selection
    patients, slices = keys >> 32, keys & 0xFFFFFFFF
    inside = (first[patients] <= slices) & (slices < end[patients])
    if windows.selection is None:
        return windows if inside.all() else windows.take(inside)
    kept = windows.take(np.isin(windows.patients, patients[inside]))
    return replace(on_middle_slices(source, kept.patients, keys[inside]), columns=kept.columns)


def on_middle_slices(source: Source, patients: Array, selection: Array) -> Windows:
    """Return a window for each of `patients`, on the spatial middle of its selected slices."""
    first, end = np.searchsorted(selection >> 32, [patients, patients + 1])
    flipped = {patient: source.is_flipped(patient) for patient in set(patients.tolist())}
    half = (end - first) // 2
    middle = np.where([flipped[p] for p in patients.tolist()], end - 1 - half, first + half)
    return Windows(patients, selection[middle].astype(np.int32), selection=selection)

"""Which slices a dataset holds, as two arrays and not an object per slice."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

import numpy as np

from asyncslice.checks import names, require_known, whole_number
from asyncslice.dataset.slice_table import SliceTable, slice_keys
from asyncslice.errors import UsageError
from asyncslice.grid import Array
from asyncslice.sources.base import Source


@dataclass(frozen=True)
class SliceIndex:
    """For each sample, the source's patient number and the slice's index in the source file.

    Attributes:
        tiles: If the samples are tiles, the (position, row, column) at which each begins.
        table: The attributes of single slices.
    """

    patients: Array
    slices: Array
    tiles: Array | None = None
    table: SliceTable = field(default_factory=SliceTable)

    def __len__(self) -> int:
        return len(self.slices)

    def take(self, chosen: Array) -> "SliceIndex":
        tiles = None if self.tiles is None else self.tiles[chosen]
        return SliceIndex(self.patients[chosen], self.slices[chosen], tiles, self.table)

    def keys(self) -> Array:
        """Each sample's patient and slice as one number."""
        return slice_keys(self.patients, self.slices)

    def columns(self, names: Iterable[str], samples: Any) -> dict[str, list[Any]]:
        """Some samples' values, in those of `names` that the table has."""
        if not (found := [name for name in names if name in self.table.columns]):
            return {}
        keys = slice_keys(self.patients.take(samples), self.slices.take(samples))
        return {name: self.table.values(name, keys) for name in found}

    def with_table(self, table: SliceTable) -> "SliceIndex":
        """The samples that `table` lists, with its columns added to those that they have."""
        kept = self.take(np.isin(self.keys(), table.keys))
        if self.table.columns:
            tables = dict.fromkeys(self.table.columns, self.table)
            tables |= dict.fromkeys(table.columns, table)
            columns = {name: one.values(name, table.keys) for name, one in tables.items()}
            table = SliceTable.of(table.keys, columns)
        return replace(kept, table=table)

    def tiled(self, samples: Array, slices: Array, tiles: Array) -> "SliceIndex":
        """An index of tiles, each of which comes from one of these samples."""
        return replace(
            self.take(samples), slices=slices.astype(np.int32), tiles=tiles.astype(np.int32)
        )

    def distinct_patients(self) -> Array:
        """In the order of first appearance."""
        later = self.patients[1:]
        runs = np.concatenate([self.patients[:1], later[later != self.patients[:-1]]])
        return runs[np.sort(np.unique(runs, return_index=True)[1])]

    def patient_ranks(self) -> Array:
        """Each sample's patient, numbered by first appearance.

        Orders are drawn from these, so patients that the dataset leaves out do not affect them.
        """
        distinct = self.distinct_patients()
        renumbered = np.zeros(distinct.max(initial=0) + 1, np.int64)
        renumbered[distinct] = np.arange(len(distinct))
        return renumbered[self.patients]

    def fingerprint(self, source: Source) -> str:
        """Names these samples in this order, wherever the source lies and whatever else it has."""
        distinct = self.distinct_patients().tolist()
        people = [(source.patients[number], source.digest(number)) for number in distinct]
        digest = hashlib.blake2b(ascii((source.plane, people)).encode(), digest_size=8)
        digest.update(self.patient_ranks().astype("<i4").tobytes())
        digest.update(self.slices.astype("<i4").tobytes())
        if self.tiles is not None:
            digest.update(self.tiles.astype("<i4").tobytes())
        return digest.hexdigest()


def make_index(
    source: Source, slices: Mapping[Any, Any] | None, patients: str | Iterable[str] | None
) -> SliceIndex:
    """The index of `slices`, or of all slices, narrowed to `patients`."""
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
    return SliceIndex(
        np.repeat(np.array(list(chosen), np.int32), [len(picks) for picks in chosen.values()]),
        np.concatenate([np.arange(0), *chosen.values()]).astype(np.int32),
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


def integer_array(values: Any, what: str) -> Array:
    """Any flat iterable of integers as an int64 array."""
    try:
        array = np.asarray(values if hasattr(values, "__array__") else list(values))
    except (TypeError, ValueError):
        array = np.asarray(None)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise UsageError(f"{what} must be a list of whole numbers, not {values!r:.80}.")
    return array.astype(np.int64)


def sample_indices(values: Any, count: int, what: str) -> Array:
    """Indices into `count` samples. As in a list, negative ones count from the end."""
    indices = integer_array(values, what)
    outside = indices[(indices < -count) | (indices >= count)]
    if outside.size:
        raise IndexError(f"{what} has index {outside[0]}, but the dataset has {count} slices.")
    return indices % max(count, 1)

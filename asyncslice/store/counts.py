"""Which classes each slice of a label map holds."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from asyncslice.errors import StoreError
from asyncslice.grid import Array
from asyncslice.store.packing import MALFORMED, unpack_numbers


class Runs(NamedTuple):
    """Stretches of consecutive slices that hold a class, sorted by class and then by start."""

    classes: Array
    starts: Array
    lengths: Array

    def slices(self) -> Array:
        """The slices of the first run, then those of the second, and so on."""
        return concatenated_ranges(self.starts, self.lengths)


class _Entries(NamedTuple):
    slices: Array
    classes: Array
    voxels: Array


@dataclass(frozen=True, eq=False)
class ClassCounts:
    """Voxels per slice and class. Class 0 is the background, and is not counted.

    An organ fills consecutive slices, so a few runs tell where each class is. That is all that a
    sampler needs, so the voxels of each slice are unpacked only when they are asked for.

    Attributes:
        runs: In stored order.
        run_voxels: The voxels in each of `runs.slices()`, or those packed as text.
        ignored: Per slice, whether it holds nothing but the ignore value.
        is_flipped: Whether slices are numbered against the stored order.
    """

    runs: Runs
    run_voxels: Array | str
    ignored: Array
    is_flipped: bool = False

    @classmethod
    def from_entries(cls, slices: Array, classes: Array, voxels: Array, depth: int) -> Self:
        """Add up entries of one slice and class, in any order, and drop those of class 0."""
        order = np.lexsort((slices, classes))
        order = order[classes[order] != 0]
        slices, classes = slices[order].astype(np.int32), classes[order]
        distinct = _first_of_each(classes, slices)
        totals = np.add.reduceat(voxels[order], distinct, dtype=np.int64)
        slices, classes = slices[distinct], classes[distinct]
        # Along a run, a slice's number keeps its distance to the entry's.
        firsts = _first_of_each(classes, slices - np.arange(len(slices)))
        lengths = np.diff(firsts, append=len(slices)).astype(np.int32)
        return cls(Runs(classes[firsts], slices[firsts], lengths), totals, np.zeros(depth, bool))

    @property
    def depth(self) -> int:
        """The number of slices."""
        return len(self.ignored)

    @cached_property
    def present(self) -> tuple[int, ...]:
        """The classes that occur in any slice, ascending."""
        return tuple(dict.fromkeys(self.runs.classes.tolist()))

    @property
    def slices(self) -> Array:
        """The slice of each entry. An entry is a class in a slice, sorted by slice and class."""
        return self._entries.slices

    @property
    def classes(self) -> Array:
        """The class of each entry."""
        return self._entries.classes

    @property
    def voxels(self) -> Array:
        """The voxels of each entry."""
        return self._entries.voxels

    def holds_any(self, classes: Collection[int] | None = None) -> Array:
        """For each slice, whether it holds one of `classes`, or by default any class."""
        kinds, starts, lengths = self.runs
        if classes is not None:
            wanted = np.isin(kinds, list(classes))
            starts, lengths = starts[wanted], lengths[wanted]
        begun = np.bincount(starts, minlength=self.depth + 1)
        ended = np.bincount(starts + lengths, minlength=self.depth + 1)
        held = np.cumsum(begun - ended)[:-1] > 0
        return held[::-1] if self.is_flipped else held

    def present_in(self, indices: Array) -> list[int]:
        """The classes that occur in any of some slices, ascending."""
        chosen = np.zeros(self.depth + 1, np.int32)
        chosen[self.depth - indices if self.is_flipped else indices + 1] = 1
        before, (classes, starts, lengths) = np.cumsum(chosen), self.runs
        return list(dict.fromkeys(classes[before[starts + lengths] > before[starts]].tolist()))

    def totals(self) -> Array:
        """The voxels of each class that is `present`, over all slices."""
        classes, _, lengths = self.runs
        firsts = (np.cumsum(lengths) - lengths)[np.unique(classes, return_index=True)[1]]
        return np.add.reduceat(self.unpacked(), firsts)

    def of(self, index: int) -> tuple[Array, Array]:
        """One slice's classes, ascending, and the voxels of each."""
        entries = slice(self._starts[index], self._starts[index + 1])
        return self.classes[entries], self.voxels[entries]

    def pairs(self, indices: Array) -> tuple[Array, Array]:
        """For each class in each of some slices: the slice's place in `indices`, and the class."""
        starts = self._starts[indices]
        lengths = self._starts[indices + 1] - starts
        places = np.repeat(np.arange(len(indices)), lengths)
        return places, self.classes[concatenated_ranges(starts, lengths)]

    def flipped(self) -> Self:
        """The counts with the slices in reverse order."""
        return replace(self, ignored=self.ignored[::-1], is_flipped=not self.is_flipped)

    def relabelled(self, classes: Array) -> Self:
        """The counts with a new class for each entry. Equal classes merge, and 0 drops out."""
        merged = self.from_entries(self.slices, classes, self.voxels, self.depth)
        return replace(merged, ignored=self.ignored)

    def ignoring(self, value: int, slice_size: int) -> Self:
        """The counts without `value`, and with the slices that it fills marked as ignored."""
        if value not in self.present:
            return self
        kept = self.runs.classes != value
        kept_entries, voxels = np.repeat(kept, self.runs.lengths), self.unpacked()
        ignored = self.ignored.copy()
        ignored[self._run_slices()[~kept_entries & (voxels == slice_size)]] = True
        runs = Runs(*(column[kept] for column in self.runs))
        return replace(self, runs=runs, run_voxels=voxels[kept_entries], ignored=ignored)

    def unpacked(self) -> Array:
        """The `run_voxels` as numbers."""
        if not isinstance(self.run_voxels, str):
            return self.run_voxels
        try:
            return unpack_numbers(self.run_voxels, int(self.runs.lengths.sum()))
        except MALFORMED as error:
            raise StoreError(
                f"The store's catalog is damaged: its class counts are malformed ({error!r}). "
                "Delete it, and run the same asyncslice-convert command again to rebuild it."
            ) from error

    def _run_slices(self) -> Array:
        slices = self.runs.slices()
        return self.depth - 1 - slices if self.is_flipped else slices

    @cached_property
    def _entries(self) -> _Entries:
        slices = self._run_slices()
        # NumPy sorts types of up to 16 bits by radix.
        order = np.argsort(slices.astype(np.min_scalar_type(self.depth)), kind="stable")
        classes = np.repeat(self.runs.classes, self.runs.lengths)
        return _Entries(slices[order].astype(np.int32), classes[order], self.unpacked()[order])

    @cached_property
    def _starts(self) -> Array:
        return np.searchsorted(self.slices, np.arange(self.depth + 1))


def channel_classes(channels: int, background: int | None) -> tuple[int, ...]:
    """The class of each channel of a one-hot map: 0 for the background, and else from 1 up."""
    classes = list(range(1, channels + 1))
    if background is not None:
        classes.insert(background, 0)
    return tuple(classes[:channels])


def concatenated_ranges(starts: Array, lengths: Array) -> Array:
    """`range(start, start + length)` for each pair, one after another."""
    shifts = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
    return np.asarray(shifts + np.arange(len(shifts)))


def _first_of_each(major: Array, minor: Array) -> Array:
    """The places at which either key differs from the one before, and the first."""
    is_first = np.ones(len(major), bool)
    is_first[1:] = (major[1:] != major[:-1]) | (minor[1:] != minor[:-1])
    return np.flatnonzero(is_first)

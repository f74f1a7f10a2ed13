"""Which classes each slice of a label map holds."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from asyncslice.grid import Array


@dataclass(frozen=True, eq=False)
class ClassCounts:
    """Voxels per slice and class. Only counts above zero take memory.

    `slices`, `classes` and `voxels` have one entry per class that occurs in a slice, sorted by
    slice and then by class. Class 0 is the background, and has no entries.

    Attributes:
        ignored: Per slice, whether it holds nothing but the ignore value.
    """

    slices: Array
    classes: Array
    voxels: Array
    ignored: Array

    @classmethod
    def from_entries(cls, slices: Array, classes: Array, voxels: Array, depth: int) -> Self:
        """Sort entries, add up those of one slice and class, and drop those of class 0."""
        order = np.lexsort((classes, slices))
        order = order[classes[order] != 0]
        slices, classes, voxels = slices[order], classes[order], voxels[order]
        first = np.ones(len(order), bool)
        first[1:] = (slices[1:] != slices[:-1]) | (classes[1:] != classes[:-1])
        totals = np.add.reduceat(voxels, np.flatnonzero(first), dtype=np.int64)
        return cls(slices[first].astype(np.int32), classes[first], totals, np.zeros(depth, bool))

    @property
    def depth(self) -> int:
        """The number of slices."""
        return len(self.ignored)

    @cached_property
    def present(self) -> tuple[int, ...]:
        """The classes that occur in any slice, ascending."""
        return tuple(np.unique(self.classes).tolist())

    def of(self, index: int) -> tuple[Array, Array]:
        """One slice's classes, ascending, and the voxels of each."""
        entries = slice(self._starts[index], self._starts[index + 1])
        return self.classes[entries], self.voxels[entries]

    def pairs(self, indices: Array) -> tuple[Array, Array]:
        """For each class in each of some slices: the slice's place in `indices`, and the class."""
        starts = self._starts[indices]
        lengths = self._starts[indices + 1] - starts
        places = np.repeat(np.arange(len(indices)), lengths)
        within = np.arange(len(places)) - (np.cumsum(lengths) - lengths)[places]
        return places, self.classes[starts[places] + within]

    def flipped(self) -> Self:
        """The counts with the slices in reverse order."""
        slices = self.depth - 1 - self.slices
        reverse = self.from_entries(slices, self.classes, self.voxels, self.depth)
        return replace(reverse, ignored=self.ignored[::-1])

    def relabelled(self, classes: Array) -> Self:
        """The counts with a new class for each entry. Equal classes merge, and 0 drops out."""
        merged = self.from_entries(self.slices, classes, self.voxels, self.depth)
        return replace(merged, ignored=self.ignored)

    def ignoring(self, value: int, slice_size: int) -> Self:
        """The counts without `value`, and with the slices that it fills marked as ignored."""
        kept = self.classes != value
        ignored = self.ignored.copy()
        ignored[self.slices[~kept & (self.voxels == slice_size)]] = True
        return type(self)(self.slices[kept], self.classes[kept], self.voxels[kept], ignored)

    @cached_property
    def _starts(self) -> Array:
        return np.searchsorted(self.slices, np.arange(self.depth + 1))

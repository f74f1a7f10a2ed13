"""Merging masks into one label map. Where masks overlap, the smaller wins."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from asyncslice.grid import Array
from asyncslice.statistics import value_counts


class _Patch(NamedTuple):
    """A mask within one slice: a view of the label map, and a bit for each of its voxels."""

    target: Array
    bits: Array

    def mask(self) -> Array:
        unpacked = np.unpackbits(self.bits, count=self.target.size)
        return unpacked.view(bool).reshape(self.target.shape)


class MaskMerger:
    """Collects masks as bits, since none can be painted before the sizes of all are known.

    Attributes:
        sizes: By class value, the number of voxels in its masks.
        overlap: After `paint`, how many times a class covered a voxel of another.
        hidden: After `paint`, the classes that others cover wholly.
    """

    def __init__(self) -> None:
        self.sizes: Counter[int] = Counter()
        self.overlap = 0
        self.hidden: list[int] = []
        self._patches: dict[int, list[_Patch]] = defaultdict(list)

    def add(self, labels: Array, pieces: Iterable[tuple[int, Array]]) -> None:
        """Collect (y, x) pieces of class values, each with its z in the (z, y, x) `labels`."""
        for z, pixels in pieces:
            box = _bounding_box(pixels)
            target, pixels = labels[z][box], pixels[box]
            if not pixels.size:
                continue
            greatest = int(pixels.max())
            mask = pixels == greatest
            if greatest and np.count_nonzero(mask) == np.count_nonzero(pixels):  # The usual case.
                self._collect(greatest, target, mask)
                continue
            for value in filter(None, value_counts(pixels)[0].tolist()):
                mask = pixels == value
                box = _bounding_box(mask)
                self._collect(value, target[box], mask[box])

    def _collect(self, value: int, target: Array, mask: Array) -> None:
        self._patches[value].append(_Patch(target, np.packbits(mask)))
        self.sizes[value] += int(np.count_nonzero(mask))

    def paint(self) -> None:
        """Write the masks into their label maps. Of two equal sizes, the higher value wins."""
        covered: set[int] = set()
        for value in sorted(self._patches, key=lambda value: (-self.sizes[value], value)):
            for patch in self._patches[value]:
                mask = patch.mask()
                shared = patch.target[mask & (patch.target != 0) & (patch.target != value)]
                if shared.size:
                    self.overlap += shared.size
                    covered.update(value_counts(shared)[0].tolist())
                np.copyto(patch.target, value, where=mask)
        self.hidden = sorted(
            value
            for value in covered
            if not any((patch.target == value).any() for patch in self._patches[value])
        )


def _bounding_box(pixels: Array) -> tuple[slice, slice]:
    rows = np.flatnonzero(pixels.any(axis=1))
    if not rows.size:
        return slice(0), slice(0)
    band = slice(rows[0], rows[-1] + 1)
    columns = np.flatnonzero(pixels[band].any(axis=0))
    return band, slice(columns[0], columns[-1] + 1)

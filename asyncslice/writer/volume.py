"""One patient's predictions, on their way from windows to a file's voxels."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from itertools import pairwise

import numpy as np

from asyncslice.tensors import as_numpy
from asyncslice.writer.blending import Plane, Slab
from asyncslice.writer.devices import Device, Values, device_of, dtype_name, is_float
from asyncslice.writer.files import FileVolume
from asyncslice.writer.labels import Labelling
from asyncslice.writer.regrid import Depths, Part, Regrid
from asyncslice.writer.windows import Cover, Key

# The planes that are held beside the slabs, while a stored slice is made.
_SPARE_PLANES = 2
_WEIGHT_BYTES = 4


class PartialVolume:
    """Gathers windows in slabs of the resampled grid, and turns those into stored slices.

    A slab is finished as soon as it has all its windows, and its planes are dropped once their
    slices are made. So windows that come in order keep only one layer of them in memory.

    Args:
        file: Takes the slices that are finished.
        nearest_axis: An axis along which the dataset did not interpolate.
        weights: `window_weights`, with a cache that all patients share.
        example: One window's predictions. No large array is made before the first `place`.

    Attributes:
        device: Where the arithmetic is done. What is held follows, if it is changed.
        missing: The keys of the windows that are still to come.
    """

    def __init__(
        self,
        cover: Cover,
        file: FileVolume,
        labelling: Labelling,
        nearest_axis: int | None,
        weights: Callable[[Device, tuple[int, ...], bool], Values],
        example: Values,
    ) -> None:
        self.cover, self.file = cover, file
        self.missing, self.device = set(cover.starts), device_of(example)
        self._labelling, self._nearest_axis, self._weights = labelling, nearest_axis, weights
        self._channels, self._is_label = len(example), labelling.gives_labels(example)
        self._value_bytes = np.dtype(labelling.working_dtype(example)).itemsize
        self._shape: list[int] = cover.layout.resampled.tolist()
        voxel_bytes = self._channels * self._value_bytes + _WEIGHT_BYTES
        self._plane_bytes = math.prod(self._shape[1:]) * voxel_bytes
        self._regrid: Regrid | None = None  # It is made with the first slice.
        self._depths = Depths(cover.layout, nearest_axis)

        firsts = Counter(start[0] for start in cover.starts.values())
        edges = {edge for first in firsts for edge in (first, first + cover.size[0])}
        self._edges: list[int] = np.unique(np.clip(list(edges), 0, self._shape[0])).tolist()
        self._slabs: dict[range, Slab] = {}
        self._lacking: Counter[range] = Counter()  # By slab, how many windows are still to come.
        for first, count in firsts.items():
            self._lacking.update(dict.fromkeys(self._slabs_cut(first), count))
        self._expected = {plane for slab in self._lacking for plane in slab}
        self._planes: dict[int, Plane] = {}
        self._waiting: dict[int, set[int]] = defaultdict(set)  # By plane, the slices that need it.
        for position, planes in enumerate(self._depths.shares):
            for plane in planes:
                self._waiting[plane].add(position)

    def file_bytes_needed(self) -> int:
        """Return the memory that `file` is still to take on the host."""
        each = 1 if self._labelling.takes_scores else self._value_bytes
        return 0 if self._regrid else math.prod(self.file.shape) * each

    def blending_bytes_needed(self, keys: Iterable[Key]) -> int:
        """Return the further memory that some windows take on the device."""
        starts = [self.cover.starts[key] for key in keys if key in self.missing]
        slabs = {
            slab for first in {start[0] for start in starts} for slab in self._slabs_cut(first)
        }
        planes = sum(map(len, slabs - self._slabs.keys())) if self.cover.overlaps else 0
        planes += 0 if self._regrid else _SPARE_PLANES
        return planes * self._plane_bytes

    def blending_bytes_held(self) -> int:
        """Return the memory that slabs and planes take on the device now."""
        return (sum(map(len, self._slabs)) + len(self._planes)) * self._plane_bytes

    def place(self, key: Key, predictions: Values) -> None:
        """Put in the (C, D, H, W) predictions for a window, unless it has come before."""
        if key not in self.missing:
            return
        self.missing.remove(key)
        start = self.cover.starts[key]
        with self.device.computing():
            for slab in self._slabs_cut(start[0]):
                self._lacking[slab] -= 1
                if self.cover.overlaps:
                    self._blend(slab, start, predictions)
                    if not self._lacking[slab]:
                        self._finish(slab, self._slabs.pop(slab).finish(self.device))
                else:  # One plane at a time, so that no copy of a whole volume is made.
                    self._finish(slab, (self._plane(at, start, predictions) for at in slab))

    def flush(self) -> None:
        """Make the unfinished slices too, from the windows that have come."""
        self._expected = {plane for slab in self._slabs for plane in slab}
        with self.device.computing():
            for slab in list(self._slabs):
                self._finish(slab, self._slabs.pop(slab).finish(self.device))
            for plane in list(self._planes):
                self._make_slices(plane)

    def _slabs_cut(self, first: int) -> list[range]:
        """Return the slabs of a window that begins at a plane."""
        ends = max(first, 0), min(first + self.cover.size[0], self._shape[0])
        low, high = (bisect_left(self._edges, plane) for plane in ends)
        return [range(*pair) for pair in pairwise(self._edges[low : high + 1])]

    def _overlap(self, start: list[int]) -> tuple[tuple[slice, slice], tuple[slice, slice]]:
        """Return the part of a plane that a window covers, and where in the window that lies."""
        rows, columns = (
            slice(max(first, 0), min(first + side, length))
            for first, side, length in zip(
                start[1:], self.cover.size[1:], self._shape[1:], strict=True
            )
        )
        return (rows, columns), (_shifted(rows, -start[1]), _shifted(columns, -start[2]))

    def _blend(self, slab: range, start: list[int], predictions: Values) -> None:
        device = self.device
        region, inside = self._overlap(start)
        depths = _shifted(slab, -start[0])
        values = self._labelling.prepared(device, predictions[:, depths, *inside]).swapaxes(0, 1)
        weights = self._weights(device, self.cover.size, is_float(values))[depths, :, *inside]
        if slab not in self._slabs:
            shape = (len(slab), self._channels, *self._shape[1:])
            self._slabs[slab] = Slab(device, shape, values, weights)
        self._slabs[slab].add(device, region, values, weights)

    def _plane(self, plane: int, start: list[int], predictions: Values) -> Plane:
        """Return a plane that one window alone shows."""
        region, inside = self._overlap(start)
        values = self._labelling.prepared(self.device, predictions[:, plane - start[0], *inside])
        if list(values.shape[1:]) == self._shape[1:]:
            return Plane(values, None)
        whole = self.device.zeros((self._channels, *self._shape[1:]), dtype_name(values))
        covered = self.device.zeros(tuple(self._shape[1:]), "bool")
        whole[:, *region], covered[region] = values, True
        return Plane(whole, covered)

    def _finish(self, slab: range, planes: Iterable[Plane]) -> None:
        for number, plane in zip(slab, planes, strict=True):
            self._expected.remove(number)
            if self._waiting[number]:
                self._planes[number] = plane
                self._make_slices(number)
        for number in self._planes.keys() & slab:
            # A view would keep its whole slab, or the caller's array, in memory.
            values, covered = self._planes[number]
            copied = self.device.xp.asarray(values, device=values.device, copy=True)
            self._planes[number] = Plane(copied, covered)

    def _make_slices(self, plane: int) -> None:
        """Make the slices that need a plane, and lack no other."""
        for position in list(self._waiting[plane]):
            needed = self._depths.shares[position]
            if self._expected.isdisjoint(needed):
                self._make_slice(position)
                for number in needed:
                    self._waiting[number].remove(position)
                    if not self._waiting[number]:
                        self._planes.pop(number, None)

    def _make_slice(self, position: int) -> None:
        nearest = self._planes.get(self._depths.nearest[position])
        if nearest is None:
            return
        device, layout = self.device, self.cover.layout
        if self._regrid is None or self._regrid.device != device:
            self._regrid = Regrid(device, layout, self._nearest_axis, self._channels)
        regrid, covered = self._regrid, None
        if self._labelling.takes_scores:
            # Voxels that no window reached hold 0, which changes no choice beside them.
            parts = self._parts(position, lambda plane: plane.values)
            values = regrid.choices(parts, self._labelling.choose)[None]
        elif self._is_label:
            values = regrid.nearest(device.put(nearest.values))
        else:
            values = self._interpolated(regrid, position)
        if nearest.covered is not None:
            covered = as_numpy(regrid.nearest(device.put(nearest.covered)))
        values = as_numpy(values)
        depth, row, column = layout.origin.tolist()
        saved = self._labelling.saved_labels(values) if self._is_label else values
        self.file.put((depth + position, row, column), saved, covered)

    def _interpolated(self, regrid: Regrid, position: int) -> Values:
        """Return a stored slice's floats. Voxels that no window reached do not count."""
        values = regrid.linear(self._parts(position, lambda plane: plane.values))
        planes = (self._planes.get(number) for number in self._depths.shares[position])
        if all(plane is None or plane.covered is None for plane in planes):
            return values
        return values / regrid.linear(self._parts(position, self._coverage))

    def _coverage(self, plane: Plane) -> Values:
        covered = np.ones(self._shape[1:], bool) if plane.covered is None else plane.covered
        return self.device.put(covered, "float32")[None]

    def _parts(self, position: int, values_of: Callable[[Plane], Values]) -> list[Part]:
        return [
            Part(share, self.device.put(values_of(self._planes[number])))
            for number, share in self._depths.shares[position].items()
            if number in self._planes
        ]


def _shifted(span: slice | range, offset: int) -> slice:
    return slice(span.start + offset, span.stop + offset)

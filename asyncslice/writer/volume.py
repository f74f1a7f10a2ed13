"""One patient's predictions, gathered in the voxel order of its source file."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np

from asyncslice.alignment.orientation import reorient
from asyncslice.grid import Array, Geometry
from asyncslice.statistics import smallest_label_dtype
from asyncslice.writer.blending import MeanPlane, NearestPlane
from asyncslice.writer.regrid import Regrid
from asyncslice.writer.windows import Key, Windows

_FLOAT64_EXACT = 2**53


class FileVolume:
    """Takes stored slices, and undoes their orientation.

    Attributes:
        voxels: (c, z, y, x), as they will stand in the file.
    """

    def __init__(
        self, geometry: Geometry, plane: str, channels: int, is_label: bool, fill: float
    ) -> None:
        self.geometry = geometry
        self._plane = plane
        # Label maps are held in the type that they are saved in, often an eighth of int64.
        self._range = (int(fill), int(fill)) if is_label else None
        dtype = np.float32 if self._range is None else _label_dtype(*self._range)
        x, y, z = (geometry.shape[axis] for axis, _ in geometry.orientation)
        self.voxels: Array = np.full((channels, z, y, x), fill, dtype)

    def put(self, position: int, values: Array, covered: Array) -> None:
        """Set the `covered` voxels of a slice to its (C, H, W) `values`."""
        self._widen(values)
        stack = self.geometry.stack(reorient(self.voxels, self.geometry.orientation), self._plane)
        np.copyto(stack[:, position], values, "unsafe", True if covered.all() else covered)

    def _widen(self, values: Array) -> None:
        if self._range is None:
            dtype = np.promote_types(self.voxels.dtype, values.dtype)
        else:
            low, high = self._range
            self._range = min(low, int(values.min())), max(high, int(values.max()))
            dtype = _label_dtype(*self._range)
        self.voxels = self.voxels.astype(dtype, copy=False)


class PartialVolume:
    """Gathers windows in the planes of the resampled grid, and turns those into stored slices.

    A slice is made as soon as its planes have all their windows, and a plane is dropped once its
    slices are made. So windows that come in order keep only one layer of them in memory.

    Attributes:
        missing: The windows that are still to come, and where each begins.
    """

    def __init__(self, windows: Windows, patient: str, file: FileVolume, argmax: bool) -> None:
        self.file = file
        self.layout = layout = windows.layout(patient)
        self.missing = windows.starts(patient, layout)
        self._windows, self._argmax = windows, argmax
        self._regrid = Regrid(layout)
        self._planes: dict[int, NearestPlane] = {}
        # By plane: how many windows it still lacks, and the slices that wait for it.
        self._lacking: Counter[int] = Counter()
        for first, count in Counter(start[0] for start in self.missing.values()).items():
            self._lacking.update(dict.fromkeys(range(first, first + layout.size[0]), count))
        self._waiting: dict[int, set[int]] = defaultdict(set)
        for position in range(layout.stored[0]):
            for plane in self._regrid.shares(position):
                self._waiting[plane].add(position)

    def place(self, key: Key, values: Array) -> None:
        """Put in the (C, D, H, W) prediction for a window, unless that has come before."""
        if key not in self.missing:
            return
        values = self._typed(values)
        kind, weights = self._blending(values)
        start, shape = self.missing.pop(key), self.layout.resampled.tolist()
        (planes, *region), kept = zip(*map(_overlap, start, values.shape[1:], shape), strict=True)
        values, weights = values[:, *kept], weights[kept]
        for depth, plane in enumerate(range(planes.start, planes.stop)):
            self._lacking[plane] -= 1
            if not self._waiting[plane]:
                continue
            if plane not in self._planes:
                self._planes[plane] = kind(shape[1:], values, weights)
            with np.errstate(all="ignore"):
                self._planes[plane].add((region[0], region[1]), values[:, depth], weights[depth])
            if not self._lacking[plane]:
                self._finish_slices(plane)

    def flush(self) -> None:
        """Make the unfinished slices too, from the windows that have come."""
        for position in {one for plane in self._planes for one in self._waiting[plane]}:
            self._make_slice(position)

    def _typed(self, values: Array) -> Array:
        if values.dtype.kind != "f" and not self._argmax:
            dtype = smallest_label_dtype(int(values.min()), int(values.max()))
        else:
            dtype = np.dtype(np.float64 if values.dtype == np.float64 else np.float32)
        return values.astype(dtype, copy=False)

    def _blending(self, values: Array) -> tuple[type[NearestPlane], Array]:
        if not self._windows.tiled:
            return NearestPlane, np.ones(values.shape[1:], bool)
        if values.dtype.kind == "f":
            return MeanPlane, self._windows.gaussian_weights
        return NearestPlane, self._windows.closeness

    def _finish_slices(self, plane: int) -> None:
        for position in list(self._waiting[plane]):
            needed = self._regrid.shares(position)
            if any(self._lacking[one] for one in needed):
                continue
            self._make_slice(position)
            for one in needed:
                self._waiting[one].remove(position)
                if not self._waiting[one]:
                    self._planes.pop(one, None)

    def _make_slice(self, position: int) -> None:
        plane = self._planes.get(self._regrid.nearest_plane(position))
        if plane is None:
            return
        with np.errstate(all="ignore"):
            if plane.is_label:
                values = self._regrid.nearest(plane.values())
            else:
                values = self._regrid.linear(position, self._planes, finite=self._argmax)
        if self._argmax:
            values = values.argmax(0)[None]
        self.file.put(position, values, self._regrid.nearest(plane.covered()))


def _overlap(start: int, size: int, length: int) -> tuple[slice, slice]:
    """The part of an axis that a window covers, and where in the window that lies."""
    first, end = max(start, 0), min(start + size, length)
    return slice(first, end), slice(first - start, end - start)


def _label_dtype(low: int, high: int) -> np.dtype[Any]:
    dtype = smallest_label_dtype(low, high)
    # Many viewers cannot open 64-bit integers, so those are the last resort.
    exact_as_float = max(-low, high) <= _FLOAT64_EXACT
    return np.dtype(np.float64) if dtype == np.int64 and exact_as_float else dtype

"""One patient's predictions, gathered in the voxel order of its source file."""

from typing import Any

import numpy as np

from asyncslice.alignment.orientation import reorient
from asyncslice.grid import Array, Geometry
from asyncslice.statistics import smallest_label_dtype

_FLOAT64_EXACT = 2**53


class PartialVolume:
    """Takes slices as the dataset delivers them, and undoes their size and orientation.

    Attributes:
        voxels: (c, z, y, x), as they will stand in the file.
        missing: The slices that are still to come, by their index in the source file.
    """

    def __init__(
        self, geometry: Geometry, plane: str, wanted: Array, like: Array, fill: float
    ) -> None:
        self.geometry = geometry
        self.missing: set[int] = set(wanted.tolist())
        self._plane = plane
        # Label maps are held in the type that they are saved in, often an eighth of int64.
        self._range = None if like.dtype.kind == "f" else (int(fill), int(fill))
        dtype = np.float32 if self._range is None else _label_dtype(*self._range)
        x, y, z = (geometry.shape[axis] for axis, _ in geometry.orientation)
        self.voxels: Array = np.full((len(like), z, y, x), fill, dtype)

    def place(self, index: int, values: Array) -> None:
        """Put in the (C, H, W) prediction for a slice, unless that has come before."""
        if index not in self.missing:
            return
        _, *stored_size = self.geometry.stack_shape(self._plane)
        (rows, columns), placed = zip(*map(centre, stored_size, values.shape[1:]), strict=True)
        values = values[:, *placed]
        self._widen(values)
        stack = self.geometry.stack(reorient(self.voxels, self.geometry.orientation), self._plane)
        if self.geometry.is_flipped(self._plane):
            stack = stack[:, ::-1]
        stack[:, index, rows, columns] = values
        self.missing.remove(index)

    def _widen(self, values: Array) -> None:
        if self._range is None:
            dtype = np.promote_types(self.voxels.dtype, values.dtype)
        else:
            low, high = self._range
            self._range = min(low, int(values.min())), max(high, int(values.max()))
            dtype = _label_dtype(*self._range)
        self.voxels = self.voxels.astype(dtype, copy=False)


def _label_dtype(low: int, high: int) -> np.dtype[Any]:
    dtype = smallest_label_dtype(low, high)
    # Many viewers cannot open 64-bit integers, so those are the last resort.
    exact_as_float = max(-low, high) <= _FLOAT64_EXACT
    return np.dtype(np.float64) if dtype == np.int64 and exact_as_float else dtype


def centre(stored: int, wanted: int) -> tuple[slice, slice]:
    """The part of a stored axis that is kept, and where in the delivered axis it lies."""
    kept = min(stored, wanted)
    source, target = (stored - kept) // 2, (wanted - kept) // 2
    return slice(source, source + kept), slice(target, target + kept)

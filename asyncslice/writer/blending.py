"""One plane of the resampled grid, put together from the windows that cut it."""

import math
from collections.abc import Sequence

import numpy as np

from asyncslice.grid import Array

Region = tuple[slice, slice]

# As in MONAI's sliding_window_inference: sigma as a share of the side, and the least weight.
_SIGMA = 0.125
_LEAST_WEIGHT = 1e-3
# In voxels. They are incommensurable, so no two tiles are ever equally near to a voxel.
_TIE_BREAKS = (1e-3, 1e-3 * math.sqrt(2), 1e-3 * math.sqrt(3))


def gaussian_weights(size: Sequence[int]) -> Array:
    """How much each voxel of a (depth, height, width) tile counts in a `MeanPlane`."""
    return np.maximum(_gaussian(size, (0, 0, 0)), _LEAST_WEIGHT).astype(np.float32)


def closeness(size: Sequence[int]) -> Array:
    """How near each voxel of a tile is to its centre, for a `NearestPlane`."""
    return _gaussian(size, _TIE_BREAKS)


def _gaussian(size: Sequence[int], offsets: Sequence[float]) -> Array:
    depth, height, width = (
        np.exp(-0.5 * ((np.arange(side) - (side - 1) / 2 + offset) / (_SIGMA * side)) ** 2)
        for side, offset in zip(size, offsets, strict=True)
    )
    weights: Array = depth[:, None, None] * height[:, None] * width
    return weights


class NearestPlane:
    """Each voxel takes the value of the window that weighs most there. Labels cannot be averaged.

    Args:
        shape: Height and width.
        values, weights: Examples of what `add` will be given.
    """

    def __init__(self, shape: Sequence[int], values: Array, weights: Array) -> None:
        self.is_label = values.dtype.kind != "f"
        self._values = np.zeros((len(values), *shape), values.dtype)
        self._weights = np.zeros(shape, weights.dtype)

    def add(self, region: Region, values: Array, weights: Array) -> None:
        """Take a window's (C, h, w) values, with their (h, w) weights above 0."""
        dtype = np.promote_types(self._values.dtype, values.dtype)
        self._values = self._values.astype(dtype, copy=False)
        self._combine(self._values[:, *region], self._weights[region], values, weights)

    def covered(self) -> Array:
        """The voxels that some window has reached."""
        return self._weights > 0

    def values(self) -> Array:
        """(C, H, W), with 0 where nothing is covered."""
        return self._values

    def _combine(self, held: Array, held_weights: Array, values: Array, weights: Array) -> None:
        wins = weights > held_weights
        np.copyto(held, values, where=True if wins.all() else wins)
        np.maximum(held_weights, weights, out=held_weights)


class MeanPlane(NearestPlane):
    """Each voxel takes the weighted mean of all windows."""

    def values(self) -> Array:
        mean: Array = self._values / np.where(self.covered(), self._weights, 1)
        return mean

    def _combine(self, held: Array, held_weights: Array, values: Array, weights: Array) -> None:
        held += values * weights
        held_weights += weights

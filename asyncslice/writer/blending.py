"""Blending windows into slabs: runs of planes of the resampled grid that the same windows cut.

Slabs and windows are (depth, channels, height, width), and weights (depth, 1, height, width).
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from asyncslice.grid import Array
from asyncslice.writer.devices import Device, Values, dtype_name, is_float

Region = tuple[slice, slice]

# As in MONAI's sliding_window_inference: sigma as a share of the side, and the least weight.
_SIGMA = 0.125
_LEAST_WEIGHT = 1e-3
# In voxels. They are incommensurable, so no two tiles are ever equally near to a voxel.
_TIE_BREAKS = (1e-3, 1e-3 * math.sqrt(2), 1e-3 * math.sqrt(3))


class Plane(NamedTuple):
    """A finished plane of the resampled grid.

    Attributes:
        values: (C, H, W), with 0 where no window reached.
        covered: (H, W), true where a window reached; None if that is everywhere.
    """

    values: Values
    covered: Values | None


class Slab:
    """Floats become the weighted mean of all windows. Labels come from the window that weighs most.

    Args:
        values, weights: Examples of what `add` will be given.
    """

    def __init__(
        self, device: Device, shape: tuple[int, ...], values: Values, weights: Values
    ) -> None:
        self._values = device.zeros(shape, dtype_name(values))
        self._weights = device.zeros((shape[0], 1, *shape[2:]), dtype_name(weights))

    def add(self, device: Device, region: Region, values: Values, weights: Values) -> None:
        """Take in a window's values, at a region of each plane."""
        dtype = np.promote_types(dtype_name(self._values), dtype_name(values)).name
        self._values, self._weights = device.put(self._values, dtype), device.put(self._weights)
        held, held_weights = self._values[..., *region], self._weights[..., *region]
        if is_float(values):
            device.add_product(held, values, weights)
            held_weights += weights
        else:
            held[...] = device.xp.where(weights > held_weights, values, held)
            device.xp.maximum(held_weights, weights, out=held_weights)

    def finish(self, device: Device) -> list[Plane]:
        """Return the planes. The slab takes no windows afterwards."""
        values, weights = device.put(self._values), device.put(self._weights)
        is_covered = bool(device.xp.amin(weights) > 0)
        covered = [None] * len(values) if is_covered else weights[:, 0] > 0
        if is_float(values):
            values /= weights.clip(min=_LEAST_WEIGHT / 2)  # Uncovered voxels stay 0.
        return list(map(Plane, values, covered))


def window_weights(device: Device, size: tuple[int, ...], for_floats: bool) -> Values:
    """Return how much each voxel of a (depth, height, width) window counts: most at the centre."""
    if for_floats:
        weights: Array = np.maximum(_gaussian(size, (0, 0, 0)), _LEAST_WEIGHT).astype(np.float32)
    else:  # Ranks keep the order of float64, which some devices lack.
        order = _gaussian(size, _TIE_BREAKS).argsort(axis=None)
        weights = (order.argsort() + 1).astype(np.int32).reshape(size)
    return device.put(weights[:, None])


def _gaussian(size: Sequence[int], offsets: Sequence[float]) -> Array:
    depth, height, width = (
        np.exp(-0.5 * ((np.arange(side) - (side - 1) / 2 + offset) / (_SIGMA * side)) ** 2)
        for side, offset in zip(size, offsets, strict=True)
    )
    weights: Array = depth[:, None, None] * height[:, None] * width
    return weights

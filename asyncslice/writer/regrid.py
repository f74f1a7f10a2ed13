"""From the planes of a resampled grid back to stored slices."""

from collections.abc import Mapping

import numpy as np

from asyncslice.dataset.layout import Layout
from asyncslice.grid import Array
from asyncslice.read import resample
from asyncslice.writer.blending import NearestPlane


class Regrid:
    """The inverse of a layout's spacing or resizing, onto the recorded grid."""

    def __init__(self, layout: Layout) -> None:
        self._shape = tuple(layout.stored[1:].tolist())
        self._keeps_slices = bool((layout.step[1:] == 1).all())
        scale = layout.resampled / (layout.stored - 2 * layout.shift)
        first = (0.5 - layout.shift) * scale - 0.5
        self._nearest = [
            # In float32, as torch has it, so that ties between two voxels fall the same way.
            ((np.arange(stored) + 0.5 - shift).astype(np.float32) * np.float32(factor))
            .astype(np.int64)
            .clip(0, resampled - 1)
            for stored, resampled, shift, factor in zip(
                layout.stored, layout.resampled, layout.shift, scale, strict=True
            )
        ]
        depths = first[0] + np.arange(layout.stored[0]) * scale[0]
        self._depths = depths.clip(0, layout.resampled[0] - 1).tolist()
        self._matrix = np.diag([scale[2], scale[1], 1, 1])
        self._matrix[:2, 3] = first[:0:-1] + 1  # For the border that `_enlarged` adds.

    def shares(self, position: int) -> dict[int, float]:
        """The one or two planes that a stored slice lies between, and the weight of each."""
        below, fraction = divmod(self._depths[position], 1)
        shares = {int(below): 1 - fraction, int(below) + 1: fraction}
        return {plane: share for plane, share in shares.items() if share}

    def nearest_plane(self, position: int) -> int:
        """The plane that a stored slice lies in."""
        return int(self._nearest[0][position])

    def nearest(self, values: Array) -> Array:
        """A plane's (..., H, W) values on the stored slice's grid."""
        if self._keeps_slices:
            return values
        return values.take(self._nearest[1], axis=-2).take(self._nearest[2], axis=-1)

    def linear(self, position: int, planes: Mapping[int, NearestPlane], finite: bool) -> Array:
        """A stored slice's (C, H, W) values. Voxels that no window covers do not count.

        Args:
            finite: Bound infinite values, such as masked logits, which would interpolate to NaN.
        """
        shares = self.shares(position)
        parts = [(share, planes[plane]) for plane, share in shares.items() if plane in planes]
        if self._keeps_slices and len(parts) == 1:
            return parts[0][1].values()
        values = np.asarray(sum(share * plane.values() for share, plane in parts))
        if finite:
            values.clip(-1e30, 1e30, out=values)
        values = self._enlarged(values)
        if len(parts) < len(shares) or not all(plane.covered().all() for _, plane in parts):
            covered = np.asarray(sum(share * plane.covered() for share, plane in parts))
            values /= self._enlarged(covered[None].astype(values.dtype))
        return values

    def _enlarged(self, values: Array) -> Array:
        if self._keeps_slices:
            return values
        # A rounded size can leave stored voxels beyond the resampled grid, where its edge repeats.
        bordered = np.pad(values[:, None], ((0, 0), (0, 0), (1, 1), (1, 1)), "edge")
        return resample(bordered, self._matrix, (1, *self._shape), nearest=False, fill=0)[:, 0]

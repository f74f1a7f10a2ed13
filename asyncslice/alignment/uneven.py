"""Putting unevenly spaced slices onto even steps."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from asyncslice.alignment.orientation import (
    UNCHANGED,
    Orientation,
    nearest_orientation,
    reorient,
    reoriented_grid,
)
from asyncslice.formats.grids import TOLERANCE, coincide, is_regular
from asyncslice.formats.scan import Scan
from asyncslice.grid import Array
from asyncslice.statistics import within

_ON_A_SLICE = 1e-4  # In steps.


@dataclass(frozen=True, kw_only=True, eq=False)
class EvenScan(Scan):
    """Another scan's slices at even steps: interpolated linearly, or for labels the nearest.

    Attributes:
        orientation: Turns the voxels of `source` into the order of the series.
        sources: For each even slice, where it lies among the source's, as a fractional index.
    """

    source: Scan
    orientation: Orientation
    sources: Array
    is_label: bool

    def read(self) -> Array:
        acquired = reorient(self.source.read(), self.orientation)
        if self.is_label:
            return acquired[:, _nearest(self.sources)]
        voxels = np.empty((self.channels, *self.shape[::-1]), self.dtype)
        for z, place in enumerate(self.sources.tolist()):
            voxels[:, z] = self._interpolate(acquired, place)
        return voxels

    def read_segments(self, values: Sequence[int]) -> Iterator[tuple[int, Array]]:
        axis, sign = self.orientation[2]
        if axis != 2:
            yield from super().read_segments(values)
            return
        nearest = _nearest(self.sources)
        for z, pixels in self.source.read_segments(values):
            turned = reorient(pixels[None, None], self.orientation)[0, 0]
            index = z if sign > 0 else self.source.shape[2] - 1 - z
            yield from ((target, turned) for target in np.flatnonzero(nearest == index).tolist())

    def _interpolate(self, acquired: Array, place: float) -> Array:
        nearest = acquired[:, _nearest(np.array(place))]
        if abs(place - round(place)) < _ON_A_SLICE:
            return nearest
        below, above = acquired[:, math.floor(place)], acquired[:, math.ceil(place)]
        with np.errstate(invalid="ignore"):
            values = below + (above.astype(np.float64) - below) * (place % 1)
        if self.padding is None:
            return np.asarray(values)
        # Padding is no measurement, so nothing is blended with it.
        return np.where(within(below, self.padding) | within(above, self.padding), nearest, values)


def even_out(
    scan: Scan, series: Scan, is_label: bool, orientation: Orientation = UNCHANGED
) -> EvenScan:
    """The voxels of `scan`, which has a slice for each of an uneven `series`, at its usual step."""
    assert series.uneven is not None
    heights = series.uneven.heights
    steps = np.arange(math.floor(heights[-1] + TOLERANCE) + 1)
    sources = np.interp(steps, heights, np.arange(len(heights)))
    nearest = _nearest(sources)
    # A file's number goes to one slice only: that which shows it, and lies nearest to it.
    is_own = np.rint(heights[nearest]).clip(max=steps[-1]) == steps
    numbers = tuple(
        tuple(volume[index] if own else None for index, own in zip(nearest, is_own, strict=True))
        for volume in scan.instance_numbers
    )
    gaps = np.diff(heights) * (step := np.linalg.norm(series.affine[:3, 2]))
    passed_over = len(heights) - len(set(nearest.tolist()))
    warning = (
        f"{scan.path} has steps of {gaps.min():.4g} to {gaps.max():.4g} mm between its "
        f"{len(heights)} slices, and is resampled to {len(steps)} slices {step:.4g} mm apart."
    ) + (f" Masks lose what only {passed_over} of the thin slices show." if passed_over else "")
    facts: dict[str, Any] = {field.name: getattr(scan, field.name) for field in fields(Scan)} | {
        "parts": scan.files,
        "shape": (*series.shape[:2], len(steps)),
        "affine": series.affine,
        "stated_affine": None,
        "placed": True,
        "dtype": scan.dtype if is_label else np.result_type(scan.dtype, np.float32),
        "instance_numbers": numbers,
        "uneven": None,
        "warnings": scan.warnings | ({} if is_label else {"uneven slices": warning}),
    }
    return EvenScan(
        source=scan, orientation=orientation, sources=sources, is_label=is_label, **facts
    )


def slice_by_slice_orientation(mask: Scan, series: Scan) -> Orientation | None:
    """How to turn a mask that was drawn on an uneven series' own slices; None for any other.

    Formats with one spacing cannot say where such slices lie. Tools keep the first slice's place
    and make up a step, so resampling by the mask's affine would put it on the wrong slices.
    """
    assert series.uneven is not None
    if not (mask.placed and is_regular(mask.affine)):
        return None
    orientation = nearest_orientation(mask.affine, series.affine)
    shape, affine = reoriented_grid(mask.shape, mask.affine, orientation)
    is_even_grid = shape[2] == math.floor(series.uneven.heights[-1] + TOLERANCE) + 1
    if shape != series.shape or (is_even_grid and coincide(series.affine, affine, shape)):
        return None
    for index in (0, shape[2] - 1):
        ends = _from_slice(series.affine, series.uneven.heights[index]), _from_slice(affine, index)
        if coincide(*ends, (*shape[:2], 1)):
            return orientation
    return None


def _from_slice(affine: Array, z: float) -> Array:
    """The affine of the same grid with its origin on slice `z`."""
    return np.column_stack([affine[:, :3], affine @ [0, 0, z, 1]])


def _nearest(places: Array) -> Array:
    """Halfway between two slices, the lower one is taken."""
    return np.ceil(places - 0.5 - _ON_A_SLICE).astype(np.intp)

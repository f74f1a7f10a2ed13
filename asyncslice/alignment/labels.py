"""Turning what was saved as a label map into integers."""

from collections.abc import Iterator

import numpy as np

from asyncslice.errors import ConversionError
from asyncslice.formats.scan import Scan
from asyncslice.grid import Array
from asyncslice.statistics import smallest_label_dtype

_ROUNDING = 0.05
# A value that was exactly at the limit may lie a little beyond it once saved as float32.
_SLACK = 1e-5
_INT32 = np.iinfo(np.int32)


def integer_labels(voxels: Array, scan: Scan, field: str, nan: float | None) -> tuple[Array, int]:
    """Return a file's (c, z, y, x) voxels as class values, and how many `nan` replaced."""
    if voxels.dtype.kind in "iu" and (scan.slope, scan.intercept) == (1, 0):
        return voxels, 0
    labels = np.empty(voxels.shape, np.uint8)
    replaced = 0
    for index in np.ndindex(voxels.shape[:2]):
        values = scaled(voxels[index], scan)
        if (nonfinite := ~np.isfinite(values)).any():
            if nan is None:
                raise ConversionError(
                    f"{scan.path} is a label map with NaN or infinite voxels. Pass --nan 0 to make "
                    "them background."
                )
            replaced += int(np.count_nonzero(nonfinite))
            values[nonfinite] = nan
        rounded = np.rint(values)
        low, high = rounded.min(), rounded.max()
        errors = np.abs(values - rounded)
        if errors.max() > _ROUNDING + _SLACK:
            raise _not_labels(
                scan, field, f"fractional values, such as {values.flat[errors.argmax()]:.4g}"
            )
        if low < _INT32.min or high > _INT32.max:
            raise _not_labels(scan, field, f"values too large for classes ({low:g} to {high:g})")
        needed = np.promote_types(labels.dtype, smallest_label_dtype(low, high))
        labels = labels.astype(needed, copy=False)
        labels[index] = rounded
    return labels, replaced


def mask_slices(mask: Array, value: int, scan: Scan) -> Iterator[tuple[int, Array]]:
    """Yield the z and pixels of each filled slice of a binary mask, with `value` inside."""
    marks: set[int] = set()
    for z, pixels in enumerate(mask):
        if pixels.any():
            inside = pixels != 0
            marks |= {int(pixels[inside].min()), int(pixels[inside].max())}
            if len(marks) > 1:
                raise ConversionError(
                    f"{scan.path} should be the binary mask of one class, but it holds both "
                    f"{min(marks)} and {max(marks)}. If it is a whole label map, match it with a "
                    "pattern that has no {class}."
                )
            yield z, inside * np.min_scalar_type(value).type(value)


def scaled(voxels: Array, scan: Scan) -> Array:
    """Return some of a file's voxels with its scaling applied, in float64 as nibabel does."""
    with np.errstate(over="ignore", invalid="ignore"):
        values = voxels.astype(np.float64)
        values *= scan.slope
        values += scan.intercept
    return values


def _not_labels(scan: Scan, field: str, problem: str) -> ConversionError:
    return ConversionError(
        f"{scan.path} is read as the label map {field!r}, but it holds {problem}. If it was "
        "resampled, do that again with nearest-neighbour interpolation. To keep it as an image "
        "field, such as a probability map, leave it out of the label fields: --label none does "
        "that for all."
    )

"""Turning what was saved as a label map into integers."""

import numpy as np

from asyncslice.errors import ConversionError
from asyncslice.formats.nifti.scan import Scan
from asyncslice.grid import Array

_ROUNDING = 0.05
# A value that was exactly at the limit may lie a little beyond it once saved as float32.
_SLACK = 1e-5
_INT32 = np.iinfo(np.int32)


def integer_labels(voxels: Array, scan: Scan, field: str, nan: float | None) -> tuple[Array, int]:
    """A file's (c, z, y, x) voxels as class values, and how many were replaced by `nan`."""
    if voxels.dtype.kind in "iu" and (scan.slope, scan.intercept) == (1, 0):
        return voxels, 0
    labels = np.empty(voxels.shape, np.uint8)
    replaced = 0
    for index in np.ndindex(voxels.shape[:2]):
        values = scaled(voxels[index], scan)
        finite = np.isfinite(values)
        if not finite.all():
            if nan is None:
                raise ConversionError(
                    f"{scan.path} is a label map with NaN or infinite voxels. Pass --nan 0 to make "
                    "them background."
                )
            replaced += finite.size - int(np.count_nonzero(finite))
            values[~finite] = nan
        rounded = np.rint(values)
        low, high = rounded.min(), rounded.max()
        errors = np.abs(values - rounded)
        if errors.max() > _ROUNDING + _SLACK:
            raise _not_labels(
                scan, field, f"fractional values, such as {values.flat[errors.argmax()]:.4g}"
            )
        if low < _INT32.min or high > _INT32.max:
            raise _not_labels(scan, field, f"values too large for classes ({low:g} to {high:g})")
        needed = np.promote_types(labels.dtype, _smallest_type(low, high))
        labels = labels.astype(needed, copy=False)
        labels[index] = rounded
    return labels, replaced


def paint_mask(label_map: Array, mask: Array, value: int, scan: Scan) -> int:
    """Write one class into a label map, and count the voxels that another class held."""
    overlap, marks = 0, set()
    for target, source in zip(label_map[0], mask[0], strict=True):
        if source.any():
            inside = source != 0
            marks |= {int(source[inside].min()), int(source[inside].max())}
            overlap += int(np.count_nonzero(target[inside]))
            target[inside] = value
    if len(marks) > 1:
        raise ConversionError(
            f"{scan.path} should be the binary mask of one class, but it holds both {min(marks)} "
            f"and {max(marks)}. If it is a whole label map, name it with --field label=PATTERN."
        )
    return overlap


def scaled(voxels: Array, scan: Scan) -> Array:
    """A copy of some of a file's voxels with its scaling applied, in float64 as nibabel does."""
    with np.errstate(over="ignore", invalid="ignore"):
        values = voxels.astype(np.float64)
        values *= scan.slope
        values += scan.intercept
    return values


def _smallest_type(low: float, high: float) -> str:
    if low >= 0 and high <= 255:
        return "uint8"
    return "int16" if low >= -32768 and high <= 32767 else "int32"


def _not_labels(scan: Scan, field: str, problem: str) -> ConversionError:
    return ConversionError(
        f"{scan.path} is read as the label map {field!r}, but it holds {problem}. If it was "
        "resampled, do that again with nearest-neighbour interpolation. To keep it as an image "
        "field, such as a probability map, pass --label none, or name only the true label maps "
        "with --label."
    )

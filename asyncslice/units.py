"""Millimetres from a NIfTI header. Opening a store needs this, so it does without nibabel."""

import math
import struct
from dataclasses import dataclass, replace

import numpy as np

from asyncslice.grid import Array, Geometry

_MILLIMETRES = {1: 1000.0, 3: 0.001}
# By header size: offset and format of dim[1:4], pixdim[1:4], xyzt_units, sform_code and srow.
_FIELDS = {
    348: ((42, "3h"), (80, "3f"), (123, "B"), (254, "h"), (280, "12f")),
    540: ((24, "3q"), (112, "3d"), (500, "i"), (348, "i"), (400, "12d")),
}
_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Lengths:
    """What turns the affine that a header states into millimetres.

    Attributes:
        unit: The header's unit of length, in millimetres.
        voxel_size: Set where the sform has unit scale and so contradicts the voxel size.
        spacing: The voxel size in millimetres.
    """

    unit: float
    voxel_size: tuple[float, ...] | None
    spacing: tuple[float, ...]

    @property
    def as_stated(self) -> bool:
        """Whether the header's affine needs no correction."""
        return self.unit == 1 and self.voxel_size is None

    def correct(self, affine: Array) -> Array:
        """Return the affine in millimetres."""
        corrected = affine @ np.diag([*(self.voxel_size or (1, 1, 1)), 1])
        corrected[:3] *= self.unit
        return np.asarray(corrected)


def header_lengths(header: bytes) -> Lengths:
    """Read the lengths of a NIfTI-1 or NIfTI-2 header."""
    order = "<" if int.from_bytes(header[:4], "little") == len(header) else ">"
    shape, sizes, (units,), (sform_code,), rows = (
        struct.unpack_from(order + form, header, offset) for offset, form in _FIELDS[len(header)]
    )
    unit = _MILLIMETRES.get(units & 7, 1.0)
    sizes = tuple(abs(size) if 0 < abs(size) < math.inf else 1.0 for size in sizes)
    voxel_size = None
    if 1 <= sform_code <= 5:
        scale = tuple(math.hypot(*rows[axis::4]) for axis in range(3))
        # The size along an axis of one voxel is often left at any value.
        stated = [size for size, count in zip(sizes, shape, strict=True) if count > 1]
        if all(map(_is_one, scale)) and not all(map(_is_one, stated)):
            voxel_size = sizes
            scale = tuple(factor * size for factor, size in zip(scale, sizes, strict=True))
        sizes = scale
    return Lengths(unit, voxel_size, tuple(size * unit for size in sizes))


def in_millimetres(geometry: Geometry) -> Geometry:
    """Correct a geometry whose affine is as its header states it; return any other as it is.

    Stores of format 1 may hold such affines.
    """
    if len(geometry.header) not in _FIELDS:
        return geometry
    lengths = header_lengths(geometry.header)
    if lengths.as_stated:
        return geometry
    spacing = [geometry.spacing[axis] for axis, _ in geometry.orientation]
    if np.allclose(spacing, lengths.spacing, rtol=_TOLERANCE / 10, atol=0):
        return geometry
    to_stored = geometry.from_source()
    affine = lengths.correct(np.array(geometry.affine) @ to_stored) @ np.linalg.inv(to_stored)
    return replace(geometry, affine=tuple(map(tuple, affine.tolist())))


def _is_one(length: float) -> bool:
    return abs(length - 1) <= _TOLERANCE

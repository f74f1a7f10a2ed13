"""A prediction's file: its voxels in the source's order, its header, and saving it in one step."""

import filecmp
import gzip
import math
import os
import uuid
import zlib
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from isal import igzip
from nibabel.nifti1 import Nifti1Header
from nibabel.nifti2 import Nifti2Header

from asyncslice.alignment.orientation import reorient
from asyncslice.errors import ConversionError
from asyncslice.formats.nifti.header import parse_header, raw_header, read_header_bytes
from asyncslice.formats.stream import Stream
from asyncslice.grid import Array, Geometry
from asyncslice.statistics import smallest_label_dtype

_FLOAT64_EXACT = 2**53
# The header's description. That of an incomplete file holds the checksum of its voxels.
_COMPLETE, _INCOMPLETE = b"asyncslice prediction", b"asyncslice incomplete prediction %08x"
# All else in a header, such as scaling, intent and display range, describes the source's values.
_SPATIAL_FIELDS = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z", "pixdim", "xyzt_units", "dim_info"),
)


class FileVolume:
    """Takes a patient's stored slices, and undoes their orientation.

    Args:
        is_label: Whether to hold the smallest type that is exact, and not floats.
    """

    def __init__(
        self, geometry: Geometry, plane: str, channels: int, is_label: bool, fill: float
    ) -> None:
        self._geometry, self._plane, self._fill = geometry, plane, fill
        self._range = (int(fill), int(fill)) if is_label else None
        x, y, z = (geometry.shape[axis] for axis, _ in geometry.orientation)
        self.shape = channels, z, y, x

    @cached_property
    def _voxels(self) -> Array:
        """Made on first use, when the writer has seen that there is room for them."""
        dtype = np.float32 if self._range is None else _label_dtype(*self._range)
        return np.full(self.shape, self._fill, dtype)

    def put(self, corner: tuple[int, int, int], values: Array, covered: Array | None) -> None:
        """Set (C, H, W) values from a (position, row, column) on: all, or the `covered` ones."""
        self._widen(values)
        (position, row, column), (height, width) = corner, values.shape[1:]
        stored = reorient(self._voxels, self._geometry.orientation)
        pixels = self._geometry.stack(stored, self._plane)[:, position]
        box = pixels[:, row : row + height, column : column + width]
        np.copyto(box, values, "unsafe", True if covered is None else covered)

    def save(self, path: Path, overwrite: bool, is_complete: bool = True) -> None:
        """Write the file. Whatever happens, `path` is never a part of it.

        Raises:
            FileExistsError: There is a file at `path`, and `overwrite` is off.
        """
        header = _make_header(self._geometry.header, self._voxels)
        header["descrip"] = (
            _COMPLETE if is_complete else _INCOMPLETE % zlib.crc32(self._voxels.data)
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
        try:
            with draft.open("xb") as file:
                # No name and no time go in, so equal predictions give equal files.
                with igzip.IGzipFile("", "wb", 2, file, mtime=0) as stream:  # type: ignore[no-untyped-call]
                    header.write_to(stream)
                    for plane in self._voxels.reshape(-1, math.prod(self._voxels.shape[2:])):
                        stream.write(plane.data.cast("B"))  # type: ignore[no-untyped-call]
                file.flush()
                os.fsync(file.fileno())
            if overwrite or not _link(draft, path):
                draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    def _widen(self, values: Array) -> None:
        if self._range is None:
            dtype = np.promote_types(self._voxels.dtype, values.dtype)
        else:
            low, high = self._range
            self._range = min(low, int(values.min())), max(high, int(values.max()))
            dtype = _label_dtype(*self._range)
        self._voxels = self._voxels.astype(dtype, copy=False)


def is_unedited_incomplete(path: Path) -> bool:
    """Return whether a file was saved as incomplete, and still has the voxels that it had then."""
    try:
        header: Any = raw_header(read_header_bytes(Stream.of(path)))
        with gzip.open(path) as stream:
            stream.seek(int(header["vox_offset"]))
            checksum = 0
            while block := stream.read(2**20):
                checksum = zlib.crc32(block, checksum)
    except (ConversionError, OSError, EOFError, ValueError, zlib.error):
        return False
    return bool(header["descrip"] == _INCOMPLETE % checksum)


def _link(draft: Path, path: Path) -> bool:
    """Give a draft a name that is free, in one step. Return False where links are not supported."""
    try:
        path.hardlink_to(draft)
    except OSError:
        if not os.path.lexists(path):
            return False
        # An equal file is no loss. It is there if a save was interrupted just as it ended.
        if not (path.is_file() and filecmp.cmp(draft, path, shallow=False)):
            raise FileExistsError(path) from None
    return True


def _label_dtype(low: int, high: int) -> np.dtype[Any]:
    dtype = smallest_label_dtype(low, high)
    # Many viewers cannot open 64-bit integers, so those are the last resort.
    exact_as_float = max(-low, high) <= _FLOAT64_EXACT
    return np.dtype(np.float64) if dtype == np.int64 and exact_as_float else dtype


def _make_header(block: bytes, voxels: Array) -> Any:
    """Copy the source's geometry unrepaired, so that any tool puts both files in one place."""
    source: Any = raw_header(block)
    parsed: Any = parse_header(block)
    kind: Any = Nifti2Header if isinstance(source, Nifti2Header) else Nifti1Header
    header = kind()
    header.set_data_dtype(voxels.dtype)
    header.set_data_shape(_file_shape(parsed.get_data_shape(), voxels))
    for field in _SPATIAL_FIELDS:
        header[field] = source[field]
    beyond_space = header["pixdim"][4 : header["dim"][0] + 1]
    beyond_space[~(beyond_space > 0)] = 1  # A 3D source need not have a step along these axes.
    header.set_slope_inter(1, 0)
    return header


def _file_shape(source: tuple[int, ...], voxels: Array) -> tuple[int, ...]:
    channels = len(voxels)
    if channels == math.prod(source[3:]):
        return source
    return source[:3] if channels == 1 else voxels.shape[::-1]

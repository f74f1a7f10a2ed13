"""A prediction's file: its name, its header, and writing it in one step."""

import math
import os
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from isal import igzip
from nibabel.nifti1 import Nifti1Header
from nibabel.nifti2 import Nifti2Header

from asyncslice.errors import ConversionError
from asyncslice.formats.nifti.header import parse_header, raw_header, read_header_bytes
from asyncslice.formats.stream import Stream
from asyncslice.grid import Array
from asyncslice.store.naming import file_stems

_DESCRIPTION = b"asyncslice prediction"
# All else in a header, such as scaling, intent and display range, describes the source's values.
_SPATIAL_FIELDS = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z", "pixdim", "xyzt_units", "dim_info"),
)


def file_names(patients: Sequence[str]) -> dict[str, str]:
    """`<id>.nii.gz`. An id that is no safe file name gives way to one that is."""
    return {patient: f"{stem}.nii.gz" for patient, stem in file_stems(patients).items()}


def is_prediction(path: Path) -> bool:
    """Whether `save_volume` wrote this file."""
    try:
        header: Any = raw_header(read_header_bytes(Stream.of(path)))
    except ConversionError:
        return False
    return bool(header["descrip"] == _DESCRIPTION)


def save_volume(path: Path, voxels: Array, source_header: bytes) -> None:
    """Write C-contiguous (c, z, y, x) voxels. Whatever happens, `path` is never half a file."""
    header = _make_header(source_header, voxels)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            # No name and no time go in, so equal predictions give equal files.
            with igzip.IGzipFile("", "wb", 2, file, mtime=0) as stream:  # type: ignore[no-untyped-call]
                header.write_to(stream)
                for plane in voxels.reshape(-1, math.prod(voxels.shape[2:])):
                    stream.write(plane.data.cast("B"))  # type: ignore[no-untyped-call]
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _make_header(block: bytes, voxels: Array) -> Any:
    """Fields are copied unrepaired, so that any tool puts the prediction where it puts the scan."""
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
    header["descrip"] = _DESCRIPTION
    return header


def _file_shape(source: tuple[int, ...], voxels: Array) -> tuple[int, ...]:
    channels = len(voxels)
    if channels == math.prod(source[3:]):
        return source
    return source[:3] if channels == 1 else voxels.shape[::-1]

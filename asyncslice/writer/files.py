"""A prediction's file: its name, its header, and writing it in one step."""

import math
import os
import re
import uuid
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from isal import igzip
from nibabel.nifti1 import Nifti1Header
from nibabel.nifti2 import Nifti2Header

from asyncslice.errors import ConversionError
from asyncslice.formats.nifti.header import parse_header, read_header_bytes
from asyncslice.grid import Array
from asyncslice.store.naming import folder_names

_DESCRIPTION = b"asyncslice prediction"
# All else in a header, such as scaling, intent and display range, describes the source's values.
_SPATIAL_FIELDS = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z", "pixdim", "xyzt_units", "dim_info"),
)
# A tilde marks the names that stand in for unsafe ids.
_SAFE = re.compile(r'(?!\.)[^\x00-\x1f/\\:*?"<>|~]+')
_LONGEST_BYTES = 240


def file_names(patients: Sequence[str]) -> dict[str, str]:
    """`<id>.nii.gz`. An id that is no safe file name gives way to its folder's name in a store."""
    substitutes = folder_names(patients)
    spellings = Counter(patient.lower() for patient in patients)

    def is_safe(patient: str) -> bool:
        return (
            _SAFE.fullmatch(patient) is not None
            and len(os.fsencode(patient)) <= _LONGEST_BYTES
            and spellings[patient.lower()] == 1
        )

    return {one: f"{one if is_safe(one) else substitutes[one]}.nii.gz" for one in patients}


def is_prediction(path: Path) -> bool:
    """Whether `save_volume` wrote this file."""
    try:
        header: Any = parse_header(read_header_bytes(path))
    except (ConversionError, ValueError):
        return False
    return bool(header["descrip"] == _DESCRIPTION)


def save_volume(path: Path, voxels: Array, source_header: bytes) -> None:
    """Write C-contiguous (c, z, y, x) voxels. Whatever happens, `path` is never half a file."""
    header = _make_header(parse_header(source_header), voxels)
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


def _make_header(source: Any, voxels: Array) -> Any:
    """Fields are copied one by one: going through an affine would round the qform anew."""
    kind: Any = Nifti2Header if isinstance(source, Nifti2Header) else Nifti1Header
    header = kind()
    header.set_data_dtype(voxels.dtype)
    header.set_data_shape(_file_shape(source.get_data_shape(), voxels))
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

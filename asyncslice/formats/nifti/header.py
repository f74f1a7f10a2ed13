"""Recognising, parsing and making the bytes of a NIfTI header."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.nifti1 import Nifti1Header, Nifti1PairHeader
from nibabel.nifti2 import Nifti2Header, Nifti2PairHeader

from asyncslice.errors import ConversionError
from asyncslice.formats.refusals import cut_in_header, not_a
from asyncslice.formats.stream import Stream
from asyncslice.grid import Array

_NIFTI1_SIZE, _NIFTI2_SIZE = 348, 540
_NIFTI1_LONGEST_AXIS = 32767
_CLASSES: dict[bytes, type[Nifti1Header]] = {
    b"n+1": Nifti1Header,
    b"ni1": Nifti1PairHeader,
    b"n+2": Nifti2Header,
    b"ni2": Nifti2PairHeader,
}
_QUATERNION = ("quatern_b", "quatern_c", "quatern_d")
# nibabel logs each harmless repair that it makes to a header.
_SILENT = logging.Logger(__name__, logging.CRITICAL + 1)


def read_header_bytes(stream: Stream) -> bytes:
    """The 348 or 540 bytes of a file's header."""
    return header_bytes(stream.path, stream.read_start(_NIFTI2_SIZE))


def header_bytes(path: Path, start: bytes) -> bytes:
    """The header with which a file begins, or an error that says what the file is instead."""
    sizes = {int.from_bytes(start[:4], "little"), int.from_bytes(start[:4], "big")}
    size = min(sizes & {_NIFTI1_SIZE, _NIFTI2_SIZE}, default=None)
    if size and len(start) < size:
        raise cut_in_header(path)
    if size and _magic(start[:size]) in _CLASSES:
        return start[:size]
    if size == _NIFTI1_SIZE:
        raise ConversionError(
            f"{path} is an Analyze 7.5 file, which does not tell left from right, or its "
            "NIfTI header is damaged. Convert it to NIfTI first, and check its orientation."
        )
    raise not_a("a NIfTI", path, start)


def raw_header(block: bytes) -> Nifti1Header:
    """A header's fields as they stand in the file."""
    return _CLASSES[_magic(block)](block, check=False)


def parse_header(block: bytes) -> Nifti1Header:
    """A header as nibabel would load it, with its scaling in place and ITK's leniency.

    Args:
        block: The bytes of a NIfTI-1 or NIfTI-2 header, such as `Geometry.header`.
    """
    header: Any = raw_header(block)
    if header.is_single and header["vox_offset"] < len(block) + 4:
        # The standard reads an offset that points into the header as the first byte after it.
        header["vox_offset"] = len(block) + 4
    if not np.isfinite(header["scl_inter"]):
        header["scl_inter"] = 0
    while 2 < header["dim"][0] <= 7 and header["dim"][header["dim"][0]] == 0:
        header["dim"][0] -= 1
    length = np.linalg.norm([float(header[name]) for name in _QUATERNION])
    if 1 < length < np.inf:
        for name in _QUATERNION:
            header[name] = header[name] / length
    header.check_fix(logger=_SILENT, error_level=40)
    return header  # type: ignore[no-any-return]


def make_header(shape: tuple[int, int, int], affine: Array, placed: bool) -> bytes:
    """The header that stands for the grid of a scan in another format."""
    kind: Any = Nifti2Header if max(shape) > _NIFTI1_LONGEST_AXIS else Nifti1Header
    header = kind(endianness="<")
    header.set_data_shape(shape)
    header.set_xyzt_units("mm")
    code = "scanner" if placed else "aligned"
    # A qform cannot hold a gantry's tilt, and ITK cannot use it. So the qform is the grid as ITK
    # reads a tilted series: the same first slice, and the others along its normal.
    directions, triangle = np.linalg.qr(affine[:3, :3])
    upright = affine.copy()
    upright[:3, :3] = directions * np.sign(triangle.diagonal())
    upright[:3, :3] *= np.linalg.norm(affine[:3, :3], axis=0)
    header.set_qform(upright, code)
    header.set_sform(affine, code)
    return bytes(header.binaryblock)


def _magic(block: bytes) -> bytes:
    return block[344:347] if len(block) == _NIFTI1_SIZE else block[4:7]

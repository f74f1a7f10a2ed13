"""Recognising and parsing the bytes of a NIfTI header."""

import logging
from pathlib import Path

from nibabel.nifti1 import Nifti1Header, Nifti1PairHeader
from nibabel.nifti2 import Nifti2Header, Nifti2PairHeader

from asyncslice.errors import ConversionError
from asyncslice.formats.nifti.stream import COPY_AGAIN, read_start

_NIFTI1_SIZE, _NIFTI2_SIZE = 348, 540
_CLASSES: dict[bytes, type[Nifti1Header]] = {
    b"n+1": Nifti1Header,
    b"ni1": Nifti1PairHeader,
    b"n+2": Nifti2Header,
    b"ni2": Nifti2PairHeader,
}
_TO_NIFTI = "Convert it to NIfTI first"
# Files that turn up under a NIfTI name: where their signature stands, and what to tell the user.
_IMPOSTORS = [
    (0, b"version https://git-lfs", "a Git LFS pointer, not the scan. Run `git lfs pull`."),
    (0, b"/annex/objects", "a git-annex pointer, not the scan. Run `datalad get` on it."),
    (0, b"\x1f\x8b", "compressed twice. Unpack it once with gunzip."),
    (0, b"\x28\xb5\x2f\xfd", "compressed with Zstandard. Unpack it with unzstd."),
    (0, b"PK\x03\x04", "a ZIP archive. Unpack it first."),
    (257, b"ustar", "a tar archive. Unpack it first."),
    (0, b"<", f"a web page, probably of a failed download. {COPY_AGAIN}"),
    (128, b"DICM", f"a DICOM file. {_TO_NIFTI}, for example with dcm2niix."),
    (0, b"NRRD", f"an NRRD file. {_TO_NIFTI}, for example with SimpleITK."),
]
# nibabel logs each harmless repair that it makes to a header.
_SILENT = logging.Logger(__name__, logging.CRITICAL + 1)


def read_header_bytes(path: Path) -> bytes:
    """The 348 or 540 bytes of a file's header, or an error that says what the file is instead."""
    start = read_start(path, _NIFTI2_SIZE)
    size = _declared_size(start)
    if size and len(start) >= size and _magic(start[:size]) in _CLASSES:
        return start[:size]
    raise ConversionError(f"{path} is {_identify(start, size)}")


def parse_header(block: bytes) -> Nifti1Header:
    """A header as nibabel would load it, but with its slope and intercept still in place.

    Args:
        block: The bytes of a NIfTI-1 or NIfTI-2 header, such as `Geometry.header`.
    """
    header = _CLASSES[_magic(block)](block, check=False)
    header.check_fix(logger=_SILENT, error_level=40)  # type: ignore[no-untyped-call]
    return header


def _declared_size(start: bytes) -> int | None:
    sizes = {int.from_bytes(start[:4], "little"), int.from_bytes(start[:4], "big")}
    return min(sizes & {_NIFTI1_SIZE, _NIFTI2_SIZE}, default=None)


def _magic(block: bytes) -> bytes:
    return block[344:347] if len(block) == _NIFTI1_SIZE else block[4:7]


def _identify(start: bytes, size: int | None) -> str:
    if not start:
        return f"empty. {COPY_AGAIN}"
    if size and len(start) < size:
        return f"truncated: it ends within its header, after {len(start)} bytes. {COPY_AGAIN}"
    if size == _NIFTI1_SIZE:
        return (
            "an Analyze 7.5 file, which does not tell left from right, or its NIfTI header is "
            f"damaged. {_TO_NIFTI}, and check its orientation."
        )
    for offset, signature, description in _IMPOSTORS:
        if start.startswith(signature, offset):
            return description
    return f"not a NIfTI file: it begins with {start[:8]!r}. {COPY_AGAIN}"
